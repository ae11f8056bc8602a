"""Point sampling: farthest-point sampling of clouds, sampling of mesh surfaces, and upsampling of sparse clouds."""

import math

import numpy as np

from v2gcli.errors import import_extra
from v2gcli.geometry.jit import jit_in_place, jit_inline
from v2gcli.geometry.kernel_math import (
    add_vectors,
    convert_hash_to_uniform,
    cross,
    dot,
    find_first_occurrences,
    hash_splitmix64,
    load_vector,
    scale_vector,
    store_vector,
    subtract_vectors,
)


def normalise_to_unit_box(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Scale (P, 3) points uniformly into [-1, 1]. Returns them with the centre and the scale that invert this."""
    columns = np.ascontiguousarray(points.T, np.float64)
    low, high = columns.min(axis=1) / 2, columns.max(axis=1) / 2
    centre, scale = low + high, float((high - low).max()) or 1.0
    return np.ascontiguousarray(((columns - centre[:, None]) / scale).T), centre, scale


def select_resampling_indices(points: np.ndarray, sample_count: int) -> np.ndarray:
    """Return `sample_count` indices into (P, 3) points: all of them as often as they fit, then farthest points."""
    repeat_count, remainder = divmod(sample_count, len(points))
    repeated = np.tile(np.arange(len(points)), repeat_count)
    if remainder == 0:
        return repeated
    return np.concatenate([repeated, np.resize(sample_farthest_points(points, remainder), remainder)])


def sample_farthest_points(points: np.ndarray, sample_count: int) -> np.ndarray:
    """Return the indices of up to `sample_count` distinct points of (P, 3), by farthest-point sampling.

    The first is the farthest from the bounding box's centre, and ties go by position, so the points' order is
    immaterial. Points are grouped into compact blocks, and a new sample updates only the blocks that it can reach.
    """
    normalised = normalise_to_unit_box(points)[0]
    order = np.argsort(compute_morton_codes(normalised))
    block_size = 32 * max(1, round(math.sqrt(len(points)) / 64))
    return order[_sample_farthest_in_blocks(*partition_into_blocks(normalised, order, block_size), sample_count)]


def sample_farthest_points_from_first(points: np.ndarray, sample_count: int) -> np.ndarray:
    """Sample (P, 3) float32 points as a network does: starting from index 0, which also pads the result."""
    blocks, bounds, _ = partition_into_blocks(np.array(points, np.float64, order="C"), np.arange(len(points)), 256)
    indices = _sample_farthest_in_blocks(blocks, bounds, 0, sample_count)
    return np.pad(indices, (0, sample_count - len(indices)))


def compute_morton_codes(normalised_points: np.ndarray) -> np.ndarray:
    """Return the (P,) positions of points in [-1, 1] along a Z-order curve."""
    codes = np.zeros(len(normalised_points), np.int64)
    _interleave_bits(normalised_points, codes)
    return codes


@jit_in_place
def _interleave_bits(normalised_points: np.ndarray, codes: np.ndarray) -> None:
    for point in range(len(normalised_points)):
        for axis in range(3):
            cell = np.int64((normalised_points[point, axis] + 1) * 2**20)
            bits = 0 if cell < 0 else cell if cell < 2**21 else 2**21 - 1
            bits = (bits | bits << 32) & 0x1F00000000FFFF
            bits = (bits | bits << 16) & 0x1F0000FF0000FF
            bits = (bits | bits << 8) & 0x100F00F00F00F00F
            bits = (bits | bits << 4) & 0x10C30C30C30C30C3
            codes[point] |= ((bits | bits << 2) & 0x1249249249249249) << axis


def partition_into_blocks(
    normalised_points: np.ndarray, order: np.ndarray, block_size: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Group points, taken in `order`, into blocks.

    Returns:
        (B, 3, block_size) coordinates, (6, B) lower and upper bounds, and the rank of the point with the largest norm.
    """
    block_count = (len(order) + block_size - 1) // block_size
    blocks, bounds = np.empty((block_count, 3, block_size), np.float32), np.empty((6, block_count), np.float32)
    bounds[:3], bounds[3:] = np.inf, -np.inf
    return blocks, bounds, _fill_point_blocks(normalised_points, order, blocks, bounds)


@jit_in_place
def _fill_point_blocks(normalised_points: np.ndarray, order: np.ndarray, blocks: np.ndarray, bounds: np.ndarray) -> int:
    rank, outermost, max_squared_norm = 0, 0, -1.0
    for block in range(len(blocks)):
        for slot in range(blocks.shape[2]):
            squared_norm = 0.0
            for axis in range(3):
                value = normalised_points[order[rank], axis]
                squared_norm += value * value
                blocks[block, axis, slot] = value = np.float32(value)
                low, high = bounds[axis, block], bounds[3 + axis, block]
                bounds[axis, block] = value if value < low else low
                bounds[3 + axis, block] = value if value > high else high
            if squared_norm > max_squared_norm:
                outermost, max_squared_norm = rank, squared_norm
            # Repeats of the last point pad the last block; ties go to the original.
            rank += rank + 1 < len(order)
    return outermost


@jit_inline
def _find_first_index(values: np.ndarray, target: np.int32) -> int:
    for index in range(len(values)):
        if values[index] == target:
            return index
    return 0


@jit_inline
def _compute_interval_distance(low: np.float32, high: np.float32, value: np.float32) -> np.float32:
    return max(max(low - value, value - high), np.float32(0))


@jit_inline
def compute_squared_box_distance(
    bounds: np.ndarray, block: int, x: np.float32, y: np.float32, z: np.float32
) -> np.float32:
    """Return the squared distance from a point to a block's bounding box."""
    dx = _compute_interval_distance(bounds[0, block], bounds[3, block], x)
    dy = _compute_interval_distance(bounds[1, block], bounds[4, block], y)
    dz = _compute_interval_distance(bounds[2, block], bounds[5, block], z)
    return dx * dx + dy * dy + dz * dz


def _sample_farthest_in_blocks(
    blocks: np.ndarray, bounds: np.ndarray, start_index: int, sample_count: int
) -> np.ndarray:
    """Return up to `sample_count` flat indices into `blocks`, starting with `start_index`."""
    # Squared distances are held as their bits, which sort alike, since integer maxima vectorise and float ones do not.
    min_distances = np.full((len(blocks), blocks.shape[2]), 2**31 - 1, np.int32)
    block_max_distances, block_distances = np.full((2, len(blocks)), 2**31 - 1, np.int32)
    indices = np.empty(sample_count, np.int64)
    return indices[
        : _fill_farthest_indices(
            blocks, bounds, start_index, min_distances, block_max_distances, block_distances, indices
        )
    ]


@jit_in_place
def _fill_farthest_indices(
    blocks: np.ndarray,
    bounds: np.ndarray,
    selected_index: int,
    min_distances: np.ndarray,
    block_max_distances: np.ndarray,
    block_distances: np.ndarray,
    selected_indices: np.ndarray,
) -> int:
    """Fill `selected_indices` until no distinct point is left, and count them."""
    block_size = blocks.shape[2]
    for step in range(len(selected_indices)):
        selected_indices[step] = selected_index
        source, slot = divmod(selected_index, block_size)
        x, y, z = blocks[source, 0, slot], blocks[source, 1, slot], blocks[source, 2, slot]
        for block in range(len(blocks)):
            block_distances[block] = np.float32(compute_squared_box_distance(bounds, block, x, y, z)).view(np.int32)
        for block in range(len(blocks)):
            if block_distances[block] < block_max_distances[block]:
                block_max = np.int32(0)
                for slot in range(block_size):
                    dx, dy, dz = blocks[block, 0, slot] - x, blocks[block, 1, slot] - y, blocks[block, 2, slot] - z
                    distance = min(min_distances[block, slot], np.float32(dx * dx + dy * dy + dz * dz).view(np.int32))
                    min_distances[block, slot] = distance
                    block_max = max(block_max, distance)
                block_max_distances[block] = block_max
        largest = np.int32(0)
        for block in range(len(blocks)):
            largest = max(largest, block_max_distances[block])
        if largest == 0:
            return step + 1
        source = _find_first_index(block_max_distances, largest)
        selected_index = source * block_size + _find_first_index(min_distances[source], largest)
    return len(selected_indices)


OVERSAMPLING = 16
# A triangle this much narrower than it is long is degenerate, up to rounding.
_DEGENERATE_EPSILON = 1e-9


def compute_triangle_areas(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return (F,) areas, which are exactly zero for triangles with collinear corners."""
    areas = np.zeros(len(faces))
    _fill_triangle_areas(vertices, faces, areas)
    return areas


@jit_in_place
def _fill_triangle_areas(vertices: np.ndarray, faces: np.ndarray, areas: np.ndarray) -> None:
    for face in range(len(faces)):
        corner = load_vector(vertices, faces[face, 0])
        u = subtract_vectors(load_vector(vertices, faces[face, 1]), corner)
        v = subtract_vectors(load_vector(vertices, faces[face, 2]), corner)
        normal = cross(u, v)
        double_area = math.sqrt(dot(normal, normal))
        if double_area > _DEGENERATE_EPSILON * dot(u, u) and double_area > _DEGENERATE_EPSILON * dot(v, v):
            areas[face] = double_area / 2


def sample_mesh_fps(
    vertices: np.ndarray, faces: np.ndarray, face_ids: np.ndarray, point_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Oversample by area, then keep the farthest points.

    Args:
        face_ids: (faces,) numbers that seed each face's own draws, so that rounding in one face disturbs no other.

    Returns:
        (count, 3) points and (count,) the faces that they lie on.
    """
    candidates, face_indices = _sample_surface_candidates(vertices, faces, face_ids, point_count, seed)
    indices = select_resampling_indices(candidates, point_count)
    return candidates[indices], face_indices[indices]


def sample_mesh_poisson_disk(
    vertices: np.ndarray, faces: np.ndarray, face_ids: np.ndarray, point_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `sample_mesh_fps`, by MeshLab's Poisson-disk pruning, whose result is then downsampled to `point_count`.

    MeshLab's result varies a little from one run to the next, whatever the seed.
    """
    pymeshlab = import_extra("pymeshlab", "meshlab", "--sampler meshlab")
    from scipy.spatial import KDTree

    # MeshLab's own Monte Carlo stage takes no seed and forgets the faces, so it prunes these candidates instead.
    candidates, face_indices = _sample_surface_candidates(vertices, faces, face_ids, point_count, seed)
    meshes = pymeshlab.MeshSet()
    meshes.add_mesh(pymeshlab.Mesh(candidates))
    radius = math.sqrt(0.4 * compute_triangle_areas(vertices, faces).sum() / point_count)
    pruned = candidates[:0]
    while len(pruned) < point_count:
        meshes.set_current_mesh(0)
        meshes.generate_simplified_point_cloud(radius=pymeshlab.PureValue(radius), bestsampleflag=False)
        pruned = meshes.current_mesh().vertex_matrix()
        radius *= 0.97 * math.sqrt(len(pruned) / point_count)
    indices = KDTree(candidates).query(pruned[select_resampling_indices(pruned, point_count)])[1]
    return candidates[indices], face_indices[indices]


def _sample_surface_candidates(
    vertices: np.ndarray, faces: np.ndarray, face_ids: np.ndarray, point_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    areas = compute_triangle_areas(vertices, faces)
    expected_counts = areas * (OVERSAMPLING * max(point_count, 64) / areas.sum())
    keys, counts = np.empty(len(faces), np.uint64), np.empty(len(faces), np.int64)
    _round_counts_stochastically(face_ids, expected_counts, np.uint64(int(seed) % 2**64), keys, counts)
    face_indices = np.repeat(np.arange(len(faces)), counts)
    points = np.empty((len(face_indices), 3))
    _sample_triangle_points(vertices, faces, keys, counts, points)
    return points, face_indices


@jit_in_place
def _round_counts_stochastically(
    face_ids: np.ndarray, expected_counts: np.ndarray, seed: np.uint64, keys: np.ndarray, counts: np.ndarray
) -> None:
    """Fill each face's random key, and its point count: `expected_counts` rounded up or down at random."""
    for face in range(len(face_ids)):
        keys[face] = hash_splitmix64(hash_splitmix64(seed) ^ np.uint64(face_ids[face]))
        counts[face] = np.int64(expected_counts[face] + convert_hash_to_uniform(keys[face]))


@jit_in_place
def _sample_triangle_points(
    vertices: np.ndarray, faces: np.ndarray, keys: np.ndarray, counts: np.ndarray, points: np.ndarray
) -> None:
    point = np.int64(0)  # for a plain 0, numba would compile `store_vector` twice
    for face in range(len(faces)):
        if counts[face] == 0:
            continue
        corner = load_vector(vertices, faces[face, 0])
        side_u = subtract_vectors(load_vector(vertices, faces[face, 1]), corner)
        side_v = subtract_vectors(load_vector(vertices, faces[face, 2]), corner)
        key = keys[face]
        # Not a lattice, whose equal distances would let rounding decide which points are farthest.
        for _ in range(counts[face]):
            key = hash_splitmix64(key)
            u, v = convert_hash_to_uniform(key), convert_hash_to_uniform(hash_splitmix64(~key))
            a, b = (u, v) if u + v <= 1 else (1 - u, 1 - v)
            store_vector(
                points, point, add_vectors(corner, add_vectors(scale_vector(side_u, a), scale_vector(side_v, b)))
            )
            point += 1


MIN_DISTINCT_FRACTION = 0.9  # a few repeats do no harm
UPSAMPLING_NEIGHBOUR_COUNT, CANDIDATES_PER_POINT = 10, 3


def upsample_points(points: np.ndarray, point_count: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Upsample a sparse cloud on triangles of neighbours, as repeated points would make neighbourhoods degenerate.

    Returns:
        (point_count, 3) evenly spaced points and the index of each one's nearest corner in `points`. None if the cloud
        has nearly enough distinct points, or too few to define a surface.
    """
    distinct = np.flatnonzero(find_first_occurrences(points) == np.arange(len(points)))
    if not UPSAMPLING_NEIGHBOUR_COUNT < len(distinct) < MIN_DISTINCT_FRACTION * point_count:
        return None
    from scipy.spatial import KDTree  # slow to import, and most clouds do without it

    distinct = distinct[np.lexsort(points[distinct].T)]  # the points' order must not matter
    sources, rng = points[distinct], np.random.default_rng(0)
    neighbours = KDTree(sources).query(sources, UPSAMPLING_NEIGHBOUR_COUNT + 1)[1]
    anchors = np.arange(CANDIDATES_PER_POINT * (point_count - len(sources))) % len(sources)
    corners = np.column_stack(
        [anchors, neighbours[anchors[:, None], rng.integers(1, UPSAMPLING_NEIGHBOUR_COUNT + 1, (len(anchors), 2))]]
    )
    weights = rng.dirichlet([1, 1, 1], len(anchors))
    candidates = np.concatenate([sources, np.einsum("nc,ncd->nd", weights, sources[corners])])
    nearest = np.concatenate([np.arange(len(sources)), corners[np.arange(len(anchors)), weights.argmax(1)]])
    indices = select_resampling_indices(candidates, point_count)
    return candidates[indices], distinct[nearest[indices]]
