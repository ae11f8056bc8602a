"""Load-time conversion of older artifact formats. Artifacts are never rewritten on disk.

| Format 1 | Current format | Converted by |
|---|---|---|
| No `digest` in the manifest | `digest` | `migrate_manifest` |
| Unlabelled shapes counted as `train` | `train` and `unlabelled_train` metadata | `migrate_manifest` |
| One Zarr group of meshes per block | One file per mesh | `read_block_meshes` |
| No `training_twins` array | A leakage mask | `read_leakage_mask` |
| No moment invariants of a network's training shapes | `trained_on.npy` | `list_unrecorded_training_subsets` |

A field that is added to `ShapesInfo` or `model.json` needs no entry if its default reproduces the earlier behaviour.
NumPy and Zarr are imported inside functions, because a cache hit opens manifests only.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from v2gcli.errors import InputError
from v2gcli.store.files import compute_json_digest

if TYPE_CHECKING:
    import numpy as np

    from v2gcli.store.artifact import Artifact

FORMAT_VERSION = 2


def require_supported_format(directory: Path, version: int, package_version: str | None) -> None:
    """Raise InputError if the artifact in `directory` has a format `version` newer than FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory}: written in format {version} by v2g {package_version}, "
            f"but this v2g reads formats up to {FORMAT_VERSION}. Upgrade v2g."
        )


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with every field of the current format. `format` still names the format on disk."""
    metadata = manifest["facts"]
    if "labelled_train" in metadata:
        train_count = manifest["summary"]["train"]
        metadata = {"train": train_count, "unlabelled_train": train_count - metadata["labelled_train"]} | metadata
    return manifest | {"facts": metadata, "digest": manifest.get("digest") or compute_json_digest(manifest["files"])}


def read_leakage_mask(directory: Path, shape_count: int) -> "np.ndarray":
    """Return the (shape_count,) bool array `training_twins`; all False for format 1, which did not detect leakage."""
    import numpy as np

    from v2gcli.store import arrays

    if arrays.has_array(directory, "training_twins"):
        return arrays.open_array(directory, "training_twins")[:]
    return np.zeros(shape_count, bool)


def read_block_meshes(directory: Path, sample_indices: Iterable[int]) -> "dict[int, tuple[np.ndarray, ...]]":
    """Read the meshes that are stored in blocks instead of in separate files.

    Returns:
        By sample index: (V, 3) vertices, (F, 3) faces and, if labelled, (F,) parts. Empty for the current format.
    """
    import numpy as np

    from v2gcli.store import arrays

    if not arrays.has_array(directory, "meshes"):
        return {}
    requested_indices, meshes = set(map(int, sample_indices)), {}
    for block in {index // arrays.BLOCK_SIZE for index in requested_indices}:
        group = f"meshes/{block}"
        if not arrays.has_array(directory, group):
            continue
        # The block's meshes are concatenated; `counts` holds each one's vertex and face counts.
        vertex_ends, face_ends = np.cumsum(arrays.open_array(directory, f"{group}/counts")[:], axis=0)[:-1].T
        columns = [
            np.split(arrays.open_array(directory, f"{group}/{name}")[:], ends)
            for name, ends in (("vertices", vertex_ends), ("faces", face_ends), ("parts", face_ends))
            if name != "parts" or arrays.has_array(directory, f"{group}/parts")
        ]
        for index, mesh in enumerate(zip(*columns, strict=True), block * arrays.BLOCK_SIZE):
            if index in requested_indices and len(mesh[1]):
                meshes[index] = mesh
    return meshes


def list_unrecorded_training_subsets(network: "Artifact") -> "list[tuple[Path, np.ndarray]]":
    """Recover the training samples of a format 1 network, which lists only its labelled shapes' digests.

    Returns:
        (directory, sample indices) for each parent that still exists unchanged.
    """
    from v2gcli.store.shapes import NO_LABEL, ShapesReader

    subsets = []
    for role in sorted({"shapes", "unlabelled_shapes"} & network.parents.keys()):
        try:
            directory = network.get_parent(role).path
        except InputError:
            continue
        table = ShapesReader(directory).table
        sample_indices = table.get_split_indices("train")
        if role == "shapes" and network.summary.get("task") in ("cls", "partseg"):
            sample_indices = sample_indices[table.labels[sample_indices] != NO_LABEL]
        subsets.append((directory, sample_indices))
    return subsets
