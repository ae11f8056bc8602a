"""The click command of each stage, the tables that report stages print, and `compare --dry-run`."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from v2gcli import progress
from v2gcli.cli.config_file import format_config_flag, get_stage_options
from v2gcli.cli.options import SettingsCommand, format_examples, format_recipe_help, make_settings_options
from v2gcli.cli.terminal import print_table
from v2gcli.config.fields import format_flag
from v2gcli.config.settings import CompareSettings, DistillSettings
from v2gcli.stages.registry import Stage
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json
from v2gcli.store.model_config import SCORES_FILE


def format_dry_run_commands(run: StageRun, settings: CompareSettings) -> list[str]:
    """Return one `v2g distill` command line per run of the comparison, for a job array."""
    from v2gcli.stages.compare import build_comparison_variants

    variants = build_comparison_variants(run, settings)
    return [
        _format_distill_command(variant.stage_run, variant.runs[seed_index])
        for seed_index in range(settings.seeds)
        for variant in variants
    ]


def _format_distill_command(run: StageRun, settings: DistillSettings) -> str:
    sources = [str(source.absolute()) if isinstance(source, Path) else source for source in run.inputs.sources]
    artifacts = [
        artifact.key if artifact.path.parent == run.store.root else str(artifact.path)
        for artifact in run.inputs.artifacts
    ]
    arguments = [*sources, *artifacts, *_format_distill_flags(settings), "--artifacts", str(run.store.root)]
    return shlex.join(["v2g", "distill", *arguments]) + format_config_flag(run.store.root, run.stage_options)


def _format_distill_flags(settings: DistillSettings) -> list[str]:
    arguments = []
    for entry in fields(settings):
        value, flag = getattr(settings, entry.name), format_flag(entry.name)
        if entry.name == "artifacts" or (value == entry.default and entry.name not in ("method", "seed")):
            continue
        if isinstance(value, Mapping):
            arguments += [word for name, item in value.items() for word in (flag, f"{name}={json.dumps(item)}")]
        elif isinstance(value, bool):
            arguments.append(flag if value else f"--no-{flag[2:]}")
        else:
            arguments += [flag, str(value)]
    return arguments


def print_report(report: Artifact) -> None:
    if report.stage == "compare":
        _print_comparison(report)
    elif report.stage == "eval":
        _print_class_scores(read_json(report.path / SCORES_FILE))
        if "robustness" in report.summary:
            print_table(["corruption", "accuracy"], report.summary["robustness"].items(), stderr=True)


def _print_comparison(report: Artifact) -> None:
    summary = report.summary
    rows = []
    for method, result in summary["methods"].items():
        gain = f"{result['gain']:+.2f}" if "gain" in result else ""
        interval = "{:+.2f} to {:+.2f}".format(*result["interval"]) if result.get("interval") else ""
        std = "" if result["spread"] is None else result["spread"]
        baseline = result.get("baseline", summary["baseline"]) if gain else ""
        rows.append([method, f"{result['mean']:.2f}", std, gain, interval, baseline])
    header = ["method", f"{summary['split']} {summary['metric']}", "std", "gain", "95% interval", "over"]
    print_table(header, rows, stderr=True)
    seeds = "1 seed" if summary["seeds"] == 1 else f"{summary['seeds']} seeds"
    progress.log_info(f"{seeds}, {summary['n']:,} shapes; the plot is {report.path / 'compare.png'}")
    if summary["seeds"] < 2:
        progress.log_info("one seed gives no interval: a gain may be noise")
    for method, result in summary["methods"].items():
        if margin := result.get("over_self_training"):
            interval = " ({:+.2f} to {:+.2f})".format(*margin["interval"]) if margin["interval"] else ""
            progress.log_info(f"{method}: {margin['gain']:+.2f}{interval} over self-training, which uses no images")
        if result.get("interval") and result["interval"][0] <= 0 <= result["interval"][1]:
            progress.log_info(f"{method}: the interval includes zero, so this gain cannot be told from seed noise")
    if summary.get("teacher_is_better") is False:
        progress.log_info(
            f"the teacher ({summary['teacher_accuracy']:.2f}) scores no better than the student trained alone, so it "
            "has little to teach. Try a larger --size or another --backbone."
        )
    elif "teacher_accuracy" in summary:
        progress.log_info(f"the teacher scores {summary['teacher_accuracy']:.2f}")


def _print_class_scores(scores: dict) -> None:
    if "confusion" in scores:
        rows = [
            [name, class_scores["n"], class_scores["accuracy"], _format_top_confusions(scores, name)]
            for name, class_scores in scores["by_class"].items()
        ]
        print_table(["class", "n", "accuracy", "confused with"], rows, stderr=True)
    elif "by_class" in scores:
        rows = [[name, class_scores["n"], class_scores["miou"]] for name, class_scores in scores["by_class"].items()]
        print_table(["category", "n", "mIoU"], rows, stderr=True)


def _format_top_confusions(scores: dict, class_name: str) -> str:
    row = zip(scores["confusion"][scores["classes"].index(class_name)], scores["classes"], strict=True)
    mistakes = sorted(((count, other) for count, other in row if count and other != class_name), reverse=True)
    return ", ".join(f"{other} {count}" for count, other in mistakes[:3])


_INPUT_HELP = (
    "INPUT is a data set's name, a directory, an archive, an HDF5 or CSV file, an artifact's path or key, a saved "
    "stream, or - for standard input, which is also read when there is no INPUT."
)


def make_stage_command(name: str, stage: Stage) -> click.Command:
    def callback(out: Path | None, arguments: tuple[str, ...] = (), dry_run: bool = False, **values: Any) -> None:
        run_stage(name, stage, arguments, values, out, dry_run)

    parameters = make_settings_options(stage.settings)
    if name == "compare":
        parameters.append(click.Option(["--dry-run"], is_flag=True, help="Print each run as a command, and stop."))
    help = "Also save the stream in this file."
    parameters.append(click.Option(["--out"], type=click.Path(path_type=Path), metavar="FILE", help=help))
    if stage.takes_input:
        parameters.append(
            click.Argument(["arguments"], nargs=-1, type=click.Path(allow_dash=True), metavar="[INPUT]...")
        )
    return SettingsCommand(
        name,
        callback=callback,
        params=parameters,
        help=f"{stage.help}\n\n{_INPUT_HELP}" if stage.takes_input else stage.help,
        short_help=stage.help,
        epilog=format_recipe_help(stage.settings) + format_examples(stage.example),
    )


def run_stage(
    name: str, stage: Stage, arguments: tuple[str, ...], values: dict[str, Any], out: Path | None, dry_run: bool
) -> None:
    from v2gcli.cli import stream
    from v2gcli.datasets.inputs import StageInputs
    from v2gcli.stages.run import StageRun
    from v2gcli.store.store import Store

    settings = stage.settings(**values)
    if out is not None:
        stream.validate_stream_output(out)
    if not stage.takes_input:
        stream.warn_unread_pipe(name)
    inputs = stream.read_inputs(name, Store(settings.artifacts), arguments) if stage.takes_input else StageInputs()
    run = StageRun(settings, inputs, get_stage_options())
    if dry_run:
        with stream.redirect_stdout_to_stderr():
            lines = format_dry_run_commands(run, settings)  # type: ignore[arg-type]
        print("\n".join(lines))
        return
    with stream.redirect_stdout_to_stderr():
        output_artifact = stage.command(run, settings)
    if int(os.environ.get("RANK", 0)) > 0:
        return
    lines = stream.build_stream_lines(run, output_artifact)
    if out is not None:
        stream.save_stream(out, lines, output_artifact)
    if output_artifact.kind == "report":
        print_report(output_artifact)
    stream.print_stream(lines)
