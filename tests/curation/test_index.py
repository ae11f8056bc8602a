import shutil

import numpy as np
import pytest

import v2gcli
from tests.inference.commands import use_onnx_backend
from v2gcli.config.recipes import PROBE_BACKBONE
from v2gcli.curation import index_builder
from v2gcli.curation.index import EmbeddingIndex, make_image_embedder
from v2gcli.geometry.stored_meshes import load_meshes
from v2gcli.store.shapes import MESH_COLUMN
from v2gcli.store.store import Store


@pytest.mark.slow
def test_onnx_query_embeddings_equal_the_indexed_ones(tiny, store, tmp_path, monkeypatch):
    import timm
    from safetensors.torch import save_file

    from v2gcli.models.torch_utils import use_seed

    with use_seed(0):
        save_file(timm.create_model(PROBE_BACKBONE).state_dict(), weights := tmp_path / "backbone.safetensors")
    shapes = v2gcli.import_shapes(tiny.data_directory / "chair", points=128)
    v2gcli.similar(shapes, next(tiny.data_directory.rglob("*.off")), weights=weights, precision="float32")
    (artifact,) = Store(store).list_artifacts("index")
    index = EmbeddingIndex(artifact, shapes)
    use_onnx_backend(monkeypatch)
    make_image_embedder(index)
    monkeypatch.setattr(index_builder, "ImageEmbedder", None)
    embeddings = np.stack(list(map(make_image_embedder(index), index.read_geometries([0, 1]))))
    assert np.abs(embeddings - index.embeddings[:2]).max() < 0.02 < 0.2 < np.abs(embeddings[0] - embeddings[1]).max()


def test_missing_mesh_file_is_not_read_as_a_cloud(tiny, tmp_path):
    directory = shutil.copytree(tiny.shapes.path, tmp_path / "shapes")
    (directory / MESH_COLUMN.get_row_path(1)).unlink()
    with pytest.raises(v2gcli.InputError, match=f"{MESH_COLUMN.get_row_path(1)} is missing"):
        load_meshes(directory, [0, 1])
