"""The temporary directory in which an artifact is built, and its atomic publication."""

import os
import shutil
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from v2gcli.store.artifact import MANIFEST_FILE
from v2gcli.store.files import (
    PARTIAL_SUFFIX,
    compute_file_digest,
    compute_json_digest,
    fsync_files,
    read_json,
    write_json,
)
from v2gcli.store.migrations import FORMAT_VERSION
from v2gcli.store.plan import BuildPlan
from v2gcli.version import VERSION

_INPUTS_FILE = "inputs.json"


@dataclass(frozen=True)
class BuildResult:
    """The fields that a builder adds to the manifest.

    Attributes:
        metadata: stored as `facts`.
        run: execution details, which may differ between builds with the same result.
        checksums: precomputed checksums, by file name.
    """

    summary: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Workspace:
    """`output_directory` becomes the artifact; `scratch_directory` holds what an interrupted build resumes from."""

    root: Path
    forced: bool = False

    @property
    def kind(self) -> str:
        return self.root.name.rpartition("-")[0]

    @property
    def output_directory(self) -> Path:
        return self.root / "output"

    @property
    def scratch_directory(self) -> Path:
        return self.root / "scratch"

    def resume_or_create(self, plan: BuildPlan, resume_key: Any) -> bool:
        """Return True if earlier work has the same parent digests and `resume_key`; otherwise start empty."""
        parents = {role: [parent.name, parent.digest] for role, parent in plan.parents.items()}
        inputs = {"guard": resume_key, "parents": parents}
        if self.output_directory.is_dir() and self._read_inputs() == inputs:
            return True
        self.discard_files()
        self.output_directory.mkdir(parents=True)
        write_json(self.scratch_directory / _INPUTS_FILE, inputs)
        return False

    def read_parent_names(self) -> list[str]:
        """Return the names of the artifacts that the build needs in order to resume."""
        return [name for name, _ in self._read_inputs().get("parents", {}).values()]

    def _read_inputs(self) -> dict[str, Any]:
        try:
            inputs = read_json(self.scratch_directory / _INPUTS_FILE)
        except (OSError, ValueError):
            return {}
        return inputs if isinstance(inputs, dict) else {}

    def discard_files(self) -> None:
        # Delete the resume key first, so that a partly deleted workspace is never resumed.
        (self.scratch_directory / _INPUTS_FILE).unlink(missing_ok=True)
        if self.root.exists():
            shutil.rmtree(self.root)

    def publish_artifact(self, plan: BuildPlan, build_result: BuildResult, destination: Path) -> None:
        manifest = self._build_manifest(plan, build_result, destination.parent)
        fsync_files(self.output_directory, manifest["files"])
        write_json(self.output_directory / MANIFEST_FILE, manifest)
        if destination.exists():
            shutil.rmtree(self.root / "replaced", ignore_errors=True)
            destination.rename(self.root / "replaced")
        self.output_directory.rename(destination)
        self.discard_files()

    def _build_manifest(self, plan: BuildPlan, build_result: BuildResult, store_root: Path) -> dict[str, Any]:
        parents = {
            role: {
                "kind": parent.kind,
                "key": parent.key,
                "digest": parent.digest,
                "path": os.path.relpath(parent.path.resolve(), store_root.resolve()),
            }
            for role, parent in plan.parents.items()
        }
        files = self._compute_checksums(build_result.checksums)
        return {
            "format": FORMAT_VERSION,
            "package_version": VERSION,
            "kind": plan.kind,
            "key": plan.key,
            "stage": plan.stage,
            "stage_version": plan.version,
            "settings": plan.settings,
            "parents": parents,
            "summary": build_result.summary,
            "facts": build_result.metadata,
            "run": {"finished": datetime.now(UTC).isoformat(timespec="milliseconds"), **build_result.run},
            "digest": compute_json_digest(files),
            "files": files,
        }

    def _compute_checksums(self, precomputed: dict[str, str]) -> dict[str, str]:
        checksums = {}
        for directory, _, files in os.walk(self.output_directory):
            prefix = "".join(f"{part}/" for part in Path(directory).relative_to(self.output_directory).parts)
            for name in (prefix + file for file in files):
                if name in precomputed:
                    checksums[name] = precomputed[name]
                elif name.endswith(PARTIAL_SUFFIX):  # left by a killed writer
                    (self.output_directory / name).unlink()
                elif name != MANIFEST_FILE:
                    checksums[name] = compute_file_digest(self.output_directory / name)
        return dict(sorted(checksums.items()))
