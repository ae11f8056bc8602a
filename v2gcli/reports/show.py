"""`show`: the figure of an artifact, as a PNG file."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from PIL.PngImagePlugin import PngImageFile

from v2gcli.config.fields import InputPath
from v2gcli.errors import InputError
from v2gcli.reports.data_figures import add_embedding_panels, add_shape_panels, add_view_panels
from v2gcli.reports.figure import DPI, FigureSpec, lay_out_figure, use_figure_style
from v2gcli.reports.network_figures import add_network_panels, add_report_panels
from v2gcli.stages.evaluate import resolve_evaluation_shapes
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import Artifact, is_artifact
from v2gcli.store.files import write_atomically

_PNG_SOFTWARE_TAG = "v2g show"
_PANEL_BUILDERS: dict[str, Callable[[FigureSpec], None]] = {
    "shapes": add_shape_panels,
    "views": add_view_panels,
    "visibility": add_view_panels,
    "activations": add_embedding_panels,
    "descriptors": add_embedding_panels,
    "features": add_embedding_panels,
    "teacher": add_network_panels,
    "model": add_network_panels,
    "report": add_report_panels,
}


def get_artifact_to_show(run: StageRun) -> Artifact:
    if run.inputs.sources:
        source = run.inputs.sources[0]
        raise InputError(f"{source} is not an artifact. To see data, import it first: v2g import {source} | v2g show")
    return run.get_primary_input(*_PANEL_BUILDERS)


def resolve_figure_path(artifact: Artifact, out: Path | None, force: bool = False) -> Path:
    path = (out or Path(f"{artifact.name}.png")).expanduser().absolute()
    if path.suffix.lower() != ".png" or path.is_dir():
        raise InputError(f"--out {path}: name a file that ends in .png")
    if artifact_directory := next(filter(is_artifact, path.resolve().parents), None):
        raise InputError(
            f"{path} is inside the artifact {artifact_directory.name}, which must not change. Pass another --out."
        )
    if out and path.exists() and not force and not _is_generated_figure(path):
        raise InputError(
            f"--out {path} exists and is not a figure that v2g generated. Name another file, or pass --force."
        )
    return path


def _is_generated_figure(path: Path) -> bool:
    if not path.stat().st_size:
        return True
    try:
        with PngImageFile(path) as image:
            return image.info.get("Software") == _PNG_SOFTWARE_TAG
    except (OSError, SyntaxError, ValueError):  # Pillow's errors for an invalid PNG
        return False


def compose_figure(
    run: StageRun, count: int | None = None, on: InputPath | None = None, student: str | None = None
) -> FigureSpec:
    """Build the panels for the run's last input. `count`, `on` and `student` are the options of `show`."""
    artifact = get_artifact_to_show(run)
    if on is not None and not (artifact.kind == "model" and artifact.summary["task"] in ("pretrain", "recon")):
        raise InputError(
            "--on is for pretrained and reconstruction models. To see how another network does on other data: "
            "v2g eval MODEL --on DATA | v2g show"
        )
    run.store.verify_artifact(artifact)
    figure_spec = FigureSpec(
        run, artifact, count, None if on is None else resolve_evaluation_shapes(run, artifact, on), student
    )
    if figure_spec.input_shapes is not None:
        run.store.verify_artifact(figure_spec.input_shapes)
    _PANEL_BUILDERS[artifact.kind](figure_spec)
    return figure_spec


def save_figure(figure_spec: FigureSpec, subtitle: str, path: Path) -> Figure:
    with use_figure_style():
        figure = lay_out_figure(
            f"{figure_spec.artifact.kind} {figure_spec.artifact.key}",
            subtitle,
            figure_spec.warnings,
            figure_spec.panels,
        )
        with write_atomically(path) as temporary:
            figure.savefig(temporary, format="png", dpi=DPI, metadata={"Software": _PNG_SOFTWARE_TAG})
    return figure
