"""A setting is declared once; the command line, the cache key and the manifest all read that declaration."""

import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from v2gcli.errors import InputError

Value = TypeVar("Value")

# A data set's name, a path, an artifact's key, or an artifact (which is path-like).
InputPath = str | os.PathLike[str]


@dataclass(frozen=True)
class SettingSpec:
    """A setting's help text and constraints.

    `hashed` is false for a setting that cannot change the result, or that enters the cache key in resolved form.
    """

    help: str
    choices: Sequence[Any] | None = None
    low: float | None = None
    high: float | None = None
    hashed: bool = True
    metavar: str | None = None

    def validate_value(self, flag: str, value: Any) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{flag} must be a finite number, not {value}")
        if self.choices is not None and value not in self.choices:
            raise InputError(f"{flag} must be one of {', '.join(map(str, self.choices))}; not {value!r}")
        if self.low is not None and value < self.low:
            raise InputError(f"{flag} must be at least {self.low:g}, not {value}")
        if self.high is not None and value > self.high:
            raise InputError(f"{flag} must be at most {self.high:,}, not {value}")


def declare_setting[Value](default: Value, help: str, **spec_options: Any) -> Value:
    """Declare a dataclass field as a setting. `spec_options` are fields of `SettingSpec`."""
    return field(default=default, metadata={"declared": SettingSpec(help, **spec_options)})


def parse_setting_value(text: str) -> Any:
    """Parse `text` as JSON or as a number such as .5; otherwise return it unchanged."""
    if re.fullmatch(r"[+-]?(\.\d+|\d+\.)(e[+-]?\d+)?", text):
        return float(text)
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class ValidatedSettings:
    """A group of settings that is validated on construction."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if entry.type == tuple[str, ...]:
                value = tuple(value.replace(",", " ").split() if isinstance(value, str) else value)
                if not value and entry.default:
                    raise InputError(f"{self.format_option_name(entry.name)} needs at least one value")
                object.__setattr__(self, entry.name, value)
            elif entry.type in (float, float | None) and isinstance(value, int):
                object.__setattr__(self, entry.name, float(value))  # 1 and 1.0 must give one key
            for item in value if isinstance(value, tuple) else (value,):
                if item is not None:
                    entry.metadata["declared"].validate_value(self.format_option_name(entry.name), item)

    @staticmethod
    def format_option_name(name: str) -> str:
        """Return the command-line spelling of the setting `name`."""
        return format_flag(name)

    def get_cache_key_values(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.metadata["declared"].hashed}
