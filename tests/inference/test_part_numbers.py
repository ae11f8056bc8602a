"""The source's part numbers are the labels in every output."""

import h5py
import numpy as np
import pytest

import v2gcli
from tests.datasets.builders import encode_hdf5, make_random_clouds, write_and_index_dataset, write_dataset
from tests.inference.commands import run_command
from v2gcli.datasets.index import compute_part_labels, match_parts
from v2gcli.io.ply import write_ply
from v2gcli.reports import segmentation_files
from v2gcli.store import arrays

POINT_COUNT = 64


def encode_batched_clouds(numbers, row_count=6, seed=0):
    """One class, whose points have `numbers[0]` below z = 0 and `numbers[1]` above it."""
    points = make_random_clouds(row_count, POINT_COUNT, seed=seed)
    return encode_hdf5(data=points, label=[0] * row_count, pid=np.take(numbers, (points[..., 2] > 0).astype(int)))


def read_ply_labels(path):
    records = path.read_bytes().partition(b"end_header\n")[2]
    return np.frombuffer(records, np.uint8).reshape(POINT_COUNT, -1)[:, -4:].copy().view("<i4").ravel()


def import_batched_clouds(directory, numbers):
    write_dataset(
        directory, {"train.h5": encode_batched_clouds(numbers, 16), "test.h5": encode_batched_clouds(numbers, seed=1)}
    )
    return v2gcli.import_shapes(directory, points=POINT_COUNT, keep_strays=True)


@pytest.mark.slow
def test_predict_outputs_the_source_part_numbers(tmp_path, capfd, monkeypatch):
    shapes = import_batched_clouds(tmp_path / "data", [2, 6])
    model = v2gcli.distill(shapes, task="partseg", student="pointnet", method="none", epochs=20, batch_size=8)
    points = make_random_clouds(1, POINT_COUNT, seed=2)[0]
    write_ply(tmp_path / "cloud.ply", points)
    figures, make_figure = [], segmentation_files._build_segmentation_figure
    monkeypatch.setattr(
        segmentation_files,
        "_build_segmentation_figure",
        lambda *values: figures.append(make_figure(*values)) or figures[0],
    )
    (line,) = run_command(capfd, "predict", model.path, tmp_path / "cloud.ply", "--out", tmp_path / "out").lines
    labels = v2gcli.read_shape(tmp_path / "out/cloud.ply").point_labels
    assert np.mean(labels == np.where(points[:, 2] > 0, 6, 2)) > 0.8
    assert line["parts"] == [
        {"label": number, "name": f"#{number}", "count": np.sum(labels == number)} for number in (2, 6)
    ]
    assert [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()] == ["#2", "#6"]


@pytest.mark.parametrize("numbers", [[2, 6], [0, 1000]])
@pytest.mark.slow
def test_exports_have_the_source_part_numbers(tmp_path, capfd, numbers):
    shapes = import_batched_clouds(tmp_path / "data", numbers)
    expected = np.take(numbers, arrays.open_array(shapes.path, "parts")[:])
    run_command(capfd, "export", shapes.path, tmp_path / "shapes.h5")
    with h5py.File(tmp_path / "shapes.h5") as file:
        assert np.array_equal(file["pid"], expected)
        assert file["part_numbers"][:].tolist() == numbers
    assert v2gcli.import_shapes(tmp_path / "shapes.h5", points=POINT_COUNT).info.parts == shapes.info.parts

    run_command(capfd, "export", shapes.path, tmp_path / "ply", "--format", "ply-points")
    exported = [read_ply_labels(path).tolist() for path in (tmp_path / "ply").rglob("*.ply")]
    assert sorted(exported) == sorted(expected.tolist())

    run_command(capfd, "export", v2gcli.render(shapes, size=32, views=4).path, tmp_path / "views.h5")
    with h5py.File(tmp_path / "views.h5") as file:
        assert np.unique(file["parts"]).tolist() == [0, numbers[0] + 1, numbers[1] + 1]


def test_classes_keep_numbers_that_overlap_or_resemble_shapenet_parts(tmp_path):
    content = encode_hdf5(data=make_random_clouds(2, 3), label=[0, 1], pid=[(2, 2, 6), (6, 2, 9)])
    dataset_index = write_and_index_dataset(tmp_path, {"a.h5": content})
    labels = compute_part_labels(dataset_index.parts)
    assert labels.tolist() == [2, 6, 2, 6, 9]
    assert [labels[entry.read().parts].tolist() for entry in dataset_index.shape_refs] == [[2, 2, 6], [6, 2, 9]]


def test_padding_adds_no_part(tmp_path):
    points = make_random_clouds(1, 6)
    points[0, 4:] = np.nan
    dataset_index = write_and_index_dataset(
        tmp_path, {"a.h5": encode_hdf5(data=points, label=[0], pid=[(2, 2, 6, 6, 0, 0)])}
    )
    assert compute_part_labels(dataset_index.parts).tolist() == [2, 6]


def test_several_sources_share_parts_by_number(tmp_path):
    write_dataset(
        tmp_path, {"train.h5": encode_batched_clouds([6, 9]), "test.h5": encode_batched_clouds([2, 6], seed=1)}
    )
    shapes = v2gcli.import_shapes([tmp_path / "train.h5", tmp_path / "test.h5"], points=POINT_COUNT)
    labels = compute_part_labels(shapes.info.parts)[arrays.open_array(shapes.path, "parts")[:]]
    assert len(shapes.info.parts) == 3
    assert [np.unique(rows).tolist() for rows in (labels[:6], labels[6:])] == [[6, 9], [2, 6]]


def test_named_parts_keep_their_indices_and_never_collide_with_numbers():
    assert compute_part_labels([("cup", "cup_part1"), ("cup", "cup_part2"), ("fan", "blade")]).tolist() == [0, 1, 2]
    assert compute_part_labels([("cup", "body"), ("cup", "#0")]).tolist() == [1, 0]


def test_numbered_parts_match_those_of_a_network_with_ordinal_names():
    stored_parts = [("fan", "fan_part1")] + [("cup", f"cup_part{n}") for n in range(1, 6)]
    assert match_parts([("cup", "#2"), ("cup", "#6"), ("cup", "#7")], stored_parts, "cup") == [1, 5, None]
    assert match_parts([("cup", "#6")], [("cup", "#2"), ("cup", "#6")], "cup") == [1]
