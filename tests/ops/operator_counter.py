"""Counting the operators that a step dispatches, each of which is a kernel launch on a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from v2gcli.ops import reference

MAX_OPERATORS_PER_SAMPLED_POINT = 6


class OperatorCounter(TorchDispatchMode):
    """Counts operators other than views, and lists copies between devices as (source device type, shape).

    Farthest-point sampling is a loop, so it is bounded per sampled point here and adds 1 to `operator_count`.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.operator_count, self.device_copies = 0, []
        sample_points = reference.sample_farthest_points_eagerly

        def sample_and_check_operator_count(points, count):
            initial_count = self.operator_count
            indices = sample_points(points, count)
            assert self.operator_count - initial_count <= MAX_OPERATORS_PER_SAMPLED_POINT * count
            self.operator_count = initial_count + 1
            return indices

        monkeypatch.setattr(reference, "sample_farthest_points_eagerly", sample_and_check_operator_count)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.operator_count += not operator.is_view
        if operator is torch.ops.aten._to_copy.default and args[0].device != result.device:
            self.device_copies.append((args[0].device.type, tuple(result.shape)))
        return result
