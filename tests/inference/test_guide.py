"""Follows docs/own-data.md, command by command."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import trimesh

from tests.inference.commands import run_pipeline
from tests.support import load_demo_samples, write_off
from tests.test_docs import ROOT, read_code_blocks
from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.io.text import write_csv

pytestmark = pytest.mark.slow

GUIDE = ROOT / "docs" / "own-data.md"
FILE_NAMES = ("a.stl", "B.STL", "supplier/c 1.obj", "d.glb", "e.ply", "f.off", "g.xyz", "h.npy")


def save_shape(path, shape, scale):
    path.parent.mkdir(parents=True, exist_ok=True)
    vertices = shape.vertices * scale + scale
    if path.suffix == ".glb":  # glTF is Y-up and in metres; the other files are in millimetres.
        vertices = rotate_from_z_up(vertices / 1000, "y")
    mesh = trimesh.Trimesh(vertices, shape.faces, process=False)
    if path.suffix in (".xyz", ".npy"):
        (np.save if path.suffix == ".npy" else np.savetxt)(path, trimesh.sample.sample_surface(mesh, 700, seed=0)[0])
    elif path.suffix == ".off":
        write_off(path, vertices, shape.faces)
    else:
        mesh.export(path, path.suffix[1:].lower())


def save_page_labels():
    """Save the table that the page would, after its shapes were labelled by their names."""
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', Path("label.html").read_text())[1])
    table = data["table"]
    for row in (table["rows"][index] for item in data["items"] for index in item["sample_indices"]):
        row[1] = re.search(r"(chair|mug)\d+\.", row[0])[1]
    write_csv(Path("labels.csv"), [table["column_names"], *table["rows"]])


def test_guide_turns_a_mixed_directory_into_an_onnx_file(tiny, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    for name, scale in {"chair": 100, "mug": 10}.items():
        shapes = [sample.shape for sample in load_demo_samples(name)[0]]
        for number, shape in enumerate(shapes[:18]):
            file_name = Path(FILE_NAMES[number % len(FILE_NAMES)])
            save_shape("parts" / file_name.with_stem(f"{file_name.stem}{name}{number}"), shape, scale)
        save_shape(Path("new", "scan.npy" if name == "mug" else "chair.glb"), shapes[18], scale)
    for ignored_name in ("README.txt", "photo.jpg", ".DS_Store", "__MACOSX/._a0.stl", "half-copied.off"):
        Path("parts", ignored_name).parent.mkdir(parents=True, exist_ok=True)
        Path("parts", ignored_name).write_text("OFF\n")
    backbone = [argument for name, value in tiny.probe_settings.items() for argument in (f"--{name}", value)]
    quick_options = dict.fromkeys(["audit", "similar", "train-teacher"], backbone) | {
        "suggest": [*backbone, "--count", 16],
        "import": ["--points", 128],
        "distill": ["--student", "pointnet", "--epochs", 15, "--batch-size", 4],
    }

    outputs = []
    for line in "".join(read_code_blocks(GUIDE, "sh")).splitlines():
        outputs.append(run_pipeline(capfd, line, quick_options))
        if outputs[-1][0] == "suggest":
            save_page_labels()

    assert "half-copied.off" in outputs[0][1].stderr
    summary = dict(outputs)["import"].lines[-1]["summary"]
    assert (summary["train"] + summary["val"] + summary["test"], summary["unlabelled"]) == (32, 4)
    assert "<b>self-training</b>" in Path("report.html").read_text()
    labels = [[line["label"] for line in result.lines] for name, result in outputs if name == "predict"]
    assert labels == [["chair", "mug"]] * 2
    names = {}
    exec(*read_code_blocks(GUIDE, "python"), names)
    assert names["label"] == "mug"
