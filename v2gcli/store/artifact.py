"""A finished artifact (a directory with a manifest), and the metadata that lets stages plan without opening arrays."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from v2gcli.errors import InputError
from v2gcli.store.files import compute_file_digest, compute_json_digest, read_json
from v2gcli.store.migrations import migrate_manifest, require_supported_format


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How files are sampled into points. Auxiliary inputs (`eval --on`) follow the model's or the primary input's.

    Attributes:
        points: the number of points per shape.
        up: the up axis of files whose layout and format declare none.
        overruled_up: the declared axes that --up overrode, such as "format y".
        keep_strays: whether outlier points and triangles are kept.
        upsamples: whether a sparse cloud is padded with new points, instead of repeated ones.
        converts_units: whether sizes are in the standard unit (see `Shape.unit_scale`), instead of each file's own.
        removes_ground: whether a ground under a point cloud is removed. It is set if the imported shapes have none.
        rejects_scenes: whether a scene of many objects is unknown. It is set if the imported shapes are single objects.
        point_labels: the value of --point-labels that reads further part-labelled files; None without parts.
        crop_size: the side of the crops that a large cloud is cut into, in the standard unit; 0 for no crops.
        whole_height: if the imported clouds were not cropped, their height, and `crop_size` is their width; else 0.
    """

    points: int
    up: str = "z"
    overruled_up: list[str] = field(default_factory=list)
    sampler: str = "builtin"
    keep_strays: bool = False
    upsamples: bool = False
    converts_units: bool = False
    removes_ground: bool = False
    rejects_scenes: bool = False
    point_labels: str | None = None
    crop_size: float = 0.0
    whole_height: float = 0.0

    @property
    def is_cropped(self) -> bool:
        return bool(self.crop_size and not self.whole_height)

    @classmethod
    def from_attributes(cls, source: Any) -> Self:
        """Copy the fields that `source`, such as a model config, has as attributes."""
        return cls(**{entry.name: getattr(source, entry.name) for entry in fields(cls) if hasattr(source, entry.name)})


@dataclass(frozen=True, kw_only=True)
class ShapesInfo(SamplingConfig):
    """The metadata (`facts`) in the manifest of a `shapes` artifact. A missing field takes its default.

    Attributes:
        layouts: each source's layout.
        parts: the [class, part name] of each part label.
        views: the layout's default number of cameras.
        count: the number of shapes in all splits.
        meshes: the number of shapes that are meshes.
        train: the size of the training split, including unlabelled shapes.
        labelled_train: the number of training shapes with a class.
        unlabelled_train: the number with no class that duplicate no validation or test shape.
        rotated: whether each shape was randomly rotated.
        made_split: whether v2g chose the test split, because the source had none.
        attributes: the per-point attributes that every shape has.
    """

    layouts: list[str]
    classes: list[str] = field(default_factory=list)
    parts: list[list[str]] = field(default_factory=list)
    views: int = 12
    count: int = 0
    meshes: int = 0
    train: int = 0
    labelled_train: int = 0
    unlabelled_train: int = 0
    rotated: bool = False
    made_split: bool = False
    attributes: list[str] = field(default_factory=list)

    @classmethod
    def from_manifest(cls, manifest: dict[str, Any]) -> Self:
        """Read the manifest's metadata, ignoring unknown fields."""
        metadata = manifest["facts"]
        return cls(**{entry.name: metadata[entry.name] for entry in fields(cls) if entry.name in metadata})

    def to_metadata(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def sampling(self) -> SamplingConfig:
        return SamplingConfig.from_attributes(self)


MANIFEST_FILE = "manifest.json"
_REQUIRED_MANIFEST_FIELDS = {"kind", "key", "stage", "settings", "parents", "summary", "facts", "files", "run"}
_MANIFEST_PREFIX_PATTERN = re.compile(rb'\s*{\s*"format":\s*\d+,\s*"package_version":')


@dataclass(frozen=True, eq=False)
class Artifact:
    """The result of a stage. It is accepted wherever a path is.

    Attributes:
        cached: True if the stage found it in the store, False if the stage built it.
    """

    path: Path
    manifest: dict[str, Any] = field(repr=False)
    cached: bool = True

    @classmethod
    def open(cls, path: Path) -> "Artifact":
        try:
            manifest = read_json(path / MANIFEST_FILE)
            version = int(manifest["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path}: not a v2g artifact, or its {MANIFEST_FILE} is damaged ({error})") from error
        require_supported_format(path, version, manifest.get("package_version"))
        if missing := _REQUIRED_MANIFEST_FIELDS - manifest.keys():
            raise InputError(f"{path}: its {MANIFEST_FILE} is damaged (it lacks {', '.join(sorted(missing))})")
        return cls(path.absolute(), migrate_manifest(manifest))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def kind(self) -> str:
        return self.manifest["kind"]

    @property
    def key(self) -> str:
        return self.manifest["key"]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.key}"

    @property
    def stage(self) -> str:
        return self.manifest["stage"]

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest["settings"]

    @property
    def summary(self) -> dict[str, Any]:
        """Counts, and scores in percent."""
        return self.manifest["summary"]

    @cached_property
    def info(self) -> ShapesInfo:
        """The classes, counts and sampling of a `shapes` artifact."""
        if self.kind != "shapes":
            raise InputError(f"{self.name} is a {self.kind} artifact, but a shapes artifact is needed here")
        return ShapesInfo.from_manifest(self.manifest)

    @property
    def parents(self) -> dict[str, dict[str, str]]:
        """By role: each parent's kind, key, digest and path when this was built."""
        return self.manifest["parents"]

    @property
    def digest(self) -> str:
        """The digest of all file checksums."""
        return self.manifest["digest"]

    def to_stream_record(self) -> dict[str, Any]:
        """Return the JSON object that represents the artifact in a stream."""
        return {
            "kind": self.kind,
            "key": self.key,
            "path": str(self.path),
            "cached": self.cached,
            "summary": self.summary,
        }

    def find_parent(self, role: str) -> "Artifact | None":
        """Look for the parent in this artifact's store, then at its recorded path. Return None if it is in neither."""
        link = self.parents[role]
        candidate_paths = (self.path.parent / f"{link['kind']}-{link['key']}", self.path.parent / link["path"])
        return next(
            (
                Artifact.open(candidate.resolve())
                for candidate in candidate_paths
                if (candidate / MANIFEST_FILE).exists()
            ),
            None,
        )

    def get_parent(self, role: str) -> "Artifact":
        """Return the parent with this `role`. Raise InputError if it was deleted, or rebuilt with other contents."""
        parent, link = self.find_parent(role), self.parents[role]
        if parent is None:
            raise InputError(
                f"{self.name} was made from {link['kind']}-{link['key']}, which is gone. Run its pipeline again."
            )
        if parent.digest != link["digest"]:
            raise InputError(f"{self.name} is stale: {parent.name} has been rebuilt since. Run its pipeline again.")
        return parent

    def iter_integrity_errors(self, *prefixes: str) -> Iterator[str]:
        """Yield a message per missing or altered file. `prefixes`, if any, restrict the file names that are checked."""
        if not prefixes and self.digest != compute_json_digest(self.manifest["files"]):
            yield f"{MANIFEST_FILE} has been altered"
        for name, digest in self.manifest["files"].items():
            if not name.startswith(prefixes or ""):
                continue
            try:
                if compute_file_digest(f"{self.path}/{name}") != digest:
                    yield f"{name} has been altered"
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                yield f"{name} is missing"

    def verify_checksums(self) -> None:
        if integrity_error := next(self.iter_integrity_errors(), None):
            raise InputError(
                f"{self.path} is damaged: {integrity_error}. Delete that directory and run its pipeline again."
            )


def is_artifact(path: Path) -> bool:
    """Check the first bytes of manifest.json: data directories can have such a file too, and ours can be 30 MB."""
    try:
        with (path / MANIFEST_FILE).open("rb") as file:
            return _MANIFEST_PREFIX_PATTERN.match(file.read(256)) is not None
    except (OSError, ValueError):
        return False
