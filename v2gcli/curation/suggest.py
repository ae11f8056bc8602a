"""`suggest`: active-learning selection by weighted k-means over the embeddings of unlabelled shapes."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import rankdata
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from v2gcli import progress
from v2gcli.config.settings import SuggestSettings
from v2gcli.curation.dataset import EmbeddingClassifier, IndexedDataset, find_cosine_neighbours
from v2gcli.curation.index import l2_normalise
from v2gcli.curation.label_export import (
    FALLBACK_PRIORITY_COLUMN,
    PRIORITY_COLUMN,
    SUGGESTED_COLUMN,
    build_label_table,
    save_review_page,
)
from v2gcli.datasets.naming import format_count
from v2gcli.errors import InputError
from v2gcli.reports.html import save_table, validate_output_path
from v2gcli.reports.labelling_page import ReviewItem
from v2gcli.stages.run import StageRun
from v2gcli.store.shapes import NO_LABEL, TRAIN

MAX_SELECTION_CANDIDATES = 20_000  # more candidates are subsampled
_SELECTION_COMPONENT_COUNT, _SELECTION_NEIGHBOUR_COUNT, _KMEANS_ITERATIONS = 96, 10, 12


def select_samples_to_label(
    unlabelled: np.ndarray, labelled: np.ndarray, scores: np.ndarray | None, count: int, seed: int
) -> np.ndarray:
    """Return `count` distinct indices into `unlabelled`, in descending order of the weight of their clusters.

    Args:
        unlabelled: (U, D) embeddings, with principal components in descending order of variance.
        labelled: (L, D) embeddings; L may be 0.
        scores: (U, classes) classifier scores, or None if fewer than two classes have labels.
    """
    if count >= len(unlabelled):
        return np.arange(len(unlabelled))
    vectors = l2_normalise(unlabelled[:, :_SELECTION_COMPONENT_COUNT])
    cosines, neighbours = find_cosine_neighbours(
        vectors, vectors, int(np.clip(len(unlabelled) // count // 2, 2, _SELECTION_NEIGHBOUR_COUNT))
    )
    # The mean of a shape's neighbours lies nearer its class's centre than the shape does.
    smoothed = l2_normalise(vectors[neighbours].mean(1))
    if len(labelled):
        weights = (
            1 - find_cosine_neighbours(smoothed, l2_normalise(labelled[:, :_SELECTION_COMPONENT_COUNT]), 1)[0][:, 0]
        ) ** 2
    else:  # Many near-identical shapes need few labels, so they weigh less.
        weights = np.sqrt(np.abs(1 - cosines[:, 1:].mean(1)))
    if scores is not None:
        top_scores = np.partition(scores, -2, axis=1)
        weights = weights * (rankdata(top_scores[:, -2] - top_scores[:, -1]) / len(unlabelled)) ** 2
    weights = weights + 1e-9
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # fewer distinct shapes than clusters
        clusters = KMeans(count, n_init=1, max_iter=_KMEANS_ITERATIONS, random_state=seed).fit(
            smoothed, sample_weight=weights
        )
    order, selected = np.argsort(-np.bincount(clusters.labels_, weights, count), kind="stable"), list[int]()
    for centre in clusters.cluster_centers_[order]:
        similarity = vectors @ centre
        similarity[selected] = -np.inf
        selected.append(int(similarity.argmax()))
    return np.array(selected)


_SUGGESTION_RIDGE_PENALTY = 0.03


@dataclass(frozen=True)
class Suggestion:
    """A shape to label. `suggested` is its predicted class, if any shape has a label."""

    file: str
    suggested: str | None = None


def suggest_samples(run: StageRun, settings: SuggestSettings) -> list[Suggestion]:
    """Select the shapes to label next, and write the page or table that `settings.out` names."""
    output_path = validate_output_path(run, settings.out, settings.force, (".html", ".csv"))
    dataset = IndexedDataset.open(run, settings)
    with threadpool_limits(run.threads):
        review_items = select_review_items(dataset, settings.count, settings.seed)
    if output_path is not None:
        _save_suggestions(output_path, run, dataset, review_items)
    return [Suggestion(dataset.table.names[item.sample_indices[0]], item.suggested) for item in review_items]


def select_review_items(dataset: IndexedDataset, count: int, seed: int) -> list[ReviewItem]:
    """Select `count` shapes and predict their classes. Validation and test labels are not used."""
    table, classes, embeddings = dataset.table, dataset.shapes.info.classes, dataset.index.embeddings
    candidates = _select_candidate_indices(dataset, count, seed)
    labelled = np.flatnonzero((table.labels != NO_LABEL) & (table.splits == TRAIN))
    if not len(labelled):
        return [
            ReviewItem([index])
            for index in candidates[
                select_samples_to_label(embeddings[candidates], embeddings[labelled], None, count, seed)
            ].tolist()
        ]
    scores = EmbeddingClassifier(
        embeddings[labelled], table.labels[labelled], len(classes), _SUGGESTION_RIDGE_PENALTY
    ).compute_scores(embeddings[candidates])
    class_scores = scores if len(set(table.labels[labelled])) > 1 else None
    positions = select_samples_to_label(embeddings[candidates], embeddings[labelled], class_scores, count, seed)
    return [ReviewItem([int(candidates[position])], classes[scores[position].argmax()]) for position in positions]


def _select_candidate_indices(dataset: IndexedDataset, count: int, seed: int) -> np.ndarray:
    """Return one unlabelled training shape of each duplicate group that has no labelled or held-out member."""
    table, groups = dataset.table, dataset.duplicate_groups
    indices = np.flatnonzero(~np.isin(groups, groups[(table.labels != NO_LABEL) | (table.splits != TRAIN)]))
    indices = np.sort(indices[np.unique(groups[indices], return_index=True)[1]])
    if not len(indices):
        raise InputError(
            "there is nothing to label: each shape has a label, is held out, or is a copy of such a shape. "
            "Put new shapes in a directory called unlabelled, or leave their labels empty in a table."
        )
    if len(indices) < count:
        progress.log_info(
            f"only {format_count(len(indices), 'shape')} can be suggested; the rest are labelled, held out or copies"
        )
    return np.sort(np.random.default_rng(seed).permutation(indices)[:MAX_SELECTION_CANDIDATES])


def _save_suggestions(
    output_path: Path, run: StageRun, dataset: IndexedDataset, review_items: list[ReviewItem]
) -> None:
    if output_path.suffix.lower() == ".html":
        save_review_page(run.store, dataset.shapes, review_items, "Label these shapes", output_path)
        return
    table = build_label_table(run.store, dataset.shapes, dataset.table, output_path)
    suggestions = {item.sample_indices[0]: item.suggested or "" for item in review_items}
    selected_rows = [
        [*table.rows[index], priority, suggested] for priority, (index, suggested) in enumerate(suggestions.items(), 1)
    ]
    other_rows = [row for index, row in enumerate(table.rows) if index not in suggestions]
    priority_column = FALLBACK_PRIORITY_COLUMN if PRIORITY_COLUMN in table.column_names else PRIORITY_COLUMN
    save_table(output_path, [[*table.column_names, priority_column, SUGGESTED_COLUMN], *selected_rows, *other_rows])
    progress.log_info(
        f"fill in the labels of its first {len(review_items):,} rows; keep the other rows, which list the "
        "remaining shapes"
    )
