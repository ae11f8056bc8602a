import numpy as np
import pytest
import torch

from v2gcli.ops.cpu import matmul


@pytest.fixture(params=["AVX2", "AVX512", "DEFAULT"])
def cpu_capability(request, monkeypatch):
    """Select each kernel in turn. All of them are correct on any processor."""
    monkeypatch.setattr(matmul, "CPU_CAPABILITY", request.param)


@pytest.mark.parametrize(("channel_count", "dtype"), [(3, torch.float32), (16, torch.bfloat16)])
def test_autocast_keeps_coordinates_in_float32(channel_count, dtype):
    features, weight = torch.randn(2, 9, channel_count), torch.randn(5, channel_count)
    with torch.autocast("cpu", torch.bfloat16):
        output = matmul.linear(features, weight)
        assert matmul.compute_batched_matmul(features, weight.T.bfloat16()[None]).dtype == dtype
    torch.testing.assert_close(output, features.to(dtype) @ weight.T.to(dtype))


def test_packed_matmul_propagates_nan(cpu_capability):
    features, out = torch.randn(200, 64).relu().numpy(), np.empty((200, 64), np.float32)
    features[7, 3] = np.nan
    matmul.PackedMatmul(torch.randn(64, 64).numpy(), True)(features, out)
    assert np.flatnonzero(np.isnan(out).all(1)).tolist() == [7]


@pytest.mark.parametrize(("depth", "width"), [(64, 128), (192, 128), (64, 48)])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("count", [1, 5, 6, 7, 129])
def test_packed_matmul_writes_only_its_output_rows(cpu_capability, sparse, count, depth, width):
    rows, matrix = torch.randn(count, depth).relu().numpy(), torch.randn(depth, width).numpy()
    out = np.full((count + 2, width), np.nan, np.float32)
    matmul.PackedMatmul(matrix, sparse)(rows, out[1:-1])
    np.testing.assert_allclose(out[1:-1], rows @ matrix, atol=1e-4)
    assert np.isnan(out[[0, -1]]).all()


@pytest.mark.parametrize("upper", [True, False])
def test_transposed_matmul_accumulates(cpu_capability, upper):
    rows, out = torch.randn(131, 128).relu().numpy(), np.ones((128, 128), np.float32)
    matmul.add_transposed_matmul(rows, rows, out, matmul.is_sparse_matmul_preferred(rows), upper=upper)
    valid_indices = np.triu_indices(128, 0 if upper else -128)
    np.testing.assert_allclose(out[valid_indices], 1 + (rows.T @ rows)[valid_indices], rtol=1e-5)


def test_mismatched_channel_count_is_rejected():
    with pytest.raises(ValueError, match="width 128"):
        matmul.PackedMatmul(np.ones((64, 64), np.float32), True)(*np.ones((2, 9, 128), np.float32))
