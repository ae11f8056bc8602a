"""Neighbour search and connected components for one 3D cloud, without torch or SciPy.

`build_knn_graph` searches for all points at once, in half the time of a k-d tree from 2,048 points. The other searches
take points sorted by their first coordinate and sweep along it, which is faster for a few queries.
Batched search on tensors is in `v2gcli.ops`.
"""

import numpy as np

from v2gcli.geometry.jit import jit_in_place, jit_inline, jit_kernel
from v2gcli.geometry.sampling import compute_morton_codes, compute_squared_box_distance, partition_into_blocks

f32 = np.float32
MAX_NEIGHBOURS = 24
# The points of a compact block are queried together, one per SIMD lane.
_KNN_SIMD_WIDTH = 16
_EMPTY_KEY = 2**63 - 1


def build_knn_graph(points: np.ndarray, k: int) -> np.ndarray:
    """Find each point's `k` nearest neighbours. Distances are compared in float32.

    Args:
        points: (P, 3) float64, within about [-1, 1].
        k: at most P and `MAX_NEIGHBOURS`.

    Returns:
        (P, k) indices by increasing distance, starting with the point itself.
    """
    order = np.argsort(compute_morton_codes(points))
    blocks, bounds, _ = partition_into_blocks(points, order, _KNN_SIMD_WIDTH)
    return _search_knn_blocks(blocks, bounds, order, k)


@jit_inline
def _pack_distance_key(squared_distance: f32, sorted_index: int) -> np.int64:
    """Pack a squared distance and a point's index into an integer that sorts by the distance."""
    return np.int64(f32(squared_distance).view(np.int32)) << 32 | sorted_index


@jit_inline
def _insert_knn_candidate(
    best_keys: np.ndarray, query_block: np.ndarray, x: f32, y: f32, z: f32, sorted_index: int
) -> None:
    """Insert a point into each lane's sorted list. `best_keys` holds the new keys, then the keys of each rank."""
    improved_lane_count = 0
    for lane in range(_KNN_SIMD_WIDTH):
        dx, dy, dz = query_block[0, lane] - x, query_block[1, lane] - y, query_block[2, lane] - z
        best_keys[lane] = key = _pack_distance_key(dx * dx + dy * dy + dz * dz, sorted_index)
        improved_lane_count += key < best_keys[MAX_NEIGHBOURS * _KNN_SIMD_WIDTH + lane]
    if improved_lane_count:
        for lane in range(_KNN_SIMD_WIDTH):
            key = best_keys[lane]
            for rank in range(1, MAX_NEIGHBOURS + 1):
                stored_key = best_keys[rank * _KNN_SIMD_WIDTH + lane]
                best_keys[rank * _KNN_SIMD_WIDTH + lane], key = min(stored_key, key), max(stored_key, key)


@jit_kernel
def _search_knn_blocks(blocks: np.ndarray, bounds: np.ndarray, order: np.ndarray, k: int) -> np.ndarray:
    neighbours = np.empty((len(order), k), np.int32)
    best_keys = np.empty((MAX_NEIGHBOURS + 1) * _KNN_SIMD_WIDTH, np.int64)
    for query_block in range(len(blocks)):
        queries = blocks[query_block]
        for entry in range(len(best_keys)):
            best_keys[entry] = _EMPTY_KEY
        # Outwards along the Morton curve, which visits near blocks first and so prunes most others.
        for step in range(2 * max(query_block + 1, len(blocks) - query_block)):
            block = query_block + (step + 1) // 2 * (1 if step % 2 else -1)
            if not 0 <= block < len(blocks):
                continue
            active_lane_count = 0
            for lane in range(_KNN_SIMD_WIDTH):
                box_distance = compute_squared_box_distance(
                    bounds, np.uint64(block), queries[0, lane], queries[1, lane], queries[2, lane]
                )
                active_lane_count += (
                    _pack_distance_key(box_distance, 0) < best_keys[MAX_NEIGHBOURS * _KNN_SIMD_WIDTH + lane]
                )
            for slot in range(min(_KNN_SIMD_WIDTH, len(order) - block * _KNN_SIMD_WIDTH) if active_lane_count else 0):
                x, y, z = blocks[block, 0, slot], blocks[block, 1, slot], blocks[block, 2, slot]
                _insert_knn_candidate(best_keys, queries, x, y, z, block * _KNN_SIMD_WIDTH + slot)
        for lane in range(min(_KNN_SIMD_WIDTH, len(order) - query_block * _KNN_SIMD_WIDTH)):
            for rank in range(k):
                sorted_index = best_keys[(rank + 1) * _KNN_SIMD_WIDTH + lane] & 0xFFFFFFFF
                neighbours[order[query_block * _KNN_SIMD_WIDTH + lane], rank] = order[sorted_index]
    return neighbours


@jit_inline
def _compute_squared_distance(points: np.ndarray, a: int, b: int) -> float:
    x, y, z = points[a, 0] - points[b, 0], points[a, 1] - points[b, 1], points[a, 2] - points[b, 2]
    return x * x + y * y + z * z


@jit_inline
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@jit_inline
def _union_sets(parents: np.ndarray, a: int, b: int) -> None:
    a, b = _find_root(parents, a), _find_root(parents, b)
    if a < b:
        parents[b] = a
    else:
        parents[a] = b


def label_connected_components(node_count: int, groups: np.ndarray) -> np.ndarray:
    """Label each node with the lowest node of its component. Each row of the (M, 3) `groups` holds connected nodes."""
    parents = np.arange(node_count)
    _union_groups(groups, parents)
    return parents


@jit_in_place
def _union_groups(groups: np.ndarray, parents: np.ndarray) -> None:
    for group in range(len(groups)):
        _union_sets(parents, np.int64(groups[group, 0]), np.int64(groups[group, 1]))
        _union_sets(parents, np.int64(groups[group, 0]), np.int64(groups[group, 2]))
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


def label_euclidean_clusters(points: np.ndarray, link_radius: float) -> np.ndarray:
    """Label each of (P, 3) sorted points with the lowest index of its single-linkage cluster at `link_radius`."""
    parents = np.arange(len(points))
    _union_within_radius(points, link_radius, parents)
    return parents


@jit_in_place
def _union_within_radius(points: np.ndarray, link_radius: float, parents: np.ndarray) -> None:
    for point in range(len(points)):
        for neighbour in range(point - 1, -1, -1):
            if points[point, 0] - points[neighbour, 0] > link_radius:
                break
            # Most points are soon in one cluster, which makes this one branch easy to predict.
            if (parents[neighbour] != parents[point]) & (
                _compute_squared_distance(points, point, neighbour) <= link_radius * link_radius
            ):
                _union_sets(parents, point, neighbour)
                parents[point] = parents[neighbour] = _find_root(parents, point)
    for point in range(len(points)):
        parents[point] = parents[parents[point]]


def query_sorted_knn(points: np.ndarray, query_indices: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the `k` nearest neighbours of (Q,) `query_indices` among (P, 3) sorted points.

    Returns:
        (Q, k) indices and (Q, k) squared distances, in increasing order, starting with the point itself.
    """
    neighbour_indices, squared_distances = (
        np.repeat(query_indices[:, None], k, axis=1),
        np.full((len(query_indices), k), np.inf),
    )
    _sweep_knn(points, query_indices, k, neighbour_indices, squared_distances)
    return neighbour_indices, squared_distances


@jit_in_place
def _sweep_knn(
    points: np.ndarray, query_indices: np.ndarray, k: int, neighbour_indices: np.ndarray, squared_distances: np.ndarray
) -> None:
    for query in range(len(query_indices)):
        point = query_indices[query]
        for step in (1, -1):
            neighbour = point if step == 1 else point - 1
            while 0 <= neighbour < len(points):
                if (points[neighbour, 0] - points[point, 0]) ** 2 >= squared_distances[query, k - 1]:
                    break
                squared_distance = _compute_squared_distance(points, point, neighbour)
                if squared_distance < squared_distances[query, k - 1]:
                    rank = k - 1
                    while rank and squared_distances[query, rank - 1] > squared_distance:
                        neighbour_indices[query, rank] = neighbour_indices[query, rank - 1]
                        squared_distances[query, rank] = squared_distances[query, rank - 1]
                        rank -= 1
                    neighbour_indices[query, rank], squared_distances[query, rank] = neighbour, squared_distance
                neighbour += step


@jit_in_place
def grow_inlier_clusters(
    points: np.ndarray, cluster_labels: np.ndarray, radii: np.ndarray, keep_mask: np.ndarray
) -> None:
    """Set `keep_mask` for each cluster that is within its entry of `radii` of a kept cluster, until convergence."""
    has_changed = True
    while has_changed:
        has_changed = False
        for point in range(len(points)):
            cluster = cluster_labels[point]
            for step in (1, -1):
                neighbour = point
                while not keep_mask[cluster] and 0 <= neighbour < len(points):
                    if abs(points[neighbour, 0] - points[point, 0]) > radii[cluster]:
                        break
                    if (
                        keep_mask[cluster_labels[neighbour]]
                        and _compute_squared_distance(points, point, neighbour) <= radii[cluster] ** 2
                    ):
                        keep_mask[cluster] = has_changed = True
                    neighbour += step
