import numpy as np
import pytest

from tests.support import load_demo_samples
from v2gcli.curation import search
from v2gcli.geometry.frames import sample_rotation_matrix
from v2gcli.geometry.normalisation import sample_and_normalise


def sample_cloud(name, number, seed=0):
    shape = load_demo_samples(name)[0][number].shape
    return sample_and_normalise(shape.vertices, shape.faces, count=1024, up="z", seed=seed).points


@pytest.mark.parametrize("seed", range(5))
def test_a_resampled_rotated_cloud_is_matched_and_aligned(seed):
    rotation = sample_rotation_matrix(np.random.default_rng(seed)).astype(np.float32)
    chairs = [sample_cloud("chair", number) for number in range(5)]
    rotated = sample_cloud("chair", seed, seed=1) @ rotation.T
    assert (
        np.argmax(
            [
                search.compute_harmonic_descriptor(chair) @ search.compute_harmonic_descriptor(rotated)
                for chair in chairs
            ]
        )
        == seed
    )
    assert search.compute_rotation_angle(search.align_point_clouds(rotated, chairs[seed])[0], rotation.T) < 8
