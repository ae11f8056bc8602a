import pytest
import torch
from torch.nn import functional

from v2gcli.transforms import scan_simulation


@pytest.fixture
def spheres():
    """Unit spheres, whose part labels and masks encode each point's index."""
    torch.manual_seed(0)
    indices = torch.arange(1024).expand(8, -1)
    points = functional.normalize(torch.randn(8, 1024, 3), dim=2)
    visible = torch.stack([indices % 2 == 0, indices % 3 == 0], 1)
    return {"points": points, "radii": torch.full((8,), 2.0), "parts": indices, "visible": visible}


def test_occlusion_keeps_the_hemisphere_facing_an_elevated_camera(spheres):
    points = scan_simulation.apply_occlusion(spheres)["points"]
    view_directions = functional.normalize(points.mean(1))
    heights = (points * view_directions[:, None]).sum(2)
    assert heights.quantile(0.02, 1).min() > -0.3
    assert (heights < 0.4).float().mean() > 0.15
    assert view_directions[:, 2].min() > -0.2


@pytest.mark.parametrize("corrupt", [scan_simulation.apply_occlusion, scan_simulation.apply_point_dropout])
def test_new_points_lie_near_the_surface_and_carry_their_neighbours_labels(spheres, corrupt):
    corrupted = corrupt(spheres)
    source_points = spheres["points"].gather(1, corrupted["parts"][..., None].expand(-1, -1, 3))
    assert (corrupted["points"] - source_points).norm(dim=2).quantile(0.99) < 0.4
    assert corrupted["points"].norm(dim=2).min() > 0.85
    assert torch.equal(corrupted["visible"][:, 1], corrupted["parts"] % 3 == 0)
    assert all(len(sample.unique()) < 700 for sample in corrupted["parts"])
    assert all(len(sample.unique(dim=0)) > 1000 for sample in corrupted["points"])


def test_only_count_samples_change_and_their_real_size_is_preserved(spheres):
    corrupted = scan_simulation.corrupt_random_samples(spheres, scan_simulation.apply_occlusion, 3)
    changed = (corrupted["points"] != spheres["points"]).any(2).any(1)
    assert changed.sum() == 3
    assert torch.equal(corrupted["radii"][~changed], spheres["radii"][~changed])
    torch.testing.assert_close(corrupted["points"][changed].norm(dim=2).amax(1), torch.ones(3))
    unnormalised = corrupted["points"][changed] * corrupted["radii"][changed, None, None]
    assert torch.cdist(unnormalised, unnormalised).amax((1, 2)).tolist() == pytest.approx([4] * 3, abs=0.1)


def test_jitter_outliers_and_tilt_have_the_expected_magnitudes(spheres):
    displacements = {
        corruption: (corruption(spheres)["points"] - spheres["points"]).norm(dim=2)
        for corruption in (scan_simulation.add_jitter, scan_simulation.add_outliers, scan_simulation.apply_random_tilt)
    }
    assert 0.02 < displacements[scan_simulation.add_jitter].mean(1).max() < 0.07
    assert 0 < (displacements[scan_simulation.add_outliers] > 0).float().mean() < 0.01
    assert 0.2 < displacements[scan_simulation.apply_random_tilt].max() < 0.49
