"""Chart panels of a figure."""

from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from v2gcli.rendering.colours import UNLABELLED_COLOUR, Legend, get_categorical_colours
from v2gcli.reports.figure import (
    CONTENT_WIDTH,
    MUTED_TEXT_COLOUR,
    TEXT_COLOUR,
    FigureRegion,
    measure_text_width,
    truncate_text,
)
from v2gcli.store.shapes import NO_LABEL

MAX_CHART_CLASSES = 60
_PLOT_HEIGHT, _MAX_LABEL_WIDTH, _TICK_MARGIN = 240, 130, 60


@dataclass(frozen=True)
class LineChart:
    """`series` has each curve's values by epoch."""

    title: str
    series: dict[str, dict[int, float]]

    @property
    def legend(self) -> Legend:
        return [(name, get_categorical_colours(series_index)) for series_index, name in enumerate(self.series)]

    def get_size(self) -> tuple[float, float]:
        return 400, _PLOT_HEIGHT + 50

    def draw(self, region: FigureRegion) -> None:
        axes = region.add_axes(_TICK_MARGIN, 6, min(region.width, 900) - _TICK_MARGIN - 10, _PLOT_HEIGHT)
        for series_index, values in enumerate(self.series.values()):
            marker = "o" if len(values) <= 20 else ""
            axes.plot(
                list(values),
                list(values.values()),
                color=get_categorical_colours(series_index) / 255,
                lw=2,
                marker=marker,
                ms=5,
            )
        axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.ticklabel_format(useOffset=False)
        axes.set_xlabel("epoch")
        axes.grid(axis="y")


@dataclass(frozen=True)
class BarChart:
    """`series` has a value for each name. Counts are stacked; scores are grouped, on a scale from 0 to 100."""

    title: str
    names: list[str]
    series: dict[str, list[float]]
    is_stacked: bool = False

    @property
    def legend(self) -> Legend:
        return [(name, get_categorical_colours(series_index)) for series_index, name in enumerate(self.series)]

    def _compute_width(self) -> float:
        return min(max(400, _TICK_MARGIN + 110 * len(self.names)), CONTENT_WIDTH)

    def _fit_labels(self) -> tuple[list[str], bool]:
        """Return the truncated names, and whether they must be vertical to fit."""
        labels = [truncate_text(name, _MAX_LABEL_WIDTH) for name in self.names]
        return labels, max(map(measure_text_width, labels)) > (self._compute_width() - _TICK_MARGIN) / len(labels) - 8

    def get_size(self) -> tuple[float, float]:
        labels, is_vertical = self._fit_labels()
        return self._compute_width(), _PLOT_HEIGHT + 26 + (max(map(measure_text_width, labels)) if is_vertical else 16)

    def draw(self, region: FigureRegion) -> None:
        axes = region.add_axes(
            _TICK_MARGIN, 16, min(region.width, 1.5 * self._compute_width()) - _TICK_MARGIN, _PLOT_HEIGHT - 10
        )
        positions, totals = np.arange(len(self.names)), np.zeros(len(self.names))
        width, size = 0.76 / (1 if self.is_stacked else len(self.series)), 13 if len(positions) <= 24 else 10
        for series_index, values in enumerate(self.series.values()):
            offset = 0 if self.is_stacked else (series_index + 0.5) * width - 0.38
            bars = axes.bar(
                positions + offset, values, width, bottom=totals, color=get_categorical_colours(series_index) / 255
            )
            if self.is_stacked:
                totals = totals + values
            else:
                axes.bar_label(bars, fmt="{:.1f}", padding=2, size=size)
        for position, total in enumerate(totals if self.is_stacked else []):
            axes.annotate(
                f"{total:,.0f}", (position, total), (0, 4), textcoords="offset points", ha="center", size=size
            )
        labels, is_vertical = self._fit_labels()
        axes.set_xticks(positions, labels, rotation=90 if is_vertical else 0)
        axes.set(xlim=(-0.6, len(positions) - 0.4), ylim=(0, 1.05 * max(totals.max(), 1) if self.is_stacked else 100))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.grid(axis="y")


@dataclass(frozen=True)
class ConfusionMatrixChart:
    """`counts` is (true, predicted). `totals` (true,) includes the shapes predicted as classes that are omitted."""

    title: str
    names: list[str]
    counts: np.ndarray
    totals: np.ndarray
    legend: Legend = ()

    def _compute_layout(self) -> tuple[list[str], float, float]:
        """Return the labels, the margin that they need, and the side of the matrix."""
        labels = [truncate_text(name, _MAX_LABEL_WIDTH) for name in self.names]
        side = float(np.clip(30 * len(labels), 230, 1260))
        return labels, max(map(measure_text_width, labels)) + 34, side

    def get_size(self) -> tuple[float, float]:
        _, label_margin, side = self._compute_layout()
        return max(label_margin + side + 84, 400), label_margin + side + 8

    def draw(self, region: FigureRegion) -> None:
        labels, label_margin, side = self._compute_layout()
        axes = region.add_axes(
            label_margin + (max(region.width - self.get_size()[0], 0) / 2 if len(labels) > 24 else 0), 6, side, side
        )
        fractions, positions = self.counts / np.maximum(self.totals, 1)[:, None], np.arange(len(labels))
        # The square root makes rare errors visible.
        tint, is_diagonal = np.sqrt(fractions)[..., None], np.eye(len(labels), dtype=bool)[..., None]
        axes.imshow(
            1 - tint * (1 - np.where(is_diagonal, get_categorical_colours(0), get_categorical_colours(3)) / 255),
            interpolation="nearest",
        )
        size = min(14.0, 0.42 * side / len(labels))
        for true, predicted in np.argwhere(self.counts):
            colour = "white" if fractions[true, predicted] > 0.45 else TEXT_COLOUR
            axes.text(
                predicted, true, str(self.counts[true, predicted]), ha="center", va="center", size=size, color=colour
            )
        axes.set_xticks(positions, labels, rotation=90)
        axes.set_yticks(positions, labels)
        for draw_lines in (axes.hlines, axes.vlines):
            draw_lines(np.arange(len(labels) + 1) - 0.5, -0.5, len(labels) - 0.5, color="#e4e8ec", lw=1)
        axes.set(xlabel="predicted", ylabel="true", xlim=(-0.5, len(labels) - 0.5), ylim=(len(labels) - 0.5, -0.5))
        for position in np.flatnonzero(self.totals):
            anchor, recall = (len(labels) - 0.5, position), f"{fractions[position, position]:.0%}"
            axes.annotate(
                recall, anchor, (46, 0), textcoords="offset points", ha="right", va="center", color=MUTED_TEXT_COLOUR
            )


@dataclass(frozen=True)
class ScatterChart:
    """The shapes in `sample_indices` (n,) at `coordinates` (n, 2). Held-out ones are outlined."""

    title: str
    sample_indices: np.ndarray
    coordinates: np.ndarray
    labels: np.ndarray
    is_held_out: np.ndarray
    classes: list[str]

    def _select_legend_classes(self) -> np.ndarray:
        present, counts = np.unique(self.labels[self.labels != NO_LABEL], return_counts=True)
        return np.sort(present[np.argsort(-counts, kind="stable")[:MAX_CHART_CLASSES]])

    @property
    def legend(self) -> Legend:
        return [(self.classes[label], get_categorical_colours(label)) for label in self._select_legend_classes()]

    def get_size(self) -> tuple[float, float]:
        return CONTENT_WIDTH, 960 if len(self.sample_indices) > 300 else 560

    def draw(self, region: FigureRegion) -> None:
        axes = region.add_axes(0, 0, region.width, self.get_size()[1])
        colours = (
            np.where(self.labels[:, None] == NO_LABEL, UNLABELLED_COLOUR, get_categorical_colours(self.labels)) / 255
        )
        size = 50 if len(self.sample_indices) > 300 else 130
        for mask, edge_colour in ((~self.is_held_out, "none"), (self.is_held_out, TEXT_COLOUR)):
            x, y = self.coordinates[mask].T
            axes.scatter(x, y, s=size, color=colours[mask], edgecolors=edge_colour, lw=0.9, alpha=0.85)
        label_box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 1}
        for label in self._select_legend_classes():
            class_points = self.coordinates[self.labels == label]
            # Label the densest point, since the mean of a multimodal class may lie in another class.
            anchor = class_points[
                np.quantile(np.linalg.norm(class_points[:, None] - class_points, axis=2), 0.3, axis=1).argmin()
            ]
            name = truncate_text(self.classes[label], _MAX_LABEL_WIDTH)
            axes.annotate(name, anchor, (0, 16), textcoords="offset points", ha="center", bbox=label_box)
        axes.set_axis_off()


@dataclass(frozen=True)
class GainChart:
    """Each method's gain and, if there were several seeds, its interval."""

    title: str
    gains: dict[str, tuple[float, list[float] | None]]
    legend: Legend = ()

    def get_size(self) -> tuple[float, float]:
        return 640, 90 * len(self.gains) + 80

    def draw(self, region: FigureRegion) -> None:
        axes = region.add_axes(80, 10, region.width - 100, self.get_size()[1] - 60)
        axes.axvline(0, color=MUTED_TEXT_COLOUR, lw=1)
        for position, (gain, interval) in enumerate(self.gains.values()):
            axes.plot(interval or [gain, gain], [position, position], color=get_categorical_colours(0) / 255, lw=3)
            axes.plot(gain, position, "o", color=get_categorical_colours(0) / 255, ms=11)
            bounds = "({:+.2f} to {:+.2f})".format(*interval) if interval else "(one seed: no interval)"
            look = {"textcoords": "offset points", "ha": "center", "backgroundcolor": "white"}
            axes.annotate(f"{gain:+.2f} {bounds}", (gain, position), (0, 16), **look)  # type: ignore[arg-type]
        axes.set_yticks(range(len(self.gains)), list(self.gains))
        axes.set(xlabel="percentage points", ylim=(len(self.gains) - 0.5, -0.7), xmargin=0.2)


@dataclass(frozen=True)
class ImagePanel:
    """A chart that a stage stored, as a (height, width, 3) uint8 image."""

    title: str
    image: np.ndarray
    legend: Legend = ()

    def get_size(self) -> tuple[float, float]:
        return self.image.shape[1], self.image.shape[0]

    def draw(self, region: FigureRegion) -> None:
        region.draw_image(0, 0, self.image)
