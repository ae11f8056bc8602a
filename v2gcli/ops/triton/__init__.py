"""Operators as Triton kernels, for CUDA. Only those named in `backend.GPU_VALIDATED_OPERATORS` are used by default."""

from v2gcli.ops.triton.embed_pool import embed_and_max_pool
from v2gcli.ops.triton.pooling import pool_neighbours
from v2gcli.ops.triton.search import ball_query, find_nearest_neighbours, sample_farthest_points

__all__ = ["ball_query", "embed_and_max_pool", "find_nearest_neighbours", "pool_neighbours", "sample_farthest_points"]
