"""Rendering of a network's output for one shape. No other part of a figure imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from v2gcli.datasets.index import match_parts
from v2gcli.rendering.colours import get_part_colours
from v2gcli.reports.data_figures import compute_principal_components, read_stored_view
from v2gcli.reports.figure import FigureSpec
from v2gcli.reports.shape_images import ShapeViewer, colourise_labels, convert_view_to_rgb, render_cloud_image
from v2gcli.store.artifact import Artifact
from v2gcli.training.data import convert_images_to_float, convert_to_batch
from v2gcli.training.model_wrapper import StudentWrapper, TeacherWrapper
from v2gcli.training.runtime import Runtime
from v2gcli.training.tasks import predict_part_labels

# The rasteriser holds 255 labels, so free colours are rounded to a cube of 6 x 6 x 6.
_COLOUR_LEVEL_COUNT = 6
_COLOUR_CUBE = np.linspace(40, 245, _COLOUR_LEVEL_COUNT).astype(np.uint8)[
    np.indices((_COLOUR_LEVEL_COUNT,) * 3).reshape(3, -1).T
]


@contextmanager
def _enter_inference_mode(threads: int) -> Iterator[None]:
    with Runtime.open_context("cpu", "float32", threads), torch.no_grad():
        yield


def _get_ground_truth_colours(viewer: ShapeViewer, parts: list[list[str]], category: str) -> np.ndarray:
    """Return the network's colours for the parts of the viewer's shapes, which may be numbered differently."""
    return get_part_colours(parts)[[index or 0 for index in match_parts(viewer.parts, parts, category)]]


class PointPredictionRenderer:
    def __init__(self, figure_spec: FigureSpec, model: Artifact, viewer: ShapeViewer) -> None:
        self._threads = figure_spec.run.threads
        self._model_wrapper, self._viewer = StudentWrapper.from_directory(model.path, figure_spec.student), viewer

    def _run_network(self, sample_index: int, label: int = 0) -> tuple[np.ndarray, Any]:
        points = self._viewer.read_sample_array("points", sample_index)
        with _enter_inference_mode(self._threads):
            return points, self._model_wrapper.network(
                convert_to_batch({"points": points[None], "labels": np.array([label])})
            )[0]

    def render_segmentation(self, sample_index: int, label: int) -> list[np.ndarray]:
        """Render the ground truth and the prediction. `label` is the network's index of the shape's category."""
        model_config, (points, logits) = self._model_wrapper.model_config, self._run_network(sample_index, label)
        colours = _get_ground_truth_colours(self._viewer, model_config.parts, model_config.classes[label])
        return [
            render_cloud_image(points, self._viewer.read_sample_array("parts", sample_index), colours),
            render_cloud_image(
                points, predict_part_labels(model_config, logits[0], label), get_part_colours(model_config.parts)
            ),
        ]

    def render_reconstruction(self, sample_index: int) -> list[np.ndarray]:
        points, reconstruction = self._run_network(sample_index)
        return [render_cloud_image(points), render_cloud_image(reconstruction[0].numpy())]

    def render_pretext_outputs(self, sample_index: int) -> tuple[list[np.ndarray], str]:
        """Render the input and each pretext head's output. Also return a caption with the predicted class, if any."""
        model_config, (points, batch_outputs) = self._model_wrapper.model_config, self._run_network(sample_index)
        outputs = {task: values[0].numpy() for task, values in batch_outputs.items()}
        images = [render_cloud_image(points)]
        if "type" in outputs:
            images.append(render_cloud_image(points, outputs["type"].argmax(1), get_part_colours(model_config.parts)))
        if "instance" in outputs:
            images.append(render_cloud_image(points, map_embeddings_to_colours(outputs["instance"]), _COLOUR_CUBE))
        if "recon" in outputs:
            images.append(render_cloud_image(outputs["recon"]))
        return images, f"predicted {model_config.classes[outputs['class'].argmax()]}" if "class" in outputs else ""


def map_embeddings_to_colours(embeddings: np.ndarray) -> np.ndarray:
    """Map (P, D) embeddings to (P,) indices into the colour cube. All axes have one scale, so noise stays faint."""
    components = compute_principal_components(embeddings, 3)
    fractions = 0.5 + (components - (components.max(0) + components.min(0)) / 2) / (
        np.ptp(components, axis=0).max() or 1.0
    )
    return np.ravel_multi_index(
        tuple(np.rint(fractions * (_COLOUR_LEVEL_COUNT - 1)).astype(int).T), (_COLOUR_LEVEL_COUNT,) * 3
    )


class ImagePredictionRenderer:
    def __init__(self, figure_spec: FigureSpec, teacher: Artifact, viewer: ShapeViewer) -> None:
        self._threads = figure_spec.run.threads
        self._views, self._viewer = figure_spec.get_verified_parent("views"), viewer
        self._model_wrapper = TeacherWrapper.from_directory(teacher.path)

    def _run_network(self, sample_index: int, *categories: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """Return a stored view, and the (size, size, channels) output of the network for it."""
        view = read_stored_view(self._views, sample_index)
        with _enter_inference_mode(self._threads):
            output = self._model_wrapper.network(convert_images_to_float(torch.from_numpy(view[None])), *categories)
        return convert_view_to_rgb(view), output[0].movedim(0, -1)

    def render_segmentation(self, sample_index: int, label: int) -> list[np.ndarray]:
        """Render a view, its ground truth and its prediction, which like the score covers only foreground pixels."""
        model_config = self._model_wrapper.model_config
        (view, logits) = self._run_network(sample_index, torch.tensor([label]))
        truth = read_stored_view(self._views, sample_index, array="parts")
        predicted = np.where(truth > 0, predict_part_labels(model_config, logits[..., 1:], label) + 1, 0)
        colours = _get_ground_truth_colours(self._viewer, model_config.parts, model_config.classes[label])
        return [
            view,
            colourise_labels(truth, colours),
            colourise_labels(predicted, get_part_colours(model_config.parts)),
        ]

    def render_reconstruction(self, sample_index: int) -> list[np.ndarray]:
        view, reconstruction = self._run_network(sample_index)
        return [view, convert_view_to_rgb((255 * reconstruction.clamp(0, 1)).round().byte().numpy())]
