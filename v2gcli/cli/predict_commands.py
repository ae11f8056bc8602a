"""`predict` and `embed`: a model on the user's files."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from v2gcli import progress
from v2gcli.cli.options import add_store_option, add_student_option, format_examples
from v2gcli.cli.terminal import print_json_line, print_table
from v2gcli.config.settings import (
    AXES,
    CLOUD_COLUMNS_HELP,
    CLOUD_COLUMNS_METAVAR,
    COLUMN_HELP,
    COLUMN_METAVAR,
    GROUND_MODES,
)
from v2gcli.errors import InputError, V2GError

if TYPE_CHECKING:
    from v2gcli.inference.inputs import ShapeFailure, ShapeRef
    from v2gcli.inference.predictor import Prediction, Predictor
    from v2gcli.inference.segmentation import Segmentation

OutputRecord = dict[str, Any]

_ARGUMENTS_HELP = (
    "MODEL is a model or a classifying teacher: its directory, its key, a saved stream, a bundle that `export` wrote, "
    "or - for standard input. FILE is a shape file, a directory, an archive, a batched array of clouds, a list of "
    "files, or - for a list on standard input, which is also read when there is no FILE. An unreadable file is "
    "reported and fails the exit code, but does not stop the others."
)
_STDIN_NAME, _STDIN_CHUNK_BYTES = "standard input", 1 << 20


def _add_inference_parameters(command: Any) -> Any:
    up_help = "The files' up axis. [default: that of their format or layout, else of the training files]"
    outliers_help = "Whether outliers are kept in the input. [default: as for the training files]"
    threads_help = "CPU threads. [default: $OMP_NUM_THREADS, else all cores]"
    parameters = [
        click.argument("source", type=click.Path(allow_dash=True, readable=False), metavar="MODEL"),
        click.argument("files", nargs=-1, type=click.Path(allow_dash=True, readable=False), metavar="[FILE]..."),
        click.option("--force", is_flag=True, help="Replace files in --out, unless they are inputs."),
        click.option("--up", type=click.Choice(AXES), help=up_help),
        click.option("--file-column", metavar=COLUMN_METAVAR, help=COLUMN_HELP.format("files")),
        click.option("--columns", metavar=CLOUD_COLUMNS_METAVAR, help=CLOUD_COLUMNS_HELP),
        click.option("--keep-strays/--drop-strays", default=None, help=outliers_help),
        add_student_option,
        click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."),
        click.option("--threads", type=click.IntRange(1), metavar="N", help=threads_help),
        add_store_option,
    ]
    for parameter in reversed(parameters):
        command = parameter(command)
    return command


@click.command(
    help="Classify shapes, or label their parts: a table on a terminal, else JSON Lines.\n\n"
    f"{_ARGUMENTS_HELP} Each line of standard input is processed as soon as it arrives.",
    short_help="Classify shapes, or label their parts.",
    epilog=format_examples(
        "v2g predict model.jsonl chair.off scans/ --top-k 3",
        "v2g predict model.jsonl scans/ --out predictions.csv",
        "v2g predict parts.jsonl vase.off --category vase --out parts/",
    ),
)
@click.option("--top-k", type=click.IntRange(1), metavar="K", help="Also list each shape's K best classes.")
@click.option("--with-teacher", is_flag=True, help="Ensemble a classifier with its teacher: slower, more accurate.")
@click.option(
    "--turn/--no-turn",
    default=None,
    help="Try other poses of shapes that seem not to be upright. [default: unless --up or the format sets the axis]",
)
@click.option(
    "--ground",
    type=click.Choice(GROUND_MODES),
    default="auto",
    show_default=True,
    help="A ground or floor under a point cloud. auto removes it if the training shapes had none.",
)
@click.option("--json-errors", is_flag=True, help='Also print {"file", "error"} for each unreadable shape.')
@click.option("--category", metavar="NAME", help="For a segmentation model: the shapes' category.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="FILE.csv|DIRECTORY",
    help="For a classifier: save its predictions as a table. For a segmentation model: a labelled copy of each cloud "
    "in its own format, or a PLY file for a mesh, and a PNG image.",
)
@_add_inference_parameters
def predict(
    files: tuple[str, ...],
    top_k: int | None,
    json_errors: bool,
    out: Path | None,
    force: bool,
    up: str | None,
    keep_strays: bool | None,
    category: str | None,
    with_teacher: bool,
    turn: bool | None,
    ground: str,
    file_column: str | None,
    columns: str | None,
    **options: Any,
) -> None:
    from v2gcli.inference.inputs import apply_cloud_columns

    predictor = _load_predictor("predict", up, files, **options)
    if predictor.is_segmenter and top_k:
        raise InputError("--top-k is for classifiers, and this model labels parts")
    if predictor.is_classifier and predictor.ood_detector is None:
        progress.log_info("this model has no OOD detector, so it never predicts unknown and runs no pose search")
    files = files or ("-",)
    # Output files are checked against all inputs, and a table needs all its rows, unless the user types the paths.
    is_streaming = "-" in files and out is None and (sys.stdin.isatty() or not sys.stdout.isatty())
    jobs = (
        _iterate_arriving_shapes(files, file_column)
        if is_streaming
        else [list_input_shapes("predict", files, file_column)]
    )
    success_count = shape_count = 0
    for shape_refs in filter(None, jobs):
        predictions = predictor.iterate_predictions(
            apply_cloud_columns(shape_refs, columns),
            up=up,
            category=category,
            keep_strays=keep_strays,
            with_teacher=with_teacher,
            turn=turn,
            ground=ground,
        )
        results: Iterator[tuple[int, Any]] = iter_successful_results(predictions, shape_refs if json_errors else None)
        if predictor.is_segmenter:
            records = _iter_segmentation_records(
                results, shape_refs, out, force, point_labels=predictor.sampling.point_labels, columns=columns
            )
            success_count += _print_prediction_records(records)
        elif out:
            _validate_csv_output(out, force, [*map(Path, files), *_list_input_paths(shape_refs)])
            success_count += _save_predictions_csv(out, [_make_class_record(result, top_k) for _, result in results])
        else:
            success_count += _print_prediction_records(_make_class_record(result, top_k) for _, result in results)
        shape_count += len(shape_refs)
    _require_success_count(success_count, shape_count)


@click.command(
    help=f"Save the embedding of each shape, with the files' names.\n\n{_ARGUMENTS_HELP}",
    short_help="Save an embedding of each shape.",
    epilog=format_examples("v2g embed model.jsonl scans/ --out scans.h5"),
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    required=True,
    metavar="FILE",
    help="X.h5, or X.npy with the names in X.files.txt.",
)
@_add_inference_parameters
def embed(
    files: tuple[str, ...],
    out: Path,
    force: bool,
    up: str | None,
    keep_strays: bool | None,
    file_column: str | None,
    columns: str | None,
    **options: Any,
) -> None:
    import numpy as np

    from v2gcli.inference.inputs import apply_cloud_columns
    from v2gcli.io.hdf5 import get_embedding_paths, write_embeddings
    from v2gcli.io.output_paths import check_output_paths

    output_paths = get_embedding_paths(out)
    predictor, shape_refs = (
        _load_predictor("embed", up, files, **options),
        list_input_shapes("embed", files or ("-",), file_column),
    )
    check_output_paths(output_paths, force, _list_input_paths(shape_refs))
    results = iter_successful_results(
        predictor.iterate_embeddings(apply_cloud_columns(shape_refs, columns), up=up, keep_strays=keep_strays)
    )
    if embeddings := [embedding for _, embedding in results]:
        values = np.stack([embedding.values for embedding in embeddings])
        write_embeddings(out, [embedding.file for embedding in embeddings], values)
        progress.log_info(
            f"wrote {len(values):,} x {values.shape[1]:,} values to {' and '.join(map(str, output_paths))}"
        )
    if counts := [embedding.dropped_points for embedding in embeddings if embedding.dropped_points]:
        progress.log_info(f"dropped {sum(counts):,} outliers and invalid points from {len(counts):,} shapes")
    require_all_succeeded(len(embeddings), shape_refs)


def _load_predictor(
    command: str,
    up: str | None,
    files: tuple[str, ...],
    source: str,
    student: str | None,
    device: str,
    threads: int | None,
    artifacts: str | None,
) -> "Predictor":
    from v2gcli.cli import stream
    from v2gcli.datasets.inputs import StageInputs, get_primary_input
    from v2gcli.inference.predictor import Predictor
    from v2gcli.store.store import Store

    if not files and (source == "-" or sys.stdin is None or sys.stdin.isatty()):
        raise InputError(f"{command} has no files: name them after the model. See `v2g {command} --help`.")
    files = files or ("-",)
    if [source, *files].count("-") > 1:
        raise InputError("standard input can give the model or a list of files, and only once")
    store = Store(artifacts)
    inputs = StageInputs.from_arguments(store, source) if "-" in files else stream.read_inputs(command, store, [source])
    with stream.redirect_stdout_to_stderr():
        predictor = Predictor(get_primary_input(inputs, "a model"), student, device, threads, configure_torch=True)
    if up is None:
        progress.log_info(
            f"taking {predictor.sampling.up} as up, like the training files, unless a file says; --up changes that"
        )
    return predictor


def list_input_shapes(command: str, files: tuple[str, ...], file_column: str | None = None) -> list["ShapeRef"]:
    """List the shapes in the FILE arguments, of which `-` reads a list of paths from standard input to its end."""
    from v2gcli.cli.stream import read_standard_input
    from v2gcli.inference.inputs import list_shapes_in_paths

    shape_refs = []
    for name in files:
        shape_refs += (
            _list_piped_shapes(read_standard_input(command))
            if name == "-"
            else list_shapes_in_paths([name], file_column=file_column)
        )
    return shape_refs


def _iterate_arriving_shapes(files: tuple[str, ...], file_column: str | None) -> Iterator[list["ShapeRef"]]:
    """As `list_input_shapes`, but yield the shapes of the lines that have arrived, without waiting for more."""
    from v2gcli.inference.inputs import list_shapes_in_paths

    stdin_index, shape_count = files.index("-"), 0
    yield list_shapes_in_paths(files[:stdin_index], file_column=file_column)
    for lines in _iterate_arriving_lines():
        shape_refs = _list_piped_shapes(lines, allow_empty=True)
        shape_count += len(shape_refs)
        yield shape_refs
    if not shape_count:
        raise InputError(f"{_STDIN_NAME}: it names no files; give one path a line")
    yield list_shapes_in_paths(files[stdin_index + 1 :], file_column=file_column)


def _iterate_arriving_lines() -> Iterator[bytes]:
    """Yield all complete lines that are available on standard input, so that a fast writer still gets batches."""
    from v2gcli.inference.inputs import MAX_LIST_BYTES

    buffered = b""
    while len(buffered) <= MAX_LIST_BYTES and (chunk := os.read(sys.stdin.fileno(), _STDIN_CHUNK_BYTES)):
        buffered += chunk
        # UTF-16 and UTF-32, which have zero bytes, can only be decoded from their byte-order mark on.
        if b"\0" not in buffered and (end := buffered.rfind(b"\n") + 1):
            yield buffered[:end]
            buffered = buffered[end:]
    yield buffered


def _list_piped_shapes(lines: bytes, allow_empty: bool = False) -> list["ShapeRef"]:
    from v2gcli.inference.inputs import list_shapes_in_path_list

    if lines.startswith(b'{"kind"'):
        raise InputError(f"{_STDIN_NAME} holds a stage's stream, not a list of files; give - as the MODEL")
    return list_shapes_in_path_list(lines, _STDIN_NAME, Path(), allow_empty=allow_empty)


def _list_input_paths(shape_refs: list["ShapeRef"]) -> list[Path]:
    return [shape_ref.path for shape_ref in shape_refs if shape_ref.path]


def iter_successful_results[Result](
    results: Iterator["Result | ShapeFailure"], json_error_refs: list["ShapeRef"] | None = None
) -> Iterator[tuple[int, Result]]:
    """Yield each successful result with its shape's index, and log each failure.

    Args:
        json_error_refs: the shapes of `results`, if each failure is also to be printed as a JSON line.
    """
    from v2gcli.cli.stream import redirect_stdout_to_stderr
    from v2gcli.inference.inputs import ShapeFailure

    for index in count():
        with redirect_stdout_to_stderr():
            result = next(results, None)
        if result is None:
            return
        if not isinstance(result, ShapeFailure):
            yield index, result
            continue
        progress.log_info(result.message)
        if json_error_refs:
            print_json_line({"file": json_error_refs[index].name, "error": result.message})


def require_all_succeeded(success_count: int, shape_refs: list["ShapeRef"]) -> None:
    _require_success_count(success_count, len(shape_refs))


def _require_success_count(success_count: int, shape_count: int) -> None:
    if success_count < shape_count:
        raise V2GError(f"{shape_count - success_count:,} of {shape_count:,} shapes cannot be read; each is named above")


def _make_class_record(result: "Prediction", top_k: int | None) -> OutputRecord:
    top_classes = [
        {"label": label, "score": round(score, 2)} for label, score in list(result.scores.items())[: top_k or 1]
    ]
    novelty = None if result.novelty is None else math.ceil(100 * result.novelty) / 100  # above 1 only if unknown
    record = {"file": result.file, **top_classes[0], "dropped_points": result.dropped_points}
    record |= {"unknown": result.unknown, "turned": result.turned, "novelty": novelty}
    record |= {"ground_points": result.ground_points, "scene": result.scene}
    record["ignored_inputs"] = ",".join(result.ignored_inputs)
    return record | ({"top": top_classes} if top_k else {})


def _iter_segmentation_records(
    results: Iterable[tuple[int, Any]],
    shape_refs: list["ShapeRef"],
    out: Path | None,
    force: bool,
    **write_options: Any,
) -> Iterator[OutputRecord]:
    if out is None:
        yield from (_make_segmentation_record(result) for _, result in results)
        return
    if out.suffix.lower() == ".csv":
        raise InputError(
            f"--out {out}: a table is for a classifier's predictions; for this model's parts, name a directory"
        )
    from v2gcli.reports.segmentation_files import allocate_segmentation_paths, write_segmentation

    output_paths = allocate_segmentation_paths(shape_refs, out, force)
    for index, result in results:
        path = write_segmentation(result, shape_refs[index], output_paths[index], force=force, **write_options)
        paths = {"output": str(path), **({"ply": str(path)} if path.suffix == ".ply" else {})}
        yield _make_segmentation_record(result) | paths | {"png": str(output_paths[index][1])}


def _make_segmentation_record(result: "Segmentation") -> OutputRecord:
    parts = [
        {"label": number, "name": name, "count": int((result.labels == number).sum())}
        for number, name in result.parts.items()
    ]
    record = {"file": result.file, "label": result.category, "score": round(result.score, 2)}
    return record | {"dropped_points": result.dropped_points, "parts": parts}


def _print_prediction_records(records: Iterable[OutputRecord]) -> int:
    """Print a table on a terminal, else each record as a JSON line as it arrives. Returns the record count."""
    printed = []
    for record in records:
        printed.append(record)
        if not sys.stdout.isatty():
            print_json_line(record)
    if printed and sys.stdout.isatty():
        rows = [_format_prediction_row(record) for record in printed]
        if any(record.get("turned") for record in printed):
            rows = [
                row | {"turned": "yes" if record["turned"] else ""} for row, record in zip(rows, printed, strict=True)
            ]
        for title, name in {"dropped": "dropped_points", "ground": "ground_points"}.items():
            if any(record.get(name) for record in printed):
                rows = [row | {title: f"{record[name]:,}"} for row, record in zip(rows, printed, strict=True)]
        if any(record.get("ignored_inputs") for record in printed):
            rows = [row | {"without": record["ignored_inputs"]} for row, record in zip(rows, printed, strict=True)]
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    return len(printed)


def _validate_csv_output(out: Path, force: bool, inputs: Iterable[Path]) -> None:
    from v2gcli.io.output_paths import check_output_paths

    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out}: a classifier's table must end in .csv; to save its JSON Lines, use > FILE")
    check_output_paths([out], force, inputs)


def _save_predictions_csv(out: Path, records: list[OutputRecord]) -> int:
    from v2gcli.io.text import write_csv
    from v2gcli.store.files import write_atomically

    rows = [
        {name: value for name, value in record.items() if name != "top"}
        | {f"{name}_{rank}": entry[name] for rank, entry in enumerate(record.get("top", [])[1:], 2) for name in entry}
        for record in records
    ]
    if rows:
        with write_atomically(out) as temporary:
            write_csv(temporary, [list(rows[0]), *(list(row.values()) for row in rows)])
        progress.log_info(f"wrote {len(rows):,} predictions to {out}")
    return len(rows)


def _format_prediction_row(record: OutputRecord) -> dict[str, str]:
    label = f"unknown (nearest: {record['label']})" if record.get("unknown") else record["label"]
    row = {
        "file": record["file"],
        "label": "unknown (a scene)" if record.get("scene") else label,
        "score": f"{record['score']:.2f}",
    }
    if len(record.get("top", ())) > 1:
        row["then"] = ", ".join(f"{entry['label']} {entry['score']:.2f}" for entry in record["top"][1:])
    if "parts" in record:
        row["parts"] = ", ".join(f"{part['name']} {part['count']:,}" for part in record["parts"])
    return row | ({"output": record["output"]} if "output" in record else {})
