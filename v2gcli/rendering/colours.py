"""Palettes and legends. Colours are uint8 RGB."""

from collections.abc import Collection, Sequence

import numpy as np
from matplotlib import colormaps

Legend = Sequence[tuple[str, np.ndarray | None]]


BACKGROUND_COLOUR = np.array([246, 248, 250], np.uint8)
DEFAULT_SHAPE_COLOUR = np.array([150, 178, 214], np.uint8)
UNLABELLED_COLOUR = np.array([175, 182, 190], np.uint8)


def _get_colormap_colours(name: str) -> np.ndarray:
    return colormaps[name](np.arange(20), bytes=True)[:, :3]


# The ten strong colours come first, a little softened, with grey last of them.
_SATURATED_COLOUR_INDICES = np.array([0, 2, 4, 6, 8, 18, 12, 16, 10, 14])
_PRIMARY_PALETTE = (0.8 * _get_colormap_colours("tab20")[_SATURATED_COLOUR_INDICES] + 36).astype(np.uint8)
_CATEGORICAL_PALETTE = np.concatenate(
    [_PRIMARY_PALETTE, _get_colormap_colours("tab20b"), _get_colormap_colours("tab20")[_SATURATED_COLOUR_INDICES + 1]]
)


def get_categorical_colours(indices: int | Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the (..., 3) colour of each index. The palette repeats after forty."""
    return _CATEGORICAL_PALETTE[np.asarray(indices, int) % len(_CATEGORICAL_PALETTE)]


def get_part_colours(parts: list[list[str]]) -> np.ndarray:
    """Return (parts, 3) colours for [category, name] pairs. The palette restarts for each category."""
    categories = [category for category, _ in parts]
    return get_categorical_colours([categories[:index].count(category) for index, category in enumerate(categories)])


def build_part_legend(parts: list[list[str]], categories: Collection[str] | None = None) -> Legend:
    """Build the legend of the parts of `categories`, or of all parts."""
    colours = get_part_colours(parts)
    legend: list[tuple[str, np.ndarray | None]] = []
    for category in dict.fromkeys(
        part_category for part_category, _ in parts if categories is None or part_category in categories
    ):
        legend.append((f"{category}:", None))
        legend += [
            (name, colour)
            for (part_category, name), colour in zip(parts, colours, strict=True)
            if part_category == category
        ]
    return legend
