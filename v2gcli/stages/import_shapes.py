"""`import`: builds a `shapes` artifact from files, with its splits and dataset statistics."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from v2gcli import progress
from v2gcli.config.fields import InputPath, format_flag
from v2gcli.config.settings import POINT_LABELS_AUTO, POINT_LABELS_NONE, ImportSettings
from v2gcli.datasets.inputs import DEMO
from v2gcli.errors import InputError, import_extra
from v2gcli.geometry.up_axis import get_overridden_declaration
from v2gcli.stages.data_sources import VERSION, BadFilesError, DataSources
from v2gcli.stages.run import StageRun
from v2gcli.stages.source_locations import record_location
from v2gcli.stages.subset import get_or_build_selection
from v2gcli.store.artifact import Artifact, SamplingConfig, ShapesInfo, is_artifact
from v2gcli.store.files import write_json
from v2gcli.store.store import Store
from v2gcli.store.workspace import BuildResult, Workspace

if TYPE_CHECKING:
    import numpy as np

    from v2gcli.datasets.merged_index import MergedShapeRef
    from v2gcli.stages.shape_reading import ReadOptions
    from v2gcli.store.shapes import ShapeTable


def run_command(run: StageRun, settings: ImportSettings) -> Artifact:
    return _apply_selection(run, _resolve_parent_dataset(run, settings), settings)


def _apply_selection(run: StageRun, parent_dataset: Artifact, settings: ImportSettings) -> Artifact:
    """Apply `settings.train_size` and `settings.val_fraction`. The result replaces its parent in the stream."""
    has_selection = settings.train_size is not None or settings.val_fraction
    shapes = (
        get_or_build_selection(run.create_auxiliary_run(), parent_dataset, settings)
        if has_selection
        else parent_dataset
    )
    run.output_artifacts[:] = [
        *(artifact for artifact in run.output_artifacts if artifact.key != parent_dataset.key),
        shapes,
    ]
    return shapes


def resolve_auxiliary_shapes(run: StageRun, source: InputPath, sampling: SamplingConfig) -> Artifact:
    """Return an auxiliary input's shapes. Files are imported with `sampling`; unreadable ones are logged and skipped.

    The [import] table describes the primary input, so only its `up` applies, to files that declare no axis.
    """
    auxiliary_run = run.create_auxiliary_run(source)
    if not auxiliary_run.inputs.sources:
        return resolve_input_shapes(auxiliary_run)
    assumed_up = run.stage_options.get("import", {}).get("up", sampling.up)
    settings = replace(ImportSettings(point_labels=sampling.point_labels or POINT_LABELS_NONE), **run.column_options)
    return _import_matching_reference(auxiliary_run, settings, replace(sampling, up=assumed_up))


def import_readable_files(run: StageRun, reference_sampling: SamplingConfig | None, up: str | None = None) -> Artifact:
    """Import the run's data, logging and skipping unreadable files."""
    settings = run.apply_stage_options("import", ImportSettings())
    settings = replace(
        settings, up=up or settings.up, skip_bad=False, point_labels=settings.point_labels or POINT_LABELS_NONE
    )
    return _apply_selection(run, _import_matching_reference(run, settings, reference_sampling), settings)


def _import_matching_reference(
    run: StageRun, settings: ImportSettings, reference_sampling: SamplingConfig | None
) -> Artifact:
    """Import readable files. If they have a ground and the reference's shapes had none, import them without it."""
    shapes = _import_skipping_bad_files(run, settings, reference_sampling)
    has_ground = settings.ground == "auto" and not (shapes.info.removes_ground or shapes.info.parts)
    if has_ground and reference_sampling and reference_sampling.removes_ground:
        progress.log_info("removing the ground from these shapes, since the training shapes had none")
        return _import_skipping_bad_files(run, replace(settings, ground="remove"), reference_sampling)
    return shapes


def _import_skipping_bad_files(
    run: StageRun, settings: ImportSettings, reference_sampling: SamplingConfig | None
) -> Artifact:
    if reference_sampling is not None:
        settings = replace(
            settings,
            points=reference_sampling.points,
            sampler=reference_sampling.sampler,
            keep_strays=reference_sampling.keep_strays,
        )
    data = DataSources.from_run(run, settings, is_auxiliary=reference_sampling is not None)
    # Clean data keeps the key that `import` gives it, so that both resolve to the same artifact.
    skipping_settings = replace(settings, skip_bad=True)
    cached_import = run.store.find_cached_artifact(data.make_import_plan(run, skipping_settings, reference_sampling))
    if cached_import is None or "skipped" not in cached_import.summary:
        try:
            return _import_sources(run, settings, reference_sampling, data)
        except BadFilesError as error:
            if not error.can_skip:
                raise
    shapes = _import_sources(run, skipping_settings, reference_sampling, data)
    if shapes.cached:
        source, statistics_path = run.inputs.sources[0], shapes.path / "census.json"
        progress.log_info(
            f"{source}: continuing without {shapes.summary['skipped']:,} bad files, which {statistics_path} lists"
        )
    return shapes


def get_import_sources(store: Store, shapes: Artifact) -> list[Path | str]:
    """Return the most recent source paths of an import; empty if this store has no record of them."""
    paths = store.get_memo("sources", shapes.name) or []
    return [path if path == DEMO else Path(path) for path in paths]


def resolve_input_shapes(run: StageRun) -> Artifact:
    """Return the shapes of a stage's input. Data is imported with the [import] table of --config, or the defaults."""
    if run.inputs.sources:
        defaults = ImportSettings(keep_strays=run.keep_outliers, point_labels=run.default_point_labels)
        settings = run.apply_stage_options("import", defaults)
        return _apply_selection(run, _import_sources(run, settings), settings)
    if not run.inputs.artifacts:
        raise InputError("no input: name a data set, a directory, an archive or an artifact")
    if run.column_options:
        flag = format_flag(next(iter(run.column_options)))
        purpose = {"--columns": "text clouds", "--point-labels": "shape files"}.get(flag, "a label table")
        raise InputError(f"{flag} is for {purpose}, and these shapes are imported already. Give it to `import`.")
    primary_input = run.inputs.artifacts[-1]
    return primary_input if primary_input.kind == "shapes" else primary_input.get_parent("shapes")


def _resolve_parent_dataset(run: StageRun, settings: ImportSettings) -> Artifact:
    if run.inputs.sources:
        return _import_sources(run, settings)
    if settings.get_column_options() or settings.get_cache_key_values() != ImportSettings().get_cache_key_values():
        raise InputError(
            "these shapes are imported already, so only --train-size and --val-fraction apply. Import the files again."
        )
    return resolve_input_shapes(run)


def _import_sources(
    run: StageRun,
    settings: ImportSettings,
    reference_sampling: SamplingConfig | None = None,
    data: DataSources | None = None,
) -> Artifact:
    """Import the run's sources. `reference_sampling` gives the up axis of files that declare none."""
    data = data or DataSources.from_run(run, settings)
    plan = data.make_import_plan(run, settings, reference_sampling)
    sampling_values: dict[str, Any] = {
        name: plan.settings[name] for name in ("points", "sampler", "keep_strays", "upsamples", "converts_units")
    } | {"removes_ground": settings.ground == "remove", "rejects_scenes": False}
    sampling = (
        replace(reference_sampling, **sampling_values) if reference_sampling else SamplingConfig(**sampling_values)
    )
    memo_key = str([str(source.resolve()) if isinstance(source, Path) else source for source in data.sources])
    previous_name = run.store.get_memo("import", memo_key)

    def build(workspace: Workspace) -> BuildResult:
        previous_import = (
            Artifact.open(run.store.root / previous_name)
            if previous_name and is_artifact(run.store.root / previous_name)
            else None
        )
        try:
            return build_imported_shapes(run, workspace, data, settings, sampling, previous_import)
        finally:
            if data.has_changed():
                workspace.discard_files()
                raise InputError(f"{', '.join(map(str, data.files))} changed while it was being read. Import it again.")

    shapes = run.get_or_build(plan, build, force=settings.force)
    if settings.skip_bad and not shapes.cached:
        run.store.discard_unfinished_build(
            data.make_import_plan(run, replace(settings, skip_bad=False), reference_sampling).name
        )
    if shapes.name != previous_name:
        run.store.set_memo("import", memo_key, shapes.name)
    source_paths = [str(source.absolute()) if isinstance(source, Path) else source for source in data.sources]
    if run.store.get_memo("sources", shapes.name) != source_paths:
        run.store.set_memo("sources", shapes.name, source_paths)
    record_location(run.store, shapes, data.sources)
    return shapes


TEST_FRACTION = 0.2
# Ground and scenes are detected on a sample of the shapes. Rarer detections are taken as false positives.
_DETECTION_SAMPLE_COUNT, _MIN_DETECTED_FRACTION = 160, 0.05


def build_imported_shapes(
    run: StageRun,
    workspace: Workspace,
    data: DataSources,
    settings: ImportSettings,
    sampling: SamplingConfig,
    previous_import: Artifact | None,
) -> BuildResult:
    """Read and store the shapes. Changes since `previous_import`, the last import of these sources, are logged."""
    import numpy as np

    from v2gcli.datasets.duplicates import compute_duplicate_groups, load_moment_invariants
    from v2gcli.datasets.merged_index import merge_dataset_indices
    from v2gcli.datasets.scene_crops import crop_large_clouds
    from v2gcli.datasets.statistics import compute_dataset_statistics, log_dataset_changes
    from v2gcli.geometry.measurements import list_present_attributes
    from v2gcli.io.readers import read_with_columns
    from v2gcli.stages.shape_reading import ReadOptions, read_shapes
    from v2gcli.stages.shape_records import finalise_shapes_artifact
    from v2gcli.store import arrays
    from v2gcli.store.shapes import NO_LABEL, write_shape_metadata

    if settings.sampler == "meshlab":
        import_extra("pymeshlab", "meshlab", "--sampler meshlab")
    indices = data.get_dataset_indices(settings)
    if settings.point_labels != POINT_LABELS_NONE:
        crop_clouds = partial(crop_large_clouds, indices, sampling, settings.up, is_auxiliary=data.is_auxiliary)
        indices, sampling = read_with_columns(crop_clouds, settings.columns)
    merged_index = merge_dataset_indices(data.sources, settings, indices)
    label_field = next((index.label_field for index in indices if index.label_field), POINT_LABELS_AUTO)
    sampling = replace(sampling, point_labels=label_field if merged_index.parts else None)
    read_options = ReadOptions(
        VERSION, sampling, settings.up, settings.seed if settings.rotate == "any" else None, settings.columns
    )
    write_result = read_shapes(run, workspace, merged_index.items, read_options, data.get_file_digests())
    errors = list(write_result.failures.values())
    if errors and (not settings.skip_bad or len(errors) == len(merged_index.items)):
        # Readable shapes stay in the workspace, and the next attempt reuses them.
        if len(errors) == len(merged_index.items):
            workspace.discard_files()
        raise BadFilesError(errors, len(merged_index.items))
    items = [item for row, item in enumerate(merged_index.items) if row not in write_result.failures]

    write_shape_metadata(workspace.output_directory, [item.entry.metadata for item in items])
    table = _build_shape_table(workspace.output_directory, items)
    duplicate_groups = compute_duplicate_groups(table, load_moment_invariants(workspace.output_directory))
    has_split = np.array([item.entry.split is not None for item in items])
    needs_split = ~has_split & (table.labels != NO_LABEL)
    if needs_split.any():
        table = replace(table, splits=_assign_missing_splits(table, duplicate_groups, has_split, needs_split))
    if previous_import is not None:
        log_dataset_changes(previous_import, table, merged_index.classes)
    up, overruled_up = _resolve_up_axes(workspace.output_directory, items, read_options)
    if not merged_index.parts:  # where each point has a label, the ground is one of the parts
        has_ground, has_scenes = _detect_ground_and_scenes(workspace.output_directory, table)
        removes_ground = settings.ground == "remove" or (settings.ground == "auto" and not has_ground)
        sampling = replace(sampling, removes_ground=removes_ground, rejects_scenes=not has_scenes)
    info = ShapesInfo(
        **vars(replace(sampling, up=up, overruled_up=overruled_up)),
        layouts=merged_index.layouts,
        classes=merged_index.classes,
        parts=[list(part) for part in merged_index.parts],
        views=merged_index.views,
        rotated=settings.rotate == "any",
        made_split=bool(needs_split.any()),
        attributes=list_present_attributes(arrays.open_array(workspace.output_directory, "attribute_statistics")[:]),
    )
    statistics = compute_dataset_statistics(
        workspace.output_directory,
        table,
        duplicate_groups,
        merged_index.classes,
        merged_index.ignored_suffix_counts,
        errors,
    )
    write_json(workspace.output_directory / "census.json", statistics)
    counts = {"skipped": len(errors), "identical_across_splits": len(statistics["identical_across_splits"])}
    build_result = write_result.to_build_result({name: count for name, count in counts.items() if count})
    return finalise_shapes_artifact(workspace, table, info, build_result, duplicate_groups)


def _detect_ground_and_scenes(directory: Path, table: "ShapeTable") -> tuple[bool, bool]:
    """Return whether a ground, and whether a scene, is common among the stored shapes or usual in one class."""
    import numpy as np

    from v2gcli.datasets.splits import sample_balanced_indices
    from v2gcli.geometry.ground import MIN_SCENE_OBJECTS, compute_ground_mask, count_objects
    from v2gcli.store import arrays

    indices = sample_balanced_indices(table.digests, table.labels, _DETECTION_SAMPLE_COUNT, seed=0)
    detections = []
    for points in arrays.read_rows(directory, "points", indices).astype(np.float64):
        is_ground = compute_ground_mask(points)
        detections.append((is_ground.any(), count_objects(points[~is_ground]) >= MIN_SCENE_OBJECTS))
    is_detected, labels = np.array(detections), table.labels[indices]
    class_fractions = np.max([is_detected[labels == label].mean(0) for label in np.unique(labels)], axis=0)
    has_ground, has_scenes = (is_detected.mean(0) >= _MIN_DETECTED_FRACTION) | (class_fractions > 0.5)
    return bool(has_ground), bool(has_scenes)


def _build_shape_table(directory: Path, items: "list[MergedShapeRef]") -> "ShapeTable":
    """Build the table. Shapes with no split are provisionally assigned to the training split."""
    import numpy as np

    from v2gcli.store import arrays
    from v2gcli.store.shapes import SPLITS, ShapeTable

    digests, centres, radii = (arrays.open_array(directory, name)[:] for name in ("digests", "centres", "radii"))
    return ShapeTable(
        names=[item.name for item in items],
        digests=[digest.tobytes().hex() for digest in digests],
        labels=np.array([item.label for item in items]),
        splits=np.array([SPLITS.index(item.entry.split or "train") for item in items]),
        centres=centres,
        radii=radii,
    )


def _assign_missing_splits(
    table: "ShapeTable", duplicate_groups: "np.ndarray", has_split: "np.ndarray", needs_split: "np.ndarray"
) -> "np.ndarray":
    """Return (N,) splits. A shape with none takes a duplicate's, preferring train; the rest are assigned by group."""
    import numpy as np

    from v2gcli.datasets.splits import compute_group_digests, compute_holdout_mask
    from v2gcli.store.shapes import NO_LABEL, SPLITS, TEST, TRAIN

    splits = table.splits.copy()
    # An unlabelled training shape does not fix its group's split: it is excluded if a duplicate is held out.
    fixes_group_split = has_split & ((table.labels != NO_LABEL) | (splits != TRAIN))
    group_splits = np.full(duplicate_groups.max() + 1, len(SPLITS))
    np.minimum.at(group_splits, duplicate_groups[fixes_group_split], splits[fixes_group_split])
    inherits_split = needs_split & (group_splits[duplicate_groups] < len(SPLITS))
    splits[inherits_split] = group_splits[duplicate_groups[inherits_split]]
    unassigned_indices = np.flatnonzero(needs_split & ~inherits_split)
    unassigned = table.select_samples(unassigned_indices)
    group_digests = compute_group_digests(unassigned.digests, duplicate_groups[unassigned_indices])
    splits[unassigned_indices[compute_holdout_mask(group_digests, unassigned.labels, TEST_FRACTION, "test")]] = TEST
    test_count = np.sum(splits[needs_split] == TEST)
    progress.log_info(f"no split was given for {needs_split.sum():,} shapes: {test_count:,} are held out for testing")
    return splits


def _resolve_up_axes(
    directory: Path, items: "list[MergedShapeRef]", read_options: "ReadOptions"
) -> tuple[str, list[str]]:
    """Return the axis that `predict` assumes, and the declared axes that were overridden.

    A format's axis, such as glTF's, does not apply to other formats, so it is used only if every file has one.
    """
    from v2gcli.datasets.index import TABLE_LAYOUT
    from v2gcli.stages.shape_reading import FORMAT_AXES
    from v2gcli.store import arrays

    format_axes = (FORMAT_AXES[axis_index] for axis_index in arrays.open_array(directory, "format_up")[:])
    declared = Counter(zip((item.layout_up for item in items), format_axes, strict=True))
    if read_options.up is None and (assumed_count := declared[None, None]):
        progress.log_info(
            f"assuming that {read_options.sampling.up} is up in {assumed_count:,} files; if not, pass --up to `import`"
        )
    most_common_axes = max(declared, key=lambda axes: (axes[1] is None, declared[axes]))
    overridden = [get_overridden_declaration(read_options.resolve_up_axis(*axes), *axes) for axes in declared]
    # A table's up_axis stands for --up, so it overrules a format's axis in the files that are predicted later too.
    overridden += [
        get_overridden_declaration(read_options.resolve_up_axis(layout_up, format_up), None, format_up)
        for layout_up, format_up in declared
        if layout_up and layout_up.layout == TABLE_LAYOUT
    ]
    return read_options.resolve_up_axis(*most_common_axes), sorted({entry for entry in overridden if entry})
