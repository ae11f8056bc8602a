"""Each package imports only from the packages below it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import v2gcli

LAYERS = [
    *("__main__", "__init__", "cli", "api", "curation", "reports", "stages", "inference", "training"),
    *("evaluation", "models", "transforms", "ops", "datasets", "io", "rendering", "geometry", "store", "config"),
    *("structures", "progress", "errors", "version"),
]


def iter_imported_names(source, package):
    """Yield the absolute dotted name of every import in `source`, at any nesting depth."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_upward_imports(relative_path, source):
    """Return the higher layers that the module at `relative_path`, within v2gcli, imports."""
    higher_layers = LAYERS[: LAYERS.index(relative_path.parts[0].removesuffix(".py"))]
    names = (name.split(".") for name in iter_imported_names(source, ".".join(["v2gcli", *relative_path.parent.parts])))
    # `import v2gcli`, and a name that it re-exports, belong to `__init__`.
    layers = (parts[1] if parts[1:] and parts[1] in LAYERS else "__init__" for parts in names if parts[0] == "v2gcli")
    return [layer for layer in layers if layer in higher_layers]


def test_no_module_imports_a_higher_layer():
    root = Path(v2gcli.__file__).parent
    upward_imports = [
        f"{path.relative_to(root)} imports {layer}"
        for path in root.rglob("*.py")
        for layer in find_upward_imports(path.relative_to(root), path.read_text())
    ]
    assert upward_imports == []


@pytest.mark.parametrize("template", ["{}", "def load():\n    {}"], ids=["module", "function"])
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("import v2gcli.cli.main", ["cli"]),
        ("import os, v2gcli.cli.main as main", ["cli"]),
        ("from v2gcli.cli.main import main", ["cli"]),
        ("from v2gcli import cli", ["cli"]),
        ("from ..cli import main", ["cli"]),
        ("import v2gcli", ["__init__"]),
        ("from v2gcli import distill", ["__init__"]),
        ("import v2gcli.config.fields", []),
        ("from . import files", []),
    ],
)
def test_every_import_form_is_checked(template, statement, expected):
    assert find_upward_imports(Path("store/store.py"), template.format(statement)) == expected
