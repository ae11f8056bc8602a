"""The closed-form classifier on a frozen, pretrained encoder, which fine-tuning starts from and must not fall below."""

from copy import deepcopy

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.geometry.measurements import get_batch_measurements
from v2gcli.models.measurement_features import compute_regularised_std
from v2gcli.models.network import ClassificationHead
from v2gcli.models.torch_utils import use_seed
from v2gcli.ops.backend import disable_autocast
from v2gcli.structures.batch import PointBatch
from v2gcli.training.calibration import fit_inverse_temperature
from v2gcli.training.data import CLASSIFIER_COLUMNS, TrainingSet, convert_to_batch
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.model_wrapper import StudentWrapper
from v2gcli.training.post_training import CalibrationSet
from v2gcli.training.probe import fit_calibrated_ridge
from v2gcli.training.pseudo_labels import EnsembleMemberOutput
from v2gcli.training.runtime import Runtime
from v2gcli.training.scoring import classify_samples, map_batches
from v2gcli.training.tasks import build_soft_targets
from v2gcli.transforms.scan_simulation import ScanSimulation

_SCAN_STRENGTH, _SCAN_WEIGHT, _MAX_SCANS = 3.0, 0.3, 2048
# In standard deviations. Most hidden units then start active, so the head starts almost linear.
_HIDDEN_BIAS = 1.0
_KERNEL_PENALTY, _MAX_LANDMARKS = 0.03, 3072


class ClosedFormClassifier:
    """Encodes `dataset` once, and fits the student's head to it by ridge regression.

    Args:
        student: a classifier whose encoder is pretrained. Its head is overwritten.
        train_config: gives `head_penalty`, `smoothing` and `scans`.
    """

    def __init__(
        self, student: StudentWrapper, dataset: TrainingSet, train_config: TrainConfig, runtime: Runtime
    ) -> None:
        self._student, self._dataset, self._config, self._runtime = student, dataset, train_config, runtime
        self._indices = np.concatenate([dataset.labelled_indices, dataset.unlabelled_indices])
        self._labels = runtime.move_to_device(convert_to_batch(dataset.read_columns(self._indices, "labels")))["labels"]
        student.network.to(runtime.device).eval()
        self._inputs = self._encode_samples(self._indices, 0.0, "Encoding shapes")
        scan_count = _MAX_SCANS if train_config.scans else 0
        self._scan_indices = np.random.default_rng(0).permutation(self._indices)[:scan_count]
        self._scan_inputs = self._inputs[:0]
        if scan_count:
            self._scan_inputs = self._encode_samples(self._scan_indices, _SCAN_STRENGTH, "Encoding simulated scans")
        self._state: dict[str, Tensor] = {}

    def predict_unlabelled(self) -> EnsembleMemberOutput:
        """Return the frozen encoder's vote on pseudo-labels, from a kernel ridge regression on the labelled samples."""
        features = functional.normalize((self._inputs - self._inputs.mean(0)) / compute_regularised_std(self._inputs))
        count, num_classes = len(self._dataset.labelled_indices), len(self._student.model_config.classes)
        landmarks = np.random.default_rng(0).permutation(count)[:_MAX_LANDMARKS]
        ridge, _ = fit_calibrated_ridge(features[:count], self._labels[:count], num_classes, landmarks, _KERNEL_PENALTY)
        return EnsembleMemberOutput(features, ridge.predict_scores(features[count:]))

    def fit_head(self, data_loader: PointCloudLoader) -> None:
        """Fit the head to the labels and to the pseudo-labels that `data_loader` has, and keep a copy of the result."""
        network = self._student.network
        batch = {"labels": self._labels, "indices": torch.from_numpy(self._indices).to(self._labels.device)}
        targets = build_soft_targets(data_loader.add_pseudo_labels(batch), len(self._student.model_config.classes))
        weights = torch.cat([targets.sum(1), _SCAN_WEIGHT * targets[self._scan_indices].sum(1)])
        inputs, targets = (
            torch.cat([self._inputs, self._scan_inputs]),
            torch.cat([targets, targets[self._scan_indices]]),
        )
        with use_seed(0):
            fit_classification_head(network.class_head, inputs, targets, weights, self._config)
        self._state = deepcopy(network.state_dict())

    def restore_if_better(self, calibration_set: CalibrationSet) -> bool:
        """Restore the closed-form weights if their held-out loss is below the fine-tuned ones', and say whether."""
        network = self._student.network
        fine_tuned_state, fine_tuned_loss = deepcopy(network.state_dict()), self._compute_loss(calibration_set)
        network.load_state_dict(self._state)
        is_better = self._compute_loss(calibration_set) < fine_tuned_loss
        if not is_better:
            network.load_state_dict(fine_tuned_state)
        return is_better

    def _compute_loss(self, calibration_set: CalibrationSet) -> float:
        """The cross-entropy at the best temperature, over the samples and, if scans are trained on, scans of them."""
        transforms = [None, ScanSimulation(_SCAN_STRENGTH)] if self._config.scans else [None]
        with use_seed(0, self._runtime.device):
            outputs = [
                classify_samples(self._student, *calibration_set.shapes, self._runtime, "Validating", transform)
                for transform in transforms
            ]
        logits = torch.cat([output.logits for output in outputs])
        labels = torch.from_numpy(calibration_set.labels).long().to(logits.device).repeat(len(outputs))
        return float(functional.cross_entropy(logits * fit_inverse_temperature(logits, labels), labels))

    def _encode_samples(self, indices: np.ndarray, scan_strength: float, title: str) -> Tensor:
        """Return the head's (samples, channels) inputs."""
        network, runtime = self._student.network, self._runtime

        def encode_batch(batch: PointBatch) -> np.ndarray:
            with disable_autocast(batch["points"]):
                batch = ScanSimulation(scan_strength)(batch)
            points, measurements = batch["points"], get_batch_measurements(batch)
            inputs = network.class_head.join_inputs(network.embed_points(points), points, measurements)
            return inputs.float().cpu().numpy()

        with use_seed(0, runtime.device):
            inputs = map_batches(
                encode_batch,
                lambda chunk: self._dataset.read_columns(chunk, *CLASSIFIER_COLUMNS),
                indices,
                self._student.batch_size,
                runtime,
                title,
            )
        return torch.from_numpy(inputs).to(runtime.device)


@torch.no_grad()
def fit_classification_head(
    head: ClassificationHead, inputs: Tensor, targets: Tensor, weights: Tensor, train_config: TrainConfig
) -> None:
    """Set every parameter of `head`, in place.

    The hidden layer becomes a random rotation of the standardised inputs' principal components, so that dropout
    removes no component whole. The output layer is a ridge regression, scaled to suit the smoothed cross-entropy.

    Args:
        inputs: (samples, channels), as `head.join_inputs` gives them.
        targets: (samples, classes) soft labels.
        weights: (samples,) weights of the squared errors.
        train_config: gives `head_penalty` and `smoothing`.
    """
    linear, norm = head.hidden_linear, head.hidden_norm
    assert norm.running_mean is not None and norm.running_var is not None
    std = compute_regularised_std(inputs)
    standardised = (inputs - inputs.mean(0)) / std
    axes = torch.linalg.eigh(standardised.T @ standardised)[1][:, -linear.out_features :]
    rotation = torch.linalg.qr(torch.randn(linear.out_features, axes.shape[1]))[0].to(axes.device)
    weight = rotation @ axes.T / std
    # BatchNorm cancels this scale, which sets how far an optimiser step moves the layer.
    linear.weight.copy_(weight * linear.weight.norm() / weight.norm())
    variance, mean = torch.var_mean(linear(inputs), 0)
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
    norm.weight.copy_(((variance + norm.eps) / (variance.mean() + norm.eps)).sqrt())
    norm.bias.fill_(_HIDDEN_BIAS)

    hidden, fractions = norm.eval()(linear(inputs)).relu().double(), (weights / weights.sum()).double()
    hidden_mean, target_mean = fractions @ hidden, fractions @ targets.double()
    hidden = hidden - hidden_mean
    gram = hidden.T @ (fractions[:, None] * hidden)
    penalty = train_config.head_penalty * gram.trace() / weights.sum() + 1e-9
    gram.diagonal().add_(penalty)
    coefficients = torch.linalg.solve(gram, hidden.T @ (fractions[:, None] * targets)).T
    scores = (hidden @ coefficients.T + target_mean)[weights > 0].float()
    scale = fit_inverse_temperature(scores, targets[weights > 0].argmax(1), train_config.smoothing)
    head.output_layer.weight.copy_(scale * coefficients)
    head.output_layer.bias.copy_(scale * (target_mean - coefficients @ hidden_mean))
