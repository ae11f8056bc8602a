"""Clouds as scanners, depth cameras and photogrammetry save them."""

import io

import laspy
import numpy as np
import pytest

from tests.datasets.builders import encode_hdf5, encode_npy, make_random_clouds, write_and_index_dataset
from tests.io.box import FACES, POINTS, VERTICES, assert_box, assert_rejected, format_lines, parse_content
from v2gcli.io.arrays import is_depth_frame

UTM = np.array([500_000, 5_400_000, 300])


def encode_las(version, point_format, compress):
    header = laspy.LasHeader(version=version, point_format=point_format)
    header.scales, header.offsets = np.full(3, 1e-4), UTM
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = (POINTS + UTM).T
    cloud.write(buffer := io.BytesIO(), do_compress=compress)
    return buffer.getvalue()


@pytest.mark.parametrize(("version", "point_format"), [("1.2", 0), ("1.2", 3), ("1.4", 7)])
@pytest.mark.parametrize("suffix", [".las", ".laz"])
def test_las_keeps_its_precision_and_detects_truncation(version, point_format, suffix):
    data = encode_las(version, point_format, suffix == ".laz")
    shape = parse_content(data, suffix)
    np.testing.assert_allclose(shape.vertices - UTM, POINTS, atol=1e-8)
    assert shape.up == "z"
    assert_rejected(data[:-100], suffix, "")


def format_ptx_scan(points, matrix):
    header = f"{len(points)}\n1\n0 0 0\n1 0 0\n0 1 0\n0 0 1\n" + format_lines("{} {} {} {}", np.array(matrix))
    return header + format_lines("{} {} {} 0.5 10 20 30", points)


def test_ptx_registers_each_scan_and_drops_empty_returns():
    rotation = [[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [10, 0, 0, 1]]
    text = format_ptx_scan(POINTS, np.eye(4)) + format_ptx_scan(np.array([[0, 0, 0], [1, 2, 3]]), rotation)
    shape = parse_content(text, ".ptx")
    np.testing.assert_allclose(shape.vertices, [*POINTS, [8, 1, 3]])
    assert shape.placeholders == 1
    assert_rejected(text[: text.rindex("1 2 3")], ".ptx", "declares 2 points")
    assert_rejected(format_lines("{} {} {}", POINTS), ".ptx", "PTX scan's header")


@pytest.mark.parametrize(
    "header", ["", "#   POINT3D_ID, X, Y, Z, R, G, B, ERROR, TRACK[] as (IMAGE_ID, POINT2D_IDX)\n"]
)
def test_colmap_points_beside_its_cameras(tmp_path, header):
    rows = "".join(f"{3 * i} {x} {y} {z} 9 9 9 0.4{' 1 2' * (2 + i % 3)}\n" for i, (x, y, z) in enumerate(POINTS))
    images = "# Image list with two lines of data per image:\n1 1 0 0 0 0 0 0 1 a.jpg\n" + "1.5 2.5 -1 " * 99
    (entry,) = write_and_index_dataset(tmp_path, {"points3D.txt": header + rows, "images.txt": images}).shape_refs
    np.testing.assert_array_equal(entry.read().shape.vertices, POINTS)


def make_depth_frame(height, width, seed=0):
    """A pinhole camera's noisy view of a ball before a slanted wall."""
    generator = np.random.default_rng(seed)
    v, u = np.meshgrid(np.linspace(-0.4, 0.4, height), np.linspace(-0.5, 0.5, width), indexing="ij")
    ball = 0.09 - (u - generator.uniform(-0.2, 0.2)) ** 2 - v**2
    depth = np.where(ball > 0, 2 - np.sqrt(np.abs(ball)), 3 + u) + generator.normal(0, 0.005, u.shape)
    return np.stack([u * depth, v * depth, depth], axis=-1)


def format_grid_table(pattern, frame):
    rows, columns = np.indices(frame.shape[:2])
    return format_lines(pattern, np.column_stack([rows.ravel(), columns.ravel(), frame.reshape(-1, 3)]))


@pytest.mark.parametrize("extra_columns", ["", " 0.7", " 10 20 30", " 0.7 10 20 30"])
def test_a_scanners_row_and_column_are_not_coordinates(extra_columns):
    frame = make_depth_frame(9, 12)
    shape = parse_content(format_grid_table("{:.0f} {:.0f} {} {} {}" + extra_columns, frame), ".xyz")
    np.testing.assert_allclose(shape.vertices, frame.reshape(-1, 3))


def test_a_height_map_keeps_its_integer_x_and_y():
    noise = np.random.default_rng(0).random((9, 12, 3))
    for extra_columns in (" 10 20 30", " 0.6 0 -0.8", " {3} {4} 0.5"):
        assert parse_content(format_grid_table("{0:.0f} {1:.0f} {2}" + extra_columns, noise), ".xyz").vertices[
            -1, :2
        ].tolist() == [
            8,
            11,
        ]
    assert_rejected(format_grid_table("{:.0f} {:.0f} {} {} {}", noise), ".xyz", "a row and a column, or x and y")


def encode_npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize("size", [(12, 16), (48, 64), (240, 320), (16, 900)])
@pytest.mark.parametrize("empty", [np.nan, 0])
def test_a_depth_frame_is_one_cloud(tmp_path, size, empty):
    frame = make_depth_frame(*size, seed=size[0]).astype(np.float32)
    frame[np.random.default_rng(0).random(size) < 0.3] = frame[: size[0] // 4] = empty
    entries = write_and_index_dataset(
        tmp_path, {"a.npy": encode_npy(frame), "b.h5": encode_hdf5(xyz=frame), "c.npz": encode_npz(points=frame)}
    ).shape_refs
    assert len(entries) == 3
    for entry in entries:
        np.testing.assert_array_equal(entry.read().shape.vertices, frame[np.isfinite(frame[..., 0])])


@pytest.mark.parametrize("seed", range(10))
def test_batches_are_not_depth_frames(seed):
    generator = np.random.default_rng(seed)
    rows, points = generator.integers(8, 200), generator.integers(8, 2000)
    unordered = make_random_clouds(rows, points, seed=seed)
    by_x = np.take_along_axis(unordered, np.argsort(unordered[..., :1], axis=1), axis=1)
    moving = unordered[0] + np.linspace(0, 30, rows)[:, None, None]
    growing_surface = make_depth_frame(30, 30).reshape(-1, 3) * np.linspace(1, 1.5, rows)[:, None, None]
    for batch in (unordered, by_x, moving, growing_surface):
        assert not is_depth_frame(batch.shape, batch.__getitem__)


def test_npz_clouds_and_meshes():
    for arrays in ({"normals": -POINTS, "Points": POINTS}, {"arr_0": POINTS}, dict(zip("xyz", POINTS.T, strict=True))):
        np.testing.assert_array_equal(parse_content(encode_npz(**arrays), ".npz").vertices, POINTS)
    assert_box(parse_content(encode_npz(v=VERTICES, faces=FACES), ".npz"))
    assert_rejected(encode_npz(a=POINTS, b=POINTS), ".npz", "cannot tell which")
    assert_rejected(encode_npz(points=POINTS.astype(object)), ".npz", "pickled")
    assert_rejected(encode_npz(points=POINTS)[:-30], ".npz", "not valid NPZ")


def test_npz_batches_and_other_arrays_in_a_directory(tmp_path):
    files = {
        "train.npz": encode_npz(points=make_random_clouds(3), labels=["a", "b", "a"]),
        "cameras.npz": encode_npz(world=np.eye(4)),
    }
    index = write_and_index_dataset(tmp_path, files)
    assert [(entry.label, entry.split) for entry in index.shape_refs] == [(label, "train") for label in "aba"]
    np.testing.assert_array_equal(index.shape_refs[2].read().shape.vertices, make_random_clouds(3)[2])


def test_a_cloud_is_not_lost_beside_a_marker():
    cloud = np.random.default_rng(0).random((200, 3)).round(4)
    text = format_lines("v {} {} {}", np.vstack([VERTICES, cloud]))
    np.testing.assert_array_equal(parse_content(text + "f 1 2 3\n", ".obj").vertices[5:], cloud)
    assert_rejected(text + format_lines("f {} {} {}", FACES + 1), ".obj", "either could be the shape")
