"""Moment invariants of a shape, and duplicate detection by them, in any format, tessellation, pose or unit.

A mesh's invariants are surface integrals and a cloud's are sums over its points. `import` stores them, so a change
needs a new version of that stage. They do not distinguish a shape from its mirror image.

With `ignore_scale`, a shape at any scale is a duplicate, as it is to a network whose input is normalised. Without it,
the scale ratio must be a unit conversion, unless one of the two has a radius of 1 and so no real size.
"""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.spatial import KDTree


INVARIANT_COUNT = 10
# The columns: the invariants of the full geometry, those of the sampled points, and five scalars.
FULL_GEOMETRY_COLUMNS, SAMPLED_POINT_COLUMNS = slice(0, INVARIANT_COUNT), slice(INVARIANT_COUNT, 2 * INVARIANT_COUNT)
AREA_COLUMN, VOLUME_COLUMN, TESSELLATION_ERROR_COLUMN, FACE_COUNT_COLUMN, RADIUS_COLUMN = range(
    2 * INVARIANT_COUNT, 2 * INVARIANT_COUNT + 5
)
INVARIANT_VECTOR_SIZE = 2 * INVARIANT_COUNT + 5

# A shape thinner than this fraction of its size counts as flat, which makes flat shapes robust to rounding.
_FLATNESS_EPSILON = 5e-3
# Faces that meet at an angle in this range, in radians, are assumed to approximate a curved surface.
_CURVED_ANGLE_RANGE = (0.005, 0.7)
_MOMENT_CHUNK_SIZE = 4096
# The six-point rule for a triangle (Dunavant, 1985), exact to degree 4: barycentric coordinates, and weights.
_QUADRATURE_NODES = np.concatenate([a + (1 - 3 * a) * np.eye(3) for a in (0.445948490915965, 0.091576213509771)])
_QUADRATURE_WEIGHTS = np.repeat([0.223381589678011, 0.109951743655322], 3)
_MONOMIAL_ROWS, _MONOMIAL_COLUMNS = np.triu_indices(4)
_MONOMIAL_INDICES = np.zeros((4, 4), int)
_MONOMIAL_INDICES[_MONOMIAL_ROWS, _MONOMIAL_COLUMNS] = _MONOMIAL_INDICES[_MONOMIAL_COLUMNS, _MONOMIAL_ROWS] = range(10)


def compute_moment_invariants(
    points: np.ndarray, radius: float, vertices: np.ndarray | None = None, faces: np.ndarray | None = None
) -> np.ndarray:
    """Compute a shape's (INVARIANT_VECTOR_SIZE,) float32 invariants.

    Args:
        points: (count, 3) its sampled points, in the canonical frame.
        radius: that frame's unit, in the source's units.
        vertices: (v, 3) in the same frame: a welded mesh's, or without faces all the points of a cloud.
        faces: (f, 3).
    """
    invariants = np.zeros(INVARIANT_VECTOR_SIZE)
    invariants[FULL_GEOMETRY_COLUMNS] = invariants[SAMPLED_POINT_COLUMNS] = _reduce_moments_to_invariants(
        _compute_cloud_moments(points), radius
    )
    invariants[RADIUS_COLUMN] = np.log(radius)
    if vertices is not None and faces is not None and len(faces):
        corners = np.ascontiguousarray(vertices.T, np.float64).take(faces.T, axis=1)  # (axis, corner, face)
        u, v = corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]
        normals = np.array([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]]) / 2
        areas = np.sqrt(np.einsum("af,af->f", normals, normals))
        invariants[FULL_GEOMETRY_COLUMNS] = _reduce_moments_to_invariants(
            _compute_surface_moments(corners, areas), radius
        )
        size = np.exp(invariants[0] - invariants[RADIUS_COLUMN])
        invariants[AREA_COLUMN], invariants[FACE_COUNT_COLUMN] = np.log(areas.sum() / size**2), len(faces)
        volume, min_std = _compute_enclosed_volume(corners[:, 0], normals, areas.sum()), size * np.exp(invariants[1])
        invariants[VOLUME_COLUMN] = volume / size**3
        reference_volume = min(areas.sum() * min_std, 2 * volume or np.inf)
        invariants[TESSELLATION_ERROR_COLUMN] = _estimate_tessellation_error(
            vertices, faces, normals, areas, reference_volume
        )
    elif vertices is not None and len(vertices):
        invariants[FULL_GEOMETRY_COLUMNS] = _reduce_moments_to_invariants(_compute_cloud_moments(vertices), radius)
    return invariants.astype(np.float32)


def _compute_monomials(coordinates: np.ndarray) -> np.ndarray:
    """Return the (10, N) pairwise products of 1, x, y and z for (3, N) `coordinates`."""
    products = np.empty((10, coordinates.shape[1]))
    products[0], products[1:4] = 1, coordinates
    for row in range(4, 10):
        np.multiply(products[_MONOMIAL_ROWS[row]], products[_MONOMIAL_COLUMNS[row]], out=products[row])
    return products


def _compute_cloud_moments(points: np.ndarray) -> np.ndarray:
    blocks = (
        _compute_monomials(points[start : start + _MOMENT_CHUNK_SIZE].T)
        for start in range(0, len(points), _MOMENT_CHUNK_SIZE)
    )
    return np.sum([block @ block.T for block in blocks], axis=0)


def _compute_surface_moments(corners: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Integrate the (10, 10) pairwise products of the monomials, which are all moments up to order 4."""
    moments, chunk_size = np.zeros((10, 10)), _MOMENT_CHUNK_SIZE // len(_QUADRATURE_NODES)
    for start in range(0, len(areas), chunk_size):
        products = _compute_monomials((_QUADRATURE_NODES @ corners[:, :, start : start + chunk_size]).reshape(3, -1))
        moments += (products * np.outer(_QUADRATURE_WEIGHTS, areas[start : start + chunk_size]).ravel()) @ products.T
    return moments


def _reduce_moments_to_invariants(moments: np.ndarray, radius: float) -> np.ndarray:
    """Return the log of the root-mean-square radius, then nine invariants to rotation, translation and scale.

    Each moves by about 0.01, or less, when one of the shape's dimensions changes by 1%.
    """
    tensor = (moments / moments[0, 0])[_MONOMIAL_INDICES[:, :, None, None], _MONOMIAL_INDICES]
    mean = tensor[0, 0, 0, 1:]
    variances, axes = np.linalg.eigh(tensor[0, 0, 1:, 1:] - np.outer(mean, mean))
    size = np.sqrt(variances.sum())
    stds = np.sqrt(variances + (_FLATNESS_EPSILON * size) ** 2)
    invariants = [np.log(size * radius), *np.log(stds[:2] / size)]
    # Once as it is, and once whitened, which magnifies a thin shape's cross-section.
    for scales in (np.full(3, size), stds * 3**0.5):
        affine = np.eye(4)
        affine[1:, 1:] = (axes / scales).T
        affine[1:, 0] = -affine[1:, 1:] @ mean
        pair_transform = (affine[:, None, :, None] * affine[None, :, None, :]).reshape(16, 16)
        central = (pair_transform @ tensor.reshape(16, 16) @ pair_transform.T).reshape(4, 4, 4, 4)[:, 1:, 1:, 1:]
        third, fourth = central[0], central[1:]
        invariants += [np.linalg.norm(third), np.linalg.norm(third.trace()), np.log(np.linalg.norm(fourth))]
    return np.array([*invariants, np.log(fourth.trace().trace())])


def _compute_enclosed_volume(corners: np.ndarray, normals: np.ndarray, area: float) -> float:
    """Return the enclosed volume, which distinguishes wall thicknesses; 0 if open or inconsistently wound."""
    flux = corners @ normals.T  # by the divergence theorem, the volume times the identity
    volume = flux.trace() / 3
    return abs(volume) if np.abs(normals.sum(axis=1)).max() < 1e-5 * area and abs(volume) > 1e-5 * area else 0.0


def _estimate_tessellation_error(
    vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray, areas: np.ndarray, reference_volume: float
) -> float:
    """Estimate the relative error of the mesh against the curved shape that it approximates.

    Facets of width w at a dihedral angle a lose a^2 / 12 of their radius, and w^2 a / 12 of section. The second, as a
    fraction of `reference_volume`, is the smaller where only fillets and small holes are curved.
    """
    starts, ends = faces.T.astype(np.int64), np.roll(faces.T, 1, axis=0)
    edges = (np.minimum(starts, ends) << 32 | np.maximum(starts, ends)).ravel()
    order = np.argsort(edges)
    edges, edge_faces = edges[order], order % len(faces)
    shared = np.flatnonzero(edges[1:] == edges[:-1])
    left, right = edge_faces[shared], edge_faces[shared + 1]
    unit_normals = normals / np.maximum(areas, 1e-300)
    cosines = np.abs(np.einsum("ae,ae->e", unit_normals.take(left, axis=1), unit_normals.take(right, axis=1)))
    curved = np.flatnonzero((cosines < np.cos(_CURVED_ANGLE_RANGE[0])) & (cosines > np.cos(_CURVED_ANGLE_RANGE[1])))
    if not len(curved):
        return 0.0
    angles, edges = np.arccos(cosines[curved]), edges[shared[curved]]
    lengths = np.linalg.norm(vertices[edges >> 32] - vertices[edges & 0xFFFFFFFF], axis=1)
    facet_areas = 2 * np.minimum(areas[left[curved]], areas[right[curved]]) + 1e-300
    lost_volume = angles @ (facet_areas**2 / np.maximum(lengths, 1e-30)) / 12
    return float(min(facet_areas @ angles**2 / 12 / facet_areas.sum(), 2 * lost_volume / reference_volume))


# The tolerance of an invariant for rounding alone, and its upper bound with tessellation error.
ROUNDING_TOLERANCE, MAX_DUPLICATE_TOLERANCE = 1.5e-3, 0.048
_TESSELLATION_ERROR_FACTOR = 3  # a mesh's invariants deviate by up to twice its tessellation error
# Micrometres, millimetres, centimetres, metres, inches and feet.
_LOG_UNIT_SCALES = np.log([1e-3, 1, 10, 1000, 25.4, 304.8])
_LOG_UNIT_RATIOS = np.unique((_LOG_UNIT_SCALES[:, None] - _LOG_UNIT_SCALES).round(9))
_LOG_TEN = np.log(10)
_UNIT_RADIUS_TOLERANCE = 0.02
# A shape is compared with only this many neighbours, which keeps the cost linear among thousands of duplicates.
_DUPLICATE_CANDIDATE_COUNT = 8


def find_duplicate_pairs(
    a: np.ndarray,
    b: np.ndarray | None = None,
    *,
    labels: tuple[np.ndarray, np.ndarray] | None = None,
    ignore_scale: bool = False,
) -> np.ndarray:
    """Return (K, 2) index pairs of duplicates in `a` and `b`; without `b`, within `a`, the lower index first.

    The pairs connect each group of duplicates, but not every pair of a group is listed.

    Args:
        a, b: (N, INVARIANT_VECTOR_SIZE) and (M, INVARIANT_VECTOR_SIZE).
        labels: (N,) and (M,) class indices. Duplicates must then have the same one.
        ignore_scale: shapes that differ only in scale are duplicates.
    """
    gallery = a if b is None else b
    query_labels, gallery_labels = labels or (np.zeros(len(a)), np.zeros(len(gallery)))
    duplicate_pairs = [np.empty((0, 2), np.int64)]
    for columns in (FULL_GEOMETRY_COLUMNS, SAMPLED_POINT_COLUMNS):
        pairs = _find_candidate_pairs(
            _build_search_keys(a, columns, query_labels),
            _build_search_keys(gallery, columns, gallery_labels),
            _compute_search_radii(a, columns),
            ignore_scale,
        )
        if b is not None:
            reverse_pairs = _find_candidate_pairs(
                _build_search_keys(b, columns, gallery_labels),
                _build_search_keys(a, columns, query_labels),
                _compute_search_radii(b, columns),
                ignore_scale,
            )
            pairs = np.concatenate([pairs, reverse_pairs[:, ::-1]])
        duplicate_pairs.append(
            pairs[_compute_duplicate_mask(a[pairs[:, 0]], gallery[pairs[:, 1]], columns, ignore_scale)]
        )
    pairs = np.concatenate(duplicate_pairs)
    if b is None:
        pairs = np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1)
    return np.column_stack(np.divmod(np.unique(pairs[:, 0] * len(gallery) + pairs[:, 1]), max(len(gallery), 1)))


def find_duplicate_groups(
    invariants: np.ndarray, labels: np.ndarray | None = None, *, ignore_scale: bool = False
) -> np.ndarray:
    """Return (N,) group indices that are equal for duplicates, within each class if there are `labels`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    labelled = np.column_stack([invariants, np.zeros(len(invariants)) if labels is None else labels])
    distinct, inverse = np.unique(labelled, axis=0, return_inverse=True)
    pairs = find_duplicate_pairs(distinct[:, :-1], labels=(distinct[:, -1],) * 2, ignore_scale=ignore_scale)
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(len(distinct),) * 2)
    groups = connected_components(graph, directed=False)[1]
    if np.bincount(groups).max(initial=0) >= _DUPLICATE_CANDIDATE_COUNT:
        # The members of a large group are each other's only candidates, so one member of each is compared again.
        representatives = distinct[np.unique(groups, return_index=True)[1]]
        groups = find_duplicate_groups(representatives[:, :-1], representatives[:, -1], ignore_scale=ignore_scale)[
            groups
        ]
    return groups[inverse.ravel()]


def _build_search_keys(invariants: np.ndarray, columns: slice, labels: np.ndarray) -> np.ndarray:
    """Concatenate the invariants, of which the first is the log size, and the labels."""
    return np.column_stack([invariants[:, columns].astype(np.float64), labels])


def _compute_search_radii(invariants: np.ndarray, columns: slice) -> np.ndarray:
    """Bound the distance to each shape's finer duplicates, rounded up to a few values so that queries are batched."""
    radii = np.minimum(
        ROUNDING_TOLERANCE
        + _TESSELLATION_ERROR_FACTOR * invariants[:, TESSELLATION_ERROR_COLUMN] * (columns == FULL_GEOMETRY_COLUMNS),
        MAX_DUPLICATE_TOLERANCE,
    )
    return ROUNDING_TOLERANCE * 2 ** np.ceil(np.log2(radii.astype(np.float64) / ROUNDING_TOLERANCE) - 1e-3)


def _find_candidate_pairs(
    keys: np.ndarray, other_keys: np.ndarray, search_radii: np.ndarray, ignore_scale: bool
) -> np.ndarray:
    """Return (K, 2) pairs of each key with its nearest `other_keys`: at any scale, and at each unit conversion."""
    from scipy.spatial import KDTree

    if not len(keys) or not len(other_keys):
        return np.empty((0, 2), np.int64)
    pairs = _query_pairs_within_radius(KDTree(other_keys[:, 1:]), keys[:, 1:], search_radii)
    # A duplicate of the right size can have been missed only where all the candidates are within the radius.
    saturated = np.flatnonzero(np.bincount(pairs[:, 0], minlength=len(keys)) == _DUPLICATE_CANDIDATE_COUNT)
    if ignore_scale or not len(saturated):
        return pairs
    tree, all_pairs = KDTree(_embed_log_scale_on_circle(other_keys, 0.0)), [pairs]
    for ratio in np.unique((_LOG_UNIT_RATIOS % _LOG_TEN).round(6)):
        unit_pairs = _query_pairs_within_radius(
            tree, _embed_log_scale_on_circle(keys[saturated], ratio), search_radii[saturated]
        )
        all_pairs.append(np.column_stack([saturated[unit_pairs[:, 0]], unit_pairs[:, 1]]))
    return np.concatenate(all_pairs)


def _embed_log_scale_on_circle(keys: np.ndarray, log_offset: float) -> np.ndarray:
    """Map the log size onto a circle, so that sizes that differ by a power of ten coincide."""
    phases = np.exp(2j * np.pi * (keys[:, 0] + log_offset) / _LOG_TEN) * _LOG_TEN / (2 * np.pi)
    return np.column_stack([phases.real, phases.imag, keys[:, 1:]])


def _query_pairs_within_radius(tree: "KDTree", keys: np.ndarray, search_radii: np.ndarray) -> np.ndarray:
    pairs = []
    for radius in np.unique(search_radii):
        key_indices = np.flatnonzero(search_radii == radius)
        distances, neighbours = tree.query(
            keys[key_indices], _DUPLICATE_CANDIDATE_COUNT, p=np.inf, distance_upper_bound=radius
        )
        queries, ranks = np.nonzero(np.isfinite(distances))
        pairs.append(np.column_stack([key_indices[queries], neighbours[queries, ranks]]))
    return np.concatenate(pairs)


def _compute_duplicate_mask(a: np.ndarray, b: np.ndarray, columns: slice, ignore_scale: bool) -> np.ndarray:
    differences = a[:, columns] - b[:, columns]
    tolerance = np.full(len(a), ROUNDING_TOLERANCE)
    is_match = np.ones(len(a), bool)
    if columns == FULL_GEOMETRY_COLUMNS:
        # Neighbouring sizes from one mesher have similar tessellation errors, so they get little tolerance for it.
        finer, coarser = np.sort([a[:, TESSELLATION_ERROR_COLUMN], b[:, TESSELLATION_ERROR_COLUMN]], axis=0)
        tessellation_tolerance = np.where(
            a[:, FACE_COUNT_COLUMN] == b[:, FACE_COUNT_COLUMN], 0, _TESSELLATION_ERROR_FACTOR * (coarser - 0.8 * finer)
        )
        tolerance = np.minimum(tolerance + tessellation_tolerance, MAX_DUPLICATE_TOLERANCE)
        closed = (a[:, VOLUME_COLUMN] > 0) & (b[:, VOLUME_COLUMN] > 0)
        is_match = np.abs(a[:, AREA_COLUMN] - b[:, AREA_COLUMN]) <= tolerance
        is_match[closed] &= np.abs(np.log(a[closed, VOLUME_COLUMN] / b[closed, VOLUME_COLUMN])) <= 2 * tolerance[closed]
    is_match &= np.abs(differences[:, 1:]).max(axis=1) <= tolerance
    if ignore_scale:
        return is_match
    unit_ratio_error = np.abs(differences[:, :1] - _LOG_UNIT_RATIOS).min(axis=1)
    is_normalised = np.minimum(np.abs(a[:, RADIUS_COLUMN]), np.abs(b[:, RADIUS_COLUMN])) < _UNIT_RADIUS_TOLERANCE
    return is_match & (is_normalised | (unit_ratio_error <= tolerance))
