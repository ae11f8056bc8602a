# mypy: ignore-errors
"""The preprocessing of raw clouds and the propagation of part labels, as ONNX functions for exported models.

They follow `geometry.outliers`, `geometry.normalisation` and `inference.segmentation`, whose constants they share and
against which the tests compare them. Those use numba kernels and data-dependent control flow, which cannot be traced.
ONNX Script compiles these bodies and never runs them: it has no early return, and its types are not Python's.
"""

import numpy as np
from onnxscript import BOOL, DOUBLE, FLOAT, INT64, script
from onnxscript import opset18 as op

from v2gcli.geometry.outliers import (
    COMPONENT_RADIUS_FACTOR,
    LINK_RADIUS,
    LINK_SPACING_FACTOR,
    MAX_DENSE_SPACING,
    MAX_OUTLIER_FRACTION,
    MAX_SURFACE_SPACING,
    MAX_SURFACE_VARIATION,
    MIN_FILTER_POINTS,
    MIN_SCATTERED_OUTLIERS,
    OBLIQUE_ROTATION,
    OUTLIER_NEIGHBOUR_COUNT,
    SPACING_SAMPLE_COUNT,
    SPARSE_LINK_SPACING_FACTOR,
    VOXEL_SIZE,
)
from v2gcli.geometry.sampling import CANDIDATES_PER_POINT, MIN_DISTINCT_FRACTION, UPSAMPLING_NEIGHBOUR_COUNT
from v2gcli.inference.segmentation import VOTE_EPSILON, VOTE_NEIGHBOUR_COUNT

_compile = script(default_opset=op)
_FLOAT, _INT64, _DOUBLE = int(FLOAT.dtype), int(INT64.dtype), int(DOUBLE.dtype)
_QUERY_CHUNK_SIZE = 128
# An exponential sometimes takes several words, so a sequence that starts at any word joins the whole one soon after.
_SYNCHRONISATION_DRAWS = 8
_MAX_VOXEL_INDEX = 2.0**19  # three of them make one int64 key
_VOXEL_KEY_STRIDES = [1 << 42, 1 << 21, 1]
_VOXEL_ROTATION = OBLIQUE_ROTATION.T.ravel().tolist()


def tabulate_upsampling_draws(sample_count: int) -> dict[str, np.ndarray]:
    """Return the random numbers that `geometry.sampling.upsample_points` draws, for any number of distinct points.

    It draws one 64-bit word for each candidate's two neighbours, and then three exponentials for its Dirichlet weights.

    Returns:
        ranks: (candidates, 3) each corner's rank among the first corner's neighbours.
        exponentials: those of the generator's whole sequence.
        offsets: (sample_count,) by the number of distinct points, where the weights start in `exponentials`.
    """
    max_candidate_count = CANDIDATES_PER_POINT * sample_count
    ranks = np.random.default_rng(0).integers(1, UPSAMPLING_NEIGHBOUR_COUNT + 1, (max_candidate_count, 2))
    exponentials = np.random.default_rng(0).standard_exponential(4 * max_candidate_count + _SYNCHRONISATION_DRAWS)
    positions, offsets = {value: index for index, value in enumerate(exponentials)}, []
    for candidate_count in range(max_candidate_count, 0, -CANDIDATES_PER_POINT):
        rng = np.random.default_rng(0)
        rng.bit_generator.advance(candidate_count)
        offsets.append(positions[rng.standard_exponential(_SYNCHRONISATION_DRAWS + 1)[-1]] - _SYNCHRONISATION_DRAWS)
    return {"ranks": np.pad(ranks, [(0, 0), (1, 0)]), "exponentials": exponentials, "offsets": np.array(offsets)}


@_compile
def _get_length(values: FLOAT) -> INT64:
    return op.Squeeze(op.Shape(values, end=1))


@_compile
def _count_true(mask: BOOL) -> FLOAT:
    return op.ReduceSum(op.Cast(mask, to=_FLOAT), keepdims=0)


@_compile
def _select_rank(values: FLOAT, rank: INT64) -> FLOAT:
    """Return the value at `rank` in the ascending order of the first axis."""
    smallest, _indices = op.TopK(values, op.Reshape(rank + 1, [1]), axis=0, largest=0, sorted=0)
    return op.ReduceMax(smallest, [0], keepdims=0)


@_compile
def _compute_quantile(values: FLOAT, fraction: FLOAT) -> FLOAT:
    return _select_rank(values, op.Cast(op.Cast(_get_length(values) - 1, to=_FLOAT) * fraction, to=_INT64))


@_compile
def _sum_by_group(values: FLOAT, groups: INT64, group_count: INT64) -> FLOAT:
    zeros = op.ConstantOfShape(op.Concat(op.Reshape(group_count, [1]), op.Shape(values, start=1), axis=0))
    indices = op.Transpose(op.Expand(groups, op.Shape(op.Transpose(values))))
    return op.ScatterElements(zeros, indices, values, axis=0, reduction="add")


@_compile
def _compute_squared_distances(queries: FLOAT, columns: FLOAT) -> FLOAT:
    """Return (queries, points) from (queries, 3) and (3, points)."""
    query_x, query_y, query_z = op.Split(queries, axis=1, num_outputs=3)
    x, y, z = op.Split(columns, axis=0, num_outputs=3)
    dx = x - query_x
    dy = y - query_y
    dz = z - query_z
    return dx * dx + dy * dy + dz * dz


@_compile
def _slice_chunk(values: FLOAT, chunk: INT64) -> FLOAT:
    start = op.Reshape(chunk * _QUERY_CHUNK_SIZE, [1])
    return op.Slice(values, start, start + _QUERY_CHUNK_SIZE, [0])


@_compile
def _find_nearest_neighbours(queries: FLOAT, points: FLOAT, k: INT64) -> tuple[FLOAT, INT64]:
    """Return (queries, min(k, points)) squared distances and indices, nearest first."""
    count = op.Reshape(op.Min(k, _get_length(points)), [1])
    columns = op.Transpose(points)
    squares = op.ConstantOfShape(op.Concat([0], count, axis=0))
    indices = op.Cast(squares, to=_INT64)
    for chunk in range((_get_length(queries) + _QUERY_CHUNK_SIZE - 1) / _QUERY_CHUNK_SIZE):
        distances = _compute_squared_distances(_slice_chunk(queries, chunk), columns)
        chunk_squares, chunk_indices = op.TopK(distances, count, largest=0)
        squares = op.Concat(squares, chunk_squares, axis=0)
        indices = op.Concat(indices, chunk_indices, axis=0)
    return squares, indices


@_compile
def _find_edges(points: FLOAT, radius: FLOAT) -> tuple[INT64, INT64]:
    """Return the two ends of every pair of `points` within `radius`. It is fastest if they are sorted by x."""
    x = op.Gather(points, 0, axis=1)
    sources = op.Cast(op.ConstantOfShape([0]), to=_INT64)
    targets = op.Identity(sources)
    for chunk in range((_get_length(points) + _QUERY_CHUNK_SIZE - 1) / _QUERY_CHUNK_SIZE):
        chunk_x = _slice_chunk(x, chunk)
        is_near = op.And(x >= op.ReduceMin(chunk_x) - radius, x <= op.ReduceMax(chunk_x) + radius)
        candidates = op.Reshape(op.NonZero(is_near), [-1])
        distances = _compute_squared_distances(_slice_chunk(points, chunk), op.Transpose(op.Gather(points, candidates)))
        pairs = op.NonZero(distances <= radius * radius)
        sources = op.Concat(sources, op.Gather(pairs, 0) + chunk * _QUERY_CHUNK_SIZE, axis=0)
        targets = op.Concat(targets, op.Gather(candidates, op.Gather(pairs, 1)), axis=0)
    return sources, targets


@_compile
def _select_inlier_clusters(centres: FLOAT, counts: FLOAT, link_radius: FLOAT) -> BOOL:
    """Return the mask of the voxels in large Euclidean clusters, or in smaller ones near them."""
    voxel_count = _get_length(centres)
    sources, targets = _find_edges(centres, link_radius)
    clusters = op.Range(0, voxel_count, 1)
    has_changed = voxel_count > 0
    while has_changed:  # connected components, by hooking roots and pointer jumping
        hooked = op.ScatterElements(
            clusters, op.Gather(clusters, sources), op.Gather(clusters, targets), reduction="min"
        )
        has_changed = _count_true(hooked < clusters) > 0.0
        clusters = op.Gather(hooked, op.Gather(hooked, op.Gather(hooked, hooked)))
    total = op.ReduceSum(counts, keepdims=0)
    sizes = op.Gather(_sum_by_group(counts, clusters, voxel_count), clusters)
    voxel_fractions = op.Expand(1.0 / op.Cast(voxel_count, to=_FLOAT), op.Shape(counts))
    fractions = op.Max(sizes / total, op.Gather(_sum_by_group(voxel_fractions, clusters, voxel_count), clusters))
    radii = link_radius + COMPONENT_RADIUS_FACTOR * op.Sqrt(fractions)
    keep_mask = sizes >= op.Max(3.0, MAX_OUTLIER_FRACTION * total)
    is_growing = _count_true(keep_mask) > 0.0
    while is_growing:
        candidates = op.Reshape(op.NonZero(op.And(op.Not(keep_mask), sizes > 2.0)), [-1])
        squares, _indices = _find_nearest_neighbours(
            op.Gather(centres, candidates), op.Compress(centres, keep_mask, axis=0), op.Constant(value_int=1)
        )
        is_near = op.Sqrt(op.Reshape(squares, [-1])) <= op.Gather(radii, candidates)
        near_counts = _sum_by_group(op.Cast(is_near, to=_FLOAT), op.Gather(clusters, candidates), voxel_count)
        keep_mask = op.Or(keep_mask, op.Gather(near_counts, clusters) > 0.0)
        is_growing = _count_true(is_near) > 0.0
    return keep_mask


@_compile
def _estimate_sparse_surface_spacing(centres: FLOAT, link_radius: FLOAT) -> FLOAT:
    """Return the spacing of the sparse voxels if they are too dense or too flat to be outliers, else 0."""
    sources, _targets = _find_edges(centres, link_radius)
    degrees = _sum_by_group(op.Expand(1.0, op.Shape(sources)), sources, _get_length(centres))
    sparse = op.Compress(centres, op.Cast(degrees, to=_INT64) <= OUTLIER_NEIGHBOUR_COUNT, axis=0)
    if _get_length(sparse) < MIN_FILTER_POINTS:
        result = op.Constant(value_float=0.0)
    else:
        squares, indices = _find_nearest_neighbours(sparse, sparse, op.Constant(value_int=1) + OUTLIER_NEIGHBOUR_COUNT)
        spacing = op.Sqrt(_compute_quantile(op.Gather(squares, -1, axis=1), op.Constant(value_float=0.5)))
        neighbours = op.Gather(sparse, indices)
        offsets = neighbours - op.ReduceMean(neighbours, [1])
        covariances = op.MatMul(op.Transpose(offsets, perm=[0, 2, 1]), offsets) / op.ReduceSumSquare(offsets, [1, 2])
        # ONNX has no eigenvalue solver. The smallest exceeds the threshold if this matrix is positive definite.
        shifted = covariances - MAX_SURFACE_VARIATION * op.EyeLike(op.ConstantOfShape([3, 3]))
        trace = 1.0 - 3.0 * op.Constant(value_float=MAX_SURFACE_VARIATION)
        is_thick = op.And(op.Det(shifted) > 0.0, op.ReduceSumSquare(shifted, [1, 2], keepdims=0) < trace * trace)
        deviations = sparse - op.ReduceMean(sparse, [0])
        extent = op.Max(op.Sqrt(op.ReduceMax(op.ReduceMean(deviations * deviations, [0]), keepdims=0)), 1.0)
        is_surface = op.And(
            _count_true(is_thick) < _count_true(op.Not(is_thick)), spacing < MAX_SURFACE_SPACING * extent
        )
        result = spacing * op.Cast(op.Or(spacing < MAX_DENSE_SPACING, is_surface), to=_FLOAT)
    return result


@_compile
def _remove_near_surface_outliers(centres: FLOAT, counts: FLOAT, keep_mask: BOOL) -> BOOL:
    """Also drop the isolated points just off a dense surface, if other outliers are scattered farther out."""
    isolated = op.Reshape(op.NonZero(counts == 1.0), [-1])
    k = op.Constant(value_int=1) + OUTLIER_NEIGHBOUR_COUNT
    squares, indices = _find_nearest_neighbours(op.Gather(centres, isolated), centres, k)
    gaps = op.Sqrt(op.Gather(squares, 1, axis=1))
    scattered_count = _count_true(op.And(op.Not(op.Gather(keep_mask, isolated)), gaps > LINK_RADIUS))
    dense_counts = op.ReduceSum(op.Cast(op.Gather(counts, indices) > 2.0, to=_INT64), [1], keepdims=0)
    is_off_surface = op.And(2.0 * gaps > LINK_RADIUS, 4 * dense_counts >= 3 * (k - 1))
    is_outlier = op.And(is_off_surface, op.Cast(scattered_count, to=_INT64) >= MIN_SCATTERED_OUTLIERS)
    return op.And(keep_mask, _sum_by_group(op.Cast(is_outlier, to=_FLOAT), isolated, _get_length(counts)) == 0.0)


@_compile
def _compute_connected_mask(points: DOUBLE) -> BOOL:
    """Return the inlier mask of (n, 3) distinct points."""
    fraction = op.Constant(value_float=0.9)
    centred = points - _select_rank(points, _get_length(points) / 2)
    scaled = centred / _compute_quantile(op.ReduceMax(op.Abs(centred), [1], keepdims=0), fraction)
    rotation = op.Reshape(op.Constant(value_floats=_VOXEL_ROTATION), [3, 3])
    rotated = op.MatMul(op.Clip(op.Cast(scaled, to=_FLOAT), -1e12, 1e12), rotation)
    normalised = rotated / _compute_quantile(op.ReduceL2(rotated, [1], keepdims=0), fraction)
    cells = op.Cast(op.Round(op.Clip(normalised / VOXEL_SIZE, -_MAX_VOXEL_INDEX, _MAX_VOXEL_INDEX)), to=_INT64)
    key_x, key_y, key_z = op.Split(cells * op.Constant(value_ints=_VOXEL_KEY_STRIDES), axis=1, num_outputs=3)
    _keys, _first, voxels, integer_counts = op.Unique(key_x + key_y + key_z)
    counts = op.Cast(integer_counts, to=_FLOAT)
    centres = _sum_by_group(normalised, voxels, _get_length(counts)) / op.Unsqueeze(counts, [1])

    ranks = (2 * op.Range(0, SPACING_SAMPLE_COUNT, 1) + 1) * _get_length(points) / SPACING_SAMPLE_COUNT / 2
    sorted_voxels, _order = op.TopK(voxels, op.Shape(voxels), largest=0)
    queries = op.Gather(centres, op.Gather(sorted_voxels, ranks))
    squares, _indices = _find_nearest_neighbours(queries, centres, op.Constant(value_int=1) + OUTLIER_NEIGHBOUR_COUNT)
    spacing = op.Sqrt(_compute_quantile(op.Gather(squares, -1, axis=1), fraction))
    link_radius = op.Max(LINK_SPACING_FACTOR * spacing, LINK_RADIUS)
    keep_mask = _select_inlier_clusters(centres, counts, link_radius)
    if _count_true(op.Not(keep_mask)) > 0.0:
        sparse_spacing = _estimate_sparse_surface_spacing(centres, link_radius)
        link_radius = op.Max(link_radius, SPARSE_LINK_SPACING_FACTOR * sparse_spacing)
        max_outlier_count = MAX_OUTLIER_FRACTION * op.ReduceSum(counts, keepdims=0)
        drops_too_many = max_outlier_count > 0.0
        while drops_too_many:
            keep_mask = _select_inlier_clusters(centres, counts, link_radius)
            drops_too_many = _count_true(op.Not(op.Gather(keep_mask, voxels))) > max_outlier_count
            link_radius = 2.0 * link_radius
        if _count_true(op.Not(keep_mask)) > 0.0:
            keep_mask = _remove_near_surface_outliers(centres, counts, keep_mask)
    return op.Gather(keep_mask, voxels)


@_compile
def compute_inlier_mask(points: DOUBLE) -> BOOL:
    """Return (n,), True for the inliers among (n, 3) finite points."""
    distinct, _first, inverse, repeats = op.Unique(points, axis=0)
    # A sensor writes zeros for rays with no return, so the origin is invalid if it is the most repeated point.
    is_origin = op.ReduceMax(op.Abs(distinct), [1], keepdims=0) == 0.0
    is_valid = op.Or(op.Not(is_origin), repeats <= op.ReduceMax(repeats * op.Cast(op.Not(is_origin), to=_INT64)))
    valid_indices = op.Reshape(op.NonZero(is_valid), [-1])
    if _get_length(valid_indices) >= MIN_FILTER_POINTS:
        is_valid = op.ScatterElements(
            is_valid, valid_indices, _compute_connected_mask(op.Gather(distinct, valid_indices))
        )
    return op.Gather(is_valid, inverse)


@_compile
def _scale_to_unit_box(points: DOUBLE) -> FLOAT:
    low = op.ReduceMin(points, [0])
    high = op.ReduceMax(points, [0])
    return op.Cast((2.0 * points - low - high) / op.ReduceMax(high - low), to=_FLOAT)


@_compile
def _select_resampling_indices(points: DOUBLE, sample_count: INT64) -> INT64:
    """Return `sample_count` indices: all points as many times as they fit, and then a farthest-point sample."""
    point_count = _get_length(points)
    remainder = op.Mod(sample_count, point_count)
    indices = op.Mod(op.Range(0, sample_count - remainder, 1), point_count)
    boxed = _scale_to_unit_box(points)
    columns = op.Transpose(boxed)
    farthest = op.ArgMax(op.ReduceSumSquare(boxed, [1], keepdims=0))
    distances = op.Expand(1e30, op.Shape(points, end=1))
    for _step in range(remainder):
        indices = op.Concat(indices, farthest, axis=0)
        distances = op.Min(distances, op.Reshape(_compute_squared_distances(op.Gather(boxed, farthest), columns), [-1]))
        farthest = op.ArgMax(distances)
    return indices


@_compile
def _upsample_points(
    points: DOUBLE, sample_count: INT64, ranks: INT64, exponentials: DOUBLE, offsets: INT64
) -> tuple[DOUBLE, INT64]:
    """Return distinct `points` followed by points on triangles of neighbours, and each one's nearest corner."""
    point_count = _get_length(points)
    boxed = _scale_to_unit_box(points)
    _squares, neighbours = _find_nearest_neighbours(boxed, boxed, op.Constant(value_int=1) + UPSAMPLING_NEIGHBOUR_COUNT)
    candidate_count = CANDIDATES_PER_POINT * (sample_count - point_count)
    candidates = op.Range(0, candidate_count, 1)
    anchor_neighbours = op.Gather(neighbours, op.Mod(candidates, point_count))
    corners = op.GatherElements(anchor_neighbours, op.Gather(ranks, candidates), axis=1)
    draws = op.Reshape(
        op.Gather(exponentials, op.Gather(offsets, point_count) + op.Range(0, 3 * candidate_count, 1)), [-1, 3]
    )
    weights = draws / op.ReduceSum(draws, [1])
    new_points = op.ReduceSum(op.Gather(points, corners) * op.Unsqueeze(weights, [2]), [1], keepdims=0)
    nearest = op.Reshape(op.GatherElements(corners, op.ArgMax(op.Cast(weights, to=_FLOAT), axis=1), axis=1), [-1])
    return op.Concat(points, new_points, axis=0), op.Concat(op.Range(0, point_count, 1), nearest, axis=0)


@_compile
def _compute_finite_mask(points: DOUBLE) -> BOOL:
    return op.ReduceSum(points - points, [-1], keepdims=0) == 0.0


@_compile
def preprocess_clouds(
    clouds: DOUBLE,
    sample_count: INT64,
    removes_outliers: BOOL,
    upsamples: BOOL,
    ranks: INT64,
    exponentials: DOUBLE,
    offsets: INT64,
) -> tuple[FLOAT, FLOAT, DOUBLE, INT64]:
    """Filter, resample and normalise each cloud.

    Args:
        clouds: (batch, n, 3). Points that are not finite are ignored.
        ranks, exponentials, offsets: from `tabulate_upsampling_draws`.

    Returns:
        (batch, sample_count, 3) points of zero mean and unit radius; (batch,) radii; (batch, 1, 3) centres; and
        (batch, sample_count) the index of the input point that each came from.
    """
    samples = op.Cast(op.ConstantOfShape(op.Concat([0], op.Reshape(sample_count, [1]), [3], axis=0)), to=_DOUBLE)
    source_indices = op.Cast(op.ConstantOfShape(op.Shape(samples, end=2)), to=_INT64)
    for cloud_index in range(_get_length(clouds)):
        cloud = op.Gather(clouds, cloud_index)
        sources = op.Reshape(op.NonZero(_compute_finite_mask(cloud)), [-1])
        if removes_outliers:
            sources = op.Compress(sources, compute_inlier_mask(op.Gather(cloud, sources)))
        points = op.Gather(cloud, sources)
        if upsamples:
            # Sorted by z, then y, then x.
            _distinct, first_indices, _inverse, _repeats = op.Unique(op.Gather(points, [2, 1, 0], axis=1), axis=0)
            distinct_count = _get_length(first_indices)
            is_sparse = op.Cast(distinct_count, to=_FLOAT) < MIN_DISTINCT_FRACTION * op.Cast(sample_count, to=_FLOAT)
            if op.And(is_sparse, distinct_count > UPSAMPLING_NEIGHBOUR_COUNT):
                points, nearest = _upsample_points(
                    op.Gather(points, first_indices), sample_count, ranks, exponentials, offsets
                )
                sources = op.Gather(sources, op.Gather(first_indices, nearest))
        selected = op.Unsqueeze(_select_resampling_indices(points, sample_count), [0])
        samples = op.Concat(samples, op.Gather(points, selected), axis=0)
        source_indices = op.Concat(source_indices, op.Gather(sources, selected), axis=0)
    centres = op.ReduceMean(samples, [1])
    centred = samples - centres
    radii = op.Sqrt(op.ReduceMax(op.ReduceSumSquare(centred, [2]), [1]))
    return op.Cast(centred / radii, to=_FLOAT), op.Cast(op.Reshape(radii, [-1]), to=_FLOAT), centres, source_indices


@_compile
def propagate_part_scores(
    clouds: DOUBLE,
    samples: FLOAT,
    radii: FLOAT,
    centres: DOUBLE,
    source_indices: INT64,
    probabilities: FLOAT,
    part_labels: INT64,
) -> tuple[INT64, FLOAT]:
    """Carry (batch, samples, parts) `probabilities` to every point of `clouds`, from what `preprocess_clouds` returned.

    Returns:
        (batch, n) elements of `part_labels`, and (batch, n, parts) percentages: -1 and 0 for a non-finite point.
    """
    is_finite = _compute_finite_mask(clouds)
    queries = op.Cast(clouds - centres, to=_FLOAT) / op.Unsqueeze(radii, [1, 2])
    queries = op.Where(op.Unsqueeze(is_finite, [2]), op.Clip(queries, -1e12, 1e12), 0.0)
    votes = op.ConstantOfShape(op.Concat([0], op.Shape(clouds, start=1, end=2), op.Shape(part_labels), axis=0))
    for index in range(_get_length(clouds)):
        cloud_probabilities = op.Gather(probabilities, index)
        squares, nearest = _find_nearest_neighbours(
            op.Gather(queries, index), op.Gather(samples, index), op.Constant(value_int=VOTE_NEIGHBOUR_COUNT)
        )
        weights = 1.0 / (squares + VOTE_EPSILON)
        weights = op.Unsqueeze(weights / op.ReduceSum(weights, [1]), [2])
        cloud_votes = op.ReduceSum(weights * op.Gather(cloud_probabilities, nearest), [1], keepdims=0)
        sample_votes = _sum_by_group(cloud_probabilities, op.Gather(source_indices, index), _get_length(cloud_votes))
        votes = op.Concat(votes, op.Unsqueeze(cloud_votes + sample_votes, [0]), axis=0)
    labels = op.Where(is_finite, op.Gather(part_labels, op.ArgMax(votes, axis=2, keepdims=0)), -1)
    return labels, op.Where(op.Unsqueeze(is_finite, [2]), 100.0 * votes / op.ReduceSum(votes, [2]), 0.0)
