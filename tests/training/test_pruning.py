import h5py
import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr

import v2gcli
from v2gcli.geometry.primitives import generate_manmade, generate_primitive_object
from v2gcli.geometry.sampling import sample_farthest_points
from v2gcli.models.pretrained import PACKAGED_SIZE, PACKAGED_STUDENT, PACKAGED_WEIGHTS
from v2gcli.models.students.registry import build_encoder
from v2gcli.models.torch_utils import load_weights
from v2gcli.store import arrays
from v2gcli.training import pruning


def build_reference_kernel(source, target):
    bandwidth = pdist(np.concatenate([source, target]), "sqeuclidean").mean()
    return lambda a, b: sum(np.exp(-cdist(a, b, "sqeuclidean") / (bandwidth * 2.0**power)) for power in range(-2, 3))


@pytest.mark.parametrize("seed", range(3))
def test_the_blocked_proxy_is_eq_9_and_ranks_as_leaving_each_out_does(seed, monkeypatch):
    monkeypatch.setattr(pruning, "_MMD_BLOCK_SIZE", 32)
    rng = np.random.default_rng(seed)
    source, target = (100 + rng.normal(shift, 1, (count, 5)).astype(np.float32) for shift, count in ((0, 90), (1, 40)))
    kernel = build_reference_kernel(source, target)
    proxy = pruning.compute_adaptivity_scores(source, target)
    np.testing.assert_allclose(proxy, kernel(source, target).mean(1) - kernel(source, source).sum(1) / 89, atol=1e-4)

    def compute_mmd(subset):
        return np.sqrt(
            kernel(subset, subset).mean() - 2 * kernel(subset, target).mean() + kernel(target, target).mean()
        )

    increases = [compute_mmd(np.delete(source, index, 0)) - compute_mmd(source) for index in range(len(source))]
    assert spearmanr(proxy, increases).statistic > 0.9999
    assert compute_mmd(source[np.argsort(-proxy)[:60]]) < compute_mmd(source[:60])
    np.testing.assert_array_equal(pruning.find_nearest_targets(source, target), cdist(source, target).argmin(1))


@torch.no_grad()
def embed_with_packaged_encoder(clouds):
    encoder = build_encoder(PACKAGED_STUDENT, {"size": PACKAGED_SIZE}).eval()
    load_weights(encoder, PACKAGED_WEIGHTS)
    return torch.cat([encoder(chunk).global_embedding for chunk in torch.from_numpy(clouds).split(32)]).numpy()


@pytest.mark.slow
def test_prune_ranks_unlabelled_shapes_with_the_packaged_encoder(tiny):
    pruned = v2gcli.prune(tiny.primitives, model="pretrained", target=tiny.shapes, keep=20, precision="float32")
    stored = arrays.open_array(pruned.get_parent("whole_features").path, "features")[:]
    expected = embed_with_packaged_encoder(arrays.open_array(tiny.primitives.path, "points")[:])
    np.testing.assert_allclose(stored, expected, atol=1e-3)


@pytest.mark.slow
def test_pruning_toward_modelnet40_keeps_manmade_assemblies_over_random_ones(real_data):
    count, seed, candidate_count = 64, 4242, 4096
    with h5py.File(real_data / "modelnet40_standard" / "ply_data_train0.h5") as file:
        y_up_clouds = np.random.default_rng(0).permutation(file["data"][:])[:count]
    objects = [generate_manmade(seed, index, count=candidate_count) for index in range(count)] + [
        generate_primitive_object(seed, index, count=candidate_count, leaves=(1, 6), ops=("union",))
        for index in range(count)
    ]
    # Both styles are evenly spaced, as the target is, so that their sampling does not separate them.
    source_clouds = [item.points[sample_farthest_points(item.points, 1024)] for item in objects]
    clouds = np.concatenate([source_clouds, y_up_clouds[:, :, [0, 2, 1]] * [1, -1, 1]], dtype=np.float32)
    clouds -= clouds.mean(1, keepdims=True)
    clouds /= np.linalg.norm(clouds, axis=2).max(1)[:, None, None]
    scores = pruning.compute_adaptivity_scores(*np.split(embed_with_packaged_encoder(clouds), [len(objects)]))
    assert np.mean(np.argsort(-scores)[:count] < count) > 0.8  # random pruning gives 0.5
