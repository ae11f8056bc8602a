"""Export of a dataset as a label table that `import` reads back, and as the labelling page that saves one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from v2gcli import progress
from v2gcli.config.settings import AXES, ImportSettings
from v2gcli.datasets.index import TABLE_LAYOUTS, DatasetIndex, ShapeRef
from v2gcli.datasets.label_table import EXCLUDED
from v2gcli.datasets.layouts import class_directories
from v2gcli.datasets.merged_index import build_dataset_indices, compute_name_prefixes
from v2gcli.datasets.naming import get_base_name, is_archive
from v2gcli.errors import InputError
from v2gcli.reports.labelling_page import (
    CLASS_KEY_COLUMN,
    CONFIRMED_LABEL_COLUMN,
    LabelTable,
    ReviewItem,
    save_labelling_page,
)
from v2gcli.reports.previews import THUMBNAIL_VIEW_COUNT, build_stored_previews
from v2gcli.reports.results import find_root_shapes
from v2gcli.stages.import_shapes import get_import_sources
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import compute_json_digest, read_json
from v2gcli.store.shapes import NO_LABEL, SPLITS, TRAIN, VAL, ShapesReader, ShapeTable
from v2gcli.store.store import Store

_COLUMN_NAMES = ("file", "label", "split", "inside", "up_axis", "library_path", "base_path")
_REQUIRED_COLUMN_COUNT = 3
PRIORITY_COLUMN, SUGGESTED_COLUMN = "priority", "suggested"
FALLBACK_PRIORITY_COLUMN = "labelling_order"  # for a table in which the user has a priority column
_PAGE_COLUMNS = (CONFIRMED_LABEL_COLUMN, CLASS_KEY_COLUMN)
# The layouts in which every shape file under the source directory is a shape of the library.
_DIRECTORY_LAYOUTS = (
    class_directories.CLASS_DIRECTORY_LAYOUT,
    class_directories.UNLABELLED_LAYOUT,
    class_directories.MODELNET,
)


@dataclass(frozen=True)
class _Location:
    """A shape's cells other than its label. A Path is written relative to the table.

    Attributes:
        file: its path, or its name within `inside`.
        split: the split that its source gives.
        inside: the archive, batched array or dataset that contains it, if it is not a separate file.
        up: the up axis, if the user specified it.
        library: the source whose new shapes `import` adds to the table's.
        source: the path or dataset name that it was imported from.
    """

    file: Path | str
    split: str | None
    inside: Path | str | None = None
    up: str | None = None
    library: Path | None = None
    source: Path | str | None = None


def read_table_metadata(shapes: Artifact, *, include_page_columns: bool = False) -> list[dict[str, str]]:
    """Return each shape's other cells in its label table, without the columns that `suggest` and the page add."""
    metadata = ShapesReader(shapes.path).metadata
    omitted = {SUGGESTED_COLUMN, FALLBACK_PRIORITY_COLUMN, *(() if include_page_columns else _PAGE_COLUMNS)}
    # The priorities of `suggest` are distinct integers. Any other column of that name is the user's.
    priorities = [cells[PRIORITY_COLUMN] for cells in metadata if PRIORITY_COLUMN in cells]
    is_generated = len({value for value in priorities if value.isdigit()}) == len(priorities)
    if is_generated and not any(FALLBACK_PRIORITY_COLUMN in cells for cells in metadata):
        omitted.add(PRIORITY_COLUMN)
    return [{column: value for column, value in cells.items() if column not in omitted} for cells in metadata]


def save_review_page(store: Store, shapes: Artifact, review_items: list[ReviewItem], title: str, path: Path) -> None:
    """Write the page on which `review_items` are decided."""
    table, metadata = ShapesReader(shapes.path).table, read_table_metadata(shapes)
    indices = [index for item in review_items for index in item.sample_indices]
    previews = build_stored_previews(shapes, indices, THUMBNAIL_VIEW_COUNT)
    label_table = build_label_table(store, shapes, table, path)
    save_labelling_page(path, title, label_table, review_items, table.names, previews, metadata)


def build_label_table(store: Store, shapes: Artifact, table: ShapeTable, output_path: Path) -> LabelTable:
    """Return the label table of `shapes`, with the other columns of the table that they were imported from.

    A generated split is left empty, since it depends only on the content.

    Args:
        output_path: the table or page that is being written. Paths are relative to its directory.
    """
    locations, modified_time = _find_locations(store, shapes, set(table.names))
    if not locations.keys() >= set(table.names):
        progress.log_info("the store has no record of where these files are, so save the table in their directory")
    directory = Path(os.path.abspath(output_path)).parent  # noqa: PTH100  (a link's own name counts)
    format_shared_path = cache(lambda path: _format_path(path, directory))
    resolve_shared_path = cache(lambda path: str(path.resolve() if isinstance(path, Path) else path))

    def format_row(location: _Location, label: str, split: str | None) -> list[str]:
        inside, library = map(format_shared_path, (location.inside, location.library))
        return [_format_path(location.file, directory), label, split or "", inside, location.up or "", library]

    def compute_shape_id(location: _Location, digest: str) -> str:
        file = location.file
        parent, name = (file.parent, file.name) if isinstance(file, Path) else (location.inside, file)
        return compute_json_digest([resolve_shared_path(parent), name, digest])[:16]

    classes, rows, shape_ids, roots = shapes.info.classes, [], [], set()
    for index, (name, label, split) in enumerate(zip(table.names, table.labels, table.splits, strict=True)):
        location = locations.get(name) or _Location(name, None if split == TRAIN else SPLITS[split])
        class_name = "" if label == NO_LABEL else classes[label]
        rows.append(format_row(location, class_name, "val" if split == VAL else location.split))
        shape_ids.append(compute_shape_id(location, table.digests[index]))
        roots.add(resolve_shared_path(location.library or location.source or directory))
    rows += [format_row(location, "", EXCLUDED) for location in locations.values() if location.split == EXCLUDED]
    # A browser saves a page's table in any directory, and shapes outside the table's directory may not move with it.
    needs_base = output_path.suffix.lower() == ".html" or any((row[3] or row[0]).startswith("../") for row in rows)
    base_path = str(directory.resolve()) if needs_base else ""
    rows = [[*row, base_path] for row in rows]
    columns = [
        column
        for column in range(len(_COLUMN_NAMES))
        if column < _REQUIRED_COLUMN_COUNT or any(row[column] for row in rows)
    ]
    metadata = read_table_metadata(shapes, include_page_columns=True)
    metadata_columns = list(dict.fromkeys(name for cells in metadata for name in cells))
    return LabelTable(
        [_COLUMN_NAMES[column] for column in columns] + metadata_columns,
        [
            [row[column] for column in columns] + [cells.get(name, "") for name in metadata_columns]
            for row, cells in zip(rows, metadata + [{}] * (len(rows) - len(table)), strict=True)
        ],
        shape_ids,
        compute_json_digest(sorted(roots))[:16],
        modified_time,
    )


def _format_path(path: Path | str | None, directory: Path) -> str:
    """Return a Path relative to `directory`, a str unchanged, and an empty string for None."""
    if not isinstance(path, Path):
        return path or ""
    text = os.path.relpath(path, directory)
    if text.startswith(".."):  # The system resolves links before it follows "..".
        text = os.path.relpath(path.parent.resolve() / path.name, directory.resolve())
    text = Path(text).as_posix()
    # Otherwise a leading -, = or # would be escaped as a formula, or read as a comment.
    return text if text[0].isalnum() or text[0] == "." else f"./{text}"


def _find_locations(store: Store, shapes: Artifact, selected_names: set[str]) -> tuple[dict[str, _Location], float]:
    """Return each shape's location by name, and the latest modification of a source's label table in milliseconds.

    Excluded, unreadable and unselected shapes have the split EXCLUDED.
    """
    shapes = find_root_shapes(shapes)
    sources, variant = get_import_sources(store, shapes), shapes.settings.get("variant")
    try:
        dataset_indices = build_dataset_indices(sources, ImportSettings.from_stored(shapes.settings)) if sources else []
    except InputError:  # They have been moved since.
        return {}, 0
    if not dataset_indices:
        return {}, 0
    imported_names = set(ShapesReader(shapes.path).table.names)
    errors = read_json(shapes.path / "census.json")["skipped"] if "skipped" in shapes.summary else []
    axes = shapes.settings["up"].split(", ")  # One for each source; "z (assumed)" if nothing gave it.
    locations, table_paths = {}, list[Path]()
    for source, prefix, dataset_index, axis in zip(
        sources, compute_name_prefixes(sources), dataset_indices, axes, strict=True
    ):
        if dataset_index.layout in TABLE_LAYOUTS and isinstance(source, Path):
            table_paths += source.rglob("*.csv") if source.is_dir() else [source]
        requested_up = axis if axis in AXES and axis != dataset_index.up else None
        for shape_ref, location in _locate_shapes(source, dataset_index, has_variant=variant is not None):
            name = prefix + shape_ref.name
            # A file that was added after the import is neither, and is left for the next import to find.
            is_omitted = name not in selected_names and (
                name in imported_names or any(error.startswith((name, shape_ref.name)) for error in errors)
            )
            split = EXCLUDED if shape_ref.is_excluded or is_omitted else shape_ref.split
            locations[name] = replace(location, split=split, up=requested_up or shape_ref.up, source=source)
    return locations, 1000 * max((path.stat().st_mtime for path in table_paths), default=0)


def _locate_shapes(
    source: Path | str, dataset_index: DatasetIndex, *, has_variant: bool
) -> Iterator[tuple[ShapeRef, _Location]]:
    is_table = dataset_index.layout in TABLE_LAYOUTS
    container = (
        source if isinstance(source, Path) and not is_table and (source.is_dir() or is_archive(source.name)) else None
    )
    directory = container if dataset_index.layout in _DIRECTORY_LAYOUTS and not has_variant else None
    for shape_ref in [*dataset_index.shape_refs, *dataset_index.excluded]:
        file = shape_ref.file
        if shape_ref.container is not None:
            inside, name = shape_ref.container
            yield shape_ref, _Location(name, None, inside, library=shape_ref.library)
        elif file is not None and not file.archived and (is_table or dataset_index.up in (None, "z")):
            yield shape_ref, _Location((file.root / file.name).absolute(), None, library=shape_ref.library or directory)
        elif is_table and shape_ref.batch_location and not shape_ref.batch_location[0].archived:
            array_path = shape_ref.batch_location[0].root / shape_ref.batch_location[0].name
            yield shape_ref, _Location(get_base_name(shape_ref.name), None, array_path, library=shape_ref.library)
        elif is_table and file is None and shape_ref.batch_location is None:
            continue  # The table names a file that does not exist.
        else:  # Reading the shape, or finding its up axis, requires the source's layout.
            yield shape_ref, _Location(shape_ref.name, None, source, library=container)
