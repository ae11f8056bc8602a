"""Offline augmentation: a shape's points and mesh are spliced with another's, warped, scaled and rotated together."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from v2gcli.geometry.frames import compute_centre_and_radius
from v2gcli.structures.shape import Mesh

_SPLICE_PROBABILITY, _ROTATION_PROBABILITY = 0.6, 0.4
_SPLICE_FRACTION_RANGE = (0.15, 0.5)
_MAX_SCALE_FACTOR, _WARP_AMPLITUDE = 1.35, 0.06
_MAX_UNSIMPLIFIED_FACES = 20_000
_SIMPLIFICATION_RESOLUTION = 64  # voxels per unit length


@dataclass(frozen=True)
class Surface:
    """A shape's (P, 3) points in the canonical frame, and its mesh if that will be rendered."""

    points: np.ndarray
    mesh: Mesh | None = None

    def transform_coordinates(self, function: Callable[[np.ndarray], np.ndarray]) -> "Surface":
        mesh = self.mesh and Mesh(function(self.mesh.vertices).astype(np.float32), self.mesh.faces)
        return Surface(function(self.points).astype(np.float32), mesh)


def generate_augmented_sample(
    surface: Surface, donor: Surface, same_class: bool, rng: np.random.Generator
) -> tuple[Surface, float]:
    """Return an augmented sample in the canonical frame, and the fraction of its points that come from `donor`.

    Args:
        same_class: both shapes have one class, so `donor` is first scaled to the extents of `surface`.
    """
    donor_fraction = rng.uniform(*_SPLICE_FRACTION_RANGE) if rng.random() < _SPLICE_PROBABILITY else 0.0
    direction = rng.choice([-1, 1]) * np.eye(3)[rng.integers(3)] + 0.15 * rng.standard_normal(3)
    if donor_fraction:
        donor_scales = np.abs(surface.points).max(0) / np.abs(donor.points).max(0).clip(min=0.02) if same_class else 1
        surface = _splice_surfaces(
            surface,
            donor.transform_coordinates(lambda points: points * donor_scales),
            direction,
            round(donor_fraction * len(surface.points)),
        )
    # A flat or thin shape is warped in proportion, so that it stays so.
    amplitudes = _WARP_AMPLITUDE * rng.standard_normal(3) * (2 * np.abs(surface.points).max(0)).clip(max=1)
    phases, scales = rng.uniform(0, 2 * np.pi, 3), _MAX_SCALE_FACTOR ** rng.uniform(-1, 1, 3)
    quarter_turns = rng.integers(4) if rng.random() < _ROTATION_PROBABILITY else 0
    linear = scales[:, None] * np.linalg.matrix_power([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], quarter_turns)
    warped = surface.transform_coordinates(lambda points: (points + amplitudes * np.sin(3 * points + phases)) @ linear)
    centre, radius = compute_centre_and_radius(warped.points)
    return warped.transform_coordinates(lambda points: (points - centre) / (radius or 1.0)), donor_fraction


def _splice_surfaces(surface: Surface, donor: Surface, direction: np.ndarray, point_count: int) -> Surface:
    """Replace the `point_count` lowest points of `surface` along `direction` by those of `donor`."""
    above = surface.points[np.argsort(surface.points @ direction, kind="stable")[point_count:]]
    below = donor.points[np.argsort(donor.points @ direction, kind="stable")[:point_count]]
    points = np.concatenate([below, above])
    if surface.mesh is None or donor.mesh is None:
        return Surface(points)
    from trimesh.intersections import slice_faces_plane

    (upper, upper_faces, _), (lower, lower_faces, _) = (
        slice_faces_plane(mesh.vertices, mesh.faces, side * direction, origin)
        for mesh, side, origin in ((surface.mesh, 1, above[0]), (donor.mesh, -1, below[-1]))
    )
    faces = np.concatenate([upper_faces, lower_faces + len(upper)]).astype(surface.mesh.faces.dtype)
    return Surface(points, Mesh(np.concatenate([upper, lower]), faces) if len(faces) else None)


def simplify_mesh(mesh: Mesh) -> Mesh:
    """Simplify a large mesh by vertex clustering on pixel-sized voxels, so that it renders quickly."""
    if len(mesh.faces) <= _MAX_UNSIMPLIFIED_FACES:
        return mesh
    voxel_keys = np.rint(mesh.vertices.astype(np.float64) * _SIMPLIFICATION_RESOLUTION) @ [1, 2**14, 2**28]
    _, representatives, cluster_indices = np.unique(voxel_keys, return_index=True, return_inverse=True)
    faces = cluster_indices[mesh.faces].astype(mesh.faces.dtype)
    faces = faces[(faces != np.roll(faces, 1, 1)).all(1)]
    return Mesh(mesh.vertices[representatives], faces) if len(faces) else mesh
