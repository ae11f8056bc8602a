"""Runs the manual's examples, in order and on less data.

own-data.md has a separate test. results.md and clusters.md need public data or a cluster, and `fetch` a network, so
test_docs.py only checks their options.
"""

import shutil
from pathlib import Path

import laspy
import pytest
import timm
import trimesh
from safetensors.torch import save_file

from tests.datasets.scenes import GROUND, ORIGIN, ROOF, make_scene, write_las
from tests.inference.commands import run_command, run_pipeline
from tests.support import BACKBONE, write_dataset
from tests.test_docs import ROOT, read_code_blocks

pytestmark = pytest.mark.slow

PAGES = ["commands", "extending", "deploy", "show", "papers", "artifacts"]
SIZE_REDUCTIONS = {
    "--train-size 80": "--train-size 8",
    "--count 5000": "--count 24 --points 128",
    "--keep 1000": "--keep 10",
    "--size 112": "",
    "v2g render": "v2g render --size 32",
    "--category vase": "--category mug",
}


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """The files that the examples name, and recipes of one epoch with a tiny teacher. A directory overrides a name."""
    monkeypatch.chdir(tmp_path)
    write_dataset(Path("demo"), ("chair", "mug"), train=6, test=2, parts=True)
    for name in ("scans", "modelnet40"):
        write_dataset(Path(name), ("chair", "mug"), train=3, test=1)
    shutil.copy("demo/chair/test/chair_6.off", "chair.off")
    shutil.copy("demo/mug/test/mug_6.off", "vase.off")
    Path("my_encoder.py").write_text(read_code_blocks(ROOT / "docs/extending.md", "python")[0])

    save_file(timm.create_model(BACKBONE).state_dict(), weights := tmp_path / "backbone.safetensors")
    monkeypatch.setattr("v2gcli.models.teachers.hub.download_weights", lambda *_: (weights, "0"))
    for name in ("MOBILENET_BACKBONE", "PROBE_BACKBONE"):
        monkeypatch.setattr(f"v2gcli.config.recipes.{name}", BACKBONE)
    monkeypatch.setattr("v2gcli.curation.index.PROBE_BACKBONE", BACKBONE)
    monkeypatch.setattr("v2gcli.config.registry.EpochBudget.compute_epoch_count", lambda *_: 1)
    monkeypatch.setattr("v2gcli.datasets.layouts.labelled_meshes.PART_POINT_COUNT", 128)


def list_pipelines(text):
    return [line for line in text.splitlines() if line.startswith("v2g ") and not line.startswith("v2g fetch")]


def test_the_readme_and_the_scan_guide_run(example_files, capfd):
    write_dataset(Path("library/unlabelled"), ("chair", "mug"), train=3, test=1, split=False)
    shutil.copytree("scans", "objects")
    rows = [f"{path},{path.parts[1]}" for path in sorted(Path("objects").rglob("*.off"))]
    Path("labels.csv").write_text("\n".join(["file,label", *rows]))
    chair_points = trimesh.sample.sample_surface(trimesh.load("chair.off"), 500, seed=0)[0]
    write_las(Path("scan.laz"), chair_points + ORIGIN, [0] * len(chair_points))
    for seed, name in enumerate(["tiles/train/north.laz", "tiles/test/south.laz", "street.laz"]):
        points, labels = make_scene(seed=seed)
        write_las(Path(name), points, 0 * labels if name == "street.laz" else labels)
    Path("quick.toml").write_text("[import]\npoints = 128\n[render]\nsize = 32\n")
    quick_options = dict.fromkeys(["suggest", "distill"], ("--config", "quick.toml"))

    text = "".join(block for page in ("README.md", "docs/scans.md") for block in read_code_blocks(ROOT / page, "sh"))
    outputs = [run_pipeline(capfd, pipeline, quick_options) for pipeline in list_pipelines(text)]

    assert all(Path(name).is_file() for name in ("label.html", "report.html", "model.zip"))
    assert next(result for name, result in outputs if name == "predict").lines[0]["label"] in ("chair", "mug")
    assert {"point_accuracy", "pooled_miou"} <= dict(outputs)["eval"].lines[-1]["summary"].keys()
    for directory in ("labelled", "segmented"):
        labelled = laspy.read(f"{directory}/street.laz")
        assert len(labelled.points) == len(points)
        assert set(labelled.classification) <= {GROUND, ROOF}


def test_every_reference_example_runs(example_files, capfd):
    run_command(capfd, "distill", "scans", "--out", "model.jsonl")
    run_command(capfd, "distill", "demo", "--task", "partseg", "--method", "none", "--out", "parts.jsonl")
    text = "".join(block for page in PAGES for block in read_code_blocks(ROOT / f"docs/{page}.md", "sh"))
    for old, new in SIZE_REDUCTIONS.items():
        assert old in text
        text = text.replace(old, new)
    pipelines = list_pipelines(text)
    assert len(pipelines) > 20
    for pipeline in pipelines:
        run_pipeline(capfd, pipeline)


def test_every_python_example_runs(example_files, capfd):
    """extending.md and own-data.md have separate tests."""
    write_dataset(Path("library/unlabelled"), ("chair", "mug"), train=3, test=1, split=False)
    trimesh.load("chair.off").export("scan.ply")
    Path("labels.csv").write_text("file,label\nchair.off,chair\nvase.off,mug\nscan.ply,chair\n")
    for seed, name in enumerate(["model", "old", "new"]):
        run_command(capfd, "distill", "demo", "--method", "none", "--seed", seed // 2, "--out", f"{name}.jsonl")
    namespace = {}
    for page in ("commands", "deploy", "library"):
        for example in read_code_blocks(ROOT / f"docs/{page}.md", "python"):
            exec(example.replace("size=112", "size=32"), namespace)
    assert namespace["best"].label in ("chair", "mug")
    assert len(namespace["rows"]) == 9
    assert namespace["nearest"].file.startswith("unlabelled/chair/")
    assert [record.file for record in namespace["copies"]] == ["scan.ply"]
    assert namespace["page"].is_file()
