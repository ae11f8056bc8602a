import numpy as np
import pytest

from v2gcli.datasets.splits import compute_holdout_mask, merge_groups, sample_balanced_indices


def make_digests_and_labels(count, seed, classes=4):
    rng = np.random.default_rng(seed)
    return [rng.bytes(8).hex() for _ in range(count)], np.arange(count) % classes


@pytest.mark.parametrize("seed", range(5))
def test_holdout_is_stratified_and_stable_under_new_files(seed):
    digests, labels = make_digests_and_labels(2000, seed)
    holdout_mask = compute_holdout_mask(digests, labels, 0.2, "test")
    assert all(0.14 < holdout_mask[labels == label].mean() < 0.26 for label in range(4))
    np.testing.assert_array_equal(compute_holdout_mask(digests[:300], labels[:300], 0.2, "test"), holdout_mask[:300])


def test_duplicates_share_a_split_across_labels():
    digests, labels = make_digests_and_labels(100, 0)
    holdout_mask = compute_holdout_mask(digests * 2, np.concatenate([labels, labels[::-1]]), 0.3, "test")
    np.testing.assert_array_equal(holdout_mask[:100], holdout_mask[100:])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_tiny_classes_have_a_training_and_a_held_out_sample(size):
    digests, labels = make_digests_and_labels(40 * size, 1, classes=40)
    holdout_mask = np.bincount(labels, compute_holdout_mask(digests, labels, 0.2, "test"))
    assert (holdout_mask < size).all()
    assert (holdout_mask >= min(size - 1, 1)).all()


def test_groups_are_joined_through_any_column():
    groups = merge_groups(np.array([0, 0, 1, 2, 3]), ["a", "b", "b", "c", "d"], ["v", "w", "x", "y", "y"])
    assert groups.tolist() == [0, 0, 0, 1, 1]


def test_sample_is_balanced_seeded_and_nested():
    digests, _ = make_digests_and_labels(105, 2)
    labels = np.repeat([0, 1, 2], [70, 30, 5])
    sample_indices = sample_balanced_indices(digests, labels, 45, seed=0)
    assert np.bincount(labels[sample_indices]).tolist() == [20, 20, 5]
    assert set(sample_balanced_indices(digests, labels, 12, seed=0)) < set(sample_indices)
    assert set(sample_balanced_indices(digests, labels, 45, seed=1)) != set(sample_indices)
