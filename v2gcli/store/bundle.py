"""Model bundles: a model or a teacher, with the artifacts that it needs for inference, as one zip file.

The first member is an index with the SHA-256 of every other member. The others are whole artifact directories, side by
side as in a store. Checksums detect damage and edits; they do not authenticate the author.
"""

import hashlib
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import IO

from v2gcli.errors import InputError
from v2gcli.store.artifact import MANIFEST_FILE, Artifact, SamplingConfig
from v2gcli.store.files import compute_file_digest, is_artifact_name, read_json, write_atomically
from v2gcli.store.model_config import StudentModelConfig

BUNDLE_FORMAT_VERSION = 1
BUNDLE_INDEX_FILE = "v2g-bundle.json"
_ZIP_HEADER_BYTES = 30  # of a member's local header, which its name follows
_MAX_COMPRESSION_RATIO = 20  # weights hardly compress
_MEMBER_PATTERN = re.compile(r"(model|teacher)-[0-9a-f]{16}(/\w[\w.-]*)+", re.ASCII)
_MALFORMED_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, KeyError, TypeError)


def read_sampling_config(network: Artifact) -> SamplingConfig:
    """Return how the training files of a model or a teacher were sampled. A bundled teacher has no parent shapes."""
    if network.kind == "model":
        return SamplingConfig.from_attributes(StudentModelConfig.read(network.path))
    index_path = network.path.parent / BUNDLE_INDEX_FILE
    if index_path.exists():
        return SamplingConfig(**read_json(index_path)["sampling"])
    return network.get_parent("shapes").info.sampling


def write_bundle(path: Path, artifacts: Sequence[Artifact]) -> None:
    """Write `artifacts` to `path`. The first is the one that the bundle stands for. Equal inputs give equal bytes."""
    files: dict[str, Path] = {}
    for artifact in artifacts:
        artifact.verify_checksums()
        files |= {f"{artifact.name}/{name}": artifact.path / name for name in _list_artifact_files(artifact)}
    index = {
        "format": BUNDLE_FORMAT_VERSION,
        "primary": artifacts[0].name,
        "sampling": asdict(read_sampling_config(artifacts[0])),
        "files": {name: compute_file_digest(file_path) for name, file_path in files.items()},
    }
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(BUNDLE_INDEX_FILE), json.dumps(index, indent=1))
        for name, file_path in files.items():
            archive.writestr(zipfile.ZipInfo(name), file_path.read_bytes())


def is_bundle(path: Path) -> bool:
    """Whether `path` starts as a bundle does. A truncated bundle is still recognised, and then reported as damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(_ZIP_HEADER_BYTES + len(BUNDLE_INDEX_FILE))
    return header.startswith(b"PK") and header.endswith(BUNDLE_INDEX_FILE.encode())


def open_bundle(path: Path, cache_directory: Path) -> Artifact:
    """Verify and extract a bundle, once for each content, and return its primary artifact.

    It is extracted under `cache_directory` and not into a store, where it could pass for the cached result of a stage.

    Raises:
        InputError: the bundle is damaged, or `cache_directory` is not writable.
    """
    with path.open("rb") as file:
        directory = cache_directory / hashlib.file_digest(file, "sha256").hexdigest()[:32]
        if not directory.exists():
            try:
                cache_directory.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".", dir=cache_directory) as temporary_directory:
                    staging_directory = Path(temporary_directory, "bundle")
                    _extract_bundle(file, path.stat().st_size, staging_directory)
                    staging_directory.rename(directory)
            except (InputError, *_MALFORMED_ZIP_ERRORS) as error:
                raise InputError(f"{path} is not a usable model bundle: {error}. Copy or export it again.") from error
            except OSError as error:
                if not directory.exists():  # otherwise another process has extracted it
                    raise InputError(
                        f"{path} cannot be extracted to {cache_directory}: {error}. Check the file and V2G_CACHE."
                    ) from error
    return Artifact.open(directory / read_json(directory / BUNDLE_INDEX_FILE)["primary"])


def _extract_bundle(file: IO[bytes], file_size: int, directory: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_COMPRESSION_RATIO * file_size:
            raise InputError(f"it would expand to over {_MAX_COMPRESSION_RATIO} times its size")
        index = json.loads(archive.read(BUNDLE_INDEX_FILE))
        if index["format"] > BUNDLE_FORMAT_VERSION:
            raise InputError(f"it has format {index['format']}, which needs a later version of v2g")
        SamplingConfig(**index["sampling"])  # raises TypeError for wrong fields
        digests = dict(index["files"])
        if sorted(archive.namelist()) != sorted([BUNDLE_INDEX_FILE, *digests]):
            raise InputError(f"its members are not those that {BUNDLE_INDEX_FILE} lists")
        for name, digest in digests.items():
            if not _MEMBER_PATTERN.fullmatch(name):
                raise InputError(f"{name!r} is not the path of a file in a model or a teacher")
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(name) as source, (directory / name).open("wb") as target:
                shutil.copyfileobj(source, target)
            if compute_file_digest(directory / name) != digest:
                raise InputError(f"{name} differs from its checksum")
        archive.extract(BUNDLE_INDEX_FILE, directory)
    for artifact_name in {index["primary"], *(name.partition("/")[0] for name in digests)}:
        if not is_artifact_name(artifact_name) or f"{artifact_name}/{MANIFEST_FILE}" not in digests:
            raise InputError(f"it has no artifact {artifact_name!r}")
        artifact = Artifact.open(directory / artifact_name)
        expected_digests = {
            f"{artifact_name}/{name}": digest for name, digest in dict(artifact.manifest["files"]).items()
        }
        if artifact.name != artifact_name or not expected_digests.items() <= digests.items():
            raise InputError(f"{artifact_name} differs from its {MANIFEST_FILE}")


def _list_artifact_files(artifact: Artifact) -> list[str]:
    return [MANIFEST_FILE, *artifact.manifest["files"]]
