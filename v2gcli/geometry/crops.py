"""Cutting a large cloud into crops: square columns along its up axis, at the cloud's own scale.

A cloud is read in chunks and sorted into a grid on disk, so only a chunk, a subsample and a crop are ever in memory.
Lengths are in the cloud's own unit, unless a docstring names the standard unit (see `Shape.unit_scale`).
"""

import hashlib
import itertools
import math
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from v2gcli.errors import InputError
from v2gcli.store.artifact import SamplingConfig
from v2gcli.structures.shape import UNLABELLED, PointCloud, Shape

# In multiples of a network's input size: the points in a typical crop, and in a cloud that is cropped for training.
CROP_POINT_FACTOR, _SCENE_POINT_FACTOR = 4, 16
_SAMPLED_POINT_FACTOR = 3  # likewise, the random subset of a crop from which the input is sampled
_MIN_WHOLE_CLOUD_COUNT = 4  # Fewer clouds than this are too few samples, so they are cropped whenever possible.
_MIN_CROPS_PER_SIDE = 2
_MAX_SCALE_RATIO = 8  # A cloud whose own crop size differs more from a model's is assumed to be in another unit.
_CORE_FRACTION = 0.75  # of a crop's side. The rest is context, which neighbouring crops label.
_CHUNK_POINTS, _SUBSAMPLE_POINTS, _PROBE_COUNT, _MIN_NEIGHBOUR_COUNT = 2**20, 2**17, 32, 8
_RECORD_DTYPE = np.dtype([("point", "f8", 3), ("index", "i8"), ("label", "i4")])

Cell = tuple[int, int]


@dataclass(frozen=True)
class CloudStream:
    """A cloud that can be iterated repeatedly. `max_point_count` includes invalid points, which the chunks omit."""

    iter_chunks: Callable[[], Iterator[PointCloud]]
    max_point_count: int
    up: str | None
    unit_scale: float

    @classmethod
    def from_shape(cls, shape: Shape, labels: np.ndarray | None = None) -> "CloudStream":
        def iter_chunks() -> Iterator[PointCloud]:
            for start in range(0, len(shape.vertices), _CHUNK_POINTS):
                rows = slice(start, start + _CHUNK_POINTS)
                yield PointCloud(shape.vertices[rows], labels=None if labels is None else labels[rows])

        return cls(iter_chunks, len(shape.vertices) + shape.placeholders, shape.up, shape.unit_scale)


@dataclass(frozen=True)
class CloudSummary:
    """The size and scale of a cloud.

    Attributes:
        horizontal_axes: the indices of the two axes other than up.
        bounds: (2, 2), the lower and upper corner on those axes.
        subsample: (n, 3), every `stride`-th point.
        dense_size: the side of a typical column with CROP_POINT_FACTOR times a network's input points.
        height: the height of the taller such columns, which excludes the relief of a large terrain.
    """

    point_count: int
    unit_scale: float
    horizontal_axes: list[int]
    bounds: np.ndarray
    subsample: np.ndarray
    stride: int
    dense_size: float
    height: float

    @property
    def width(self) -> float:
        return float(np.ptp(self.bounds, axis=0).max())

    @property
    def crop_size(self) -> float:
        """A crop is at least as wide as tall, so that a dense scan's crops still contain whole objects."""
        return max(self.dense_size, self.height)


def summarise_cloud(stream: CloudStream, up: str, input_points: int) -> CloudSummary:
    """Measure `stream` in one pass, for a network that takes `input_points` points."""
    up_axis, stride = "xyz".index(up), math.ceil(stream.max_point_count / _SUBSAMPLE_POINTS)
    horizontal_axes = [axis for axis in range(3) if axis != up_axis]
    point_count, subsamples, corners = 0, [], []
    for points in (chunk.points for chunk in stream.iter_chunks() if len(chunk.points)):
        subsamples.append(points[-point_count % stride :: stride].copy())
        corners += [[extreme(points[:, axis]) for axis in horizontal_axes] for extreme in (np.min, np.max)]
        point_count += len(points)
    if not point_count:
        raise InputError("it has no valid point; check how it was exported")
    subsample, bounds = np.concatenate(subsamples), np.array([np.min(corners, axis=0), np.max(corners, axis=0)])
    positions, crop_points = subsample[:, horizontal_axes], CROP_POINT_FACTOR * input_points
    neighbour_count = min(max(crop_points // stride, _MIN_NEIGHBOUR_COUNT), len(subsample))
    probes = positions[np.random.default_rng(0).integers(len(positions), size=_PROBE_COUNT)]
    distances, neighbours = KDTree(positions).query(probes, range(1, neighbour_count + 1), p=np.inf)
    dense_size = 2 * np.median(distances[:, -1]) * math.sqrt(crop_points / (neighbour_count * stride))
    heights = np.ptp(np.quantile(subsample[neighbours, up_axis], [0.01, 0.99], axis=1), axis=0)
    return CloudSummary(
        point_count,
        stream.unit_scale,
        horizontal_axes,
        bounds,
        subsample,
        stride,
        float(dense_size),
        float(np.quantile(heights, 0.9)),
    )


def choose_training_crops(summaries: Sequence[CloudSummary], input_points: int) -> tuple[float, float]:
    """Return `SamplingConfig.crop_size` and `whole_height` for training clouds like `summaries`."""
    point_count = np.median([summary.point_count for summary in summaries])
    size, width, height = np.median(
        [np.array([summary.crop_size, summary.width, summary.height]) * summary.unit_scale for summary in summaries], 0
    ).tolist()
    max_size = width / _MIN_CROPS_PER_SIDE
    if len(summaries) < _MIN_WHOLE_CLOUD_COUNT:
        is_cropped = point_count >= CROP_POINT_FACTOR * input_points
    else:
        is_cropped = point_count >= _SCENE_POINT_FACTOR * input_points and height <= max_size
    return (min(size, max_size), 0.0) if is_cropped else (width, max(height, width / 100))


def choose_crop_size(summary: CloudSummary, sampling: SamplingConfig) -> float | None:
    """Return the side of a cloud's crops for a network trained with `sampling`, or None to keep the cloud whole."""
    size = sampling.crop_size / summary.unit_scale
    if not (size and summary.dense_size):
        return None
    if not sampling.whole_height:
        return size if 1 / _MAX_SCALE_RATIO < size / summary.crop_size < _MAX_SCALE_RATIO else summary.crop_size
    # The training clouds may have been objects. A larger object, unlike a scene, is taller in proportion.
    height_ratio = max(1.0, summary.height * summary.unit_scale / sampling.whole_height)
    is_scene = summary.width >= _MIN_CROPS_PER_SIDE * size * height_ratio
    is_dense = summary.point_count >= CROP_POINT_FACTOR * sampling.points
    return size if is_scene and is_dense and summary.dense_size < _MAX_SCALE_RATIO * size else None


class CropGrid:
    """A cloud in a temporary file, sorted into the cells that are the cores of its crops. It is thread-safe.

    A box is (2, 2): the lower and upper corner on the horizontal axes. Records have the fields `point`, `index` (in
    the stream) and `label`.

    Attributes:
        cells: the occupied cells, in ascending order.
        digest: hexadecimal SHA-256 of all records and of the grid's parameters.
    """

    def __init__(self, stream: CloudStream, summary: CloudSummary, crop_size: float) -> None:
        self.crop_size, self.bounds, self.horizontal_axes = crop_size, summary.bounds, summary.horizontal_axes
        self.up, self.unit_scale = stream.up, stream.unit_scale
        extents = np.ptp(self.bounds, axis=0)
        self._cell_counts = np.where(extents <= crop_size, 1, np.ceil(extents / (_CORE_FRACTION * crop_size)))
        self.cell_size = np.where(extents > 0, extents, crop_size) / self._cell_counts
        self._file, self._lock = tempfile.TemporaryFile(prefix="v2g-"), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._spans: dict[Cell, list[tuple[int, int]]] = defaultdict(list)
        digest, start = hashlib.sha256(f"{crop_size} {self.horizontal_axes} {self.up} {self.unit_scale}".encode()), 0
        for chunk in stream.iter_chunks():
            if len(chunk.points):
                digest.update(self._append_chunk(chunk, start))
                start += len(chunk.points)
        self.cells, self.digest = sorted(self._spans), digest.hexdigest()

    def _append_chunk(self, chunk: PointCloud, start: int) -> bytes:
        cells = self._locate_cells(chunk.points[:, self.horizontal_axes])
        order = np.lexsort(cells.T)
        records, cells = np.empty(len(order), _RECORD_DTYPE), cells[order]
        records["point"], records["index"] = chunk.points[order], start + order
        records["label"] = UNLABELLED if chunk.labels is None else chunk.labels[order]
        boundaries = [0, *(np.flatnonzero(np.diff(cells, axis=0).any(axis=1)) + 1).tolist(), len(order)]
        for first, stop in itertools.pairwise(boundaries):
            self._spans[int(cells[first, 0]), int(cells[first, 1])].append((start + first, stop - first))
        self._file.write(data := records.tobytes())
        return data

    def _locate_cells(self, positions: np.ndarray) -> np.ndarray:
        return np.clip((positions - self.bounds[0]) / self.cell_size, 0, self._cell_counts - 1).astype(np.int64)

    def make_box(self, centre: np.ndarray, region: np.ndarray) -> np.ndarray:
        """Return the crop nearest to the (2,) `centre` that lies inside the box `region`."""
        lower = np.maximum(np.minimum(centre - self.crop_size / 2, region[1] - self.crop_size), region[0])
        return np.array([lower, np.minimum(lower + self.crop_size, region[1])])

    def read_box(self, box: np.ndarray, core: Cell | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the records in `box` and in the cell `core`, and (records,) bool, True for those in `core`."""
        lower, upper = self._locate_cells(box).tolist()
        blocks, core_masks = [np.empty(0, _RECORD_DTYPE)], [np.empty(0, bool)]
        for cell in itertools.product(range(lower[0], upper[0] + 1), range(lower[1], upper[1] + 1)):
            for start, count in self._spans.get(cell, ()):
                with self._lock:
                    self._file.seek(start * _RECORD_DTYPE.itemsize)
                    records = np.frombuffer(self._file.read(count * _RECORD_DTYPE.itemsize), _RECORD_DTYPE)
                if cell != core:
                    first, second = (records["point"][:, axis] for axis in self.horizontal_axes)
                    is_inside = (first >= box[0, 0]) & (first <= box[1, 0]) & (second >= box[0, 1])
                    records = records.compress(is_inside & (second <= box[1, 1]))
                blocks.append(records)
                core_masks.append(np.full(len(records), cell == core))
        return np.concatenate(blocks, dtype=_RECORD_DTYPE), np.concatenate(core_masks)

    def read_crop(self, core: Cell) -> tuple[np.ndarray, np.ndarray]:
        """As `read_box`, for the crop around `core`."""
        centre = self.bounds[0] + (np.array(core) + 0.5) * self.cell_size
        return self.read_box(self.make_box(centre, self.bounds), core)

    def make_shape(self, points: np.ndarray) -> Shape:
        return Shape(np.ascontiguousarray(points), up=self.up, unit_scale=self.unit_scale)


def select_crop_input(record_count: int, input_points: int) -> np.ndarray:
    """Return the sorted indices of the records from which a network's input is sampled, to bound the sampling time."""
    max_count = _SAMPLED_POINT_FACTOR * input_points
    if record_count <= max_count:
        return np.arange(record_count)
    return np.sort(np.random.default_rng(0).choice(record_count, max_count, replace=False))
