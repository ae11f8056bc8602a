"""Propagation of part probabilities from the sampled points to every face or point of the input."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.special import softmax

from v2gcli.datasets.index import compute_part_labels
from v2gcli.datasets.naming import match_classes
from v2gcli.errors import InputError
from v2gcli.geometry.frames import rotate_to_z_up
from v2gcli.geometry.normalisation import NormalisedShape
from v2gcli.inference.inputs import SampleWithGeometry
from v2gcli.store.model_config import StudentModelConfig
from v2gcli.structures.shape import Shape

VOTE_NEIGHBOUR_COUNT, VOTE_EPSILON = 3, 1e-12
_VOTE_CHUNK_SIZE = 1 << 16


@dataclass(frozen=True)
class Segmentation:
    """A shape's parts.

    Attributes:
        score: the mean probability of each sampled point's top part, in percent.
        parts: the name of each of the category's part numbers, in ascending order. Numbered parts keep the
            numbers of the training files.
        labels: a part number for each of `shape.faces`, or for a cloud each of `shape.vertices`.
        confidences: the probability of each label, from 0 to 1.
        dropped_points: the number of outliers and invalid points removed before sampling; for a cropped cloud, of
            invalid points only. Those in `shape` get the nearest part.
        preview: a sample of every `preview_stride`-th point of the shape, to draw.
    """

    file: str
    category: str
    score: float
    parts: dict[int, str]
    labels: np.ndarray
    confidences: np.ndarray
    dropped_points: int
    read_shape: Callable[[], Shape] = field(repr=False)
    preview: NormalisedShape = field(repr=False)
    preview_stride: int = field(default=1, repr=False)

    @property
    def shape(self) -> Shape:
        """The geometry. A LAS file that was segmented in chunks is read whole only here."""
        return self.read_shape()


def list_categories(model_config: StudentModelConfig) -> list[str]:
    """Return the classes that have parts."""
    return list(dict.fromkeys(class_name for class_name, _ in model_config.parts))


def get_category_index(model_config: StudentModelConfig, category: str | None) -> int:
    """Return the class index of `category`, which may be None for a model of one category."""
    categories = list_categories(model_config)
    if category is None and len(categories) > 1:
        raise InputError(f"this model labels parts, and must be told the shapes' --category: {', '.join(categories)}")
    (index,), unmatched = match_classes([categories[0] if category is None else category], categories)
    if unmatched:
        raise InputError(f"--category {category}: this model knows the parts of {', '.join(categories)}")
    return model_config.classes.index(categories[index])


def get_part_numbers(model_config: StudentModelConfig, category: int) -> np.ndarray:
    """Return the output label of each part of `category`."""
    return compute_part_labels(model_config.parts)[model_config.get_part_labels(category)]


def list_part_names(model_config: StudentModelConfig, category: int) -> dict[int, str]:
    """Return the name of each part of `category`, by its output label in ascending order."""
    names = (model_config.parts[index][1] for index in model_config.get_part_labels(category))
    return dict(sorted(zip(get_part_numbers(model_config, category).tolist(), names, strict=True)))


def compute_part_probabilities(model_config: StudentModelConfig, category: int, logits: np.ndarray) -> np.ndarray:
    """Return (points, parts of `category`) probabilities, from (points, all parts) `logits`."""
    return softmax(logits[:, model_config.get_part_labels(category)], axis=1)


def build_segmentation(
    model_config: StudentModelConfig, category: int, sampled: SampleWithGeometry, logits: np.ndarray
) -> Segmentation:
    """Label the geometry of `sampled` with the parts of `category`, from (sampled points, all parts) `logits`."""
    probabilities = compute_part_probabilities(model_config, category, logits)
    votes = accumulate_part_votes(sampled, probabilities)
    return Segmentation(
        sampled.name,
        model_config.classes[category],
        100 * float(probabilities.max(1).mean()),
        list_part_names(model_config, category),
        get_part_numbers(model_config, category)[votes.argmax(1)],
        (votes.max(1) / votes.sum(1)).astype(np.float32),
        sampled.dropped_points,
        partial(getattr, sampled, "shape"),
        sampled.normalised_shape,
    )


def interpolate_probabilities(
    normalised: NormalisedShape, probabilities: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """Return at (n, 3) source `positions` the inverse-square-distance mean of the nearest samples' `probabilities`."""
    tree, result = KDTree(normalised.points), np.empty((len(positions), probabilities.shape[1]), np.float32)
    for start in range(0, len(positions), _VOTE_CHUNK_SIZE):
        chunk = slice(start, start + _VOTE_CHUNK_SIZE)
        queries = rotate_to_z_up((positions[chunk] - normalised.centre) / normalised.radius, normalised.up)
        distances, nearest = tree.query(queries, VOTE_NEIGHBOUR_COUNT)
        weights = 1 / (distances**2 + VOTE_EPSILON)
        result[chunk] = np.einsum("pk,pkc->pc", weights / weights.sum(1, keepdims=True), probabilities[nearest])
    return result


def accumulate_part_votes(sampled: SampleWithGeometry, probabilities: np.ndarray) -> np.ndarray:
    """Return (triangles or points, parts) votes, from (sampled points, parts) `probabilities`.

    Each element gets the interpolated probabilities, plus every sample that was drawn from it. The triangles of one
    polygon sum their votes, and so get one label.
    """
    shape, normalised = sampled.shape, sampled.normalised_shape
    positions = sum(shape.vertices[corners] for corners in shape.faces.T) / 3 if shape.is_mesh else shape.vertices
    votes = interpolate_probabilities(normalised, probabilities, np.asarray(positions))
    np.add.at(votes, normalised.source_indices, probabilities)
    if shape.polygons is None:
        return votes
    return np.stack([np.bincount(shape.polygons, column) for column in votes.T], axis=1)[shape.polygons]
