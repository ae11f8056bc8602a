"""Replacing each large part-labelled cloud of a data set by its crops, with a split in space.

Training crops overlap. Held-out crops are those of `predict`, with labels only in their cores, so that no point is
scored twice. A cloud with no split holds out a strip at one end, which no training crop reaches.
"""

import hashlib
import itertools
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np

from v2gcli.datasets.index import ContentKey, DatasetIndex, Sample, ShapeRef
from v2gcli.datasets.layouts.labelled_clouds import LABELLED_CLOUD_LAYOUT
from v2gcli.datasets.point_labels import select_probes
from v2gcli.errors import InputError
from v2gcli.geometry.crops import (
    Cell,
    CloudStream,
    CloudSummary,
    CropGrid,
    choose_crop_size,
    choose_training_crops,
    select_crop_input,
    summarise_cloud,
)
from v2gcli.geometry.up_axis import resolve_up_axis
from v2gcli.store.artifact import SamplingConfig
from v2gcli.structures.shape import UNLABELLED_PART

_HELD_OUT_FRACTION = 0.2
_SPLIT_GAP = 0.05  # of a crop's side, between the training crops and the held-out strip
_MIN_CROP_POINTS = 32
# A small data set has more crop centres in each cell, up to _MAX_SUBDIVISIONS along each axis, to approach this count.
_TARGET_CENTRE_COUNT, _MAX_SUBDIVISIONS = 256, 6
_grid_lock = threading.Lock()


@dataclass(frozen=True)
class _Cloud:
    """A cloud's reference, and the settings that determine its grid. `up` is the value of --up."""

    shape_ref: ShapeRef
    index: DatasetIndex
    sampling: SamplingConfig
    up: str | None

    @contextmanager
    def open_stream(self) -> Iterator[tuple[CloudStream, CloudSummary] | None]:
        """Yield the cloud, whose labels are part indices, and its summary; None for a mesh."""
        with (self.shape_ref.open_stream or self._read_whole)() as stream:
            if stream is None:
                yield None
                return
            up = self.up or self.shape_ref.up or resolve_up_axis(self.sampling, self.index.layout_up, stream.up)
            yield stream, summarise_cloud(stream, up, self.sampling.points)

    @contextmanager
    def _read_whole(self) -> Iterator[CloudStream | None]:
        sample = self.shape_ref.read()
        yield None if sample.shape.is_mesh else CloudStream.from_shape(sample.shape, sample.parts)


@dataclass(frozen=True)
class _GridKey:
    """Identifies a grid by its `digest`, so that a cached one is never stale. `point_digest` ignores the labels."""

    digest: str
    crop_size: float
    point_digest: str
    cloud: _Cloud = field(compare=False)


@lru_cache(4)
def _load_grid(key: _GridKey) -> CropGrid:
    with key.cloud.open_stream() as opened:
        grid = opened and CropGrid(*opened, key.crop_size)
    if grid is None or grid.digest != key.digest:
        raise InputError("it changed while it was being read. Import it again.")
    return grid


@dataclass(frozen=True)
class _Crop:
    """A training crop, which is a `box`, or the crop around the cell `core`.

    Attributes:
        strip: the axis of the held-out strip and its lowest coordinate, if only the strip's points are scored.
    """

    split: str | None
    box: tuple[float, ...] | None = None
    core: Cell | None = None
    strip: tuple[int, float] | None = None

    def read_points(self, grid: CropGrid, unlabelled_part: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (n, 3) points and (n,) part indices."""
        if self.core is None:
            records = grid.read_box(np.reshape(self.box or (), (2, 2)))[0]
            return records["point"], records["label"]
        records, is_scored = grid.read_crop(self.core)
        if self.strip:
            is_scored &= records["point"][:, self.strip[0]] >= self.strip[1]
        return records["point"], np.where(is_scored, records["label"], unlabelled_part)


def _read_crop(key: _GridKey, crop: _Crop, unlabelled_part: int) -> Sample:
    with _grid_lock:
        grid = _load_grid(key)
    points, parts = crop.read_points(grid, unlabelled_part)
    indices = select_crop_input(len(points), key.cloud.sampling.points)
    # The crops of one cloud overlap, so they share a digest: no later split separates them, and `eval` detects leakage.
    digest = hashlib.sha256(f"{key.point_digest} {crop.split or 'train'}".encode()).hexdigest()
    return Sample(grid.make_shape(points[indices]), digest, parts[indices])


def crop_large_clouds(
    dataset_indices: list[DatasetIndex], sampling: SamplingConfig, up: str | None, *, is_auxiliary: bool
) -> tuple[list[DatasetIndex], SamplingConfig]:
    """Return the indices with crops in place of large clouds, and `sampling` with the crop size.

    Args:
        sampling: the import's sampling.
        up: the value of --up.
        is_auxiliary: the data is for an existing network or data set, whose crop size is in `sampling`. Its crops are
            all like held-out ones. Otherwise the size is chosen here, if the clouds have per-point labels.
    """
    if not is_auxiliary:
        if not all(
            index.label_field or index.layout == LABELLED_CLOUD_LAYOUT or not index.shape_refs
            for index in dataset_indices
        ):
            return dataset_indices, sampling
        clouds = [
            _Cloud(ref, index, sampling, up) for index in dataset_indices for ref in index.shape_refs if ref.label
        ]
        summaries = []
        for cloud in select_probes(clouds):
            with suppress(InputError), cloud.open_stream() as opened:  # Reported when the shape is read.
                summaries += [opened[1]] if opened else []
        crop_size, whole_height = choose_training_crops(summaries, sampling.points) if summaries else (0.0, 0.0)
        sampling = replace(sampling, crop_size=crop_size, whole_height=whole_height)
    if not sampling.crop_size or (sampling.whole_height and not is_auxiliary):
        return dataset_indices, sampling
    cloud_count = 0 if is_auxiliary else sum(len(index.shape_refs) for index in dataset_indices)
    return [_crop_index(index, sampling, up, cloud_count) for index in dataset_indices], sampling


def _crop_index(index: DatasetIndex, sampling: SamplingConfig, up: str | None, cloud_count: int) -> DatasetIndex:
    """`cloud_count` is the number of clouds in the data set, or 0 for an auxiliary input."""
    parts, shape_refs, cropped_count = list(index.parts), [], 0
    for shape_ref in index.shape_refs:
        cloud, grid = _Cloud(shape_ref, replace(index, shape_refs=[]), sampling, up), None
        with suppress(InputError), cloud.open_stream() as opened:  # Reported when the shape is read.
            if opened and (crop_size := choose_crop_size(opened[1], sampling)):
                grid, summary = CropGrid(*opened, crop_size), opened[1]
        if grid is None:
            shape_refs.append(shape_ref)
            continue
        unlabelled_part = 0
        if parts and shape_ref.label is not None:
            parts += [(shape_ref.label, UNLABELLED_PART)] * ((shape_ref.label, UNLABELLED_PART) not in parts)
            unlabelled_part = parts.index((shape_ref.label, UNLABELLED_PART))
        key = _GridKey(grid.digest, grid.crop_size, hashlib.sha256(summary.subsample.tobytes()).hexdigest(), cloud)
        cropped_count += 1
        for number, crop in enumerate(_plan_crops(grid, summary, shape_ref, cloud_count)):
            points, labels = crop.read_points(grid, unlabelled_part)
            has_labels = not parts or shape_ref.label is None or (labels != unlabelled_part).any()
            if len(points) >= _MIN_CROP_POINTS and np.ptp(points, axis=0).any() and has_labels:
                shape_refs.append(
                    replace(
                        shape_ref,
                        name=f"{shape_ref.name}[{number}]",
                        split=crop.split,
                        read=partial(_read_crop, key, crop, unlabelled_part),
                        open_stream=None,
                        content=ContentKey((), f"{grid.digest} {crop} {unlabelled_part}"),
                    )
                )
    message = f"Cut {cropped_count:,} large clouds into overlapping crops, {sampling.crop_size:.3g} wide."
    return replace(index, shape_refs=shape_refs, parts=parts, messages=index.messages + [message] * bool(cropped_count))


def _plan_crops(grid: CropGrid, summary: CloudSummary, shape_ref: ShapeRef, cloud_count: int) -> list[_Crop]:
    if not cloud_count or shape_ref.label is None or shape_ref.split in ("val", "test"):
        return [_Crop(shape_ref.split, core=cell) for cell in grid.cells]
    region, held_out = grid.bounds.copy(), []
    if shape_ref.split is None:
        long_side = int(np.ptp(region, axis=0).argmax())
        axis = grid.horizontal_axes[long_side]
        start = float(np.quantile(summary.subsample[:, axis], 1 - _HELD_OUT_FRACTION))
        region[1, long_side] = start - _SPLIT_GAP * min(grid.crop_size, summary.width)
        held_out = [_Crop("test", core=cell, strip=(axis, start)) for cell in grid.cells]
    subdivisions = math.ceil(math.sqrt(_TARGET_CENTRE_COUNT / (len(grid.cells) * cloud_count)))
    subdivisions = min(subdivisions, _MAX_SUBDIVISIONS)
    offsets = list(itertools.product((np.arange(subdivisions) + 0.5) / subdivisions, repeat=2))
    centres = grid.bounds[0] + (np.array(grid.cells)[:, None] + offsets).reshape(-1, 2) * grid.cell_size
    boxes = dict.fromkeys(tuple(grid.make_box(centre, region).ravel().tolist()) for centre in centres)
    return [*(_Crop("train", box) for box in boxes), *held_out]
