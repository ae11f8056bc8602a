"""LAS and LAZ: a reader of whole files, a chunked reader, and a writer that copies a file with new labels."""

import io
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import make_cloud
from v2gcli.io.conversion import convert_file_in_subprocess, convert_in_subprocess
from v2gcli.io.errors import (
    check_element_counts,
    make_parse_error,
    make_truncation_error,
    prefix_errors,
    translate_library_errors,
)
from v2gcli.io.geographic import has_geographic_extents, is_in_degree_range, project_to_local_metres
from v2gcli.io.point_fields import (
    CONFIDENCE_FIELD,
    cast_labels,
    find_label_field,
    make_point_cloud,
    normalise_field_name,
)
from v2gcli.structures.shape import UNLABELLED, PointCloud, Shape

CHUNK_POINTS = 2**20
_VLR_HEADER_BYTES, _EVLR_HEADER_BYTES = 54, 60
_NOISE_CLASSES = (7, 18)  # low and high noise
_MAX_DEGREE_SCALE = 1e-6
# GeoTIFF keys, and the metres per unit of the EPSG codes for metre, foot and US survey foot.
_MODEL_TYPE_KEY, _LINEAR_UNIT_KEY, _VERTICAL_UNIT_KEY = 1024, 3076, 4099
_PROJECTED_MODEL, _GEOGRAPHIC_MODEL = 1, 2
_METRES_PER_UNIT = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}


class _LasDecoder:
    """Converts the point records of one file to clouds, in one frame for all of its chunks.

    Attributes:
        is_geographic: x and y are degrees, which `decode_records` projects to metres.
        unit_scale: metres per unit of the decoded coordinates.
    """

    def __init__(self, header: Any, label_field: str | None) -> None:
        self._header, self._label_field = header, label_field
        self.names = [dimension.name for dimension in header.point_format.dimensions if dimension.num_elements == 1]
        self.is_geographic, self.unit_scale, vertical_scale = _read_coordinate_units(header)
        self._height_factor = vertical_scale / self.unit_scale

    def compute_valid_mask(self, records: Any) -> np.ndarray:
        """Return (n,) bool, False for withheld points and for the noise classes.

        If the caller names `classification` as the label field, its values are the caller's own, and none is noise.
        """
        is_valid = np.asarray(records["withheld"]) == 0
        if normalise_field_name(self._label_field or "") == "classification":
            return is_valid
        return is_valid & ~np.isin(np.asarray(records["classification"]), _NOISE_CLASSES)

    def decode_records(self, records: Any) -> PointCloud:
        points = np.column_stack([records.x, records.y, np.asarray(records.z) * self._height_factor])
        if self.is_geographic:
            points = project_to_local_metres(points, np.asarray(self._header.mins))
        return make_point_cloud(
            points, self.names, lambda index: np.asarray(records[self.names[index]]), self._label_field
        )


def _read_coordinate_units(header: Any) -> tuple[bool, float, float]:
    """Return whether x and y are degrees, the metres per horizontal unit (1 for degrees), and per vertical unit."""
    vlrs = [vlr for vlr in (*header.vlrs, *(header.evlrs or ())) if vlr.user_id == "LASF_Projection"]
    keys = {key.id: key.value_offset for vlr in vlrs for key in getattr(vlr, "geo_keys", ())}
    crs = None
    if vlrs:
        from pyproj.exceptions import CRSError

        with suppress(CRSError):  # The points are still usable in the file's own unit.
            crs = header.parse_crs()
    # For a user-defined projection, laspy returns the geographic system that it is based on.
    if crs is not None and crs.is_geographic and keys.get(_MODEL_TYPE_KEY) == _PROJECTED_MODEL:
        crs = None
    bounds = np.array([header.mins, header.maxs])
    if keys.get(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL or (crs is not None and crs.is_geographic):
        is_geographic = is_in_degree_range(bounds)
    else:
        has_degree_scale = crs is None and max(header.scales[:2]) <= _MAX_DEGREE_SCALE
        is_geographic = has_degree_scale and is_in_degree_range(bounds) and has_geographic_extents(bounds)
    axes = [] if crs is None else crs.axis_info
    horizontal_scale = axes[0].unit_conversion_factor if crs is not None and crs.is_projected else 1.0
    horizontal_scale = 1.0 if is_geographic else _METRES_PER_UNIT.get(keys.get(_LINEAR_UNIT_KEY, 0), horizontal_scale)
    vertical_scale = next((axis.unit_conversion_factor for axis in axes if axis.direction == "up"), horizontal_scale)
    return is_geographic, horizontal_scale, _METRES_PER_UNIT.get(keys.get(_VERTICAL_UNIT_KEY, 0), vertical_scale)


def _read_header(stream: IO[bytes]) -> Any:
    import laspy

    head, size = stream.read(247), stream.seek(0, os.SEEK_END)
    # laspy would read as many variable-length records as a corrupt header declares.
    if int.from_bytes(head[100:104], "little") * _VLR_HEADER_BYTES > size:
        raise make_parse_error("not valid LAS (its header declares more records than the file has room for)")
    stream.seek(0)
    header = laspy.LasHeader.read_from(stream)
    if header.number_of_evlrs and header.start_of_first_evlr + header.number_of_evlrs * _EVLR_HEADER_BYTES <= size:
        _check_evlr_sizes(stream, header, size)
        header.read_evlrs(stream)
    return header


def _check_evlr_sizes(stream: IO[bytes], header: Any, file_size: int) -> None:
    position = header.start_of_first_evlr
    for _ in range(header.number_of_evlrs):
        stream.seek(position)
        position += _EVLR_HEADER_BYTES + struct.unpack_from("<Q", stream.read(_EVLR_HEADER_BYTES), 20)[0]
        if position > file_size:
            raise make_truncation_error(position, file_size, "bytes")


def _view_records(header: Any, data: bytes | memoryview, point_count: int) -> Any:
    import laspy

    array = np.frombuffer(data, header.point_format.dtype(), point_count)
    return laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)


def _check_point_count(header: Any, byte_count: int) -> None:
    if (stored_count := max(0, byte_count) // header.point_format.size) < header.point_count:
        raise make_truncation_error(header.point_count, stored_count, "points")


def parse_las(data: bytes, label_field: str | None = None) -> Shape:
    """Parse a whole LAS or LAZ file. Longitude and latitude become metres east and north of its lower bounds."""
    with translate_library_errors("LAS"):
        header = _read_header(io.BytesIO(data))
        check_element_counts(vertex_count=header.point_count)
        if header.are_points_compressed:  # The decompressor aborts its process on some corrupt files.
            record_data = memoryview(convert_in_subprocess("lazrs", data, ".laz", ".records"))
        else:
            record_data = memoryview(data)[header.offset_to_point_data :]
        _check_point_count(header, len(record_data))
        records, decoder = _view_records(header, record_data, header.point_count), _LasDecoder(header, label_field)
        valid_mask = decoder.compute_valid_mask(records)
        if len(valid_mask) and not valid_mask.any():
            raise InputError("every point is withheld or classified as noise (7 or 18); reclassify those to keep")
        return replace(make_cloud(decoder.decode_records(records), valid_mask), up="z", unit_scale=decoder.unit_scale)


class LasFile:
    """A LAS or LAZ file of any size, read in chunks. Use it as a context manager.

    A LAZ file is decompressed once, to a temporary file, so that it can be iterated repeatedly.

    Attributes:
        point_count: the number of records, valid or not.
        unit_scale: metres per unit of the chunks' coordinates, as `Shape.unit_scale`.
        label_name: the field that the chunks' labels are from, if the file has it.
    """

    def __init__(self, path: Path, label_field: str | None = None) -> None:
        self._path, self._label_field = path, label_field
        with ExitStack() as stack, prefix_errors(str(path)), translate_library_errors("LAS"):
            self._stream = stack.enter_context(path.open("rb"))
            self._header = _read_header(self._stream)
            self._start = self._header.offset_to_point_data
            if self._header.are_points_compressed:
                records_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="v2g-")), "records")
                convert_file_in_subprocess("lazrs", path.absolute(), records_path)
                self._stream, self._start = stack.enter_context(records_path.open("rb")), 0
            _check_point_count(self._header, self._stream.seek(0, os.SEEK_END) - self._start)
            self._decoder = _LasDecoder(self._header, label_field)
            self._resources = stack.pop_all()
        self.point_count: int = self._header.point_count
        self.unit_scale = self._decoder.unit_scale
        label_index = find_label_field(self._decoder.names, label_field)
        self.label_name = None if label_index is None else self._decoder.names[label_index]

    def __enter__(self) -> "LasFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def _iter_records(self, chunk_points: int) -> Iterator[Any]:
        record_size = self._header.point_format.size
        for start in range(0, self.point_count, chunk_points):
            count = min(chunk_points, self.point_count - start)
            self._stream.seek(self._start + start * record_size)
            yield _view_records(self._header, self._stream.read(count * record_size), count)

    def iter_chunks(self, chunk_points: int = CHUNK_POINTS) -> Iterator[PointCloud]:
        """Yield the valid points of each `chunk_points` records. Concatenated, they are `read_shape`'s vertices.

        A chunk omits an attribute, or a default `classification`, that is zero in all of its records.
        """
        for records in self._iter_records(chunk_points):
            with prefix_errors(str(self._path)):
                cloud = self._decoder.decode_records(records)
            yield cloud.select_points(self._decoder.compute_valid_mask(records))

    def write_labels(self, stream: IO[bytes], labels: np.ndarray, confidences: np.ndarray, *, compress: bool) -> None:
        """Copy the file to `stream` with the labels and confidences, each (valid points,), of its valid points."""
        import laspy

        header, label_name = self._make_output_header(labels)
        is_new_field, start = label_name not in self._decoder.names, 0
        with laspy.LasWriter(stream, header, compress, closefd=False, encoding_errors="ignore") as writer:
            for records in self._iter_records(CHUNK_POINTS):
                output = laspy.ScaleAwarePointRecord.zeros(len(records), header=header)
                for name in records.array.dtype.names:
                    output.array[name] = records.array[name]
                valid_mask = self._decoder.compute_valid_mask(records)
                stop = start + int(valid_mask.sum())
                if stop > len(labels):
                    raise ValueError(f"{len(labels)} labels for at least {stop} valid points")
                values = np.full(len(records), UNLABELLED) if is_new_field else np.array(records[label_name])
                values[valid_mask] = cast_labels(labels[start:stop], values.dtype, label_name)
                output[label_name] = values
                output.array[CONFIDENCE_FIELD][valid_mask] = confidences[start:stop]
                writer.write_points(output)
                start = stop
            if start != len(labels):
                raise ValueError(f"{len(labels)} labels for {start} valid points")
            if header.evlrs:
                writer.write_evlrs(header.evlrs)

    def _make_output_header(self, labels: np.ndarray) -> tuple[Any, str]:
        """Return a header that has fields for labels and confidences, and the name of the label field."""
        import laspy

        header, names = self._header.copy(), self._decoder.names
        for vlrs in (header.vlrs, header.evlrs or []):  # A COPC index holds byte offsets, which change.
            vlrs[:] = [vlr for vlr in vlrs if vlr.user_id != "copc"]
        index = find_label_field(names, self._label_field)
        label_name = (self._label_field or "label") if index is None else names[index]
        if label_name == "classification":
            maximum = header.point_format.dimension_by_name(label_name).max
            has_noise_class = self._label_field is None and np.isin(labels, _NOISE_CLASSES).any()
            if has_noise_class or labels.min(initial=0) < 0 or labels.max(initial=0) > maximum:
                label_name = "label"
        new_fields = {label_name: "i4", CONFIDENCE_FIELD: "f4"}
        header.add_extra_dims(
            [laspy.ExtraBytesParams(name, dtype) for name, dtype in new_fields.items() if name not in names]
        )
        return header, label_name
