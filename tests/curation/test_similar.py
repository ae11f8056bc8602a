import subprocess
import sys

import numpy as np
import pytest
import trimesh
from threadpoolctl import threadpool_info, threadpool_limits

import v2gcli
from tests.inference.commands import get_sample_file, run_command
from tests.support import write_off
from v2gcli.config.settings import SimilarSettings
from v2gcli.curation.index import get_or_build_model_index, make_model_embedder
from v2gcli.curation.search import ShapeRetriever, favour_near_sizes
from v2gcli.curation.similar import compute_filter_mask
from v2gcli.datasets.inputs import StageInputs
from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.stages.run import StageRun
from v2gcli.store.store import Store

pytestmark = pytest.mark.slow


def test_a_copy_and_a_scan_are_found_in_any_pose(library, tmp_path):
    names = ["chair_5", "mug_6", "chair_7"]
    for seed, name in enumerate(names):
        shape = library.get_shape(name[:-2], int(name[-1]))
        vertices = 40 * shape.vertices @ sample_rotation_matrix(np.random.default_rng(seed)).T + 7
        mesh = trimesh.Trimesh(vertices, shape.faces, process=False)
        mesh.export(tmp_path / f"{name}.stl")
        np.savetxt(tmp_path / f"{name}.xyz", trimesh.sample.sample_surface(mesh, 6000, seed=0)[0])
        # 10% longer, it is not a duplicate, so only its embedding in the aligned pose can match.
        write_off(tmp_path / f"{name}_longer.off", vertices * [1.1, 1, 1], shape.faces)
    copies = library.run_command("similar", library.directory, [tmp_path / f"{name}.stl" for name in names], top_k=3)
    assert [result.matches[0].file for result in copies] == [f"{name}.off" for name in names]
    assert all(result.matches[0].similarity > 0.999 > result.matches[1].similarity for result in copies)
    scans = library.run_command("similar", library.directory, [tmp_path / f"{name}.xyz" for name in names])
    assert [result.matches[0].file for result in scans] == [f"{name}.off" for name in names]
    assert min(result.matches[0].similarity for result in scans) > 0.9
    longer = library.run_command(
        "similar", library.directory, [tmp_path / f"{name}_longer.off" for name in names], top_k=3
    )
    assert all(
        f"{name}.off" in [match.file for match in result.matches] for name, result in zip(names, longer, strict=True)
    )
    assert min(result.matches[0].similarity for result in longer) > 0.6


def test_real_size_counts_only_on_request(library, tmp_path):
    shape = library.get_shape("mug", 0)
    write_off(tmp_path / "parts/half.off", shape.vertices / 2, shape.faces)
    write_off(tmp_path / "parts/taller.off", shape.vertices * [1, 1, 1.05], shape.faces)
    write_off(tmp_path / "parts/chair.off", library.get_shape("chair", 0).vertices, library.get_shape("chair", 0).faces)
    any_size, with_size = (
        library.run_command("similar", tmp_path / "parts", library.directory / "mug_0.off", keep_size=keep).matches
        for keep in (False, True)
    )
    assert [match.file for match in any_size[:2]] == ["half.off", "taller.off"]
    assert [match.file for match in with_size[:2]] == ["taller.off", "half.off"]
    assert with_size[1].similarity == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("keep_size", [False, True])
def test_a_model_finds_the_right_class_and_a_copy(tiny, keep_size):
    model = (
        tiny.run_stage(
            "distill", tiny.shapes, student="pointnet", method="none", epochs=15, batch_size=8, keep_size=True
        )
        if keep_size
        else tiny.model
    )
    options = {"model": model, "top_k": 1} | ({} if keep_size else tiny.probe_settings)
    files = [get_sample_file(tiny, name) for name in ("chair", "lamp", "mug")]
    training = [tiny.data_directory / name / "train" for name in ("chair", "lamp", "mug")]
    results = v2gcli.similar(training, files, **options)
    assert [result.matches[0].file.partition("/")[0] for result in results] == ["chair", "lamp", "mug"]
    (copy,) = v2gcli.similar(training, training[1] / "lamp_2.off", **options).matches
    assert copy.file.endswith("lamp_2.off") and copy.similarity == 1
    if keep_size:
        with pytest.raises(v2gcli.InputError, match="which this --model replaces"):
            v2gcli.similar(training, files, **options, **tiny.probe_settings)


def test_a_query_embedding_equals_the_indexed_embedding(tiny, store):
    settings = SimilarSettings(precision="float32", **tiny.probe_settings)
    index = get_or_build_model_index(
        StageRun(settings, StageInputs.from_arguments(Store(store), tiny.shapes)),
        tiny.shapes,
        tiny.model,
        None,
        settings,
    )
    embedding = make_model_embedder(index, tiny.model, None)(index.read_geometries([5])[0])
    assert embedding @ index.embeddings[5] == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(index.embeddings[:, :512], 0.6**0.5 * index.image_index.embeddings, atol=1e-6)


def test_a_bad_file_fails_the_command_but_not_the_others(library, tmp_path, capfd):
    (tmp_path / "bad.off").write_text("OFF\n")
    files, table = [tmp_path / "bad.off", library.directory / "mug_1.off"], tmp_path / "matches.csv"
    process = run_command(
        capfd,
        "similar",
        library.directory,
        *files,
        "--top-k",
        2,
        "--out",
        table,
        *library.options,
        expect_success=False,
    )
    assert "bad.off" in process.stderr
    assert [(line["matches"][0]["file"], line["matches"][0]["similarity"]) for line in process.lines] == [
        ("mug_1.off", 1)
    ]
    assert len(table.read_text().splitlines()) == 3


def test_query_modules_do_not_import_torch():
    code = "import sys, v2gcli.cli.main, v2gcli.curation.similar; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_query_uses_one_blas_thread_and_restores_the_limit(library, monkeypatch):
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    observed, compare = [], ShapeRetriever.compare_poses
    monkeypatch.setattr(
        ShapeRetriever,
        "compare_poses",
        lambda *arguments: observed.append(get_blas_thread_counts()) or compare(*arguments),
    )
    library.run_command(
        "similar", library.directory, library.directory / "chair_5.off"
    )  # loads every library that it needs
    with threadpool_limits(2, "blas"):
        library.run_command("similar", library.directory, library.directory / "chair_5.off")
        assert (observed[-1], get_blas_thread_counts()) == ({1}, {2})


def test_where_filters_before_the_top_matches_are_selected(library, tmp_path, capfd):
    rows = [
        f"{path},,{'Steel' if path.stem in ('lamp_1', 'mug_3') else 'wood'}" for path in library.directory.iterdir()
    ]
    (table := tmp_path / "parts.csv").write_text("\n".join(["file,label,material", *rows]))
    (tmp_path / "bad.off").write_text("OFF\n")
    queries = [library.directory / "mug_0.off", tmp_path / "bad.off"]
    for output_name in ("matches.csv", "matches.html"):
        options = ["--where", "material=steel", "--out", tmp_path / output_name, *library.options]
        (line,) = run_command(capfd, "similar", table, *queries, *options, expect_success=False).lines
    assert [match["file"].rpartition("/")[2] for match in line["matches"]] == ["mug_3.off", "lamp_1.off"]
    assert line["matches"][0]["metadata"] == {"material": "Steel"}
    assert line["matches"][0]["dimensions"] == pytest.approx(np.ptp(library.get_shape("mug", 3).vertices, axis=0), 1e-3)
    assert (
        (tmp_path / "matches.csv").read_text().startswith("query,rank,match,similarity,size_x,size_y,size_z,material")
    )
    page_text = (tmp_path / "matches.html").read_text()
    assert all(text in page_text for text in ("parts.csv", "The nearest of 2 shapes", "bad.off", "material: Steel"))


def test_where_compares_numbers_by_value_and_reports_what_is_available():
    metadata = [{"Thread": "M8", "grade": "8.80"}, {"Thread": "m8", "grade": "10"}, {"Thread": "M6"}]
    for conditions, expected in (
        ({"thread": "M8"}, [True, True, False]),
        ({"thread": "M8", "grade": 8.8}, [True, False, False]),
        ({"grade": ["10", ""]}, [False, True, True]),
    ):
        assert compute_filter_mask(metadata, conditions).tolist() == expected
    for conditions, message in (({"colour": "red"}, "Its columns: Thread, grade"), ({"thread": "M9"}, "'M6', 'M8'")):
        with pytest.raises(v2gcli.InputError, match=message):
            compute_filter_mask(metadata, conditions)


def test_of_similar_shapes_the_nearer_size_comes_first(library, tmp_path):
    mug, chair = library.get_shape("mug", 0), library.get_shape("chair", 0)
    write_off(tmp_path / "parts/large.off", 4 * mug.vertices * [1, 1, 1.18], mug.faces)
    write_off(tmp_path / "parts/near.off", mug.vertices * [1, 1, 1.2], mug.faces)
    write_off(tmp_path / "parts/chair.off", chair.vertices, chair.faces)
    write_off(tmp_path / "other_unit.off", 1000 * mug.vertices, mug.faces)
    results = library.run_command(
        "similar", tmp_path / "parts", [library.directory / "mug_0.off", tmp_path / "other_unit.off"]
    )
    assert [[match.file for match in result.matches] for result in results] == [
        ["near.off", "large.off", "chair.off"],
        ["large.off", "near.off", "chair.off"],
    ]


def test_size_changes_neither_a_duplicate_nor_a_distant_size():
    similarities = favour_near_sizes(np.array([1, 0, 0.6, 0.6, 0.6]), np.array([0.9, 1, 1, 0.5, 0.001]))
    assert similarities == pytest.approx([1, 0, 0.75, 0.6, 0.6])
