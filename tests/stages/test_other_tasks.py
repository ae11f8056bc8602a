"""Part segmentation and reconstruction, through every stage."""

import json
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import v2gcli
from tests.support import QUICK_TEACHER
from v2gcli.ops.neighbours import compute_chamfer_distance
from v2gcli.store import arrays
from v2gcli.store.files import read_json
from v2gcli.store.shapes import ShapesReader
from v2gcli.training.model_wrapper import StudentWrapper

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def segmenter(tiny):
    return tiny.run_stage("train_teacher", tiny.views, task="partseg", epochs=10, batch_size=8, **QUICK_TEACHER)


@pytest.mark.parametrize("mode", ["mesh", "points"])
def test_images_are_labelled_with_their_categorys_parts(tiny, mode):
    views = v2gcli.render(tiny.shapes, size=32, views=4, mode=mode)
    classes, parts = tiny.shapes.info.classes, tiny.shapes.info.parts
    for label, pixels in zip(
        ShapesReader(tiny.shapes.path).table.labels, arrays.open_array(views.path, "parts")[:], strict=True
    ):
        background, *shown = np.unique(pixels)
        assert background == 0
        assert {parts[part - 1][0] for part in shown} == {classes[label]}


def test_teacher_and_student_learn_parts(tiny, segmenter):
    history = read_json(segmenter.path / "history.json")
    assert history[-1]["loss"] < 0.6 * history[0]["loss"]
    untrained = v2gcli.distill(tiny.shapes, task="partseg", method="none", epochs=0)
    assert tiny.part_model.summary["instance_miou"] > untrained.summary["instance_miou"] + 25


@pytest.mark.parametrize("student", ["pointnet", "pointnet2", "dgcnn"])
def test_students_take_the_teachers_task(segmenter, student):
    model = v2gcli.distill(segmenter, student=student, epochs=1)
    assert model.summary["task"] == "partseg"
    assert v2gcli.eval(model).summary["instance_miou"] == model.summary["instance_miou"]


def test_the_point_decoder_learns_from_dense_features_alone(tiny):
    """With no task loss and no decay, only the points' descriptors can move the decoder's weights."""
    teacher = v2gcli.train_teacher(tiny.views, task="partseg", frozen=True, **tiny.probe_settings)
    models = (v2gcli.distill(teacher, epochs=epochs, task_weight=0, set={"weight_decay": 0}) for epochs in (0, 1))
    before, after = (load_file(model.path / "weights.safetensors") for model in models)
    layers = [name for name in before if name.startswith("head.decoder.") and name.endswith("weight")]
    assert layers
    assert not any(torch.equal(before[name], after[name]) for name in layers)


def test_compare_scores_miou(segmenter):
    assert v2gcli.compare(segmenter, epochs=1, seeds=1).summary["metric"] == "instance_miou"


def test_the_published_unet_starts_from_the_autoencoder(tiny):
    settings = {"task": "partseg", "recipe": "paper", "epochs": 1, "set": {"learning_rate": 0}, **QUICK_TEACHER}
    teacher = v2gcli.train_teacher(tiny.views, **settings)
    unet_weights, autoencoder_weights = (
        load_file(network.path / "weights.safetensors") for network in (teacher, teacher.get_parent("autoencoder"))
    )
    counters = [
        name for name in autoencoder_weights if name.startswith("encoder.") and name.endswith("num_batches_tracked")
    ]
    assert counters
    assert all(torch.equal(unet_weights[name], 2 * autoencoder_weights[name]) for name in counters)


def test_foldingnet_learns_from_shapes_with_no_labels(tiny):
    views = v2gcli.render(tiny.primitives, size=32, views=4)
    teacher = v2gcli.train_teacher(views, task="recon", epochs=1, **QUICK_TEACHER)
    model = v2gcli.distill(teacher, student="foldingnet", epochs=2, batch_size=8)
    first, second = read_json(model.path / "history.json")
    assert second["task"] < first["task"]
    student = StudentWrapper.from_directory(model.path, None)
    test_indices = ShapesReader(tiny.shapes.path).table.get_split_indices("test")
    points = torch.from_numpy(arrays.open_array(tiny.shapes.path, "points")[:][test_indices])
    with torch.no_grad():
        distances = torch.cdist(student.network.eval()({"points": points})[0], points)
    expected = torch.maximum(distances.amin(1).mean(1), distances.amin(2).mean(1)).mean()
    untrained = v2gcli.distill(tiny.primitives, task="recon", student="foldingnet", method="none", epochs=0)
    trained_chamfer, untrained_chamfer = (
        v2gcli.eval(network, on=tiny.shapes, precision="float32").summary["chamfer"] for network in (model, untrained)
    )
    assert trained_chamfer == pytest.approx(float(expected), rel=1e-3)
    assert trained_chamfer < 0.8 * untrained_chamfer


def test_a_reconstruction_matches_its_input_without_collapsing(tiny):
    """A decoder that has collapsed, to one point or to one shape for all, lowers its loss too."""
    shapes = v2gcli.import_shapes(tiny.data_directory, points=64, up="z")
    student = StudentWrapper.from_directory(v2gcli.distill(shapes, task="recon", method="none", epochs=0).path, None)
    student.network.head.decoder.grid_side = 8  # the weights serve any grid, and a small one is quick
    points = torch.from_numpy(arrays.open_array(shapes.path, "points")[::3])
    optimiser = torch.optim.AdamW(student.network.train().parameters(), 5e-4)
    torch.manual_seed(0)
    for _ in range(60):
        optimiser.zero_grad()
        reconstructions = student.network({"points": points})[0]
        student.task.compute_losses(reconstructions, {"points": points}, None)["task"].backward()
        optimiser.step()
    matched, mismatched = (
        compute_chamfer_distance(clouds.detach(), points, augmented=True).mean()
        for clouds in (reconstructions, reconstructions.roll(4, 0))
    )
    assert reconstructions.std(1).mean() > 0.6 * points.std(1).mean()
    assert matched < 0.8 * mismatched


@pytest.mark.parametrize("release", ["v0", "v0_normal"])
def test_real_shapenetpart_files_go_through_every_stage(real_data, tmp_path, release):
    name = f"shapenetcore_partanno_segmentation_benchmark_{release}"
    with zipfile.ZipFile(real_data / "layout-samples.zip") as archive:
        archive.extractall(tmp_path, [member for member in archive.namelist() if member.startswith(f"{name}/")])
    directory = tmp_path / name
    files = sorted([*directory.glob("*/points/*.pts"), *directory.glob("0*/*.txt")])
    sample_names = [f"shape_data/{file.relative_to(directory).parts[0]}/{file.stem}" for file in files]
    for split, split_names in {"train": sample_names[:-1], "val": [], "test": sample_names[-1:]}.items():
        (directory / "train_test_split" / f"shuffled_{split}_file_list.json").write_text(json.dumps(split_names))
    views = v2gcli.render(directory, size=32)
    model = v2gcli.distill(v2gcli.train_teacher(views, task="partseg", epochs=1, **QUICK_TEACHER), epochs=1)
    assert (views.summary["views"], model.get_parent("shapes").summary["points"]) == (16, 2048)
    assert list(read_json(v2gcli.eval(model).path / "scores.json")["by_class"]) == ["table"]
