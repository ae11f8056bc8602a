"""Active-learning selection and label-error estimation."""

import csv
import shutil
import zipfile

import numpy as np
import pytest

from tests.curation.conftest import CLASSES, SHAPES_PER_CLASS
from tests.inference.commands import run_command
from v2gcli import InputError
from v2gcli.curation.audit import estimate_label_errors
from v2gcli.curation.dataset import EmbeddingClassifier, find_cosine_neighbours
from v2gcli.curation.index import l2_normalise
from v2gcli.curation.suggest import select_samples_to_label
from v2gcli.store.shapes import ShapesReader


def get_class_from_name(name):
    return name.rpartition("/")[2].partition("_")[0]


def fill_in_labels(table):
    """As a user would: label the rows that have a priority."""
    rows = list(csv.DictReader(table.read_text().splitlines()))
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": get_class_from_name(row["file"])} if row["priority"] else row for row in rows)


@pytest.mark.parametrize("is_archive", [False, True], ids=["directory", "zip"])
@pytest.mark.slow
def test_two_rounds_through_tables_saved_elsewhere(library, tmp_path, capfd, is_archive):
    source = shutil.make_archive(tmp_path / "parts", "zip", library.directory) if is_archive else library.directory
    first, second = tmp_path / "first.csv", tmp_path / "later" / "second.csv"
    lines = run_command(capfd, "suggest", source, "--count", 9, "--out", first, *library.options).lines
    assert [list(line) for line in lines] == [["file"]] * 9
    assert {get_class_from_name(line["file"]) for line in lines} == set(CLASSES)
    fill_in_labels(first)

    second_round = library.run_command("suggest", first, count=12, out=second)
    assert {suggestion.file.rpartition("/")[2] for suggestion in second_round}.isdisjoint(
        line["file"] for line in lines
    )
    assert np.mean([suggestion.suggested == get_class_from_name(suggestion.file) for suggestion in second_round]) > 0.7
    fill_in_labels(second)
    first.unlink()
    shapes = library.import_shapes(second)
    table = ShapesReader(shapes.path).table
    assert (len(table), np.sum(table.labels >= 0)) == (3 * SHAPES_PER_CLASS, 21)
    name_labels = zip(table.names, table.labels, strict=True)
    assert all(shapes.info.classes[label] == get_class_from_name(name) for name, label in name_labels if label >= 0)


@pytest.mark.slow
def test_held_out_labelled_and_duplicate_shapes_are_not_suggested(library, tmp_path):
    rows = {"chair_0": "chair,train", "chair_1": "chair,test", "mug_0": ",test", "mug_1": ",", "mug_2": ","}
    lines = ["file,label,split", *(f"{library.directory}/{name}.off,{rest}" for name, rest in rows.items())]
    for name in ("chair_0", "chair_1", "mug_0", "mug_1"):
        (tmp_path / f"{name}_copy.off").write_text((library.directory / f"{name}.off").read_text() + "# other bytes\n")
        lines.append(f"{name}_copy.off,,")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    suggestions = library.run_command("suggest", tmp_path / "labels.csv", count=9)
    assert sorted(suggestion.file.rpartition("/")[2][:5] for suggestion in suggestions) == ["mug_1", "mug_2"]


@pytest.mark.slow
def test_a_label_table_is_not_overwritten(library, tmp_path):
    (table := tmp_path / "labels.csv").write_text(text := f"file,label\n{library.directory}/mug_0.off,mug\n")
    for source, settings, message in (
        (library.directory, {"out": table}, "already there"),
        (table, {"out": table, "force": True}, "an input"),
        (library.directory, {"out": tmp_path / "labels.txt"}, "ends in .html or .csv"),
        (table, {}, "nothing to label"),
    ):
        with pytest.raises(InputError, match=message):
            library.run_command("suggest", source, **settings)
    assert table.read_text() == text


@pytest.mark.slow
def test_invalid_inside_cells_are_reported(library, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(library.directory / "mug_0.off", "mug.off")
    for rows, message in (
        ("mug.off,mug,b.zip", "names b.zip, which is not an archive"),
        ("mug.off,mug,labels.csv", "names labels.csv, which is not an archive"),
        ("mug.off,mug,a.zip\ncup.off,cup,a.zip", "cup.off: labels.csv, line 3 names it"),
        ("mug.off,mug,a.zip\nmug.off,cup,a.zip", "another label"),
    ):
        (tmp_path / "labels.csv").write_text(f"file,label,inside\n{rows}\n")
        with pytest.raises(InputError, match=message):
            library.import_shapes(tmp_path / "labels.csv")


def make_clusters(sizes, seed, noise=0.1):
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(sizes)), sizes)
    centres = l2_normalise(rng.normal(size=(len(sizes), 32)))
    return l2_normalise(centres[labels] + noise * rng.normal(size=(len(labels), 32))).astype(np.float32), labels


@pytest.mark.parametrize("seed", range(3))
def test_a_small_selection_covers_rare_classes(seed):
    embeddings, labels = make_clusters([300, 100, *[15] * 6], seed)
    selected = select_samples_to_label(embeddings, embeddings[:0], None, 14, seed)
    assert len(set(selected)) == 14
    assert set(labels[selected]) == set(range(8))


def test_later_rounds_select_unlabelled_clusters():
    embeddings, labels = make_clusters([200, 200, 60, 60], 0)
    labelled = np.r_[:5, 200:205]
    scores = EmbeddingClassifier(embeddings[labelled], labels[labelled], 4, 0.03).compute_scores(embeddings)
    assert np.mean(labels[select_samples_to_label(embeddings, embeddings[labelled], scores, 10, 0)] >= 2) >= 0.8


def test_uncertain_shapes_are_preferred():
    embeddings, labels = make_clusters([100, 100], 0)
    scores = np.where(labels[:, None], [0.5, 0.5], [1.0, 0.0])
    assert np.mean(labels[select_samples_to_label(embeddings, embeddings[:0], scores, 10, 0)]) >= 0.8


def test_identical_embeddings_give_distinct_indices():
    assert (
        len(set(select_samples_to_label(np.ones((30, 8), np.float32), np.ones((0, 8), np.float32), None, 10, 0))) == 10
    )


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_come_first_with_their_true_class(seed):
    embeddings, truth = make_clusters([40] * 6, seed, noise=0.2)
    error_indices = np.random.default_rng(seed).choice(240, 12, replace=False)
    labels = 2 * truth  # classes that have no shapes lie between
    labels[error_indices] = (labels[error_indices] + 2) % 12
    probabilities, alternatives = estimate_label_errors(embeddings, labels, np.arange(240))
    assert np.isin(error_indices, np.argsort(-probabilities)[:14]).all()
    assert (alternatives[error_indices] == 2 * truth[error_indices]).all()
    assert np.mean(estimate_label_errors(embeddings, truth, np.arange(240))[0] > 0.5) < 0.01


@pytest.mark.parametrize("labels", [[], [3], [0, 0], [0, 1], [0, 0, 0, 1]])
def test_too_few_labels_give_no_errors(labels):
    embeddings = make_clusters([3, 1], 0)[0][: len(labels)]
    assert not (estimate_label_errors(embeddings, np.array(labels, int), np.arange(len(labels)))[0] > 0.5).any()


def test_neighbours_match_a_full_sort_without_duplicates(monkeypatch):
    monkeypatch.setattr("v2gcli.curation.dataset._MAX_SIMILARITY_ELEMENTS", 700)
    embeddings, groups = make_clusters([50, 50], 0)[0], np.arange(100) // 2
    cosines = np.where(groups[:, None] == groups, -1, embeddings @ embeddings.T)
    assert (find_cosine_neighbours(embeddings, embeddings, 4, (groups, groups))[1] == np.argsort(-cosines)[:, :4]).all()
