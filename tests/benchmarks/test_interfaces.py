"""`make bench` covers all that a user can call."""

import ast
import inspect
from collections import defaultdict

import pytest

import v2gcli
from tests.benchmarks.bench_interfaces import COMMANDS, FUNCTIONS, Session, write_inputs
from tests.benchmarks.interfaces import INTERFACE_CALLS, PYTHON_SNIPPETS
from tests.support import check_command, group


def test_every_command_is_timed():
    assert COMMANDS.keys() == group.commands.keys()


def test_every_public_function_is_timed():
    public = {name: getattr(v2gcli, name) for name in v2gcli.__all__}
    errors = {name for name, value in public.items() if inspect.isclass(value) and issubclass(value, Exception)}
    functions = {name for name, value in public.items() if callable(value)} - errors
    assert {*FUNCTIONS, *PYTHON_SNIPPETS} == functions | {"Model.predict", "Model.embed"}


@pytest.mark.parametrize("call", INTERFACE_CALLS, ids=COMMANDS)
def test_call_matches_the_current_options(call):
    values = defaultdict(lambda: "x", count=32)
    check_command(call.build_arguments(values))
    if call.function:
        ast.parse(call.build_python_source(values))
        inspect.signature(getattr(v2gcli, call.function)).bind(*call.arguments, **call.options)


@pytest.mark.slow
def test_missing_input_is_built_before_timing(tmp_path):
    session = Session(write_inputs(tmp_path, 6, False), tmp_path / "out")
    run = session.run_function("Artifact")
    assert "shapes-" in session["import"] and run.cpu_seconds > 0 and run.peak_megabytes > 5
