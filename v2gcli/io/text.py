"""The package's text decoding policy, and CSV output that is safe from formula injection. Imports no heavy library."""

import codecs
import csv
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from v2gcli.errors import InputError

# In order of precedence. Among more code pages, a few accented labels are too little to tell which is meant.
_ENCODINGS = ["ascii", "utf_8", "utf_32", "utf_16", "cp1252"]
_UTF16_UTF32_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_NON_LATIN_PATTERN = re.compile(rb"[\x80-\xff]{4}")  # Western words have no such run of accents.


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark, and remove the mark.

    Raises:
        InputError: it is none of these. The message starts with `name`.
    """
    from charset_normalizer import from_bytes

    # The library's own ranking misdetects 3% of short UTF-8 tables as Windows-1252.
    candidates = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(candidates, key=lambda candidate: _ENCODINGS.index(candidate.encoding), default=None)
    if best is None or (best.encoding == "cp1252" and _NON_LATIN_PATTERN.search(data)):
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return str(best)


def convert_to_utf8(data: bytes) -> bytes:
    """Return ASCII-compatible bytes with no byte-order mark, for parsers that read only ASCII.

    Only UTF-16 and UTF-32 need decoding for that, so large tables and binary data pass untouched.
    """
    if data.startswith(_UTF16_UTF32_BOMS):
        return decode_text(data, "the file").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def decode_head(head: bytes) -> str:
    """Decode a file's first bytes for format detection. They may be binary or truncated, so only ASCII is reliable."""
    return head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").decode(errors="replace")


_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write UTF-8 CSV. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell for cell in row]
            for row in rows
        )


def fold_case(text: str) -> str:
    """Return a comparison key that ignores letter case and Unicode composition (macOS decomposes accents)."""
    return unicodedata.normalize("NFC", text).casefold()
