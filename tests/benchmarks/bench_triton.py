"""Time each Triton kernel, with its backward pass, against the plain-torch operator, at the students' sizes.

Under bfloat16 autocast, and replayed as a CUDA graph, as in training.
On the CPU this is only a dry run, under Triton's interpreter.
"""

import os
import sys
import traceback

import torch

from tests.benchmarks.steps import build_step_parser, measure_minimum_seconds, prepare_benchmark
from v2gcli.ops.backend import use_reference_backend, use_triton
from v2gcli.ops.layers import LinearBatchNormActivation
from v2gcli.ops.neighbours import ball_query, find_nearest_neighbours, sample_farthest_points
from v2gcli.ops.pooling import embed_and_max_pool, pool_differences, pool_neighbours
from v2gcli.training.cuda_graph import CapturedStep

# Near ties may fall either way, and bfloat16 rounds, so a few values may differ.
MIN_AGREEMENT = 0.99


def build_cases(points, visible):
    """Return (operator name, use case, callable) triples."""
    batch, size, _ = points.shape
    half, quarter = points[:, : size // 2], points[:, : size // 4]
    features = torch.randn(batch, size, 128, device=points.device, requires_grad=True)
    graph = torch.randint(size // 4, (batch, size, 20), device=points.device)
    layer = LinearBatchNormActivation(128, size).to(points.device)
    return [
        ("sample_farthest_points", "lean", lambda: sample_farthest_points(points, size // 4)),
        ("find_nearest_neighbours", "lean", lambda: find_nearest_neighbours(quarter, points, 12)),
        ("find_nearest_neighbours", "dgcnn", lambda: find_nearest_neighbours(features, features, 20)),
        ("ball_query", "pointnet2", lambda: ball_query(points, half, 0.2, 32)),
        ("pool_neighbours", "lean", lambda: pool_differences(features[:, : size // 4], graph[:, : size // 4, :12])),
        ("pool_neighbours", "dgcnn", lambda: pool_neighbours(features, graph)),
        ("embed_and_max_pool", "pointnet", lambda: embed_and_max_pool(features, layer)),
        ("embed_and_max_pool", "12 views", lambda: embed_and_max_pool(features, layer, visible)),
    ]


def measure_operator(call, backend, options):
    def run_operator():
        with backend(), torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            result = call()
        if result.requires_grad:
            result.backward(result.detach())
        return result.detach().float()

    if options.device == "cpu":
        return run_operator(), measure_minimum_seconds(run_operator, options)
    captured = CapturedStep(lambda _: {"result": run_operator()}, torch.device("cuda"))
    return run_operator(), measure_minimum_seconds(lambda: captured({}), options)


def main():
    options = build_step_parser(__doc__, None).parse_args()
    if options.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    print(f"{options.device}, batch {options.batch}, {options.points} points")
    print(f"{'operator':20}{'as in':11}{'torch ms':>9}{'Triton ms':>11}{'faster':>9}{'agree':>9}")
    failed = []
    for operator, use_case, call in build_cases(*prepare_benchmark(options)):
        try:
            (expected, reference_seconds), (actual, triton_seconds) = (
                measure_operator(call, backend, options) for backend in (use_reference_backend, use_triton)
            )
            tolerance = 0.0 if operator in ("sample_farthest_points", "find_nearest_neighbours", "ball_query") else 0.03
            agreement = torch.isclose(actual, expected, rtol=tolerance, atol=tolerance).float().mean().item()
            print(
                f"{operator:20}{use_case:11}{reference_seconds * 1e3:9.3f}{triton_seconds * 1e3:11.3f}"
                f"{reference_seconds / triton_seconds:8.2f}x{agreement:9.2%}"
            )
            failed += [f"{operator}, as in {use_case}"] * (agreement < MIN_AGREEMENT)
        except Exception:
            traceback.print_exc()
            failed.append(f"{operator}, as in {use_case}")
    sys.exit("\n".join(f"FAILED {name}" for name in failed) or 0)


if __name__ == "__main__":
    main()
