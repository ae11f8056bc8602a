"""Build plans, which determine an artifact's cache key, and the comparison of artifacts' settings."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from v2gcli.errors import InputError
from v2gcli.store.artifact import Artifact
from v2gcli.store.files import compute_json_digest

KEY_LENGTH = 16


@dataclass(frozen=True)
class BuildPlan:
    """Everything that determines an artifact's contents.

    Attributes:
        version: the stage's version. Increment it whenever the same settings would give another result.
        settings: the resolved settings, including the digests of external inputs.
        parents: the input artifacts, by role.
    """

    kind: str
    stage: str
    version: int
    settings: dict[str, Any]
    parents: dict[str, Artifact] = field(default_factory=dict)

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "settings", json.loads(json.dumps(self.settings)))
        except TypeError as error:
            raise InputError(f"settings must be plain numbers, text and lists: {error}") from error

    @property
    def key(self) -> str:
        parents = {role: parent.key for role, parent in self.parents.items()}
        return compute_json_digest([self.stage, self.version, self.settings, parents])[:KEY_LENGTH]

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.key}"

    def find_rebuilt_parents(self, artifact: Artifact) -> list[str]:
        """Return the roles of the parents whose contents have changed since `artifact` was built."""
        return [role for role, parent in self.parents.items() if artifact.parents[role]["digest"] != parent.digest]


def find_distinguishing_settings(artifacts: Sequence[Artifact]) -> list[dict[str, Any]]:
    """Return, for each artifact, the settings and parent keys that vary among the `artifacts` of its stage.

    A group of settings, such as a method's, is compared only among the artifacts that have it.
    """
    differences: list[dict[str, Any]] = [{} for _ in artifacts]
    peers = defaultdict(list)
    for difference, artifact in zip(differences, artifacts, strict=True):
        groups = {name: value for name, value in artifact.settings.items() if isinstance(value, dict)}
        ungrouped = {name: value for name, value in artifact.settings.items() if name not in groups}
        keys = {f"{role}_key": link["key"] for role, link in artifact.parents.items()}
        for group, values in ({"": ungrouped | keys} | groups).items():
            peers[artifact.stage, group].append((difference, values))
    for peer_group in peers.values():
        first_values = peer_group[0][1]
        shared_names = {
            name for name in first_values if all(values.get(name) == first_values[name] for _, values in peer_group)
        }
        for difference, values in peer_group:
            difference.update({name: value for name, value in values.items() if name not in shared_names})
    return differences
