import pytest

from tests.store.test_store import make_builder, make_plan
from tests.support import parse_json_lines, run_cli
from v2gcli.store.store import Store


def interrupt_build(workspace):
    raise KeyboardInterrupt


@pytest.fixture
def populated_store():
    """Shapes with a model, shapes with none, and two interrupted builds."""
    store = Store()
    used, unused = (store.get_or_build(make_plan(size=size), make_builder("a")) for size in (1, 2))
    model = store.get_or_build(make_plan("model", used), make_builder("weights"))
    for kind in ("views", "teacher"):
        with pytest.raises(KeyboardInterrupt):
            store.get_or_build(make_plan(kind, used), interrupt_build)
    return store, used, unused, model


def test_ls_prints_stream_lines_oldest_first(populated_store):
    _, used, unused, model = populated_store
    assert [line["key"] for line in parse_json_lines(run_cli("ls"))] == [used.key, unused.key, model.key]
    assert parse_json_lines(run_cli("ls", "--kind", "model")) == [model.to_stream_record() | {"cached": True}]


def test_ls_shows_where_runs_differ(populated_store):
    store, used, unused, _ = populated_store
    for parent, learning_rate, extra in ((used, 0.1, {}), (used, 0.2, {"weight": 2}), (unused, 0.1, {})):
        store.get_or_build(
            make_plan("report", parent, seed=0, training={"epochs": 5, "rate": learning_rate} | extra),
            make_builder("a"),
        )
    store.get_or_build(make_plan("report", used, seed=0), make_builder("a"))
    assert [line["differs_in"] for line in parse_json_lines(run_cli("ls", "--kind", "report"))] == [
        {"rate": 0.1, "shapes_key": used.key},
        {"rate": 0.2, "weight": 2, "shapes_key": used.key},
        {"rate": 0.1, "shapes_key": unused.key},
        {"shapes_key": used.key},
    ]


@pytest.mark.slow
def test_verify_reports_each_integrity_error(populated_store):
    _, used, unused, model = populated_store
    assert "3 artifacts are intact" in run_cli("verify").stderr
    (used.path / "file").write_text("b")
    (unused.path / "file").unlink()
    message = run_cli("verify", expect_success=False).stderr
    assert f"{used.name}: file has been altered" in message
    assert f"{unused.name}: file is missing" in message
    run_cli("verify", model.key)


@pytest.mark.slow
def test_gc_deletes_only_with_the_flag_and_keeps_trained_networks(populated_store):
    store, used, unused, model = populated_store
    assert sorted(line["reason"][:8] for line in parse_json_lines(run_cli("gc"))) == ["interrup", "no model"]
    assert unused.path.exists()
    run_cli("gc", "--delete")
    assert store.list_directories() == [model.path, used.path]
    run_cli("gc", "--all", "--delete")
    assert store.list_directories() == [model.path]
    (teacher,) = store.list_unfinished_builds()
    run_cli("gc", model.name, teacher.name, "--delete")
    assert store.list_directories() == store.list_unfinished_builds() == []


def test_gc_keeps_the_inputs_of_interrupted_training(populated_store):
    store, _, unused, _ = populated_store
    views = store.get_or_build(make_plan("views", unused), make_builder("pictures"))
    with pytest.raises(KeyboardInterrupt):
        store.get_or_build(make_plan("model", views), interrupt_build)
    assert [line["reason"] for line in parse_json_lines(run_cli("gc", "--delete"))] == ["interrupted"]
    assert (
        store.get_or_build(make_plan("model", views), make_builder("weights"))
        .get_parent("shapes")
        .get_parent("shapes")
        .key
        == unused.key
    )


@pytest.mark.slow
def test_gc_keeps_running_builds_and_their_inputs(populated_store):
    store, _, unused, _ = populated_store

    def build(workspace):
        run_cli("gc", "--all", "--delete")
        assert "a running stage is using" in run_cli("gc", unused.key, "--delete", expect_success=False).stderr
        return make_builder("a")(workspace)

    assert store.get_or_build(make_plan("views", unused), build).get_parent("shapes").path.exists()


@pytest.mark.slow
def test_gc_never_leaves_the_store(populated_store, tmp_path):
    store = populated_store[0]
    outside = Store(tmp_path / "other").get_or_build(make_plan(size=3), make_builder("a"))
    assert "no such artifact" in run_cli("gc", outside.path, "--delete", expect_success=False).stderr
    (store.root / outside.name).symlink_to(outside.path)
    (store.root / "notes.txt").write_text("mine")
    run_cli("gc", "--all", "--delete")
    run_cli("gc", outside.key, "--delete")
    assert list(outside.iter_integrity_errors()) == []
    assert (store.root / "notes.txt").exists()
