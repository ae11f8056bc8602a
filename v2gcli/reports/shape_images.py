"""Rendering of shapes as (size, size, 3) uint8 images, and selection of the samples that a figure shows.

A camera is a (3, 3) rotation, as in `geometry.cameras`.
"""

import math
from pathlib import PurePosixPath

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from v2gcli.geometry.cameras import compute_focal_length, get_camera_rotations
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.rendering import rasteriser
from v2gcli.rendering.colours import (
    BACKGROUND_COLOUR,
    DEFAULT_SHAPE_COLOUR,
    Legend,
    build_part_legend,
    get_part_colours,
)
from v2gcli.rendering.rasteriser import SHADING_GREY
from v2gcli.rendering.renderer import encode_pixel_labels
from v2gcli.reports.figure import Thumbnail
from v2gcli.store.arrays import open_array
from v2gcli.store.artifact import Artifact
from v2gcli.store.shapes import NO_LABEL, ShapesReader
from v2gcli.structures.shape import Mesh

IMAGE_SIZE = 192
# Part labels are never blended, so shapes are drawn at twice the size, coloured, and then reduced.
_RENDER_SIZE = 2 * IMAGE_SIZE
_SAMPLE_BUFFER_SIZE = 2 * _RENDER_SIZE
# The field of view is slightly wider than the unit sphere, so that no point's sphere is clipped.
_FOCAL_LENGTH = 0.94 * compute_focal_length(_SAMPLE_BUFFER_SIZE)
_AMBIENT_LIGHT = 0.38
_DEPTH_PALETTE = np.linspace([205, 220, 238], [48, 96, 160], 32).astype(np.uint8)
# This camera sees three sides of an aligned box.
CORNER_CAMERA = get_camera_rotations(4)[0] @ Rotation.from_euler("z", 55, degrees=True).as_matrix()


def get_opposite_camera(camera: np.ndarray) -> np.ndarray:
    """Return the camera rotated by 180 degrees about the up axis."""
    return camera * np.array([-1.0, -1.0, 1.0])


def render_mesh_image(mesh: Mesh, colours: np.ndarray | None = None, camera: np.ndarray = CORNER_CAMERA) -> np.ndarray:
    """Render a mesh. `colours` (parts, 3) colours each face by its part."""
    vertices, faces = np.array(mesh.vertices, np.float64, order="C"), np.array(mesh.faces, np.int32, order="C")
    labels = encode_pixel_labels(None if colours is None else mesh.parts, len(faces))
    samples = np.zeros((_SAMPLE_BUFFER_SIZE, _SAMPLE_BUFFER_SIZE), np.int64)
    normals = rasteriser.compute_face_normals(vertices, faces)
    rasteriser.rasterise_triangles(samples, vertices, faces, normals, labels, camera, _FOCAL_LENGTH, SHADING_GREY)
    return _shade_samples(samples, colours)


def render_cloud_image(
    points: np.ndarray,
    parts: np.ndarray | None = None,
    colours: np.ndarray | None = None,
    camera: np.ndarray = CORNER_CAMERA,
    point_mask: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """Render the (P, 3) points that `point_mask` selects as spheres, whose radius depends on P.

    Without `parts`, the colour encodes depth.
    """
    if parts is None:
        depths = points @ camera[2]
        parts = np.interp(depths, [depths.min(), depths.max()], [0, len(_DEPTH_PALETTE) - 1]).astype(int)
        colours = _DEPTH_PALETTE
    radius, labels = min(0.95 / math.sqrt(len(points)), 0.05), encode_pixel_labels(parts, len(points))[point_mask]
    samples = np.zeros((_SAMPLE_BUFFER_SIZE, _SAMPLE_BUFFER_SIZE), np.int64)
    centres = np.array(points[point_mask], np.float64, order="C")
    rasteriser.rasterise_spheres(samples, centres, radius, labels, camera, _FOCAL_LENGTH, SHADING_GREY)
    return _shade_samples(samples, colours)


def convert_view_to_rgb(view: np.ndarray) -> np.ndarray:
    """Convert a stored (size, size, 1 or 3) view to three channels."""
    return np.repeat(view, 3 // view.shape[2], axis=2)


def colourise_labels(labels: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Convert (size, size) labels, 0 for the background and else part + 1, to an RGB image."""
    return np.vstack([BACKGROUND_COLOUR, colours])[labels]


def _shade_samples(samples: np.ndarray, colours: np.ndarray | None) -> np.ndarray:
    shade = np.zeros((_RENDER_SIZE, _RENDER_SIZE, 1), np.uint8)
    labels = np.zeros((_RENDER_SIZE, _RENDER_SIZE), np.uint8)
    rasteriser.resolve_samples(samples, SHADING_GREY, shade, labels)
    image, foreground = colourise_labels(labels, DEFAULT_SHAPE_COLOUR if colours is None else colours), labels > 0
    light = _AMBIENT_LIGHT + 0.8 * shade[foreground] / 255
    image[foreground] = np.minimum(image[foreground] * light, 255)
    return np.asarray(Image.fromarray(image).reduce(2))


def select_stratified_indices(labels: np.ndarray, count: int) -> np.ndarray:
    """Select `count` indices into `labels` round-robin over the classes, deterministically. Sorted by class."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    rank_in_class = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    # Classes are visited in a shuffled order, so that a small `count` does not favour the first class names.
    precedence = np.random.default_rng(0).permutation(labels.max(initial=0) + 2)[labels[by_class]]
    return by_class[np.sort(np.lexsort([precedence, rank_in_class])[:count])]


class ShapeViewer:
    """Reads and renders single shapes of a `shapes` artifact."""

    def __init__(self, shapes: Artifact) -> None:
        self.artifact = shapes
        self.table = ShapesReader(shapes.path).table
        self.classes: list[str] = shapes.info.classes
        self.parts: list[list[str]] = shapes.info.parts
        self.colours = get_part_colours(self.parts) if self.parts else None

    def get_display_split(self) -> str:
        """Return the first split that has shapes, of val, test and train."""
        return next((split for split in ("val", "test") if len(self.table.get_split_indices(split))), "train")

    def select_samples(self, split: str, count: int) -> list[int]:
        indices = self.table.get_split_indices(split)
        return indices[select_stratified_indices(self.table.labels[indices], count)].tolist()

    def read_sample_array(self, array: str, sample_index: int) -> np.ndarray:
        return open_array(self.artifact.path, array)[sample_index]

    def render_image(
        self, sample_index: int, camera: np.ndarray = CORNER_CAMERA, *, ignore_parts: bool = False
    ) -> np.ndarray:
        """Render the mesh, or the points if there is none, coloured by part unless `ignore_parts`."""
        colours = None if ignore_parts else self.colours
        if (mesh := load_meshes(self.artifact.path, [sample_index])[0]) is not None:
            return render_mesh_image(mesh, colours, camera)
        parts = None if colours is None else self.read_sample_array("parts", sample_index)
        return render_cloud_image(self.read_sample_array("points", sample_index), parts, colours, camera)

    def get_class_name(self, sample_index: int) -> str:
        return "" if self.table.labels[sample_index] == NO_LABEL else self.classes[self.table.labels[sample_index]]

    def get_file_name(self, sample_index: int) -> str:
        return PurePosixPath(self.table.names[sample_index]).name

    def make_thumbnail(self, sample_index: int, images: list[np.ndarray], caption_suffix: str = "") -> Thumbnail:
        """Return a thumbnail whose caption has the shape's class and file name."""
        caption, *detail = filter(None, [self.get_class_name(sample_index), self.get_file_name(sample_index)])
        return Thumbnail(sample_index, images, f"{caption}, {caption_suffix}" if caption_suffix else caption, *detail)

    def build_legend(self, sample_indices: list[int]) -> Legend:
        return build_part_legend(
            self.parts, {self.get_class_name(index) for index in sample_indices} if self.classes else None
        )
