"""Inference with a teacher: on new shapes, over stored arrays, and in an ensemble with its student."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from v2gcli.config.settings import RenderSettings
from v2gcli.errors import V2GError
from v2gcli.geometry.normalisation import NormalisedShape
from v2gcli.inference.ensemble import compute_ensemble_logits
from v2gcli.inference.inputs import ShapeSample
from v2gcli.models.network import load_network
from v2gcli.models.prediction import Calibration, PoseSearchOutput
from v2gcli.models.teachers.base import TEACHER_EMBED_DIM
from v2gcli.models.torch_utils import choose_device
from v2gcli.rendering.renderer import render_shape
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.structures.batch import PointBatch
from v2gcli.structures.shape import Mesh
from v2gcli.training.model_wrapper import PIXELS_PER_BATCH, StudentWrapper, TeacherWrapper
from v2gcli.training.runtime import Runtime

_DEVICE_BYTES_PER_PIXEL = 4000  # twice what VGG11 takes in float32


class TeacherNetwork:
    """A classifying teacher in torch, for shapes that are rendered with the settings of its training views."""

    global_embed_dim = TEACHER_EMBED_DIM

    def __init__(self, teacher: Artifact, device: str) -> None:
        teacher.verify_checksums()
        self._model_wrapper, self._device = TeacherWrapper.from_directory(teacher.path), choose_device(device)
        self._model_wrapper.network.to(self._device)
        self.settings = RenderSettings(**self._model_wrapper.model_config.render)

    def render_views(self, normalised_shape: NormalisedShape) -> np.ndarray:
        """Return (views, size, size, channels) uint8 images."""
        is_mesh = self.settings.mode == "mesh" and len(normalised_shape.faces) > 0
        mesh = Mesh(normalised_shape.vertices, normalised_shape.faces) if is_mesh else None
        return render_shape(mesh, normalised_shape.points, None, self.settings).colour

    @torch.no_grad()
    def compute_outputs(self, samples: Sequence[ShapeSample]) -> tuple[np.ndarray, np.ndarray]:
        """Return (samples, classes) logits and (samples, global_embed_dim) embeddings, for samples with `images`."""
        logits, embeddings = [], []
        for chunk in batched(samples, self._model_wrapper.batch_size):
            arrays_by_name = {
                "pictures": [sample.images for sample in chunk],
                "points": [sample.points for sample in chunk],
            }
            output = self._model_wrapper.run_classifier(
                {name: torch.from_numpy(np.array(values)).to(self._device) for name, values in arrays_by_name.items()}
            )
            assert output.logits is not None
            logits.append(output.logits)
            embeddings.append(output.shape)
        return torch.cat(logits).float().cpu().numpy(), torch.cat(embeddings).float().cpu().numpy()


def compute_image_batch_size(runtime: Runtime, pixels_per_shape: int) -> int:
    """Return the largest power of two, up to `arrays.BLOCK_SIZE`, of shapes whose images fit the device's memory."""
    max_pixels = runtime.get_free_device_memory() // _DEVICE_BYTES_PER_PIXEL or PIXELS_PER_BATCH
    return min(2 ** (max(max_pixels // pixels_per_shape, 1).bit_length() - 1), arrays.BLOCK_SIZE)


def map_stored_arrays(
    function: Callable[..., dict[str, Tensor]],
    array_locations: Sequence[tuple[Path, str]],
    batch_size: int,
    runtime: Runtime,
    sample_indices: list[int],
) -> Iterator[dict[str, np.ndarray]]:
    """Yield the float16 outputs of `function` for each of `sample_indices`, independent of the rest of its batch.

    A short batch is padded, since libraries select their kernels, and so their rounding, by the batch size.

    Args:
        array_locations: the (artifact directory, array name) of each of the function's arguments.
    """
    for start in range(0, len(sample_indices), batch_size):
        batch_indices = sample_indices[start : start + batch_size]
        stored = (arrays.read_rows(*location, batch_indices) for location in array_locations)
        batch = [
            torch.from_numpy(np.resize(values, (batch_size, *values.shape[1:]))).to(runtime.device) for values in stored
        ]
        with torch.no_grad(), runtime.autocast():
            results = {
                name: result[: len(batch_indices)].half().cpu().numpy() for name, result in function(*batch).items()
            }
        if not all(np.isfinite(result).all() for result in results.values()):
            raise V2GError(
                "the teacher's features are not finite; train it at a lower learning rate, or choose another --backbone"
            )
        yield from ({name: result[index] for name, result in results.items()} for index in range(len(batch_indices)))


class StudentTeacherEnsemble(StudentWrapper):
    """Evaluates a classifier with the logits of its ensemble with its teacher."""

    def __init__(self, model: Artifact, teacher: Artifact, student: str | None, runtime: Runtime) -> None:
        super().__init__(*load_network(model.path, student), Calibration.from_directory(model.path))
        self._model, self._teacher = model, TeacherWrapper.from_directory(teacher.path)
        self._teacher.network.to(runtime.device)
        self.batch_size = min(self.batch_size, self._teacher.batch_size)

    def get_column_specs(self, shapes: Path, views: Path | None = None) -> dict[str, tuple[Path, str]]:
        return super().get_column_specs(shapes) | self._teacher.get_column_specs(shapes, views)

    def predict_with_pose_search(self, batch: PointBatch) -> PoseSearchOutput:
        output, logits = super().predict_with_pose_search(batch), self._teacher.compute_class_logits(batch)
        return output._replace(logits=compute_ensemble_logits(self._model, output, logits.float().cpu().numpy()))
