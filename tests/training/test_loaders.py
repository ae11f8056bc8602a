from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.training.fakes import make_fake_training_set, make_student_wrapper
from v2gcli.config.recipe_values import DistillConfig, TrainConfig, UnlabelledConfig
from v2gcli.training.data import convert_to_batch
from v2gcli.training.loaders import PointCloudLoader, PruningLoader
from v2gcli.training.methods.vafp import VisibilityAwareProjection
from v2gcli.training.optimiser import compute_schedule_factor
from v2gcli.training.pseudo_labels import PseudoClassLoader, SemiSupervisedLoader
from v2gcli.training.sampling import sample_batches, shard_batch
from v2gcli.training.tasks import build_soft_targets


def load_epoch(loader, epoch=0):
    rng, full_resolution = np.random.default_rng(epoch), loader.is_full_resolution(epoch)
    batches = sample_batches(loader.build_samplers(epoch), loader.get_step_count(epoch), rng)
    return [
        loader.augment_batch(loader.load_batch(indices, rng, full_resolution), full_resolution) for indices in batches
    ]


@pytest.mark.parametrize("size", [2, 3, 16])
def test_an_epoch_has_every_shape_in_batches_of_one_size(size):
    for count in range(2, 40):
        batches = [
            batch["indices"].tolist()
            for batch in load_epoch(
                PointCloudLoader(make_fake_training_set(count, points=4), TrainConfig(batch_size=size))
            )
        ]
        assert {index for batch in batches for index in batch} == set(range(count))
        assert {len(set(batch)) for batch in batches} == {min(size, count)}
        assert len(batches) * min(size, count) < count + size


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_shards_have_equal_sizes_and_cover_the_batch(processes):
    for count in range(2, 12):
        shards = [shard_batch(np.arange(count), rank, processes) for rank in range(processes)]
        assert len({len(shard) for shard in shards}) == 1
        assert len(shards[0]) >= 2
        assert set(np.concatenate(shards)) == set(range(count))


def test_masks_parts_and_descriptors_follow_subsampled_points_and_the_random_view():
    dataset, divisors = make_fake_training_set(96), set()
    method = VisibilityAwareProjection(
        DistillConfig(random_view=True), make_student_wrapper().network, convert_to_batch(dataset[np.arange(4)])
    )
    loader = PointCloudLoader(dataset, TrainConfig(point_share=0.5, epochs=10, batch_size=4), [method.prepare_batch])
    torch.manual_seed(0)
    for batch in load_epoch(loader):
        assert batch["visible"].shape == (4, 1, 512)
        assert torch.equal(batch["visible"][:, 0], batch["points"][:, :, 0] % batch["view_descriptors"][:, 0] == 0)
        assert torch.equal(batch["parts"], batch["points"][:, :, 0].long())
        divisors.add(int(batch["view_descriptors"][0]))
    assert divisors == {2, 3, 5}
    assert load_epoch(loader, 9)[0]["points"].shape[1] == 1024


def test_unlabelled_samples_fill_batch_slots_without_adding_steps():
    loader = SemiSupervisedLoader(
        make_fake_training_set(32, 100), TrainConfig(batch_size=8), UnlabelledConfig(unlabelled_share=0.75), None
    )
    batches = load_epoch(loader)
    assert [batch["labels"].tolist() for batch in batches] == [[1, 1, -1, -1, -1, -1, -1, -1]] * 4
    assert len({int(index) for batch in batches for index in batch["points"][2:, 0, 1]}) == 24


def test_pseudo_labels_start_after_the_labelled_phase_and_match_their_samples():
    config = UnlabelledConfig(rounds=2, labelled_phase=0.4)
    loader = PseudoClassLoader(
        make_fake_training_set(8, 30),
        TrainConfig(batch_size=8, epochs=10),
        config,
        make_student_wrapper(classes="abcde"),
    )
    assert loader.restart_epochs == (4, 7)
    assert build_soft_targets(load_epoch(loader, 3)[0], 5).tolist() == [[0, 1, 0, 0, 0]] * 8
    classes = (torch.arange(30)[:, None] + torch.arange(4)) % 5
    loader.top_classes[8:], loader.top_scores[8:], loader.pool_chances[10:] = classes, torch.tensor([0.7, 0.3, 0, 0]), 0
    (batch,) = load_epoch(loader, 4)
    sample_indices = batch["points"][4:, 0, 1].long()
    assert build_soft_targets(batch, 5).argmax(1).tolist() == [1] * 4 + (sample_indices % 5).tolist()
    assert sample_indices.max() < 10


def test_device_cached_batches_equal_those_read_from_disk():
    on_disk, cached, too_large = (make_fake_training_set(20, 30) for _ in range(3))
    cached.cache_on_device(torch.device("cpu"), 1 << 30)
    too_large.cache_on_device(torch.device("cpu"), 1 << 10)
    indices = np.array([49, 3, 20, 19, 3])
    assert cached.load_batch(indices).keys() == {"indices"} < too_large.load_batch(indices).keys()
    torch.testing.assert_close(cached.add_cached_columns(cached.load_batch(indices)), on_disk.load_batch(indices))


def test_pruning_follows_algorithm_2():
    loader = PruningLoader(make_fake_training_set(100), TrainConfig(), keep_ratio=0.7, min_size=40)
    assert [loader.get_dataset_size(epoch) for epoch in range(5)] == [100, 70, 49, 40, 40]
    loader.retain_top_samples(np.arange(100), 70)
    loader.retain_top_samples(-np.arange(70), 49)
    assert {int(index) for batch in load_epoch(loader, 2) for index in batch["indices"]} == set(range(30, 79))


def test_cosine_and_step_schedules_have_the_expected_factors():
    cosine = TrainConfig(epochs=100, warmup=0.1)
    assert [compute_schedule_factor(cosine, epoch) for epoch in (5, 10, 55, 100)] == pytest.approx(
        [0.5, 1, 0.505, 0.01]
    )
    stepped = replace(cosine, schedule="step", warmup=0.0)
    assert [compute_schedule_factor(stepped, epoch) for epoch in (9.9, 10, 25)] == pytest.approx([1, 0.7, 0.49])
