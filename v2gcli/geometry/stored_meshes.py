"""The meshes of a shapes artifact: stored ones, or for Primitive3D objects, ones built from their CSG trees."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.record_cache import compute_row_digests
from v2gcli.store.shapes import compute_stored_mesh_digests, read_meshes
from v2gcli.structures.shape import Mesh


def load_meshes(directory: Path, sample_indices: Sequence[int] | np.ndarray) -> list[Mesh | None]:
    """Load the meshes of `sample_indices` from an artifact's `directory`; None for each point cloud."""
    if not arrays.has_array(directory, "trees"):
        return read_meshes(directory, sample_indices)
    from v2gcli.geometry.primitives import build_csg_mesh

    return [Mesh(*build_csg_mesh(tree)[:3]) for tree in arrays.read_rows(directory, "trees", sample_indices)]


def compute_mesh_digests(shapes: Artifact) -> list[str | None]:
    """Return a digest of each shape's mesh; None for each point cloud."""
    if arrays.has_array(shapes.path, "trees"):
        return list(compute_row_digests(shapes, "trees"))
    return compute_stored_mesh_digests(shapes)
