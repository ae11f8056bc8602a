"""Closed-form post-training of a classifier: temperature scaling, OOD detection and refitting the output layer."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.models.ood_detection import OodDetector

_LOGIT_ADJUSTMENT_SCALE = 0.4
# The fraction of in-distribution samples below each threshold.
_OOD_THRESHOLD_QUANTILES = np.array([0.55, 0.95])
_OOD_FEATURE_DIM = 128


def fit_inverse_temperature(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> float:
    """Return the scale of held-out (samples, classes) `logits` that maximises the likelihood of `labels`.

    The labels' `smoothing` is at least 1 / samples (Platt, 1999), so that separable logits give a finite factor.
    """
    smoothing = max(smoothing, 1 / len(labels))

    def compute_loss(log_scale: float) -> float:
        return float(functional.cross_entropy(math.exp(log_scale) * logits, labels, label_smoothing=smoothing))

    return math.exp(minimize_scalar(compute_loss, bounds=(-3, 5), method="bounded").x)


def fit_ensemble_weight(student_logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> float:
    """Return the teacher's weight, from 0 to 1, in a mean of calibrated, held-out (samples, classes) logits.

    It is the posterior mean under a uniform prior, so it stays near a half unless the samples favour one network.
    """
    weights = torch.linspace(0, 1, 21)
    losses = []
    for weight in weights.tolist():
        logits = student_logits.lerp(teacher_logits, weight)
        losses.append(functional.cross_entropy(logits * fit_inverse_temperature(logits, labels), labels).item())
    return round(float((-len(labels) * torch.tensor(losses)).softmax(0) @ weights), 3)


def fit_ood_detector(
    hidden: np.ndarray, labels: np.ndarray, simulated_scan_features: np.ndarray, held_out: np.ndarray
) -> OodDetector:
    """Fit a k-NN detector in a space that is whitened by the within-class covariance.

    Args:
        hidden: (samples, channels) hidden features of training samples.
        labels: (samples,) their classes.
        simulated_scan_features: (scans, channels) features of simulated scans of them, which join the feature bank.
        held_out: (held-out samples, channels) in-distribution features, which determine the thresholds.
    """
    centre, class_means = hidden.mean(0), np.zeros((labels.max() + 1, hidden.shape[1]))
    np.add.at(class_means, labels, hidden / np.bincount(labels)[labels, None])
    variances, axes = np.linalg.eigh(np.cov((hidden - class_means[labels]).T))
    whitening = axes / np.sqrt(variances.clip(0) + variances.mean() + 1e-12)
    principal_axes = np.linalg.eigh(np.cov(((hidden - centre) @ whitening).T))[1][
        :, -min(_OOD_FEATURE_DIM, len(hidden)) :
    ]
    detector = OodDetector(centre, (whitening @ principal_axes).astype(np.float32), np.empty(0), np.empty(0))
    detector = detector.add_features(hidden, simulated_scan_features)
    # As in conformal prediction, the quantiles are corrected for the finite sample size.
    quantiles = np.minimum(_OOD_THRESHOLD_QUANTILES * (1 + 1 / len(held_out)), 1)
    return replace(detector, limits=np.quantile(detector.compute_knn_distances(held_out), quantiles).astype(np.float32))


@torch.no_grad()
def refit_output_layer(layer: nn.Linear, hidden: Tensor, targets: Tensor, penalty: float) -> None:
    """Average `layer`, in place, with a ridge regression that is rescaled to the same logit margin.

    Training sees only augmented samples, and cross-entropy vanishes on correct ones. A regression on clean samples
    makes different errors, so the average is more accurate than the trained layer.

    Args:
        hidden: (samples, channels) inputs of `layer`.
        targets: (samples, classes) soft labels.
        penalty: the ridge penalty.
    """
    centre = hidden.mean(0)
    features, centred_targets = (
        functional.normalize(hidden - centre).double(),
        targets.double() - targets.double().mean(1, True),
    )
    gram = features.T @ features + penalty * torch.eye(features.shape[1], device=features.device)
    weights = torch.linalg.solve(gram, features.T @ centred_targets).float()
    trained_margin, fitted_margin = (
        _compute_mean_logit_margin(logits) for logits in (layer(hidden), (hidden - centre) @ weights)
    )
    if fitted_margin > 0:
        weights = weights.T * trained_margin / fitted_margin
        layer.weight.lerp_(weights, 0.5)
        layer.bias.lerp_(-weights @ centre, 0.5)


@torch.no_grad()
def apply_logit_adjustment(layer: nn.Linear, labelled_counts: Tensor, pseudo_label_counts: Tensor) -> None:
    """Remove the bias towards classes that pseudo-labels made more frequent (Menon et al., 2021).

    Both counts are (classes,). Label smoothing shrinks logits, so only _LOGIT_ADJUSTMENT_SCALE of it is applied.
    """
    layer.bias.sub_(_LOGIT_ADJUSTMENT_SCALE * torch.log1p(pseudo_label_counts / labelled_counts.clamp(min=1)))


def _compute_mean_logit_margin(logits: Tensor) -> Tensor:
    return (logits.amax(1) - logits.mean(1)).mean()
