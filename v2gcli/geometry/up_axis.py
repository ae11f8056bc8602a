"""The up axis of a shape for which the user passes no --up."""

from typing import NamedTuple

from v2gcli.store.artifact import SamplingConfig


class LayoutUpAxis(NamedTuple):
    """The up axis that a data set's layout prescribes."""

    layout: str
    axis: str


def resolve_up_axis(sampling: SamplingConfig, layout_up: LayoutUpAxis | None, format_up: str | None) -> str:
    """Return the up axis of the dataset's layout, else that of the file format, else `sampling.up`.

    If --up overrode a declaration of the training files, files with the same declaration also get `sampling.up`.
    """
    if _format_up_declaration(layout_up, format_up) in sampling.overruled_up:
        return sampling.up
    return layout_up.axis if layout_up else format_up or sampling.up


def get_overridden_declaration(selected_axis: str, layout_up: LayoutUpAxis | None, format_up: str | None) -> str | None:
    """Return the entry for `SamplingConfig.overruled_up` if the shape declares an axis other than `selected_axis`."""
    declared_axis = layout_up.axis if layout_up else format_up
    return None if selected_axis == declared_axis else _format_up_declaration(layout_up, format_up)


def _format_up_declaration(layout_up: LayoutUpAxis | None, format_up: str | None) -> str | None:
    return " ".join(layout_up) if layout_up else f"format {format_up}" if format_up else None
