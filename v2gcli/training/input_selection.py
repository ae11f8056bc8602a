"""Selection of a classifier's inputs by leave-one-out ridge regression on the packaged encoder's frozen embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.datasets.splits import sample_balanced_indices
from v2gcli.geometry.frames import HEADING_FLIP_ROTATIONS, compute_heading_axes
from v2gcli.geometry.measurements import SIZE, get_batch_measurements
from v2gcli.models.measurement_features import build_input_features, compute_regularised_std
from v2gcli.models.pretrained import PACKAGED_SIZE, PACKAGED_STUDENT, PACKAGED_WEIGHTS
from v2gcli.models.students.registry import build_encoder
from v2gcli.models.torch_utils import load_weights, use_seed
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.training.calibration import fit_inverse_temperature
from v2gcli.training.data import RecordReader, build_measurement_specs, convert_to_batch
from v2gcli.training.runs import select_training_indices
from v2gcli.training.runtime import Runtime

HEADING = "heading"
_MAX_SAMPLES, _MAX_POINTS, _BATCH_SIZE = 768, 1024, 32
_RIDGE_PENALTY = 0.3
# A clear gain lowers the cross-entropy by this fraction, by this many nats, and by this many standard errors.
_MIN_RELATIVE_GAIN, _MIN_ABSOLUTE_GAIN, _MIN_STANDARD_ERRORS = 0.05, 0.02, 2.5
# A wrong choice of heading alignment costs little: it needs no more of a query than its shape.
_MIN_HEADING_STANDARD_ERRORS = 2.0


def select_inputs(shapes: Artifact, candidates: Sequence[str], required: Sequence[str], threads: int) -> list[str]:
    """Return the `candidates` that each give a clear gain over the earlier ones, on a sample of the training labels.

    It runs on the CPU, so that every device and every process of a run makes the same choice.

    Args:
        candidates: HEADING (alignment about the up axis), SIZE, or attributes that all of `shapes` have.
        required: the inputs that the classifier has in any case.
    """
    records = RecordReader(shapes.path, build_measurement_specs(shapes.path))
    indices = select_training_indices(shapes, needs_labels=True)
    table = records.table.select_samples(indices)
    indices = indices[sample_balanced_indices(table.digests, table.labels, _MAX_SAMPLES, seed=0)]
    batch = convert_to_batch(records[indices])
    labels, measurements = batch["labels"], get_batch_measurements(batch)
    point_indices = np.random.default_rng(0).permutation(shapes.info.points)[:_MAX_POINTS]
    points = torch.from_numpy(arrays.read_rows(shapes.path, "points", indices)[:, point_indices])

    def encode_input(name: str, measurements: Tensor) -> Tensor:
        features = build_input_features(name)
        features.fit_quantiles(points, measurements)
        return features(points, measurements)

    with Runtime.open_context("cpu", "float32", threads), use_seed(0), torch.no_grad():
        embeddings, is_aligned = _encode_in_best_heading(points, labels, HEADING in candidates)
        selected = [HEADING] if is_aligned else []
        inputs = [embeddings, *(encode_input(name, measurements) for name in required)]
        for name in (name for name in candidates if name != HEADING):
            # The size features also give the proportions, which are a property of the shape.
            scale_free = [encode_input(SIZE, torch.ones_like(measurements))] if name == SIZE else []
            features = encode_input(name, measurements)
            baseline_losses = compute_leave_one_out_losses([*inputs, *scale_free], labels)
            if is_clear_gain(baseline_losses, compute_leave_one_out_losses([*inputs, features], labels)):
                selected.append(name)
                inputs.append(features)
    return selected


def _encode_in_best_heading(points: Tensor, labels: Tensor, may_align: bool) -> tuple[Tensor, bool]:
    """Return the (samples, channels) embeddings, and whether they are those of the heading-aligned `points`."""
    encoder = build_encoder(PACKAGED_STUDENT, {"size": PACKAGED_SIZE}, segmentation=False).eval()
    load_weights(encoder, PACKAGED_WEIGHTS)

    def encode_clouds(clouds: Tensor) -> Tensor:
        return torch.cat([encoder(chunk).global_embedding for chunk in clouds.split(_BATCH_SIZE)])

    embeddings = encode_clouds(points)
    if not may_align:
        return embeddings, False
    losses, aligned_points = compute_leave_one_out_losses([embeddings], labels), points @ compute_heading_axes(points)
    aligned = encode_clouds(aligned_points)
    if compute_leave_one_out_losses([aligned], labels).mean() >= losses.mean():  # the stored heading is informative
        return embeddings, False
    aligned = (aligned + encode_clouds(aligned_points @ torch.from_numpy(HEADING_FLIP_ROTATIONS[1]))) / 2
    is_better = is_clear_gain(losses, compute_leave_one_out_losses([aligned], labels), _MIN_HEADING_STANDARD_ERRORS)
    return aligned if is_better else embeddings, is_better


def compute_leave_one_out_losses(feature_groups: Sequence[Tensor], labels: Tensor) -> Tensor:
    """Return each sample's cross-entropy, at the best temperature, under a ridge regression on all the others.

    Args:
        feature_groups: (samples, channels) tensors, which are concatenated and standardised.
        labels: (samples,).
    """
    inputs = torch.cat([*feature_groups], 1)
    inputs = ((inputs - inputs.mean(0)) / compute_regularised_std(inputs)).double()
    kernel = inputs @ inputs.T
    kernel = kernel / kernel.diagonal().mean().clamp(min=1e-9) + 1  # the constant fits the bias
    inverse = torch.linalg.inv(kernel + _RIDGE_PENALTY * torch.eye(len(kernel)))
    targets = functional.one_hot(labels).double()
    scores = (targets - inverse @ targets / inverse.diagonal()[:, None]).float()
    return functional.cross_entropy(scores * fit_inverse_temperature(scores, labels), labels, reduction="none")


def is_clear_gain(baseline_losses: Tensor, losses: Tensor, min_standard_errors: float = _MIN_STANDARD_ERRORS) -> bool:
    """Compare the (samples,) losses of the same samples, pair by pair."""
    gains = baseline_losses - losses
    noise = min_standard_errors * float(gains.std()) / len(gains) ** 0.5
    return float(gains.mean()) > max(_MIN_RELATIVE_GAIN * float(baseline_losses.mean()), _MIN_ABSOLUTE_GAIN, noise)
