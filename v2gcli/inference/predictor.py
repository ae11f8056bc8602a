"""`Predictor`: labels, parts and embeddings of files and arrays, with torch or ONNX Runtime as the back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import ThreadpoolController

from v2gcli import progress
from v2gcli.config.fields import InputPath
from v2gcli.config.registry import STUDENTS
from v2gcli.config.settings import AXES, GROUND_MODES, get_default_thread_count
from v2gcli.datasets.inputs import StageInputs, get_primary_input
from v2gcli.errors import InputError
from v2gcli.geometry.measurements import list_ignored_inputs, stack_measurements
from v2gcli.inference.ensemble import compute_ensemble_logits, get_ensemble_teacher
from v2gcli.inference.inputs import (
    SampleWithGeometry,
    ShapeFailure,
    ShapeInput,
    ShapeRef,
    ShapeSample,
    ShapeSampler,
    collect_results,
    resolve_shape_inputs,
)
from v2gcli.inference.onnx_backend import OnnxNetwork, is_torch_imported, load_onnx_network
from v2gcli.models.prediction import Calibration, PoseSearchOutput, predict_with_pose_search
from v2gcli.store.artifact import Artifact
from v2gcli.store.bundle import read_sampling_config
from v2gcli.store.model_config import StudentModelConfig, TeacherModelConfig
from v2gcli.store.store import Store

if TYPE_CHECKING:
    from v2gcli.inference.segmentation import Segmentation
    from v2gcli.inference.teacher import TeacherNetwork
    from v2gcli.inference.torch_backend import TorchNetwork

# From this many shapes on, torch's fused operators or a GPU repay its import. `lean` is fast enough without them.
MIN_TORCH_SHAPES = 100
_POINTS_PER_BATCH = 32 * 1024


@dataclass(frozen=True)
class Prediction:
    """A shape's top class and its score.

    Attributes:
        scores: every class's probability in percent, in descending order.
        dropped_points: the number of outliers and invalid points that were removed before sampling.
        unknown: the shape was rejected as out of distribution or as a scene, so `label` is only the nearest class.
        turned: the prediction is for another pose, which the pose search selected.
        novelty: the OOD score, where above 1 is unknown; None from an uncalibrated model or a teacher.
        ground_points: the number of points that were removed as ground.
        scene: the shape has many separate objects, where the training shapes had one each.
        ignored_inputs: the model's inputs (`size` or attributes) that the shape lacks, or has far outside the training
            range. It was classified without them.
    """

    file: str
    label: str
    score: float
    scores: dict[str, float]
    dropped_points: int = 0
    unknown: bool = False
    turned: bool = False
    novelty: float | None = None
    ground_points: int = 0
    scene: bool = False
    ignored_inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Embedding:
    file: str
    values: np.ndarray
    dropped_points: int


def load_model(
    path: InputPath,
    *,
    student: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    artifacts: InputPath | None = None,
) -> "Predictor":
    """Load a model or a classifying teacher, after verifying its checksums.

    Args:
        path: its directory, its key, a saved stream that ends in it, a bundle, or the artifact that a stage returned.
        student: the `package.module:Class` that may be imported, for a model with a custom encoder.
        device: auto, cpu, cuda or cuda:N. With auto, small jobs run on the CPU unless torch is already imported.
        threads: the number of threads that read and sample files, and that run ONNX Runtime.
        artifacts: the store in which to look up a key.
    """
    artifact = get_primary_input(StageInputs.from_arguments(Store(artifacts), path), "a model")
    return Predictor(artifact, student, device, threads)


class Predictor:
    """Runs a model or a classifying teacher. `predict` and `embed` take one shape or many.

    One shape is a file's path, a Shape or a (points, 3) array. Many are a directory, an archive, a batched array file,
    a list file, a (clouds, points, 3) array, or a list of any of these. An unreadable shape raises InputError.
    `up` is the shapes' up axis, and `keep_strays` disables outlier removal; both default to the settings with which
    the training files were imported. `ground` is keep, remove, or auto: remove it if the training shapes had none.

    Args:
        trusted_student, device, threads: as `load_model` takes them.
        configure_torch: set torch's process-wide thread count and allocator when it is first used.
    """

    def __init__(
        self,
        artifact: Artifact,
        trusted_student: str | None = None,
        device: str = "auto",
        threads: int | None = None,
        *,
        configure_torch: bool = False,
    ) -> None:
        if artifact.kind not in ("model", "teacher"):
            raise InputError(f"{artifact.name} is a {artifact.kind} artifact. Name a model, which `distill` makes.")
        artifact.verify_checksums()
        self.artifact, self.threads = artifact, threads or get_default_thread_count()
        self._trusted_student, self._device, self._configures_torch = trusted_student, device, configure_torch
        self.is_teacher = artifact.kind == "teacher"
        self.model_config = (TeacherModelConfig if self.is_teacher else StudentModelConfig).read(artifact.path)
        if self.is_teacher and not self.is_classifier:
            raise InputError(
                f"{artifact.name} is a teacher that predicts no classes. Name a model, which `distill` makes."
            )
        self.sampling, self._calibration = read_sampling_config(artifact), Calibration.from_directory(artifact.path)
        self.ood_detector = self._calibration.ood_detector
        self._needs_torch = (
            self.is_teacher or device not in ("auto", "cpu") or self.student_config.student not in STUDENTS
        )
        if self._needs_torch:  # a wrong `device` or an untrusted encoder is reported now
            _ = self._teacher if self.is_teacher else self.torch_network

    @property
    def classes(self) -> list[str]:
        return self.model_config.classes

    @property
    def is_classifier(self) -> bool:
        return self.model_config.is_classifier

    @property
    def is_segmenter(self) -> bool:
        return self.model_config.task == "partseg"

    @property
    def student_config(self) -> StudentModelConfig:
        assert isinstance(self.model_config, StudentModelConfig)
        return self.model_config

    @cached_property
    def torch_network(self) -> "TorchNetwork":
        from v2gcli.inference.torch_backend import TorchNetwork

        self._configure_torch()
        return TorchNetwork(self.artifact.path, self._trusted_student, self._device)

    @cached_property
    def _onnx_network(self) -> OnnxNetwork | None:
        return load_onnx_network(self.artifact.path, self.student_config)

    @cached_property
    def _teacher(self) -> "TeacherNetwork":
        teacher = self.artifact if self.is_teacher else get_ensemble_teacher(self.artifact)
        from v2gcli.inference.teacher import TeacherNetwork

        self._configure_torch()
        return TeacherNetwork(teacher, self._device)

    def _configure_torch(self) -> None:
        if self._configures_torch:
            import torch

            from v2gcli.ops.allocator import disable_malloc_trimming

            torch.set_num_threads(self.threads)
            disable_malloc_trimming()

    def select_network(self, shape_count: int) -> "OnnxNetwork | TorchNetwork":
        """Return the student in the back end that is faster for a job of `shape_count` shapes."""
        is_large_job = shape_count >= MIN_TORCH_SHAPES and self.student_config.student != "lean"
        prefers_torch = self._needs_torch or is_torch_imported() or is_large_job
        return (None if prefers_torch else self._onnx_network) or self.torch_network

    def predict(
        self,
        shapes: ShapeInput | Iterable[ShapeInput],
        *,
        up: str | None = None,
        category: str | None = None,
        keep_strays: bool | None = None,
        with_teacher: bool = False,
        turn: bool | None = None,
        ground: str = "auto",
    ) -> Any:
        """Return a Prediction, or from a segmentation model a Segmentation; for many shapes, a list of them.

        Args:
            category: for a segmentation model of several categories, that of the shapes.
            with_teacher: ensemble a classifier with its teacher, which is slower and more accurate.
            turn: try other poses of shapes that seem not to be upright. By default that is done unless `up` is set or
                the file's format defines its up axis.
        """
        shape_refs, is_single = resolve_shape_inputs(shapes)
        results = collect_results(
            self.iterate_predictions(
                shape_refs,
                up=up,
                category=category,
                keep_strays=keep_strays,
                with_teacher=with_teacher,
                turn=turn,
                ground=ground,
            )
        )
        return results[0] if is_single else results

    def embed(
        self, shapes: ShapeInput | Iterable[ShapeInput], *, up: str | None = None, keep_strays: bool | None = None
    ) -> np.ndarray:
        """Return float32 global embeddings: (embed_dim,) for one shape, and (shapes, embed_dim) for many."""
        shape_refs, is_single = resolve_shape_inputs(shapes)
        embeddings = collect_results(self.iterate_embeddings(shape_refs, up=up, keep_strays=keep_strays))
        if not embeddings:
            network = self._teacher if self.is_teacher else self.select_network(0)
            return np.empty((0, network.global_embed_dim), np.float32)
        return embeddings[0].values if is_single else np.stack([embedding.values for embedding in embeddings])

    def iterate_predictions(
        self,
        shape_refs: Sequence[ShapeRef],
        *,
        up: str | None = None,
        category: str | None = None,
        keep_strays: bool | None = None,
        with_teacher: bool = False,
        turn: bool | None = None,
        ground: str = "auto",
    ) -> Iterator["Prediction | Segmentation | ShapeFailure"]:
        """As `predict`, but lazily, and with a ShapeFailure for each unreadable shape."""
        if with_teacher and self.is_teacher:
            raise InputError(
                f"--with-teacher is for classifiers that `distill` made, and {self.artifact.name} is not one"
            )
        sampler = self._create_sampler(up, keep_strays, with_teacher, ground)
        if self.is_segmenter:
            from v2gcli.inference.segmentation import get_category_index

            category_index = get_category_index(self.student_config, category)
            # A segmentation is written in the file's own coordinates, and size is not an input.
            sampler = replace(sampler, sampling=replace(sampler.sampling, converts_units=False), keep_geometry=True)
            if not self.sampling.crop_size:
                return self._run_batches(shape_refs, sampler, partial(self._segment_batch, category_index))
            from v2gcli.inference.scene_segmentation import SceneSegmenter

            def load_network(has_many_crops: bool) -> "OnnxNetwork | TorchNetwork":
                return self.torch_network if has_many_crops else self.select_network(len(shape_refs))

            segmenter = SceneSegmenter(self.student_config, category_index, sampler, load_network, self.threads)
            return segmenter.iterate_segmentations(shape_refs)
        if not self.is_classifier:
            raise InputError(
                f"{self.artifact.name} predicts no labels, since its task was {self.model_config.task}. "
                "`embed` computes its embeddings, and `distill --init` trains a classifier from it."
            )
        if category is not None:
            raise InputError(f"--category is for segmentation models, and {self.artifact.name} is a classifier")
        return self._run_batches(
            shape_refs, sampler, partial(self._classify_batch, False if up and turn is None else turn)
        )

    def iterate_embeddings(
        self, shape_refs: Sequence[ShapeRef], *, up: str | None = None, keep_strays: bool | None = None
    ) -> Iterator[Embedding | ShapeFailure]:
        """As `embed`, but lazily, and with a ShapeFailure for each unreadable shape."""
        return self._run_batches(shape_refs, self._create_sampler(up, keep_strays), self._embed_batch)

    def _create_sampler(
        self, up: str | None, keep_strays: bool | None, with_teacher: bool = False, ground: str = "auto"
    ) -> ShapeSampler:
        if up not in (None, *AXES):
            raise InputError(f"up must be x, y or z; not {up!r}")
        sampling = self.sampling if keep_strays is None else replace(self.sampling, keep_strays=keep_strays)
        if ground not in GROUND_MODES:
            raise InputError(f"ground must be auto, keep or remove; not {ground!r}")
        if ground == "remove" and self.is_segmenter:
            raise InputError("--ground remove is for classifiers; a segmentation model labels every point")
        if ground != "auto":
            sampling = replace(sampling, removes_ground=ground == "remove")
        render_views = self._teacher.render_views if with_teacher or self.is_teacher else None
        return ShapeSampler(sampling, up, render_views=render_views)

    def _run_batches[Result](
        self, shape_refs: Sequence[ShapeRef], sampler: ShapeSampler, process_batch: Callable[[Any, Any], list[Result]]
    ) -> Iterator[Result | ShapeFailure]:
        """Yield each shape's result in order. `process_batch` takes the network and a list of samples."""
        network = self._teacher if self.is_teacher else self.select_network(len(shape_refs))
        batch_size = max(1, _POINTS_PER_BATCH // self.sampling.points)
        blas = ThreadpoolController().select(user_api="blas")
        with progress.open_progress_bar("Shapes", len(shape_refs)) as advance, ThreadPoolExecutor(self.threads) as pool:
            for batch in sampler.iterate_batches(shape_refs, batch_size, self.threads):
                samples = [sample for sample in batch if isinstance(sample, ShapeSample)]
                if isinstance(network, OnnxNetwork):
                    with blas.limit(limits=1):  # each thread processes one sample
                        results = list(pool.map(lambda sample: process_batch(network, [sample])[0], samples))
                else:
                    results = process_batch(network, samples) if samples else []
                yield from (sample if isinstance(sample, ShapeFailure) else results.pop(0) for sample in batch)
                advance(len(batch))

    def _classify_batch(self, turn: bool | None, network: Any, samples: list[ShapeSample]) -> list[Prediction]:
        measurements = stack_measurements(
            np.array([sample.radius for sample in samples], np.float32),
            np.stack([sample.attribute_statistics for sample in samples]),
        )
        ignored_inputs = list_ignored_inputs(measurements, {} if self.is_teacher else self.student_config.input_ranges)
        if self.is_teacher:
            logits = self._teacher.compute_outputs(samples)[0]
            output = PoseSearchOutput(logits, np.zeros(len(samples)), np.zeros(len(samples), bool))
        else:
            search_mask = np.array([not sample.has_declared_up if turn is None else turn for sample in samples], bool)
            search_mask &= not self.student_config.any_pose
            output = predict_with_pose_search(
                network, self._calibration, _stack_points(samples), measurements, search_mask
            )
            logits = output.logits
            if samples[0].images is not None:
                logits = compute_ensemble_logits(self.artifact, output, self._teacher.compute_outputs(samples)[0])
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
        percentages = 100 * exponentials / exponentials.sum(axis=1, keepdims=True)
        predictions = []
        for sample, class_scores, ood_score, is_rotated, ignored in zip(
            samples,
            percentages.tolist(),
            output.ood_scores.tolist(),
            output.is_rotated.tolist(),
            ignored_inputs,
            strict=True,
        ):
            scores = dict(sorted(zip(self.classes, class_scores, strict=True), key=lambda pair: -pair[1]))
            (label, score), novelty = next(iter(scores.items())), ood_score if self.ood_detector else None
            predictions.append(
                Prediction(
                    sample.name,
                    label,
                    score,
                    scores,
                    sample.dropped_points,
                    ood_score > 1 or sample.is_scene,
                    is_rotated,
                    novelty,
                    sample.ground_points,
                    sample.is_scene,
                    tuple(ignored),
                )
            )
        return predictions

    def _segment_batch(self, category: int, network: Any, samples: list[SampleWithGeometry]) -> list["Segmentation"]:
        from v2gcli.inference.segmentation import build_segmentation

        batch_logits = network.compute_part_logits(_stack_points(samples), category)
        return [
            build_segmentation(self.student_config, category, sample, logits)
            for sample, logits in zip(samples, batch_logits, strict=True)
        ]

    def _embed_batch(self, network: Any, samples: list[ShapeSample]) -> list[Embedding]:
        if self.is_teacher:
            embeddings = self._teacher.compute_outputs(samples)[1]
        else:
            embeddings = network.compute_embeddings(_stack_points(samples))
        return [
            Embedding(sample.name, values, sample.dropped_points)
            for sample, values in zip(samples, embeddings, strict=True)
        ]


def _stack_points(samples: Sequence[ShapeSample]) -> np.ndarray:
    return np.stack([sample.points for sample in samples])
