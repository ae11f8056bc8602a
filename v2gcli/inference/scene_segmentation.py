"""Segmentation of a cloud of any size: each crop is thinned, labelled, and propagated to the points of its core."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from v2gcli import progress
from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.naming import get_suffix
from v2gcli.datasets.point_labels import open_las_file
from v2gcli.errors import InputError
from v2gcli.geometry.crops import (
    Cell,
    CloudStream,
    CloudSummary,
    CropGrid,
    choose_crop_size,
    select_crop_input,
    summarise_cloud,
)
from v2gcli.geometry.up_axis import resolve_up_axis
from v2gcli.inference.inputs import SampleWithGeometry, ShapeFailure, ShapeRef, ShapeSampler
from v2gcli.inference.segmentation import (
    Segmentation,
    build_segmentation,
    compute_part_probabilities,
    get_part_numbers,
    interpolate_probabilities,
    list_part_names,
)
from v2gcli.io.file_types import LAS_SUFFIXES
from v2gcli.store.model_config import StudentModelConfig
from v2gcli.structures.shape import Shape

_PREVIEW_POINTS = 8192
_MANY_CROPS = 200  # From this count on, torch's fused operators repay its import.
_CROPS_PER_THREAD = 4  # in memory at once


def locate_source_file(shape_ref: ShapeRef) -> SourceFile | None:
    """Return the file or archive member that contains only this shape, if there is one."""
    if shape_ref.path is None or shape_ref.name.endswith("]"):
        return None
    member_name = shape_ref.name.removeprefix(f"{shape_ref.path}/")
    if member_name != shape_ref.name:
        return SourceFile(shape_ref.path.absolute(), member_name, archived=True)
    return SourceFile(shape_ref.path.parent, shape_ref.path.name)


def _allocate_on_disk(length: int, dtype: Any) -> np.ndarray:
    """Return a zeroed array that the operating system can page out. The mapping outlives the closed file."""
    with tempfile.TemporaryFile(prefix="v2g-") as file:
        return np.memmap(file, dtype, "w+", shape=length).view(np.ndarray)


@dataclass(frozen=True)
class SceneSegmenter:
    """Segments shapes for a model that has a crop size. A mesh, or a cloud that needs no crops, is labelled whole.

    Attributes:
        sampler: keeps the geometry, in the file's own unit.
        load_network: returns the student, given whether the cloud has many crops.
    """

    model_config: StudentModelConfig
    category: int
    sampler: ShapeSampler
    load_network: Callable[[bool], Any]
    threads: int

    def iterate_segmentations(self, shape_refs: Sequence[ShapeRef]) -> Iterator[Segmentation | ShapeFailure]:
        for shape_ref in shape_refs:
            try:
                result = self._segment_shape(shape_ref)
            except InputError as error:
                result = ShapeFailure.from_error(shape_ref.name, error)
            yield result

    def _segment_shape(self, shape_ref: ShapeRef) -> Segmentation | ShapeFailure:
        read_shape, file = cache(shape_ref.read), locate_source_file(shape_ref)
        stream: CloudStream | None
        with ExitStack() as stack:
            if file and get_suffix(file.name) in LAS_SUFFIXES:
                las_file = stack.enter_context(open_las_file(file))
                stream = CloudStream(las_file.iter_chunks, las_file.point_count, "z", las_file.unit_scale)
            else:
                stream = None if read_shape().is_mesh else CloudStream.from_shape(read_shape())
            if stream is not None:
                up = self.sampler.up or resolve_up_axis(self.sampler.sampling, shape_ref.layout_up, stream.up)
                summary = summarise_cloud(stream, up, self.model_config.points)
                if crop_size := choose_crop_size(summary, self.sampler.sampling):
                    grid = CropGrid(stream, summary, crop_size)
                    stack.close()  # deletes a decompressed LAZ file
                    result = replace(self, sampler=replace(self.sampler, up=up))._segment_grid(
                        shape_ref.name, grid, summary, read_shape
                    )
                    return replace(result, dropped_points=stream.max_point_count - summary.point_count)
        sample = self.sampler.sample_shape(replace(shape_ref, read=read_shape))
        if not isinstance(sample, SampleWithGeometry):
            return sample  # type: ignore[return-value]
        logits = self._compute_logits(self.load_network(False), sample)
        return build_segmentation(self.model_config, self.category, sample, logits)

    def _compute_logits(self, network: Any, sample: SampleWithGeometry) -> np.ndarray:
        return network.compute_part_logits(sample.points[None], self.category)[0]

    def _segment_grid(
        self, name: str, grid: CropGrid, summary: CloudSummary, read_shape: Callable[[], Shape]
    ) -> Segmentation:
        if grid.crop_size != self.model_config.crop_size / grid.unit_scale:
            progress.log_info(f"{name}: its scale is far from the training clouds', so its unit is taken to differ")
        segment_crop = partial(self._segment_crop, self.load_network(len(grid.cells) >= _MANY_CROPS), grid)
        numbers = get_part_numbers(self.model_config, self.category)
        labels, confidences = (_allocate_on_disk(summary.point_count, dtype) for dtype in (np.int32, np.float32))
        with (
            progress.open_progress_bar("Crops", len(grid.cells)) as advance,
            threadpool_limits(1, "blas"),  # each thread processes one crop
            ThreadPoolExecutor(self.threads) as pool,
        ):
            for cells in itertools.batched(grid.cells, _CROPS_PER_THREAD * self.threads):
                for indices, probabilities in pool.map(segment_crop, cells):
                    labels[indices], confidences[indices] = numbers[probabilities.argmax(1)], probabilities.max(1)
                advance(len(cells))
        preview_sampling = replace(self.sampler.sampling, points=min(_PREVIEW_POINTS, len(summary.subsample)))
        preview = replace(self.sampler, sampling=preview_sampling).sample_shape(
            ShapeRef(name, partial(grid.make_shape, summary.subsample))
        )
        assert isinstance(preview, SampleWithGeometry)
        return Segmentation(
            name,
            self.model_config.classes[self.category],
            100 * float(confidences.mean(dtype=np.float64)),
            list_part_names(self.model_config, self.category),
            labels,
            confidences,
            0,
            read_shape,
            preview.normalised_shape,
            summary.stride,
        )

    def _segment_crop(self, network: Any, grid: CropGrid, core: Cell) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n,) indices of the points in `core`, and their (n, parts) probabilities."""
        records, is_core = grid.read_crop(core)
        points = records["point"][select_crop_input(len(records), self.model_config.points)]
        sample, records = self.sampler.sample_shape(ShapeRef("", partial(grid.make_shape, points))), records[is_core]
        if not isinstance(sample, SampleWithGeometry):  # An isolated point has no geometry, so every part is as likely.
            part_count = len(self.model_config.get_part_labels(self.category))
            return records["index"], np.full((len(records), part_count), 1 / part_count)
        probabilities = compute_part_probabilities(
            self.model_config, self.category, self._compute_logits(network, sample)
        )
        return records["index"], interpolate_probabilities(sample.normalised_shape, probabilities, records["point"])
