"""The artifact store: lookup, builds under a lock, memoised values and fingerprints of source files.

Locks are advisory `flock` locks, which NFS and Lustre share between machines and which end with their process.
"""

import fcntl
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from v2gcli import progress
from v2gcli.config.fields import InputPath
from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import (
    STORE_MARKER,
    compute_file_digest,
    compute_json_digest,
    is_artifact_name,
    read_json,
    write_json,
)
from v2gcli.store.plan import KEY_LENGTH, BuildPlan
from v2gcli.store.workspace import BuildResult, Workspace


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Yield whether the exclusive lock was acquired without blocking. If so, it is held until the block ends."""
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        except BlockingIOError:
            is_held = False
        yield is_held


@contextmanager
def hold_lock(path: Path, wait_message: str | None = None, *, shared: bool = False) -> Iterator[None]:
    """Hold the lock, logging `wait_message` if acquiring it blocks."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if wait_message:
                progress.log_info(wait_message)
            fcntl.flock(file, mode)
        yield


Builder = Callable[[Workspace], BuildResult]
_KEY_PATTERN = re.compile(rf"([a-z]+-)?([0-9a-f]{{6,{KEY_LENGTH}}})")
_ARTIFACT_DIRECTORY_GLOB = "*-" + "[0-9a-f]" * KEY_LENGTH


def _match_key_prefix(key: str, directories: list[Path]) -> list[Path]:
    match = _KEY_PATTERN.fullmatch(key)
    matches = [directory for directory in directories if match and directory.match(f"{match[1] or '*-'}{match[2]}*")]
    if len(names := sorted({directory.name for directory in matches})) > 1:
        raise InputError(f"{key} could be {' or '.join(names)}; give more of the key")
    return matches


def get_default_store_root() -> Path:
    """Return ./artifacts, or ./v2g-artifacts if the former holds unrelated files."""
    default_root, fallback_root = Path("artifacts"), Path("v2g-artifacts")
    if (fallback_root / STORE_MARKER).exists():
        return fallback_root
    try:
        names = [child.name for child in default_root.iterdir()]
    except FileNotFoundError:
        return fallback_root if default_root.is_symlink() else default_root
    except OSError:
        return fallback_root
    # Repositories track an otherwise empty directory with a README or a hidden file.
    is_unused = all(name.startswith(".") or name == "README.md" for name in names)
    return default_root if is_unused or STORE_MARKER in names or any(map(is_artifact_name, names)) else fallback_root


class Store:
    def __init__(self, root: InputPath | None = None) -> None:
        self.root = Path(root or os.environ.get("V2G_ARTIFACTS") or get_default_store_root()).expanduser().absolute()
        self._verified: set[tuple[Path, str]] = set()

    def list_directories(self, kind: str = "*") -> list[Path]:
        return sorted(self.root.glob(_ARTIFACT_DIRECTORY_GLOB.replace("*", kind)))

    def list_artifacts(self, kind: str = "*") -> list[Artifact]:
        """Return the readable artifacts of `kind`, oldest first."""
        artifacts = []
        for directory in self.list_directories(kind):
            try:
                artifacts.append(Artifact.open(directory))
            except InputError as error:
                progress.log_info(str(error))
        return sorted(artifacts, key=lambda artifact: artifact.manifest["run"]["finished"])

    def list_unfinished_builds(self) -> list[Path]:
        return sorted((self.root / ".work").glob(_ARTIFACT_DIRECTORY_GLOB))

    def find_artifact(self, key: str) -> Artifact | None:
        """Find an artifact by its key, a key prefix of six or more digits, or its directory name."""
        directories = _match_key_prefix(key, self.list_directories())
        return Artifact.open(directories[0]) if directories else None

    def find_directories(self, key: str) -> list[Path]:
        """Return the finished and unfinished directories in this store for `key`, which may be a path."""
        path = Path(key)
        is_inside = len(path.parts) == 1 or path.parent.resolve() == self.root.resolve()
        directories = (
            _match_key_prefix(path.name, self.list_directories() + self.list_unfinished_builds()) if is_inside else []
        )
        if not directories:
            raise InputError(f"{key}: no such artifact in {self.root}")
        return directories

    def find_cached_artifact(self, plan: BuildPlan) -> Artifact | None:
        """Return the plan's artifact, or None if it is absent or stale."""
        if not (self.root / plan.name).exists():
            return None
        artifact = Artifact.open(self.root / plan.name)
        return None if plan.find_rebuilt_parents(artifact) else artifact

    def get_or_build(self, plan: BuildPlan, build: Builder, *, force: bool = False, resume_key: Any = None) -> Artifact:
        """Return the plan's artifact, calling `build` unless it is cached.

        Args:
            force: rebuild even if it is cached.
            resume_key: a value, besides the parents, that must be unchanged for an interrupted build to resume.
        """
        if not force and (cached_artifact := self.find_cached_artifact(plan)):
            return cached_artifact
        with self.hold_build_lock(plan.name), self.hold_read_locks(plan.parents.values()):
            if not force and (cached_artifact := self.find_cached_artifact(plan)):
                return cached_artifact
            for parent in plan.parents.values():
                self.verify_artifact(parent)
            workspace = replace(self.get_workspace(plan.name), forced=force)
            resumed = workspace.resume_or_create(plan, resume_key)
            self._log_build_reason(plan, force, resumed)
            start = time.monotonic()
            build_result = build(workspace)
            run = {**build_result.run, "seconds": round(time.monotonic() - start, 1), "resumed": resumed}
            workspace.publish_artifact(plan, replace(build_result, run=run), self.root / plan.name)
            return replace(Artifact.open(self.root / plan.name), cached=False)

    def verify_artifact(self, artifact: Artifact) -> None:
        """Check an input's files against their checksums, once per run."""
        if (artifact.path, artifact.digest) not in self._verified:
            artifact.verify_checksums()
            self._verified.add((artifact.path, artifact.digest))

    def discard_unfinished_build(self, name: str) -> None:
        """Remove a build's unfinished work, unless another process has locked it."""
        if self.get_workspace(name).root.exists():
            with self.try_exclusive_lock(name) as is_locked:
                if is_locked:
                    self.get_workspace(name).discard_files()

    def get_workspace(self, name: str) -> Workspace:
        return Workspace(self.root / ".work" / name)

    @contextmanager
    def hold_build_lock(self, name: str) -> Iterator[None]:
        """Hold the exclusive right to build the artifact `name`."""
        self._create_root()
        message = f"Waiting for another process, which is building the same {name.rpartition('-')[0]} artifact"
        with hold_lock(self._get_lock_path(name, "build"), message):
            yield

    @contextmanager
    def hold_read_locks(self, artifacts: Iterable[Artifact]) -> Iterator[None]:
        """Hold shared locks that stop `gc` from deleting `artifacts`."""
        with ExitStack() as locks:
            for name in {artifact.name for artifact in artifacts}:
                locks.enter_context(hold_lock(self._get_lock_path(name, "use"), shared=True))
            yield

    @contextmanager
    def try_exclusive_lock(self, name: str) -> Iterator[bool]:
        """Yield whether the artifact `name` is idle. If so, no process can build or use it until the block ends."""
        self._create_root()
        with (
            try_lock(self._get_lock_path(name, "build")) as has_build_lock,
            try_lock(self._get_lock_path(name, "use")) as has_use_lock,
        ):
            yield has_build_lock and has_use_lock

    def is_busy(self, name: str) -> bool:
        with self.try_exclusive_lock(name) as is_locked:
            return not is_locked

    def _get_lock_path(self, name: str, purpose: str) -> Path:
        return self.root / ".locks" / f"{name}.{purpose}"

    def get_memo(self, namespace: str, key: str) -> Any:
        """Return the value saved by `set_memo`, or None."""
        with suppress(OSError, ValueError):
            return read_json(self._get_memo_path(namespace, key))

    def set_memo(self, namespace: str, key: str, value: Any) -> None:
        """Save a JSON-serialisable value. Write errors are ignored, so that a read-only store remains usable."""
        with suppress(OSError, InputError):
            self._create_root()
            write_json(self._get_memo_path(namespace, key), value)

    def _get_memo_path(self, namespace: str, key: str) -> Path:
        return self.root / ".memos" / f"{namespace}-{compute_json_digest(key)[:KEY_LENGTH]}.json"

    def _create_root(self) -> None:
        try:
            (self.root / ".locks").mkdir(parents=True, exist_ok=True)
            with (self.root / STORE_MARKER).open("a"):
                pass
        except OSError as error:
            raise InputError(
                f"{self.root}: the store cannot be written ({error.strerror}). "
                "Name another with --artifacts or V2G_ARTIFACTS."
            ) from error

    def _log_build_reason(self, plan: BuildPlan, force: bool, resumed: bool) -> None:
        if resumed:
            progress.log_info(f"Resuming the interrupted build of the {plan.kind} artifact")
        elif not force and (self.root / plan.name).exists():
            roles = plan.find_rebuilt_parents(Artifact.open(self.root / plan.name))
            kinds = " and ".join(sorted({plan.parents[role].kind for role in roles}))
            progress.log_info(f"Rebuilding the {plan.kind} artifact: its input ({kinds}) was rebuilt with new contents")


SourceFiles = list[tuple[str, Path]]
UNREADABLE_DIGEST = "unreadable"


@dataclass(frozen=True)
class Fingerprint:
    """By relative file name: the SHA-256, and the stat signature taken before hashing."""

    digests: dict[str, str]
    stat_signatures: dict[str, list[int]]

    @property
    def digest(self) -> str:
        return compute_json_digest(self.digests)


def read_stat_signatures(files: SourceFiles) -> dict[str, list[int]]:
    """Return each file's size, mtime, ctime and inode. The ctime detects an edit whose mtime was restored."""
    signatures = {}
    for name, path in files:
        try:
            status = path.stat()
            signatures[name] = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        except OSError:
            signatures[name] = []
    return signatures


def compute_fingerprint(store: Store, source: Path, files: SourceFiles) -> Fingerprint:
    """Hash the `files` of `source`, reusing the memoised digest of each file whose stat signature is unchanged."""
    memo_key = str(source.resolve())
    memo = store.get_memo("source", memo_key) or {}
    signatures = read_stat_signatures(files)
    # Some network file systems renumber inodes at each mount, so only a moved file must keep its inode.
    digests = {
        name: memo[name][1]
        for name, signature in signatures.items()
        if name in memo and memo[name][0][:3] == signature[:3]
    }
    changed = [(name, path) for name, path in files if name not in digests]
    if changed:
        # Renaming a directory does not change its files' stat signatures.
        removed_digests = {
            (posixpath.basename(name), *memo[name][0]): memo[name][1] for name in memo.keys() - signatures.keys()
        }
        for name, path in progress.track_progress(changed, f"Checking {source.name}", len(changed)):
            digests[name] = removed_digests.get(
                (posixpath.basename(name), *signatures[name])
            ) or _hash_file_if_readable(path, is_only_file=len(files) == 1)
        # Unreadable files are not memoised, because the error may be transient.
        readable = {
            name: [signatures[name], digests[name]] for name in signatures if digests[name] != UNREADABLE_DIGEST
        }
        if readable != memo:
            store.set_memo("source", memo_key, readable)
    return Fingerprint(digests, signatures)


def _hash_file_if_readable(path: Path, is_only_file: bool) -> str:
    try:
        return compute_file_digest(path)
    except OSError as error:
        if is_only_file:
            raise InputError(f"{path}: {error.strerror}") from error
        return UNREADABLE_DIGEST  # the import lists it with the other bad files
