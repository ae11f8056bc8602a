"""Pooling over a cloud, over each view's visible points, and over each point's neighbours.

The gradient of a maximum goes to one element: in a tie, the first.
"""

import torch
from torch import Tensor, nn

from v2gcli.errors import InputError
from v2gcli.ops.backend import dispatch_operator
from v2gcli.ops.layers import LinearBatchNormActivation


def pool_visible(features: Tensor, visible: Tensor) -> Tensor:
    """Max-pool each view's visible anchors (MV-V2GD, Eq. 5).

    Args:
        features: (batch, anchors, channels).
        visible: (batch, views, anchors), boolean.

    Returns:
        (batch, views, channels) in at least float32; zero for a view with no visible anchor.
    """
    check_visibility_masks(features, visible)
    return dispatch_operator("pool_visible", features, visible)


def pool_cloud_and_views(features: Tensor, visible: Tensor | None) -> Tensor:
    """Return (batch, 1 + views, channels): the maximum over all anchors, followed by `pool_visible`."""
    if visible is not None:
        check_visibility_masks(features, visible)
    return dispatch_operator("pool_cloud_and_views", features, visible)


def pool_neighbours(features: Tensor, neighbours: Tensor) -> Tensor:
    """Max-pool (batch, points, channels) over (batch, centres, k) indices, giving (batch, centres, channels)."""
    return dispatch_operator("pool_neighbours", features, neighbours, False)


def pool_differences(features: Tensor, neighbours: Tensor) -> Tensor:
    """Like `pool_neighbours`, for x_j - x_i (DeLA's local aggregation). The centres i are a prefix of the points."""
    return dispatch_operator("pool_neighbours", features, neighbours, True)


def sum_neighbours(features: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    """Like `pool_neighbours`, but a sum weighted by (batch, centres, k) `weights`."""
    return dispatch_operator("sum_neighbours", features, neighbours, weights)


def check_visibility_masks(features: Tensor, visible: Tensor) -> None:
    """Raise InputError unless `visible` matches (batch, points, channels) `features`. Kernels do not check bounds."""
    if visible.dtype != torch.bool or visible.dim() != 3 or visible.shape[::2] != features.shape[:2]:
        raise InputError(
            f"Visibility masks must be booleans of shape ({features.shape[0]}, views, {features.shape[1]}), "
            f"not {visible.dtype} of shape {tuple(visible.shape)}."
        )


def build_cloud_and_view_masks(features: Tensor, visible: Tensor | None) -> Tensor:
    """Return (batch, 1 + views, anchors): an all-True mask, followed by `visible`."""
    cloud_mask = features.new_ones((features.shape[0], 1, features.shape[1]), dtype=torch.bool)
    return cloud_mask if visible is None else torch.cat([cloud_mask, visible], 1)


def embed_and_max_pool(
    features: Tensor, layer: LinearBatchNormActivation | nn.Linear, visible: Tensor | None = None
) -> Tensor:
    """Compute `pool_cloud_and_views(layer(features), visible)`. Back ends fuse the two to save memory.

    Args:
        features: (batch, points, in_channels).
        visible: (batch, views, points), boolean.

    Returns:
        (batch, 1 + views, out_channels) in at least float32; zero for a view with no visible point.
    """
    return dispatch_operator("embed_and_max_pool", features, layer, visible)


def embed_and_mean_pool(
    features: Tensor, layer: LinearBatchNormActivation, visible: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the result of `embed_and_max_pool`, and the (batch, out_channels) mean of layer(features) over points."""
    return dispatch_operator("embed_and_mean_pool", features, layer, visible)
