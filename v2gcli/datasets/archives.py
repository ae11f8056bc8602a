"""Random access to the files in a zip or tar archive, from any thread or process."""

import io
import lzma
import os
import posixpath
import shutil
import sys
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from v2gcli.datasets.naming import is_hidden, strip_suffix
from v2gcli.datasets.sources import is_dataset_file
from v2gcli.errors import InputError
from v2gcli.store.files import STORE_MARKER, is_artifact_name

MAX_UNPACKED_BYTES = 256 * 2**30
MAX_ARCHIVE_MEMBERS = 2_000_000
ARCHIVE_ERRORS: tuple[type[Exception], ...] = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    UnicodeDecodeError,
    OSError,
    NotImplementedError,
)
_ZIP_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}
_UTF8_FLAG = 0x800

if sys.version_info >= (3, 14):  # zipfile and tarfile read Zstandard from this version on.
    from compression.zstd import ZstdError

    ARCHIVE_ERRORS += (ZstdError,)
    _ZIP_METHODS.add(zipfile.ZIP_ZSTANDARD)

_archive_open_lock = threading.Lock()


class _FileSlice(io.RawIOBase):
    """A byte range of a shared open file, with an independent read position."""

    def __init__(self, file: IO[bytes], lock: threading.Lock, start: int, size: int) -> None:
        self._file, self._lock, self._start, self._size, self._position = file, lock, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._lock:
            self._file.seek(self._start + self._position)
            data = self._file.read(max(0, min(len(buffer), self._size - self._position)))
        memoryview(buffer).cast("B")[: len(data)] = data
        self._position += len(data)
        return len(data)


class Archive:
    """An open archive. `sizes` maps each visible member's name to its uncompressed size.

    Members with a duplicate name are renamed `name (2)` and so on, and listed in `renamed_members`.

    A compressed stream is not seekable, so members that need random access are extracted once into an anonymous
    temporary file, which the operating system removes however the process ends.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sizes: dict[str, int] = {}
        self.renamed_members: list[str] = []
        self._member_offsets: dict[str, int] = {}
        self._duplicate_name_counts: Counter[str] = Counter()
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def open_member(self, name: str, *, seekable: bool) -> IO[bytes]:
        """Open the member `name`. Pass `seekable` for random access."""
        assert self._file is not None
        return io.BufferedReader(_FileSlice(self._file, self._lock, self._member_offsets[name], self.sizes[name]))

    def _extract_member(self, name: str, stream: IO[bytes]) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        start = self._file.seek(0, os.SEEK_END)
        shutil.copyfileobj(stream, self._file)
        self._member_offsets[name] = start

    def _check_limits(self, member_count: int, unpacked_bytes: int) -> None:
        if member_count > MAX_ARCHIVE_MEMBERS:
            violation = f"holds more than {MAX_ARCHIVE_MEMBERS:,} files"
        elif unpacked_bytes > MAX_UNPACKED_BYTES:
            violation = f"unpacks to more than {MAX_UNPACKED_BYTES / 2**30:g} GiB"
        else:
            return
        raise InputError(f"{self.path} {violation}, the limit for an archive. If you trust it, unpack it yourself.")

    def _make_unique_name(self, name: str, used_names: Container[str]) -> str:
        if name not in used_names:
            return name
        stem, unique_name = strip_suffix(name), name
        while unique_name in used_names:
            self._duplicate_name_counts[name] += 1
            unique_name = f"{stem} ({self._duplicate_name_counts[name] + 1}){name[len(stem) :]}"
        self.renamed_members.append(unique_name)
        return unique_name

    def _index_visible_members(self, sizes: dict[str, int]) -> None:
        store_prefixes = [name.removesuffix(STORE_MARKER) for name in sizes if posixpath.basename(name) == STORE_MARKER]

        def is_in_artifact(name: str) -> bool:
            return any(
                name.startswith(store) and is_artifact_name(name[len(store) :].split("/")[0])
                for store in store_prefixes
            )

        self.sizes = {
            name: size
            for name, size in sorted(sizes.items())
            if not is_in_artifact(name) and not any(map(is_hidden, name.split("/")))
        }


class _ZipArchive(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        declared_count = _read_zip_member_count(path)
        self._check_limits(declared_count, 0)
        self._zip = zipfile.ZipFile(path)
        members = self._zip.infolist()
        if len(members) < declared_count:
            raise zipfile.BadZipFile(f"its index has {len(members):,} of {declared_count:,} files")
        self._check_limits(len(members), sum(member.file_size for member in members))
        self._members: dict[str, zipfile.ZipInfo] = {}
        for member in members:
            name = _sanitise_member_name(_decode_zip_name(member))
            first_member = self._members.get(name)
            is_duplicate = first_member is not None and (first_member.CRC, first_member.file_size) == (
                member.CRC,
                member.file_size,
            )
            if member.filename[-1:] not in "/\\" and not is_duplicate:
                self._members[self._make_unique_name(name, self._members)] = member
        self._index_visible_members({name: member.file_size for name, member in self._members.items()})
        for member in (self._members[name] for name in self.sizes):
            if member.flag_bits & 1:
                raise InputError(f"{path} is encrypted. Unpack it with its password, and pass the directory.")
            if member.compress_type not in _ZIP_METHODS:
                raise InputError(
                    f"{path} is compressed in a way that v2g cannot read. Unpack it, and pass the directory."
                )

    def open_member(self, name: str, *, seekable: bool) -> IO[bytes]:
        if not seekable:
            return self._zip.open(self._members[name])
        with self._lock:
            if name not in self._member_offsets:
                with self._zip.open(self._members[name]) as stream:
                    self._extract_member(name, stream)
        return super().open_member(name, seekable=True)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises on a missing or corrupt header, which tarfile treats as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error


class _TarArchive(Archive):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        sizes: dict[str, int] = {}
        links: dict[str, str] = {}
        unpacked_bytes = 0
        with tarfile.open(path, tarinfo=_StrictTarInfo) as tar:
            is_uncompressed = isinstance(tar.fileobj, io.BufferedReader)
            self._file = path.open("rb") if is_uncompressed else None
            for member_count, member in enumerate(tar, 1):
                unpacked_bytes += member.size
                self._check_limits(member_count, unpacked_bytes)
                name = _sanitise_member_name(member.name)
                if member.issparse():
                    raise InputError(f"{path} holds a sparse file, {name}. Unpack it, and pass the directory.")
                if member.issym() or member.islnk():
                    links[name] = _resolve_link_target(member)
                elif member.isfile():
                    name = self._make_unique_name(name, sizes)
                    sizes[name] = member.size
                    if is_uncompressed:
                        self._member_offsets[name] = member.offset_data
                    elif is_dataset_file(name) and (stream := tar.extractfile(member)):
                        self._extract_member(name, stream)
            # A compressed stream's checksum is checked at its end, which lies just after the padding.
            if not is_uncompressed and tar.fileobj is not None:
                tar.fileobj.read(2**24)
        for name, target in links.items():
            sizes[name] = sizes.get(target, 0)
            if target in self._member_offsets:
                self._member_offsets[name] = self._member_offsets[target]
        self._index_visible_members(sizes)

    def open_member(self, name: str, *, seekable: bool) -> IO[bytes]:
        if name not in self._member_offsets:
            raise InputError(f"{name}: {self.path.name} holds no readable data for it. Unpack the archive to see why.")
        return super().open_member(name, seekable=seekable)


def open_archive(path: Path) -> Archive:
    """Return the archive at `path`, cached per process and stat signature."""
    with _archive_open_lock, _translate_archive_errors(path):
        status = path.stat()
        return _open_cached_archive(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid()))


@lru_cache(maxsize=16)
def _open_cached_archive(path: Path, stat_signature: tuple[int, ...]) -> Archive:
    return _ZipArchive(path) if path.name.lower().endswith(".zip") else _TarArchive(path)


@contextmanager
def _translate_archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(
                f"{path} cannot be unpacked: {error.strerror}. Check that it can be read and that "
                f"{tempfile.gettempdir()} ($TMPDIR) has room."
            ) from error
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise InputError(f"{path} is truncated, damaged or not an archive ({cause}). Get a fresh copy.") from error


def _read_zip_member_count(path: Path) -> int:
    """Read the member count from the end record, without parsing the index. Returns 0 if a comment follows it."""
    record_bytes = 56 + 20 + 22
    with path.open("rb") as stream:
        stream.seek(max(0, path.stat().st_size - record_bytes))
        record = stream.read()
    if record.startswith(b"PK\x06\x06"):
        return int.from_bytes(record[32:40], "little")
    count = int.from_bytes(record[-12:-10], "little")
    return count if record[-22:].startswith(b"PK\x05\x06") and count != 0xFFFF else 0


def _decode_zip_name(member: zipfile.ZipInfo) -> str:
    """`zip -r` and macOS write UTF-8 names without the UTF-8 flag, which zipfile decodes as code page 437."""
    with suppress(UnicodeError):
        if not member.flag_bits & _UTF8_FLAG:
            return member.filename.encode("cp437").decode()
    return member.filename


def _sanitise_member_name(name: str) -> str:
    """Return a relative POSIX path. It is only a lookup key: no file is written to it."""
    return "/".join(part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))


def _resolve_link_target(member: tarfile.TarInfo) -> str:
    directory = posixpath.dirname(member.name) if member.issym() else ""
    return _sanitise_member_name(posixpath.normpath(posixpath.join(directory, member.linkname)))
