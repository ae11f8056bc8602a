import json
import shutil
import weakref

import numpy as np
import pytest
import torch
import trimesh

import v2gcli
from tests.inference.commands import get_sample_file
from tests.support import CLASSES, write_off
from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.inference.inputs import ShapeRef, ShapeSampler, list_shapes_in_paths
from v2gcli.inference.segmentation import accumulate_part_votes
from v2gcli.store import arrays
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.files import read_json
from v2gcli.store.model_config import SCORES_FILE
from v2gcli.store.shapes import ShapesReader
from v2gcli.structures.shape import Shape

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tiny):
    return v2gcli.load_model(tiny.model)


def sample_shape(shape_ref, model_config, up):
    return ShapeSampler(SamplingConfig.from_attributes(model_config), up, keep_geometry=True).sample_shape(shape_ref)


def test_file_gets_the_points_of_import_and_the_label_of_eval(tiny, model):
    table = ShapesReader(tiny.shapes.path).table
    normalised_shapes = [
        sample_shape(shape_ref, model.model_config, None).normalised_shape
        for shape_ref in list_shapes_in_paths(tiny.data_directory / name for name in table.names)
    ]
    assert np.array_equal(
        [shape.points for shape in normalised_shapes], arrays.open_array(tiny.shapes.path, "points")[:]
    )
    assert np.array_equal([shape.radius for shape in normalised_shapes], table.radii)
    scores = read_json(tiny.report.path / SCORES_FILE)
    predictions = model.predict([tiny.data_directory / name for name in scores["names"]])
    assert [model.classes.index(prediction.label) for prediction in predictions] == scores["predicted"]


@pytest.mark.parametrize("name", CLASSES)
def test_predictions_are_invariant_to_format_translation_and_scale(tiny, model, tmp_path, name):
    shape, expected = v2gcli.read_shape(get_sample_file(tiny, name)), model.predict(get_sample_file(tiny, name))
    for scale, shift in [(1, 0), (1000, [5000, -300, 40]), (0.01, [0, 0.2, 0])]:
        vertices = shape.vertices * scale + shift
        write_off(tmp_path / "a.off", vertices, shape.faces)
        for suffix, coordinates in {"obj": vertices, "stl": vertices, "glb": rotate_from_z_up(vertices, "y")}.items():
            trimesh.Trimesh(coordinates, shape.faces, process=False).export(tmp_path / f"a.{suffix}")
        predictions = model.predict(tmp_path)
        assert [prediction.label for prediction in predictions] == [expected.label] * 4
        assert all(prediction.scores == pytest.approx(expected.scores, abs=0.5) for prediction in predictions)


def test_up_axis_comes_from_the_argument_then_the_format_then_the_model(tiny, model):
    shape = v2gcli.read_shape(get_sample_file(tiny))
    upright, y_up_vertices = model.embed(shape), rotate_from_z_up(shape.vertices, "y")
    assert np.allclose(model.embed(Shape(y_up_vertices, shape.faces), up="y"), upright, atol=1e-4)
    assert np.allclose(model.embed(Shape(shape.vertices, shape.faces, up="y"), up="z"), upright, atol=1e-4)
    assert not np.allclose(model.embed(Shape(y_up_vertices, shape.faces)), upright, atol=0.01)


def test_single_input_returns_one_result_and_collections_return_lists(tiny, model, tmp_path):
    clouds = arrays.open_array(tiny.shapes.path, "points")[:3]
    np.save(tmp_path / "stack.npy", clouds)
    prediction = model.predict(clouds[2])
    assert (prediction.label, prediction.score) == next(iter(prediction.scores.items()))
    assert sum(prediction.scores.values()) == pytest.approx(100, abs=1e-3)
    for shapes in (clouds, list(clouds), torch.from_numpy(clouds), tmp_path / "stack.npy", iter(clouds)):
        assert model.predict(shapes)[2].scores == pytest.approx(prediction.scores, abs=1e-3)
    assert [model.embed(shapes).shape for shapes in (clouds[0], clouds, [])] == [(1024,), (3, 1024), (0, 1024)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (np.zeros((3, 100)), "is not a cloud"),
        (np.zeros((100, 3)), "in one place"),
        ([np.eye(3), np.full((9, 3), np.nan)], r"shape\[1\]: .*finite"),
        ([[0.0, 1.0, 2.0]], "NumPy array"),
        ("absent.off", "absent.off: there is no such file"),
    ],
)
def test_invalid_shapes_are_named(model, shapes, message):
    with pytest.raises(v2gcli.InputError, match=message):
        model.predict(shapes)


def test_copied_directory_loads_and_a_damaged_one_is_rejected(tiny, model, tmp_path):
    directory = shutil.copytree(tiny.model.path, tmp_path / "mine")
    state = torch.get_rng_state()
    assert v2gcli.load_model(directory).predict(get_sample_file(tiny)) == model.predict(get_sample_file(tiny))
    assert torch.equal(state, torch.get_rng_state())
    (directory / "model.json").write_text(json.dumps(read_json(directory / "model.json") | {"up": "y"}))
    with pytest.raises(v2gcli.InputError, match=r"model\.json has been altered"):
        v2gcli.load_model(directory)
    (directory / "manifest.json").unlink()
    with pytest.raises(v2gcli.InputError, match="entire directory"):
        v2gcli.load_model(directory)


def test_key_is_resolved_and_other_artifact_kinds_are_rejected(tiny):
    assert v2gcli.load_model(tiny.model.key[:8], artifacts=tiny.store).classes == list(CLASSES)
    with pytest.raises(v2gcli.InputError, match="Name a model"):
        v2gcli.load_model(tiny.shapes)


def test_a_model_pretrained_on_classes_predicts_them(tiny):
    pretrained = tiny.run_stage("pretrain", tiny.shapes, student="pointnet", tasks="class", epochs=1)
    assert set(v2gcli.load_model(pretrained).predict(get_sample_file(tiny)).scores) == set(CLASSES)


@pytest.mark.parametrize("up", "xyz")
def test_labels_propagate_from_the_samples_to_every_point(model, up):
    cloud = np.random.default_rng(0).uniform(-1, 1, (70_000, 3)) * [9, 1, 1] + 1e6
    sampled = sample_shape(ShapeRef("bar", lambda: Shape(cloud)), model.model_config, up)
    is_right_half = cloud[:, 0] > 1e6
    labels = accumulate_part_votes(
        sampled, np.eye(2)[is_right_half[sampled.normalised_shape.source_indices].astype(int)]
    ).argmax(1)
    assert (labels == is_right_half)[np.abs(cloud[:, 0] - 1e6) > 1].all()


def test_triangles_of_a_polygon_share_a_label(tiny, model):
    shape = v2gcli.read_shape(get_sample_file(tiny))
    paired = Shape(shape.vertices, shape.faces, np.arange(len(shape.faces)) // 2)
    probabilities = np.random.default_rng(0).random((model.model_config.points, 3))
    labels = accumulate_part_votes(
        sample_shape(ShapeRef("chair", lambda: paired), model.model_config, None), probabilities
    ).argmax(1)
    assert (labels == labels[paired.polygons * 2]).all()
    assert len(set(labels)) == 3


@pytest.mark.parametrize("model", ["model", "part_model"])
def test_large_shapes_are_not_held_for_a_whole_batch(tiny, model):
    cloud, live_shapes, counts = np.random.default_rng(0).random((600_000, 3)), weakref.WeakValueDictionary(), []

    def read_shape():
        live_shapes[len(counts)] = shape = Shape(cloud)
        counts.append(len(live_shapes))
        return shape

    loaded = v2gcli.load_model(getattr(tiny, model), threads=1)
    options = {"category": "chair"} if loaded.is_segmenter else {}
    assert (
        sum(1 for _ in loaded.iterate_predictions([ShapeRef("large", read_shape)] * 6, keep_strays=True, **options))
        == 6
    )
    assert max(counts) <= (4 if loaded.is_segmenter else 1)
