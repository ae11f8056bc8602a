import zipfile

import numpy as np
import pytest
import trimesh
from trimesh import creation

from tests.geometry.helpers import (
    NO_FACES,
    load_demo_sample,
    make_box_mesh,
    make_normalised_shape,
    sample_surface_cloud,
)
from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.geometry.moment_invariants import (
    FULL_GEOMETRY_COLUMNS,
    compute_moment_invariants,
    find_duplicate_groups,
    find_duplicate_pairs,
)
from v2gcli.geometry.normalisation import compute_shape_invariants
from v2gcli.io.readers import parse_shape
from v2gcli.structures.shape import Shape


def compute_invariants(vertices, faces=NO_FACES, count=256):
    shape = Shape(np.array(vertices), np.array(faces))
    return compute_shape_invariants(shape, make_normalised_shape(shape.vertices, shape.faces, count=count))


def compute_mesh_invariants(mesh):
    return compute_invariants(mesh.vertices, mesh.faces)


def are_duplicates(a, b, **options):
    pair_count = len(find_duplicate_pairs(a[None], b[None], **options))
    assert (
        pair_count
        == len(find_duplicate_pairs(b[None], a[None], **options))
        == len(find_duplicate_pairs(np.stack([a, b]), **options))
    )
    return bool(pair_count)


def test_a_meshs_integrals_match_sums_over_many_points():
    shape = load_demo_sample("chair").shape
    normalised = make_normalised_shape(shape.vertices, shape.faces)
    dense = trimesh.sample.sample_surface(trimesh.Trimesh(normalised.vertices, normalised.faces), 300_000, seed=0)[0]
    exact = compute_moment_invariants(normalised.points, normalised.radius, normalised.vertices, normalised.faces)
    assert np.allclose(
        exact[FULL_GEOMETRY_COLUMNS],
        compute_moment_invariants(np.array(dense), normalised.radius)[FULL_GEOMETRY_COLUMNS],
        atol=0.01,
    )


FORMS = {
    "subdivided": trimesh.remesh.subdivide,
    "shuffled": lambda v, f: (v, np.roll(f[::-1], 1, axis=1)),
    "inside out": lambda v, f: (v, f[:, ::-1]),
    "in inches": lambda v, f: (v / 25.4, f),
    "in millimetres": lambda v, f: (v * 1000, f),
    "rotated and translated": lambda v, f: (v @ sample_rotation_matrix(np.random.default_rng(0)) + 300, f),
    "rounded": lambda v, f: (v.round(5), f),
    "normalised": lambda v, f: (make_normalised_shape(v, f).vertices, make_normalised_shape(v, f).faces),
    "its sampled points": lambda v, f: (make_normalised_shape(v, f, count=256).points,),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("label", ["chair", "vase"])
def test_another_form_of_a_mesh_is_its_duplicate(label, form):
    shape, other = (load_demo_sample(label, index).shape for index in (0, 1))
    changed = compute_invariants(*FORMS[form](shape.vertices, shape.faces))
    assert are_duplicates(compute_invariants(shape.vertices, shape.faces), changed)
    assert not are_duplicates(compute_invariants(other.vertices, other.faces), changed)


def test_a_rounded_and_shuffled_cloud_is_its_duplicate():
    rng = np.random.default_rng(0)
    cloud, other = (sample_surface_cloud(load_demo_sample("chair", index).shape, 5000, rng) * 7 for index in (0, 1))
    assert are_duplicates(compute_invariants(cloud), compute_invariants(rng.permutation(cloud * 1000).round(-1)))
    assert not are_duplicates(compute_invariants(cloud), compute_invariants(other))


# A part from one of its dimensions, as a factor, and the number of facets around it.
PARTS = {
    "rod": lambda size, facets: creation.cylinder(size, 7, sections=facets),
    "disc": lambda size, facets: creation.cylinder(10, 0.5 * size, sections=facets),
    "pipe's wall": lambda size, facets: creation.annulus(8 - size, 8, 40, sections=facets),
    "ring": lambda size, facets: creation.torus(5, size, facets, facets),
    "flat bar": lambda size, facets: creation.box((100, 8 * size, 1000)),
}


@pytest.mark.parametrize("part", PARTS)
def test_any_meshing_is_a_duplicate_and_a_neighbouring_size_is_not(part):
    meshings = [compute_mesh_invariants(PARTS[part](1, facets)) for facets in (12, 20, 64)]
    assert all(are_duplicates(meshings[a], meshings[b]) for a, b in ((0, 1), (0, 2), (1, 2)))
    assert not are_duplicates(meshings[1], compute_mesh_invariants(PARTS[part](1.02, 20)))
    assert not are_duplicates(meshings[2], compute_mesh_invariants(PARTS[part](1.05, 48)))


@pytest.mark.parametrize("ratio", [1.02, 1.2, 2, 2.5, 3])
def test_a_scaled_shape_is_another_size_unless_size_is_ignored(ratio):
    small, large = compute_invariants(*make_box_mesh()), compute_invariants(*make_box_mesh(np.array([1, 2, 3]) * ratio))
    assert not are_duplicates(small, large)
    assert are_duplicates(small, large, ignore_scale=True)


def test_groups_hold_every_duplicate_among_many_sizes_and_follow_classes():
    sizes = np.geomspace(2, 2.3, 30)
    invariants = np.stack(
        [
            compute_invariants(*make_box_mesh(np.array([1, 2, 3]) * size))
            for size in [*sizes, *sizes * 25.4, *[sizes[0]] * 20]
        ]
    )
    groups = find_duplicate_groups(invariants)
    assert len(set(groups)) == 30
    assert groups.tolist() == [*groups[:30], *groups[:30], *[groups[0]] * 20]
    assert len(set(find_duplicate_groups(invariants, np.arange(80) // 30))) == 61
    assert find_duplicate_groups(invariants[:0]).shape == (0,)
    assert find_duplicate_pairs(invariants, invariants[:0]).shape == (0, 2)


def test_a_group_at_any_scale_spans_clusters_larger_than_the_candidate_count():
    extents = [np.array([1, 2, length]) * scale for length in (3, 3.002, 3.2) for scale in np.geomspace(2, 9, 20)]
    groups = find_duplicate_groups(
        np.stack([compute_invariants(*make_box_mesh(extent)) for extent in extents]), ignore_scale=True
    )
    assert groups.tolist() == [groups[0]] * 40 + [1 - groups[0]] * 20


@pytest.mark.slow
def test_of_real_tubes_and_bars_only_the_identical_ones_are_duplicates(real_data):
    with zipfile.ZipFile(real_data / "freecad-parts.zip") as archive:
        names = [
            entry.filename
            for entry in archive.infolist()
            if entry.filename.startswith(("round_bar", "square_tube", "flat_washer")) and entry.file_size > 200
        ]
        shapes = [parse_shape(archive.read(name), name) for name in names]
    pairs = find_duplicate_pairs(np.stack([compute_invariants(shape.vertices, shape.faces) for shape in shapes]))
    assert sorted(sorted(int(names[shape_index].split()[2]) for shape_index in pair) for pair in pairs) == [
        [8, 9],
        [14, 15],
        [24, 25],
    ]
