"""A linear SVM whose feature scaling and C are chosen by cross-validation on the training set.

It is one-vs-rest with the squared hinge loss, as in LIBLINEAR (Fan et al., 2008). Classes are solved together by matrix
multiplication and warm-started across values of C, which is about ten times as fast as scikit-learn's LinearSVC.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedKFold

from v2gcli import progress
from v2gcli.errors import InputError

# Scaled features have a mean squared length of 1, so that one range of C suits every encoder.
SVM_COSTS = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0)
SVM_SCALINGS = ("centred", "standardised")
SVM_FOLD_COUNT = 3
# Upper bounds on the subsample that selects the scaling and C.
MAX_SELECTION_CLASSES, MAX_SELECTION_SAMPLES = 64, 10_000

_CLASS_CHUNK_SIZE = 64
# The solver stops when the estimated remaining decrease is this fraction of the objective.
_SVM_TOLERANCE, _MAX_SVM_ITERATIONS = 3e-3, 500


@dataclass(frozen=True)
class FeatureScaler:
    """Centres and scales features, and appends a constant 1 for the bias."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, scaling: str) -> "FeatureScaler":
        mean, deviations = features.mean(0, dtype=np.float64), features.std(0, dtype=np.float64)
        scale = np.where(deviations > 0, deviations, 1.0) if scaling == "standardised" else np.ones(len(mean))
        return cls(mean.astype(np.float32), (scale * (np.linalg.norm(deviations / scale) or 1.0)).astype(np.float32))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return np.pad((features.astype(np.float32) - self.mean) / self.scale, [(0, 0), (0, 1)], constant_values=1)


@dataclass(frozen=True)
class LinearSvm:
    """A fitted SVM. `weights` is (channels + 1, classes), with a column for each label in `classes`."""

    scaling: str
    cost: float
    scaler: FeatureScaler
    classes: np.ndarray
    weights: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        blocks = np.array_split(features, 1 + len(features) // 4096)
        return np.concatenate([self.classes[(self.scaler(block) @ self.weights).argmax(1)] for block in blocks])


class _SvmProblem:
    """Training features rotated to their principal axes, where one diagonal preconditioner suits every class."""

    def __init__(self, features: np.ndarray, labels: np.ndarray, scaling: str) -> None:
        self.scaling, self.scaler, self.labels = scaling, FeatureScaler.fit(features, scaling), labels
        self.classes, scaled = np.unique(labels), self.scaler(features)
        self.eigenvalues, self.axes = _compute_gram_eigenvectors(scaled)
        self.examples = scaled @ self.axes
        self.weights = np.zeros((len(self.classes), len(self.eigenvalues)), np.float32)

    def solve_for_cost(self, cost: float) -> LinearSvm:
        """Fit with C = `cost`, warm-started from the previous solution."""
        for start in range(0, len(self.classes), _CLASS_CHUNK_SIZE):
            class_slice = slice(start, start + _CLASS_CHUNK_SIZE)
            signs = np.where(self.classes[class_slice, None] == self.labels, np.float32(1), np.float32(-1))
            self._minimise_hinge_loss(self.weights[class_slice], signs, cost)
        return LinearSvm(self.scaling, cost, self.scaler, self.classes, self.axes @ self.weights.T)

    def _minimise_hinge_loss(self, weights: np.ndarray, signs: np.ndarray, cost: float) -> None:
        """Minimise |w|^2 / 2 + C sum max(0, 1 - y w.x)^2 for each row of `weights`, in place, by conjugate gradient."""
        slack = 1 - signs * (weights @ self.examples.T)
        direction, last_gradient, last_decrement = np.zeros_like(weights), np.zeros_like(weights), np.inf
        for _ in range(_MAX_SVM_ITERATIONS):
            hinge = np.maximum(slack, 0)
            gradient = weights - 2 * cost * ((hinge * signs) @ self.examples)
            within_margin = np.count_nonzero(hinge) / hinge.size
            descent = -gradient / (1 + np.float32(2 * cost * within_margin) * self.eigenvalues)
            decrement = -_compute_row_dot_products(descent, gradient)
            objective = _compute_row_dot_products(weights, weights) / 2 + cost * _compute_row_dot_products(hinge, hinge)
            if decrement.sum() <= _SVM_TOLERANCE * objective.sum():
                return
            # The Polak-Ribiere coefficient, clamped at zero to restart.
            beta = np.maximum(decrement + _compute_row_dot_products(descent, last_gradient), 0) / last_decrement
            direction, last_gradient, last_decrement = descent + beta * direction, gradient, decrement + 1e-30
            margin_derivatives = signs * (direction @ self.examples.T)
            weights += _search_step_size(weights, direction, slack, margin_derivatives, cost) * direction


def _compute_gram_eigenvectors(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues and (channels, axes) eigenvectors of X'X, using XX' if that is smaller."""
    if len(features) >= features.shape[1]:
        eigenvalues, axes = np.linalg.eigh((features.T @ features).astype(np.float64))
    else:
        features64 = features.astype(np.float64)
        eigenvalues, left_vectors = np.linalg.eigh(features64 @ features64.T)
        keep_mask = eigenvalues > 1e-10 * eigenvalues[-1]
        eigenvalues, axes = (
            eigenvalues[keep_mask],
            features64.T @ left_vectors[:, keep_mask] / np.sqrt(eigenvalues[keep_mask]),
        )
    return eigenvalues.clip(0).astype(np.float32), axes.astype(np.float32)


def _search_step_size(
    weights: np.ndarray, direction: np.ndarray, slack: np.ndarray, margin_derivatives: np.ndarray, cost: float
) -> np.ndarray:
    """Return (classes, 1) step sizes along `direction` by Newton's method, and update `slack` in place."""
    step, weight_dot, squared_norm = (
        np.float32(0),
        _compute_row_dot_products(weights, direction),
        _compute_row_dot_products(direction, direction) + 1e-30,
    )
    for _ in range(3):
        active = margin_derivatives * (slack > 0)
        slope = weight_dot + step * squared_norm - 2 * cost * _compute_row_dot_products(active, slack)
        newton_step = -slope / (squared_norm + 2 * cost * _compute_row_dot_products(active, active))
        slack -= newton_step * margin_derivatives
        step = step + newton_step
    return np.asarray(step)


def _compute_row_dot_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.vecdot(a, b)[:, None]


def fit_svm(features: np.ndarray, labels: np.ndarray) -> LinearSvm:
    """Select the scaling and C by cross-validation, then fit on all samples.

    Args:
        features: (samples, channels).
        labels: (samples,) non-negative integers.
    """
    folds = _split_stratified_folds(labels)
    correct_counts = {(scaling, cost): 0 for scaling in SVM_SCALINGS for cost in SVM_COSTS}
    with progress.open_progress_bar("Fitting the SVM", len(SVM_SCALINGS) * len(folds) + 1) as advance:
        for scaling in SVM_SCALINGS:
            for train, validation in folds:
                problem = _SvmProblem(features[train], labels[train], scaling)
                for cost in SVM_COSTS:
                    correct_counts[scaling, cost] += int(
                        np.sum(problem.solve_for_cost(cost).predict(features[validation]) == labels[validation])
                    )
                advance(1)
        scaling, cost = max(correct_counts, key=correct_counts.__getitem__)
        svm = _SvmProblem(features, labels, scaling).solve_for_cost(cost)
        advance(1)
    return svm


def _split_stratified_folds(labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (train, validation) indices per fold, omitting classes with fewer than SVM_FOLD_COUNT samples."""
    rng, counts = np.random.default_rng(0), np.bincount(labels)
    classes = rng.permutation(np.flatnonzero(counts >= SVM_FOLD_COUNT))[:MAX_SELECTION_CLASSES]
    if len(classes) < 2:
        raise InputError(f"choosing the SVM's C needs two classes with {SVM_FOLD_COUNT} or more training shapes each")
    fraction = min(1, MAX_SELECTION_SAMPLES / counts[classes].sum())
    class_indices = (rng.permutation(np.flatnonzero(labels == label)) for label in classes)
    sample_indices = np.sort(
        np.concatenate([indices[: max(SVM_FOLD_COUNT, int(fraction * len(indices)))] for indices in class_indices])
    )
    splits = StratifiedKFold(SVM_FOLD_COUNT, shuffle=True, random_state=0).split(sample_indices, labels[sample_indices])
    return [(sample_indices[train], sample_indices[validation]) for train, validation in splits]
