import shutil

import numpy as np
import pytest
import trimesh

from tests.curation.conftest import CLASSES
from tests.curation.test_chirality import make_bracket, mirror_mesh
from tests.curation.test_suggest import make_clusters
from tests.inference.commands import run_command
from tests.reports.helpers import read_page_data
from tests.support import write_off
from v2gcli import InputError
from v2gcli.curation.audit import resolve_label_conflicts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def faulty_dataset(library, tmp_path_factory):
    """Class directories with one problem of each kind."""
    root = tmp_path_factory.mktemp("spoilt")
    for name in CLASSES:
        (root / name).mkdir()
        for file in library.directory.glob(f"{name}_*"):
            shutil.copy(file, root / name)
    (root / "chair/chair_3.off").rename(root / "mug/mislabelled.off")
    shutil.copy(root / "lamp/lamp_0.off", root / "lamp/same_bytes.off")

    def load_mesh(name, number):
        return trimesh.Trimesh(
            library.get_shape(name, number).vertices, library.get_shape(name, number).faces, process=False
        )

    load_mesh("lamp", 1).export(root / "lamp/same_geometry.stl")
    load_mesh("chair", 1).subdivide().export(root / "chair/remeshed.ply")
    load_mesh("chair", 2).apply_scale(25.4).export(root / "chair/other_unit.obj")
    load_mesh("chair", 4).apply_scale([1, 1, 1.08]).export(root / "chair/next_size.stl")
    mug = load_mesh("mug", 20)
    write_off(root / "mug/lying.off", mug.vertices[:, [0, 2, 1]] * [1, -1, 1], mug.faces)
    chair = load_mesh("chair", 21)
    ground = trimesh.creation.box([*2.2 * chair.extents[:2], 1e-3])
    ground.apply_translation([*chair.bounds.mean(0)[:2], chair.bounds[0, 2]])
    np.savetxt(root / "chair/scan.xyz", trimesh.sample.sample_surface(chair + ground, 3000, seed=0)[0])
    return root


def test_each_problem_is_found_and_the_next_size_is_not_a_duplicate(library, faulty_dataset, capfd):
    lines = run_command(capfd, "audit", faulty_dataset, *library.options).lines
    assert [line["score"] for line in lines] == sorted((line["score"] for line in lines), reverse=True)
    assert {(line["finding"], line["file"], line["other"]) for line in lines if "other" in line} == {
        ("copy", "lamp/same_bytes.off", "lamp/lamp_0.off"),
        ("copy", "lamp/same_geometry.stl", "lamp/lamp_1.off"),
        ("near_copy", "chair/remeshed.ply", "chair/chair_1.off"),
        ("near_copy", "chair/other_unit.obj", "chair/chair_2.off"),
    }
    first = next(line for line in lines if line["finding"] == "label")
    assert (first["file"], first["suggested"]) == ("mug/mislabelled.off", "chair")
    anomalies = {line["file"]: line["reason"] for line in lines if line["finding"] == "odd"}
    assert "floor" in anomalies["chair/scan.xyz"]
    assert "turned" in anomalies["mug/lying.off"]
    assert len(anomalies) <= 5


def test_a_duplicate_reports_its_split_and_label_conflicts(library, tmp_path):
    shutil.copy(library.directory / "mug_0.off", tmp_path / "cup.off")
    (tmp_path / "labels.csv").write_text(
        f"file,label,split\n{library.directory}/mug_0.off,mug,train\ncup.off,cup,test\n"
    )
    (finding,) = library.run_command("audit", tmp_path / "labels.csv", out=tmp_path / "found.csv")
    assert "in test, the other in train" in finding.reason
    assert "labelled cup, the other mug" in finding.reason
    assert (tmp_path / "found.csv").read_text().splitlines()[1].startswith("copy,cup.off,")


def test_a_mirror_image_is_no_copy_but_a_copy_of_it_is(library, tmp_path):
    left, right = make_bracket(), mirror_mesh(make_bracket())
    meshes = {"a_left.stl": left, "b_right.stl": right, "c_right.obj": right, "d_right.ply": right.subdivide()}
    for name, mesh in (meshes | {"e_left_larger.stl": left.copy().apply_scale(1.5)}).items():
        mesh.export(tmp_path / name)
    assert {
        (finding.finding, finding.file, finding.other)
        for finding in library.run_command("audit", tmp_path)
        if finding.other
    } == {
        ("copy", "c_right.obj", "b_right.stl"),
        ("near_copy", "d_right.ply", "b_right.stl"),
    }


def test_the_output_table_never_replaces_a_label_table(library, tmp_path):
    for name in ("a.off", "b.off"):
        shutil.copy(library.directory / "mug_0.off", tmp_path / name)
    for _ in range(2):
        assert len(library.run_command("audit", tmp_path, out=tmp_path / "found.csv", force=True)) == 1
    (tmp_path / "labels.csv").write_text("file,label\na.off,mug\n")
    with pytest.raises(InputError, match="is an input"):
        library.run_command("audit", tmp_path, out=tmp_path / "labels.csv", force=True)


def test_duplicates_with_conflicting_labels_get_one_suggestion_and_one_page_item(library, tmp_path):
    rows = [f"{path},{path.stem.partition('_')[0]}" for path in sorted(library.directory.iterdir())]
    for name, label in (("a.off", "lamp"), ("b.off", "lamp")):
        shutil.copy(library.directory / "chair_5.off", tmp_path / name)
        rows.append(f"{name},{label}")
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    findings = library.run_command("audit", tmp_path / "labels.csv", out=tmp_path / "audit.html")
    members = {"a.off", "b.off", "chair_5.off"}
    group_findings = [finding for finding in findings if finding.file.rpartition("/")[2] in members]
    assert {finding.suggested for finding in group_findings if finding.finding != "odd"} == {"chair"}
    assert not any(finding.finding == "label" and "chair_5" in finding.file for finding in group_findings)
    data = read_page_data(tmp_path / "audit.html")
    names = [
        {data["shapes"][str(index)]["name"].rpartition("/")[2] for index in item["sample_indices"]}
        for item in data["items"]
    ]
    assert [group for group in names if group & members] == [members]


def test_a_confirmed_label_decides_a_conflict():
    embeddings, labels = make_clusters([20, 20], 0)
    embeddings[1], labels[1], groups = embeddings[0], 1, {0: [0, 1], 1: [0, 1]}
    assert resolve_label_conflicts(embeddings, labels, groups, np.zeros(40, bool)) == {0: 0, 1: 0}
    assert resolve_label_conflicts(embeddings, labels, groups, np.arange(40) == 1) == {0: 1, 1: 1}


@pytest.mark.parametrize(("confirmed_label", "is_reported"), [("mug", False), ("lamp", True), ("", True)])
def test_a_label_is_not_reported_while_it_equals_the_confirmed_one(library, tmp_path, confirmed_label, is_reported):
    rows = [
        f"{path},mug,{confirmed_label}" if path.stem == "chair_3" else f"{path},{path.stem.partition('_')[0]},"
        for path in sorted(library.directory.iterdir())
    ]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,confirmed_label", *rows]))
    findings = library.run_command("audit", tmp_path / "labels.csv")
    assert any(finding.finding == "label" and "chair_3" in finding.file for finding in findings) == is_reported
