import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxscript import BOOL, DOUBLE

import v2gcli
from tests.geometry.helpers import sample_surface_cloud
from tests.inference.commands import get_sample_file
from tests.support import CLASSES
from v2gcli.config.registry import STUDENTS
from v2gcli.geometry.outliers import compute_inlier_mask
from v2gcli.inference import onnx_preprocessing
from v2gcli.inference.export import export_artifact
from v2gcli.inference.onnx_backend import create_runtime_session
from v2gcli.models.students import curvenet
from v2gcli.store import arrays

pytestmark = pytest.mark.slow

UTM_OFFSET = [612_345.0, 5_432_100.0, 40.0]


def train_model(tiny, student, shapes=None, **settings):
    settings = {"method": "none", "epochs": 1, "batch_size": 2} | settings
    return tiny.run_stage("distill", shapes or tiny.shapes, student=student, **settings)


def predict_scores(model, clouds):
    return np.array([[result.scores[name] for name in model.classes] for result in model.predict(clouds)])


def export_session(artifact, directory, **options):
    export_artifact(artifact, directory / "m.onnx", **options)
    return create_runtime_session((directory / "m.onnx").read_bytes(), 1)


def make_scan(tiny, class_name, point_count, outlier_count=0):
    """A surface sample in UTM coordinates, whose first `outlier_count` points are scattered around it."""
    rng = np.random.default_rng(point_count)
    points = sample_surface_cloud(v2gcli.read_shape(get_sample_file(tiny, class_name)), point_count, rng)
    points[:outlier_count] = points.mean(0) + rng.uniform(-2, 2, (outlier_count, 3)) * np.ptp(points, axis=0).max()
    return points + UTM_OFFSET


@pytest.mark.parametrize(
    "student", [*(name for name in STUDENTS if name != "pointnet"), "tests.inference.encoders:Talkative"]
)
def test_exported_student_agrees_with_predict(tiny, tmp_path, monkeypatch, student):
    monkeypatch.setattr(curvenet, "CURVE_LENGTH", 2)  # the same operators, in half the tracing time
    artifact = train_model(tiny, student)
    clouds = arrays.open_array(tiny.shapes.path, "points")[::7] * 40 + np.float64([300, 0, -20])
    scores, embeddings = export_session(artifact, tmp_path, student=student).run(None, {"points": clouds})
    model = v2gcli.load_model(artifact, student=student)
    assert np.abs(scores - predict_scores(model, clouds)).max() < 0.01
    assert np.allclose(embeddings, model.embed(clouds), rtol=1e-3, atol=1e-3)
    assert len(onnx.load(tmp_path / "m.onnx").graph.node) < 3000


def test_raw_scans_of_any_size_agree_with_predict(tiny, tmp_path):
    session, model = export_session(tiny.model, tmp_path), v2gcli.load_model(tiny.model)
    scans = [make_scan(tiny, name, count, count // 200) for name in CLASSES for count in (9, 128, 1000, 6000, 40, 101)]
    scans.append(np.concatenate([scans[2], np.zeros((50, 3))]))
    expected = predict_scores(model, scans)
    batch = np.array([np.pad(scan, [(0, 6000 - len(scan)), (0, 0)], constant_values=np.nan) for scan in scans])
    assert np.abs(session.run(None, {"points": batch})[0] - expected).max() < 0.01
    assert np.abs(session.run(None, {"points": scans[2][None]})[0] - expected[2]).max() < 0.01


def test_inlier_mask_equals_that_of_import(tiny):
    graph = onnx_preprocessing.compute_inlier_mask.to_model_proto(
        input_types=[DOUBLE[None, 3]], output_types=[BOOL[None]], ir_version=10
    )
    session, rng = create_runtime_session(graph.SerializeToString(), 1), np.random.default_rng(0)
    scans = [make_scan(tiny, name, count, count // 40) for name in CLASSES for count in (15, 400, 20_000)]
    sparse_floor = rng.uniform(-3, 3, (100, 3)) * [1, 1, 0] + UTM_OFFSET
    scans += [np.concatenate([make_scan(tiny, "mug", 3000, count), sparse_floor]) for count in (0, 300)]
    masks = [compute_inlier_mask(scan) for scan in scans]
    assert sum(np.count_nonzero(~mask) for mask in masks) > 1000
    for scan, mask in zip(scans, masks, strict=True):
        assert np.array_equal(session.run(None, {"points": scan})[0], mask)


def test_segmentation_model_labels_every_input_point(tiny, tmp_path):
    session, model = export_session(tiny.part_model, tmp_path), v2gcli.load_model(tiny.part_model)
    categories = json.loads(session.get_modelmeta().custom_metadata_map["categories"])
    scans = np.array([make_scan(tiny, name, 2000, 10) for name in categories])
    scans[:, -5:] = np.nan
    labels, scores = session.run(None, {"points": scans, "category": np.arange(len(categories))})
    expected = [model.predict(scan[:-5], category=name).labels for scan, name in zip(scans, categories, strict=True)]
    assert np.mean(labels[:, :-5] == expected) > 0.999
    assert len(np.unique(expected)) > len(categories)
    assert (labels[:, -5:] == -1).all()
    assert np.allclose(scores[:, :-5].sum(2), 100, atol=0.01)
    assert len((tmp_path / "m.classes.txt").read_text().splitlines()) == scores.shape[2]


def test_graph_includes_the_up_axis_the_size_and_the_classes(tiny, tmp_path):
    shapes = tiny.run_stage("import_shapes", tiny.data_directory, points=64, up="y")
    artifact = train_model(tiny, "pointnet", shapes, keep_size=True)
    model, cloud = v2gcli.load_model(artifact), make_scan(tiny, "chair", 64) - UTM_OFFSET
    clouds = np.array([cloud * 0.5, cloud * 0.5 + 7, cloud * 2])  # a size far outside the training range is ignored
    scores = export_session(artifact, tmp_path).run(None, {"points": clouds})[0]
    assert np.abs(scores - predict_scores(model, clouds)).max() < 0.01
    assert np.abs(scores[0] - scores[1]).max() < 0.01 < 1 < np.abs(scores[0] - scores[2]).max()

    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.classes.txt", "m.onnx"]
    graph = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(graph)
    assert ([opset.domain for opset in graph.opset_import], list(graph.functions)) == ([""], [])
    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    assert json.loads(metadata["classes"]) == (tmp_path / "m.classes.txt").read_text().split() == model.classes
    assert bytes(Path(v2gcli.__file__).parent) not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize(("name", "message"), [("Noisy", "only on 0 of 8"), ("Branching", "cannot be traced")])
def test_failed_export_keeps_the_existing_file(tiny, tmp_path, name, message):
    student = f"tests.inference.encoders:{name}"
    (tmp_path / "m.onnx").write_text("existing")
    with pytest.raises(v2gcli.V2GError, match=message):
        export_artifact(train_model(tiny, student), tmp_path / "m.onnx", student=student, force=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]
