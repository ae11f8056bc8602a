"""The batch of point clouds that loaders, transforms and students exchange."""

from torch import Tensor

# Named tensors whose axis 0 is the sample. "points" is always present, with shape (batch, points, 3).
PointBatch = dict[str, Tensor]

# The per-point entries of a PointBatch, each with the index of its point axis. A transform that selects or reorders
# points applies the same indices to all of them.
POINT_AXES = {"points": 1, "parts": 1, "instances": 1, "point_descriptors": 1, "visible": 2}
