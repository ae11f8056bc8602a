import csv
import json
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import trimesh
from PIL import Image

import v2gcli
from tests.geometry.helpers import sample_surface_cloud
from tests.inference.commands import get_sample_file, run_command
from tests.support import CLASSES, COMMAND, parse_json_lines, run_cli
from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.store import arrays

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, tiny):
    """A working directory with `in/chair.off` and `in/more/a mug.OFF`."""
    monkeypatch.chdir(tmp_path)
    Path("in/more").mkdir(parents=True)
    shutil.copy(get_sample_file(tiny), "in/chair.off")
    shutil.copy(get_sample_file(tiny, "mug"), "in/more/a mug.OFF")


def list_result_files(result):
    return [line["file"] for line in result.lines]


def read_ply_labels(path, element):
    with path.open("rb") as file:
        return trimesh.exchange.ply.load_ply(file)["metadata"]["_ply_raw"][element]["data"]["label"]


def test_model_is_read_from_standard_input(tiny):
    (line,) = parse_json_lines(run_cli("predict", "-", "in/chair.off", stdin=json.dumps(tiny.model.to_stream_record())))
    expected = v2gcli.load_model(tiny.model).predict("in/chair.off")
    score = pytest.approx(expected.score, abs=0.01)
    ood_fields = {"unknown": False, "turned": False, "novelty": None}
    ood_fields |= {"ground_points": 0, "scene": False, "ignored_inputs": ""}
    assert line == {"file": "in/chair.off", "label": expected.label, "score": score, "dropped_points": 0} | ood_fields


def test_top_k_is_in_order_and_in_percent(tiny, capfd):
    (line,) = run_command(capfd, "predict", tiny.model.path, "in/chair.off", "--top-k", 9).lines
    scores = [entry["score"] for entry in line["top"]]
    assert sorted(entry["label"] for entry in line["top"]) == list(CLASSES)
    assert (scores, sum(scores)) == (sorted(scores, reverse=True), pytest.approx(100, abs=0.02))
    assert line["top"][0] == {"label": line["label"], "score": line["score"]}


def test_unreadable_files_fail_the_exit_code_and_do_not_stop_others(tiny, capfd):
    Path("in/broken.off").write_text("OFF\n8 6 0\n0 0 0\n")
    Path("in/dot.xyz").write_text("1 2 3\n" * 9)
    for ignored_name in ("in/.hidden.off", "in/README.txt", "in/photo.jpg"):
        Path(ignored_name).write_text("no shape")
    Path("empty").mkdir()
    result = run_command(
        capfd, "predict", tiny.model.path, "absent.off", "in", "empty", "--threads", 2, expect_success=False
    )
    assert list_result_files(result) == ["in/chair.off", "in/more/a mug.OFF"]
    assert [result.stderr.count(name) for name in ("absent.off", "broken.off", "dot.xyz", "empty:")] == [1] * 4
    assert "4 of 6 shapes" in result.stderr


def test_lists_tables_archives_and_standard_input(tiny, capfd):
    Path("in/list.txt").write_bytes(b'\xef\xbb\xbf# mine\r\nFile\r\nchair.off\r\n\r\n"in\\more\\a mug.OFF"\r\n')
    Path("in/labels.csv").write_text("file;label\nCHAIR.off;chair\n")
    np.savetxt("cloud.txt", np.random.default_rng(0).random((50, 3)), header="from chair.off")
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("in/chair.off")
    arguments = ["in/list.txt", "in/labels.csv", "cloud.txt", "all.zip"]
    assert list_result_files(run_command(capfd, "predict", tiny.model.path, *arguments)) == [
        *("in/chair.off", "in/more/a mug.OFF", "in/chair.off", "cloud.txt", "all.zip/in/chair.off")
    ]
    for dash in ([], ["-"]):
        assert list_result_files(run_command(capfd, "predict", tiny.model.path, *dash, stdin="in/more\n")) == [
            "in/more/a mug.OFF"
        ]


def test_batched_array_gives_a_line_per_cloud_and_may_declare_its_up_axis(tiny, capfd):
    clouds = arrays.open_array(tiny.shapes.path, "points")[:2]
    Path("stacks").mkdir()
    np.save("stacks/data.npy", clouds)
    np.save("stacks/labels.npy", [0, 0])
    with h5py.File("y.h5", "w") as file:
        file["data"], file.attrs["up"] = rotate_from_z_up(clouds, "y"), "y"
    result = run_command(capfd, "predict", tiny.model.path, "stacks", "y.h5")
    assert list_result_files(result) == ["stacks/data.npy[0]", "stacks/data.npy[1]", "y.h5[0]", "y.h5[1]"]
    scores = [line["score"] for line in result.lines]
    assert scores[:2] == pytest.approx(scores[2:], abs=0.011)


def test_terminal_table_escapes_file_names(tiny, capfd, monkeypatch):
    shutil.copy("in/chair.off", "[red]\x1b.off")
    monkeypatch.setenv("TERM", "dumb")
    result = run_command(capfd, "predict", tiny.model.path, "[red]\x1b.off", "--top-k", 2, terminal=True)
    header, row = result.stdout.splitlines()
    assert (header.split(), row.split()[0]) == (["file", "label", "score", "then"], r"[red]\x1b.off")


def test_a_custom_encoder_is_imported_only_when_named(tiny, capfd, monkeypatch):
    student = "tests.inference.encoders:Talkative"
    model = tiny.run_stage("distill", tiny.shapes, student=student, method="none", epochs=1, batch_size=2)
    monkeypatch.delitem(sys.modules, "tests.inference.encoders")
    assert f"--student {student}" in run_command(capfd, "predict", model.path, "in", expect_success=False).stderr
    assert "tests.inference.encoders" not in sys.modules
    result = run_command(capfd, "predict", model.path, "in", "--student", student)
    assert (len(result.lines), "running" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("pretrained", ["in"], "predicts no labels"),
        ("shapes", ["in"], "Name a model"),
        ("model", [], "names no files"),
        ("model", ["-", "-"], "only once"),
        ("model", ["in", "--category", "mug"], "is a classifier"),
        ("model", ["in", "--out", "parts"], "use > FILE"),
        ("part_model", ["in", "--category", "mug", "--out", "parts.csv"], "name a directory"),
        ("part_model", ["in"], "--category: chair, lamp, mug"),
        ("part_model", ["in", "--category", "vase"], "knows the parts of chair"),
        ("part_model", ["in", "--category", "mug", "--top-k", "2"], "for classifiers"),
        ("part_model", ["in", "--category", "mug", "--out", "in/chair.off"], "a directory is needed"),
    ],
)
def test_invalid_arguments_are_reported(tiny, capfd, model, arguments, message):
    result = run_command(capfd, "predict", getattr(tiny, model).path, *arguments, expect_success=False)
    assert (message in result.stderr, result.stdout) == (True, "")


def test_every_face_and_point_gets_a_part_of_the_category(tiny, capfd):
    shape = v2gcli.read_shape("in/chair.off")
    cloud = trimesh.sample.sample_surface(trimesh.Trimesh(shape.vertices, shape.faces), 5000, seed=0)[0] * 50 + 1e6
    np.save("scan.npy", cloud)
    arguments = ["in/chair.off", "scan.npy", "--category", "Chair", "--out", "parts"]
    mesh_line, cloud_line = run_command(capfd, "predict", tiny.part_model.path, *arguments).lines
    part_names = {
        number: name for number, (class_name, name) in enumerate(tiny.shapes.info.parts) if class_name == "chair"
    }
    for line, element, vertices in [(mesh_line, "face", shape.vertices), (cloud_line, "vertex", cloud)]:
        written = v2gcli.read_shape(line["output"])
        labels = read_ply_labels(Path(line["ply"]), element) if written.is_mesh else np.load("parts/scan.npy")[:, 3]
        assert np.array_equal(written.vertices, vertices)
        assert sum(part["count"] for part in line["parts"]) == len(labels) == (len(written.faces) or len(cloud))
        assert line["parts"] == [
            {"label": n, "name": name, "count": np.sum(labels == n)} for n, name in part_names.items()
        ]
        assert np.asarray(Image.open(line["png"]).convert("HSV"))[..., 1].mean() > 2
    assert np.array_equal(v2gcli.read_shape("parts/chair.ply").faces, shape.faces)
    truth = (Path(get_sample_file(tiny)).with_name("chair_8_labels.txt")).read_text().split("\n")
    labels, areas = (
        read_ply_labels(Path("parts/chair.ply"), "face"),
        trimesh.triangles.area(shape.vertices[shape.faces]),
    )
    correct_areas = [
        areas[face - 1]
        for name, faces in zip(truth[0::2], truth[1::2], strict=False)
        for face in map(int, faces.split())
        if part_names[labels[face - 1]] == name
    ]
    assert sum(correct_areas) > 0.6 * areas.sum()


def test_segmentation_files_overwrite_neither_inputs_nor_each_other(tiny, capfd):
    shutil.copy("in/more/a mug.OFF", "in/more/Chair.off")
    trimesh.load("in/chair.off").export("chair.ply")
    original_content = Path("chair.ply").read_bytes()
    arguments = ["predict", tiny.part_model.path, "chair.ply", "in/more/Chair.off", "--category", "chair", "--out", "."]
    first, second = (line["ply"] for line in run_command(capfd, *arguments).lines)
    assert len({"chair.ply", first.lower(), second.lower()}) == 3
    Path(first).write_text("edited")
    assert "--force" in run_command(capfd, *arguments, expect_success=False).stderr
    assert Path(first).read_text() == "edited"
    run_command(capfd, *arguments, "--force")
    assert (Path(first).read_bytes()[:3], Path("chair.ply").read_bytes()) == (b"ply", original_content)


def test_outliers_and_invalid_points_are_counted_and_do_not_change_predictions(tiny, capfd):
    clean = sample_surface_cloud(v2gcli.read_shape("in/chair.off"), 5000, np.random.default_rng(0)) + 9
    np.save("clean.npy", clean)
    np.save("dirty.npy", np.concatenate([np.zeros((900, 3)), clean, [(9, 9, 12)], np.full((70, 3), np.nan)]))
    first, second = run_command(capfd, "predict", tiny.model.path, "clean.npy", "dirty.npy", "--top-k", 3).lines
    assert (first["dropped_points"], second["dropped_points"], first["top"]) == (0, 971, second["top"])
    (unfiltered,) = run_command(capfd, "predict", tiny.model.path, "dirty.npy", "--top-k", 3, "--keep-strays").lines
    assert (unfiltered["dropped_points"], unfiltered["top"] == first["top"]) == (70, False)
    (parts,) = run_command(capfd, "predict", tiny.part_model.path, "dirty.npy", "--category", "chair").lines
    assert parts["dropped_points"] == 971
    assert (
        "dropped 971" in run_command(capfd, "embed", tiny.model.path, "clean.npy", "dirty.npy", "--out", "x.npy").stderr
    )
    assert np.allclose(*np.load("x.npy"), atol=1e-5)


def test_csv_matches_the_json_lines_and_overwrites_only_with_force(tiny, capfd):
    shutil.copy("in/chair.off", '=1,"é".off')
    arguments = ["predict", tiny.model.path, "in", '=1,"é".off', "--top-k", 2]
    lines = run_command(capfd, *arguments).lines
    assert (
        run_command(capfd, *arguments, "absent.off", "--out", "new/predictions.CSV", expect_success=False).stdout == ""
    )
    header, *rows = csv.reader(Path("new/predictions.CSV").read_text(encoding="utf-8-sig").splitlines())
    assert header == [
        "file",
        "label",
        "score",
        "dropped_points",
        "unknown",
        "turned",
        "novelty",
        "ground_points",
        "scene",
        "ignored_inputs",
        "label_2",
        "score_2",
    ]
    assert [row[0] for row in rows] == ["in/chair.off", "in/more/a mug.OFF", '\'=1,"é".off']
    assert [row[1:] for row in rows] == [
        [
            line["label"],
            str(line["score"]),
            "0",
            "False",
            "False",
            "",
            "0",
            "False",
            "",
            *map(str, line["top"][1].values()),
        ]
        for line in lines
    ]
    Path("labels.csv").write_text(label_table := "file,label\nin/chair.off,chair\n")
    assert "--force" in run_command(capfd, *arguments, "--out", "labels.csv", expect_success=False).stderr
    assert (
        "an input"
        in run_command(capfd, *arguments, "labels.csv", "--out", "labels.csv", "--force", expect_success=False).stderr
    )
    assert Path("labels.csv").read_text() == label_table
    run_command(capfd, *arguments, "--out", "labels.csv", "--force")
    assert Path("labels.csv").read_bytes() == Path("new/predictions.CSV").read_bytes()


def test_a_model_that_samples_by_meshlab_exits_cleanly(tiny):
    pytest.importorskip("pymeshlab", exc_type=ImportError)
    shapes = v2gcli.import_shapes(tiny.data_directory, points=64, sampler="meshlab")
    model = v2gcli.distill(shapes, student="pointnet", method="none", epochs=0)
    assert len(parse_json_lines(run_cli("predict", model.path, "in"))) == 2


def test_each_line_of_standard_input_is_processed_on_arrival(tiny):
    command = [*COMMAND, "predict", tiny.model.path, "--json-errors"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(300, process.kill)
        watchdog.start()
        try:
            for name, field in [("in/chair.off", "label"), ("absent.off", "error"), ("in/more/a mug.OFF", "label")]:
                print(name, file=process.stdin, flush=True)
                record = json.loads(process.stdout.readline())
                assert (record["file"], field in record) == (name, True)
        finally:
            watchdog.cancel()
    assert process.returncode != 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_that_arrive_in_pieces_are_joined(tiny, capfd, monkeypatch, encoding):
    monkeypatch.setattr("v2gcli.cli.predict_commands._STDIN_CHUNK_BYTES", 5)
    paths = "# comment\r\nin/chair.off\r\nin/more/a mug.OFF".encode(encoding)
    result = run_command(capfd, "predict", tiny.model.path, stdin=paths)
    assert list_result_files(result) == ["in/chair.off", "in/more/a mug.OFF"]
