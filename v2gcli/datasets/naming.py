"""Naming conventions for files, directories, splits, classes and variants. Heavy imports are lazy."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.file_types import SHAPE_SUFFIXES, UNREAD_FORMATS, get_format_suffix
from v2gcli.io.text import fold_case

if TYPE_CHECKING:
    import numpy as np


WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm"})
LABEL_TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".txt"}
PATH_LIST_SUFFIXES = frozenset({".txt", ".lst", ".list", ".csv"})
UNSUPPORTED_TABLE_SUFFIXES = frozenset({".xls", ".ods", ".numbers", ".json", ".jsonl", ".parquet", ".yaml", ".yml"})
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
GZIP_SUFFIX = ".gz"
# In Pointcept's layout, a directory is one cloud: this file has its coordinates, and other NPY files per-point data.
COORDINATE_FILE = "coord.npy"
POINTCEPT_FIELDS = {
    "color.npy": ("red", "green", "blue"),
    "normal.npy": ("nx", "ny", "nz"),
    "strength.npy": ("intensity",),
}

_SPLIT_WORDS = {
    "train": "train|training|trainval|trn",
    "val": "val|valid|validate|validation|dev",
    "test": "test|testing|tests|tst|eval|evaluation",
}
_UNLABELLED_PATTERN = re.compile(r"(unlabell?ed|no[ _-]?labels?)([ _-]?(set|data|split|pool|shapes))?")
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))


def get_suffix(name: str) -> str:
    """Return the lower-case extension, with its dot; empty if there is none. A gzipped shape has two: `.obj.gz`."""
    stem, dot, extension = name.rpartition("/")[2].rpartition(".")
    suffix = dot + extension.lower() if dot else ""
    if suffix == GZIP_SUFFIX and (inner_suffix := get_suffix(stem)) in SHAPE_SUFFIXES:
        return inner_suffix + suffix
    return suffix


def is_coordinate_file(name: str) -> bool:
    return get_base_name(name) == COORDINATE_FILE


def get_sample_path(name: str) -> str:
    """Return the path that identifies a shape: its directory for a Pointcept sample, else the file `name`."""
    return name.removesuffix(f"/{COORDINATE_FILE}")


def has_shape_suffix(name: str) -> bool:
    """Return whether `name` has the suffix of a 3D format, supported or not."""
    suffix = get_format_suffix(name)
    return suffix in SHAPE_SUFFIXES or suffix in UNREAD_FORMATS


def strip_suffix(name: str) -> str:
    return name[: len(name) - len(get_suffix(name))]


def get_base_name(name: str) -> str:
    return name.rpartition("/")[2]


def get_parent_directories(name: str) -> tuple[str, ...]:
    return tuple(name.split("/")[:-1])


def get_sibling_path(name: str, sibling_name: str) -> str:
    """Return the path of `sibling_name` in the directory that contains `name`."""
    return str(PurePosixPath(name).parent / sibling_name)


def is_archive(name: str) -> bool:
    return name.lower().endswith((".zip", *TAR_SUFFIXES))


def strip_archive_suffix(name: str) -> str:
    return next((name[: -len(end)] for end in (".zip", *TAR_SUFFIXES) if name.lower().endswith(end)), name)


def is_hidden(part: str) -> bool:
    """Return whether a path component is a hidden or system file, including Excel's `~$` lock files."""
    return part.startswith((".", "~$")) or part == "__MACOSX"


def normalise_label(label: str) -> str:
    """Collapse whitespace, compose accents (NFC) and remove invisible characters."""
    return " ".join(unicodedata.normalize("NFC", label).translate(_INVISIBLE_CHARACTERS).split())


def make_label_key(label: str) -> str:
    """Return a key that is equal for spellings of one label, including pandas's 7.0 for the class 7."""
    return re.sub(r"^(\d+)\.0$", r"\1", normalise_label(label).casefold())


def is_unlabelled_name(word: str) -> bool:
    return _UNLABELLED_PATTERN.fullmatch(make_label_key(word)) is not None


@cache
def is_unlabelled_source(name: str) -> bool:
    """Return whether a directory or archive `name` marks its shapes as unlabelled."""
    return is_unlabelled_name(strip_archive_suffix(name))


def is_label_file_name(name: str) -> bool:
    return re.search(r"(?<!un)label|class|categor|annotation", get_base_name(name).lower()) is not None


def make_natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key that orders part2 before part10."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", fold_case(text)))]


def parse_split_name(word: str) -> str | None:
    """Return "train", "val" or "test" for a directory name or table cell that denotes a split; otherwise None."""
    for split, words in _SPLIT_WORDS.items():
        if re.fullmatch(rf"({words})([ _-]?(set|data|split))?", unicodedata.normalize("NFKC", make_label_key(word))):
            return split
    return None


def is_split_or_unlabelled_name(directory: str) -> bool:
    """Return whether `directory` names a split or the unlabelled set, rather than a class."""
    return parse_split_name(directory) is not None or is_unlabelled_name(directory)


def infer_split_from_path(name: str) -> str | None:
    """Return the split named by a word of the file name (ply_data_train0.h5), else by a parent directory."""
    words = re.findall(r"[a-z]+", strip_suffix(get_base_name(name)).lower())
    return next(filter(None, map(parse_split_name, [*words, *reversed(get_parent_directories(name))])), None)


def compute_common_prefix_length(paths: Sequence[tuple[str, ...]]) -> int:
    """Return the number of leading components that all `paths` share."""
    first, last = min(paths, default=()), max(paths, default=())
    return next((depth for depth, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


def unify_label_spellings(labels: Iterable[str | None]) -> tuple[list[str | None], list[str], list[str]]:
    """Merge labels that differ only in case or spacing, under the most frequent spelling.

    Returns:
        The unified labels, the sorted class names, and log messages.
    """
    labels = list(labels)
    counts = Counter(label for label in labels if label is not None)
    spelling_by_key: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
        spelling_by_key.setdefault(make_label_key(label), normalise_label(label))
    spellings = {label: spelling_by_key[make_label_key(label)] for label in counts}
    merged = [f"{label} as {spelling}" for label, spelling in spellings.items() if normalise_label(label) != spelling]
    messages = [f"Read class {format_truncated_list(merged)}."] if merged else []
    unified = [None if label is None else spellings[label] for label in labels]
    return unified, sorted(spelling_by_key.values(), key=lambda name: (make_natural_sort_key(name), name)), messages


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun: `1 shape`, `1,200 shapes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class VariantError(InputError):
    """The variant is ambiguous or unknown. `args` are the problem, the choices and a hint."""

    def __str__(self) -> str:
        problem, choices, hint = self.args
        return "\n  ".join([f"{problem}. Choose one with --variant:", *choices]) + hint

    def prefix_choices(self, directory: str) -> "VariantError":
        """Return this error with `directory` prepended to each choice."""
        problem, choices, _ = self.args
        return VariantError(problem, [f"{directory}/{choice}" for choice in choices], "")


def choose_variant(choices: Sequence[str], variant: str | None, hint: str = "") -> str:
    """Return the choice that `variant` names, in full or by its last components; if it is None, the only choice."""
    if variant is None:
        if len(choices) == 1:
            return choices[0]
        raise VariantError(f"The source holds {len(choices)} data sets", choices, hint)
    requested = fold_case(variant.strip("/"))
    matches = [choice for choice in choices if fold_case(choice) == requested]
    matches = matches or [choice for choice in choices if fold_case(choice).endswith(f"/{requested}")]
    if len(matches) != 1:
        raise VariantError(f"The source has {'more than one' if matches else 'no'} variant {variant!r}", choices, hint)
    return matches[0]


def reject_variant(variant: str | None) -> None:
    if variant is not None:
        raise InputError(f"The source holds one data set and has no variant {variant!r}. Leave --variant out.")


def match_classes(source_classes: list[str], target_classes: list[str]) -> "tuple[np.ndarray, list[str]]":
    """Map `source_classes` to indices of `target_classes`, ignoring case, spaces, hyphens and underscores.

    Returns:
        (len(source_classes),) int64 with NO_LABEL where there is no match, and the unmatched names.
    """
    import numpy as np

    from v2gcli.store.shapes import NO_LABEL

    def make_match_key(name: str) -> str:
        return re.sub(r"[\s_-]+", "", make_label_key(name))

    label_by_key = {make_match_key(name): label for label, name in enumerate(target_classes)}
    labels = [
        target_classes.index(name) if name in target_classes else label_by_key.get(make_match_key(name), NO_LABEL)
        for name in source_classes
    ]
    return np.array(labels, np.int64), [
        name for name, label in zip(source_classes, labels, strict=True) if label == NO_LABEL
    ]
