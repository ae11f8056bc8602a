"""Linear layers, batch normalisation and dropout, in the forms that back ends fuse.

An activation's `slope` is its gradient below zero: 0 is a ReLU, and 1 is no activation.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.ops.backend import disable_autocast, dispatch_operator


def linear(features: Tensor, weight: Tensor) -> Tensor:
    """features @ weight.T, for (..., in_channels) and (out_channels, in_channels)."""
    return dispatch_operator("linear", features, weight)


def linear_relu(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """relu(features @ weight.T + bias), for (..., in_channels), (out_channels, in_channels) and (out_channels,)."""
    return dispatch_operator("linear_relu", features, weight, bias)


def compute_batched_matmul(features: Tensor, matrices: Tensor) -> Tensor:
    """features @ matrices, for (batch, points, in_channels) and (batch, in_channels, out_channels)."""
    return dispatch_operator("compute_batched_matmul", features, matrices)


def apply_batch_norm(values: Tensor, norm: nn.BatchNorm1d, slope: float, *, bias: Tensor | None = None) -> Tensor:
    """leaky_relu(norm(values + bias), slope), for (..., channels) `values` and a (channels,) `bias`."""
    return dispatch_operator("apply_batch_norm", values, norm, slope, bias)


def add_batch_norm_residual(
    values: Tensor, norm: nn.BatchNorm1d, residual: Tensor, gates: Tensor | None = None
) -> Tensor:
    """Compute residual + gates * norm(values).

    Args:
        values, residual: (batch, points, channels).
        gates: (batch,) drop-path scales, which get no gradient. None is all ones.
    """
    return dispatch_operator("add_batch_norm_residual", values, norm, residual, gates)


def apply_leaky_relu(values: Tensor, slope: float) -> Tensor:
    if slope == 1:
        return values
    return functional.leaky_relu(values, slope) if slope else functional.relu(values)


def compute_running_affine(norm: nn.BatchNorm1d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the (channels,) scale and shift such that norm(x + bias) = x * scale + shift in evaluation mode."""
    return _compute_scale_and_shift(norm, *get_running_moments(norm, bias))


def compute_batch_affine(
    norm: nn.BatchNorm1d, bias: Tensor | None, mean: Tensor, variance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Like `compute_running_affine` in training mode, given the `mean` and `variance` of `count` values x.

    Updates the running statistics.
    """
    update_running_statistics(norm, bias, mean, variance, count)
    # The bias cancels, but DistributedDataParallel waits for its gradient of zero.
    return _compute_scale_and_shift(norm, mean if bias is None else mean + 0 * bias, variance)


def compute_linear_output_affine(
    norm: nn.BatchNorm1d, linear: nn.Linear, mean: Tensor, covariance: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Like `compute_batch_affine` for the output of `linear`, given the `mean` and `covariance` of its input."""
    with disable_autocast(mean):
        variance = (linear.weight @ covariance * linear.weight).sum(1).clamp(min=0)
        return compute_batch_affine(norm, linear.bias, linear.weight @ mean, variance, count)


def get_running_moments(norm: nn.BatchNorm1d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the running mean and variance of x, where the input of `norm` is x + bias."""
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean if bias is None else norm.running_mean - bias, norm.running_var


@torch.no_grad()
def update_running_statistics(
    norm: nn.BatchNorm1d, bias: Tensor | None, mean: Tensor, variance: Tensor, count: int
) -> None:
    """Update the running statistics, as norm(x + bias) would for `count` values x with these moments."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    if count < 2:
        raise ValueError("Batch normalisation needs more than one value per channel in training")
    norm.num_batches_tracked.add_(1)
    momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean if bias is None else mean + bias, momentum)
    norm.running_var.lerp_(variance * (count / (count - 1)), momentum)


def _compute_scale_and_shift(norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    scale = norm.weight * torch.rsqrt(variance + norm.eps)
    return scale, norm.bias - mean * scale


class LinearBatchNormActivation(nn.Module):
    """A linear map of the last axis, batch normalisation over all other axes, and a leaky ReLU.

    Args:
        slope: the activation's negative slope; 0 is a ReLU, and 1 is no activation.
        bias: add a bias. Normalisation cancels it, but some published networks have one.
    """

    def __init__(self, in_channels: int, out_channels: int, *, slope: float = 0.0, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(in_channels, out_channels, bias=bias)
        self.norm = nn.BatchNorm1d(out_channels)
        self.slope = slope

    def forward(self, features: Tensor) -> Tensor:
        """(..., in_channels) to (..., out_channels)."""
        return apply_batch_norm(linear(features, self.linear.weight), self.norm, self.slope, bias=self.linear.bias)


class HalfDropout(nn.Module):
    """nn.Dropout(0.5), which needs only one random bit per element."""

    def forward(self, features: Tensor) -> Tensor:
        return dispatch_operator("apply_half_dropout", features) if self.training else features
