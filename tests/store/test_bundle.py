import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import v2gcli
from tests.inference.commands import get_sample_file, run_command
from tests.support import write_dataset
from v2gcli.inference.export import export_artifact
from v2gcli.store.bundle import BUNDLE_INDEX_FILE

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("kind", "options"), [("model", ["--with-teacher"]), ("teacher", [])])
def test_bundle_works_without_its_store(tiny, store, capfd, kind, options):
    network, sample_file = getattr(tiny, kind), get_sample_file(tiny)
    arguments = [sample_file, "--top-k", 3, *options]
    expected_lines = run_command(capfd, "predict", network.path, *arguments).lines
    expected_embedding = v2gcli.load_model(network).embed(sample_file)
    data_directory = write_dataset(Path("data"), train=8, test=5)
    expected_summary = v2gcli.eval(network, on=data_directory, with_teacher=bool(options)).summary
    run_command(capfd, "export", network.path, "bundle.zip")
    shutil.rmtree(store)
    hidden_store = tiny.store.rename(tiny.store.with_name("hidden"))
    try:
        assert run_command(capfd, "predict", "bundle.zip", *arguments).lines == expected_lines
        assert np.array_equal(v2gcli.load_model("bundle.zip").embed(sample_file), expected_embedding)
        assert v2gcli.eval("bundle.zip", on=data_directory, with_teacher=bool(options)).summary == expected_summary
        run_command(capfd, "export", "bundle.zip", "again.zip")
    finally:
        hidden_store.rename(tiny.store)
    assert Path("again.zip").read_bytes() == Path("bundle.zip").read_bytes()
    assert not (store / network.name).exists()


def add_member(members, index, name, content=b"text"):
    members[name], index["files"][name] = content, hashlib.sha256(content).hexdigest()


EDITS = {
    "differs from its checksum": lambda members, index: members.update({f"{index['primary']}/model.json": b"{}"}),
    "differs from its manifest": lambda members, index: add_member(members, index, f"{index['primary']}/model.json"),
    "its members are not those": lambda members, index: members.pop(f"{index['primary']}/weights.safetensors"),
    "'../escaped' is not the path": lambda members, index: add_member(members, index, "../escaped"),
    "/../../escaped' is not the path": lambda members, index: add_member(
        members, index, f"{index['primary']}/../../escaped"
    ),
    "has no artifact": lambda members, index: index.update(primary="../store"),
    "later version": lambda members, index: index.update(format=99),
    "would expand": lambda members, index: (
        index.update(files={}) or members.clear() or members.update(a=bytes(1 << 20))
    ),
    "not a usable model bundle": lambda members, index: index.update(files=7),
}


@pytest.mark.parametrize("message", EDITS)
def test_edited_bundle_is_rejected_and_leaves_no_files(tiny, tmp_path, message):
    export_artifact(tiny.part_model, Path("model.zip"))
    with zipfile.ZipFile("model.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members.pop(BUNDLE_INDEX_FILE))
    EDITS[message](members, index)
    compression = zipfile.ZIP_DEFLATED if message == "would expand" else zipfile.ZIP_STORED
    with zipfile.ZipFile("model.zip", "w", compression) as archive:
        for name, content in ({BUNDLE_INDEX_FILE: json.dumps(index)} | members).items():
            archive.writestr(name, content)
    with pytest.raises(v2gcli.InputError, match=message):
        v2gcli.load_model("model.zip")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["model.zip"]


def test_truncated_or_corrupt_bundle_is_reported(tiny):
    export_artifact(tiny.part_model, Path("model.zip"))
    content = Path("model.zip").read_bytes()
    middle = len(content) // 2
    for damaged in (content[:middle], content[:middle] + bytes(64) + content[middle + 64 :]):
        Path("model.zip").write_bytes(damaged)
        with pytest.raises(v2gcli.InputError, match="not a usable model bundle"):
            v2gcli.load_model("model.zip")
