"""Polygon triangulation, and invalid points."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.datasets.builders import encode_hdf5, encode_npy, write_and_index_dataset
from tests.io.box import POINTS, VERTICES, assert_rejected, compute_area, format_lines, parse_content
from v2gcli.errors import InputError
from v2gcli.io.assembly import make_mesh


def assert_tiled(outline, generator):
    """The triangles all face the polygon's way and add up to its area, from any first corner and in any pose."""
    outline = np.roll(np.array(outline, float), generator.integers(len(outline)), axis=0)
    x, y = outline.T
    pose = Rotation.random(random_state=generator).as_matrix()
    vertices = np.column_stack([x, y, 0 * x]) @ pose.T + generator.normal(size=3)
    shape = make_mesh(vertices, np.arange(len(x)), np.array([len(x)]))
    assert len(shape.faces) == len(x) - 2
    assert compute_area(shape) == pytest.approx((x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2)
    a, b, c = shape.vertices[shape.faces.T]
    assert (np.cross(b - a, c - a) @ pose[:, 2] > -1e-9).all()


def test_random_star_polygons():
    generator = np.random.default_rng(0)
    for size in generator.integers(4, 40, 200):
        angles = (np.arange(size) + generator.random(size)) * 2 * np.pi / size
        assert_tiled(
            generator.uniform(0.1, 1, (size, 1)) * np.column_stack([np.cos(angles), np.sin(angles)]), generator
        )


def test_random_rectilinear_polygons_with_collinear_corners():
    generator = np.random.default_rng(0)
    for width in generator.integers(2, 12, 200):
        top_corners = [
            (x + side, height) for x, height in enumerate(generator.integers(1, 4, width)) for side in (0, 1)
        ]
        assert_tiled([*[(x, 0) for x in range(width + 1)], *top_corners[::-1]], generator)


def test_a_polygon_with_a_bridge_to_a_hole():
    outline = [(0, 0), (4, 0), (4, 4), (0, 4), (0, 0), (1, 1), (1, 3), (3, 3), (3, 1), (1, 1)]
    for seed in range(60):
        assert_tiled(outline, np.random.default_rng(seed))


def test_triangles_map_to_the_files_faces_and_unused_vertices_are_dropped():
    vertices = np.vstack([[np.nan, 0, 0], VERTICES])
    shape = make_mesh(vertices, np.array([1, 2, 4, 3, 1, 2, 5, 7, 8]), np.array([4, 2, 3]))
    assert shape.polygons.tolist() == [0, 0, 2]
    np.testing.assert_array_equal(shape.vertices, vertices[[1, 2, 3, 4, 5, 7, 8]])
    np.testing.assert_array_equal(shape.vertices[shape.faces], vertices[[[1, 2, 4], [1, 4, 3], [5, 7, 8]]])


def test_a_polygon_past_the_limit_is_rejected():
    with pytest.raises(InputError, match="10,001 corners, over the limit"):
        make_mesh(VERTICES, np.arange(10_001) % 8, np.array([10_001]))


INVALID_INDICES = [0, 0, 7, 20]
ROWS = np.insert(POINTS, INVALID_INDICES, [[np.nan] * 3, [np.inf] * 3, [np.nan, -np.inf, np.nan], [np.nan] * 3], axis=0)
VALID_MASK = np.insert(np.ones(20, bool), INVALID_INDICES, False)
PLY = "ply\nformat binary_little_endian 1.0\nelement vertex 24\n{}end_header\n"
FORMS = {
    ".npy": encode_npy,
    ".h5": lambda rows: encode_hdf5(points=rows),
    ".xyz": lambda rows: format_lines("{} {} {}", rows),
    ".csv": lambda rows: "z,x,y,i\n" + format_lines("{2},{0},{1},7", rows).replace("inf", "Infinity"),
    ".txt": lambda rows: format_lines("{} {} {}", rows).replace("nan", "-1.#IND00", 2).replace("nan", "-nan(ind)"),
    ".pcd": lambda rows: "FIELDS x y z\nWIDTH 24\nHEIGHT 1\nDATA ascii\n" + format_lines("{} {} {}", rows),
    ".ply": lambda rows: PLY.format("".join(f"property double {axis}\n" for axis in "xyz")).encode() + rows.tobytes(),
}


@pytest.mark.parametrize("suffix", FORMS)
def test_invalid_points_are_dropped_and_masked(suffix):
    shape = parse_content(FORMS[suffix](ROWS), suffix)
    np.testing.assert_array_equal(shape.vertices, POINTS)
    np.testing.assert_array_equal(shape.measured, VALID_MASK)
    assert shape.placeholders == 4


@pytest.mark.parametrize("suffix", FORMS)
def test_a_partly_finite_row_or_no_finite_row_is_rejected(suffix):
    rows = ROWS.copy()
    rows[0, 1] = 5
    assert_rejected(FORMS[suffix](rows), suffix, "finite")
    assert_rejected(FORMS[suffix](np.full((24, 3), np.nan)), suffix, "no valid point")


def test_a_batched_arrays_part_labels_follow_the_valid_points(tmp_path):
    parts = np.where(VALID_MASK, np.arange(24) % 3, -1)
    (entry,) = write_and_index_dataset(
        tmp_path, {"a.h5": encode_hdf5(data=ROWS[None], label=[0], pid=parts[None])}
    ).shape_refs
    sample = entry.read()
    np.testing.assert_array_equal(sample.shape.vertices, POINTS)
    np.testing.assert_array_equal(sample.parts, parts[VALID_MASK])


def test_text_that_starts_with_invalid_points_is_a_cloud(tmp_path):
    (entry,) = write_and_index_dataset(
        tmp_path, {"a.txt": "nan nan nan\n" * 500 + format_lines("{} {} {}", POINTS)}
    ).shape_refs
    assert entry.read().shape.placeholders == 500
