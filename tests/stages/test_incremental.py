"""Cached rows are not recomputed, and the result equals that of a build in an empty store."""

import csv
import shutil
import threading
from collections import Counter

import h5py
import numpy as np
import pytest
import zarr

import v2gcli
from tests.support import write_dataset, write_off
from v2gcli import InputError
from v2gcli.datasets import shape_files
from v2gcli.geometry import visibility
from v2gcli.rendering import renderer
from v2gcli.stages import shape_reading
from v2gcli.store import garbage_collection
from v2gcli.store import store as store_module
from v2gcli.store.store import Store

# Large enough for a shape's points and masks to be stored as separate files.
POINTS = 160
COUNTED_FUNCTIONS = {
    "parsed": (shape_files, "parse_shape"),
    "sampled": (shape_reading, "preprocess_shape"),
    "drawn": (renderer, "render_shape"),
    "masked": (visibility, "compute_visibility_masks"),
}


@pytest.fixture
def pop_call_counts(monkeypatch):
    """A function that returns and resets the call count of each of COUNTED_FUNCTIONS."""
    calls = Counter()

    def count_calls(name, function):
        def call(*arguments, **options):
            calls[name] += 1
            return function(*arguments, **options)

        return call

    for name, (module, function) in COUNTED_FUNCTIONS.items():
        monkeypatch.setattr(module, function, count_calls(name, getattr(module, function)))

    def pop_counts():
        counts = dict(calls)
        calls.clear()
        return counts

    return pop_counts


@pytest.fixture
def data_directory(tmp_path):
    return write_dataset(tmp_path / "data", train=3, test=1)


def make_expected_counts(count):
    return dict.fromkeys(COUNTED_FUNCTIONS, count)


def build_data_artifacts(source, import_settings=None, **options):
    shapes = v2gcli.import_shapes(source, **{"points": POINTS} | (import_settings or {}), **options)
    return shapes, v2gcli.render(shapes, size=32, views=4, **options), v2gcli.visibility(shapes, views=4, **options)


def read_verified_checksums(artifacts):
    """Verify the files, and return each artifact's key, summary and checksums."""
    assert [error for artifact in artifacts for error in artifact.iter_integrity_errors()] == []
    return [(artifact.key, artifact.summary, artifact.manifest["files"]) for artifact in artifacts]


def write_shape(path, rng):
    """A new mesh or cloud."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".xyz":
        np.savetxt(path, rng.uniform(size=(200, 3)) * rng.uniform(0.2, 1, 3))
    else:
        write_off(path, rng.normal(size=(4, 3)), [[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]])


def edit_at_random(data_directory, rng):
    """Apply one random edit to a CLASS/SPLIT/FILE directory, and return whether it created a new shape."""
    files, classes = sorted(data_directory.glob("*/*/*")), sorted(data_directory.iterdir())
    file, random_name = rng.choice(files), rng.bytes(3).hex()
    target_path = rng.choice(classes) / rng.choice(["train", "test"]) / f"{random_name}{file.suffix}"
    target_path.parent.mkdir(exist_ok=True)
    edit = rng.choice(["add", "change", "delete", "copy", "move", "rename class"])
    if edit in ("add", "change"):
        write_shape(file if edit == "change" else target_path.with_suffix(rng.choice([".off", ".xyz"])), rng)
    elif edit == "rename class":
        rng.choice(classes).rename(data_directory / f"kind{random_name}")
    else:
        {
            "delete": file.unlink,
            "copy": lambda: shutil.copy(file, target_path),
            "move": lambda: file.rename(target_path),
        }[edit]()
    return edit in ("add", "change")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_after_random_edits_only_new_shapes_are_computed_and_the_bytes_are_a_fresh_runs(
    data_directory, pop_call_counts, tmp_path, seed
):
    rng = np.random.default_rng(seed)
    import_settings = [{}, {"rotate": "any"}, {"val_fraction": 0.3}][seed]
    build_data_artifacts(data_directory, import_settings)
    assert pop_call_counts() == make_expected_counts(12)
    for step in range(3):
        for _ in range(2):
            new = edit_at_random(data_directory, rng)
            rebuilt = build_data_artifacts(data_directory, import_settings)
            assert pop_call_counts() == (make_expected_counts(1) if new else {})
        assert read_verified_checksums(rebuilt) == read_verified_checksums(
            build_data_artifacts(data_directory, import_settings, artifacts=tmp_path / f"empty{step}")
        )
        pop_call_counts()


def test_a_corrected_label_reads_nothing_and_is_named(data_directory, pop_call_counts, caplog, monkeypatch):
    def write_table(rows):
        with (data_directory / "labels.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("file", "label"), *rows])

    rows = [
        (file.relative_to(data_directory).as_posix(), file.parts[-3]) for file in sorted(data_directory.glob("*/*/*"))
    ]
    write_table(rows)
    build_data_artifacts(data_directory / "labels.csv")
    write_table([(rows[0][0], "mug"), *rows[1:]])
    pop_call_counts()
    hashed, digest = [], store_module.compute_file_digest
    monkeypatch.setattr(store_module, "compute_file_digest", lambda path: hashed.append(path.name) or digest(path))
    caplog.set_level("INFO")
    artifacts = build_data_artifacts(data_directory / "labels.csv")
    assert (pop_call_counts(), hashed) == ({}, ["labels.csv"])
    assert f"1 relabelled: {rows[0][0]}" in caplog.text
    assert "Rendering views: 12 shapes (12 cached)" in caplog.text
    assert [(artifact.manifest["run"]["reused"], artifact.manifest["run"]["computed"]) for artifact in artifacts] == [
        (12, 0)
    ] * 3


def test_a_renamed_class_is_not_even_hashed(data_directory, monkeypatch):
    build_data_artifacts(data_directory)
    (data_directory / "chair").rename(data_directory / "seat")
    monkeypatch.delattr(store_module, "compute_file_digest")
    assert build_data_artifacts(data_directory)[0].info.classes == ["lamp", "mug", "seat"]


def test_each_kind_of_change_is_named(data_directory, caplog):
    build_data_artifacts(data_directory)
    rng = np.random.default_rng(0)
    write_shape(data_directory / "mug/train/new.off", rng)
    write_shape(data_directory / "mug/train/mug_0.off", rng)
    (data_directory / "mug/train/mug_1.off").unlink()
    (data_directory / "mug/train/mug_2.off").rename(data_directory / "mug/train/cup.off")
    (data_directory / "lamp/train/lamp_0.off").rename(data_directory / "lamp/test/lamp_0.off")
    caplog.set_level("INFO")
    build_data_artifacts(data_directory)
    for expected in (
        "1 added: mug/train/new.off",
        "1 edited: mug/train/mug_0.off",
        "1 removed: mug/train/mug_1.off",
        "1 renamed: mug/train/cup.off",
        "1 moved to another split: lamp/test/lamp_0.off",
        "Finding visible points: 12 shapes (10 cached); new or changed: mug/train/mug_0.off, mug/train/new.off",
    ):
        assert expected in caplog.text


def test_archive_of_known_files_and_relabelled_hdf5_are_not_sampled_again(data_directory, pop_call_counts, tmp_path):
    build_data_artifacts(data_directory)
    clouds = np.random.default_rng(0).uniform(size=(6, 200, 3))

    def write_hdf5(labels):
        with h5py.File(tmp_path / "train.h5", "w") as file:
            file["data"], file["label"] = clouds, labels
        return tmp_path / "train.h5"

    build_data_artifacts(write_hdf5([0, 0, 0, 1, 1, 1]))
    pop_call_counts()
    build_data_artifacts(shutil.make_archive(tmp_path / "data", "zip", data_directory))
    clouds[2] **= 2
    build_data_artifacts(write_hdf5([0, 1, 0, 1, 0, 1]))
    assert pop_call_counts() == {"sampled": 1, "drawn": 1, "masked": 1}


@pytest.mark.parametrize(
    "setting",
    [{"points": 200}, {"up": "y"}, {"rotate": "any"}, {"keep_strays": True}],
    ids=lambda setting: str(*setting),
)
@pytest.mark.slow
def test_a_setting_that_decides_a_row_is_in_its_key(data_directory, pop_call_counts, tmp_path, setting):
    np.savetxt(data_directory / "mug/train/scan.xyz", [*np.random.default_rng(0).uniform(size=(300, 3)), (9, 9, 9)])
    build_data_artifacts(data_directory)
    assert read_verified_checksums(build_data_artifacts(data_directory, setting)) == read_verified_checksums(
        build_data_artifacts(data_directory, setting, artifacts=tmp_path / "empty")
    )


@pytest.mark.slow
def test_other_part_labels_and_other_drawing_settings_are_computed(tmp_path):
    data_directory = write_dataset(tmp_path / "data", train=2, test=0, parts=True)
    render_settings = [{}, {"mode": "points"}, {"mode": "points", "splat": "ball"}, {"shading": "depth"}]

    def build_views(**options):
        shapes = v2gcli.import_shapes(data_directory, points=600, **options)
        return [shapes, *(v2gcli.render(shapes, size=32, views=4, **item, **options) for item in render_settings)]

    before = build_views()
    lines = (labels := data_directory / "mug/train/mug_0_labels.txt").read_text().splitlines()
    lines[1], lines[3] = lines[3], lines[1]
    labels.write_text("\n".join(lines))
    after = build_views()
    assert read_verified_checksums(after) == read_verified_checksums(build_views(artifacts=tmp_path / "empty"))
    assert [item.manifest["run"]["computed"] for item in before + after] == [6] * 5 + [1] * 5


def test_selections_and_pruned_sets_compute_nothing(data_directory, pop_call_counts):
    parent_dataset = build_data_artifacts(data_directory)[0]
    primitives = v2gcli.gen_primitives(count=8, points=POINTS)
    v2gcli.render(primitives, size=32, views=4), v2gcli.visibility(primitives, views=4)
    pop_call_counts()
    for shapes in (
        v2gcli.import_shapes(parent_dataset, train_size=4, val_fraction=0.3),
        v2gcli.prune(parent_dataset, keep=5, by="random"),
        v2gcli.prune(primitives, keep=5, by="random"),
    ):
        read_verified_checksums([shapes, v2gcli.render(shapes, size=32, views=4), v2gcli.visibility(shapes, views=4)])
    assert pop_call_counts() == {}


def test_reused_rows_take_no_more_disk_and_gc_counts_only_what_it_would_free(data_directory):
    first = build_data_artifacts(data_directory)
    write_shape(data_directory / "chair/train/a.off", np.random.default_rng(0))
    second = build_data_artifacts(data_directory)

    def list_inodes(artifact):
        rows = [*artifact.path.glob("arrays.zarr/*/c.*"), *artifact.path.glob("meshes/*")]
        return {file.stat().st_ino for file in rows}

    assert [len(list_inodes(new) - list_inodes(old)) for old, new in zip(first, second, strict=True)] == [2, 1, 1]

    def measure_disk_usage():
        files = (file for item in Store().list_directories() for file in item.rglob("*") if file.is_file())
        return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())

    for to_delete in ([first[1]], [first[0], second[0], second[1]]):
        before, garbage = (
            measure_disk_usage(),
            garbage_collection.find_garbage(Store(), [item.path for item in to_delete]),
        )
        assert all(garbage_collection.delete_garbage(Store(), item) for item in garbage)
        assert sum(item.size for item in garbage) == before - measure_disk_usage()
    read_verified_checksums([first[2], second[2]])


def test_zarr_reads_reused_rows_at_their_new_indices(data_directory):
    old = zarr.open(build_data_artifacts(data_directory)[1].path / "arrays.zarr", mode="r")["pictures"][:]
    (data_directory / "chair/test/chair_3.off").unlink()
    np.testing.assert_array_equal(
        zarr.open(build_data_artifacts(data_directory)[1].path / "arrays.zarr", mode="r")["pictures"][:], old[1:]
    )


@pytest.mark.parametrize(
    ("artifact_index", "file", "expected_counts"),
    [
        (0, "meshes/3.safetensors.zst", {"parsed": 1, "sampled": 1}),
        (0, "arrays.zarr/radii/c/0", {"parsed": 12, "sampled": 12}),
        (1, "arrays.zarr/pictures/c.5.0.0.0.0", {"drawn": 1}),
        (1, "row_keys.txt", {"drawn": 12}),
        (1, "manifest.json", {"drawn": 12}),
        (2, "arrays.zarr/visible/c.0.0.0", {"masked": 1}),
    ],
)
@pytest.mark.parametrize("damage", ["alter", "delete"])
@pytest.mark.slow
def test_a_damaged_row_is_never_reused(data_directory, pop_call_counts, artifact_index, file, expected_counts, damage):
    artifacts = build_data_artifacts(data_directory)
    rows = [
        {name: checksum for name, checksum in files.items() if "/c." in name}
        for _, _, files in read_verified_checksums(artifacts)
    ]
    path = artifacts[artifact_index].path / file
    # Rotating the keys leaves each valid, and beside the wrong row.
    path.unlink() if damage == "delete" else path.write_bytes(path.read_bytes()[33:] + path.read_bytes()[:33])
    (data_directory / "mug").rename(data_directory / "mugs")
    pop_call_counts()
    rebuilt = read_verified_checksums(build_data_artifacts(data_directory))
    assert pop_call_counts() == expected_counts
    assert all(
        files.items() >= expected_files.items() for (_, _, files), expected_files in zip(rebuilt, rows, strict=True)
    )


def test_damaged_shared_row_is_reported_in_each_artifact_and_rendered_once(data_directory, pop_call_counts):
    shapes, views, _ = build_data_artifacts(data_directory)
    subset = v2gcli.import_shapes(shapes, val_fraction=0.3)
    others = v2gcli.render(subset, size=32, views=4)
    expected_checksums = read_verified_checksums([views, others])
    (views.path / "arrays.zarr/pictures/c.0.0.0.0.0").write_bytes(b"rot")
    assert [len(list(artifact.iter_integrity_errors())) for artifact in (views, others)] == [1, 1]
    pop_call_counts()
    repaired = []
    for damaged, parent in ((views, shapes), (others, subset)):
        shutil.rmtree(damaged.path)
        repaired.append(v2gcli.render(parent, size=32, views=4))
    assert (read_verified_checksums(repaired), pop_call_counts()) == (expected_checksums, {"drawn": 1})


def test_force_computes_every_row_again(data_directory, pop_call_counts):
    first = read_verified_checksums(build_data_artifacts(data_directory))
    pop_call_counts()
    assert read_verified_checksums(build_data_artifacts(data_directory, force=True)) == first
    assert pop_call_counts() == make_expected_counts(12)


def test_a_failed_import_keeps_its_good_shapes_for_the_next_attempt(data_directory, pop_call_counts):
    (data_directory / "chair/train/bad.off").write_text("OFF\n8 12 0\n")
    with pytest.raises(InputError, match="1 of 13 files"):
        build_data_artifacts(data_directory)
    pop_call_counts()
    (data_directory / "chair/train/bad.off").unlink()
    build_data_artifacts(data_directory)
    assert pop_call_counts() == {"drawn": 12, "masked": 12}


def test_a_file_that_changes_under_its_reader_is_not_kept_under_the_old_key(data_directory, tmp_path, monkeypatch):
    file, read = data_directory / "mug/train/mug_0.off", shape_reading._read_shape_record
    original = file.read_bytes()

    def read_changed(*arguments):
        write_shape(file, np.random.default_rng(0))
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shape_reading, "_read_shape_record", read_changed)
        # As if the process were killed before it could look at the source again.
        patch.setattr("v2gcli.stages.data_sources.DataSources.has_changed", lambda _: False)
        with pytest.raises(InputError, match=r"mug_0\.off: it changed while"):
            build_data_artifacts(data_directory)
    file.write_bytes(original)
    assert read_verified_checksums(build_data_artifacts(data_directory)) == read_verified_checksums(
        build_data_artifacts(data_directory, artifacts=tmp_path / "empty")
    )


def test_a_moved_store_and_one_without_hard_links_still_reuse(
    data_directory, pop_call_counts, store, tmp_path, monkeypatch
):
    def raise_permission_error(*_):
        raise PermissionError

    build_data_artifacts(data_directory)
    store.rename(tmp_path / "moved")
    (data_directory / "mug").rename(data_directory / "cup")
    monkeypatch.setattr("os.link", raise_permission_error)
    pop_call_counts()
    read_verified_checksums(build_data_artifacts(data_directory, artifacts=tmp_path / "moved"))
    assert pop_call_counts() == {}


def test_a_read_only_store_serves_what_it_has_even_without_its_memos(data_directory, store):
    artifacts = build_data_artifacts(data_directory)
    for name in (".locks", ".memos"):
        shutil.rmtree(store / name)
        (store / name).touch()  # permissions would not stop root
    assert [(artifact.key, artifact.cached) for artifact in build_data_artifacts(data_directory)] == [
        (artifact.key, True) for artifact in artifacts
    ]


def test_interrupted_builds_rows_are_reused_by_a_run_with_other_labels(data_directory, pop_call_counts, monkeypatch):
    def interrupt_build(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("v2gcli.store.incremental.write_row_keys", interrupt_build)
        with pytest.raises(KeyboardInterrupt):
            build_data_artifacts(data_directory)
    (unfinished,) = Store().list_unfinished_builds()
    (unfinished / "scratch/rows/4.points.row").write_bytes(b"cut short")
    (data_directory / "mug").rename(data_directory / "cup")
    pop_call_counts()
    read_verified_checksums(build_data_artifacts(data_directory))
    assert pop_call_counts() == make_expected_counts(12) | {"parsed": 1, "sampled": 1}


@pytest.mark.slow
def test_concurrent_pipelines_succeed_while_gc_deletes_their_cached_rows(data_directory, tmp_path):
    old = build_data_artifacts(data_directory)
    sources = [shutil.copytree(data_directory, tmp_path / name) for name in ("one", "two")]
    for seed, source in enumerate(sources):
        write_shape(source / "lamp/train/new.off", np.random.default_rng(seed))
    artifacts = {}
    threads = [
        threading.Thread(target=lambda item=item: artifacts.update({item: build_data_artifacts(item)}))
        for item in sources
    ]
    for thread in threads:
        thread.start()
    for garbage in garbage_collection.find_garbage(Store(), [item.path for item in old]):
        garbage_collection.delete_garbage(Store(), garbage)
    for thread in threads:
        thread.join()
    for source in sources:
        assert read_verified_checksums(artifacts[source]) == read_verified_checksums(
            build_data_artifacts(source, artifacts=source.with_suffix(".store"))
        )
