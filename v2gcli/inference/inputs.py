"""The inputs of inference: listing the shapes in paths and arrays, and sampling them as `import` does."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Union

import numpy as np

from v2gcli import progress
from v2gcli.datasets.batched_arrays import BatchedClouds, inspect_batched_clouds, read_batched_sample
from v2gcli.datasets.files import FileTree, SourceFile, count_ignored_files, list_file_tree
from v2gcli.datasets.index import TABLE_LAYOUT
from v2gcli.datasets.inputs import MAX_STREAM_BYTES
from v2gcli.datasets.label_table import TABLE_HEAD_BYTES, LabelColumns
from v2gcli.datasets.naming import PATH_LIST_SUFFIXES, get_suffix, is_archive, is_coordinate_file
from v2gcli.datasets.shape_files import is_point_data_file, is_shape_file, read_shape_file
from v2gcli.datasets.sources import (
    check_path_exists,
    is_path_list,
    parse_path_list,
    read_label_records,
    resolve_table_paths,
)
from v2gcli.errors import InputError, format_truncated_list, import_extra
from v2gcli.geometry.normalisation import NormalisedShape, detect_scene, preprocess_shape, summarise_attributes
from v2gcli.geometry.up_axis import LayoutUpAxis
from v2gcli.io.assembly import make_cloud
from v2gcli.io.file_types import SHAPE_SUFFIXES, parse_column_roles
from v2gcli.io.readers import read_shape, read_with_columns
from v2gcli.io.text import decode_head, decode_text
from v2gcli.store.artifact import SamplingConfig, is_artifact
from v2gcli.structures.shape import Shape

if TYPE_CHECKING:
    from torch import Tensor

ShapeInput = Union[str, os.PathLike, Shape, np.ndarray, "Tensor"]
MAX_LIST_BYTES = MAX_STREAM_BYTES
# Each reader thread holds a whole file in memory, and more of them gain little.
_MAX_READER_THREADS = 8
# A batch ends early once the geometry that it keeps has this many vertices and faces.
_MAX_BATCH_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class ShapeRef:
    """A lazy reference to a shape.

    Attributes:
        name: its path, followed by `[index]` for a cloud in a batched array.
        read: reads the shape, or raises InputError. It is thread-safe.
        path: the file on disk that contains it, if there is one.
        layout_up: the up axis that `import` would take from its source's layout.
    """

    name: str
    read: Callable[[], Shape]
    path: Path | None = None
    layout_up: LayoutUpAxis | None = None


def resolve_shape_inputs(inputs: ShapeInput | Iterable[ShapeInput], name: str = "shape") -> tuple[list[ShapeRef], bool]:
    """Return the shapes in a Python caller's `inputs`, and whether `inputs` is a single shape."""
    if isinstance(inputs, str | os.PathLike):
        shape_refs = list_shapes_in_paths([inputs])
        return shape_refs, shape_refs[0].name == os.fspath(inputs)
    if isinstance(inputs, Shape):
        return [ShapeRef(name, lambda: inputs)], True
    if "torch" in sys.modules and isinstance(inputs, sys.modules["torch"].Tensor):
        return resolve_shape_inputs(inputs.detach().cpu().double().numpy(), name)
    if isinstance(inputs, np.ndarray):
        return list_shapes_in_array(name, inputs), inputs.ndim == 2
    if not isinstance(inputs, Iterable) or isinstance(inputs, bytes):
        raise InputError(f"{name} is a {type(inputs).__name__}; pass a path, a Shape, or points as a NumPy array")
    nested_refs = (resolve_shape_inputs(item, f"{name}[{index}]")[0] for index, item in enumerate(inputs))
    return [shape_ref for shape_refs in nested_refs for shape_ref in shape_refs], False


def list_shapes_in_paths(
    paths: Iterable[str | os.PathLike], *, file_column: str | None = None, expand_lists: bool = True
) -> list[ShapeRef]:
    """List the shapes in files, directories and archives, and with `expand_lists` in list files and label tables.

    A path that cannot be listed becomes one reference whose `read` raises, so that it does not stop the others.
    `file_column` is the name or number of a label table's column of files.
    """
    shape_refs = []
    for name in (os.fspath(path) for path in paths):
        try:
            shape_refs += _list_shapes_in_path(name, file_column, expand_lists)
        except InputError as error:
            shape_refs.append(ShapeRef(name, partial(_raise_error, error)))
    return shape_refs


def list_shapes_in_path_list(data: bytes, origin: str, directory: Path, *, allow_empty: bool = False) -> list[ShapeRef]:
    """List the shapes in `data`, which has one path a line, relative to `directory` or else the working directory.

    Args:
        origin: the list's name in error messages.
    """
    if len(data) > MAX_LIST_BYTES:
        raise InputError(f"{origin}: a list of files may have {MAX_LIST_BYTES >> 20} MB at most; split it")
    text = decode_text(data, origin)
    if "\0" in text:
        raise InputError(f"{origin}: not a list of files, with one path a line")
    names = parse_path_list(text, partial(_is_existing_path, directory=directory)).values()
    if not names and not allow_empty:
        raise InputError(f"{origin}: it names no files; give one path a line")
    return list_shapes_in_paths((_resolve_listed_path(name, directory) for name in names), expand_lists=False)


def _resolve_listed_path(name: str, directory: Path) -> Path:
    # `find` lists a name that is not UTF-8 as its bytes, which were then decoded as Windows-1252.
    spellings = (name, name.replace("\\", "/"), os.fsdecode(name.encode("cp1252", errors="replace")))
    candidates = (base / spelling for spelling in spellings for base in (directory, Path()))
    return next(filter(os.path.lexists, candidates), directory / name)


def _is_existing_path(name: str, directory: Path) -> bool:
    return os.path.lexists(_resolve_listed_path(name, directory))


def apply_cloud_columns(shape_refs: list[ShapeRef], columns: str | None) -> list[ShapeRef]:
    """Return references that read text clouds by `columns`, the value of --columns."""
    if columns is None:
        return shape_refs
    parse_column_roles(columns)
    return [replace(shape_ref, read=partial(read_with_columns, shape_ref.read, columns)) for shape_ref in shape_refs]


def list_shapes_in_array(name: str, values: np.ndarray) -> list[ShapeRef]:
    """List the clouds in a (points, 3) or (clouds, points, 3) array."""
    if values.ndim not in (2, 3) or values.shape[-1] != 3 or values.dtype.kind not in "fiu":
        raise InputError(
            f"{name}: {values.dtype} of shape {values.shape} is not a cloud; pass (points, 3) or (clouds, points, 3)"
        )
    if values.ndim == 2:
        return [ShapeRef(name, partial(make_cloud, values))]
    return [ShapeRef(f"{name}[{index}]", partial(make_cloud, cloud)) for index, cloud in enumerate(values)]


def _list_shapes_in_path(name: str, file_column: str | None, expand_lists: bool) -> list[ShapeRef]:
    if not name:
        raise InputError("an argument is empty; is a variable unset?")
    path, file = Path(name), SourceFile(Path(), name)
    check_path_exists(path)
    if is_artifact(path):
        raise InputError(f"{name}: an artifact, not shape files; `v2g eval MODEL --on` scores imported shapes")
    if path.is_dir() or is_archive(name):
        return _list_shapes_in_tree(path, list_file_tree(path))
    if expand_lists and _is_path_list_file(file, path.parent):
        return list_shapes_in_path_list(file.read_head(MAX_LIST_BYTES + 1), name, path.parent)
    if (
        expand_lists
        and (records := read_label_records(path, LabelColumns(file_column, ignores_labels=True))) is not None
    ):
        resolved_paths = resolve_table_paths(path, (record.file for record in records))
        return [
            replace(shape, layout_up=LayoutUpAxis(TABLE_LAYOUT, record.up)) if record.up else shape
            for record in records
            if not record.is_excluded
            for shape in list_shapes_in_paths(
                [path.parent / resolved_paths.get(record.file, record.file)], expand_lists=False
            )
        ]
    if batched_array := inspect_batched_clouds(file):
        from v2gcli.datasets.layout_detection import detect_layout_up_axis

        return _list_shapes_in_batched_array(name, batched_array, path, detect_layout_up_axis(path))
    return [
        ShapeRef(
            name, partial(_read_shape_from_file, file) if is_coordinate_file(name) else partial(read_shape, name), path
        )
    ]


def _is_path_list_file(file: SourceFile, directory: Path) -> bool:
    """Whether `file` lists paths. Text clouds and label tables have the same suffixes, so its content decides."""
    suffix = get_suffix(file.name)
    if suffix not in PATH_LIST_SUFFIXES:
        return False
    return suffix not in SHAPE_SUFFIXES or is_path_list(
        decode_head(file.read_head(TABLE_HEAD_BYTES)), partial(_is_existing_path, directory=directory)
    )


def _list_shapes_in_tree(root: Path, tree: FileTree) -> list[ShapeRef]:
    # Imported here, since a single file needs no layouts and starts faster without them.
    from v2gcli.datasets.layout_detection import detect_layout_up_axis
    from v2gcli.datasets.layouts.array_files import find_batched_clouds

    batched_arrays = find_batched_clouds(tree)
    label_files = {array.labels.file for array in batched_arrays.values() if array.labels} - set(batched_arrays)
    files = [file for file in tree.values() if file not in label_files and is_shape_file(file)]
    ignored_counts = format_truncated_list(
        (
            f"{count:,} {suffix}"
            for suffix, count in count_ignored_files(tree, [*files, *filter(is_point_data_file, tree.values())]).items()
        ),
        8,
    )
    if not files:
        raise InputError(f"{root}: it holds no shape files" + (f", only {ignored_counts}" if ignored_counts else ""))
    if ignored_counts:
        progress.log_info(f"ignored in {root}: {ignored_counts}")
    shape_refs, up = [], detect_layout_up_axis(root)
    for file in files:
        name, path = str(root / file.name), root if file.archived else root / file.name
        if file in batched_arrays:
            shape_refs += _list_shapes_in_batched_array(name, batched_arrays[file], path, up)
        else:
            shape_refs.append(ShapeRef(name, partial(_read_shape_from_file, file), path, up))
    return shape_refs


def _list_shapes_in_batched_array(
    name: str, batched_array: BatchedClouds, path: Path, up: LayoutUpAxis | None
) -> list[ShapeRef]:
    if batched_array.up:
        up = LayoutUpAxis(up.layout if up else "stack", batched_array.up)
    return [
        ShapeRef(f"{name}[{index}]", partial(_read_shape_from_batched_array, batched_array, index), path, up)
        for index in range(batched_array.cloud_count)
    ]


def _read_shape_from_file(file: SourceFile) -> Shape:
    return read_shape_file(file).shape


def _read_shape_from_batched_array(batched_array: BatchedClouds, sample_index: int) -> Shape:
    return read_batched_sample(batched_array, sample_index).shape


def _raise_error(error: InputError) -> Shape:
    raise error


@dataclass(frozen=True)
class ShapeSample:
    """A classifier's input: (points, 3) in the canonical frame, its measurements, and for a teacher the views.

    `has_declared_up` is whether the file's format defines the up axis.
    """

    name: str
    points: np.ndarray
    radius: float
    dropped_points: int
    images: np.ndarray | None
    has_declared_up: bool
    attribute_statistics: np.ndarray
    ground_points: int
    is_scene: bool


@dataclass(frozen=True)
class SampleWithGeometry(ShapeSample):
    """A sample with its full geometry, every face or point of which a segmentation model labels."""

    shape: Shape
    normalised_shape: NormalisedShape


@dataclass(frozen=True)
class ShapeFailure:
    """A shape that cannot be read or sampled. `message` names it."""

    message: str

    @classmethod
    def from_error(cls, name: str, error: InputError) -> "ShapeFailure":
        # A reader may have named the file already, by its path within a directory or an archive.
        prefix, _, cause = str(error).partition(": ")
        cause = cause if name.endswith(prefix) else str(error)
        return cls(f"{name}: {cause}" if name else cause)


@dataclass(frozen=True)
class ShapeSampler:
    """Reads and samples shapes.

    Attributes:
        up: the value of --up.
        keep_geometry: return SampleWithGeometry. Otherwise the geometry is released after sampling.
        render_views: renders a shape's images.
    """

    sampling: SamplingConfig
    up: str | None = None
    keep_geometry: bool = False
    render_views: Callable[[NormalisedShape], np.ndarray] | None = None

    def sample_shape(self, shape_ref: ShapeRef) -> ShapeSample | ShapeFailure:
        try:
            shape = shape_ref.read()
            if self.sampling.converts_units:
                shape = shape.convert_to_standard_unit()
            normalised = preprocess_shape(shape, self.sampling, up=self.up, layout_up=shape_ref.layout_up)
        except InputError as error:
            return ShapeFailure.from_error(shape_ref.name, error)
        images = self.render_views(normalised) if self.render_views else None
        sample_fields = (
            shape_ref.name,
            normalised.points,
            normalised.radius,
            normalised.dropped_points,
            images,
            shape.up is not None,
            summarise_attributes(shape, normalised),
            normalised.ground_points,
            self.sampling.rejects_scenes and detect_scene(shape, normalised),
        )
        return (
            SampleWithGeometry(*sample_fields, shape, normalised) if self.keep_geometry else ShapeSample(*sample_fields)
        )

    def iterate_batches(
        self, shape_refs: Iterable[ShapeRef], batch_size: int, threads: int
    ) -> Iterator[list[ShapeSample | ShapeFailure]]:
        """Yield the samples in order, up to `batch_size` at a time, while `threads` threads read ahead."""
        batch, element_count = [], 0
        for sample in self._prefetch_samples(shape_refs, batch_size, min(threads, _MAX_READER_THREADS)):
            batch.append(sample)
            if isinstance(sample, SampleWithGeometry):
                element_count += len(sample.shape.vertices) + len(sample.shape.faces)
            if len(batch) == batch_size or element_count > _MAX_BATCH_ELEMENTS:
                yield batch
                batch, element_count = [], 0
        if batch:
            yield batch

    def _prefetch_samples(
        self, shape_refs: Iterable[ShapeRef], batch_size: int, threads: int
    ) -> Iterator[ShapeSample | ShapeFailure]:
        if self.sampling.sampler == "meshlab":
            # If first imported by a thread that ends before the process, it corrupts the heap at exit.
            import_extra("pymeshlab", "meshlab", "this model's --sampler meshlab")
        prefetch_count = threads if self.keep_geometry else max(threads, batch_size)
        pool, futures = ThreadPoolExecutor(threads), deque[Future[ShapeSample | ShapeFailure]]()
        try:
            for shape_ref in shape_refs:
                futures.append(pool.submit(self.sample_shape, shape_ref))
                if len(futures) > prefetch_count:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def collect_results[Result](results: Iterable[Result | ShapeFailure]) -> list[Result]:
    """Return `results` as a list, or raise InputError at the first failure."""
    successes = []
    for result in results:
        if isinstance(result, ShapeFailure):
            raise InputError(result.message)
        successes.append(result)
    return successes
