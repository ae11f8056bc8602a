"""Finding and deleting the artifacts and unfinished builds that a store does not need."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from v2gcli import progress
from v2gcli.store.artifact import Artifact
from v2gcli.store.store import Store

_TRAINED_KINDS = ("model", "teacher")


class SourceState(Enum):
    """The state of the files that an import read."""

    UNCHANGED = auto()
    CHANGED = auto()
    MISSING = auto()


GetSourceState = Callable[[Artifact], SourceState]


@dataclass(frozen=True)
class GarbageEntry:
    path: Path
    reason: str
    size: int

    @property
    def name(self) -> str:
        return self.path.name


def compute_freed_bytes(directories: Sequence[Path]) -> list[int]:
    """Return the bytes freed by deleting each directory in order. A shared file counts with its last hard link."""
    links: Counter[tuple[int, int]] = Counter()
    sizes = [0] * len(directories)
    for index, directory in enumerate(directories):
        for status in [] if directory.is_symlink() else _iter_file_stats(directory):
            links[status.st_dev, status.st_ino] += 1
            sizes[index] += status.st_size if links[status.st_dev, status.st_ino] == status.st_nlink else 0
    return sizes


def _iter_file_stats(directory: Path) -> Iterator[os.stat_result]:
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # a concurrent gc may have deleted it
                yield os.lstat(f"{parent}/{name}")


def find_garbage(
    store: Store,
    requested_directories: Collection[Path] = (),
    *,
    include_training_data: bool = False,
    get_source_state: GetSourceState = lambda _: SourceState.MISSING,
) -> list[GarbageEntry]:
    """List `requested_directories` or, if empty, interrupted builds and data that no model, teacher or report uses.

    Shapes whose source is missing may be the only copy of the data, so they are garbage only when named.

    Args:
        get_source_state: gives the state of an `import` artifact's source files. The default keeps every import.
        include_training_data: also the data that models and teachers came from, if it can be rebuilt.
    """
    reasons = (
        dict.fromkeys(requested_directories, "named")
        if requested_directories
        else _find_unreferenced_directories(store, get_source_state, include_training_data)
    )
    idle_paths = [path for path in reasons if not store.is_busy(path.name)]
    return [
        GarbageEntry(path, reasons[path], size)
        for path, size in zip(idle_paths, compute_freed_bytes(idle_paths), strict=True)
    ]


def delete_garbage(store: Store, garbage: GarbageEntry) -> bool:
    """Delete the entry. Return False if it no longer exists or a running stage has locked it."""
    with store.try_exclusive_lock(garbage.name) as is_locked:
        if not is_locked or not garbage.path.exists():
            return False
        if garbage.path.is_symlink():
            garbage.path.unlink()
            return True
        workspace = store.get_workspace(garbage.name)
        if garbage.path != workspace.root:
            # Rename first, so that a partly deleted artifact is never visible under its name.
            workspace.discard_files()
            workspace.root.mkdir(parents=True)
            garbage.path.rename(workspace.root / "deleted")
        workspace.discard_files()
    return True


def _find_unreferenced_directories(
    store: Store, get_source_state: GetSourceState, include_training_data: bool
) -> dict[Path, str]:
    artifacts = {artifact.name: artifact for artifact in store.list_artifacts() if not artifact.path.is_symlink()}
    results = {name for name, artifact in artifacts.items() if artifact.kind in (*_TRAINED_KINDS, "report")}
    referenced_names = set(results)
    # An interrupted training run can be resumed, so it is deleted only by name and its inputs are kept.
    training_builds = [path for path in store.list_unfinished_builds() if path.name.startswith(_TRAINED_KINDS)]
    pending_names = [name for result_name in referenced_names for name in _list_parent_names(artifacts[result_name])]
    pending_names += [name for path in training_builds for name in store.get_workspace(path.name).read_parent_names()]
    while pending_names:
        if (name := pending_names.pop()) in artifacts and name not in referenced_names:
            referenced_names.add(name)
            pending_names += _list_parent_names(artifacts[name])
    reasons = {}
    for name, artifact in artifacts.items():
        if name in results or (name in referenced_names and not include_training_data):
            continue
        state = _get_origin_state(artifact, get_source_state)
        if state is SourceState.UNCHANGED and name in referenced_names:
            reasons[artifact.path] = "can be rebuilt"
        elif state is SourceState.MISSING or name in referenced_names:
            progress.log_info(
                f"keeping {name}: it cannot be rebuilt, since its source is {state.name.lower()}. "
                f"`v2g gc {artifact.key} --delete` deletes it."
            )
        else:
            reasons[artifact.path] = "no model, teacher or report came from it"
    interrupted_builds = (
        path for path in store.list_unfinished_builds() if path not in training_builds and not path.is_symlink()
    )
    return reasons | dict.fromkeys(interrupted_builds, "interrupted")


def _get_origin_state(artifact: Artifact, get_source_state: GetSourceState) -> SourceState:
    """The state of what `artifact` is built from: an import's files, or the shapes that a subset was taken from."""
    if artifact.stage == "import":
        return get_source_state(artifact)
    if artifact.kind == "shapes" and "whole" in artifact.parents and artifact.find_parent("whole") is None:
        return SourceState.MISSING
    return SourceState.UNCHANGED


def _list_parent_names(artifact: Artifact) -> list[str]:
    return [f"{link['kind']}-{link['key']}" for link in artifact.parents.values()]
