"""Reads and samples the shapes of a dataset index. Row keys need no parsing, so cached shapes are skipped."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from v2gcli import progress
from v2gcli.config.settings import AXES
from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.index import ContentKey, Sample, ShapeRef
from v2gcli.datasets.merged_index import MergedShapeRef
from v2gcli.datasets.naming import get_suffix
from v2gcli.errors import InputError
from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.geometry.measurements import MEASUREMENT_COUNT
from v2gcli.geometry.moment_invariants import INVARIANT_VECTOR_SIZE
from v2gcli.geometry.normalisation import compute_shape_invariants, preprocess_shape, summarise_attributes
from v2gcli.geometry.up_axis import LayoutUpAxis, resolve_up_axis
from v2gcli.io.file_types import GLTF_SUFFIXES, POINT_TABLE_SUFFIXES, READER_VERSION, STEP_SUFFIXES
from v2gcli.io.readers import read_with_columns
from v2gcli.stages.run import StageRun
from v2gcli.store.arrays import split_into_blocks
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.incremental import RecordWriteResult, run_jobs, write_cached_records
from v2gcli.store.record_cache import ArrayColumn, Column
from v2gcli.store.shapes import MESH_COLUMN
from v2gcli.store.store import UNREADABLE_DIGEST
from v2gcli.store.workspace import Workspace
from v2gcli.structures.shape import Mesh

_ENTRIES_PER_JOB = 256


def compute_content_digests(entries: Sequence[ShapeRef], file_digests: Mapping[Path, str], threads: int) -> list[str]:
    """Return a digest of each entry's input. `file_digests` covers files on disk; other inputs are hashed here."""

    def hash_entries(rows: range) -> list[str]:
        return [_hash_entry(entries[row], file_digests) for row in rows]

    jobs = {rows: partial(hash_entries, rows) for rows in split_into_blocks(len(entries), _ENTRIES_PER_JOB)}
    digests = [""] * len(entries)
    with (
        progress.open_progress_bar("Checking shapes", len(entries)) as advance,
        closing(run_jobs(jobs, threads, None)) as finished,
    ):
        for rows, block_digests in finished:
            digests[rows.start : rows.stop] = block_digests
            advance(len(rows))
    return digests


def read_verified_sample(entry: ShapeRef, digest: str) -> Sample:
    """Read `entry`. Raise InputError if it no longer matches `digest`, which is part of its row key."""
    sample, content = entry.read(), entry.content
    if content is None:
        is_unchanged = _hash_sample(sample) == digest
    else:
        # The sample of one file has that file's digest, which saves reading it again.
        as_read = _hash_file_set(content, [sample.digest] * len(content.files))
        is_unchanged = as_read == digest or _hash_entry(entry, {}) == digest
    if not is_unchanged:
        raise InputError("it changed while it was being read. Import it again.")
    return sample


def _hash_entry(entry: ShapeRef, file_digests: Mapping[Path, str]) -> str:
    if entry.content is not None:
        return _hash_file_set(entry.content, [_hash_source_file(file, file_digests) for file in entry.content.files])
    try:
        return _hash_sample(entry.read())
    except InputError:
        return UNREADABLE_DIGEST  # parsing it reports the cause


def _hash_file_set(content: ContentKey, digests: list[str]) -> str:
    # The suffix chooses the reader.
    files = [(get_suffix(file.name), digest) for file, digest in zip(content.files, digests, strict=True)]
    return hashlib.sha256(repr((files, content.detail)).encode()).hexdigest()


def _hash_sample(sample: Sample) -> str:
    parts = b"" if sample.parts is None else sample.parts.astype("<i8").tobytes()
    attributes = b"".join(name.encode() + values.tobytes() for name, values in sample.shape.attributes.items())
    return hashlib.sha256(f"{sample.digest} {sample.shape.up} ".encode() + parts + attributes).hexdigest()


def _hash_source_file(file: SourceFile, file_digests: Mapping[Path, str]) -> str:
    if not file.archived and (digest := file_digests.get(file.root / file.name)):
        return digest
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except InputError:
        return UNREADABLE_DIGEST


# The values that the array `format_up` indexes: the up axis that a shape's file declares.
FORMAT_AXES = (None, *AXES)
# By suffix, the axis that every file of a format declares. For any other format, the file must be parsed.
FIXED_FORMAT_AXES: dict[str, str | None] = {
    **dict.fromkeys([".off", ".obj", ".ply", ".stl", ".pcd", ".drc", ".npy", *POINT_TABLE_SUFFIXES, *STEP_SUFFIXES]),
    **dict.fromkeys(GLTF_SUFFIXES, "y"),
    ".3mf": "z",
}


@dataclass(frozen=True)
class ReadOptions:
    """The settings that determine a shape's record, in addition to its file.

    Attributes:
        version: the stage's version.
        up: the value of --up.
        pose_seed: the seed of each shape's random rotation; None for no rotation.
        columns: the value of --columns.
    """

    version: int
    sampling: SamplingConfig
    up: str | None
    pose_seed: int | None
    columns: str | None = None

    def resolve_up_axis(self, layout_up: LayoutUpAxis | None, format_up: str | None) -> str:
        return self.up or resolve_up_axis(self.sampling, layout_up, format_up)


def read_shapes(
    run: StageRun,
    workspace: Workspace,
    items: list[MergedShapeRef],
    read_options: ReadOptions,
    file_digests: Mapping[Path, str],
) -> RecordWriteResult:
    sampling = read_options.sampling
    digests = compute_content_digests([item.entry for item in items], file_digests, run.data_threads)

    @cache
    def encode_up_axes(layout_up: LayoutUpAxis | None, suffix: str) -> str:
        """Return the resolved up axis for each axis that a file with `suffix` can declare."""
        return "".join(
            read_options.resolve_up_axis(layout_up, FIXED_FORMAT_AXES.get(suffix, declared)) for declared in FORMAT_AXES
        )

    versions = [read_options.version, READER_VERSION]
    return write_cached_records(
        run.store,
        workspace,
        "Reading shapes",
        settings=[
            "import",
            versions,
            sampling.sampler,
            sampling.keep_strays,
            sampling.upsamples,
            sampling.converts_units,
            sampling.removes_ground,
            read_options.columns,
            read_options.pose_seed,
        ],
        content_digests=[
            f"{digest} {encode_up_axes(item.layout_up, _get_suffix(item))} {_encode_part_label_map(item)}"
            for digest, item in zip(digests, items, strict=True)
        ],
        names=[item.name for item in items],
        columns=_make_shape_columns(sampling.points, has_parts=items[0].part_label_map is not None),
        make_job=lambda rows: partial(_read_shape_records, [(items[row], digests[row]) for row in rows], read_options),
        threads=run.data_threads,
        scheduler=run.scheduler,
    )


def _make_shape_columns(points: int, *, has_parts: bool) -> list[Column]:
    return [
        ArrayColumn("points", (points, 3), np.float32),
        *([ArrayColumn("parts", (points,), np.uint8)] if has_parts else []),
        MESH_COLUMN,
        ArrayColumn("centres", (3,), np.float64),
        ArrayColumn("radii", (), np.float64),
        ArrayColumn("signatures", (INVARIANT_VECTOR_SIZE,), np.float32),
        ArrayColumn("dropped_points", (), np.int64),
        ArrayColumn("ground_points", (), np.int64),
        ArrayColumn("attribute_statistics", (MEASUREMENT_COUNT - 1,), np.float32),
        ArrayColumn("format_up", (), np.uint8),
        ArrayColumn("digests", (32,), np.uint8),
    ]


def _get_suffix(item: MergedShapeRef) -> str:
    """Return the suffix that selects the item's reader; empty for a row of a batched array or a generated shape."""
    return get_suffix(item.entry.file.name) if item.entry.file else ""


def _encode_part_label_map(item: MergedShapeRef) -> str:
    """Return the map in hex; empty for the identity, so that adding a class leaves other shapes' keys unchanged."""
    label_map = item.part_label_map
    return "" if label_map is None or (label_map == np.arange(len(label_map))).all() else label_map.tobytes().hex()


def _read_shape_records(
    items: list[tuple[MergedShapeRef, str]], read_options: ReadOptions
) -> Iterator[dict[str, Any] | InputError]:
    for item, digest in items:
        try:
            yield _read_shape_record(item, digest, read_options)
        except InputError as error:
            yield error if item.entry.name in str(error) else InputError(f"{item.name}: {error}")


def _read_shape_record(item: MergedShapeRef, digest: str, read_options: ReadOptions) -> dict[str, Any]:
    sample = read_with_columns(partial(read_verified_sample, item.entry, digest), read_options.columns)
    shape = sample.shape.convert_to_standard_unit() if read_options.sampling.converts_units else sample.shape
    rotation = None
    if read_options.pose_seed is not None:
        rotation = sample_rotation_matrix(np.random.default_rng([read_options.pose_seed, int(sample.digest, 16)]))
    normalised = preprocess_shape(
        shape, read_options.sampling, up=read_options.up, layout_up=item.layout_up, rotation=rotation
    )
    parts = None if item.part_label_map is None else item.part_label_map[sample.parts]
    mesh = Mesh(normalised.vertices, normalised.faces, None if parts is None else parts[normalised.face_indices])
    return {
        "points": normalised.points,
        "parts": None if parts is None else parts[normalised.source_indices],
        "meshes": mesh if shape.is_mesh else None,
        "centres": normalised.centre,
        "radii": normalised.radius,
        "signatures": compute_shape_invariants(shape, normalised),
        "dropped_points": normalised.dropped_points,
        "ground_points": normalised.ground_points,
        "attribute_statistics": summarise_attributes(shape, normalised, rotation),
        "format_up": FORMAT_AXES.index(shape.up),
        "digests": np.frombuffer(bytes.fromhex(sample.digest), np.uint8),
    }
