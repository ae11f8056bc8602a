"""The contents of a `shapes` artifact: the table of names, labels and splits, and one file per mesh."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from v2gcli.errors import InputError
from v2gcli.store import arrays, migrations
from v2gcli.store.artifact import MANIFEST_FILE, Artifact
from v2gcli.store.files import read_json, write_json
from v2gcli.structures.shape import Mesh


@dataclass(frozen=True)
class MeshColumn:
    """Meshes vary in size, so each is a file outside the Zarr arrays. A point cloud has no file."""

    name: str = "meshes"

    def get_row_path(self, row: int) -> str:
        return f"{self.name}/{row}.safetensors.zst"

    def encode(self, values: Mesh) -> bytes:
        tensors = {name: np.ascontiguousarray(array) for name, array in vars(values).items() if array is not None}
        return arrays.compress_bytes(safetensors.numpy.save(tensors))


MESH_COLUMN = MeshColumn()


def read_meshes(directory: Path, sample_indices: Sequence[int] | np.ndarray) -> list[Mesh | None]:
    """Return the stored mesh of each sample, or None for a point cloud.

    Raises:
        InputError: a sample has no mesh, and a mesh file that the manifest lists is missing.
    """
    block_meshes = migrations.read_block_meshes(directory, sample_indices)
    meshes = [
        Mesh(*block_meshes[index]) if index in block_meshes else _read_mesh_file(directory, index)
        for index in sample_indices
    ]
    if None in meshes and (directory / MANIFEST_FILE).exists():
        missing_files = _list_missing_mesh_files(directory, (directory / MANIFEST_FILE).stat().st_mtime_ns)
        if missing_files:
            raise InputError(
                f"{directory} is damaged: {missing_files[0]} is missing. Delete it and import the data again."
            )
    return meshes


@lru_cache(8)
def _list_missing_mesh_files(directory: Path, manifest_time: int) -> list[str]:
    """Cached by the manifest's modification time, since a manifest can list a million files."""
    names = (name for name in Artifact.open(directory).manifest["files"] if MESH_COLUMN.name in name.split("/"))
    return [name for name in names if not (directory / name).exists()]


def _read_mesh_file(directory: Path, sample_index: int) -> Mesh | None:
    path = directory / MESH_COLUMN.get_row_path(sample_index)
    return Mesh(**safetensors.numpy.load(arrays.decompress_bytes(path.read_bytes()))) if path.exists() else None


def compute_stored_mesh_digests(shapes: Artifact) -> list[str | None]:
    """Return the SHA-256 of each shape's encoded mesh, or None for a shape with no stored mesh."""
    digests = [shapes.manifest["files"].get(MESH_COLUMN.get_row_path(index)) for index in range(shapes.info.count)]
    for block in arrays.split_into_blocks(shapes.info.count):
        for index, values in migrations.read_block_meshes(shapes.path, block).items():
            digests[index] = hashlib.sha256(MESH_COLUMN.encode(Mesh(*values))).hexdigest()
    return digests


SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)
NO_LABEL = -1

# The arrays of a shape's geometry. Only `points` is always present.
GEOMETRY_ARRAYS = ("points", "parts", "normals", "instances", "trees")
# Optional per-shape metadata, written by `import`.
METADATA_ARRAYS = ("signatures", "dropped_points", "ground_points", "attribute_statistics", "format_up", "digests")
_TABLE_ARRAYS = {"labels": np.int32, "splits": np.uint8, "centres": np.float64, "radii": np.float64}
SHAPE_METADATA_FILE = "metadata.json"
TABLE_FILES = ("index.json", *(f"{arrays.ZARR_GROUP}/{name}/" for name in _TABLE_ARRAYS))


@dataclass(frozen=True)
class ShapeTable:
    """One row per shape. (N, 3) `centres` and (N,) `radii` are in source coordinates; (N,) `splits` index SPLITS."""

    names: list[str]
    digests: list[str]
    labels: np.ndarray
    splits: np.ndarray
    centres: np.ndarray
    radii: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def get_split_indices(self, split: str) -> np.ndarray:
        return np.arange(len(self)) if split == "all" else np.flatnonzero(self.splits == SPLITS.index(split))

    def select_samples(self, sample_indices: np.ndarray) -> "ShapeTable":
        names, digests = [self.names[row] for row in sample_indices], [self.digests[row] for row in sample_indices]
        return ShapeTable(
            names,
            digests,
            self.labels[sample_indices],
            self.splits[sample_indices],
            self.centres[sample_indices],
            self.radii[sample_indices],
        )

    def get_sample_metadata(self, sample_indices: np.ndarray) -> dict[str, list]:
        """Return the indices, names and true labels that identify the scored samples in `scores.json`."""
        return {
            "rows": sample_indices.tolist(),
            "names": [self.names[row] for row in sample_indices],
            "truth": self.labels[sample_indices].tolist(),
        }

    def compute_counted_mask(self, classes: Sequence[str]) -> np.ndarray:
        """Return (N,) bool, True for shapes that count towards their split: with `classes`, the labelled ones."""
        return self.labels != NO_LABEL if classes else np.ones(len(self), bool)

    def count_by_split(self) -> dict[str, int]:
        return {split: len(self.get_split_indices(split)) for split in SPLITS}

    def write(self, directory: Path) -> None:
        write_json(directory / "index.json", {"names": self.names, "digests": self.digests})
        for name, dtype in _TABLE_ARRAYS.items():
            arrays.write_array(directory, name, getattr(self, name).astype(dtype))


def write_shape_metadata(directory: Path, metadata: list[dict[str, str]]) -> None:
    """Store `ShapesReader.metadata`. No file is written if no shape has any."""
    if any(metadata):
        write_json(directory / SHAPE_METADATA_FILE, metadata)
    else:
        (directory / SHAPE_METADATA_FILE).unlink(missing_ok=True)


class ShapesReader:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def table(self) -> ShapeTable:
        index = read_json(self.directory / "index.json")
        columns = (arrays.open_array(self.directory, name)[:] for name in _TABLE_ARRAYS)
        return ShapeTable(index["names"], index["digests"], *columns)

    @cached_property
    def metadata(self) -> list[dict[str, str]]:
        """For each shape, the non-empty cells of its label table's other columns, by column name."""
        path = self.directory / SHAPE_METADATA_FILE
        return read_json(path) if path.exists() else [{} for _ in self.table.names]

    @cached_property
    def leakage_mask(self) -> np.ndarray:
        """(N,) bool, True for validation and test shapes that duplicate a training shape."""
        return migrations.read_leakage_mask(self.directory, len(self.table))

    @cached_property
    def declared_up_mask(self) -> np.ndarray:
        """(N,) bool, True for shapes whose file format defines the up axis."""
        if not arrays.has_array(self.directory, "format_up"):
            return np.zeros(len(self.table), bool)
        return arrays.open_array(self.directory, "format_up")[:] != 0

    @property
    def array_names(self) -> list[str]:
        return [name for name in GEOMETRY_ARRAYS if arrays.has_array(self.directory, name)]

    def read_meshes(self, sample_indices: Sequence[int] | np.ndarray) -> list[Mesh | None]:
        """Return the stored mesh of each sample, or None for a point cloud.

        Raises:
            InputError: a sample has no mesh, and a mesh file that the manifest lists is missing.
        """
        return read_meshes(self.directory, sample_indices)
