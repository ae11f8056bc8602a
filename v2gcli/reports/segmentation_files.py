"""Output of a segmented shape as a labelled copy of its file, or a coloured PLY file, and a PNG image."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from v2gcli import progress
from v2gcli.config.settings import POINT_LABELS_AUTO
from v2gcli.datasets.files import SourceFile
from v2gcli.datasets.index import format_part_name
from v2gcli.datasets.naming import GZIP_SUFFIX, get_suffix
from v2gcli.datasets.point_labels import extract_file
from v2gcli.errors import InputError
from v2gcli.inference.inputs import ShapeRef
from v2gcli.inference.scene_segmentation import locate_source_file
from v2gcli.inference.segmentation import Segmentation
from v2gcli.io.file_types import get_format_suffix
from v2gcli.io.labelled_clouds import WRITABLE_SUFFIXES, write_labelled_cloud
from v2gcli.io.output_paths import UniqueNameGenerator, check_output_paths, get_file_ids, get_file_stem
from v2gcli.io.ply import write_ply
from v2gcli.io.point_fields import normalise_field_name
from v2gcli.rendering.colours import get_categorical_colours
from v2gcli.reports.figure import escape_missing_glyphs, use_figure_style
from v2gcli.reports.shape_images import CORNER_CAMERA, get_opposite_camera, render_cloud_image, render_mesh_image
from v2gcli.store.files import write_atomically
from v2gcli.structures.shape import Mesh


def allocate_segmentation_paths(
    shape_refs: Sequence[ShapeRef], directory: Path, force: bool
) -> list[tuple[Path, Path]]:
    """Return the paths of each shape's labelled file and PNG image. A name that is taken gets a numeric suffix.

    A cloud keeps its format if that can hold labels, and any other shape becomes a PLY file.
    """
    inputs, names = get_file_ids(shape_ref.path for shape_ref in shape_refs if shape_ref.path), UniqueNameGenerator()
    paths = []
    for shape_ref in shape_refs:
        file = _find_writable_source(shape_ref)
        suffix = get_suffix(file.name) if file else ".ply"
        base_stem = get_file_stem(shape_ref.name.removesuffix(GZIP_SUFFIX))
        stems = (names.reserve_name(base_stem) for _ in count())
        stem = next(stem for stem in stems if not get_file_ids([directory / f"{stem}{suffix}"]) & inputs)
        paths.append((directory / f"{stem}{suffix}", directory / f"{stem}.png"))
    check_output_paths(
        (path for shape_ref, pair in zip(shape_refs, paths, strict=True) if shape_ref.path for path in pair), force
    )
    return paths


def _find_writable_source(shape_ref: ShapeRef) -> SourceFile | None:
    file = locate_source_file(shape_ref)
    return file if file and get_format_suffix(file.name) in WRITABLE_SUFFIXES else None


def write_segmentation(
    result: Segmentation,
    shape_ref: ShapeRef,
    paths: tuple[Path, Path],
    *,
    point_labels: str | None = None,
    columns: str | None = None,
    force: bool = False,
) -> Path:
    """Write the labelled shape, in the source's coordinates, and its image. Return the labelled file's path.

    Args:
        paths: from `allocate_segmentation_paths`.
        point_labels: the --point-labels of the training files. A field that it names receives the labels.
        columns: the value of --columns.
        force: replace the PLY file that stands in for a source whose format cannot hold these labels.
    """
    output_path, image_path = paths
    colours = get_categorical_colours(np.arange(len(result.parts)))
    file = None if len(result.preview.faces) else _find_writable_source(shape_ref)
    if file:
        try:
            with extract_file(file) as source_path:
                label_field = _choose_output_field(point_labels)
                write_labelled_cloud(
                    source_path,
                    output_path,
                    result.labels,
                    result.confidences,
                    label_field=label_field,
                    columns=columns,
                )
        except InputError as error:
            progress.log_info(f"{error}. Writing only its coordinates and labels, as PLY.")
            file = None
    if not file:
        if output_path.suffix != ".ply":
            output_path = output_path.with_name(f"{output_path.name}.ply")
            check_output_paths([output_path], force)
        shape, element_colours = result.shape, colours[np.searchsorted(list(result.parts), result.labels)]
        with write_atomically(output_path) as temporary_path:
            write_ply(temporary_path, shape.vertices, shape.faces, colours=element_colours, labels=result.labels)
    ranks = np.searchsorted(list(result.parts), result.labels[:: result.preview_stride])
    with write_atomically(image_path) as image_file, use_figure_style():
        _build_segmentation_figure(result, ranks, colours).savefig(image_file, format="png", bbox_inches="tight")
    return output_path


def _choose_output_field(point_labels: str | None) -> str | None:
    """Return the field to write, or None for the file's conventional one.

    A column number may mean another field in this file. Naming `classification` would make LAS noise points valid,
    which it was not when the file was read.
    """
    is_conventional = normalise_field_name(point_labels or POINT_LABELS_AUTO) in (POINT_LABELS_AUTO, "classification")
    return None if is_conventional or str(point_labels).isdecimal() else point_labels


def _render_segmentation(
    result: Segmentation, ranks: np.ndarray, colours: np.ndarray, camera: np.ndarray
) -> np.ndarray:
    normalised = result.preview
    if len(normalised.faces):
        return render_mesh_image(
            Mesh(normalised.vertices, normalised.faces, ranks[normalised.face_indices]), colours, camera
        )
    return render_cloud_image(normalised.points, ranks[normalised.source_indices], colours, camera)


def _build_segmentation_figure(result: Segmentation, ranks: np.ndarray, colours: np.ndarray) -> Figure:
    """Draw the shape from two opposite sides, with a legend."""
    figure = Figure(figsize=(7, 3.5), dpi=80)
    axes = figure.subplots()
    axes.imshow(
        np.hstack(
            [
                _render_segmentation(result, ranks, colours, camera)
                for camera in (CORNER_CAMERA, get_opposite_camera(CORNER_CAMERA))
            ]
        )
    )
    axes.set_axis_off()
    axes.set_title(escape_missing_glyphs(f"{Path(result.file).name}: {result.category}"))
    names = [
        escape_missing_glyphs(name if name == format_part_name(number) else f"{number} {name}")
        for number, name in result.parts.items()
    ]
    patches = [Patch(color=colour / 255) for colour in colours]
    axes.legend(patches, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
