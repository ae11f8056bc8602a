"""Generate results.md and the README's figures from results.toml, and api.md from the docstrings: `make docs`."""

import inspect
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import v2gcli
from v2gcli.curation.audit import Finding
from v2gcli.curation.similar import Match, RetrievalResult
from v2gcli.curation.suggest import Suggestion
from v2gcli.inference.predictor import Prediction, Predictor
from v2gcli.inference.segmentation import Segmentation
from v2gcli.structures.shape import Shape

ROOT = Path(__file__).parent.parent
RESULTS_PATH = ROOT / "docs/results.toml"
_README_FIGURES = re.compile(r"(<!-- figures.*?-->\n).*?(<!-- end of figures -->)", re.DOTALL)
_MIN_SHARED_KEYWORD_COUNT = 3  # A keyword that this many functions declare identically is described once.
# The documented classes and their documented methods.
_CLASS_METHODS: dict[type, tuple[str, ...]] = {
    Predictor: ("predict", "embed"),
    Prediction: (),
    Segmentation: (),
    Shape: (),
    Suggestion: (),
    Finding: (),
    RetrievalResult: (),
    Match: (),
    v2gcli.DistillationLoss: ("forward", "standardise"),
}


def format_table(columns: list[str], rows: list[list[Any]]) -> str:
    lines = []
    for row in [columns, ["---"] * len(columns), *rows]:
        if len(row) != len(columns):
            raise ValueError(f"the row {row} has {len(row)} cells, for {len(columns)} columns")
        lines.append("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |")
    return "\n".join(lines)


def format_results(results: dict[str, Any]) -> str:
    blocks = ["<!-- Generated from results.toml by `make docs`. -->", "# Results", results["introduction"]]
    for table in results["table"]:
        blocks += [f"## {table['title']}", table["method"], format_table(table["columns"], table["rows"])]
        blocks += [table.get("notes", ""), f"Hardware: {results['hardware'][table['hardware']]}."]
        blocks += [f"```sh\n{table['command'].strip()}\n```"] if "command" in table else []
    blocks += ["## Not measured", "\n".join(f"- {entry}" for entry in results["not_measured"])]
    return "\n\n".join(block.strip() for block in blocks if block) + "\n"


def format_headlines(results: dict[str, Any]) -> str:
    """Return the README's table. In a headline, `{rows[ROW][COLUMN]}` is a cell of the table that declares it."""
    headlines = []
    for table in results["table"]:
        rows = {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["rows"]}
        headlines += [[subject, text.format(rows=rows)] for subject, text in table.get("headlines", {}).items()]
    return format_table(["Task", "Result"], headlines)


def split_docstring(target: Any) -> tuple[str, list[tuple[str, str]]]:
    """Return the prose of `target`'s docstring, and the (name, description) entries under Args and Attributes."""
    section = re.compile(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", re.MULTILINE)
    docstring = inspect.getdoc(target) or ""
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", "".join(section.findall(docstring)), re.MULTILINE)
    prose = re.sub(r"\n+Raises:\n +", "\n\nRaises ", section.sub("", docstring)).strip()
    return prose, [(name, " ".join(text.split())) for name, text in entries]


def format_signature(name: str, target: Any) -> str:
    """Return `target`'s signature without annotations, whose text depends on the Python version."""
    parameters = inspect.signature(target).parameters.values()
    bare_parameters = [entry.replace(annotation=entry.empty) for entry in parameters if entry.name != "self"]
    return f"`{name}{inspect.Signature(bare_parameters)}`"


def format_api_entry(name: str, target: Any, shared_keywords: list[tuple[str, str]]) -> str:
    prose, entries = split_docstring(target)
    is_exception = inspect.isclass(target) and issubclass(target, Exception)
    rows = [[f"`{entry[0]}`", entry[1]] for entry in entries if entry not in shared_keywords]
    blocks = [
        f"### {name}",
        "" if is_exception else format_signature(name, target),
        prose,
        format_table(["Name", "Description"], rows) if rows else "",
        *(
            format_api_entry(f"{name}.{method}", getattr(target, method), [])
            for method in _CLASS_METHODS.get(target, ())
        ),
    ]
    return "\n\n".join(filter(None, blocks))


def format_api_reference() -> str:
    exports = {name: getattr(v2gcli, name) for name in v2gcli.__all__ if name != "__version__"}
    functions = {name: target for name, target in exports.items() if not inspect.isclass(target)}
    classes = {target.__name__: target for target in [*filter(inspect.isclass, exports.values()), *_CLASS_METHODS]}
    counts = Counter(entry for target in functions.values() for entry in split_docstring(target)[1])
    shared_keywords = sorted(entry for entry, count in counts.items() if count >= _MIN_SHARED_KEYWORD_COUNT)
    blocks = [
        "<!-- Generated from the docstrings by `make docs`. -->",
        "# API reference",
        "The names in `v2gcli`, and the types that they return. [Commands](commands.md#python) has an example. "
        "A keyword is the option of the same name: `train_size=80` is `--train-size 80`.",
        "## Shared keywords",
        format_table(["Name", "Description"], [[f"`{name}`", text] for name, text in shared_keywords]),
        "## Functions",
        *(format_api_entry(name, target, shared_keywords) for name, target in functions.items()),
        "## Classes",
        *(format_api_entry(name, target, []) for name, target in classes.items()),
    ]
    return "\n\n".join(blocks) + "\n"


def generate_pages() -> dict[Path, str]:
    """Return the current text of each page that is wholly or partly generated."""
    results, readme_path = tomllib.loads(RESULTS_PATH.read_text(encoding="utf-8")), ROOT / "README.md"
    readme = _README_FIGURES.sub(
        lambda match: f"{match[1]}\n{format_headlines(results)}\n\n{match[2]}", readme_path.read_text(encoding="utf-8")
    )
    return {
        readme_path: readme,
        ROOT / "docs/results.md": format_results(results),
        ROOT / "docs/api.md": format_api_reference(),
    }


if __name__ == "__main__":
    for page_path, page_text in generate_pages().items():
        page_path.write_text(page_text, encoding="utf-8")
