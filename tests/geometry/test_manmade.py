from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial import KDTree

from v2gcli import InputError
from v2gcli.geometry.primitives import MAX_LEAVES, PRIMITIVE_TYPE_NAMES, generate_manmade, lofts, solids
from v2gcli.geometry.primitives.lofts import CUTTER, SOLID, Profile, Section

pytestmark = pytest.mark.slow  # the generator takes about 20 s to compile

SAMPLE_COUNT = 40_000


@pytest.fixture(scope="module")
def objects():
    return [generate_manmade(0, index, count=512) for index in range(300)]


def make_loft(centre, extents, role=SOLID, section=Section.SQUARE, profile=Profile.STRAIGHT):
    part, state = np.zeros(lofts.COLUMN_COUNT), solids.make_random_state(0, 0)
    part[:12], part[lofts.ROLE] = [*centre, *np.diag(extents).ravel()], role
    lofts.sample_section(state, part, section)
    lofts.sample_profile(state, part, profile)
    return part


def sample_lofts(parts, removes_hidden=True):
    (points, normals), part_indices = np.empty((2, SAMPLE_COUNT, 3)), np.empty(SAMPLE_COUNT, np.int64)
    assert lofts.sample_surface(
        solids.make_random_state(0, 1), np.stack(parts), removes_hidden, points, normals, part_indices
    )
    return points, normals, part_indices


def estimate_volume_per_area(points, normals):
    """By the divergence theorem, which holds only for uniform samples with outward normals."""
    return (points * normals).sum(axis=1).mean() / 3


def test_objects_are_normalised_and_labelled(objects):
    for sample in objects:
        np.testing.assert_allclose(sample.points.mean(axis=0), 0, atol=1e-5)
        assert np.linalg.norm(sample.points, axis=1).max() == pytest.approx(1, abs=1e-5)
        np.testing.assert_allclose(np.linalg.norm(sample.normals, axis=1), 1, atol=1e-5)
        assert len(np.unique(sample.points, axis=0)) == 512
        assert sample.instances.max() < MAX_LEAVES
    assert set(np.concatenate([sample.types for sample in objects])) == set(range(len(PRIMITIVE_TYPE_NAMES)))
    assert np.median([len(set(sample.instances)) for sample in objects]) >= 2


def test_an_object_depends_only_on_seed_and_index(objects):
    indices = range(59, -1, -1)
    with ThreadPoolExecutor(4) as pool:
        for index, sample in zip(indices, pool.map(lambda i: generate_manmade(0, i, count=512), indices), strict=True):
            np.testing.assert_array_equal(sample.points, objects[index].points)
    assert not np.array_equal(generate_manmade(1, 0, count=512).points, objects[0].points)


def test_about_60_percent_of_clouds_are_evenly_spaced(objects):
    spacings = [KDTree(sample.points).query(sample.points, 2)[0][:, 1] for sample in objects]
    assert np.mean([spacing.min() > 0.5 * np.median(spacing) for spacing in spacings]) == pytest.approx(0.6, abs=0.08)


def test_objects_are_mostly_axis_aligned_and_symmetric_about_a_vertical_plane(objects):
    def is_symmetric(points, axis):
        points = points - (points.min(axis=0) + points.max(axis=0)) / 2
        return KDTree(points).query(points * np.where(np.arange(3) == axis, -1, 1))[0].max() < 0.2

    assert np.mean([np.abs(sample.normals).max(axis=1) > 0.999 for sample in objects]) > 0.4
    assert np.mean([is_symmetric(sample.points, 0) or is_symmetric(sample.points, 1) for sample in objects]) > 0.65
    assert np.mean([is_symmetric(sample.points, 2) for sample in objects]) < 0.45


@pytest.mark.parametrize("extents", [(1, 2, 3), (-1, 2, 3)])
def test_a_box_is_sampled_by_area_with_outward_normals_in_either_handedness(extents):
    points, normals, _ = sample_lofts([make_loft((0, 0, 0), extents)])
    np.testing.assert_allclose(np.abs(normals).mean(axis=0), np.array([6, 3, 2]) / 11, atol=0.01)
    assert estimate_volume_per_area(points, normals) == pytest.approx(48 / 88, rel=0.01)


# The quadrilaterals of STREAMLINED are not planar, so its triangles only approximate `count_enclosures`' surface.
@pytest.mark.parametrize(
    ("section", "profile"),
    [(section, Profile.STRAIGHT) for section in Section]
    + [(Section.ROUNDED, profile) for profile in Profile if profile not in (Profile.STRAIGHT, Profile.STREAMLINED)],
)
def test_normals_point_out_of_the_loft(section, profile):
    part = make_loft((0, 0, 0), (1, 0.8, 0.3), section=section, profile=profile)
    points, normals, _ = sample_lofts([part])
    for point, normal in zip(points[:1000], normals[:1000], strict=True):
        assert lofts.count_enclosures(part, tuple(point - 1e-7 * normal)) % 2 == 1
        assert lofts.count_enclosures(part, tuple(point + 1e-7 * normal)) % 2 == 0


@pytest.mark.parametrize(("removes_hidden", "expected"), [(True, 0), (False, 8 / 48)])
def test_touching_faces_are_removed_on_request(removes_hidden, expected):
    points, _, _ = sample_lofts([make_loft((0, 0, z), (1, 1, 1)) for z in (-1, 1)], removes_hidden)
    assert np.mean(np.abs(points[:, 2]) < 1e-9) == pytest.approx(expected, abs=0.01)


def test_a_cutter_makes_a_through_hole():
    points, normals, part_indices = sample_lofts(
        [make_loft((0, 0, 0), (1, 1, 1)), make_loft((0, 0, 0), (0.5, 0.5, 2), CUTTER)]
    )
    assert np.mean(part_indices == 1) == pytest.approx(8 / 30, abs=0.01)
    assert estimate_volume_per_area(points, normals) == pytest.approx(6 / 30, rel=0.03)


def test_an_open_top_has_walls_and_a_floor():
    part = make_loft((0, 0, 0), (1, 1, 1))
    lofts.open_top(part, 0.5, 0.5, 1.0)
    assert estimate_volume_per_area(*sample_lofts([part])[:2]) == pytest.approx(7 / 28, rel=0.03)


def test_one_point_is_rejected():
    with pytest.raises(InputError, match="at least 2 points"):
        generate_manmade(0, 0, count=1)
