"""`audit`: detection of duplicates, label errors and anomalies in a dataset."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import coo_array
from scipy.special import softmax
from threadpoolctl import threadpool_limits

from v2gcli import progress
from v2gcli.config.settings import AuditSettings
from v2gcli.curation.chirality import Congruence, classify_congruence
from v2gcli.curation.dataset import EmbeddingClassifier, IndexedDataset, find_cosine_neighbours
from v2gcli.curation.index import MIN_SHAPES_FOR_WHITENING, make_image_embedder
from v2gcli.curation.label_export import save_review_page
from v2gcli.curation.search import ShapeRetriever, select_top_indices
from v2gcli.datasets.splits import sample_balanced_indices
from v2gcli.geometry.moment_invariants import (
    FACE_COUNT_COLUMN,
    FULL_GEOMETRY_COLUMNS,
    ROUNDING_TOLERANCE,
    find_duplicate_pairs,
)
from v2gcli.reports.html import save_table, validate_output_path
from v2gcli.reports.labelling_page import CONFIRMED_LABEL_COLUMN, ReviewItem
from v2gcli.stages.run import StageRun
from v2gcli.store.shapes import NO_LABEL, SPLITS, ShapesReader, ShapeTable


@dataclass(frozen=True)
class DuplicatePair:
    sample_index: int
    original_index: int
    is_exact: bool
    reason: str


def find_duplicates(dataset: IndexedDataset) -> Iterator[DuplicatePair]:
    """Pair each duplicate with the first shape that has the same bytes, or else with the first of its group.

    A mirror image is another part, so the left-hand and right-hand shapes of a group are paired separately.
    """
    invariants, first_by_digest = dataset.index.moment_invariants, dict[str, int]()
    originals: dict[int, list[int]] = defaultdict(list)
    pairs: dict[tuple[int, int], Congruence] = {}
    groups = dataset.compute_groups(keep_size=True).tolist()
    for index, (group, digest) in enumerate(zip(groups, dataset.table.digests, strict=True)):
        if (identical := first_by_digest.setdefault(digest, index)) != index:
            yield DuplicatePair(index, identical, True, "the same bytes")
            continue
        for original in originals[group]:
            if (
                congruence := classify_congruence(*dataset.index.read_geometries([index, original]))
            ) is not Congruence.MIRRORED:
                pairs[index, original] = congruence
                break
        else:
            originals[group].append(index)
    indices = np.unique(np.array(list(pairs), int))
    matched = (
        set(indices[find_duplicate_pairs(invariants[indices], ignore_scale=True)].ravel().tolist()) if pairs else set()
    )
    for (index, original), congruence in pairs.items():
        differences = np.abs(invariants[index, FULL_GEOMETRY_COLUMNS] - invariants[original, FULL_GEOMETRY_COLUMNS])
        face_count = invariants[index, FACE_COUNT_COLUMN]
        # A cloud's stored points are a sample of the file's, so those of two equal clouds need not coincide.
        is_meshed_alike = face_count == invariants[original, FACE_COUNT_COLUMN] and (
            not face_count or congruence is Congruence.RIGID
        )
        if differences.max() <= ROUNDING_TOLERANCE and is_meshed_alike:
            yield DuplicatePair(index, original, True, "the same geometry")
        elif {index, original} <= matched:
            scale = np.exp(invariants[index, 0] - invariants[original, 0])
            difference = f"at {scale:.4g} times the size" if differences[0] > 0.05 else "meshed or sampled differently"
            yield DuplicatePair(index, original, False, f"the same shape, {difference}")
        else:
            yield DuplicatePair(index, original, False, "the same name, in another format")


_PRIOR_LABEL_ERROR_RATE = 0.05  # the prior probability of a wrong label
_LABEL_NOISE_RIDGE_PENALTY = 0.3  # stronger than the teacher's, so that wrong labels influence it less
_MAX_LABEL_REFERENCES, _LABEL_NEIGHBOUR_COUNT, _NEIGHBOURS_PER_CLASS = 8192, 256, 3
_LABEL_CHUNK_SIZE = 2048


def estimate_label_errors(
    embeddings: np.ndarray, labels: np.ndarray, duplicate_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the probability that each label is wrong.

    The evidence for a class is its leave-one-out ridge score and the similarity to its nearest members. A softmax of
    the evidence is fitted to the labels, and smoothed over classes that are often confused, so that a flower pot that
    resembles a plant ranks below one that resembles a car.

    Args:
        embeddings: (N, D) unit vectors.
        labels: (N,) class indices.
        duplicate_groups: (N,) group numbers. A duplicate is not evidence.

    Returns:
        (N,) error probabilities, and (N,) the most probable class other than the label.
    """
    present_classes, labels = np.unique(labels, return_inverse=True)
    sample_count, class_count = len(labels), len(present_classes)
    if class_count < 2:
        return np.zeros(sample_count), present_classes[labels]
    leave_one_out_scores = EmbeddingClassifier(
        embeddings, labels, class_count, _LABEL_NOISE_RIDGE_PENALTY
    ).compute_leave_one_out_scores()
    references = sample_balanced_indices(list(map(str, range(sample_count))), labels, _MAX_LABEL_REFERENCES, seed=0)
    reference_embeddings = embeddings[references]

    def compute_evidence(indices: np.ndarray) -> np.ndarray:
        cosines, neighbours = find_cosine_neighbours(
            embeddings[indices],
            reference_embeddings,
            _LABEL_NEIGHBOUR_COUNT,
            (duplicate_groups[indices], duplicate_groups[references]),
        )
        similarity = _compute_class_similarity(cosines, labels[references][neighbours], class_count)
        ridge = leave_one_out_scores[indices]
        return np.stack([ridge, np.maximum(ridge, 0) ** 2, similarity], -1)

    blocks = np.array_split(np.random.default_rng(0).permutation(sample_count), -(-sample_count // _LABEL_CHUNK_SIZE))
    weights = _fit_evidence_weights(compute_evidence(blocks[0]), labels[blocks[0]])
    probabilities = np.empty_like(leave_one_out_scores)
    for indices in blocks:
        probabilities[indices] = softmax(compute_evidence(indices) @ weights, 1)
    membership = coo_array((np.ones(sample_count, np.float32), (labels, np.arange(sample_count))))
    confusion = membership @ probabilities / membership.sum(1)[:, None]
    error_probabilities, alternatives = np.empty(sample_count), np.empty(sample_count, int)
    for indices in blocks:
        label_cells = np.arange(len(indices)), labels[indices]
        smoothed = np.cbrt(
            (probabilities[indices] @ (confusion + confusion.T)).astype(float) ** 2 * probabilities[indices]
        )
        label_probability = smoothed[label_cells] / smoothed.sum(1)
        mistake_probability = _PRIOR_LABEL_ERROR_RATE * (1 - label_probability) / (class_count - 1)
        error_probabilities[indices] = mistake_probability / (
            mistake_probability + (1 - _PRIOR_LABEL_ERROR_RATE) * label_probability
        )
        other_probabilities = probabilities[indices]
        other_probabilities[label_cells] = -1
        alternatives[indices] = other_probabilities.argmax(1)
    # There is no evidence about the only shape of a class.
    return np.where(np.bincount(labels)[labels] > 1, error_probabilities, 0), present_classes[alternatives]


def _compute_class_similarity(cosines: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the (shapes, classes) mean cosine with each class's nearest members, above that of the last neighbour."""
    min_cosines = np.where(cosines > -1, cosines, 1).min(1)
    totals, counts = np.zeros((len(cosines), class_count), np.float32), np.zeros((len(cosines), class_count), int)
    indices = np.arange(len(cosines))
    for cosine, label in zip(cosines.T, labels.T, strict=True):
        totals[indices, label] += np.maximum(cosine - min_cosines, 0) * (counts[indices, label] < _NEIGHBOURS_PER_CLASS)
        counts[indices, label] += 1
    return totals / _NEIGHBOURS_PER_CLASS


def _fit_evidence_weights(evidence: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit softmax weights to (shapes, classes, features) `evidence` by maximum likelihood under uniform label noise."""
    scales, indices = evidence.std((0, 1)) + 1e-6, np.arange(len(labels))
    scaled = (evidence / scales).astype(float)

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        probabilities = softmax(scaled @ weights, 1)
        clean_likelihood = (1 - _PRIOR_LABEL_ERROR_RATE) * probabilities[indices, labels]
        likelihood = clean_likelihood + _PRIOR_LABEL_ERROR_RATE / evidence.shape[1]
        gradient = (clean_likelihood / likelihood) @ (
            scaled[indices, labels] - np.einsum("nc,nck->nk", probabilities, scaled)
        )
        # The prior keeps the weights finite where the classes are separable.
        return -np.log(likelihood).sum() + weights @ weights / 20, weights / 10 - gradient

    return (minimize(compute_loss, np.full(len(scales), 0.5), jac=True, method="L-BFGS-B").x / scales).astype(
        np.float32
    )


_MIN_SHAPES_FOR_ANOMALIES = 10  # fewer give no reliable statistics
_MAX_ANOMALY_REFERENCES, _ANOMALY_NEIGHBOUR_COUNT = 8192, 3
_ANOMALY_CANDIDATE_FRACTION, _ANOMALY_CANDIDATE_BOUNDS = 0.05, (50, 400)
_MAX_ROTATED_DISTANCE_RATIO = 0.75  # a tilt reduces the distance to the neighbours to this fraction
# A shape with this similarity to its neighbours in its given pose is upright, even if other poses fit too.
_UPRIGHT_SIMILARITY, _UPRIGHT_SIMILARITY_UNWHITENED = 0.5, 0.7
# An outlier's similarity is this many deviations below the median, under this value, and this fraction of its class's.
_OUTLIER_STD_COUNT, _MAX_OUTLIER_SIMILARITY, _MAX_OUTLIER_CLASS_RATIO = 2.5, 0.45, 0.7
_MAX_CLASS_GROUND_FRACTION = 0.25  # if this fraction of a class has a wide base, it is part of the shape


@dataclass(frozen=True)
class Anomaly:
    """A rotated or isolated shape, or one with a ground plane. `score` only orders the findings."""

    sample_index: int
    score: float
    reason: str


def find_anomalies(dataset: IndexedDataset) -> Iterator[Anomaly]:
    """Yield the shapes that have a ground plane, have another up axis than similar shapes, or are outliers."""
    with_ground = _find_shapes_with_ground(dataset)
    yield from (Anomaly(index, 0.1, "it stands on a floor or a plate") for index in with_ground.tolist())
    embeddings, groups, labels = dataset.index.embeddings, dataset.duplicate_groups, dataset.table.labels
    distinct = np.unique(groups, return_index=True)[1]
    if len(distinct) < _MIN_SHAPES_FOR_ANOMALIES:
        return
    similarity = _compute_neighbour_similarity(
        embeddings, groups, np.random.default_rng(0).permutation(distinct)[:_MAX_ANOMALY_REFERENCES]
    )
    median = np.median(similarity)
    outlier_threshold = min(
        median - _OUTLIER_STD_COUNT * 1.48 * np.median(np.abs(similarity - median)), _MAX_OUTLIER_SIMILARITY
    )
    most_isolated = select_top_indices(
        -similarity, int(np.clip(_ANOMALY_CANDIDATE_FRACTION * len(groups), *_ANOMALY_CANDIDATE_BOUNDS))
    )
    retriever = ShapeRetriever(dataset.index, make_image_embedder(dataset.index))
    is_distinct = np.zeros(len(groups), bool)
    is_distinct[distinct] = True
    upright_threshold = (
        _UPRIGHT_SIMILARITY_UNWHITENED if len(groups) < MIN_SHAPES_FOR_WHITENING else _UPRIGHT_SIMILARITY
    )
    candidates = np.setdiff1d(most_isolated, with_ground).tolist()
    for index in progress.track_progress(candidates, "Trying other poses", len(candidates)):
        reference_mask = is_distinct & (groups != groups[index])
        comparison = retriever.compare_poses(dataset.index.read_geometries([index])[0], reference_mask)
        # A mug on its side may look like a lamp, so a labelled shape is compared with its own class.
        class_mask = reference_mask & (labels == labels[index])
        class_mask = (
            class_mask if labels[index] != NO_LABEL and class_mask.sum() >= _ANOMALY_NEIGHBOUR_COUNT else reference_mask
        )
        upright, upright_in_class, tilted = (
            np.sort(cosines)[-_ANOMALY_NEIGHBOUR_COUNT:].mean()
            for cosines in (
                comparison.upright[reference_mask],
                comparison.upright[class_mask],
                comparison.tilted[class_mask],
            )
        )
        if upright_in_class < upright_threshold and 1 - tilted < _MAX_ROTATED_DISTANCE_RATIO * (1 - upright):
            yield Anomaly(
                index, 0.05 + 0.2 * float(tilted - upright), "it is turned: similar shapes have a different up axis"
            )
        elif upright < min(
            outlier_threshold, _MAX_OUTLIER_CLASS_RATIO * np.median(similarity[labels == labels[index]])
        ):
            yield Anomaly(index, 0.05 * float(1 - upright), "it is unlike any other shape here")


def _compute_neighbour_similarity(
    embeddings: np.ndarray, duplicate_groups: np.ndarray, references: np.ndarray
) -> np.ndarray:
    """Return each shape's mean cosine with its nearest non-duplicates among the indices `references`."""
    return find_cosine_neighbours(
        embeddings, embeddings[references], _ANOMALY_NEIGHBOUR_COUNT, (duplicate_groups, duplicate_groups[references])
    )[0].mean(1)


def _find_shapes_with_ground(dataset: IndexedDataset) -> np.ndarray:
    has_ground, classes = dataset.index.ground_fractions > 0, dataset.table.labels + 1  # the unlabelled are one class
    class_fractions = (np.bincount(classes, has_ground) - 1) / np.maximum(np.bincount(classes) - 1, 1)
    return np.flatnonzero(has_ground & (class_fractions[classes] < _MAX_CLASS_GROUND_FRACTION))


MAX_REVIEW_SHAPES = 2000
_GROUP_VOTE_WEIGHT = 0.5  # of the labels of a group of duplicates, relative to classifier scores from 0 to 1
# Labels this likely to be wrong are listed. Some errors score lower, so the count is doubled.
_LIKELY_ERROR_PROBABILITY, _MIN_ERROR_PROBABILITY = 0.05, 0.002


@dataclass(frozen=True)
class Finding:
    """A problem that `audit` detected.

    Attributes:
        finding: copy, near_copy, label or odd.
        other: for a copy, the file that it copies.
        suggested: for a label, the more probable class; for duplicates with conflicting labels, the class of all.
        score: from 0 to 100, which orders the findings. For a label, it estimates the probability that it is wrong.
    """

    finding: str
    file: str
    other: str | None
    suggested: str | None
    score: float
    reason: str


def audit_dataset(run: StageRun, settings: AuditSettings) -> list[Finding]:
    """Return the findings, and write the page or table that `settings.out` names."""
    output_path = validate_output_path(run, settings.out, settings.force, (".html", ".csv"))
    dataset = IndexedDataset.open(run, settings)
    with threadpool_limits(run.threads):
        findings = collect_findings(dataset)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(finding.finding for finding in findings).items())
    progress.log_info(f"audit of {len(dataset.table):,} shapes: {counts or 'nothing found'}")
    if output_path is not None:
        _save_findings(output_path, run, dataset, findings)
    return findings


def collect_findings(dataset: IndexedDataset) -> list[Finding]:
    """Return all findings in descending order of score."""
    table, classes = dataset.table, dataset.shapes.info.classes
    duplicates = list(find_duplicates(dataset))
    groups = _group_duplicates((pair.sample_index, pair.original_index) for pair in duplicates)
    confirmed_labels = [cells.get(CONFIRMED_LABEL_COLUMN) for cells in ShapesReader(dataset.shapes.path).metadata]
    is_confirmed = np.array(
        [
            label != NO_LABEL and classes[label] == name
            for label, name in zip(table.labels, confirmed_labels, strict=True)
        ]
    )
    if is_confirmed.any():
        progress.log_info(
            f"not checking {is_confirmed.sum():,} labels that the column {CONFIRMED_LABEL_COLUMN} confirms"
        )
    resolved_labels = resolve_label_conflicts(dataset.index.embeddings, table.labels, groups, is_confirmed)
    consensus = {index: classes[label] for index, label in resolved_labels.items()}
    findings = [
        *_iter_duplicate_findings(dataset, duplicates, consensus),
        *_iter_label_findings(dataset, groups, consensus, is_confirmed),
        *(
            Finding("odd", table.names[anomaly.sample_index], None, None, anomaly.score, anomaly.reason)
            for anomaly in find_anomalies(dataset)
        ),
    ]
    findings.sort(key=lambda finding: -finding.score)
    return [replace(finding, score=round(100 * finding.score, 1)) for finding in findings]


def _group_duplicates(pairs: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """Map each shape of (duplicate, original) pairs to the sorted indices of its group. An original is earlier."""
    groups: dict[int, list[int]] = {}
    for index, original in sorted(pairs):
        groups[index] = groups.setdefault(original, [original])
        groups[index].append(index)
    return groups


def resolve_label_conflicts(
    embeddings: np.ndarray, labels: np.ndarray, groups: dict[int, list[int]], is_confirmed: np.ndarray
) -> dict[int, int]:
    """Return one class for all the members of each group of duplicates whose labels differ, by sample index.

    A confirmed label decides. Otherwise the members' labels vote, together with a classifier that is fitted without
    them: with them, it would only predict for each member the label of the other.
    """
    conflicts = [
        group for index, group in groups.items() if index == group[0] and len(set(labels[group]) - {NO_LABEL}) > 1
    ]
    if not conflicts:
        return {}
    class_count = labels.max() + 1
    references = np.setdiff1d(np.flatnonzero(labels != NO_LABEL), np.concatenate(conflicts))
    classifier = None
    if len(set(labels[references])) > 1:
        classifier = EmbeddingClassifier(
            embeddings[references], labels[references], class_count, _LABEL_NOISE_RIDGE_PENALTY
        )
    resolved_labels: dict[int, int] = {}
    for group in conflicts:
        confirmed = [index for index in group if is_confirmed[index]]
        voters = confirmed or [index for index in group if labels[index] != NO_LABEL]
        scores = _GROUP_VOTE_WEIGHT * np.bincount(labels[voters], minlength=class_count) / len(voters)
        if classifier and not confirmed:
            scores += classifier.compute_scores(embeddings[group]).mean(0)
        resolved_labels |= dict.fromkeys(group, int(scores.argmax()))
    return resolved_labels


def _iter_duplicate_findings(
    dataset: IndexedDataset, duplicates: list[DuplicatePair], consensus: dict[int, str]
) -> Iterator[Finding]:
    """Yield a finding for each duplicate. One that crosses a split or has a conflicting label scores higher."""
    table, classes = dataset.table, dataset.shapes.info.classes
    for duplicate in duplicates:
        pair, conflicts = [duplicate.sample_index, duplicate.original_index], []
        if len(set(splits := table.splits[pair])) > 1:
            conflicts.append(f"this one in {SPLITS[splits[0]]}, the other in {SPLITS[splits[1]]}")
        if len(set(labels := table.labels[pair]) - {NO_LABEL}) > 1:
            conflicts.append(f"this one labelled {classes[labels[0]]}, the other {classes[labels[1]]}")
        kind, score = ("copy", 1.0) if duplicate.is_exact else ("near_copy", 0.9)
        reason = "; ".join([duplicate.reason, *conflicts])
        yield Finding(
            kind,
            table.names[duplicate.sample_index],
            table.names[duplicate.original_index],
            consensus.get(duplicate.sample_index),
            score + 1e-6 * len(conflicts),
            reason,
        )


def _iter_label_findings(
    dataset: IndexedDataset, groups: dict[int, list[int]], consensus: dict[int, str], is_confirmed: np.ndarray
) -> Iterator[Finding]:
    """Yield the likely label errors, with one suggested class for all the members of a group of duplicates."""
    table, classes, suggestions = dataset.table, dataset.shapes.info.classes, dict(consensus)
    indices = np.flatnonzero(table.labels != NO_LABEL)
    probabilities, alternatives = estimate_label_errors(
        dataset.index.embeddings[indices], table.labels[indices], dataset.duplicate_groups[indices]
    )
    count = min(2 * np.sum(probabilities >= _LIKELY_ERROR_PROBABILITY), np.sum(probabilities >= _MIN_ERROR_PROBABILITY))
    for position in np.argsort(-probabilities)[:count]:
        index = int(indices[position])
        if index not in suggestions:
            suggestions |= dict.fromkeys(groups.get(index, [index]), classes[alternatives[position]])
        label, suggested = classes[table.labels[index]], suggestions[index]
        if suggested != label and not is_confirmed[index]:
            reason = f"labelled {label}, but more like {suggested}"
            yield Finding("label", table.names[index], None, suggested, float(probabilities[position]), reason)


def build_review_items(table: ShapeTable, classes: list[str], findings: list[Finding]) -> list[ReviewItem]:
    """Return one item for each shape or group of duplicates that has findings, in the order of its first finding."""
    indices = {name: index for index, name in enumerate(table.names)}
    groups = _group_duplicates((indices[finding.file], indices[finding.other]) for finding in findings if finding.other)
    items: dict[int, ReviewItem] = {}
    for finding in findings:
        index = indices[finding.file]
        group = groups.get(index, [index])
        item = items.setdefault(group[0], ReviewItem(group))
        item.suggested = item.suggested or finding.suggested
        item.keep_all |= finding.finding == "near_copy"
        item.findings.append((index, finding.finding.replace("_", " "), finding.reason))
    for item in items.values():
        labels = set(table.labels[item.sample_indices]) - {NO_LABEL}
        if len(item.sample_indices) > 1 and len(labels) == 1:
            item.suggested = item.suggested or classes[labels.pop()]
        # Propose to keep a held-out member, which leaves the evaluation data unchanged, or one with the right label.
        suggested_label = classes.index(item.suggested) if item.suggested else NO_LABEL
        item.sample_indices = sorted(
            item.sample_indices,
            key=lambda member: (-int(table.splits[member]), table.labels[member] != suggested_label),
        )
    return list(items.values())


def _save_findings(output_path: Path, run: StageRun, dataset: IndexedDataset, findings: list[Finding]) -> None:
    if output_path.suffix.lower() == ".csv":
        save_table(output_path, [[entry.name for entry in fields(Finding)], *map(astuple, findings)])
        return
    items = build_review_items(dataset.table, dataset.shapes.info.classes, findings)
    count = int(np.searchsorted(np.cumsum([len(item.sample_indices) for item in items]), MAX_REVIEW_SHAPES)) + 1
    if count < len(items):
        progress.log_info(
            f"the page shows the first {count:,} of {len(items):,} items; the printed output has them all"
        )
    save_review_page(run.store, dataset.shapes, items[:count], "Check these shapes", output_path)
