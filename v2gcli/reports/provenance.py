"""An artifact's lineage, and the commands that reproduce it, from the manifests of its ancestors."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from v2gcli.config.fields import format_flag
from v2gcli.config.pretraining import resolve_pretrain_recipe
from v2gcli.config.recipe_values import RecipeValues
from v2gcli.config.recipes import is_probe_teacher, resolve_student_recipe, resolve_teacher_recipe
from v2gcli.config.settings import TrainingSettings
from v2gcli.errors import InputError
from v2gcli.models.pretrained import has_packaged_weights
from v2gcli.reports.results import find_scored_network
from v2gcli.stages.compare import SCRATCH
from v2gcli.stages.parameter_grid import parse_grid
from v2gcli.stages.prerequisites import count_training_samples
from v2gcli.stages.registry import STAGES
from v2gcli.stages.source_locations import find_unchanged_sources
from v2gcli.store.artifact import Artifact
from v2gcli.store.store import Store

Options = dict[str, Any]
_FILE_DIGEST_LENGTH = 64  # a hub's revision is shorter


class ReproductionScript:
    """Commands that each save a stream for later ones to read. An upper-case word is a placeholder."""

    def __init__(self, store: Store) -> None:
        self.lines: list[str] = []
        self._store, self._streams, self._kind_counts = store, dict[str, str](), Counter[str]()

    def add_artifact(self, artifact: Artifact) -> str:
        """Append the commands that build `artifact` and its ancestors, and return the name of its stream."""
        if artifact.key not in self._streams:
            try:
                stage, inputs, options = self._reconstruct_command(artifact)
                arguments = ["v2g", stage, *inputs, *_format_flags(options)]
            except InputError as error:
                arguments, self.lines = [], [*self.lines, f"# {error}"]
            self._kind_counts[artifact.kind] += 1
            number = self._kind_counts[artifact.kind]
            stream = self._streams[artifact.key] = f"{artifact.kind}{f'-{number}' * (number > 1)}.jsonl"
            self.lines += [shlex.join([*arguments, "--out", stream])] if arguments else []
        return self._streams[artifact.key]

    def _reconstruct_command(self, artifact: Artifact) -> tuple[str, list[str], Options]:
        stage = "import" if artifact.stage == "select" else artifact.stage
        stored, options = artifact.settings, _select_non_default_settings(stage, artifact.settings)

        def add_parent(role: str) -> str:
            return self.add_artifact(artifact.get_parent(role))

        match artifact.stage:
            case "import":
                axis = stored["up"].removesuffix(" (assumed)")
                options["up"] = axis if len(axis) == 1 and stored["up"] != "z (assumed)" else None
                sources = find_unchanged_sources(self._store, artifact)
                if sources is None:
                    self.lines.append(f"# DATA: the source of {artifact.name}, which was moved, changed or deleted")
                return stage, [str(source) for source in sources or ["DATA"]], options
            case "gen-primitives":
                return stage, [], options | {"leaves": "{}-{}".format(*stored["leaves"])}
            case "select":
                return stage, [add_parent("whole")], options
            case "render":
                return stage, [add_parent("shapes")], options
            case "train-teacher":
                has_weights_file = len(stored.get("weights_digest") or "") == _FILE_DIGEST_LENGTH
                options |= {"weights": "WEIGHTS.safetensors"} if has_weights_file else {}
                return stage, [add_parent("views")], options | _infer_recipe_options(artifact, options)
            case "distill":
                return stage, *self._reconstruct_distill_arguments(artifact)
            case "pretrain":
                options |= _infer_recipe_options(artifact, options) | stored.get("pruning", {})
                return (
                    stage,
                    [add_parent("shapes")],
                    options | ({"prune_to": add_parent("target")} if "pruning" in stored else {}),
                )
            case "prune":
                if "target" in artifact.parents:
                    model = artifact.get_parent("target_features").get_parent("model")
                    options |= {"target": add_parent("target"), "model": self.add_artifact(model)}
                return stage, [add_parent("whole")], options
            case "compare":
                return stage, *self._reconstruct_compare_arguments(artifact)
        network = artifact.get_parent("model" if "model" in artifact.parents else "teacher")
        inputs = [self.add_artifact(network)]
        if artifact.parents["shapes"]["key"] != network.parents["shapes"]["key"]:
            options["on"] = add_parent("shapes")
        return stage, inputs, options | ({"split": None} if stored.get("split") == "new" else {})

    def _reconstruct_distill_arguments(self, model: Artifact) -> tuple[list[str], Options]:
        shapes, options = model.get_parent("shapes"), _select_non_default_settings("distill", model.settings)
        options.pop("unlabelled", None)
        source, external_count = shapes, 0
        if "teacher" in model.parents:
            source = model.get_parent("teacher")
            source = source if source.parents["shapes"]["key"] == shapes.key else model.get_parent("descriptors")
        inputs = [self.add_artifact(source)]
        internal_count = model.settings.get("unlabelled", {}).get("own_unlabelled", 0)
        if "init" in model.parents:
            options["init"] = self.add_artifact(model.get_parent("init"))
        elif "pretrained_digest" in model.settings:
            options["init"] = "pretrained"
        elif has_packaged_weights(model.settings["student"], model.settings["student_arg"] or {}):
            options["init"] = "none"
        if "unlabelled_shapes" in model.parents:
            unlabelled = model.get_parent("unlabelled_shapes")
            options["unlabelled"] = (
                "rest" if unlabelled.settings["rest"] else self.add_artifact(unlabelled.get_parent("whole"))
            )
            external_count = unlabelled.info.count
        elif shapes.info.unlabelled_train and not internal_count:
            options["unlabelled"] = "none"
        return inputs, options | _infer_recipe_options(model, options, internal_count + external_count)

    def _reconstruct_compare_arguments(self, report: Artifact) -> tuple[list[str], Options]:
        seeds, students = report.settings["seeds"], report.settings["student"]
        scored = (report.get_parent(f"{variant} {seeds[0]}") for variant in report.settings["methods"])
        models = [model for model in map(find_scored_network, scored) if model is not None]
        if not models:
            raise InputError(f"the models of {report.name} are gone")
        model = max(models, key=lambda model: (len(model.parents), len(model.settings)))
        inputs, options = self._reconstruct_distill_arguments(model)
        options["vary"] = report.settings.get("vary", {})
        if any(grid_value.is_upstream for grid_value in parse_grid(options["vary"])[0]):
            self.lines.append("# If the teacher above has options, repeat them in a [train-teacher] table of --config.")
            inputs = [self.add_artifact(model.get_parent("teacher").get_parent("views"))]
        methods = list(dict.fromkeys(model.settings["method"] for model in models))
        if any(variant.endswith(SCRATCH) for variant in report.settings["methods"]):
            options["init"] = None  # `compare` adds that variant only without --init.
        compare_options = {"student": students, "methods": methods, "seed": seeds[0], "seeds": len(seeds)}
        return inputs, options | compare_options | {"method": None, "split": report.settings["split"]}


def _select_non_default_settings(stage: str, stored_settings: Mapping[str, Any]) -> Options:
    """Return the stored settings that the stage declares and that differ from their defaults."""
    defaults = {entry.name: entry.default for entry in fields(STAGES[stage].settings)}
    return {
        name: value for name, value in stored_settings.items() if name in defaults and value not in (defaults[name], {})
    }


def _infer_recipe_options(network: Artifact, options: Options, unlabelled_count: int = 0) -> Options:
    """Return the recipe nearest to the network's stored hyperparameters, and the overrides of it."""
    stored, shapes = network.settings, network.get_parent("shapes")
    count, rotated = count_training_samples(shapes, stored.get("task", "recon")), shapes.info.rotated
    settings: Any = STAGES[network.stage].settings(**options)
    if network.stage == "train-teacher" and "training" in stored and is_probe_teacher(settings):
        settings = replace(settings, epochs=stored["training"]["epochs"])  # selects a fine-tuned teacher
    candidates = []
    for recipe in ("fast", "best", "paper"):
        recipe_settings = replace(settings, recipe=recipe)
        groups: dict[str, RecipeValues]
        if network.stage == "distill":
            values = resolve_student_recipe(
                recipe_settings, count, rotated, unlabelled_count, is_cropped=shapes.info.is_cropped
            )
            groups = {"training": values.training, "transfer": values.distillation, "unlabelled": values.unlabelled}
        elif network.stage == "pretrain":
            pretext = resolve_pretrain_recipe(recipe_settings, count, shapes.info.points, rotated)
            groups = dict(zip(("training", "pretext"), pretext, strict=True))
        else:
            groups = dict(
                zip(
                    ("training", "teaching", "probe"),
                    resolve_teacher_recipe(recipe_settings, count, rotated),
                    strict=True,
                )
            )
        overrides = {
            entry.name: value
            for name, group in groups.items()
            for entry in (fields(group) if name in stored else ())
            if (value := stored[name].get(entry.name, entry.default)) != getattr(group, entry.name)
        }
        candidates.append((overrides, recipe_settings))
    overrides, recipe_settings = min(candidates, key=lambda pair: len(pair[0]))
    flagged = {entry.name: overrides.pop(entry.name) for entry in fields(TrainingSettings) if entry.name in overrides}
    return (
        {
            "recipe": None if recipe_settings.recipe == "fast" else recipe_settings.recipe,
            "epochs": recipe_settings.epochs,
        }
        | flagged
        | {"set": overrides}
    )


def _format_flags(options: Options) -> list[str]:
    arguments = []
    for name, value in options.items():
        flag = format_flag(name)
        if isinstance(value, Mapping):
            pairs = (f"{key}={item if isinstance(item, str) else json.dumps(item)}" for key, item in value.items())
            arguments += [argument for pair in pairs for argument in (flag, pair)]
        elif isinstance(value, bool):
            arguments.append(flag if value else f"--no-{flag[2:]}")
        elif value is not None and value != []:
            arguments += [flag, ",".join(value) if isinstance(value, list) else str(value)]
    return arguments


def collect_lineage(artifact: Artifact) -> list[dict[str, Any]]:
    """List each ancestor once, in breadth-first order.

    An entry has `kind`, `key`, its `role` for the artifact whose key is `of`, and its `state`: present, rebuilt
    (since it was used), damaged or gone. One that can be opened also has its `stage`, `settings` and `path`.
    """
    entries: dict[str, dict[str, Any]] = {}
    queue = [artifact]
    while queue:
        child = queue.pop(0)
        for role, link in child.parents.items():
            if link["key"] in entries:
                continue
            entry = entries[link["key"]] = {"kind": link["kind"], "key": link["key"], "role": role, "of": child.key}
            try:
                parent = child.find_parent(role)
            except InputError:
                entry["state"] = "damaged"
                continue
            entry["state"] = "gone" if parent is None else "present" if parent.digest == link["digest"] else "rebuilt"
            if parent is not None:
                entry |= {"stage": parent.stage, "settings": parent.settings, "path": str(parent.path)}
                queue.append(parent)
    return list(entries.values())
