import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import zarr

from v2gcli import V2GError
from v2gcli.config.recipe_values import TrainConfig
from v2gcli.store import arrays
from v2gcli.store.arrays import RowReader, ViewReader
from v2gcli.training.data import RecordReader
from v2gcli.training.loaders import MultiViewImageLoader


@pytest.mark.parametrize("row_shape", [(5, 3), (2, 8, 8, 3), ()])
@pytest.mark.parametrize("by_row", [False, True])
def test_random_row_reads_match_zarr(tmp_path, by_row, row_shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(75, *row_shape)).astype(np.float32)
    if by_row:
        arrays.create_row_file_array(tmp_path, "values", values.shape, values.dtype)
        for row, row_values in enumerate(values):
            (tmp_path / arrays.get_row_file_path("values", row, row_values.ndim)).write_bytes(
                arrays.compress_bytes(row_values.tobytes())
            )
    else:
        arrays.create_array(tmp_path, "values", values.shape, values.dtype)
        for rows in arrays.split_into_blocks(len(values)):
            arrays.write_block(tmp_path, "values", rows, values[rows.start : rows.stop])
    np.testing.assert_array_equal(zarr.open(tmp_path / "arrays.zarr", mode="r")["values"][:], values)
    sample_indices = rng.integers(75, size=40)
    for reader in (RowReader(tmp_path, "values"), pickle.loads(pickle.dumps(RowReader(tmp_path, "values")))):
        np.testing.assert_array_equal(reader[sample_indices], values[sample_indices])


def test_zero_block_is_distinguished_from_unwritten_block(tmp_path):
    arrays.create_array(tmp_path, "values", (40, 2), np.uint8)
    first, second = arrays.split_into_blocks(40)
    arrays.write_block(tmp_path, "values", first, np.zeros((32, 2), np.uint8))
    with pytest.raises(V2GError, match="shapes from 32 of values were never written"):
        arrays.require_arrays_written(tmp_path, ["values"])
    arrays.write_block(tmp_path, "values", second, np.zeros((8, 2), np.uint8))
    assert arrays.find_unwritten_blocks(tmp_path, "values") == []


@pytest.mark.parametrize("reads_per_shape", [1, 20])
def test_view_reader_matches_full_rows(tiny, reads_per_shape):
    rng, stored = np.random.default_rng(0), arrays.open_array(tiny.views.path, "pictures")[:]
    reader = ViewReader(RowReader(tiny.views.path, "pictures"), reads_per_shape)
    batches = [(rng.integers(len(stored), size=8), rng.integers(4, size=(8, 1 + step % 4))) for step in range(40)]
    with ThreadPoolExecutor(3) as pool:
        for (rows, views), actual in zip(
            batches, pool.map(lambda batch: reader.read_views(*batch), batches), strict=True
        ):
            assert np.array_equal(actual, stored[rows[:, None], views])


def test_image_loader_decodes_only_the_requested_views(tiny):
    records = RecordReader(tiny.shapes.path, {name: (tiny.views.path, name) for name in ("pictures", "parts")})
    rows, decoded = np.arange(6), []
    loader = MultiViewImageLoader(records, rows, TrainConfig(epochs=20), views_per_step=1, pools_views=False)
    loader.load_batch(rows, np.random.default_rng(0), False)
    decompress = arrays.decompress_bytes
    with patch.object(arrays, "decompress_bytes", lambda data: decoded.append(decompress(data)) or decoded[-1]):
        batch = loader.load_batch(rows, np.random.default_rng(1), False)
    assert sum(map(len, decoded)) == batch["pictures"].nbytes + batch["parts"].nbytes
    assert records[rows]["pictures"].shape[1] == 4  # scoring shares the records, and needs every view
