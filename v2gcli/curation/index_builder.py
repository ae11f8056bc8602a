"""Building an embedding index: every shape's embedding, and the files with which a query is embedded alike."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli import progress
from v2gcli.config.settings import CurationSettings
from v2gcli.curation.dataset import find_cosine_neighbours
from v2gcli.curation.index import (
    EMBEDDER_CONFIG_FILE,
    MIN_SHAPES_FOR_WHITENING,
    RENDER_SETTINGS_FILE,
    EmbeddingIndex,
    compute_model_embeddings,
    get_index_array_path,
)
from v2gcli.curation.search import HARMONIC_DESCRIPTOR_DIM, compute_harmonic_descriptor
from v2gcli.datasets.duplicates import load_moment_invariants
from v2gcli.geometry.ground import compute_ground_mask
from v2gcli.inference.onnx_backend import TracedGraph
from v2gcli.inference.torch_backend import TorchNetwork
from v2gcli.models.teachers.base import TEACHER_EMBED_DIM
from v2gcli.models.teachers.probe import KernelRidgeHead, ProbeFeatureExtractor
from v2gcli.models.torch_utils import load_weights, save_weights, use_seed
from v2gcli.stages.backbone_features import make_probe_dimensions, select_head_inputs
from v2gcli.stages.prerequisites import BackboneWeights
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import read_json, write_json
from v2gcli.store.model_config import WEIGHTS_FILE, ProbeDimensions, StudentModelConfig
from v2gcli.store.shapes import TRAIN, ShapesReader, ShapeTable
from v2gcli.store.workspace import BuildResult, Workspace
from v2gcli.training.data import convert_images_to_float
from v2gcli.training.probe import MAX_STATISTICS_SAMPLES, fit_embedding_projections
from v2gcli.training.runtime import Runtime

_INDEX_CHUNK_SIZE, _MAX_HUBNESS_REFERENCES, _HUBNESS_NEIGHBOUR_COUNT = 512, 8192, 20
# Each principal component is divided by sqrt(its standard deviation + this), so that noise is not amplified.
_WHITENING_EPSILON = 0.005


class ImageEmbedder(nn.Module):
    """Maps a shape's views and density projections to its embedding in an image index.

    Args:
        config: the contents of EMBEDDER_CONFIG_FILE: `backbone`, `probe`, `is_whitened`, and `views_shape`, which is
            (views, size, size, channels).
        weights: the backbone's weights file; None for a module whose state is loaded afterwards.
    """

    def __init__(self, config: dict[str, Any], weights: Path | None) -> None:
        super().__init__()
        self.config, probe = config, ProbeDimensions(**config["probe"])
        with use_seed(0):
            self.features = ProbeFeatureExtractor(config["backbone"], probe.size, probe.view_step, weights)
        self.head = KernelRidgeHead(probe, 0)
        del self.head.view_projection

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        embedder = cls(read_json(directory / EMBEDDER_CONFIG_FILE), None)
        load_weights(embedder, directory / WEIGHTS_FILE)
        return embedder.eval()

    def save_to_directory(self, directory: Path) -> None:
        write_json(directory / EMBEDDER_CONFIG_FILE, self.config)
        save_weights(self, directory / WEIGHTS_FILE)

    def forward(self, images: Tensor, density_projections: Tensor) -> tuple[Tensor]:
        """Return (batch, channels) embeddings of (batch, *views_shape) uint8 `images` and the shapes' projections."""
        view_features = self.features(convert_images_to_float(images))
        return (self.embed_features(view_features, self.features.extract_density_features(density_projections)),)

    def embed_features(self, *backbone_features: Tensor) -> Tensor:
        vectors, projection = self.head.compute_global_vectors(*backbone_features), self.head.shape_projection
        if self.config["is_whitened"]:
            return functional.normalize(projection(vectors))
        # A small dataset has few principal components, so normalise first: what they omit must lower a cosine.
        return functional.normalize(vectors - projection.centre) @ projection.basis

    @torch.no_grad()
    def run_on_arrays(self, *inputs: np.ndarray) -> list[np.ndarray]:
        """As `forward`, with the signature of an `OnnxSession`."""
        return [output.numpy() for output in self(*map(torch.from_numpy, inputs))]

    def trace_graph(self) -> TracedGraph:
        from v2gcli.inference.onnx_tracing import trace_without_weights

        with use_seed(0):
            images = torch.randint(256, (1, *self.config["views_shape"]), dtype=torch.uint8)
            projections = self.features.render_density_projections(torch.rand(1, 256, 3) - 0.5, "stored")
        return trace_without_weights(self, [images, projections], input_weights=["head.shape_projection.basis"])


def build_image_index(
    run: StageRun,
    workspace: Workspace,
    parents: dict[str, Artifact],
    weights: BackboneWeights,
    settings: CurationSettings,
) -> BuildResult:
    """Fit a PCA to the stored backbone features in `parents`, and write each shape's embedding and the embedder."""
    shapes, views, feature_artifacts = parents["shapes"], parents["views"], select_head_inputs(parents).values()
    for artifact in feature_artifacts:
        run.store.verify_artifact(artifact)
    feature_arrays = {artifact.path: arrays.open_array(artifact.path, "features") for artifact in feature_artifacts}
    table = ShapesReader(shapes.path).table
    is_whitened = len(table) >= MIN_SHAPES_FOR_WHITENING
    config = {
        "backbone": weights.backbone,
        "probe": asdict(make_probe_dimensions(parents, landmark_count=0)),
        "is_whitened": is_whitened,
        "views_shape": arrays.open_array(views.path, "pictures").shape[1:],
    }
    embedder = ImageEmbedder(config, weights.resolve_path())

    with Runtime.open_context(settings.device, settings.precision, run.threads) as runtime, torch.no_grad():

        def read_features(indices: np.ndarray | range) -> list[Tensor]:
            features = (arrays.read_rows(path, "features", indices, array) for path, array in feature_arrays.items())
            return [torch.from_numpy(values).to(runtime.device) for values in features]

        def embed_samples(indices: range) -> np.ndarray:
            return embedder.embed_features(*read_features(indices)).cpu().numpy()

        head, features = embedder.head.to(runtime.device), read_features(_select_statistics_indices(table))
        # With a row of zeros, a dataset of one shape, or of its duplicates, still differs from its mean.
        fit_embedding_projections(
            head, *(torch.cat([rows, torch.zeros_like(rows[:1])]) for rows in features), views=False
        )
        if is_whitened:
            deviations = head.shape_projection(head.compute_global_vectors(*features)).std(0)
            head.shape_projection.basis /= deviations.add(_WHITENING_EPSILON).sqrt()
        _write_index_arrays(workspace.output_directory, shapes, embed_samples, correct_hubness=is_whitened)
    embedder.save_to_directory(workspace.output_directory)
    write_json(workspace.output_directory / RENDER_SETTINGS_FILE, views.settings)
    projection_size = embedder.features.density_projection_size
    summary = {"shapes": shapes.info.count, "width": TEACHER_EMBED_DIM, "xray_size": projection_size}
    return BuildResult(summary, run=runtime.get_metadata())


def build_model_index(
    run: StageRun, workspace: Workspace, parents: dict[str, Artifact], student: str | None, settings: CurationSettings
) -> BuildResult:
    """Write each shape's `compute_model_embeddings`, with the teacher's embeddings if `parents` has an image index."""
    shapes, model = parents["shapes"], parents["model"]
    teacher_embeddings = EmbeddingIndex(parents["pictures"], shapes).embeddings if "pictures" in parents else None
    table, model_config = ShapesReader(shapes.path).table, StudentModelConfig.read(model.path)
    with Runtime.open_context(settings.device, "float32", run.threads) as runtime:
        network = TorchNetwork(model.path, student, settings.device)

        def iterate_batches(indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
            for batch_indices in np.split(indices, range(arrays.BLOCK_SIZE, len(indices), arrays.BLOCK_SIZE)):
                points = arrays.read_rows(shapes.path, "points", batch_indices)
                yield points, None if teacher_embeddings is None else teacher_embeddings[batch_indices]

        def embed_samples(indices: range) -> np.ndarray:
            batches = iterate_batches(np.array(indices))
            return np.concatenate(
                [compute_model_embeddings(network, model_config, centre, *batch) for batch in batches]
            )

        centre = None
        if teacher_embeddings is None:
            batches = iterate_batches(_select_statistics_indices(table)[:_INDEX_CHUNK_SIZE])
            embeddings = np.concatenate([network.compute_embeddings(points) for points, _ in batches])
            centre = embeddings.sum(0) / (len(embeddings) + 1)
            np.save(get_index_array_path(workspace.output_directory, "centre"), centre)
        embed_dim = _write_index_arrays(workspace.output_directory, shapes, embed_samples)
    return BuildResult({"shapes": shapes.info.count, "width": embed_dim}, run=runtime.get_metadata())


def _select_statistics_indices(table: ShapeTable) -> np.ndarray:
    """Select training shapes first, in the order of their digests, so that renaming files changes no embedding."""
    return np.lexsort([table.digests, table.splits != TRAIN])[:MAX_STATISTICS_SAMPLES]


def _write_index_arrays(
    directory: Path, shapes: Artifact, embed_samples: Callable[[range], np.ndarray], correct_hubness: bool = False
) -> int:
    """Write the arrays of `EmbeddingIndex`, and return the embedding size. Without `correct_hubness`, hubness is 1."""
    embed_dim = embed_samples(range(1)).shape[1]
    count, points = shapes.info.count, arrays.open_array(shapes.path, "points")
    embeddings, harmonics = (np.empty((count, columns), np.float32) for columns in (embed_dim, HARMONIC_DESCRIPTOR_DIM))
    ground_fractions = np.empty(count, np.float32)
    with progress.open_progress_bar("Indexing", count) as advance:
        for indices in arrays.split_into_blocks(count, _INDEX_CHUNK_SIZE):
            embeddings[indices] = embed_samples(indices)
            for index, cloud in zip(indices, arrays.read_rows(shapes.path, "points", indices, points), strict=True):
                harmonics[index] = compute_harmonic_descriptor(cloud)
                ground_fractions[index] = compute_ground_mask(cloud).mean()
            advance(len(indices))
    index_arrays = {
        "descriptors": embeddings,
        "invariants": harmonics,
        "floors": ground_fractions,
        "hubness": _compute_hubness(embeddings) if correct_hubness else np.ones(count, np.float32),
        "signatures": load_moment_invariants(shapes.path),
    }
    for name, values in index_arrays.items():
        np.save(get_index_array_path(directory, name), values)
    return embed_dim


def _compute_hubness(embeddings: np.ndarray) -> np.ndarray:
    """Local scaling (Zelnik-Manor and Perona, 2004), clipped since a parametric family of parts is naturally dense."""
    indices = np.arange(len(embeddings))
    references = np.random.default_rng(0).permutation(len(embeddings))[:_MAX_HUBNESS_REFERENCES]
    cosines = find_cosine_neighbours(
        embeddings, embeddings[references], _HUBNESS_NEIGHBOUR_COUNT, (indices, references)
    )[0]
    radii = 1.001 - cosines.mean(1)
    return np.clip((np.median(radii) / radii) ** 0.35, 0.8, 1.25)
