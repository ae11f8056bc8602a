"""Fitting a probe teacher's head in closed form, in time and memory linear in the sample and class counts."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli import progress
from v2gcli.models.measurement_features import regularise_std
from v2gcli.models.teachers.probe import POOLED_GRID_SIZE, KernelRidgeHead, PcaProjection, compute_gaussian_kernel
from v2gcli.models.torch_utils import use_seed
from v2gcli.rendering.density_projection import PROJECTION_POSE_COUNT
from v2gcli.training.calibration import fit_inverse_temperature

MAX_STATISTICS_SAMPLES = 3072
_MAX_CALIBRATION_SAMPLES = 4096
_PROBE_CHUNK_SIZE = 1024
_KERNEL_JITTER = 1e-4  # keeps the landmarks' kernel invertible if some are duplicates


def fit_embedding_projections(
    head: KernelRidgeHead, features: Tensor, density_features: Tensor | None = None, *, views: bool = True
) -> None:
    """Fit the standardisation and the PCA projections of `head`, in place. This needs no labels.

    Args:
        features: (samples, views, channels) backbone features.
        density_features: (samples, projections, channels), if the head uses density projections.
        views: also fit the projection of per-view embeddings, not only that of global ones.
    """
    features = features.float()
    head.centre.copy_(features.mean(0))
    middle_variances, top_variances = (features - head.centre).square().mean(0).split(head.group_channels, 1)
    head.spread.copy_(
        torch.cat(
            [
                _compute_regularised_std(_average_variances_per_channel(middle_variances)),
                _compute_regularised_std(top_variances),
            ],
            1,
        )
    )
    head.maximum_centre.copy_(head.standardise_features(features)[0].amax(1).mean(0))
    if density_features is not None:
        head.xray_centre.copy_(density_features.float().mean(0))
        pose_variances = (density_features - head.xray_centre).square().mean(0).chunk(PROJECTION_POSE_COUNT)
        head.xray_spread.copy_(
            torch.cat(
                [_compute_regularised_std(_average_variances_per_channel(variances)) for variances in pose_variances]
            )
        )
    _fit_pca_projection(head.shape_projection, head.compute_global_vectors(features, density_features))
    if views:
        _fit_pca_projection(
            head.view_projection, head.compute_view_vectors(features[: MAX_STATISTICS_SAMPLES // 3]).flatten(0, 1)
        )


def _average_variances_per_channel(variances: Tensor) -> Tensor:
    """Share each channel's variance across images and grid cells, so that mostly empty cells are not amplified."""
    return (
        variances.unflatten(1, (-1, POOLED_GRID_SIZE**2))
        .mean((0, 2))
        .repeat_interleave(POOLED_GRID_SIZE**2)
        .expand_as(variances)
    )


def _compute_regularised_std(variances: Tensor) -> Tensor:
    return regularise_std(variances.sqrt())


def _fit_pca_projection(projection: PcaProjection, vectors: Tensor) -> None:
    projection.centre.copy_(vectors.mean(0))
    rank = min(*vectors.shape, projection.basis.shape[1])
    with use_seed(0, vectors.device):
        _, singular_values, axes = torch.svd_lowrank(vectors - projection.centre, rank, niter=2)
    projection.basis[:, :rank] = axes * (singular_values > 1e-4 * singular_values[0])


class KernelRidge:
    """Kernel ridge regression on Nyström features, with targets one_hot(label) - 1 / num_classes.

    Args:
        teacher_embeddings: (samples, channels).
        true_labels: (samples,).
        landmarks: (landmarks, channels) embeddings that span the kernel.
    """

    def __init__(
        self, teacher_embeddings: Tensor, true_labels: Tensor, num_classes: int, landmarks: Tensor, penalty: float
    ) -> None:
        identity = torch.eye(len(landmarks), dtype=torch.float64, device=teacher_embeddings.device)
        cholesky_factor = torch.linalg.cholesky(
            compute_gaussian_kernel(landmarks, landmarks).double() + _KERNEL_JITTER * identity
        )
        self._landmarks = landmarks
        self._whitening = torch.linalg.solve_triangular(cholesky_factor, identity, upper=False).T.float()
        gram, moments = penalty * identity, identity.new_zeros(num_classes, len(landmarks))
        for chunk in _split_into_chunks(len(true_labels)):
            features = compute_gaussian_kernel(teacher_embeddings[chunk], landmarks) @ self._whitening
            gram += features.T @ features
            moments.index_add_(0, true_labels[chunk], features.double())
        factor = torch.linalg.cholesky(gram)
        self._factor = factor.float()
        self._weights = torch.cholesky_solve((moments - moments.mean(0)).T, factor).float()
        self.coefficients = self._whitening @ self._weights

    def predict_scores(self, teacher_embeddings: Tensor) -> Tensor:
        return compute_gaussian_kernel(teacher_embeddings, self._landmarks) @ self.coefficients

    def predict_leave_one_out(self, teacher_embeddings: Tensor, true_labels: Tensor) -> Tensor:
        """Return the (samples, classes) scores that fitted samples would each get from a fit without that sample."""
        num_classes = self.coefficients.shape[1]
        features = compute_gaussian_kernel(teacher_embeddings, self._landmarks) @ self._whitening
        targets = functional.one_hot(true_labels, num_classes) - 1 / num_classes
        leverages = torch.linalg.solve_triangular(self._factor, features.T, upper=False).square().sum(0)
        return targets - (targets - features @ self._weights) / (1 - leverages[:, None]).clamp(min=1e-4)


def _split_into_chunks(count: int) -> list[np.ndarray]:
    return np.array_split(np.arange(count), -(-count // _PROBE_CHUNK_SIZE))


def fit_kernel_ridge_classifier(
    head: KernelRidgeHead,
    load_features: Callable[[np.ndarray], Sequence[Tensor]],
    labels: np.ndarray,
    landmarks: np.ndarray,
    penalty: float,
) -> float:
    """Fit the classifier of `head`, scaled so that its leave-one-out scores are calibrated.

    Args:
        load_features: returns the head's inputs for indices into `labels`.
        landmarks: indices into `labels` of the samples that span the kernel. With all, the regression is exact.

    Returns:
        The leave-one-out accuracy, as a fraction.
    """
    chunks = _split_into_chunks(len(labels))
    tracked_chunks = progress.track_progress(chunks, "Fitting the probe", len(chunks))
    embeddings = torch.cat(
        [head.shape_projection(head.compute_global_vectors(*load_features(chunk))) for chunk in tracked_chunks]
    )
    true_labels, num_classes = torch.from_numpy(labels).long().to(embeddings.device), head.coefficients.shape[1]
    ridge, accuracy = fit_calibrated_ridge(embeddings, true_labels, num_classes, landmarks, penalty)
    head.landmarks.copy_(embeddings[landmarks])
    head.coefficients.copy_(ridge.coefficients)
    return accuracy


def fit_calibrated_ridge(
    embeddings: Tensor, labels: Tensor, num_classes: int, landmarks: np.ndarray, penalty: float
) -> tuple[KernelRidge, float]:
    """Fit a `KernelRidge` whose scores are calibrated logits, and return it with its leave-one-out accuracy.

    Args:
        embeddings: (samples, channels), of at most unit length.
        labels: (samples,).
        landmarks: indices of the samples that span the kernel.
    """
    ridge = KernelRidge(embeddings, labels, num_classes, embeddings[landmarks], penalty)
    # A landmark keeps its kernel column when it is left out, so other samples are preferred.
    non_landmarks = np.setdiff1d(np.arange(len(labels)), landmarks)
    candidates = non_landmarks if len(non_landmarks) > len(landmarks) / 4 else np.arange(len(labels))
    indices = np.random.default_rng(0).permutation(candidates)[:_MAX_CALIBRATION_SAMPLES]
    scores = ridge.predict_leave_one_out(embeddings[indices], labels[indices])
    ridge.coefficients = ridge.coefficients * fit_inverse_temperature(scores, labels[indices])
    return ridge, float((scores.argmax(1) == labels[indices]).float().mean())
