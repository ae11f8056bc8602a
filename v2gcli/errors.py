"""Errors that users can correct. The command line prints them without a traceback."""

import importlib
from collections.abc import Iterable
from types import ModuleType

_DEBIAN_PACKAGES = {
    "meshlab": "libgl1 libglu1-mesa libopengl0",
    "pyrender": "libegl1 libgl1 libgl1-mesa-dri libglu1-mesa",
}


class V2GError(Exception):
    """A failure whose message names the cause and the remedy."""


class InputError(V2GError, ValueError):
    """A file, a setting or an artifact cannot be used."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import the optional `module`, or raise InputError saying that `purpose` needs the package extra `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install the '{extra}' extra: pip install '.[{extra}]' in v2g's directory."
        ) from error
    except ImportError as error:
        packages = _DEBIAN_PACKAGES.get(extra)
        remedy = f"It needs OpenGL's libraries (on Debian: apt install {packages})." if packages else "Reinstall it."
        raise InputError(f"{purpose} needs {module}, which is installed but cannot load ({error}). {remedy}") from error


def format_truncated_list(names: Iterable[str], max_items: int = 3) -> str:
    """Join the first `max_items` names, followed by a count of the rest."""
    names = list(names)
    return ", ".join(names[:max_items]) + (f" and {len(names) - max_items:,} more" if len(names) > max_items else "")
