"""Export of stored arrays as chunked HDF5, and of stored shapes as HDF5 or as PLY files."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from v2gcli import progress
from v2gcli.datasets.index import compute_part_labels, parse_part_number
from v2gcli.geometry.frames import rotate_from_z_up
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.io.hdf5 import Hdf5Writer, create_hdf5_file
from v2gcli.io.output_paths import UniqueNameGenerator, get_file_stem, sanitise_file_name, write_lines
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import write_json
from v2gcli.store.shapes import NO_LABEL, SPLITS, ShapesReader, ShapeTable

SAMPLES_PER_FILE = 2048  # as in ModelNet40's HDF5 release
HDF5_UP_AXIS = "y"  # ModelNet40-style loaders augment by rotating about Y
_COPY_BLOCK_BYTES, _HDF5_CHUNK_BYTES = 1 << 26, 1 << 18


def write_hdf5_arrays(artifact: Artifact, shapes: Artifact, path: Path) -> None:
    """Write each array of `artifact` under its name, with a row for each sample of `shapes`."""
    table = ShapesReader(shapes.path).table
    pixel_labels = _make_label_lookup(np.append(0, compute_part_labels(shapes.info.parts) + 1))  # 0 is the background
    with create_hdf5_file(path) as file:
        _write_hdf5_metadata(file, artifact, shapes, table)
        for array_directory in sorted((artifact.path / arrays.ZARR_GROUP).iterdir()):
            if array_directory.is_dir():
                convert = pixel_labels if array_directory.name == "parts" else np.asarray
                _copy_array_to_hdf5(
                    artifact.path, array_directory.name, np.arange(len(table)), file, array_directory.name, convert
                )


def write_hdf5_shapes(shapes: Artifact, path: Path) -> None:
    """Write all splits to one file."""
    table = ShapesReader(shapes.path).table
    _write_hdf5_samples(shapes, table, np.arange(len(table)), path)


def write_hdf5_directory(shapes: Artifact, directory: Path) -> None:
    """Write the layout of ModelNet40's HDF5 release."""
    table = ShapesReader(shapes.path).table
    if shapes.info.classes:
        write_lines(directory / "shape_names.txt", shapes.info.classes)
    for split in (split for split, count in table.count_by_split().items() if count):
        split_indices, files = table.get_split_indices(split), []
        for number, chunk_indices in enumerate(
            np.split(split_indices, range(SAMPLES_PER_FILE, len(split_indices), SAMPLES_PER_FILE))
        ):
            files.append(f"ply_data_{split}{number}.h5")
            _write_hdf5_samples(shapes, table, chunk_indices, directory / files[-1])
            write_json(
                directory / f"ply_data_{split}_{number}_id2file.json", [table.names[index] for index in chunk_indices]
            )
        write_lines(directory / f"{split}_files.txt", files)


def _write_hdf5_samples(shapes: Artifact, table: ShapeTable, sample_indices: np.ndarray, path: Path) -> None:
    rotate_to_y_up = partial(rotate_from_z_up, up=HDF5_UP_AXIS)
    part_labels = compute_part_labels(shapes.info.parts)
    is_pid = NO_LABEL not in table.labels or any(parse_part_number(name) is not None for _, name in shapes.info.parts)
    columns: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
        "points": ("data", rotate_to_y_up),
        "normals": ("normal", lambda normals: rotate_to_y_up(normals.astype(np.float32))),
        "instances": ("ins_label", np.asarray),
        # ShapeNetPart's `pid` goes with a class for each shape. Primitive3D's objects have none, and count from 1.
        "parts": ("pid", _make_label_lookup(part_labels)) if is_pid else ("sem_label", lambda parts: parts + 1),
    }
    with create_hdf5_file(path) as file:
        _write_hdf5_metadata(file, shapes, shapes, table.select_samples(sample_indices))
        file.attrs["up"] = HDF5_UP_AXIS
        file["centre"], file["radius"] = table.centres[sample_indices], table.radii[sample_indices]
        for name in (name for name in ShapesReader(shapes.path).array_names if name in columns):
            _copy_array_to_hdf5(shapes.path, name, sample_indices, file, *columns[name])


def _make_label_lookup(labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from stored indices to `labels`, in the smallest integer type that holds them."""
    dtype = np.result_type(*map(np.min_scalar_type, (labels.min(initial=0), labels.max(initial=0))))
    return labels.astype(dtype).take


def _write_hdf5_metadata(file: Hdf5Writer, artifact: Artifact, shapes: Artifact, table: ShapeTable) -> None:
    file.attrs["artifact"] = artifact.name
    file.write_strings("names", table.names)
    file.write_strings("split", [SPLITS[split] for split in table.splits])
    if shapes.info.classes:
        file["label"] = table.labels[:, None]
        file.write_strings("classes", shapes.info.classes)
    if shapes.info.parts:
        file.write_strings("part_names", ["/".join(part) for part in shapes.info.parts])
        file["part_numbers"] = compute_part_labels(shapes.info.parts)


def _copy_array_to_hdf5(
    directory: Path,
    name: str,
    sample_indices: np.ndarray,
    file: Hdf5Writer,
    dataset_name: str,
    transform: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    source = arrays.open_array(directory, name)
    dtype = transform(np.zeros((0, *source.shape[1:]), source.dtype)).dtype
    row_bytes = math.prod(source.shape[1:]) * dtype.itemsize
    chunk_rows = min(len(sample_indices), max(1, _HDF5_CHUNK_BYTES // row_bytes))
    # Coordinates and embeddings hardly compress; images, masks and labels do.
    compression = {} if dtype.kind == "f" else {"compression": "gzip", "compression_opts": 1}
    dataset = file.create_dataset(
        dataset_name,
        (len(sample_indices), *source.shape[1:]),
        dtype,
        chunks=(chunk_rows, *source.shape[1:]),
        **compression,
    )
    step = chunk_rows * max(1, _COPY_BLOCK_BYTES // (chunk_rows * row_bytes))
    with progress.open_progress_bar(f"Writing {dataset_name}", len(sample_indices)) as advance:
        for start in range(0, len(sample_indices), step):
            chunk_indices = sample_indices[start : start + step]
            dataset[start : start + len(chunk_indices)] = transform(
                arrays.read_rows(directory, name, chunk_indices, source)
            )
            file.raise_deferred_error()
            advance(len(chunk_indices))


def write_ply_directory(shapes: Artifact, directory: Path, *, meshes: bool) -> None:
    """Write each shape's sampled points or, with `meshes`, its mesh if it has one, in the canonical frame."""
    from v2gcli.io.ply import write_ply
    from v2gcli.rendering.colours import get_part_colours

    paths, parts = _allocate_ply_paths(shapes), shapes.info.parts
    if parts:
        colours, part_labels = get_part_colours(parts), compute_part_labels(parts)
        write_lines(directory / "part_names.txt", ("/".join(part) for part in parts))
    with progress.open_progress_bar("Writing PLY files", len(paths)) as advance:
        for block_indices in arrays.split_into_blocks(len(paths)):
            block = zip(
                paths[block_indices.start : block_indices.stop],
                load_meshes(shapes.path, block_indices) if meshes else [None] * len(block_indices),
                arrays.read_rows(shapes.path, "points", block_indices),
                arrays.read_rows(shapes.path, "parts", block_indices) if parts else [None] * len(block_indices),
                strict=True,
            )
            for path, mesh, points, point_parts in block:
                geometry, indices = ((mesh.vertices, mesh.faces), mesh.parts) if mesh else ((points,), point_parts)
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                annotations = {"colours": colours[indices], "labels": part_labels[indices]} if parts else {}
                write_ply(directory / path, *geometry, **annotations)
            advance(len(block_indices))


def _allocate_ply_paths(shapes: Artifact) -> list[str]:
    table, class_names, names = ShapesReader(shapes.path).table, UniqueNameGenerator(), UniqueNameGenerator()
    # The last entry is for NO_LABEL, which is -1.
    class_directories = [
        *(class_names.reserve_name(sanitise_file_name(name)) + "/" for name in shapes.info.classes),
        "",
    ]
    return [
        names.reserve_name(f"{class_directories[label]}{SPLITS[split]}/{get_file_stem(name)}") + ".ply"
        for name, label, split in zip(table.names, table.labels, table.splits, strict=True)
    ]
