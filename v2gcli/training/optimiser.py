"""A recipe's optimiser and learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from v2gcli.config.recipe_values import TrainConfig


def build_optimiser(
    module: nn.Module, train_config: TrainConfig, get_learning_rate_factor: Callable[[str], float]
) -> torch.optim.Optimizer:
    """A group's `peak` is `learning_rate` times `get_learning_rate_factor` of its parameters' names.

    On CUDA the learning rates are device tensors, so that a captured step reads their current values.
    """
    grouped = defaultdict(list)
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            has_decay = train_config.optimizer != "adamw" or parameter.ndim > 1
            grouped[get_learning_rate_factor(name), has_decay].append(parameter)
    groups: list[dict[str, Any]] = [
        {
            "params": parameters,
            "peak": train_config.learning_rate * factor,
            "weight_decay": train_config.weight_decay * has_decay,
        }
        for (factor, has_decay), parameters in grouped.items()
    ]
    device = next(module.parameters()).device
    if device.type == "cuda":
        groups = [group | {"lr": torch.zeros((), device=device)} for group in groups]
    if train_config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, fused=True)
    adam = torch.optim.AdamW if train_config.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, fused=True, capturable=device.type == "cuda")


def set_learning_rates(optimiser: torch.optim.Optimizer, fraction: float) -> None:
    """Set each group's learning rate to `fraction` of its `peak`."""
    for group in optimiser.param_groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(group["peak"] * fraction)
        else:
            group["lr"] = group["peak"] * fraction


def compute_schedule_factor(train_config: TrainConfig, epoch: float) -> float:
    """Return the learning rate at the fractional `epoch`, as a fraction of its peak."""
    completed_fraction = epoch / train_config.epochs
    if completed_fraction < train_config.warmup:
        return completed_fraction / train_config.warmup
    if train_config.schedule == "step":
        return 0.7 ** (epoch // 10)
    if train_config.schedule == "flat":
        return 1.0
    decay = (1 - math.cos(math.pi * (completed_fraction - train_config.warmup) / (1 - train_config.warmup))) / 2
    return 1 - (1 - train_config.final_rate) * decay
