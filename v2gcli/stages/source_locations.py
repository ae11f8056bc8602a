"""Where each import's source files were read from, and whether they are still there unchanged."""

import os
from pathlib import Path

from v2gcli.config.settings import ImportSettings, StageSettings
from v2gcli.datasets.inputs import DEMO, StageInputs
from v2gcli.datasets.label_table import LabelColumns
from v2gcli.datasets.sources import get_label_columns, list_source_files, read_label_records
from v2gcli.errors import InputError
from v2gcli.stages.data_sources import DataSources
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact
from v2gcli.store.garbage_collection import SourceState
from v2gcli.store.store import Store

Sources = list[Path | str]
_MEMO_NAMESPACE = "locations"


def record_location(store: Store, shapes: Artifact, sources: Sources) -> None:
    """Append `sources` to the locations of `shapes`. Identical directories give the same artifact, so it has a list."""
    paths = [str(source.absolute()) if isinstance(source, Path) else source for source in sources]
    location, locations = (
        {"store": str(store.root), "sources": paths},
        store.get_memo(_MEMO_NAMESPACE, shapes.name) or [],
    )
    if location not in locations:
        store.set_memo(_MEMO_NAMESPACE, shapes.name, [*locations, location])


def list_locations(store: Store, shapes: Artifact) -> list[Sources]:
    """Return each list of sources that gave `shapes`, oldest first. The paths need not exist."""
    locations = store.get_memo(_MEMO_NAMESPACE, shapes.name) or []
    if latest_paths := store.get_memo("sources", shapes.name):
        locations.append({"store": str(store.root), "sources": latest_paths})
    return [
        [path if path == DEMO else _relocate_path(path, location["store"], store.root) for path in location["sources"]]
        for location in locations
    ]


def find_unchanged_sources(store: Store, shapes: Artifact) -> Sources | None:
    """Return the oldest location whose files still have the digest that `shapes` was imported with, or None."""
    settings = ImportSettings.from_stored(shapes.settings)
    for sources in list_locations(store, shapes):
        run = StageRun(StageSettings(artifacts=store.root), StageInputs(sources=sources))
        try:
            plan = DataSources.from_run(run, settings).make_import_plan(run, settings, None)
        except (InputError, OSError):
            continue
        if plan.settings["source_digest"] == shapes.settings["source_digest"]:
            return sources
    return None


def get_source_state(store: Store, shapes: Artifact) -> SourceState:
    if find_unchanged_sources(store, shapes) is not None:
        return SourceState.UNCHANGED
    columns = get_label_columns(ImportSettings.from_stored(shapes.settings))
    is_present = any(
        all(_is_present(source, columns) for source in sources) for sources in list_locations(store, shapes)
    )
    return SourceState.CHANGED if is_present else SourceState.MISSING


def _is_present(source: Path | str, columns: LabelColumns) -> bool:
    """Whether a source has a file other than a label table. An unmounted disk leaves an empty directory."""
    if not isinstance(source, Path):
        return True
    try:
        return any(read_label_records(file, columns) is None for _, file in list_source_files(source, columns))
    except (InputError, OSError):
        return False


def _relocate_path(path: str, recorded_root: str, current_root: Path) -> Path:
    """Return the source's new path if it moved together with the store, else `path`."""
    moved_path = Path(os.path.normpath(current_root / os.path.relpath(path, recorded_root)))
    return moved_path if Path(recorded_root) != current_root and moved_path.exists() else Path(path)
