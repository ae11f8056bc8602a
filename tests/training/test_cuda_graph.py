"""A step that is replayed as a CUDA graph must compute what the eager step does."""

import numpy as np
import pytest
import torch

from tests.training.fakes import make_student_wrapper
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.models.torch_utils import use_seed
from v2gcli.store.workspace import Workspace
from v2gcli.training.cuda_graph import WARMUP_STEPS, CapturedStep
from v2gcli.training.data import Subset, TrainingSet
from v2gcli.training.loaders import PointCloudLoader
from v2gcli.training.objectives import StudentObjective
from v2gcli.training.runtime import Runtime
from v2gcli.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
DEVICE = torch.device("cuda", 0)


class RandomRecords:
    def __getitem__(self, indices):
        points = np.random.default_rng(0).uniform(-1, 1, (64, 512, 3)).astype(np.float32)
        return {"points": points[indices], "labels": indices % 2, "radii": np.ones(len(indices), np.float32)}

    def read_columns(self, indices, *names):
        return self[indices]


def test_replays_follow_new_inputs_new_shapes_and_the_seed():
    call_count = 0

    def add_noise(batch):
        nonlocal call_count
        call_count += 1
        return {"sum": batch["values"].to(DEVICE) + torch.rand(batch["values"].shape, device=DEVICE)}

    captured = CapturedStep(add_noise, DEVICE)
    batches = [{"values": torch.full((size,), float(index))} for size in (4, 7) for index in range(6)]
    outputs = []
    for step in (captured, add_noise):
        for seed, batch in enumerate(batches):
            with use_seed(seed, DEVICE):
                outputs.append(step(batch)["sum"].tolist())
    assert outputs[: len(batches)] == outputs[len(batches) :]
    assert call_count == 2 * (WARMUP_STEPS + 1) + len(batches)


def compute_weight_change(student, optimizer, is_captured, directory):
    """The learning rate is zero until the last step, a replay, so that rounding differences cannot accumulate."""
    train_config = TrainConfig(batch_size=16, optimizer=optimizer, stretch=1.2, scans=1.0, shift=0.1)
    wrapper, dataset = make_student_wrapper(student), TrainingSet(Subset(RandomRecords(), np.arange(64)))
    dataset.cache_on_device(DEVICE, 1 << 30)
    objective, loader = StudentObjective(wrapper, train_config), PointCloudLoader(dataset, train_config)
    objective.is_capturable = is_captured
    trainer = Trainer(
        objective.train(), loader, train_config, Runtime(DEVICE, "float32", 1), Workspace(directory), 0, dict
    )
    before = torch.nn.utils.parameters_to_vector(objective.parameters()).detach()
    for index, learning_rate_factor in enumerate([0.0] * (WARMUP_STEPS + 2) + [1.0]):
        with use_seed(index, DEVICE):
            trainer.run_step(loader.load_batch(np.arange(16) + 8 * index, None, True), learning_rate_factor, True)
    return torch.nn.utils.parameters_to_vector(objective.parameters()).detach() - before


@pytest.mark.parametrize(("student", "optimizer"), [("lean", "adamw"), ("lean", "sgd"), ("pointnet", "sgd")])
def test_a_captured_step_updates_the_weights_as_an_eager_one(student, optimizer, tmp_path):
    actual, expected = (compute_weight_change(student, optimizer, flag, tmp_path) for flag in (True, False))
    assert (actual - expected).norm() < 0.01 * expected.norm()
