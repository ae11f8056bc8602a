"""Maps a file's per-point fields to attributes and labels, by the same names and ranges in every format."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.errors import quote_excerpt
from v2gcli.structures.shape import UNLABELLED, PointCloud

# Normalised field names, in order of precedence.
_LABEL_NAMES = ("label", "labels", "semanticlabel", "semantic", "segment", "seg", "part", "class", "classification")
_INTENSITY_NAMES = ("intensity", "intensities", "reflectance", "reflectivity", "remission")
_COLOUR_NAMES = (
    ("red", "green", "blue"),
    ("r", "g", "b"),
    ("diffusered", "diffusegreen", "diffuseblue"),
    *((f"{stem}0", f"{stem}1", f"{stem}2") for stem in ("rgb", "rgba", "color", "colors", "colour", "colours")),
)
_PACKED_COLOUR_NAMES = ("rgb", "rgba")
_SPLAT_COLOUR_NAMES = ("fdc0", "fdc1", "fdc2")
_NORMAL_NAMES = (
    ("nx", "ny", "nz"),
    ("normalx", "normaly", "normalz"),
    *((f"{stem}0", f"{stem}1", f"{stem}2") for stem in ("normal", "normals")),
)

_MAX_UINT8, _MAX_UINT16 = 255, 65_535
_SPHERICAL_HARMONIC_C0 = 0.5 / np.sqrt(np.pi)
_MAX_CATEGORY_COUNT = 32
_SAMPLED_ROWS = 1024
# A renderer skips a Gaussian splat that is less opaque than one step of an 8-bit alpha channel.
MIN_SPLAT_OPACITY = 1 / 255
CONFIDENCE_FIELD = "label_confidence"


def normalise_field_name(name: str) -> str:
    """Remove letter case, punctuation and the `scalar_` prefix that CloudCompare adds."""
    return re.sub(r"[\W_]", "", name.lower().removeprefix("scalar_"))


def find_field(names: Sequence[str], name_or_number: str) -> int | None:
    """Return the index of a field that is given by its name, or by its number counting from 1."""
    normalised_names = [normalise_field_name(name) for name in names]
    if name_or_number.lower() in (lowercase_names := [name.lower() for name in names]):
        return lowercase_names.index(name_or_number.lower())
    if name_or_number.isdecimal():
        return int(name_or_number) - 1 if 1 <= int(name_or_number) <= len(names) else None
    normalised_name = normalise_field_name(name_or_number)
    return normalised_names.index(normalised_name) if normalised_name and normalised_name in normalised_names else None


def find_label_field(names: Sequence[str], label_field: str | None) -> int | None:
    """Return the index of `label_field` or, if that is None, of a field with a conventional name for labels."""
    indices = (find_field(names, name) for name in (_LABEL_NAMES if label_field is None else [label_field]))
    return next((index for index in indices if index is not None), None)


def format_field_names(names: Sequence[str]) -> str:
    """List fields for an error message. An unnamed field is shown by its number."""
    return format_truncated_list((quote_excerpt(name) if name else str(i + 1) for i, name in enumerate(names)), 16)


def read_labels(
    names: Sequence[str], read_field: Callable[[int], np.ndarray], label_field: str | None
) -> np.ndarray | None:
    """Return (n,) int64 labels, with UNLABELLED for NaN; None if no field holds any. See `make_point_cloud`."""
    index = find_label_field(names, label_field)
    if index is None:
        if label_field is None:
            return None
        raise InputError(
            f"it has no field {quote_excerpt(label_field)} to take labels from; name one of {format_field_names(names)}"
        )
    values = np.asarray(read_field(index))
    is_missing = np.isnan(values)
    values = np.where(is_missing, UNLABELLED, values) if is_missing.any() else values
    if is_missing.all() or (values.dtype.kind == "f" and not ((np.abs(values) < 2**53) & (values % 1 == 0)).all()):
        if label_field is None:
            return None
        raise InputError(f"its field {quote_excerpt(label_field)} does not hold integers; name a field of labels")
    if label_field is None and normalise_field_name(names[index]) == "classification" and not values.any():
        return None  # Class 0 of LAS is "never classified".
    return values.astype(np.int64)


def cast_labels(values: np.ndarray, dtype: np.dtype, field_name: str) -> np.ndarray:
    """Cast the values of an output field to `dtype`, and raise InputError if that would change an integer."""
    cast_values = values.astype(dtype)
    if values.dtype.kind != "f" and (is_changed := cast_values != values).any():
        raise InputError(
            f"its field {quote_excerpt(field_name)} has the type {dtype.name}, which cannot hold the label "
            f"{values[is_changed][0]}; name a new field for the labels"
        )
    return cast_values


def make_point_cloud(
    points: np.ndarray, names: Sequence[str], read_field: Callable[[int], np.ndarray], label_field: str | None = None
) -> PointCloud:
    """Attach to `points` the attributes and labels among a file's fields.

    An attribute that is zero at every point is omitted, since many formats store one whether or not it was measured.

    Args:
        points: (n, 3).
        names: the name of each field, or "" for one without a name.
        read_field: returns the (n,) values of the field at an index. It is called only for the fields that are used.
        label_field: the name or number of the field of labels; by default, a field with a conventional name, if any.
    """
    label_index = find_label_field(names, label_field)
    indices = {normalise_field_name(name): index for index, name in enumerate(names) if index != label_index}

    def read_channels(*alternatives: Sequence[str]) -> np.ndarray | None:
        for channel_names in alternatives:
            if all(name in indices for name in channel_names):
                return np.stack([read_field(indices[name]) for name in channel_names], axis=1)
        return None

    attributes = {}
    if (values := read_channels(*([name] for name in _INTENSITY_NAMES))) is not None:
        attributes["intensity"] = (np.arcsinh(_replace_non_finite(values)) / np.arcsinh(_MAX_UINT16)).clip(-1, 1)
    if (values := read_channels(*_COLOUR_NAMES)) is not None:
        attributes["colour"] = normalise_colours(values)
    elif (values := read_channels(*([name] for name in _PACKED_COLOUR_NAMES))) is not None:
        attributes["colour"] = normalise_colours(_unpack_colours(values[:, 0]))
    elif (values := read_channels(_SPLAT_COLOUR_NAMES)) is not None:
        attributes["colour"] = (0.5 + _SPHERICAL_HARMONIC_C0 * _replace_non_finite(values)).clip(0, 1)
    if (values := read_channels(*_NORMAL_NAMES)) is not None:
        attributes["normal"] = normalise_normals(values)
    return PointCloud(
        points,
        {name: values.astype(np.float32, copy=False) for name, values in attributes.items() if values.any()},
        read_labels(names, read_field, label_field),
    )


def normalise_colours(values: np.ndarray) -> np.ndarray:
    """Scale (n, 3) colours to float32 in [0, 1]. Their range decides, since 16-bit fields often hold 8-bit values."""
    colours = _replace_non_finite(values)
    maximum = colours.max(initial=0)
    full_scale = 1 if values.dtype.kind == "f" and maximum < 2 else _MAX_UINT8 if maximum <= _MAX_UINT8 else _MAX_UINT16
    return (colours / full_scale).clip(0, 1)


def normalise_normals(values: np.ndarray) -> np.ndarray:
    """Scale (n, 3) vectors to float32 of unit length. A zero or non-finite vector becomes zero."""
    normals = values.astype(np.float32)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    return np.divide(normals, lengths, out=np.zeros_like(normals), where=np.isfinite(lengths) & (lengths > 0))


def _replace_non_finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)


def _unpack_colours(values: np.ndarray) -> np.ndarray:
    """Decode PCL's 0xAARRGGBB, which is stored as an integer or as the float32 with the same bits."""
    is_integer = values.dtype.kind != "f" or ((values >= 0) & (values < 2**32) & (values % 1 == 0)).all()
    bits = values.astype(np.int64) if is_integer else values.astype(np.float32).view(np.uint32)
    return bits[:, None] >> np.array([16, 8, 0]) & _MAX_UINT8


def infer_field_names(values: np.ndarray) -> list[str]:
    """Name the (n, k) unnamed columns that follow x, y and z, with "" where the values do not identify one.

    The recognised layouts are up to two triples, each a normal or a colour, with one more column before or after
    them. Only a column before them is an intensity, and not if it has few distinct integers: it may be the labels.
    """
    names = [""] * values.shape[1]
    if len(names) not in (1, 3, 4, 6, 7):
        return names
    sample = values[:: max(1, len(values) // _SAMPLED_ROWS)].astype(np.float64)
    sample = sample[np.isfinite(sample).all(axis=1)]
    if not len(sample):
        return names
    starts = [0] if len(names) % 3 == 0 else [0, 1] if _is_categorical(sample[:, -1]) else [1, 0]
    for start in starts:
        triples = [_infer_triple_names(sample[:, index : index + 3]) for index in range(start, len(names) - 2, 3)]
        if all(triples) and len(set(triples)) == len(triples):
            names[start : start + 3 * len(triples)] = [name for triple in triples for name in triple]
            if start == 1 and not _is_categorical(sample[:, 0]):
                names[0] = "intensity"
            break
    return names


def _is_categorical(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all()) and len(np.unique(values)) <= _MAX_CATEGORY_COUNT


def _infer_triple_names(values: np.ndarray) -> tuple[str, ...]:
    lengths = np.linalg.norm(values, axis=1)
    if lengths.any() and np.allclose(lengths[lengths > 0], 1, atol=0.02):
        return _NORMAL_NAMES[0]
    is_colour = values.min() >= 0 and (values.max() <= 1 or (values.max() <= _MAX_UINT8 and not (values % 1).any()))
    return _COLOUR_NAMES[0] if is_colour else ()
