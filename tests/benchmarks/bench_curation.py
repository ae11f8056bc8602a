"""How good `suggest`, `audit` and `similar` are on ModelNet40, by its test split.

    python -m tests.benchmarks.bench_curation path/to/modelnet40_hdf5 [suggest] [audit] [similar] [--model MODEL]

It works in the usual store. Labels are assigned and corrupted in memory, so that each shape is embedded only once.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from v2gcli.config.recipes import resolve_teacher_recipe
from v2gcli.config.settings import SuggestSettings, TeacherSettings
from v2gcli.curation.audit import collect_findings
from v2gcli.curation.dataset import IndexedDataset
from v2gcli.curation.index import (
    EmbeddingIndex,
    ShapeGeometry,
    get_or_build_model_index,
    make_image_embedder,
    make_model_embedder,
    resolve_index_backbone,
)
from v2gcli.curation.search import ShapeRetriever
from v2gcli.curation.suggest import select_review_items
from v2gcli.datasets.inputs import StageInputs
from v2gcli.datasets.splits import sample_balanced_indices
from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.models.teachers.probe import KernelRidgeHead
from v2gcli.stages.backbone_features import make_probe_dimensions, prepare_probe_inputs, select_head_inputs
from v2gcli.stages.run import StageRun
from v2gcli.store import arrays
from v2gcli.store.shapes import NO_LABEL
from v2gcli.store.store import Store
from v2gcli.training.probe import MAX_STATISTICS_SAMPLES, KernelRidge, fit_embedding_projections

SEEDS = range(3)


class IndexSubset(EmbeddingIndex):
    """A subset of an index's samples."""

    def __init__(self, index, rows):
        super().__init__(index.artifact, index.shapes)
        vars(self).update(parent=index, rows=rows)

    def load_array(self, name):
        return self.parent.load_array(name)[self.rows]

    def read_geometries(self, sample_indices):
        return self.parent.read_geometries(self.rows[sample_indices].tolist())

    def read_points(self, sample_indices):
        return self.parent.read_points(self.rows[sample_indices])


def make_indexed_dataset(index, table, groups):
    dataset = IndexedDataset(index)
    vars(dataset).update(table=table, groups=groups)
    return dataset


def make_teacher_scorer(run, dataset, settings):
    """The default teacher's test accuracy as a function of the labelled sample indices."""
    table, config = dataset.table, resolve_teacher_recipe(TeacherSettings(), len(dataset.table), rotated=False)[2]
    stored = prepare_probe_inputs(run, dataset.shapes, resolve_index_backbone(run, settings), config, TeacherSettings())
    head, labels = KernelRidgeHead(make_probe_dimensions(stored, 0), 0), torch.from_numpy(table.labels).long()

    def read_features(rows):
        return [
            torch.from_numpy(arrays.read_rows(entry.path, "features", rows))
            for entry in select_head_inputs(stored).values()
        ]

    sample = np.random.default_rng(0).permutation(table.get_split_indices("train"))[:MAX_STATISTICS_SAMPLES]
    fit_embedding_projections(head, *read_features(sample), views=False)
    blocks = arrays.split_into_blocks(len(table), 512)
    embeddings = torch.cat(
        [head.shape_projection(head.compute_global_vectors(*read_features(rows))) for rows in blocks]
    )

    def compute_accuracy(rows):
        ridge, test = (
            KernelRidge(embeddings[rows], labels[rows], 40, embeddings[rows], config.ridge_penalty),
            table.get_split_indices("test"),
        )
        return 100 * float((ridge.predict_scores(embeddings[test]).argmax(1) == labels[test]).float().mean())

    return compute_accuracy


def suggest_sample_indices(dataset, rounds, seed):
    table, rows = dataset.table, []
    for count in rounds:
        labels = np.where((table.splits > 0) | np.isin(np.arange(len(table)), rows), table.labels, NO_LABEL)
        labelled_dataset = make_indexed_dataset(dataset.index, replace(table, labels=labels), dataset.duplicate_groups)
        rows += [review_item.sample_indices[0] for review_item in select_review_items(labelled_dataset, count, seed)]
    return np.array(rows)


def bench_suggest(run, dataset, settings, options):
    compute_accuracy, train = make_teacher_scorer(run, dataset, settings), dataset.table.get_split_indices("train")
    train_table = dataset.table.select_samples(train)
    for count in options.counts:
        strategies = {
            "at random": [np.random.default_rng(seed).choice(train, count, replace=False) for seed in SEEDS],
            "at random, as many of each class": [
                train[sample_balanced_indices(train_table.digests, train_table.labels, count, seed)] for seed in SEEDS
            ],
            "suggested in one round": [suggest_sample_indices(dataset, [count], seed) for seed in SEEDS],
            "suggested in four": [suggest_sample_indices(dataset, [count // 4] * 4, seed) for seed in SEEDS],
        }
        for name, choices in strategies.items():
            scores = [compute_accuracy(rows) for rows in choices]
            print(f"{count} labels {name}: {np.mean(scores):.1f} {np.round(scores, 1)}", flush=True)


def bench_audit(run, dataset, settings, options):
    train = dataset.table.get_split_indices("train")
    train_table = dataset.table.select_samples(train)
    for seed in SEEDS:
        rows, rng = (
            train[sample_balanced_indices(train_table.digests, train_table.labels, 1200, seed)],
            np.random.default_rng(seed),
        )
        table, corrupted_indices = dataset.table.select_samples(rows), rng.choice(1200, 60, replace=False)
        table.labels[corrupted_indices] = (table.labels[corrupted_indices] + rng.integers(1, 40, 60)) % 40
        findings = collect_findings(
            make_indexed_dataset(IndexSubset(dataset.index, rows), table, dataset.duplicate_groups[rows])
        )
        for name, lines in {"lines": findings, "label lines": [f for f in findings if f.finding == "label"]}.items():
            is_detected = np.isin([entry.file for entry in lines], np.array(table.names)[corrupted_indices])
            is_detected &= [entry.finding == "label" for entry in lines]
            recall_text = ", ".join(f"{is_detected[:top].sum() / 0.6:.0f}% in the first {top}" for top in (60, 120))
            print(f"seed {seed}, {len(lines)} {name}: {recall_text}", flush=True)


def bench_similar(run, dataset, settings, options):
    table, index = dataset.table, dataset.index
    if options.model:
        index = get_or_build_model_index(
            run, dataset.shapes, model := run.resolve_auxiliary_model(options.model), None, settings
        )
    embedder = make_model_embedder(index, model, None) if options.model else make_image_embedder(index)
    train, rng = table.get_split_indices("train"), np.random.default_rng(0)
    searcher = ShapeRetriever(IndexSubset(index, train), embedder)
    for name, rows in {
        "upright": table.get_split_indices("test"),
        "in any pose": table.get_split_indices("test")[::3],
    }.items():
        is_correct = []
        for row in rows.tolist():
            shape = ShapeGeometry(index.read_points([row])[0], None)
            shape = shape if name == "upright" else shape.apply_rotation(sample_rotation_matrix(rng))
            first = searcher.compute_similarities(shape, index.moment_invariants[row], keep_size=False).argmax()
            is_correct.append(table.labels[train[first]] == table.labels[row])
        print(
            f"{len(rows):,} test shapes {name}: the first match has their class {np.mean(is_correct):.1%}", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=["suggest", "audit", "similar"])
    parser.add_argument("--model")
    parser.add_argument("--counts", type=int, nargs="+", default=[200], help="Labels for suggest.")
    options, settings = parser.parse_args(), SuggestSettings()
    run = StageRun(settings, StageInputs.from_arguments(Store(), options.data))
    dataset = IndexedDataset.open(run, settings)
    for part in options.parts:
        globals()[f"bench_{part}"](run, dataset, settings, options)


if __name__ == "__main__":
    main()
