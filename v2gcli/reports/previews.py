"""What a page shows of a shape: its thumbnail, its real dimensions, and compact geometry for the 3D viewer."""

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from v2gcli import progress
from v2gcli.config.settings import RenderSettings
from v2gcli.geometry.frames import compute_principal_axes, convert_quaternion_to_matrix
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.store import arrays
from v2gcli.store.artifact import Artifact
from v2gcli.structures.shape import Mesh

THUMBNAIL_VIEW_COUNT = 4
# The cameras face the sides of an aligned box. After this rotation about the up axis, each image shows three sides.
_THUMBNAIL_ROTATION = convert_quaternion_to_matrix(np.array([np.cos(0.48), 0, 0, np.sin(0.48)]))
_THUMBNAIL_SIZES = {1200: 192, 4000: 144, np.inf: 96}  # pixels, by the maximum number of views on the page
_THUMBNAIL_PALETTE = np.vstack([[255, 255, 255], np.linspace([40, 58, 84], [214, 226, 240], 255)]).astype(np.uint8)
# A vertex or a face takes 6 bytes. The first limit is for all the shapes of a page.
_MAX_PAGE_ELEMENTS, _MAX_SHAPE_ELEMENTS = 1_024_000, 60_000
_QUANTISATION_LEVELS = 2**16 - 1
_CLUSTERING_RESOLUTIONS = (160, 64, 28)  # cells along each axis
_MAX_PRINCIPAL_BOX_RATIO = 0.8


@dataclass(frozen=True)
class ShapePreview:
    """A shape on a page. `image` is a data URL, and `geometry` is the result of `encode_geometry`."""

    image: str
    dimensions: list[float]
    geometry: dict[str, object]


def compute_dimensions(points: np.ndarray, mesh: Mesh | None, radius: float) -> list[float]:
    """Return the sides of the bounding box, in the source's units and to four significant digits.

    They are the width, depth and height. For an oblique shape, whose box along its principal axes is clearly smaller,
    they are the sides along those axes.

    Args:
        points: (P, 3) in the canonical frame, as is `mesh`.
        radius: the unit of that frame, in the source's units.
    """
    vertices = mesh.vertices if mesh else points
    sides, principal_sides = np.ptp(vertices, axis=0), np.ptp(vertices @ compute_principal_axes(points), axis=0)
    # The margin keeps the volumes of flat shapes comparable.
    if np.prod(principal_sides + 0.01) < _MAX_PRINCIPAL_BOX_RATIO * np.prod(sides + 0.01):
        sides = principal_sides
    return [float(f"{side * radius:.4g}") for side in sides.astype(float).round(6)]


def encode_geometry(points: np.ndarray, mesh: Mesh | None, max_elements: int) -> dict[str, object]:
    """Encode a shape for viewer.js in at most `max_elements` vertices and faces.

    A larger mesh is simplified by vertex clustering, and replaced by its `points` if that is not enough.

    Returns:
        `vertices` and `faces` as base64 of little-endian uint16 triples, and `extents`, the sides of the box to which
        the vertices are quantised.
    """
    meshes = _iter_simplified_meshes(mesh) if mesh else ()
    selected = next((level for level in meshes if len(level.vertices) + len(level.faces) <= max_elements), None)
    if selected is None:
        selected = Mesh(np.random.default_rng(0).permutation(points)[:max_elements], np.empty((0, 3)))

    def encode_array(values: np.ndarray) -> str:
        return base64.b64encode(values.astype("<u2").tobytes()).decode()

    return {
        "vertices": encode_array(_quantise(selected.vertices, _QUANTISATION_LEVELS)),
        "faces": encode_array(selected.faces),
        "extents": np.ptp(selected.vertices, axis=0).astype(float).round(6).tolist(),
    }


def _quantise(vertices: np.ndarray, level_count: int) -> np.ndarray:
    """Map (V, 3) coordinates to integers from 0 to `level_count`, scaling each axis separately."""
    fractions = (vertices - vertices.min(0)) / np.maximum(np.ptp(vertices, axis=0), 1e-12)
    return np.rint(fractions * level_count).astype(np.int64)


def _iter_simplified_meshes(mesh: Mesh) -> Iterator[Mesh]:
    """Yield the mesh, and then coarser versions in which the vertices of each grid cell are merged."""
    yield mesh
    for resolution in _CLUSTERING_RESOLUTIONS:
        cells = _quantise(mesh.vertices, resolution) @ (resolution + 1) ** np.arange(3)
        _, representatives, clusters = np.unique(cells, return_index=True, return_inverse=True)
        faces = clusters[mesh.faces]
        faces = faces[(faces != np.roll(faces, 1, axis=1)).all(1)]
        if len(faces):
            yield Mesh(mesh.vertices[representatives], faces)


def render_thumbnail_url(points: np.ndarray, mesh: Mesh | None, view_count: int, page_shape_count: int) -> str:
    """Return a data URL of `view_count` square views in a row, on white. They are smaller on a page of many shapes."""
    from PIL import Image

    from v2gcli.rendering.renderer import render_shape

    size = next(size for max_views, size in _THUMBNAIL_SIZES.items() if view_count * page_shape_count <= max_views)
    rotated_mesh = mesh and Mesh(mesh.vertices @ _THUMBNAIL_ROTATION.T, mesh.faces)
    settings = RenderSettings(views=THUMBNAIL_VIEW_COUNT, size=size, shading="grey")
    views = render_shape(rotated_mesh, points @ _THUMBNAIL_ROTATION.T, None, settings).colour[:view_count, :, :, 0]
    image = Image.fromarray(_THUMBNAIL_PALETTE.take(np.hstack([*views]), axis=0))
    image.save(buffer := io.BytesIO(), "WEBP", quality=70, method=1)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def build_preview(
    points: np.ndarray, mesh: Mesh | None, radius: float, view_count: int, page_shape_count: int
) -> ShapePreview:
    """Build the preview of one of `page_shape_count` shapes, which divide a page's size limit among them."""
    return ShapePreview(
        render_thumbnail_url(points, mesh, view_count, page_shape_count),
        compute_dimensions(points, mesh, radius),
        encode_geometry(points, mesh, min(_MAX_PAGE_ELEMENTS // page_shape_count, _MAX_SHAPE_ELEMENTS)),
    )


def build_stored_previews(shapes: Artifact, sample_indices: Iterable[int], view_count: int) -> dict[int, ShapePreview]:
    """Return previews by sample index."""
    indices, radii = set(sample_indices), arrays.open_array(shapes.path, "radii")[:]
    return {
        index: build_preview(points, mesh, radii[index], view_count, len(indices))
        for index, points, mesh in _iter_stored_shapes(shapes, indices)
    }


def render_stored_thumbnails(shapes: Artifact, sample_indices: Iterable[int]) -> dict[int, str]:
    """Return data URLs of one view, by sample index."""
    indices = set(sample_indices)
    return {
        index: render_thumbnail_url(points, mesh, 1, len(indices))
        for index, points, mesh in _iter_stored_shapes(shapes, indices)
    }


def _iter_stored_shapes(shapes: Artifact, sample_indices: set[int]) -> Iterator[tuple[int, np.ndarray, Mesh | None]]:
    indices = sorted(sample_indices)
    with progress.open_progress_bar("Rendering thumbnails", len(indices)) as advance:
        for block in arrays.split_into_blocks(len(indices)):
            chunk = indices[block.start : block.stop]
            points, meshes = arrays.read_rows(shapes.path, "points", chunk), load_meshes(shapes.path, chunk)
            yield from zip(chunk, points, meshes, strict=True)
            advance(len(chunk))
