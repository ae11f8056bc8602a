"""Finalisation of a `shapes` artifact, and copying of samples between artifacts."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from v2gcli.datasets.duplicates import (
    compute_duplicate_groups,
    compute_leakage_mask,
    load_moment_invariants,
    select_leakage_free_unlabelled_indices,
)
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays, migrations
from v2gcli.store.artifact import Artifact, ShapesInfo
from v2gcli.store.files import link_or_copy_file, write_atomically
from v2gcli.store.incremental import run_block_jobs
from v2gcli.store.record_cache import ROW_KEYS_FILE, read_row_keys, write_row_keys
from v2gcli.store.shapes import (
    MESH_COLUMN,
    METADATA_ARRAYS,
    NO_LABEL,
    SHAPE_METADATA_FILE,
    SPLITS,
    TRAIN,
    Mesh,
    ShapesReader,
    ShapeTable,
    write_shape_metadata,
)
from v2gcli.store.workspace import BuildResult, Workspace


def finalise_shapes_artifact(
    workspace: Workspace,
    table: ShapeTable,
    info: ShapesInfo,
    build_result: BuildResult,
    duplicate_groups: np.ndarray | None = None,
) -> BuildResult:
    """Write `table` and its leakage mask, and return `build_result` with the shape counts and metadata.

    Args:
        duplicate_groups: (N,) group indices, if already computed.
    """
    output_directory, counted_mask = workspace.output_directory, table.compute_counted_mask(info.classes)
    table.write(output_directory)
    leakage_mask = np.zeros(len(table), bool)
    if (table.splits != TRAIN).any():
        leakage_mask = compute_leakage_mask(
            table,
            compute_duplicate_groups(table, load_moment_invariants(output_directory))
            if duplicate_groups is None
            else duplicate_groups,
            counted_mask,
        )
    arrays.write_array(output_directory, "training_twins", leakage_mask)

    is_train, has_trees = table.splits == TRAIN, arrays.has_array(output_directory, "trees")
    info = replace(
        info,
        count=len(table),
        meshes=len(table) if has_trees else sum(1 for _ in (output_directory / MESH_COLUMN.name).glob("[0-9]*")),
        train=int(is_train.sum()),
        labelled_train=int(np.sum(is_train & (table.labels != NO_LABEL))),
        unlabelled_train=len(select_leakage_free_unlabelled_indices(output_directory)),
    )
    counts = dict(zip(SPLITS, np.bincount(table.splits[counted_mask], minlength=len(SPLITS)).tolist(), strict=True)) | {
        "unlabelled": int(np.sum(~counted_mask)),
        "classes": len(info.classes),
        "points": info.points,
        "training_twins": int(leakage_mask.sum()),
    }
    for name in ("dropped_points", "ground_points"):
        if arrays.has_array(output_directory, name):
            counts[name] = int(arrays.open_array(output_directory, name)[:].sum())
    summary = {name: count for name, count in counts.items() if count or name in ("train", "test", "classes")}
    return replace(build_result, summary=summary | build_result.summary, metadata=info.to_metadata())


def copy_samples(run: StageRun, workspace: Workspace, source: Artifact, sample_indices: np.ndarray) -> dict[str, str]:
    """Copy samples of the verified artifact `source` to the workspace, and return the linked files' checksums.

    Rows stored as separate files are hard-linked. Rows stored in blocks, such as those of primitives, are copied.
    """
    output_directory, files = workspace.output_directory, source.manifest["files"]
    source_files = {
        MESH_COLUMN.get_row_path(output_index): MESH_COLUMN.get_row_path(row)
        for output_index, row in enumerate(sample_indices)
        if MESH_COLUMN.get_row_path(row) in files
    }
    block_array_names = []
    for name in ShapesReader(source.path).array_names:
        array = arrays.open_array(source.path, name)
        shape, rank = (len(sample_indices), *array.shape[1:]), array.ndim - 1
        if arrays.has_row_files(array):
            arrays.create_row_file_array(output_directory, name, shape, array.dtype)
            for output_index, row in enumerate(sample_indices):
                source_files[arrays.get_row_file_path(name, output_index, rank)] = arrays.get_row_file_path(
                    name, row, rank
                )
        else:
            arrays.create_array(output_directory, name, shape, array.dtype)
            block_array_names.append(name)
    (output_directory / MESH_COLUMN.name).mkdir(exist_ok=True)
    for file, source_file in source_files.items():
        (output_directory / file).unlink(missing_ok=True)
        link_or_copy_file(f"{source.path}/{source_file}", f"{output_directory}/{file}")

    def make_job(block: range) -> partial[None]:
        return partial(
            _copy_block,
            source.path,
            block_array_names,
            sample_indices[block.start : block.stop],
            output_directory,
            block,
        )

    if block_array_names:
        run_block_jobs(workspace, "Copying shapes", len(sample_indices), make_job, run.data_threads, run.scheduler)
        arrays.require_arrays_written(output_directory, block_array_names)
    for name in METADATA_ARRAYS:
        if arrays.has_array(source.path, name):
            arrays.write_small_rows(output_directory, name, arrays.open_array(source.path, name)[:][sample_indices])
    if SHAPE_METADATA_FILE in files:
        metadata = ShapesReader(source.path).metadata
        write_shape_metadata(output_directory, [metadata[index] for index in sample_indices])
    if ROW_KEYS_FILE in files:
        keys = read_row_keys(source.path)
        write_row_keys(output_directory, [keys[row] for row in sample_indices])
    return {file: files[source_file] for file, source_file in source_files.items()}


def _copy_block(source: Path, names: list[str], sample_indices: np.ndarray, directory: Path, block: range) -> None:
    for name in names:
        arrays.write_block(directory, name, block, arrays.read_rows(source, name, sample_indices))
    block_meshes = migrations.read_block_meshes(source, sample_indices)
    for output_index, row in zip(block, sample_indices, strict=True):
        if row in block_meshes:
            with write_atomically(directory / MESH_COLUMN.get_row_path(output_index)) as temporary:
                temporary.write_bytes(MESH_COLUMN.encode(Mesh(*block_meshes[row])))
