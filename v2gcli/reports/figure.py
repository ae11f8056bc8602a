"""Text, panel layout and image galleries of a figure. Lengths are in pixels, from the top left."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Protocol

import numpy as np
from matplotlib import font_manager, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path
from PIL import Image

from v2gcli.errors import InputError
from v2gcli.rendering.colours import Legend
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact

DPI = 72  # so that a font's size is in pixels
FONT_SIZE = 14
TEXT_COLOUR, MUTED_TEXT_COLOUR, AXIS_COLOUR = "#1f2328", "#656d76", "#d0d7de"
DEFAULT_FONT_FAMILY = "DejaVu Sans"
# For the scripts that matplotlib's own font lacks.
_FALLBACK_FONT_FAMILIES = ("Noto Sans CJK JP", "Noto Sans Devanagari", "Noto Sans Thai", "Arial Unicode MS")


@cache
def _load_fonts() -> dict[str, FT2Font]:
    installed = font_manager.get_font_names()
    families = [family for family in (DEFAULT_FONT_FAMILY, *_FALLBACK_FONT_FAMILIES) if family in installed]
    return {family: font_manager.get_font(font_manager.findfont(family)) for family in families}


def use_figure_style() -> AbstractContextManager[Any]:
    """Apply the figure style, ignoring the user's matplotlibrc, which may enable TeX."""
    overrides = {
        "text.parse_math": False,
        "text.hinting": "no_hinting",  # so that text is as wide as `measure_text_width` says
        "font.family": list(_load_fonts()),
        "font.size": FONT_SIZE,
        "text.color": TEXT_COLOUR,
        "axes.edgecolor": AXIS_COLOUR,
        "axes.labelcolor": MUTED_TEXT_COLOUR,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "grid.color": "#eaeef2",
        "xtick.color": AXIS_COLOUR,
        "ytick.color": AXIS_COLOUR,
        "xtick.labelcolor": TEXT_COLOUR,
        "ytick.labelcolor": TEXT_COLOUR,
    }
    return style.context(["default", overrides])


def escape_missing_glyphs(text: str) -> str:
    """Escape control characters and those that no font has, which would be drawn as identical boxes."""

    def is_drawable(char: str) -> bool:
        return char.isprintable() and any(font.get_char_index(ord(char)) for font in _load_fonts().values())

    return "".join(char if is_drawable(char) else ascii(char)[1:-1] for char in text)


def measure_text_width(text: str, size: float = FONT_SIZE) -> float:
    font = font_manager.FontProperties(family=list(_load_fonts()), size=size)
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def truncate_text(text: str, max_width: float, size: float = FONT_SIZE) -> str:
    """Escape `text` and elide its middle to fit `max_width` pixels, since names often differ only at their ends."""
    escaped = truncated = escape_missing_glyphs(text)
    length = len(escaped)
    while length > 2 and (width := measure_text_width(truncated, size)) > max_width:
        length = max(2, min(length - 1, int(length * max_width / width)))
        truncated = f"{escaped[: length - length // 2]}…{escaped[-(length // 2) :]}"
    return truncated


CONTENT_WIDTH = 1536
LINE_HEIGHT = 20
_MARGIN, _PANEL_GAP, _HEADING_HEIGHT = 32, 36, 32
_MESSAGE_WRAP_WIDTH = 170


@dataclass(frozen=True)
class FigureRegion:
    """The part of a figure that lies right of and below a corner."""

    figure: Figure
    left: float
    top: float
    width: float

    def shift_down(self, distance: float) -> "FigureRegion":
        return replace(self, top=self.top + distance)

    def draw_text(self, x: float, y: float, text: str, **text_style: Any) -> None:
        """`y` is the top of the line."""
        position = self.left + x, self.figure.bbox.height - self.top - y - text_style.get("size", FONT_SIZE)
        self.figure.text(*position, text, transform=None, **text_style)

    def draw_image(self, x: float, y: float, image: np.ndarray) -> None:
        bottom = self.figure.bbox.height - self.top - y - len(image)
        self.figure.figimage(image, round(self.left + x), round(bottom))

    def add_axes(self, x: float, y: float, width: float, height: float) -> Axes:
        figure_width, figure_height = self.figure.bbox.size
        return self.figure.add_axes(
            (
                (self.left + x) / figure_width,
                1 - (self.top + y + height) / figure_height,
                width / figure_width,
                height / figure_height,
            )
        )


class Panel(Protocol):
    @property
    def title(self) -> str: ...

    @property
    def legend(self) -> Legend: ...

    def get_size(self) -> tuple[float, float]:
        """Return the minimum width, and the height."""

    def draw(self, region: FigureRegion) -> None: ...


def lay_out_figure(title: str, subtitle: str, messages: Sequence[str], panels: Sequence[Panel]) -> Figure:
    """Arrange panels in rows, each scaled to the full width. Call this under `use_figure_style`."""
    lines = [
        line
        for message in messages
        for line in textwrap.wrap(escape_missing_glyphs(message), _MESSAGE_WRAP_WIDTH, subsequent_indent="    ")
    ]
    figure = Figure(dpi=DPI)
    header = FigureRegion(figure, _MARGIN, _MARGIN, CONTENT_WIDTH)
    top, layout = _MARGIN + 72.0 + LINE_HEIGHT * len(lines) + (12 if lines else 0), []
    for row in _group_panels_into_rows(panels):
        scale = (CONTENT_WIDTH - _PANEL_GAP * (len(row) - 1)) / sum(panel.get_size()[0] for panel in row)
        left, bottom = float(_MARGIN), top
        for panel in row:
            region = FigureRegion(figure, left, top, panel.get_size()[0] * scale)
            entries, legend_height = _lay_out_legend(panel.legend, region.width)
            layout.append((panel, region, entries, legend_height))
            left = left + region.width + _PANEL_GAP
            bottom = max(bottom, top + _HEADING_HEIGHT + legend_height + panel.get_size()[1])
        top = bottom + _PANEL_GAP / 2
    figure.set_size_inches((CONTENT_WIDTH + 2 * _MARGIN) / DPI, np.ceil(top + _PANEL_GAP / 2) / DPI)

    header.draw_text(0, 0, escape_missing_glyphs(title), size=24, weight="bold", family=DEFAULT_FONT_FAMILY)
    header.draw_text(0, 36, truncate_text(subtitle, CONTENT_WIDTH, 15), size=15, color=MUTED_TEXT_COLOUR)
    for number, line in enumerate(lines):
        header.draw_text(0, 64 + LINE_HEIGHT * number, line, color="#9a6700")
    for panel, region, entries, legend_height in layout:
        region.draw_text(0, 0, panel.title, size=17, weight="bold", family=DEFAULT_FONT_FAMILY)
        for x, y, name, colour in entries:
            if colour is not None:
                region.draw_image(x, _HEADING_HEIGHT + y + 2, np.full((13, 13, 3), colour, np.uint8))
            region.draw_text(
                x + (0 if colour is None else 18),
                _HEADING_HEIGHT + y,
                name,
                color=MUTED_TEXT_COLOUR if colour is None else None,
            )
        panel.draw(region.shift_down(_HEADING_HEIGHT + legend_height))
    return figure


def _group_panels_into_rows(panels: Sequence[Panel]) -> list[list[Panel]]:
    rows: list[list[Panel]] = []
    for panel in panels:
        if (
            not rows
            or sum(other.get_size()[0] + _PANEL_GAP for other in rows[-1]) + panel.get_size()[0] > CONTENT_WIDTH
        ):
            rows.append([])
        rows[-1].append(panel)
    return rows


def _lay_out_legend(
    legend: Legend, max_width: float
) -> tuple[list[tuple[float, float, str, np.ndarray | None]], float]:
    """Return each entry's x, y, name and colour, and the legend's height."""
    entries, x, y = [], 0.0, 0.0
    for name, colour in legend:
        name = truncate_text(name, 220)
        x += 16 if colour is None and x else 0
        width = measure_text_width(name) + (10 if colour is None else 32)
        if x and x + width + (120 if colour is None else 0) > max_width:
            x, y = 0.0, y + LINE_HEIGHT
        entries.append((x, y, name, colour))
        x += width
    return entries, y + LINE_HEIGHT + 8 if entries else 0.0


@dataclass
class FigureSpec:
    """The inputs of a figure, and the panels that have been added to it.

    Attributes:
        gallery_size: the number of shapes per gallery, from --count.
        input_shapes: the shapes that --on names.
        student: the custom encoder that the user allows.
        warnings: what could not be drawn, and why.
    """

    run: StageRun
    artifact: Artifact
    gallery_size: int | None = None
    input_shapes: Artifact | None = None
    student: str | None = None
    panels: list[Panel] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def get_verified_parent(self, role: str, child: Artifact | None = None) -> Artifact:
        """Return a parent of `child`, by default of `artifact`. Verified: Zarr reads a lost chunk as zeros."""
        parent = (child or self.artifact).get_parent(role)
        self.run.store.verify_artifact(parent)
        return parent

    @contextmanager
    def skip_on_input_error(self, description: str) -> Iterator[None]:
        """Turn an InputError into a warning that the panel `description` is not shown."""
        try:
            yield
        except InputError as error:
            self.warnings.append(f"Not shown: {description}. {error}")


_ROW_GAP, _IMAGE_GAP = 12, 2
# The column count and the gap between columns, by the number of images in a thumbnail.
_GRID_LAYOUTS = {1: (8, 8), 2: (4, 24), 3: (3, 24), 4: (2, 32)}


@dataclass(frozen=True)
class Thumbnail:
    """One shape in a gallery: up to four (size, size, 3) uint8 images in a row, and two lines of caption."""

    sample_index: int
    images: list[np.ndarray]
    caption: str
    detail: str = ""


@dataclass(frozen=True)
class Gallery:
    title: str
    thumbnails: list[Thumbnail]
    legend: Legend = ()
    column_count: int | None = None

    def _compute_grid(self) -> tuple[int, int, int, int]:
        """Return the column count, the column pitch, the image size and the row height."""
        image_count = len(self.thumbnails[0].images)
        column_count, gap = _GRID_LAYOUTS[image_count]
        column_count = self.column_count or column_count
        pitch = (CONTENT_WIDTH + gap) // column_count
        image_size = (pitch - gap + _IMAGE_GAP) // image_count - _IMAGE_GAP
        caption_line_count = 1 + any(thumbnail.detail for thumbnail in self.thumbnails)
        return column_count, pitch, image_size, image_size + LINE_HEIGHT * caption_line_count + _ROW_GAP

    def get_size(self) -> tuple[float, float]:
        column_count, _, _, height = self._compute_grid()
        return CONTENT_WIDTH, -(-len(self.thumbnails) // column_count) * height

    def draw(self, region: FigureRegion) -> None:
        column_count, pitch, image_size, height = self._compute_grid()
        for number, thumbnail in enumerate(self.thumbnails):
            x, y = number % column_count * pitch, number // column_count * height
            for position, image in enumerate(thumbnail.images):
                # Small images are not interpolated, so that they show a network's input exactly.
                resampling = Image.Resampling.NEAREST if 2 * len(image) < image_size else Image.Resampling.LANCZOS
                tile = np.asarray(Image.fromarray(image).resize((image_size, image_size), resampling))
                region.draw_image(x + position * (image_size + _IMAGE_GAP), y, tile)
            for line, (text, size, colour) in enumerate(
                [(thumbnail.caption, 14, TEXT_COLOUR), (thumbnail.detail, 12, MUTED_TEXT_COLOUR)]
            ):
                region.draw_text(
                    x,
                    y + image_size + 3 + LINE_HEIGHT * line,
                    truncate_text(text, pitch - 10, size),
                    size=size,
                    color=colour,
                )
