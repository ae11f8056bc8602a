import hashlib
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from v2gcli.datasets.demo import DEMO_VERSION, build_demo_index


@pytest.fixture(scope="module")
def samples():
    return [shape_ref.read() for shape_ref in build_demo_index().shape_refs]


def test_demo_has_eight_balanced_classes():
    dataset_index = build_demo_index()
    assert len(dataset_index.classes) == 8
    assert Counter((shape_ref.label, shape_ref.split) for shape_ref in dataset_index.shape_refs) == {
        (label, split): count for label in dataset_index.classes for split, count in (("train", 30), ("test", 10))
    }
    assert len({shape_ref.name for shape_ref in dataset_index.shape_refs}) == 320


def test_every_triangle_has_a_part_of_its_own_class(samples):
    dataset_index, train_parts = build_demo_index(), set()
    for shape_ref, sample in zip(dataset_index.shape_refs, samples, strict=True):
        assert np.isfinite(sample.shape.vertices).all()
        assert len(sample.parts) == len(sample.shape.faces)
        parts = {dataset_index.parts[part] for part in np.unique(sample.parts)}
        assert len(parts) >= 2
        assert {label for label, _ in parts} == {shape_ref.label}
        train_parts |= parts if shape_ref.split == "train" else set()
    assert train_parts == set(dataset_index.parts)


def test_shapes_are_distinct_and_repeatable(samples):
    assert len({sample.digest for sample in samples}) == len(samples)
    assert pickle.loads(pickle.dumps(build_demo_index().shape_refs[77].read))().digest == samples[77].digest


def test_changed_shapes_need_a_new_version(samples):
    summary = np.array([[len(sample.shape.faces), *np.ptp(sample.shape.vertices, axis=0) * 100] for sample in samples])
    assert (DEMO_VERSION, hashlib.sha256(summary.round().astype("<i8")).hexdigest()[:12]) == (1, "27a3896c1edf")


@pytest.mark.slow
def test_import_loads_no_heavy_library():
    script = "import sys, v2gcli.datasets.demo; print({'numba', 'trimesh', 'torch', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
