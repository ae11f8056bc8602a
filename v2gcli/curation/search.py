"""Shape retrieval in any pose: rotation-invariant descriptors, ICP alignment, and similarities to an index."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from v2gcli.curation.index import EmbeddingFunction, EmbeddingIndex, ShapeGeometry, l2_normalise
from v2gcli.geometry.frames import OCTAHEDRAL_ROTATIONS, compute_principal_axes
from v2gcli.geometry.moment_invariants import INVARIANT_COUNT

_DIRECTION_COUNT, _SHELL_COUNT, _HARMONIC_DEGREE_COUNT = 192, 6, 7
HARMONIC_DESCRIPTOR_DIM = _HARMONIC_DEGREE_COUNT * _SHELL_COUNT * (_SHELL_COUNT + 1) // 2
_COARSE_POINT_COUNT, _FINE_POINT_COUNT, _TARGET_POINT_COUNT = 48, 128, 384  # points
_ICP_CANDIDATE_COUNT, _ICP_ITERATIONS, _EARLY_EXIT_DISTANCE_RATIO = 3, 6, 1.3


@cache
def _build_harmonic_basis() -> tuple[np.ndarray, np.ndarray]:
    """Return (D, 3) uniform directions, and the (degrees, D, D) Legendre polynomials of their pairwise cosines."""
    heights = np.linspace(-1, 1, 2 * _DIRECTION_COUNT + 1)[1::2]
    angles = np.arange(_DIRECTION_COUNT) * np.pi * (3 - 5**0.5)
    rings = np.sqrt(1 - heights**2)
    directions = np.column_stack([rings * np.cos(angles), rings * np.sin(angles), heights])
    legendre = np.polynomial.legendre.legvander(directions @ directions.T, _HARMONIC_DEGREE_COUNT - 1)
    return directions.astype(np.float32), np.ascontiguousarray(legendre.transpose(2, 0, 1), np.float32)


def compute_harmonic_descriptor(points: np.ndarray) -> np.ndarray:
    """Return a rotation-invariant unit vector for (P, 3) centred points.

    It holds the spherical-harmonic power of concentric shells (Kazhdan et al., 2003), and their cross power.
    """
    directions, legendre = _build_harmonic_basis()
    radii = np.sqrt(np.einsum("pa,pa->p", points, points))
    depth = np.clip(radii * (_SHELL_COUNT - 1) / (2 * np.sqrt(np.mean(radii**2))), 0, _SHELL_COUNT - 1.001)
    cells, outer_weight = depth.astype(int) * _DIRECTION_COUNT + (points @ directions.T).argmax(1), depth % 1
    mass = np.bincount(
        np.r_[cells, cells + _DIRECTION_COUNT], np.r_[1 - outer_weight, outer_weight], _SHELL_COUNT * _DIRECTION_COUNT
    )
    shells = mass.reshape(_SHELL_COUNT, -1).astype(np.float32)
    power = (shells @ legendre @ shells.T)[:, *np.triu_indices(_SHELL_COUNT)].ravel()
    roots = np.sign(power) * np.sqrt(np.abs(power))
    return roots / np.linalg.norm(roots)


def compute_chamfer_distances(points: np.ndarray, target: np.ndarray, rotations: np.ndarray) -> np.ndarray:
    """Return the (K,) Chamfer distances between `target` and `points` under each of (K, 3, 3) `rotations`."""
    source_points = _downsample_and_rescale(points, _TARGET_POINT_COUNT)
    target_points = _downsample_and_rescale(target, _TARGET_POINT_COUNT)
    forward = _compute_nearest_distances(source_points[:_FINE_POINT_COUNT] @ rotations.mT, target_points)
    backward = _compute_nearest_distances(target_points[:_FINE_POINT_COUNT] @ rotations, source_points)
    return (forward.mean(-1) + backward.mean(-1)) / 2


def align_point_clouds(
    points: np.ndarray, target: np.ndarray, max_distance: float = np.inf
) -> tuple[np.ndarray, float]:
    """Return the rotation R that best aligns `points @ R.T` with `target`, and its Chamfer distance.

    ICP refines the best few of the rotations that map coordinate axes, or principal axes, onto each other. If none of
    them is near `max_distance`, ICP is skipped and the distance is infinite.
    """
    source_points = _downsample_and_rescale(points, _FINE_POINT_COUNT)
    target_points = _downsample_and_rescale(target, _TARGET_POINT_COUNT)
    initial_rotations = np.concatenate(
        [
            OCTAHEDRAL_ROTATIONS,
            compute_principal_axes(target) @ OCTAHEDRAL_ROTATIONS @ compute_principal_axes(points).T,
        ]
    )
    coarse_distances = _compute_nearest_distances(
        source_points[:_COARSE_POINT_COUNT] @ initial_rotations.mT, target_points
    ).mean(-1)
    if coarse_distances.min() > _EARLY_EXIT_DISTANCE_RATIO * max_distance:
        return initial_rotations[coarse_distances.argmin()], np.inf
    rotations = initial_rotations = initial_rotations[
        np.argsort(coarse_distances, kind="stable")[:_ICP_CANDIDATE_COUNT]
    ]
    for _ in range(_ICP_ITERATIONS):
        nearest = target_points[
            _compute_partial_squared_distances(source_points @ rotations.mT, target_points).argmin(-1)
        ]
        left, _, right = np.linalg.svd(nearest.mT @ source_points)
        left[:, :, 2] *= np.sign(np.linalg.det(left @ right))[:, None]
        rotations = left @ right
    # An initial rotation aligns a duplicate exactly, and ICP on a few points would add error to it.
    rotations = np.concatenate([initial_rotations, rotations])
    distances = compute_chamfer_distances(points, target, rotations) * np.repeat([1, 1.03], _ICP_CANDIDATE_COUNT)
    return rotations[distances.argmin()], float(distances.min())


def compute_rotation_angle(rotation: np.ndarray, other_rotation: np.ndarray) -> float:
    """Return the angle between two rotation matrices, in degrees."""
    return float(np.degrees(np.arccos(np.clip((np.trace(rotation.T @ other_rotation) - 1) / 2, -1, 1))))


def _downsample_and_rescale(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` pseudo-randomly selected points, scaled to a root-mean-square radius of 1."""
    return points[_get_fixed_permutation(len(points))[:count]] / np.sqrt(np.mean(points**2) * 3)


@cache
def _get_fixed_permutation(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)


def _compute_partial_squared_distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return (..., points, targets) squared distances, minus each point's squared norm."""
    flat = points.reshape(-1, 3)
    homogeneous = np.column_stack([flat, np.ones(len(flat), np.float32)])
    return (homogeneous @ np.vstack([-2 * targets.T, (targets**2).sum(1)])).reshape(*points.shape[:-1], -1)


def _compute_nearest_distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(_compute_partial_squared_distances(points, targets).min(-1) + (points**2).sum(-1), 0))


_POSE_CANDIDATE_COUNT, _MAX_ROTATIONS = 8, 4
_MAX_CHAMFER_RATIO = 0.8  # a rotation is tried if it reduces the Chamfer distance to this fraction
_SAME_POSE_DEGREES = 5.0
_MIN_UPRIGHT_COSINE = 0.9  # the minimum cosine of the tilt of an upright pose
# Most queries have the up axis of the dataset, so a tilted match's distance is multiplied by this penalty.
# It is higher for a model alone, which is often confident in a wrong class for a tilted shape.
_TILT_PENALTY, _MODEL_TILT_PENALTY = 1.05, 1.6
_SCALE_FREE_MOMENTS, _NEAR_DUPLICATE_TOLERANCE = slice(1, INVARIANT_COUNT), 0.05
_SIZE_TIE_BREAK_EXPONENT = 1e-5  # of two equal shapes, the nearer in size comes first
# The odds of a similarity are multiplied by this at equal size, falling to 1 at this ratio of sizes.
_EQUAL_SIZE_ODDS_FACTOR, _NEAR_SIZE_RATIO = 2.0, 1.5


@dataclass(frozen=True)
class PoseSimilarities:
    """A query's maximum cosine with each indexed shape: over upright poses, and over tilted ones (-1 if none)."""

    upright: np.ndarray
    tilted: np.ndarray


@dataclass(frozen=True)
class ShapeRetriever:
    index: EmbeddingIndex
    embed_shape: EmbeddingFunction

    def compute_similarities(
        self,
        shape: ShapeGeometry,
        moment_invariants: np.ndarray,
        *,
        keep_size: bool,
        candidate_mask: np.ndarray | bool = True,
    ) -> np.ndarray:
        """Return the similarity of `shape` to each indexed shape, from 0 to 1.

        Args:
            keep_size: multiply by the ratio of the smaller size to the larger.
            candidate_mask: (shapes,) the shapes for which other poses are tried.
        """
        size_ratios = np.exp(-np.abs(self.index.moment_invariants[:, 0] - moment_invariants[0]), dtype=float)
        # In choosing poses, shape must still count for more than a small difference in size.
        poses = self.compare_poses(shape, candidate_mask * size_ratios ** (0.05 if keep_size else 0))
        tilt_penalty = _TILT_PENALTY if self.index.image_index else _MODEL_TILT_PENALTY
        distances = np.minimum(1 - poses.upright, tilt_penalty * (1 - poses.tilted)) * self.index.hubness
        similarities = (1 - distances).clip(0, 1).astype(float)
        # Images cannot distinguish a duplicate from the next size of a part, and moment invariants can. Among
        # duplicates, the images still rank a copy before its mirror image.
        differences = np.abs(
            self.index.moment_invariants[:, _SCALE_FREE_MOMENTS] - moment_invariants[_SCALE_FREE_MOMENTS]
        ).max(1)
        if len(candidates := np.flatnonzero(differences < _NEAR_DUPLICATE_TOLERANCE)):
            from v2gcli.geometry.moment_invariants import find_duplicate_pairs

            duplicates = candidates[
                find_duplicate_pairs(
                    self.index.moment_invariants[candidates], moment_invariants[None], ignore_scale=True
                )[:, 0]
            ]
            similarities[duplicates] = np.maximum(
                similarities[duplicates], 1 - differences[duplicates] / 10 - (1 - similarities[duplicates]) / 2000
            )
        if keep_size:
            return similarities * size_ratios
        return favour_near_sizes(similarities, size_ratios) * size_ratios**_SIZE_TIE_BREAK_EXPONENT

    def compare_poses(self, shape: ShapeGeometry, weights: np.ndarray | None = None) -> PoseSimilarities:
        """Embed `shape` in several poses. `weights` (shapes,) prioritises the indexed shapes to align it with."""
        embeddings, weights = self.index.embeddings, np.ones(1, np.float32) if weights is None else weights
        query_embeddings = [self.embed_shape(shape)]
        candidates = select_top_indices(
            weights * (self.index.harmonic_descriptors @ compute_harmonic_descriptor(shape.points)),
            _POSE_CANDIDATE_COUNT,
        )
        cosines = [embeddings @ query_embeddings[0]]
        rotations = _find_candidate_rotations(
            shape.points, self.index.read_points(np.union1d(candidates, (weights * cosines[0]).argmax()))
        )
        query_embeddings += [self.embed_shape(shape.apply_rotation(rotation)) for rotation in rotations]
        pose_cosines = np.stack(cosines + [embeddings @ embedding for embedding in query_embeddings[1:]])
        if shape.mesh is None and self.index.shapes.info.meshes and self.index.image_index:
            # A rendered cloud differs from a rendered mesh, so a scan is also compared with the best meshes' points.
            indices = np.union1d(
                candidates, select_top_indices(weights * pose_cosines.max(0), _POSE_CANDIDATE_COUNT // 2)
            )
            cloud_embeddings = np.stack(
                [self.embed_shape(ShapeGeometry(points, None)) for points in self.index.read_points(indices)]
            )
            pose_cosines[:, indices] = np.maximum(
                pose_cosines[:, indices], l2_normalise(np.stack(query_embeddings)) @ l2_normalise(cloud_embeddings).T
            )
        is_upright = np.array([True, *(rotation[2, 2] > _MIN_UPRIGHT_COSINE for rotation in rotations)])
        return PoseSimilarities(pose_cosines[is_upright].max(0), pose_cosines[~is_upright].max(0, initial=-1))


def favour_near_sizes(similarities: np.ndarray, size_ratios: np.ndarray) -> np.ndarray:
    """Raise the similarities of shapes near the query's size, so that size orders shapes that are about equally alike.

    Scaling the odds leaves 0 and 1 fixed, so a duplicate stays first. A query in other units is near no shape in size,
    and its similarities do not change.

    Args:
        size_ratios: (shapes,) the smaller size over the larger.
    """
    nearness = np.maximum(1 + np.log(size_ratios) / np.log(_NEAR_SIZE_RATIO), 0)
    return similarities / (similarities + (1 - similarities) / _EQUAL_SIZE_ODDS_FACTOR**nearness)


def _find_candidate_rotations(points: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """Return the best few distinct rotations that align `points` with a target clearly better than the identity."""
    rotations = [OCTAHEDRAL_ROTATIONS[0]]
    max_distance = _MAX_CHAMFER_RATIO * min(
        compute_chamfer_distances(points, target, OCTAHEDRAL_ROTATIONS[:1])[0] for target in targets
    )
    for rotation, distance in sorted(
        (align_point_clouds(points, target, max_distance) for target in targets), key=lambda alignment: alignment[1]
    ):
        if distance < max_distance and all(
            compute_rotation_angle(rotation, selected) > _SAME_POSE_DEGREES for selected in rotations
        ):
            rotations.append(rotation)
    return rotations[1 : 1 + _MAX_ROTATIONS]


def select_top_indices(values: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest values in descending order. Ties keep their order."""
    threshold = np.partition(values, -min(count, len(values)))[-min(count, len(values))]
    indices = np.flatnonzero(values >= threshold)
    return indices[np.argsort(-values[indices], kind="stable")][:count]
