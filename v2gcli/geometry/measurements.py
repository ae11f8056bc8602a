"""A shape's measurements: what a classifier can read beside its normalised points. This module does not import torch.

They are one float32 vector: the original radius, then the quantiles of each attribute's channels. The columns of an
attribute that the shape lacks are NaN.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from v2gcli.geometry.frames import Array, get_array_namespace

SIZE = "size"
# The median is first, since the first column of an input stands for it in its range check.
_QUANTILES = (0.5, 0.1, 0.3, 0.7, 0.9)
# A normal has two channels here: the absolute cosine with the up axis, and the cosine with the radial direction.
MEASUREMENT_COLUMNS = {SIZE: slice(0, 1), "intensity": slice(1, 6), "colour": slice(6, 21), "normal": slice(21, 31)}
MEASUREMENT_COUNT = 31
# A radius or an intensity this many times beyond the training range is taken to be in another unit.
_MAX_RANGE_FACTOR = 3.0


def compute_attribute_statistics(points: np.ndarray, attributes: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the (MEASUREMENT_COUNT - 1,) measurements after the radius.

    Args:
        points: (P, 3) in the canonical frame.
        attributes: (P, channels) values of those points, with normals in the same frame.
    """
    measurements = np.full(MEASUREMENT_COUNT, np.nan, np.float32)
    for name, values in attributes.items():
        if name == "normal":
            directions = points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)
            values = np.column_stack([np.abs(values[:, 2]), (values * directions).sum(1)])
        if len(values := values[np.isfinite(values).all(1)]) and values.any():  # writers fill unused fields with zeros
            measurements[MEASUREMENT_COLUMNS[name]] = np.quantile(values, _QUANTILES, axis=0).T.ravel()
    return measurements[1:]


def stack_measurements(radii: Array, attribute_statistics: Array | None = None) -> Array:
    """Join (batch,) `radii` and (batch, MEASUREMENT_COUNT - 1) statistics, which are NaN if None. Arrays or tensors."""
    namespace = get_array_namespace(radii)
    if attribute_statistics is None:
        attribute_statistics = namespace.tile(radii[:, None] * float("nan"), (1, MEASUREMENT_COUNT - 1))
    return namespace.concatenate([radii[:, None], attribute_statistics], 1)


def get_batch_measurements(batch: Mapping[str, Array]) -> Array:
    """Return the (batch, MEASUREMENT_COUNT) measurements of a batch's `radii` and optional `attribute_statistics`."""
    return stack_measurements(batch["radii"], batch.get("attribute_statistics"))


def list_present_attributes(attribute_statistics: np.ndarray) -> list[str]:
    """Return the attributes that every row of (N, MEASUREMENT_COUNT - 1) statistics has."""
    is_present = np.isfinite(attribute_statistics).all(0)
    return [name for name, columns in MEASUREMENT_COLUMNS.items() if name != SIZE and is_present[columns.start - 1]]


def compute_input_ranges(measurements: np.ndarray, names: Sequence[str]) -> dict[str, list[float]]:
    """Return, for each input in `names`, the bounds of its first column within which a query's value is used.

    Args:
        measurements: (N, MEASUREMENT_COUNT) of the training shapes.
    """
    ranges = {}
    for name in names:
        values = measurements[:, MEASUREMENT_COLUMNS[name].start].astype(np.float64)
        low, high = float(np.nanmin(values)), float(np.nanmax(values))
        if name == SIZE:
            low, high = low / _MAX_RANGE_FACTOR, high * _MAX_RANGE_FACTOR
        elif name == "intensity":  # it is stored on a logarithmic scale
            margin = np.log(_MAX_RANGE_FACTOR) / np.arcsinh(65535)
            low, high = low - margin, high + margin
        else:  # colours and normals have the same unit in every file
            low, high = -2, 2
        ranges[name] = [float(low), float(high)]
    return ranges


def compute_usable_mask(measurements: Array, name: str, bounds: Array) -> Array:
    """Return (batch,) bool, False where the input `name` is missing or outside its two `bounds`."""
    values = measurements[:, MEASUREMENT_COLUMNS[name].start]
    return (values >= bounds[0]) & (values <= bounds[1])


def list_ignored_inputs(measurements: np.ndarray, input_ranges: Mapping[str, Sequence[float]]) -> list[list[str]]:
    """Return, for each row of `measurements`, the inputs of a model that it cannot supply."""
    masks = {
        name: compute_usable_mask(measurements, name, np.array(bounds, np.float32))
        for name, bounds in input_ranges.items()
    }
    return [[name for name, mask in masks.items() if not mask[row]] for row in range(len(measurements))]
