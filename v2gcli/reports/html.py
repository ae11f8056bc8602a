"""Single-file HTML pages and CSV tables: validation of --out, and atomic output."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from v2gcli import progress
from v2gcli.config.fields import InputPath
from v2gcli.datasets.layout_detection import detect_result_command
from v2gcli.errors import InputError
from v2gcli.io.output_paths import check_output_paths
from v2gcli.io.text import write_csv
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import is_artifact
from v2gcli.store.files import write_atomically
from v2gcli.version import VERSION

_GENERATOR_META_TAG = b'<meta name="generator" content="v2g">'


def validate_output_path(
    run: StageRun, out: InputPath | None, force: bool, suffixes: Sequence[str], inputs: Iterable[Path] = ()
) -> Path | None:
    """Return the path of --out, or raise InputError if it has another suffix or must not be overwritten.

    A generated page is replaced without `force`, since it stores no user data. A table may contain labels, and is not.
    """
    if out is None:
        return None
    path = Path(out).expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"--out {path}: name a file that ends in {' or '.join(suffixes)}")
    if artifact_directory := next(filter(is_artifact, path.resolve().parents), None):
        raise InputError(
            f"{path} is inside the artifact {artifact_directory.name}, which must not change. Pass another --out."
        )
    sources = [source for source in run.inputs.sources if isinstance(source, Path)]
    check_output_paths(
        [path], force or _is_generated_page(path), [*sources, *inputs, *_find_input_conflicts(path, sources)]
    )
    return path


def _find_input_conflicts(path: Path, sources: list[Path]) -> list[Path]:
    """Return [path] if it is a table of labels or points inside a source directory, else []."""
    is_inside = any(path.resolve().is_relative_to(source.resolve()) for source in sources)
    if not is_inside or path.suffix.lower() != ".csv" or not path.is_file():
        return []
    return [] if detect_result_command(_read_file_header(path)) else [path]


def _is_generated_page(path: Path) -> bool:
    return path.suffix.lower() == ".html" and path.is_file() and _GENERATOR_META_TAG in _read_file_header(path)


def _read_file_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)


def save_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with write_atomically(path) as temporary:
        write_csv(temporary, rows)
    progress.log_info(f"wrote {path}")


def save_page(path: Path, template: str, **values: Any) -> None:
    """Render a template to `path` atomically. Every value is HTML-escaped; `data` is embedded as JSON for scripts."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("v2gcli.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    text = environment.get_template(template).render(version=VERSION, **values)
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")
    progress.log_info(f"wrote {path}")
