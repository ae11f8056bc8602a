"""A training step on the meta device, where reading a value back, or a shape that depends on one, is an error."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.ops.operator_counter import OperatorCounter
from tests.training.fakes import make_fake_training_set, make_student_wrapper
from v2gcli.config.recipe_values import DistillConfig, TrainConfig, UnlabelledConfig
from v2gcli.config.registry import STUDENTS
from v2gcli.store.workspace import Workspace
from v2gcli.training.data import convert_to_batch
from v2gcli.training.methods.vafp import VisibilityAwareProjection
from v2gcli.training.objectives import StudentObjective
from v2gcli.training.pseudo_labels import PseudoClassLoader
from v2gcli.training.runtime import Runtime
from v2gcli.training.trainer import Trainer

META = torch.device("meta")
MAX_OPERATORS = {"curvenet": 4500, "lean": 2000}
MAX_OPERATORS_WITH_SCANS = 2600


@pytest.mark.slow
@pytest.mark.parametrize(("student", "scans"), [*((name, False) for name in STUDENTS), ("lean", True)])
def test_a_step_transfers_only_its_indices_and_never_synchronises(student, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(Runtime, "autocast", lambda self: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    train_config = TrainConfig(batch_size=4, point_share=0.5, mirror=True, stretch=1.2, rotate="any", shift=0.1)
    train_config = replace(train_config, scans=4.0, principal_axes=True) if scans else train_config
    wrapper, dataset = make_student_wrapper(student), make_fake_training_set(4, 4)
    samples = convert_to_batch(dataset[np.arange(8)])
    method = VisibilityAwareProjection(DistillConfig(random_view=True), wrapper.network, samples)
    dataset.cache_on_device(META, 1 << 30)
    loader = PseudoClassLoader(dataset, train_config, UnlabelledConfig(rounds=1), wrapper, [method.prepare_batch])
    objective = StudentObjective(wrapper, train_config, method)
    trainer = Trainer(objective, loader, train_config, Runtime(META, "float32", 1), Workspace(tmp_path), 0, dict)
    batch = loader.load_batch(np.array([0, 1, 5, 7]), None, False)
    trainer.run_step(batch, 1.0, False)  # the optimiser makes its state
    with OperatorCounter(monkeypatch) as counter:
        trainer.run_step(batch, 1.0, False)
    assert counter.device_copies == [("cpu", (4,))]
    assert 100 < counter.operator_count < (MAX_OPERATORS_WITH_SCANS if scans else MAX_OPERATORS.get(student, 1200))
