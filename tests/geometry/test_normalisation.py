import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from tests.geometry.helpers import NO_FACES, load_demo_sample, make_box_mesh, make_normalised_shape
from v2gcli.errors import InputError
from v2gcli.geometry.frames import rotate_from_z_up, sample_rotation_matrix
from v2gcli.geometry.sampling import sample_farthest_points


def compute_evenness(points):
    gaps = KDTree(points).query(points, k=2)[0][:, 1]
    return gaps.min() / gaps.mean()


@pytest.mark.parametrize("point_count", [33, 500, 20_000])
def test_farthest_points_match_the_reference_loop(point_count):
    points = np.random.default_rng(point_count).normal(size=(point_count, 3)) * (1, 2, 0.3)
    expected_indices = [np.linalg.norm(points - (points.min(axis=0) + points.max(axis=0)) / 2, axis=1).argmax()]
    while len(expected_indices) < 33:
        expected_indices.append(cdist(points, points[expected_indices]).min(axis=1).argmax())
    assert sample_farthest_points(points, 33).tolist() == expected_indices


@pytest.mark.parametrize("sampler", ["builtin", "meshlab"])
@pytest.mark.parametrize(("label", "count"), [("chair", 1024), ("jug", 2048), ("lamp", 100)])
def test_points_are_even_and_lie_on_their_triangles(label, count, sampler):
    if sampler == "meshlab":
        pytest.importorskip("pymeshlab", exc_type=ImportError)
    shape, rotation = load_demo_sample(label).shape, sample_rotation_matrix(np.random.default_rng(1))
    normalised = make_normalised_shape(
        shape.vertices, shape.faces, count=count, sampler=sampler, up="y", rotation=rotation
    )

    def convert_to_source_frame(points):
        return rotate_from_z_up(points @ rotation, "y") * normalised.radius + normalised.centre

    assert (normalised.points.shape, normalised.points.dtype) == ((count, 3), np.float32)
    assert np.abs(normalised.points.mean(axis=0)).max() < 1e-5
    assert np.linalg.norm(normalised.points, axis=1).max() == pytest.approx(1)
    assert compute_evenness(normalised.points) > 0.75
    points, triangles = convert_to_source_frame(normalised.points), shape.vertices[shape.faces]
    assert np.allclose(trimesh.triangles.closest_point(triangles[normalised.source_indices], points), points, atol=1e-5)
    assert np.allclose(
        convert_to_source_frame(normalised.vertices)[normalised.faces], triangles[normalised.face_indices], atol=1e-5
    )


def test_every_side_of_a_box_is_sampled_by_area():
    sides = np.bincount(
        np.abs(trimesh.Trimesh(*make_box_mesh()).face_normals).argmax(axis=1)[
            make_normalised_shape(*make_box_mesh()).source_indices
        ]
    )
    assert np.allclose(sides / 1024, np.array([6, 3, 2]) / 11, atol=0.03)


def test_the_seed_chooses_the_points():
    first, repeated, reseeded = (make_normalised_shape(*make_box_mesh(), seed=2**63 + k).points for k in (1, 1, 2))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, reseeded)


VARIANTS = {
    "far away": lambda v, f: (v + np.array([5e5, 4e6, 100]), f),
    "tiny": lambda v, f: (v * 1e-200, f),
    "huge": lambda v, f: (v * 1e200, f),
    "float32": lambda v, f: ((v * 25.4).astype(np.float32), f),
    "unwelded": lambda v, f: (v[f.ravel()], np.arange(f.size).reshape(-1, 3)),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("label", ["chair", "vase"])
def test_a_duplicate_gives_the_same_points(label, variant):
    shape = load_demo_sample(label).shape
    original, other = (
        make_normalised_shape(shape.vertices, shape.faces),
        make_normalised_shape(*VARIANTS[variant](shape.vertices, shape.faces)),
    )
    assert (KDTree(original.points).query(other.points)[0] < 1e-3).mean() > 0.98


def test_duplicate_and_degenerate_faces_and_unused_vertices_are_dropped():
    vertices, faces = make_box_mesh()
    extra = [(np.nan, 0, 0), (1e30, 0, 0), (vertices[0] + vertices[1]) / 2]
    dirty_faces = np.concatenate([faces, faces[:, ::-1], faces + 8, [(0, 0, 1), (0, 18, 1)]])
    dirty = make_normalised_shape(np.concatenate([vertices, vertices, extra]), dirty_faces)
    assert dirty.face_indices.tolist() == list(range(12))
    assert len(dirty.vertices) == 8
    assert np.array_equal(dirty.points, make_normalised_shape(vertices, faces).points)


def test_a_meshs_own_cloud_keeps_its_frame_and_order():
    points = make_normalised_shape(*make_box_mesh()).points
    again = make_normalised_shape(points * 3.0 + 7)
    assert np.allclose(again.points, points, atol=1e-5)
    assert again.source_indices.tolist() == list(range(1024))
    assert again.faces.shape == again.vertices.shape == (0, 3)


def test_downsampling_ignores_order_and_density():
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(range(150), range(150), [0.0]), axis=-1).reshape(-1, 3)
    cloud = np.concatenate([grid, rng.uniform(size=(50_000, 3))]) + 4e6
    downsampled = make_normalised_shape(cloud, count=256)
    assert np.array_equal(downsampled.points, make_normalised_shape(rng.permutation(cloud), count=256).points)
    assert compute_evenness(downsampled.points) > 0.7
    assert (downsampled.source_indices >= len(grid)).sum() <= 1


@pytest.mark.parametrize("repeat_count", [1, 20])
def test_too_few_distinct_points_are_repeated_evenly(repeat_count):
    cloud = np.tile(np.random.default_rng(0).normal(size=(100, 3)), (repeat_count, 1))
    assert set(np.bincount(make_normalised_shape(cloud).source_indices % 100)) == {10, 11}


@pytest.mark.parametrize(
    ("vertices", "faces", "cause"),
    [
        (np.ones((50, 3)), NO_FACES, "one place"),
        (np.empty((0, 3)), NO_FACES, "no points"),
        ([(0, 0, 0), (1, np.inf, 0)], NO_FACES, "infinite"),
        ([(0, 0, 0), (1, np.nan, 0), (0, 1, 0)], [(0, 1, 2)], "NaN"),
        ([(0, 0, 0), (0.1, 0.2, 0.3), (0.3, 0.6, 0.9)], [(0, 1, 2)], "area"),
        (np.ones((3, 3)), [(0, 1, 2)], "area"),
        (np.eye(3), [(0, 1, 3)], "outside"),
    ],
)
def test_degenerate_input_is_rejected(vertices, faces, cause):
    with pytest.raises(InputError, match=cause):
        make_normalised_shape(np.array(vertices), np.array(faces))
