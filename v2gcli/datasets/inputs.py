"""Resolution of command arguments and JSONL streams into artifacts and data sources."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from v2gcli.config.fields import InputPath
from v2gcli.datasets.downloads import DATASET_NAMES, get_cache_directory
from v2gcli.datasets.sources import stat_path
from v2gcli.errors import InputError
from v2gcli.io.text import decode_head, decode_text
from v2gcli.store.artifact import MANIFEST_FILE, Artifact, is_artifact
from v2gcli.store.bundle import is_bundle, open_bundle
from v2gcli.store.model_config import WEIGHTS_FILE
from v2gcli.store.store import Store

DEMO = "demo"
MAX_STREAM_BYTES = 1 << 24


@dataclass(frozen=True)
class MissingArtifact:
    """A stream's line that cannot be resolved. `message` is the error for a command that needs the artifact."""

    kind: str
    message: str


@dataclass
class StageInputs:
    """A stage's resolved inputs.

    Attributes:
        artifacts: in argument order; the last is the primary input.
        stream_lines: the stream line of each artifact that had one, by key, to be forwarded unchanged.
        sources: data that is not imported yet: paths and data set names.
        missing: by key, the artifacts that a stream names before its last line and that no longer exist.
    """

    artifacts: list[Artifact] = field(default_factory=list)
    stream_lines: dict[str, str] = field(default_factory=dict)
    sources: list[Path | str] = field(default_factory=list)
    missing: dict[str, MissingArtifact] = field(default_factory=dict)

    @classmethod
    def from_arguments(cls, store: Store, arguments: InputPath | Sequence[InputPath]) -> "StageInputs":
        inputs = cls()
        for argument in arguments if isinstance(arguments, list | tuple) else [arguments]:
            inputs.add_argument(store, argument)  # type: ignore[arg-type]
        return inputs

    def add_argument(self, store: Store, argument: InputPath) -> None:
        """Resolve an artifact directory, bundle, stream, data path, data set name or artifact key, in that order."""
        path = Path(argument).expanduser()
        if not str(argument):
            raise InputError("an argument is empty; is a variable unset?")
        status = stat_path(path)
        if path.name == MANIFEST_FILE and is_artifact(path.parent):
            path = path.parent
        if is_artifact(path):
            self._append_artifact(Artifact.open(path))
        elif is_bundle(path):
            self._append_artifact(open_bundle(path, get_cache_directory() / "bundles"))
        elif _is_stream(path):
            with path.open("rb") as file:
                self.add_stream(store, file.read(MAX_STREAM_BYTES + 1), str(path), path.resolve().parent)
        elif path.is_dir() and (path / "arrays.zarr").is_dir():
            self._append_artifact(Artifact.open(path))  # raises the manifest's error
        elif status:
            self.sources.append(path)
        elif argument == DEMO or argument in DATASET_NAMES:
            self.sources.append(str(argument))
        elif artifact := store.find_artifact(str(argument)):
            self._append_artifact(artifact)
        else:
            raise InputError(
                f"{argument}: no such file or directory, data set name ({', '.join([DEMO, *DATASET_NAMES])}) "
                f"or artifact key in {store.root}"
            )

    def add_stream(self, store: Store, data: bytes, origin: str, stream_directory: Path) -> None:
        """Resolve each line. Only the last must exist, since `gc` deletes whatever a result was not built from.

        Args:
            origin: the stream's name in messages.
            stream_directory: where the search starts for artifacts that have moved together with the stream.
        """
        if len(data) > MAX_STREAM_BYTES:
            raise InputError(f"{origin} is not a v2g stream: it is over {MAX_STREAM_BYTES >> 20} MB long")
        lines = [
            (line_number, text)
            for line_number, text in enumerate(decode_text(data, origin).split("\n"), 1)
            if text.strip()
        ]
        if not lines:
            raise InputError(f"{origin} is empty: the stage before this one failed, or no input was named")
        for line_number, text in lines:
            try:
                line = json.loads(text)
                key, path = str(line["key"]), Path(line["path"])
            except (ValueError, KeyError, TypeError, RecursionError):
                raise InputError(
                    f"{origin}, line {line_number}, is not from a v2g stage: {text[:60]!r}. "
                    "Pipe in a stage's output, and name files and directories as arguments."
                ) from None
            artifact = store.find_artifact(key) or (Artifact.open(path) if is_artifact(path) else None)
            if artifact is None and (artifact := _find_moved_artifact(path, stream_directory)):
                text = json.dumps(line | {"path": str(artifact.path)})  # the next stage in a pipe cannot search
            self.stream_lines.setdefault(key, text.rstrip("\r"))
            if artifact is not None and artifact.key == key:
                self._append_artifact(artifact)
            else:
                message = (
                    f"{origin}, line {line_number}: {line.get('kind')} {key} is neither in {store.root} nor at {path}. "
                    "Run the stage that made it again."
                )
                if line_number == lines[-1][0]:
                    raise InputError(message)
                self.missing[key] = MissingArtifact(str(line.get("kind")), message)

    def require_resolved(self, kind: str) -> None:
        """Raise if a line of this `kind` is missing, so that no other artifact silently replaces it."""
        resolved_keys = {artifact.key for artifact in self.artifacts}
        for key, missing in self.missing.items():
            if missing.kind == kind and key not in resolved_keys:
                raise InputError(missing.message)

    def _append_artifact(self, artifact: Artifact) -> None:
        self.artifacts = [other for other in self.artifacts if other.key != artifact.key] + [artifact]


def _find_moved_artifact(recorded_path: Path, stream_directory: Path) -> Artifact | None:
    """Search for each suffix of `recorded_path` under `stream_directory` and its ancestors, nearest first."""
    candidates = (
        directory.joinpath(*recorded_path.parts[start:])
        for directory in (stream_directory, *stream_directory.parents)
        for start in range(len(recorded_path.parts))
    )
    return next((Artifact.open(path) for path in candidates if is_artifact(path)), None)


def _is_stream(path: Path) -> bool:
    if not path.is_file():
        return path.is_fifo()
    with path.open("rb") as file:
        start = decode_head(file.read(4096)).lstrip()
    return path.suffix == ".jsonl" or (start.startswith("{") and '"key"' in start.partition("\n")[0])


def get_primary_input(inputs: StageInputs, expected: str) -> Artifact:
    """Return the last input artifact. `expected` describes it in the error for a non-artifact input."""
    for source in inputs.sources:
        if Path(source).name == WEIGHTS_FILE or Path(source, WEIGHTS_FILE).exists():
            raise InputError(
                f"{source}: a model is an entire directory, with its {MANIFEST_FILE}. Copy and name that directory."
            )
        raise InputError(
            f"{source} is not an artifact. Name {expected} first: its directory, its key or a saved stream."
        )
    return inputs.artifacts[-1]


def get_model_input(inputs: StageInputs) -> Artifact:
    """Return the primary input, which must be a model artifact."""
    primary_input = get_primary_input(inputs, "a model")
    if primary_input.kind != "model":
        raise InputError(
            f"{primary_input.name} is a {primary_input.kind} artifact. Name a model, which `distill` makes."
        )
    return primary_input
