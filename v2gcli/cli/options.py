"""Command-line options, generated from the settings' declarations."""

import inspect
from collections.abc import Mapping
from dataclasses import Field, fields
from typing import Any, get_args

import click

from v2gcli.config.fields import SettingSpec, ValidatedSettings, format_flag, parse_setting_value
from v2gcli.config.settings import AUTO, TRUSTED_STUDENT_HELP

_NUMERIC_TYPES = (int, float)


class AutoFlag(click.Option):
    """A flag with three values: `--name`, `--no-name` and `--name auto`. It needs a `SettingsCommand`."""

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        return value if value == AUTO else click.BOOL.convert(value, self, ctx)


class SettingsCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Give each `AutoFlag` its value, so that a flag before a positional argument does not consume it."""
        arguments, end = list(args), args.index("--") if "--" in args else len(args)
        for flag in (option.opts[0] for option in self.params if isinstance(option, AutoFlag)):
            for index, argument in enumerate(args[:end]):
                if argument == f"--no-{flag[2:]}":
                    arguments[index] = f"{flag}=false"
                elif argument == flag and args[index + 1 : index + 2] != [AUTO]:
                    arguments[index] = f"{flag}=true"
        return super().parse_args(ctx, arguments)


def make_settings_options(settings: type[ValidatedSettings]) -> list[click.Parameter]:
    """Return an option per field: those that the class declares first, then the inherited ones."""
    depth = {name: -level for level, cls in enumerate(settings.__mro__) for name in inspect.get_annotations(cls)}
    return [_make_option(entry) for entry in sorted(fields(settings), key=lambda entry: -depth[entry.name])]


def _make_option(settings_field: Field[Any]) -> click.Option:
    spec: SettingSpec = settings_field.metadata["declared"]
    flag = format_flag(settings_field.name)
    if settings_field.type is bool:
        return click.Option(
            [f"{flag}/--no-{flag[2:]}" if settings_field.default else flag],
            is_flag=True,
            default=settings_field.default,
            help=spec.help,
        )
    if settings_field.type == bool | str:
        return AutoFlag([flag], default=settings_field.default, show_default=True, metavar=f"[{AUTO}]", help=spec.help)
    if settings_field.type == Mapping[str, Any] | None:
        return click.Option(
            [flag],
            multiple=True,
            metavar=spec.metavar or "NAME=VALUE",
            callback=_parse_key_value_pairs,
            help=spec.help,
        )
    option_arguments: dict[str, Any] = {
        "default": settings_field.default,
        "show_default": settings_field.default is not None,
        "help": spec.help,
    }
    if isinstance(settings_field.default, tuple):
        option_arguments["default"] = ",".join(settings_field.default)
        return click.Option([flag], metavar=spec.metavar or ",".join(spec.choices or ()), **option_arguments)
    if spec.choices:
        return click.Option([flag], type=click.Choice(spec.choices), **option_arguments)
    numeric_type = next(
        (kind for kind in (settings_field.type, *get_args(settings_field.type)) if kind in _NUMERIC_TYPES), None
    )
    is_path = any(hasattr(kind, "__fspath__") for kind in get_args(settings_field.type))
    return click.Option(
        [flag], type=numeric_type or (click.Path() if is_path else str), metavar=spec.metavar, **option_arguments
    )


def _parse_key_value_pairs(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, Any] | None:
    """The command line's pairs override those of --config, name by name."""
    pairs = {}
    for text in [*(context.default_map or {}).get(option.name or "", ()), *texts]:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not NAME=VALUE")
        pairs[name] = parse_setting_value(value)
    return pairs or None


def format_recipe_help(settings: type[ValidatedSettings]) -> str:
    """Return the help for --set, marked so that click does not rewrap it; empty for a stage with no recipe."""
    entries = [entry for group in getattr(settings, "recipe_values", ()) for entry in fields(group)]
    declarations = {entry.name: entry.metadata["declared"] for entry in entries}
    lines = (
        f"  {name:<18}{spec.help}" + (f" [{'|'.join(spec.choices)}]" if spec.choices else "")
        for name, spec in declarations.items()
    )
    return "\b\nValues for --set:\n" + "\n".join(lines) + "\n\n" if entries else ""


def format_examples(*commands: str) -> str:
    """Return a command's epilog, marked so that click does not rewrap it."""
    return "\b\nExample:\n" + "\n".join(f"  {command}" for command in commands)


def add_store_option(command: Any) -> Any:
    """Add --artifacts to a command that is not a stage."""
    help = "The store. [default: $V2G_ARTIFACTS, else ./artifacts]"
    return click.option("--artifacts", type=click.Path(), metavar="DIRECTORY", help=help)(command)


def add_student_option(command: Any) -> Any:
    """Add --student to a command that loads a model and is not a stage."""
    return click.option("--student", metavar="NAME", help=TRUSTED_STUDENT_HELP)(command)
