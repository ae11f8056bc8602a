"""Downloading and caching of the named data sets, and setup of the Hugging Face client. Heavy imports are lazy."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from v2gcli import progress
from v2gcli.errors import InputError


@dataclass(frozen=True)
class Download:
    file: str
    url: str
    size: int
    sha256: str


DOWNLOADS = {
    "modelnet40": Download(
        "ModelNet40.zip",
        "http://modelnet.cs.princeton.edu/ModelNet40.zip",
        2_039_180_837,
        "42dc3e656932e387f554e25a4eb2cc0e1a1bd3ab54606e2a9eae444c60e536ac",
    ),
    "modelnet10": Download(
        "ModelNet10.zip",
        "http://3dvision.princeton.edu/projects/2014/3DShapeNets/ModelNet10.zip",
        473_402_300,
        "9d8679435fc07d1d26f13009878db164a7aa8ea5e7ea3c8880e42794b7307d51",
    ),
    "modelnet40_hdf5": Download(
        "modelnet40_ply_hdf5_2048.zip",
        "https://huggingface.co/datasets/Msun/modelnet40/resolve/"
        "d5dc795541800feeb7a4b3bd3142729a0d2adf7a/modelnet40_ply_hdf5_2048.zip",
        435_335_111,
        "f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
    ),
}
GATED_DATASETS = {
    "shapenet": "Accept ShapeNet's terms of use at https://shapenet.org and download ShapeNetCore v2",
    "shapenetpart": "Accept ShapeNet's terms of use at https://shapenet.org and get a release of ShapeNetPart",
    "scanobjectnn": "Fill in the form linked from https://github.com/hkust-vgd/scanobjectnn and download its h5 files",
    "scannet10": "Download PointDA-10, which is linked from https://github.com/canqin001/PointDAN",
}
DATASET_NAMES = (*DOWNLOADS, *GATED_DATASETS)
DOWNLOAD_RETRIES = 3
# Socket timeouts are a signed 32-bit count of milliseconds; a larger one raises OverflowError.
MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


def configure_hub_client() -> None:
    """Clamp the timeouts that the environment sets, and silence the log of retries unless HF_HUB_VERBOSITY is set."""
    from huggingface_hub import constants, logging

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    if "HF_HUB_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()


def get_cache_directory() -> Path:
    """Return $V2G_CACHE, or the platform's user cache directory for v2g."""
    if directory := os.environ.get("V2G_CACHE"):
        return Path(directory).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("v2g")


def fetch_dataset(name: str) -> Path:
    """Return the path of the cached archive of the data set `name`, downloading it on a cache miss."""
    download = get_download(name)
    cache_path = _get_cache_path(download)
    if not _is_cached(download):
        with _lock_cache_path(cache_path):
            if not _is_cached(download):
                _download_archive(name, download, cache_path)
    return cache_path


def add_archive_to_cache(name: str, archive_path: Path) -> Path:
    """Copy `archive_path` into the cache as the data set `name`, after verifying its size and checksum."""
    download = get_download(name)
    cache_path = _get_cache_path(download)
    remedy = "To use it as it is, pass its path in place of the name."
    if not archive_path.is_file():
        raise InputError(f"{archive_path} is not a file; {name} needs the published {download.file}. {remedy}")
    if (size := archive_path.stat().st_size) != download.size:
        raise InputError(f"{archive_path} has {size:,} bytes, but {download.file} has {download.size:,}. {remedy}")
    with _lock_cache_path(cache_path):
        partial_path = cache_path.with_suffix(".part")
        try:
            if _copy_with_checksum(archive_path, partial_path, download) != download.sha256:
                raise InputError(f"{archive_path} does not have the checksum of {download.file}. {remedy}")
            partial_path.replace(cache_path)
            cache_path.with_suffix(".download").unlink(missing_ok=True)
        finally:
            partial_path.unlink(missing_ok=True)
    return cache_path


def get_download(name: str) -> Download:
    if name in GATED_DATASETS:
        raise InputError(
            f"v2g cannot download {name} for you. {GATED_DATASETS[name]}; then pass the directory's or archive's path."
        )
    if name not in DOWNLOADS:
        raise InputError(f"No data set is called {name!r}. The names are {', '.join(DATASET_NAMES)}.")
    return DOWNLOADS[name]


def _get_cache_path(download: Download) -> Path:
    return get_cache_directory() / download.sha256[:12] / download.file


def _is_cached(download: Download) -> bool:
    """Check only the size: a file is moved to its cache path after its checksum is verified."""
    cache_path = _get_cache_path(download)
    return cache_path.is_file() and cache_path.stat().st_size == download.size


@contextmanager
def _lock_cache_path(cache_path: Path) -> Iterator[None]:
    from filelock import FileLock

    try:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_path.with_suffix(".lock")):
            yield
    except OSError as error:
        raise InputError(
            f"{cache_path.name} cannot be put in {cache_path.parent}: {error}. Set V2G_CACHE to a directory with room."
        ) from error


def _copy_with_checksum(source: Path, destination: Path, download: Download) -> str:
    digest = hashlib.sha256()
    with (
        source.open("rb") as reader,
        destination.open("wb") as writer,
        progress.open_progress_bar(f"Checking {download.file}", download.size) as advance,
    ):
        while block := reader.read(2**20):
            digest.update(block)
            writer.write(block)
            advance(len(block))
    return digest.hexdigest()


class _ProgressAdapter:
    """Adapts a v2g progress bar to the part of tqdm's interface that `http_get` calls."""

    def __init__(self, advance: progress.AdvanceCallback) -> None:
        self.update = advance


def _resume_download(download: Download, partial_path: Path) -> None:
    """Append the missing bytes to `partial_path`. `http_get` also resumes whenever the connection breaks."""
    from huggingface_hub.file_download import http_get

    configure_hub_client()
    with partial_path.open("ab") as file:
        if (offset := file.tell()) < download.size:
            with progress.open_progress_bar(f"Downloading {download.file}", download.size, offset) as advance:
                create_bar: Any = lambda **_: nullcontext(_ProgressAdapter(advance))  # noqa: E731
                http_get(download.url, file, resume_size=offset, tqdm_class=create_bar)


def _download_archive(name: str, download: Download, cache_path: Path) -> None:
    """Download to a partial file, which outlives a failure or an interrupt so that the next run resumes it."""
    from httpx2 import HTTPError, TransportError
    from huggingface_hub.errors import OfflineModeIsEnabled

    progress.log_info(
        f"Downloading {name} ({download.size / 1e6:,.0f} MB) from {download.url} into {cache_path.parent}"
    )
    partial_path = cache_path.with_suffix(".download")
    for attempt in range(DOWNLOAD_RETRIES + 1):
        time.sleep(attempt)
        try:
            _resume_download(download, partial_path)
        except (TransportError, OfflineModeIsEnabled) as error:  # http_get has retried where that can help
            cause = str(error) or type(error).__name__
            break
        except HTTPError as error:
            cause = str(error).strip().splitlines()[0]
            continue
        with partial_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if digest == download.sha256:
            partial_path.replace(cache_path)
            return
        partial_path.unlink()
        cause = "what arrived has the wrong checksum"
    raise InputError(
        f"{name} could not be downloaded from {download.url} ({cause}). "
        f"Run this again to resume, or get {download.file} elsewhere and pass its path in place of the name; "
        f"`v2g fetch {name} --from FILE` adds your copy to the cache."
    )
