"""Errors and limit checks for all readers. A reader states the cause and the remedy; `prefix_errors` adds the file."""

import io
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from v2gcli.errors import InputError
from v2gcli.io.file_types import MAX_FACES, MAX_FILE_BYTES, MAX_VERTICES

_NON_SHAPE_MESSAGES = {
    rb"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    rb"(?is)\s*(<(!--|\?xml)[^>]*>\s*)*<(!doctype html|html|head|body)\b": (
        "a web page, not a shape; download the raw file again"
    ),
}


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any InputError with `name`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__


@contextmanager
def translate_library_errors(format_name: str) -> Iterator[None]:
    """Convert whatever a library raises on a corrupt file, including a Rust panic, to an InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except BaseException as error:
        # Each Rust library defines its own PanicException. Any other BaseException is a request to exit.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise make_parse_error(
            f"not valid {format_name} ({type(error).__name__}: {quote_excerpt(str(error))})"
        ) from error


def make_parse_error(cause: str) -> InputError:
    return InputError(f"{cause}; export or copy the file again")


def make_truncation_error(expected_count: int, actual_count: int, item_name: str) -> InputError:
    return make_parse_error(f"the header declares {expected_count:,} {item_name}, the file ends after {actual_count:,}")


def quote_excerpt(text: bytes | str) -> str:
    """Quote file content for a message, truncated and with control characters escaped."""
    excerpt = (text[:400].decode(errors="replace") if isinstance(text, bytes) else text).strip()
    return repr(excerpt if len(excerpt) <= 60 else excerpt[:57] + "...")


def check_element_counts(vertex_count: int = 0, face_count: int = 0) -> None:
    for count, limit, element_name in ((vertex_count, MAX_VERTICES, "vertices"), (face_count, MAX_FACES, "faces")):
        if count > limit:
            raise InputError(
                f"{count:,} {element_name}, over the limit of {limit:,}; if the count is true, simplify the shape"
            )


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{size:,} bytes, over the limit of {MAX_FILE_BYTES:,}; simplify or split the file")


def check_unpacked_size(data: bytes) -> None:
    """Check the total uncompressed size of a zip-based format."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_file_size(sum(member.file_size for member in archive.infolist()))


def check_file_content(data: bytes, *, zipped: bool = False) -> None:
    """Reject empty or oversized data, an HTML page, a Git LFS pointer, and an archive unless `zipped`."""
    check_file_size(len(data))
    if not data:
        raise make_parse_error("the file is empty")
    if data.startswith(b"\x1f\x8b\x08") or (data.startswith(b"PK\x03\x04") and not zipped):
        raise InputError("a compressed archive, not a shape; unpack it first")
    for signature, message in _NON_SHAPE_MESSAGES.items():
        if re.match(signature, data[:1024].removeprefix(b"\xef\xbb\xbf")):
            raise InputError(message)


def parse_unit_factor(text: str) -> float:
    """Parse the metres per unit that a file declares. Exporters under a European locale write a decimal comma."""
    with suppress(ValueError):
        if 1e-12 <= (factor := float(text.replace(",", "."))) <= 1e12:
            return factor
    raise make_parse_error(f"its unit of {quote_excerpt(text)} metres is not a valid length")
