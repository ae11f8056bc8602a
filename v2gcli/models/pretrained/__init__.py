"""The encoder weights that ship with the package; README.md here says how they were made. This imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

PACKAGED_STUDENT, PACKAGED_SIZE = "lean", "base"
PACKAGED_WEIGHTS = Path(__file__).with_name(f"{PACKAGED_STUDENT}-{PACKAGED_SIZE}.safetensors")


def has_packaged_weights(student: str, arguments: Mapping[str, Any]) -> bool:
    """Whether PACKAGED_WEIGHTS fit the encoder that `student` and its constructor `arguments` build."""
    return (student, arguments.get("size")) == (PACKAGED_STUDENT, PACKAGED_SIZE)
