"""Gradient-free steps after training: refitting and calibrating a student, and a fine-tuned teacher's linear probe."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.datasets.splits import interleave_classes, sample_balanced_indices
from v2gcli.models.network import NumpyClassifierAdapter
from v2gcli.models.prediction import Calibration, ClassifierOutput, PoseDiscriminator
from v2gcli.models.teachers.finetuned import LinearProbe, MultiViewClassifier
from v2gcli.models.torch_utils import use_seed
from v2gcli.ops.backend import disable_autocast
from v2gcli.structures.batch import PointBatch
from v2gcli.training.calibration import (
    apply_logit_adjustment,
    fit_ensemble_weight,
    fit_inverse_temperature,
    fit_ood_detector,
    refit_output_layer,
)
from v2gcli.training.data import CLASSIFIER_COLUMNS, Subset, convert_images_to_float, convert_to_batch
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.model_wrapper import StudentWrapper, TeacherWrapper
from v2gcli.training.pose_calibration import (
    fit_pose_discriminator,
    measure_search_effects,
    rotate_from_upright,
    select_min_gain,
)
from v2gcli.training.runtime import Runtime
from v2gcli.training.scoring import Evaluator, classify_samples, map_batches
from v2gcli.training.tasks import build_soft_targets
from v2gcli.transforms.scan_simulation import ScanSimulation, corrupt_random_samples

_MAX_REFIT_SAMPLES = 32_768
# These bound the size of the OOD detector's feature bank.
_MAX_FEATURE_BANK_SAMPLES, _MAX_SIMULATED_SCANS = 4096, 3584
# These bound the time that the pose discriminator adds to training.
_MAX_UPRIGHT_SAMPLES, _MAX_ROTATED_SAMPLES, _MAX_POSE_VALIDATION_SAMPLES = 1280, 1152, 128
_ROTATED_SCAN_FRACTION = 0.2
_MAX_LINEAR_PROBE_SAMPLES = 8192  # bounds the memory
_LINEAR_PROBE_PENALTY = 0.3  # as a multiple of the features' total variance
_TARGET_LOGIT_MARGIN = 8.0  # the regression target of a sample's true class; the other classes have 0
_simulate_scans = ScanSimulation(3.0)


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled samples that the network was not trained on.

    Attributes:
        is_from_training_split: they were reserved from training, and join the final refit and the feature bank.
        teacher_logits: (samples, classes) from a teacher that was not fitted to them, if there is one.
    """

    shapes: Subset
    labels: np.ndarray
    is_from_training_split: bool
    teacher_logits: np.ndarray | None = None


@torch.no_grad()
def calibrate_classifier(
    model_wrapper: StudentWrapper,
    data_loader: PointCloudLoader,
    calibration_set: CalibrationSet | None,
    train_config: TrainConfig,
    runtime: Runtime,
) -> None:
    """Refit the output layer and, given a `calibration_set`, fit its temperature and `Calibration`, in place.

    Pseudo-labelled samples join the refit but not the feature bank, since they may be out of distribution.
    """
    layer, dataset = model_wrapper.network.class_head.output_layer, data_loader.dataset
    rng = np.random.default_rng(0)
    indices = np.concatenate(
        [rng.permutation(subset) for subset in (dataset.labelled_indices, dataset.unlabelled_indices)]
    )[:_MAX_REFIT_SAMPLES]
    _, embeddings, hidden = classify_samples(model_wrapper, dataset, indices, runtime, "Refitting")
    label_batch = runtime.move_to_device(
        convert_to_batch(dataset.read_columns(indices, "labels") | {"indices": indices})
    )
    targets = build_soft_targets(data_loader.add_pseudo_labels(label_batch), layer.out_features)
    labelled_count = len(dataset.labelled_indices)

    def refit_layer(layer: nn.Linear, hidden: Tensor, refit_targets: Tensor) -> nn.Linear:
        has_target = refit_targets.any(1)
        if train_config.refit_penalty:
            refit_output_layer(layer, hidden[has_target], refit_targets[has_target], train_config.refit_penalty)
        apply_logit_adjustment(layer, targets[:labelled_count].sum(0), targets[labelled_count:].sum(0))
        return layer

    if calibration_set is None:
        refit_layer(layer, hidden, targets)
        return
    held_out = classify_samples(model_wrapper, *calibration_set.shapes, runtime, "Calibrating")
    calibration_labels = torch.from_numpy(calibration_set.labels).long().to(runtime.device)
    trained_state = deepcopy(layer.state_dict())
    calibration_logits = refit_layer(layer, hidden, targets)(held_out.hidden)
    scale = fit_inverse_temperature(calibration_logits, calibration_labels)
    if calibration_set.teacher_logits is not None:
        teacher_logits = torch.from_numpy(calibration_set.teacher_logits).to(calibration_logits)
        weight = fit_ensemble_weight(scale * calibration_logits, teacher_logits, calibration_labels)
        model_wrapper.model_config = replace(model_wrapper.model_config, teacher_weight=weight)
    train_labels = label_batch["labels"][:labelled_count].cpu().numpy()
    bank_indices = interleave_classes(train_labels)[:_MAX_FEATURE_BANK_SAMPLES]
    upright_embeddings = [embeddings[bank_indices[:_MAX_UPRIGHT_SAMPLES]].cpu().numpy()]
    scan_hidden = hidden[:0].cpu().numpy()
    if train_config.scans:
        scan_indices = np.tile(indices[bank_indices], 2)[:_MAX_SIMULATED_SCANS]
        with use_seed(0, runtime.device):
            scans = classify_samples(
                model_wrapper, dataset, scan_indices, runtime, "Encoding simulated scans", _simulate_scans
            )
        scan_hidden = scans.hidden.cpu().numpy()
        upright_embeddings.append(scans.embeddings[:_MAX_UPRIGHT_SAMPLES].cpu().numpy())
    held_out_arrays = ClassifierOutput(*(values.cpu().numpy() for values in (calibration_logits, *held_out[1:])))
    ood_detector = fit_ood_detector(
        hidden[bank_indices].cpu().numpy(), train_labels[bank_indices], scan_hidden, held_out_arrays.hidden
    )
    discriminator = None
    if not model_wrapper.model_config.any_pose:
        upright = np.concatenate(upright_embeddings)
        rotated_indices = np.resize(indices[bank_indices], min(len(upright), _MAX_ROTATED_SAMPLES))
        with use_seed(0, runtime.device):
            rotated = _embed_rotated_samples(model_wrapper, Subset(dataset, rotated_indices), train_config, runtime)
            discriminator = fit_pose_discriminator(upright, rotated, held_out_arrays)
            discriminator = _fit_min_gain(model_wrapper, discriminator, calibration_set, runtime)
        discriminator = replace(discriminator, mean_margin=scale * discriminator.mean_margin)
    if calibration_set.is_from_training_split:
        ood_detector = ood_detector.add_features(held_out_arrays.hidden)
        all_targets = torch.cat([targets, build_soft_targets({"labels": calibration_labels}, layer.out_features)])
        layer.load_state_dict(trained_state)
        refit_layer(layer, torch.cat([hidden, held_out.hidden]), all_targets)
    model_wrapper.calibration = Calibration(ood_detector, discriminator)
    for parameter in layer.parameters():
        parameter.mul_(scale)


def _embed_rotated_samples(
    model_wrapper: StudentWrapper, samples: Subset, train_config: TrainConfig, runtime: Runtime
) -> np.ndarray:
    """Return (samples, channels) embeddings in poses that are not upright. Some are scans, if the recipe has scans."""

    def transform_batch(batch: PointBatch) -> PointBatch:
        scan_count = round(_ROTATED_SCAN_FRACTION * len(batch["points"])) if train_config.scans else 0
        return rotate_from_upright(corrupt_random_samples(batch, _simulate_scans, scan_count))

    output = classify_samples(model_wrapper, *samples, runtime, "Encoding rotated shapes", transform_batch)
    return output.embeddings.cpu().numpy()


def _fit_min_gain(
    model_wrapper: StudentWrapper, discriminator: PoseDiscriminator, calibration_set: CalibrationSet, runtime: Runtime
) -> PoseDiscriminator:
    """Run the pose search on held-out samples and on scans of them, and raise its threshold if it costs accuracy."""
    (records, indices), network = calibration_set.shapes, NumpyClassifierAdapter(model_wrapper.network)

    def measure_batch(batch: PointBatch) -> np.ndarray:
        with disable_autocast(batch["points"]):
            versions = batch, _simulate_scans(batch)
        return np.concatenate([measure_search_effects(network, discriminator, version) for version in versions], 1)

    effects = map_batches(
        measure_batch,
        lambda chunk: records.read_columns(chunk, *CLASSIFIER_COLUMNS),
        indices[interleave_classes(calibration_set.labels)[:_MAX_POSE_VALIDATION_SAMPLES]],
        model_wrapper.batch_size,
        runtime,
        "Validating the pose search",
    )
    min_gain = select_min_gain(effects.reshape(-1, 2))
    return replace(discriminator, limits=np.array([discriminator.thresholds.search, min_gain], np.float32))


def fit_linear_probe(teacher_embeddings: np.ndarray, labels: np.ndarray, num_classes: int) -> LinearProbe:
    """Fit a ridge regression from (samples, views, channels) `teacher_embeddings` to (samples,) `labels`."""
    from sklearn.linear_model import Ridge

    features = teacher_embeddings.reshape(len(teacher_embeddings), -1)
    targets = _TARGET_LOGIT_MARGIN * (labels[:, None] == np.arange(num_classes)).astype(np.float32)
    ridge = Ridge(alpha=_LINEAR_PROBE_PENALTY * float(features.var(0).sum()) or 1.0).fit(features, targets)
    linear_probe = LinearProbe(teacher_embeddings.shape[1], num_classes)
    linear_probe.load_state_dict({"weight": torch.from_numpy(ridge.coef_), "bias": torch.from_numpy(ridge.intercept_)})
    return linear_probe


def attach_linear_probe(evaluator: Evaluator, indices: np.ndarray) -> None:
    """Fit a linear probe on these samples' concatenated view features, and add it to the evaluator's teacher.

    Unlike the max pooling used in training, concatenation keeps which camera each feature came from.
    """
    wrapper = evaluator.model_wrapper
    assert isinstance(wrapper, TeacherWrapper)
    teacher, table = wrapper.network.eval(), evaluator.records.table.select_samples(indices)
    assert isinstance(teacher, MultiViewClassifier)
    indices = indices[sample_balanced_indices(table.digests, table.labels, _MAX_LINEAR_PROBE_SAMPLES, seed=0)]

    def embed_views(batch: PointBatch) -> np.ndarray:
        return teacher.extract_features(convert_images_to_float(batch["pictures"])).views.float().cpu().numpy()

    embeddings = map_batches(
        embed_views,
        evaluator.records.__getitem__,
        indices,
        wrapper.batch_size,
        evaluator.runtime,
        "Fitting the linear probe",
    )
    teacher.readout = fit_linear_probe(
        embeddings, evaluator.records.table.labels[indices], len(wrapper.model_config.classes)
    )
    wrapper.model_config = replace(wrapper.model_config, readout=True)
