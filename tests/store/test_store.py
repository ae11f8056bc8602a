import json
import shutil
import threading
import time

import pytest

from v2gcli import InputError
from v2gcli.store.artifact import Artifact, is_artifact
from v2gcli.store.migrations import migrate_manifest
from v2gcli.store.plan import BuildPlan
from v2gcli.store.store import Store
from v2gcli.store.workspace import BuildResult


def make_builder(text, calls=None):
    def build(workspace):
        if calls is not None:
            calls.append(text)
        (workspace.output_directory / "file").write_text(text)
        return BuildResult({"length": len(text)})

    return build


def make_plan(kind="shapes", parent=None, **settings):
    return BuildPlan(kind, "test", 1, settings, {"shapes": parent} if parent else {})


def test_an_artifact_is_built_once_and_found_by_key_or_prefix():
    calls, store = [], Store()
    first, second = (store.get_or_build(make_plan(size=1), make_builder("a", calls)) for _ in range(2))
    assert (calls, first.cached, second.cached) == (["a"], False, True)
    assert {store.find_artifact(name).path for name in (first.key, first.key[:6], first.name)} == {first.path}
    assert store.find_artifact("0" * 16) is None


def test_settings_versions_and_parents_each_change_the_key():
    first_parent, second_parent = (Store().get_or_build(make_plan(size=size), make_builder("a")) for size in (1, 2))
    plans = [
        make_plan(),
        make_plan(size=1),
        make_plan(parent=first_parent),
        make_plan(parent=second_parent),
        BuildPlan("shapes", "test", 2, {}),
    ]
    assert len({candidate.key for candidate in plans}) == len(plans)
    assert make_plan(a=1, b=2).key == make_plan(b=2, a=1).key


def test_only_a_stale_or_resumed_build_is_explained_and_no_key_is_logged(caplog):
    def interrupt_build(workspace):
        raise KeyboardInterrupt

    caplog.set_level("INFO")
    store = Store()
    for text in "ab":
        parent = store.get_or_build(make_plan(), make_builder(text), force=True)
        store.get_or_build(make_plan("views", parent), make_builder("child"))
    with pytest.raises(KeyboardInterrupt):
        store.get_or_build(make_plan(size=1), interrupt_build)
    store.get_or_build(make_plan(size=1), make_builder("a"))
    assert caplog.messages == [
        "Rebuilding the views artifact: its input (shapes) was rebuilt with new contents",
        "Resuming the interrupted build of the shapes artifact",
    ]


def test_a_failed_build_leaves_no_artifact_and_is_resumed():
    def fail_build(workspace):
        (workspace.output_directory / "half").write_text("done")
        raise OSError("stopped")

    with pytest.raises(OSError, match="stopped"):
        Store().get_or_build(make_plan(), fail_build, resume_key="same")
    assert Store().list_directories() == []
    assert set(Store().get_or_build(make_plan(), make_builder("a"), resume_key="same").manifest["files"]) == {
        "half",
        "file",
    }
    with pytest.raises(OSError, match="stopped"):
        Store().get_or_build(make_plan(size=1), fail_build, resume_key="before")
    assert set(Store().get_or_build(make_plan(size=1), make_builder("a"), resume_key="after").manifest["files"]) == {
        "file"
    }


def test_forcing_makes_children_stale_only_if_the_contents_change():
    store = Store()
    parent = store.get_or_build(make_plan(), make_builder("a"))
    child = store.get_or_build(make_plan("views", parent), make_builder("child"))
    same = store.get_or_build(make_plan(), make_builder("a"), force=True)
    assert not same.cached
    assert store.get_or_build(make_plan("views", same), make_builder("child")).cached
    changed = store.get_or_build(make_plan(), make_builder("b"), force=True)
    with pytest.raises(InputError, match="is stale"):
        child.get_parent("shapes")
    assert not store.get_or_build(make_plan("views", changed), make_builder("child")).cached


def test_concurrent_builders_build_once():
    calls = []

    def build_slowly(workspace):
        time.sleep(0.2)
        return make_builder("a", calls)(workspace)

    threads = [threading.Thread(target=lambda: Store().get_or_build(make_plan(), build_slowly)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert calls == ["a"]


@pytest.mark.parametrize(("damage", "message"), [("unlink", "is missing"), ("truncate", "has been altered")])
def test_nothing_is_built_from_a_damaged_parent(damage, message):
    parent = Store().get_or_build(make_plan(), make_builder("a"))
    (parent.path / "file").unlink() if damage == "unlink" else (parent.path / "file").write_text("")
    with pytest.raises(InputError, match=f"file {message}"):
        Store().get_or_build(make_plan("views", parent), make_builder("child"))


def test_newer_format_is_rejected_with_its_version():
    artifact = Store().get_or_build(make_plan(), make_builder("a"))
    (artifact.path / "manifest.json").write_text(
        json.dumps(artifact.manifest | {"format": 7, "package_version": "9.0"})
    )
    with pytest.raises(InputError, match=rf"{artifact.name}: written in format 7 by v2g 9\.0"):
        Store().get_or_build(make_plan(), make_builder("a"))


def test_a_moved_store_and_a_parent_in_another_store_keep_their_lineage(tmp_path):
    parent = Store(tmp_path / "one").get_or_build(make_plan(), make_builder("a"))
    same_store_child, other_store_child = (
        Store(tmp_path / name).get_or_build(make_plan("views", parent), make_builder("child"))
        for name in ("one", "two")
    )
    assert other_store_child.get_parent("shapes").path == parent.path
    (tmp_path / "one").rename(tmp_path / "moved")
    assert Artifact.open(tmp_path / "moved" / same_store_child.name).get_parent("shapes").key == parent.key
    with pytest.raises(InputError, match="which is gone"):
        other_store_child.get_parent("shapes")


def test_unwritable_store_raises_an_input_error(tmp_path):
    (tmp_path / "file").write_text("")
    with pytest.raises(InputError, match="the store cannot be written"):
        Store(tmp_path / "file" / "store").get_or_build(make_plan(), make_builder("a"))


def test_unwritable_store_returns_cached_artifacts(store):
    built = Store().get_or_build(make_plan(size=1), make_builder("a"))
    shutil.rmtree(store / ".locks")
    (store / ".locks").touch()  # permissions would not stop root
    Store().set_memo("topic", "subject", 1)
    assert Store().get_or_build(make_plan(size=1), make_builder("b")).digest == built.digest
    with pytest.raises(InputError, match="the store cannot be written"):
        Store().get_or_build(make_plan(size=2), make_builder("b"))


@pytest.mark.parametrize(
    ("existing_paths", "root"),
    [
        ([], "artifacts"),
        (["artifacts/README.md", "artifacts/.gitkeep"], "artifacts"),
        (["artifacts/.v2g-store", "artifacts/notes.txt"], "artifacts"),
        (["artifacts/vase.off"], "v2g-artifacts"),
        (["artifacts/train/vase.off", "artifacts/README.md"], "v2g-artifacts"),
        (["artifacts"], "v2g-artifacts"),
        (["v2g-artifacts/.v2g-store"], "v2g-artifacts"),
    ],
)
def test_default_store_avoids_a_user_directory(tmp_path, monkeypatch, existing_paths, root):
    monkeypatch.delenv("V2G_ARTIFACTS")
    monkeypatch.chdir(tmp_path)
    for name in existing_paths:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    before = set(tmp_path.rglob("*"))
    Store().get_or_build(make_plan(), make_builder("a"))
    assert {path.relative_to(tmp_path).parts[0] for path in set(tmp_path.rglob("*")) - before} == {root}
    assert Store().get_or_build(make_plan(), make_builder("a")).cached


def test_the_stored_digest_is_the_one_that_format_1_computes():
    artifact = Store().get_or_build(make_plan(), make_builder("a"))
    without = {name: value for name, value in artifact.manifest.items() if name != "digest"}
    assert artifact.manifest["digest"] == migrate_manifest(without)["digest"]
    assert [*Artifact(artifact.path, artifact.manifest | {"files": {}}).iter_integrity_errors()] == [
        "manifest.json has been altered"
    ]


@pytest.mark.parametrize("text", ['{"format": 2, "files": []}', '{"format": "stl", "package_version": 3}', "[]", ""])
def test_data_directory_with_an_unrelated_manifest_is_not_an_artifact(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    assert not is_artifact(tmp_path)
    assert is_artifact(Store().get_or_build(make_plan(), make_builder("a")).path)
