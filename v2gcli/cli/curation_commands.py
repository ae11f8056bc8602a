"""`suggest`, `audit`, `similar` and `report`. Output is a table on a terminal, otherwise JSON Lines."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from v2gcli.cli.config_file import get_stage_options
from v2gcli.cli.options import format_examples, make_settings_options
from v2gcli.cli.terminal import escape_control_characters, print_json_line, print_table
from v2gcli.config.settings import AuditSettings, ReportSettings, SimilarSettings, StageSettings, SuggestSettings
from v2gcli.errors import InputError

if TYPE_CHECKING:
    from v2gcli.stages.run import StageRun

_DATA_HELP = (
    "is anything that `import` reads, or shapes that it has imported: a key, a saved stream, or - for standard input. "
    "Bad files are listed and left out."
)


def _define_curation_command(
    settings: type[StageSettings], metavar: str, *examples: str
) -> Callable[[Callable[[tuple[str, ...], Any], None]], click.Command]:
    def decorate(function: Callable[[tuple[str, ...], Any], None]) -> click.Command:
        arguments = click.Argument(["arguments"], nargs=-1, type=click.Path(allow_dash=True), metavar=metavar)
        help = (function.__doc__ or "").format(data=_DATA_HELP)
        return click.Command(
            function.__name__,
            callback=lambda arguments, **values: function(arguments, settings(**values)),
            params=[*make_settings_options(settings), arguments],
            help=help,
            short_help=help.partition("\n")[0],
            epilog=format_examples(*examples),
        )

    return decorate


@_define_curation_command(SuggestSettings, "[DATA]...", "v2g suggest library/ --count 200 --out label.html")
def suggest(arguments: tuple[str, ...], settings: SuggestSettings) -> None:
    """Choose the shapes most worth labelling next.

    DATA {data}
    """
    from v2gcli.cli.stream import redirect_stdout_to_stderr

    run = _create_run("suggest", arguments, settings)
    from v2gcli.curation.suggest import suggest_samples

    with redirect_stdout_to_stderr():
        suggestions = suggest_samples(run, settings)
    _print_records(suggestions)


@_define_curation_command(AuditSettings, "[DATA]...", "v2g audit labels.csv --out audit.html")
def audit(arguments: tuple[str, ...], settings: AuditSettings) -> None:
    """Find duplicates, likely label errors and anomalies.

    DATA {data}
    """
    from v2gcli.cli.stream import redirect_stdout_to_stderr

    run = _create_run("audit", arguments, settings)
    from v2gcli.curation.audit import audit_dataset

    with redirect_stdout_to_stderr():
        findings = audit_dataset(run, settings)
    _print_records(findings)


@_define_curation_command(
    SimilarSettings, "LIBRARY FILE...", "v2g similar library/ scan.ply --keep-size --out matches.html"
)
def similar(arguments: tuple[str, ...], settings: SimilarSettings) -> None:
    """Find the nearest shapes in a library, in any pose.

    LIBRARY {data} FILE is as for `predict`: a shape file, a directory, an archive, a batched array or a file list.
    """
    from v2gcli.cli.predict_commands import iter_successful_results, list_input_shapes, require_all_succeeded
    from v2gcli.curation.similar import RetrievalResult, find_similar_shapes

    if len(arguments) < 2 or arguments.count("-") > 1:
        raise InputError("name a library, and then the files to match. One of them may be - for standard input.")
    run, queries = (
        _create_run("similar", arguments[:1], settings, "-" in arguments),
        list_input_shapes("similar", arguments[1:]),
    )
    rows, success_count = [], 0
    result: RetrievalResult
    for _, result in iter_successful_results(find_similar_shapes(run, queries, settings)):
        success_count += 1
        if sys.stdout.isatty():
            rows += [
                {
                    "file": "" if rank else result.file,
                    "match": match.file,
                    "similarity": f"{match.similarity:.4f}",
                    "dimensions": " x ".join(f"{side:g}" for side in match.dimensions),
                    "metadata": "; ".join(f"{column}: {value}" for column, value in match.metadata.items()),
                }
                for rank, match in enumerate(result.matches)
            ]
        else:
            print_json_line(asdict(result))
    if rows:
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        print_table(columns, ([row[name] for name in columns] for row in rows))
    require_all_succeeded(success_count, queries)


@_define_curation_command(
    ReportSettings, "[ARTIFACT]...", "v2g eval model.jsonl | v2g report", "v2g report old.jsonl new.jsonl"
)
def report(arguments: tuple[str, ...], settings: ReportSettings) -> None:
    """Write one page on how good a model is, and where it fails.

    ARTIFACT is a model, a teacher, or a report of eval, eval-svm or compare: a path, a key, a saved stream, or - for
    standard input, which is also read when there is none. Given two, the page shows which predictions changed.
    """
    from v2gcli.reports.model_report import write_report

    named_inputs = [
        (argument, _create_run("report", [argument], settings, "-" in arguments).inputs) for argument in arguments
    ]
    page = str(write_report(named_inputs or [("-", _create_run("report", [], settings).inputs)], settings).absolute())
    print(escape_control_characters(page)) if sys.stdout.isatty() else print_json_line({"page": page})


def _create_run(
    command: str, arguments: Sequence[str], settings: StageSettings, is_stdin_consumed: bool = False
) -> "StageRun":
    from v2gcli.cli.stream import read_inputs
    from v2gcli.datasets.inputs import StageInputs
    from v2gcli.stages.run import StageRun
    from v2gcli.store.store import Store

    store = Store(settings.artifacts)
    is_stdin_reserved = is_stdin_consumed and "-" not in arguments
    inputs = (
        StageInputs.from_arguments(store, list(arguments))
        if is_stdin_reserved
        else read_inputs(command, store, arguments)
    )
    # A library's index has fixed render settings, so `import` is the only configurable stage that these commands build.
    return StageRun(settings, inputs, {"import": get_stage_options().get("import", {})})


def _print_records(records: Sequence[Any]) -> None:
    lines = [{name: value for name, value in asdict(record).items() if value is not None} for record in records]
    if not sys.stdout.isatty():
        for line in lines:
            print_json_line(line)
    elif lines:
        columns = [name for name in vars(records[0]) if any(name in line for line in lines)]
        print_table(columns, ([line.get(name, "") for name in columns] for line in lines))
