"""The embedding index of a dataset, and the functions that embed a query in the same space.

Each shape has a unit embedding, from the frozen backbone's features, from a model, or from both.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from v2gcli.config.recipe_values import ProbeConfig
from v2gcli.config.recipes import PROBE_BACKBONE
from v2gcli.config.settings import CurationSettings, RenderSettings, TeacherSettings
from v2gcli.errors import InputError
from v2gcli.geometry.measurements import stack_measurements
from v2gcli.geometry.normalisation import NormalisedShape
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.inference.onnx_backend import OnnxNetwork, is_torch_imported, load_onnx_session
from v2gcli.inference.predictor import Predictor
from v2gcli.rendering.density_projection import render_density_projections
from v2gcli.rendering.renderer import render_shape
from v2gcli.stages import backbone_features, render
from v2gcli.stages.import_shapes import import_readable_files, resolve_input_shapes
from v2gcli.stages.prerequisites import BackboneWeights, resolve_backbone_weights
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact, SamplingConfig
from v2gcli.store.files import read_json
from v2gcli.store.model_config import WEIGHTS_FILE, StudentModelConfig
from v2gcli.store.plan import BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.structures.shape import Mesh

if TYPE_CHECKING:
    from v2gcli.curation.index_builder import ImageEmbedder
    from v2gcli.inference.torch_backend import TorchNetwork

IMAGE_INDEX_VERSION, MODEL_INDEX_VERSION = 3, 3
RENDER_SETTINGS_FILE, EMBEDDER_CONFIG_FILE = "render.json", "embedder.json"
# Fewer shapes lie entirely in the span of their principal components. They are not whitened, so cosines are higher.
MIN_SHAPES_FOR_WHITENING = 512
# The class probabilities' fraction of an embedding's squared norm: beside a student's embedding, and a teacher's.
_CLASS_PROBABILITY_WEIGHT, _CLASS_PROBABILITY_WEIGHT_WITH_TEACHER = 0.5, 0.4


@dataclass(frozen=True)
class ShapeGeometry:
    """A shape's sampled points and optional mesh, in the canonical frame."""

    points: np.ndarray
    mesh: Mesh | None

    @classmethod
    def from_normalised_shape(cls, normalised_shape: NormalisedShape) -> Self:
        return cls(
            normalised_shape.points,
            Mesh(normalised_shape.vertices, normalised_shape.faces, None) if len(normalised_shape.faces) else None,
        )

    def apply_rotation(self, rotation: np.ndarray) -> "ShapeGeometry":
        mesh = self.mesh and Mesh(self.mesh.vertices @ rotation.T, self.mesh.faces, None)
        return ShapeGeometry((self.points @ rotation.T).astype(np.float32), mesh)


EmbeddingFunction = Callable[[ShapeGeometry], np.ndarray]


@dataclass(frozen=True)
class EmbeddingIndex:
    """Arrays with a row for each shape. They are .npy files, so that a query memory-maps them."""

    artifact: Artifact
    shapes: Artifact

    @cached_property
    def embeddings(self) -> np.ndarray:
        return self.load_array("descriptors")

    @cached_property
    def harmonic_descriptors(self) -> np.ndarray:
        """See `search.compute_harmonic_descriptor`."""
        return self.load_array("invariants")

    @cached_property
    def moment_invariants(self) -> np.ndarray:
        """See `geometry.moment_invariants`. The first column is the log of the root-mean-square radius."""
        return self.load_array("signatures")

    @cached_property
    def ground_fractions(self) -> np.ndarray:
        """The fraction of each shape's points that `compute_ground_mask` marks."""
        return self.load_array("floors")

    @cached_property
    def hubness(self) -> np.ndarray:
        """A factor on the distance to each shape, which keeps hubs from being the nearest to too many queries."""
        return self.load_array("hubness")

    @cached_property
    def image_index(self) -> "EmbeddingIndex | None":
        """The index of backbone features, which may be this one; None if only a model made the embeddings."""
        if "pictures" in self.artifact.parents:
            return EmbeddingIndex(self.artifact.get_parent("pictures"), self.shapes)
        return None if "model" in self.artifact.parents else self

    def read_points(self, sample_indices: Sequence[int] | np.ndarray) -> np.ndarray:
        return arrays.read_rows(self.shapes.path, "points", sample_indices, self._points_array)

    def read_geometries(self, sample_indices: list[int]) -> list[ShapeGeometry]:
        return [
            ShapeGeometry(*pair)
            for pair in zip(
                self.read_points(sample_indices), load_meshes(self.shapes.path, sample_indices), strict=True
            )
        ]

    @cached_property
    def _points_array(self) -> Any:
        return arrays.open_array(self.shapes.path, "points")

    def load_array(self, name: str) -> np.ndarray:
        try:
            return np.asarray(np.load(get_index_array_path(self.artifact.path, name), mmap_mode="r"))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"{self.artifact.path} is damaged. Delete that directory, and run this again.") from error


def get_index_array_path(directory: Path, name: str) -> Path:
    return directory / f"{name}.npy"


def resolve_dataset_shapes(run: StageRun, up: str | None, reference_sampling: SamplingConfig | None = None) -> Artifact:
    """Return the input's shapes. Files are imported first; unreadable ones are skipped and logged."""
    if run.inputs.sources:
        return import_readable_files(run, reference_sampling, up)
    if up is not None:
        raise InputError("--up is for files, and these shapes are imported already. Give it to `import`.")
    return resolve_input_shapes(run)


def resolve_index_backbone(run: StageRun, settings: CurationSettings) -> BackboneWeights:
    """Resolve the backbone's weights. Call this before any long computation, since it may need a download."""
    teacher_settings = TeacherSettings(backbone=settings.backbone or PROBE_BACKBONE, weights=settings.weights)
    weights = resolve_backbone_weights(run.store, teacher_settings)
    assert weights is not None
    return weights


def get_or_build_image_index(
    run: StageRun, shapes: Artifact, weights: BackboneWeights, settings: CurationSettings
) -> EmbeddingIndex:
    """The views and backbone features are not its parents, so that a query need not open their long manifests."""
    config, auxiliary_run = ProbeConfig(xrays=True), run.create_auxiliary_run()
    key_values = {"backbone": weights.backbone, "weights_digest": weights.revision, "precision": settings.precision}
    key_values["features"] = f"{render.VERSION} {backbone_features.VERSION} {config.most_views} {config.picture_size}"

    def build(workspace: Workspace) -> BuildResult:
        from v2gcli.curation.index_builder import build_image_index

        parents = backbone_features.prepare_probe_inputs(
            auxiliary_run, shapes, weights, config, replace(settings, force=False)
        )
        return build_image_index(auxiliary_run, workspace, parents, weights, settings)

    return EmbeddingIndex(
        auxiliary_run.get_or_build(
            BuildPlan("index", "index", IMAGE_INDEX_VERSION, key_values, {"shapes": shapes}), build
        ),
        shapes,
    )


def get_or_build_model_index(
    run: StageRun, shapes: Artifact, model: Artifact, student: str | None, settings: CurationSettings
) -> EmbeddingIndex:
    auxiliary_run, parents, model_config = (
        run.create_auxiliary_run(),
        {"shapes": shapes, "model": model},
        StudentModelConfig.read(model.path),
    )
    if model_config.task == "cls" and not (model_config.keep_size or model_config.any_pose):
        parents["pictures"] = get_or_build_image_index(
            run, shapes, resolve_index_backbone(run, settings), settings
        ).artifact
    elif settings.backbone or settings.weights:
        raise InputError("--backbone and --weights are for the frozen backbone's features, which this --model replaces")

    def build(workspace: Workspace) -> BuildResult:
        from v2gcli.curation.index_builder import build_model_index

        return build_model_index(auxiliary_run, workspace, parents, student, settings)

    return EmbeddingIndex(
        auxiliary_run.get_or_build(BuildPlan("index", "index", MODEL_INDEX_VERSION, {}, parents), build), shapes
    )


def make_image_embedder(index: EmbeddingIndex) -> EmbeddingFunction:
    """Return a function that renders a shape and embeds its images, as the image `index` did its own shapes."""
    directory = index.artifact.path
    config, settings = (
        read_json(directory / EMBEDDER_CONFIG_FILE),
        RenderSettings(**read_json(directory / RENDER_SETTINGS_FILE)),
    )

    def load_embedder() -> "ImageEmbedder":
        from v2gcli.curation.index_builder import ImageEmbedder

        return ImageEmbedder.from_directory(directory)

    session = None
    if not is_torch_imported():
        session = load_onnx_session(
            config["backbone"], config, directory / WEIGHTS_FILE, lambda: load_embedder().trace_graph()
        )
    run_embedder = session or load_embedder().run_on_arrays

    def embed_shape(shape: ShapeGeometry) -> np.ndarray:
        views = render_shape(shape.mesh if settings.mode == "mesh" else None, shape.points, None, settings)
        projections = render_density_projections(shape.points, index.artifact.summary["xray_size"], settings.frame)
        return run_embedder(views.colour[None], projections[None])[0][0]

    return embed_shape


def make_model_embedder(index: EmbeddingIndex, model: Artifact, student: str | None) -> EmbeddingFunction:
    """Return a function that embeds a shape with `model`, as the model's `index` did its own shapes."""
    predictor = Predictor(model, student, "cpu")
    network = predictor.select_network(shape_count=1)
    embed_images = make_image_embedder(index.image_index) if index.image_index else None
    centre = None if embed_images else index.load_array("centre")

    def embed_shape(shape: ShapeGeometry) -> np.ndarray:
        teacher_embeddings = embed_images(shape)[None] if embed_images else None
        return compute_model_embeddings(
            network, predictor.student_config, centre, shape.points[None], teacher_embeddings
        )[0]

    return embed_shape


def compute_model_embeddings(
    network: "OnnxNetwork | TorchNetwork",
    model_config: StudentModelConfig,
    centre: np.ndarray | None,
    points: np.ndarray,
    teacher_embeddings: np.ndarray | None,
) -> np.ndarray:
    """Return unit vectors: centred student embeddings, with class probabilities if these need no original size.

    Args:
        centre: (embed_dim,) the mean student embedding.
        points: (batch, points, 3) in the canonical frame.
        teacher_embeddings: (batch, channels) from the image index, which replace the student's and their `centre`.
    """
    if model_config.task != "cls" or model_config.keep_size:
        return l2_normalise(network.compute_embeddings(points) - centre)
    logits, embeddings, _ = network.classify_points(points, stack_measurements(np.ones(len(points), np.float32)))
    probabilities = l2_normalise(np.exp(logits - logits.max(1, keepdims=True)))
    if teacher_embeddings is None:
        embeddings, weight = l2_normalise(embeddings - centre), _CLASS_PROBABILITY_WEIGHT
    else:
        embeddings, weight = teacher_embeddings, _CLASS_PROBABILITY_WEIGHT_WITH_TEACHER
    return np.hstack([(1 - weight) ** 0.5 * embeddings, weight**0.5 * probabilities])


def l2_normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
