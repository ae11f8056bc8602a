"""Shared test support: small data sets, a small pipeline and a command-line runner."""

import json
import subprocess
import sys
from dataclasses import fields
from functools import cache, cached_property

import v2gcli
from v2gcli.cli.main import v2g as group
from v2gcli.stages.registry import STAGES

COMMAND = [sys.executable, "-m", "v2gcli"]
# A timm model of a few thousand weights.
BACKBONE = "test_resnet"
QUICK_TEACHER = {"backbone": BACKBONE, "pretrained": False}
CLASSES = ("chair", "lamp", "mug")


def run_cli(*arguments, stdin="", expect_success=True, **options):
    """Run v2g in a subprocess. Assert that it prints no traceback, and that it succeeds if `expect_success`."""
    process = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, **options)
    assert "Traceback" not in process.stderr, process.stderr
    assert (process.returncode == 0) == expect_success, process.stderr
    return process


def check_command(argv):
    """Parse the arguments after `v2g` without running the command. Return the validated settings of a stage."""
    name, *arguments = argv
    context = group.commands[name].make_context(name, arguments)
    assert context.args == []
    if name in STAGES:
        field_names = {entry.name for entry in fields(STAGES[name].settings)}
        return STAGES[name].settings(
            **{option: value for option, value in context.params.items() if option in field_names}
        )
    return None


def parse_json_lines(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


def write_off(path, vertices, faces):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [" ".join(f"{value:.9g}" for value in vertex) for vertex in vertices]
    rows += ["3 {} {} {}".format(*face) for face in faces]
    path.write_text(f"OFF\n{len(vertices)} {len(faces)} 0\n" + "\n".join(rows) + "\n")


@cache
def load_demo_samples(name):
    """Return the demo samples of the class `name`, and the demo set's part names."""
    from v2gcli.datasets.demo import build_demo_index

    dataset_index = build_demo_index()
    return [entry.read() for entry in dataset_index.shape_refs if entry.label == name], dataset_index.parts


def write_dataset(directory, classes=CLASSES, train=8, test=3, split=True, parts=False):
    """Write demo meshes as `class/split/class_N.off`, with `_labels.txt` files if `parts`."""
    for name in classes:
        samples, part_names = load_demo_samples(name)
        for index, sample in enumerate(samples[: train + test]):
            split_directory = directory / name / ("" if not split else "train" if index < train else "test")
            write_off(split_directory / f"{name}_{index}.off", sample.shape.vertices, sample.shape.faces)
            if parts:
                faces = {part_names[part][1]: (sample.parts == part).nonzero()[0] + 1 for part in set(sample.parts)}
                text = "".join(
                    f"{part}\n{' '.join(map(str, face_numbers))}\n" for part, face_numbers in sorted(faces.items())
                )
                (split_directory / f"{name}_{index}_labels.txt").write_text(text)
    return directory


class TinyPipeline:
    """33 part-labelled meshes of three classes, 128 points each, and every kind of artifact made from them."""

    def __init__(self, directory):
        self.store = directory / "store"
        self.data_directory = write_dataset(directory / "data", parts=True)

    def run_stage(self, stage, *source, **settings):
        return getattr(v2gcli, stage)(*source, artifacts=self.store, **settings)

    @cached_property
    def shapes(self):
        return self.run_stage("import_shapes", self.data_directory, points=128, up="z")

    @cached_property
    def views(self):
        return self.run_stage("render", self.shapes, size=32, views=4)

    @cached_property
    def visibility(self):
        return self.run_stage("visibility", self.views)

    @cached_property
    def teacher(self):
        return self.run_stage("train_teacher", self.views, epochs=15, batch_size=8, **QUICK_TEACHER)

    @cached_property
    def probe_settings(self):
        """Settings for a probe with random backbone weights, so that nothing is downloaded."""
        import timm
        import torch
        from safetensors.torch import save_file

        with torch.random.fork_rng():
            torch.manual_seed(0)
            save_file(
                timm.create_model(BACKBONE).state_dict(), weights := self.data_directory.parent / "backbone.safetensors"
            )
        return {"backbone": BACKBONE, "weights": weights}

    @cached_property
    def probe(self):
        return self.run_stage("train_teacher", self.views, **self.probe_settings)

    @cached_property
    def descriptors(self):
        return self.run_stage("extract_teacher_feats", self.teacher)

    @cached_property
    def model(self):
        return self.run_stage("distill", self.descriptors, student="pointnet", epochs=15, batch_size=8)

    @cached_property
    def report(self):
        return self.run_stage("eval", self.model)

    @cached_property
    def part_model(self):
        return self.run_stage(
            "distill", self.shapes, task="partseg", student="pointnet", method="none", epochs=15, batch_size=8
        )

    @cached_property
    def primitives(self):
        return self.run_stage("gen_primitives", count=48, points=128)

    @cached_property
    def pretrained(self):
        return self.run_stage("pretrain", self.primitives, student="pointnet", tasks="type,instance", epochs=2)

    @cached_property
    def pruned(self):
        return self.run_stage("prune", self.pretrained, target=self.shapes, keep=20)

    @cached_property
    def svm_report(self):
        return self.run_stage("eval_svm", self.pretrained, on=self.shapes)

    @cached_property
    def comparison(self):
        return self.run_stage("compare", self.descriptors, epochs=1, seeds=2)
