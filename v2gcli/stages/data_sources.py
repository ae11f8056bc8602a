"""A run's data sources, and the cache key of their import, computed without parsing any shape."""

from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from v2gcli.config.fields import format_flag
from v2gcli.config.settings import POINT_LABELS_NONE, ImportSettings
from v2gcli.datasets.downloads import fetch_dataset
from v2gcli.datasets.inputs import DEMO
from v2gcli.datasets.label_table import LabelColumns
from v2gcli.datasets.sources import compute_source_names, get_label_columns, list_source_files
from v2gcli.errors import InputError
from v2gcli.io.file_types import OPTIONAL_READERS, READER_VERSION, get_format_suffix, parse_column_roles
from v2gcli.stages.run import StageRun
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.files import compute_json_digest
from v2gcli.store.plan import BuildPlan
from v2gcli.store.store import Fingerprint, SourceFiles, compute_fingerprint, read_stat_signatures

if TYPE_CHECKING:
    from v2gcli.datasets.index import DatasetIndex

# Also part of each row key. Increment it when the same file would give other points or moment invariants.
VERSION = 4


class BadFilesError(InputError):
    """Some of a source's files cannot be read."""

    def __init__(self, errors: list[str], total: int) -> None:
        super().__init__(errors, total)
        self.errors, self.total = errors, total

    @property
    def can_skip(self) -> bool:
        return len(self.errors) < self.total

    def __str__(self) -> str:
        skip_hint = ", or continue without them: run `v2g import` with --skip-bad, and pipe it into the next stage"
        heading = f"{len(self.errors):,} of {self.total:,} files cannot be read"
        return "\n".join([heading, *(f"  {error}" for error in self.errors), f"Fix them{skip_hint * self.can_skip}."])


@dataclass(frozen=True)
class DataSources:
    """A run's sources, with the file list and the fingerprint of each source on disk.

    Attributes:
        is_auxiliary: they are sampled to match a model or the primary input.
    """

    sources: list[Path | str]
    files: dict[Path, SourceFiles]
    fingerprints: dict[Path, Fingerprint]
    columns: LabelColumns
    is_auxiliary: bool = False
    _dataset_indices: dict[str | None, list["DatasetIndex"]] = field(default_factory=dict)

    @classmethod
    def from_run(cls, run: StageRun, settings: ImportSettings, *, is_auxiliary: bool = False) -> "DataSources":
        if run.inputs.artifacts:
            raise InputError(
                f"the input mixes data ({run.inputs.sources[0]}) with an artifact ({run.inputs.artifacts[-1].name}). "
                "Give one or the other; auxiliary inputs have separate options, such as --on."
            )
        sources = [
            fetch_dataset(source) if isinstance(source, str) and source != DEMO else source
            for source in run.inputs.sources
        ]
        if settings.columns is not None:
            parse_column_roles(settings.columns)
        columns = get_label_columns(settings)
        files = {path: list_source_files(path, columns) for path in sources if isinstance(path, Path)}
        fingerprints = {path: compute_fingerprint(run.store, path, files[path]) for path in files}
        return cls(sources, files, fingerprints, columns, is_auxiliary)

    def make_import_plan(
        self, run: StageRun, settings: ImportSettings, reference_sampling: SamplingConfig | None
    ) -> BuildPlan:
        """Return the import's plan. For an auxiliary input, `reference_sampling` is the sampling to match."""
        digests = [
            self.fingerprints[source].digest if isinstance(source, Path) else _get_demo_digest()
            for source in self.sources
        ]
        # With several sources, their names can determine splits and classes.
        source_digest = compute_json_digest(
            [digests, compute_source_names([source for source in self.sources if isinstance(source, Path)])]
        )
        layout = self._get_layout_summary(run, source_digest, settings)
        key_settings = settings.get_cache_key_values() | {
            "upsamples": reference_sampling is None or reference_sampling.upsamples,
            "converts_units": reference_sampling is None or reference_sampling.converts_units,
            "reader_version": READER_VERSION,
            "source_digest": source_digest,
            "points": settings.points or layout["points"],
            "up": ", ".join(
                settings.up or axis or f"{reference_sampling.up if reference_sampling else 'z'} (assumed)"
                for axis in layout["axes"]
            ),
        }
        if reference_sampling and reference_sampling.overruled_up:
            key_settings["overruled_up"] = [reference_sampling.up, *reference_sampling.overruled_up]
        table_options = settings.get_column_options()
        table_options.pop("point_labels", None)
        if layout["label_field"]:
            key_settings["point_labels"] = layout["label_field"]
        if settings.point_labels == POINT_LABELS_NONE and layout["has_labelled_clouds"]:
            key_settings["crops"] = False
        elif reference_sampling and (reference_sampling.crop_size or layout["has_labelled_clouds"]):
            key_settings["crops"] = [reference_sampling.crop_size, reference_sampling.whole_height]
        if (cloud_columns := table_options.pop("columns", None)) is not None:
            key_settings["columns"] = cloud_columns
        if layout["has_label_table"]:
            key_settings |= table_options
        elif reference_sampling is None and (flags := list(map(format_flag, table_options))):
            raise InputError(f"{flags[0]} is for a label table, but {self.sources[0]} has none. Leave it out.")
        if layout["has_metadata"]:
            key_settings["metadata"] = True
        if settings.rotate == "any":
            key_settings["seed"] = settings.seed
        # Files that were skipped because an extra was missing are read once it is installed.
        if settings.skip_bad and (missing := [module for module in layout["readers"] if find_spec(module) is None]):
            key_settings["without"] = missing
        return BuildPlan("shapes", "import", VERSION, key_settings)

    def get_dataset_indices(self, settings: ImportSettings) -> list["DatasetIndex"]:
        from v2gcli.datasets.merged_index import build_dataset_indices
        from v2gcli.datasets.point_labels import attach_field_labels
        from v2gcli.io.readers import read_with_columns

        if settings.variant not in self._dataset_indices:
            indices = build_dataset_indices(self.sources, settings)
            attach_labels = partial(
                attach_field_labels, indices, settings.point_labels, is_required=not self.is_auxiliary
            )
            self._dataset_indices[settings.variant] = read_with_columns(attach_labels, settings.columns)
        return self._dataset_indices[settings.variant]

    def _get_layout_summary(self, run: StageRun, digest: str, settings: ImportSettings) -> dict[str, Any]:
        """Return what the import's key needs from the dataset indices. It is memoised, so a cache hit builds none."""
        memo_key = f"{VERSION} {digest} {settings.variant} {self.columns.selectors} {list(OPTIONAL_READERS)}"
        memo_key += f" {settings.point_labels} {settings.columns} {self.is_auxiliary}"
        summary = run.store.get_memo("layout_summary", memo_key)
        if summary is None:
            from v2gcli.datasets.index import TABLE_LAYOUTS
            from v2gcli.datasets.layouts.labelled_clouds import LABELLED_CLOUD_LAYOUT

            indices = self.get_dataset_indices(settings)
            shape_refs = [shape_ref for index in indices for shape_ref in index.shape_refs]
            suffixes = {get_format_suffix(shape_ref.name) for shape_ref in shape_refs}
            summary = {
                "points": next(index.points for index in indices if index.shape_refs),
                "axes": [index.up for index in indices],
                "readers": [module for module, supported in OPTIONAL_READERS.items() if supported & suffixes],
                "has_label_table": any(index.layout in TABLE_LAYOUTS for index in indices),
                "label_field": next((index.label_field for index in indices if index.label_field), None),
                "has_labelled_clouds": any(
                    index.label_field or index.layout == LABELLED_CLOUD_LAYOUT for index in indices
                ),
                "has_metadata": any(shape_ref.metadata for shape_ref in shape_refs),
            }
            run.store.set_memo("layout_summary", memo_key, summary)
        return summary

    def get_file_digests(self) -> dict[Path, str]:
        return {
            file.absolute(): self.fingerprints[source].digests[name]
            for source, files in self.files.items()
            for name, file in files
        }

    def has_changed(self) -> bool:
        return any(
            read_stat_signatures(list_source_files(path, self.columns)) != fingerprint.stat_signatures
            for path, fingerprint in self.fingerprints.items()
        )


def _get_demo_digest() -> str:
    from v2gcli.datasets.demo import DEMO_VERSION

    return f"{DEMO} {DEMO_VERSION}"
