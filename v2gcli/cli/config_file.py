"""`--config FILE.toml`: options from a file, in a table for each command."""

import json
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from v2gcli.config.settings import StageSettings, StudentTaskSettings
from v2gcli.errors import InputError
from v2gcli.io.text import decode_text

_MAX_CONFIG_BYTES = 1 << 20
_STAGE_OPTIONS_KEY = "v2g.stage_options"
# The stages that another command builds when its input lacks their artifacts.
_DEPENDENCY_STAGES = ("import", "render", "train-teacher", "extract-teacher-feats")
# Options that describe one invocation (its store, output and auxiliary input), so a dependency does not inherit them.
_INVOCATION_OPTIONS = {*(entry.name for entry in fields(StageSettings)), "out", "on"}
# `compare` builds `distill` with its own values of these, so [distill] supplies their defaults.
_COMPARE_OPTIONS = {*(entry.name for entry in fields(StudentTaskSettings)), "student"} - _INVOCATION_OPTIONS


def make_config_option() -> click.Option:
    return click.Option(
        ["--config"],
        type=click.Path(path_type=Path),
        metavar="FILE.toml",
        is_eager=True,
        expose_value=False,
        callback=_load_config_defaults,
        help="Take options from a file, with a table for this command and each stage it builds. The command line wins.",
    )


def get_stage_options() -> dict[str, dict[str, Any]]:
    """Return the current command's --config values for each dependency stage, converted to the settings' types."""
    return click.get_current_context().meta.get(_STAGE_OPTIONS_KEY, {})


def format_config_flag(store_root: Path, stage_options: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the suffix that gives a printed command the tables `stage_options`; empty if there are none.

    They are saved under `store_root` without the other tables, whose values the printed flags already include.
    """
    from v2gcli.store.files import compute_json_digest, write_atomically

    lines = []
    for stage, options in stage_options.items():
        lines.append(f"[{stage}]")
        for name, value in options.items():
            if isinstance(value, dict):
                value = [f"{key}={json.dumps(item)}" for key, item in value.items()]
            if value is not None:
                lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    if not lines:
        return ""
    path = store_root / ".configs" / f"{compute_json_digest(lines)[:16]}.toml"
    with write_atomically(path) as temporary:
        temporary.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return f" --config {shlex.quote(str(path))}"


def _load_config_defaults(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """Load the defaults from `path`. All tables are validated, so that an error appears before any stage runs."""
    if path is None:
        return
    group = context.find_root().command
    commands = group.commands if isinstance(group, click.Group) else {str(group.name): group}
    tables: dict[click.Command, dict[str, Any]] = {}
    for name, table in _read_config(path).items():
        command = commands.get(name.lower().replace("_", "-"))
        if command is None or not isinstance(table, dict):
            raise InputError(f"{path}: {name} is not a command's table. Put options under a heading such as [distill].")
        tables[command] = dict(
            _parse_config_entry(command, key, value, f"{path}: [{name}]") for key, value in table.items()
        )
    context.default_map = tables.get(context.command, {})
    if context.command is commands.get("compare"):
        for name, value in tables.get(commands["distill"], {}).items():
            if name in _COMPARE_OPTIONS:
                override = context.default_map.get(name)
                context.default_map[name] = value + (override or []) if isinstance(value, list) else override or value
    context.meta[_STAGE_OPTIONS_KEY] = {
        name: _convert_options(context, command, tables[command])
        for name, command in commands.items()
        if name in _DEPENDENCY_STAGES and command in tables
    }


def _convert_options(parent: click.Context, command: click.Command, table: dict[str, Any]) -> dict[str, Any]:
    """Parse the values in `table` as the options of `command` do."""
    context = click.Context(command, parent)
    return {
        option.name: option.process_value(context, table[option.name])
        for option in command.params
        if option.name is not None and option.name in table.keys() - _INVOCATION_OPTIONS
    }


def _read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_CONFIG_BYTES + 1)
    if len(data) > _MAX_CONFIG_BYTES:
        raise InputError(f"{path}: a file of options may have {_MAX_CONFIG_BYTES >> 20} MB at most")
    try:
        return tomllib.loads(decode_text(data, str(path)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not TOML: {error}") from error


def _parse_config_entry(command: click.Command, key: str, value: Any, location: str) -> tuple[str, Any]:
    """Return the option's name, and `value` in its command-line form."""
    flag = "--" + key.lower().replace("_", "-")
    option = next((parameter for parameter in command.params if flag in parameter.opts and flag != "--config"), None)
    if not isinstance(option, click.Option) or option.name is None:
        raise InputError(f"{location} has no option {key}; `v2g {command.name} --help` lists them")
    if option.multiple:
        pairs = value.items() if isinstance(value, dict) else ()
        texts = [f"{name}={json.dumps(item, default=str)}" for name, item in pairs]
        return option.name, texts if isinstance(value, dict) else value if isinstance(value, list) else [value]
    if isinstance(value, dict):
        raise InputError(f"{location} {key} takes one value, not a table")
    return option.name, ",".join(map(str, value)) if isinstance(value, list) else str(value)
