"""`similar`: retrieval of the nearest shapes in a dataset to each query."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from v2gcli import progress
from v2gcli.config.fields import parse_setting_value
from v2gcli.config.settings import SimilarSettings
from v2gcli.curation.index import (
    ShapeGeometry,
    get_or_build_image_index,
    get_or_build_model_index,
    make_image_embedder,
    make_model_embedder,
    resolve_dataset_shapes,
    resolve_index_backbone,
)
from v2gcli.curation.label_export import read_table_metadata
from v2gcli.curation.search import ShapeRetriever, select_top_indices
from v2gcli.datasets.inputs import get_model_input
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.geometry.normalisation import compute_shape_invariants
from v2gcli.inference.inputs import SampleWithGeometry, ShapeFailure, ShapeRef, ShapeSampler
from v2gcli.reports.html import save_page, save_table, validate_output_path
from v2gcli.reports.previews import ShapePreview, build_preview, build_stored_previews, compute_dimensions
from v2gcli.reports.results import find_dataset_name
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact, SamplingConfig
from v2gcli.store.files import read_json
from v2gcli.store.model_config import StudentModelConfig

MAX_MATCH_IMAGES = 3000


@dataclass(frozen=True)
class Match:
    """A shape of the library.

    Attributes:
        similarity: 1 for a duplicate, and 0 for no resemblance.
        dimensions: the sides of its bounding box, in its file's units.
        metadata: its other cells in the library's label table, by column.
    """

    file: str
    similarity: float
    dimensions: list[float]
    metadata: dict[str, str]


@dataclass(frozen=True)
class RetrievalResult:
    """A query, and its matches with the best first."""

    file: str
    matches: list[Match]


def find_similar_shapes(
    run: StageRun, queries: Sequence[ShapeRef], settings: SimilarSettings
) -> Iterator[RetrievalResult | ShapeFailure]:
    """Yield each query's matches, or a failure if it cannot be read. --out is written after the last query."""
    query_paths = [query.path for query in queries if query.path]
    output_path = validate_output_path(run, settings.out, settings.force, (".html", ".csv"), query_paths)
    has_page = output_path is not None and output_path.suffix.lower() == ".html"
    page_shape_count = len(queries) * (settings.top_k + 1)
    if has_page and page_shape_count > MAX_MATCH_IMAGES:
        raise InputError(f"a page holds {MAX_MATCH_IMAGES:,} shapes at most. Lower --top-k, or save a .csv table.")
    retriever, sampling = _create_retriever(run, settings)
    shapes = retriever.index.shapes
    names, metadata = read_json(shapes.path / "index.json")["names"], read_table_metadata(shapes)
    radii = arrays.open_array(shapes.path, "radii")[:]
    candidate_mask = compute_filter_mask(metadata, settings.where or {})
    candidates = np.flatnonzero(candidate_mask)

    def create_match(index: int, similarity: float) -> Match:
        (geometry,) = retriever.index.read_geometries([index])
        dimensions = compute_dimensions(geometry.points, geometry.mesh, radii[index])
        return Match(names[index], round(similarity, 4), dimensions, metadata[index])

    results, failures, page_queries, thread_pools = [], [], [], ThreadpoolController()
    sampler = ShapeSampler(sampling, settings.up, keep_geometry=True)
    with progress.open_progress_bar("Queries", len(queries)) as advance:
        for (query,) in sampler.iterate_batches(queries, 1, run.threads):
            advance(1)
            if isinstance(query, ShapeFailure):
                failures.append(query.message)
                yield query
                continue
            assert isinstance(query, SampleWithGeometry)
            shape = ShapeGeometry.from_normalised_shape(query.normalised_shape)
            invariants = compute_shape_invariants(query.shape, query.normalised_shape)
            # A query runs many small matrix products, whose threads would mostly wait on a busy machine.
            with thread_pools.limit(limits=1, user_api="blas"):
                similarities = retriever.compute_similarities(
                    shape, invariants, keep_size=settings.keep_size, candidate_mask=candidate_mask
                )
            indices = candidates[select_top_indices(similarities[candidates], settings.top_k)].tolist()
            results.append(
                RetrievalResult(query.name, [create_match(index, float(similarities[index])) for index in indices])
            )
            if has_page:
                preview = build_preview(shape.points, shape.mesh, query.normalised_shape.radius, 1, page_shape_count)
                page_queries.append((results[-1], preview, indices))
            yield results[-1]
    if output_path is not None and has_page:
        _save_match_page(output_path, run, shapes, page_queries, failures, len(candidates), settings)
    elif output_path is not None and results:
        _save_match_table(output_path, results)


def compute_filter_mask(metadata: list[dict[str, str]], conditions: Mapping[str, Any]) -> np.ndarray:
    """Return the (shapes,) mask of the rows that meet every condition of --where, or raise InputError if none does.

    Case is ignored, numbers are compared by value, and a list matches any of its items.
    """

    def normalise_value(value: Any) -> Any:
        parsed = parse_setting_value(str(value))
        return parsed if type(parsed) in (int, float) else str(value).casefold()

    columns = list(dict.fromkeys(column for cells in metadata for column in cells)) if conditions else []
    mask = np.ones(len(metadata), bool)
    for name, value in conditions.items():
        column = next((column for column in columns if column.casefold() == name.casefold()), None)
        if column is None:
            hint = (
                f"Its columns: {format_truncated_list(columns)}"
                if columns
                else "Name a label table with that column as LIBRARY"
            )
            raise InputError(f"--where {name}={value}: the library has no metadata column {name!r}. {hint}.")
        expected = {normalise_value(item) for item in (value if isinstance(value, list | tuple) else [value])}
        cells = [row.get(column, "") for row in metadata]
        available = sorted({cell for cell, is_selected in zip(cells, mask, strict=True) if is_selected})
        matching = {cell for cell in available if normalise_value(cell) in expected}
        if not matching:
            examples = format_truncated_list(map(repr, available))
            shapes = "no shape" if mask.all() else "no shape that meets the earlier conditions"
            raise InputError(f"--where {name}={value}: {shapes} has that value. Values: {examples}.")
        mask &= [cell in matching for cell in cells]
    return mask


def _create_retriever(run: StageRun, settings: SimilarSettings) -> tuple[ShapeRetriever, SamplingConfig]:
    """Return the retriever and the queries' sampling. For an imported dataset, --up applies to queries only."""
    up = settings.up if run.inputs.sources else None
    if settings.model is None:
        weights = resolve_index_backbone(run, settings)
        index = get_or_build_image_index(run, resolve_dataset_shapes(run, up), weights, settings)
        return ShapeRetriever(index, make_image_embedder(index)), index.shapes.info.sampling
    model = get_model_input(run.create_auxiliary_run(settings.model).inputs)
    run.store.verify_artifact(model)
    shapes = resolve_dataset_shapes(run, up, SamplingConfig.from_attributes(StudentModelConfig.read(model.path)))
    index = get_or_build_model_index(run, shapes, model, settings.student, settings)
    return ShapeRetriever(index, make_model_embedder(index, model, settings.student)), shapes.info.sampling


def _save_match_table(path: Path, results: list[RetrievalResult]) -> None:
    columns = list(dict.fromkeys(column for result in results for match in result.matches for column in match.metadata))
    rows = [
        [result.file, rank, match.file, match.similarity, *match.dimensions]
        + [match.metadata.get(column, "") for column in columns]
        for result in results
        for rank, match in enumerate(result.matches, 1)
    ]
    save_table(path, [["query", "rank", "match", "similarity", "size_x", "size_y", "size_z", *columns], *rows])


def _save_match_page(
    path: Path,
    run: StageRun,
    shapes: Artifact,
    queries: list[tuple[RetrievalResult, ShapePreview, list[int]]],
    failures: list[str],
    candidate_count: int,
    settings: SimilarSettings,
) -> None:
    """`queries` has each result with the preview of its query and the sample indices of its matches."""
    previews = build_stored_previews(shapes, (index for _, _, indices in queries for index in indices), 1)
    images, page_shapes, sections = {}, {}, []

    def add_shape(key: str, name: str, preview: ShapePreview, metadata: dict[str, str]) -> str:
        images[key] = preview.image
        page_shapes[key] = {
            "name": name,
            "dimensions": preview.dimensions,
            "metadata": list(metadata.items()),
            "geometry": preview.geometry,
        }
        return key

    for query_index, (result, query_preview, indices) in enumerate(queries):
        matches = [
            (add_shape(f"match-{index}", match.file, previews[index], match.metadata), match.similarity)
            for index, match in zip(indices, result.matches, strict=True)
        ]
        sections.append((add_shape(f"query-{query_index}", result.file, query_preview, {}), matches))
    source_names = ", ".join(
        source.resolve().name if isinstance(source, Path) else source for source in run.inputs.sources
    )
    save_page(
        path,
        "similar.html",
        dataset_name=source_names or find_dataset_name(run.store, shapes),
        candidate_count=candidate_count,
        settings=settings,
        queries=sections,
        failures=failures,
        images=images,
        data={"shapes": page_shapes},
    )
