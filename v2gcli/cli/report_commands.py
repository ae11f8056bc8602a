"""`show`, which describes and draws an artifact, and `table`, which compares scores with published ones."""

import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from v2gcli import progress
from v2gcli.cli.options import add_store_option, add_student_option, format_examples
from v2gcli.cli.terminal import escape_control_characters, format_summary, print_json_line, print_table
from v2gcli.errors import InputError
from v2gcli.io.text import decode_head

if TYPE_CHECKING:
    from v2gcli.store.artifact import Artifact


MAX_GALLERY_SHAPES = 200


@click.command(
    epilog=format_examples("v2g import demo | v2g show", "v2g show model.jsonl --out model.png"),
    short_help="Describe an artifact, and draw it as a PNG figure.",
)
@click.argument("arguments", nargs=-1, type=click.Path(allow_dash=True), metavar="[ARTIFACT]")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE.png", help="[default: ./KIND-KEY.png]")
@click.option("--force", is_flag=True, help="Replace --out even if it is not an earlier figure.")
@click.option(
    "--count", type=click.IntRange(1, MAX_GALLERY_SHAPES), metavar="N", help="Shapes per gallery. [default: 8 to 64]"
)
@click.option("--on", metavar="DATA", help="Run a pretrained or reconstruction model on these shapes.")
@add_student_option
@add_store_option
def show(
    arguments: tuple[str, ...],
    out: Path | None,
    force: bool,
    count: int | None,
    on: str | None,
    student: str | None,
    artifacts: str | None,
) -> None:
    """Print an artifact's summary, settings and lineage, and draw it as a PNG figure.

    ARTIFACT is a path, a key, a saved stream, or - for standard input, which is also read when there is none. Of a
    stream, the last line is shown. The description is text on a terminal, else one line of JSON.
    """
    from v2gcli.cli import stream
    from v2gcli.config.settings import StageSettings
    from v2gcli.stages.run import StageRun
    from v2gcli.store.store import Store

    run = StageRun(StageSettings(artifacts=artifacts), stream.read_inputs("show", Store(artifacts), arguments))
    from v2gcli.reports import show as compose
    from v2gcli.reports.provenance import collect_lineage

    artifact = compose.get_artifact_to_show(run)
    path = compose.resolve_figure_path(artifact, out, force)
    with stream.redirect_stdout_to_stderr():
        figure_spec = compose.compose_figure(run, count, on, student)
        compose.save_figure(figure_spec, f"{artifact.stage}: {format_summary(artifact.summary)}", path)
    for warning in figure_spec.warnings:
        progress.log_info(warning)
    record = artifact.to_stream_record() | {
        "stage": artifact.stage,
        "settings": artifact.settings,
        "lineage": collect_lineage(artifact),
    }
    record |= {"missing": figure_spec.warnings, "picture": str(path)}
    (_print_artifact_description if sys.stdout.isatty() else print_json_line)(record)


def _print_artifact_description(record: dict[str, Any]) -> None:
    print(escape_control_characters(f"{record['kind']} {record['key']}, made by {record['stage']}\n{record['path']}"))
    for section in ("summary", "settings"):
        print()
        print_table([section, ""], ([name, _format_value(value)] for name, value in record[section].items()))
    if record["lineage"]:
        print()
        columns = ["role", "kind", "key", "stage", "state"]
        rows = ([entry.get(column, "") for column in columns] for entry in record["lineage"])
        print_table(["made from", *columns[1:]], rows)
    print(escape_control_characters(f"\nThe figure is {record['picture']}"))


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        is_nested = any(isinstance(item, dict) for item in value.values())
        pairs = (f"{name}{':' if is_nested else ''} {_format_value(item)}" for name, item in value.items())
        return ("\n" if is_nested else ", ").join(pairs)
    if isinstance(value, list):
        return " ".join(map(_format_value, value))
    return "-" if value is None else str(value)


_TABLE_HEADER = ["", "v2g", "published", "difference", "scored on", "training (min)"]
_SAVED_TABLE_PATTERN = re.compile(rf"(### .*\n\n{re.escape('| ' + ' | '.join(_TABLE_HEADER))} \|\n(\|.*\n)+)?\s*")
_MAX_TABLE_BYTES = 1 << 20


@click.command(
    epilog=format_examples('v2g table --title "Table 1" --row PointNet model.jsonl 91.1'),
    short_help="Set scores beside published ones.",
)
@click.option("--title", default="Results", help="The table's heading.")
@click.option(
    "--row",
    "rows",
    nargs=3,
    multiple=True,
    required=True,
    metavar="LABEL ARTIFACT PUBLISHED",
    help="A model or a report, and the published score, or - for none.",
)
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="Also save the table in this file.")
@add_store_option
def table(title: str, rows: tuple[tuple[str, str, str], ...], out: Path | None, artifacts: str | None) -> None:
    """Print a Markdown table of accuracy or instance mIoU beside published figures."""
    from v2gcli.cli.stream import read_inputs
    from v2gcli.store.files import write_atomically
    from v2gcli.store.store import Store

    if out is not None:
        _validate_markdown_output(out)
    cells = [_TABLE_HEADER, ["---"] * len(_TABLE_HEADER)]
    for label, source, published in rows:
        input_artifacts = read_inputs("table", Store(artifacts), [source]).artifacts
        if not input_artifacts:
            raise InputError(f"{source} is not a model or a report")
        cells.append([_escape_markdown(label), *_format_score_cells(input_artifacts[-1], published)])
    text = f"### {_escape_markdown(title)}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in cells)
    if out is not None:
        with write_atomically(out) as temporary:
            temporary.write_text(text, encoding="utf-8")
    print(text)


def _validate_markdown_output(path: Path) -> None:
    """Reject an existing `path` unless it holds only an earlier table, because --out replaces it."""
    if not path.exists():
        return
    is_small = path.is_file() and path.stat().st_size < _MAX_TABLE_BYTES
    if not (is_small and _SAVED_TABLE_PATTERN.fullmatch(decode_head(path.read_bytes()).replace("\r", ""))):
        raise InputError(f"--out {path} exists and is not a saved table; name another file")


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<>*`\[\]])", r"\\\1", escape_control_characters(" ".join(text.split())))


def _format_score_cells(artifact: "Artifact", published: str) -> list[str]:
    summary = artifact.summary
    score = summary.get("accuracy", summary.get("instance_miou"))
    if score is None:
        raise InputError(f"{artifact.name} has no accuracy or mIoU")
    try:
        published_score = math.nan if published == "-" else float(published)
    except ValueError:
        raise InputError(f"a published score is a number or -, not {published!r}") from None
    model = artifact.find_parent("model") if "model" in artifact.parents else artifact
    seconds = model.manifest["run"].get("training_seconds") if model else None
    return [
        f"{score:.1f}",
        published,
        "-" if math.isnan(published_score) else f"{score - published_score:+.1f}",
        f"{summary['n']:,} {summary['split']} shapes",
        "-" if seconds is None else f"{seconds / 60:.1f}",
    ]
