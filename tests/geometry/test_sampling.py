from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

import v2gcli
from v2gcli.geometry.normalisation import preprocess_shape
from v2gcli.io.assembly import make_cloud
from v2gcli.store import arrays
from v2gcli.store.artifact import SamplingConfig
from v2gcli.store.model_config import StudentModelConfig

UPSAMPLING_CONFIG = SamplingConfig(points=512, upsamples=True)


def sample_sphere_points(count, seed=0):
    points = np.random.default_rng(seed).standard_normal((count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


@pytest.mark.parametrize("count", [60, 128, 400])
def test_a_sparse_cloud_gets_distinct_points_on_its_surface_in_any_order_or_padding(count):
    cloud = sample_sphere_points(count, count)
    normalised = preprocess_shape(make_cloud(cloud), UPSAMPLING_CONFIG)
    source_points = normalised.points * normalised.radius + normalised.centre
    assert len(np.unique(normalised.points, axis=0)) == 512
    assert np.median(np.linalg.norm(source_points, axis=1)) > 0.9
    assert np.median(np.linalg.norm(source_points - cloud[normalised.source_indices], axis=1)) < 1.5 * np.median(
        KDTree(cloud).query(source_points)[0]
    )
    padded = np.resize(np.random.default_rng(0).permutation(cloud), (512, 3))
    assert np.array_equal(preprocess_shape(make_cloud(padded), UPSAMPLING_CONFIG).points, normalised.points)


def test_a_full_cloud_and_an_earlier_models_clouds_keep_their_own_points():
    repeating_config = replace(UPSAMPLING_CONFIG, upsamples=False)
    full, sparse = make_cloud(sample_sphere_points(500)), make_cloud(sample_sphere_points(100))
    assert np.array_equal(
        preprocess_shape(full, UPSAMPLING_CONFIG).points, preprocess_shape(full, repeating_config).points
    )
    assert len(np.unique(preprocess_shape(sparse, repeating_config).points, axis=0)) == 100
    assert not SamplingConfig.from_attributes(
        StudentModelConfig(
            task="cls",
            classes=[],
            parts=[],
            student="pointnet",
            arguments={},
            segmentation=False,
            points=64,
            up="z",
            sampler="builtin",
        )
    ).upsamples


@pytest.mark.slow
def test_import_and_predict_upsample_a_sparse_file_alike(tiny, tmp_path):
    np.savetxt(file := tmp_path / "sparse.xyz", sample_sphere_points(40) * [1, 2, 3])
    points = arrays.open_array(v2gcli.import_shapes(file, points=128).path, "points")[0]
    model = v2gcli.load_model(tiny.model)
    assert len(np.unique(points, axis=0)) == 128
    np.testing.assert_allclose(model.embed(file), model.embed(points), atol=1e-3)
