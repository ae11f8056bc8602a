"""Point clouds, and batches of them, in NPY, NPZ and HDF5 files."""

import io
import math
import tokenize
import zipfile
from collections.abc import Callable
from functools import cache
from typing import IO, TYPE_CHECKING

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import make_cloud, make_mesh
from v2gcli.io.errors import (
    check_file_size,
    check_unpacked_size,
    make_parse_error,
    make_truncation_error,
    quote_excerpt,
    translate_library_errors,
)
from v2gcli.io.point_fields import infer_field_names, make_point_cloud
from v2gcli.structures.shape import PointCloud, Shape

if TYPE_CHECKING:
    import h5py


_FRAME_SIZE_RANGE = range(8, 16_385)
_SAMPLED_ROWS = 24
_FAR_PIXEL_OFFSET = 4
# On a surface, pixels 4 apart are nearly 4 times as distant as adjacent ones. For unordered points the ratio is 1.
_MIN_DISTANCE_RATIO = 2.5
_MAX_NEIGHBOUR_DISTANCE = 0.25  # as a fraction of the median pairwise distance


def is_depth_frame(shape: tuple[int, ...], read_row: Callable[[int], np.ndarray]) -> bool:
    """Distinguish an organised cloud (height, width, channels) from a batch of clouds, which also has three axes.

    The points of a depth or range image vary smoothly along both of the first two axes.

    Args:
        shape: the array's shape.
        read_row: returns the (width, channels) row at an index. Only a sample of rows is read.
    """
    if (
        len(shape) != 3
        or shape[0] not in _FRAME_SIZE_RANGE
        or shape[1] not in _FRAME_SIZE_RANGE
        or not 3 <= shape[2] <= 16
    ):
        return False
    row_step, column_step = (max(1, side // _SAMPLED_ROWS) for side in shape[:2])
    first_row = _mask_invalid_points(read_row(0))
    # This rejects most batches before a second row is decompressed.
    if (
        np.isfinite(first_row).all()
        and len(first_row) >= 64
        and _compute_median_distance(first_row[1:], first_row[:-1]) > 0.7 * _estimate_pairwise_distance(first_row)
    ):
        return False
    grid = np.stack([_mask_invalid_points(read_row(index)[::column_step]) for index in range(0, shape[0], row_step)])
    pairwise_distance = _estimate_pairwise_distance(grid[~np.isnan(grid[..., 0])])
    for lines in (grid, grid.swapaxes(0, 1)):
        near, far = (_compute_median_distance(lines[steps:], lines[:-steps]) for steps in (1, _FAR_PIXEL_OFFSET))
        if not (0 < near < _MAX_NEIGHBOUR_DISTANCE * pairwise_distance and far > _MIN_DISTANCE_RATIO * near):
            return False
    return True


def _mask_invalid_points(row: np.ndarray) -> np.ndarray:
    """Return (width, 3) coordinates, with NaN for non-finite and all-zero points."""
    points = row[:, :3].astype(np.float64)
    points[~np.isfinite(points).all(axis=1) | ~points.any(axis=1)] = np.nan
    return points


def _estimate_pairwise_distance(points: np.ndarray) -> float:
    return _compute_median_distance(points, np.random.default_rng(0).permutation(points))


def _compute_median_distance(a: np.ndarray, b: np.ndarray) -> float:
    distances = np.linalg.norm(a - b, axis=-1)
    distances = distances[np.isfinite(distances)]
    return float(np.median(distances)) if distances.size else np.nan


_MAX_CHANNELS = 16
_POINT_ARRAY_NAMES = (
    "data",
    "points",
    "xyz",
    "point_cloud",
    "pointcloud",
    "pointclouds",
    "pos",
    "vertices",
    "coords",
    "verts",
    "pc",
    "coord",
)
_FACE_ARRAY_NAMES = ("faces", "triangles")
# By the shape of one point's value in an array, the suffix that each channel adds to the array's name.
_ARRAY_CHANNELS: dict[tuple[int, ...], tuple[str, ...]] = {
    (): ("",),
    (1,): ("",),
    (3,): ("0", "1", "2"),
    (4,): ("0", "1", "2"),
}

ArrayHeader = tuple[tuple[int, ...], np.dtype]
"""An array's shape and dtype."""


def parse_npy(data: bytes, label_field: str | None = None) -> Shape:
    array = read_npy_array(data)
    return make_cloud(_read_point_cloud({"data": (array.shape, array.dtype)}, lambda _: array, label_field))


def parse_hdf5(data: bytes, label_field: str | None = None) -> Shape:
    import h5py

    try:
        with h5py.File(io.BytesIO(data), "r") as file:
            datasets = _list_hdf5_datasets(file)
            headers = {name: (dataset.shape, dataset.dtype) for name, dataset in datasets.items()}
            return make_cloud(_read_point_cloud(headers, lambda name: _load_hdf5_dataset(datasets[name]), label_field))
    except InputError:
        raise
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError) as error:
        raise make_parse_error(f"not a readable HDF5 file ({quote_excerpt(str(error))})") from error


def parse_npz(data: bytes, label_field: str | None = None) -> Shape:
    """Parse a cloud, or a mesh if the archive also has a `faces` or `triangles` array."""
    with translate_library_errors("NPZ"):
        check_unpacked_size(data)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:

            def load_array(name: str) -> np.ndarray:
                return read_npy_array(archive.read(name + ".npy"))

            headers = read_npz_headers(archive)
            cloud = _read_point_cloud(headers, load_array, label_field)
            faces = next((load_array(name) for name in headers if name.lower() in _FACE_ARRAY_NAMES), None)
    if faces is None:
        return make_cloud(cloud)
    if faces.ndim != 2 or faces.dtype.kind not in "iu":
        raise InputError("its faces are not integers of shape (faces, corners); save them in that form")
    return make_mesh(cloud, faces.astype(np.int64), np.full(len(faces), faces.shape[1]))


def _read_point_cloud(
    headers: dict[str, ArrayHeader], load_array: Callable[[str], np.ndarray], label_field: str | None
) -> PointCloud:
    """Read the one cloud among named arrays. Its fields are its own channels, and the arrays with a row per point."""
    point_array_names, load_array = select_point_arrays(headers), cache(load_array)
    arrays = [load_array(name) for name in point_array_names]
    array = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=-1)
    values = _stack_record_coordinates(array) if array.dtype.names else array
    values = convert_to_channels_last(values)
    if values.ndim == 3 and len(values) > 1 and not is_depth_frame(values.shape, values.__getitem__):
        raise InputError(
            f"it holds a batch of {len(values):,} clouds where one shape is expected; save each in a separate file"
        )
    grid_shape, values = values.shape[:-1], values.reshape(-1, values.shape[-1])
    if array.dtype.names:
        columns = [(name, array[name].ravel()) for name in array.dtype.names if _is_scalar_field(array, name)]
    else:
        columns = list(zip(["x", "y", "z", *infer_field_names(values[:, 3:])], values.T, strict=True))
    channels = [
        (name, channel)
        for name, (shape, dtype) in headers.items()
        if name not in point_array_names and dtype.kind in "fiu" and shape[: len(grid_shape)] == grid_shape
        for channel in _ARRAY_CHANNELS.get(shape[len(grid_shape) :], ())
    ]

    def read_field(index: int) -> np.ndarray:
        if index < len(columns):
            return columns[index][1]
        name, channel = channels[index - len(columns)]
        return load_array(name).reshape(len(values), -1)[:, int(channel or 0)]

    names = [name for name, _ in columns] + [name.rpartition("/")[2] + channel for name, channel in channels]
    return make_point_cloud(values[:, :3], names, read_field, label_field)


def read_npz_headers(archive: zipfile.ZipFile) -> dict[str, ArrayHeader]:
    """Return each array's shape and dtype by name, without reading its data."""
    headers = {}
    for name in archive.namelist():
        if name.endswith(".npy"):
            with archive.open(name) as stream:
                shape, _, dtype = read_npy_header(stream)
            headers[name.removesuffix(".npy")] = shape, dtype
    return headers


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, whether the data is in Fortran order, and the dtype."""
    try:
        version = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        return read_header(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise make_parse_error("the file does not start with a valid NPY header") from error


def read_npy_array(data: bytes) -> np.ndarray:
    """Return a view of `data`. The header is validated first, so a false shape allocates nothing."""
    stream = io.BytesIO(data)
    shape, fortran_order, dtype = read_npy_header(stream)
    if dtype.hasobject:
        raise InputError("the file holds pickled objects, which could run code; save a plain array of numbers instead")
    if min(shape, default=0) <= 0 or dtype.itemsize == 0 or dtype.shape:
        raise make_parse_error(f"the array of shape {shape} holds no points")
    if (value_count := (len(data) - stream.tell()) // dtype.itemsize) < math.prod(shape):
        raise make_truncation_error(math.prod(shape), value_count, "values")
    if len(shape) > 3:
        raise _make_array_shape_error(shape)
    return np.ndarray(shape, dtype, data, stream.tell(), order="F" if fortran_order else "C")


def _list_hdf5_datasets(file: "h5py.File") -> dict[str, "h5py.Dataset"]:
    """Return the non-scalar datasets by path. External links are not followed."""
    import h5py

    items: dict[str, h5py.HLObject] = {}
    file.visititems(lambda path, item: items.update({str(path): item}))
    return {path: item for path, item in items.items() if isinstance(item, h5py.Dataset) and item.shape}


def select_point_arrays(headers: dict[str, ArrayHeader]) -> list[str]:
    """Return the name of the coordinate array, or the names of separate x, y and z arrays."""
    names = {name.lower(): name for name in headers}
    candidates = [
        name
        for name, (shape, dtype) in headers.items()
        if (dtype.names or (len(shape) in (2, 3) and min(shape[-2:]) >= 3)) and name.lower() not in _FACE_ARRAY_NAMES
    ]
    for conventional_name in _POINT_ARRAY_NAMES:
        if names.get(conventional_name) in candidates:
            return [names[conventional_name]]
    if {"x", "y", "z"} <= set(names):
        return [names[axis] for axis in "xyz"]
    if len(candidates) == 1:
        return candidates
    raise InputError(
        f"cannot tell which data set holds the points among {quote_excerpt(', '.join(headers))}; "
        "save them as `data`, of shape (points, 3) or (clouds, points, 3)"
    )


def _load_hdf5_dataset(dataset: "h5py.Dataset") -> np.ndarray:
    import h5py

    if dataset.is_virtual or dataset.external:
        raise InputError("its points are stored in other files, which are not opened; save them in the file itself")
    check_file_size(math.prod(dataset.shape) * dataset.dtype.itemsize)
    if dataset.dtype.hasobject:
        raise InputError("its points are not plain numbers; save them as an array of shape (points, 3)")
    if dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:  # HDF5 would read the gaps as zeros.
        raise make_parse_error("some of its points were never written")
    return dataset[()]


def _make_array_shape_error(shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"an array of shape {shape} is not clearly a cloud; save (points, 3) or (clouds, points, 3), "
        f"with at most {_MAX_CHANNELS} values a point"
    )


def _is_scalar_field(records: np.ndarray, name: str) -> bool:
    return records.dtype[name].kind in "fiu"


def _stack_record_coordinates(records: np.ndarray) -> np.ndarray:
    fields = {name.lower(): records[name] for name in records.dtype.names or () if _is_scalar_field(records, name)}
    if not {"x", "y", "z"} <= set(fields):
        raise InputError("the array's records lack numeric fields named x, y and z; rename the fields")
    return np.stack([fields[axis] for axis in "xyz"], axis=-1)


def convert_to_channels_last(array: np.ndarray) -> np.ndarray:
    """Return a view of shape (points, channels) or (clouds, points, channels), whose first channels are x, y and z."""
    if array.dtype.kind not in "fiu":
        raise InputError(f"the array holds {array.dtype.name}, not real numbers; save the coordinates as floats")
    if array.ndim not in (2, 3):
        raise _make_array_shape_error(array.shape)
    point_count, channel_count = array.shape[-2:]
    if 3 <= point_count <= _MAX_CHANNELS < channel_count:
        return array.swapaxes(-1, -2)
    if not 3 <= channel_count <= _MAX_CHANNELS or point_count == 3 < channel_count or array.size == 0:
        raise _make_array_shape_error(array.shape)
    return array
