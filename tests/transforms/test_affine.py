import math

import pytest
import torch

from v2gcli.config.recipe_values import TrainConfig
from v2gcli.transforms.affine import RandomPcaAlignment, RandomScale, RandomTranslation, warp_images
from v2gcli.transforms.registry import build_transforms


def apply_transforms(points, **values):
    batch = {"points": points}
    for transform in build_transforms(TrainConfig(**values)):
        batch = transform(batch)
    return batch["points"]


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def test_transforms_are_off_at_their_defaults():
    assert build_transforms(TrainConfig()) == []


def test_recipe_values_parameterise_their_transforms_in_order():
    transforms = build_transforms(TrainConfig(shift=0.1, stretch=1.2))
    assert transforms == [RandomScale(max_factor=1.2), RandomTranslation(max_offset=0.1)]


def test_pca_alignment_randomises_the_ambiguous_axes_and_signs():
    angles = torch.linspace(0, 2 * math.pi, 257)[:-1]
    ring = torch.stack([0.2 * angles.cos(), 0.2 * angles.sin(), torch.arange(256) % 2 - 0.5], 1)
    first_points = RandomPcaAlignment()({"points": ring.expand(200, -1, -1)})["points"][:, 0]
    assert first_points[:, 0].abs().min() > 0.45
    assert 70 < (first_points[:, 0] > 0).sum() < 130
    assert torch.histc(first_points[:, 1].atan2(first_points[:, 2]), 8, -math.pi, math.pi).min() > 8


@pytest.mark.parametrize("rotate", ["up", "any"])
def test_rotations_are_proper_and_uniform(rotate):
    matrices = apply_transforms(torch.eye(3).expand(2000, 3, 3), rotate=rotate)
    torch.testing.assert_close(matrices @ matrices.mT, torch.eye(3).expand(2000, 3, 3))
    torch.testing.assert_close(matrices.det(), torch.ones(2000))
    torch.testing.assert_close(
        matrices.mean(0), torch.diag(torch.tensor([0, 0, float(rotate == "up")])), atol=0.05, rtol=0
    )


def test_scale_translation_and_flip_cover_their_ranges():
    ones = torch.ones(500, 2, 3)
    for values, low, high in (({"stretch": 2.0}, 0.5, 2), ({"shift": 0.25}, 0.75, 1.25)):
        points = apply_transforms(ones, **values)
        assert (float(points.min()), float(points.max())) == pytest.approx((low, high), abs=0.01)
        assert torch.equal(points[:, 0], points[:, 1])
    assert apply_transforms(ones, mirror=True)[:, 0].unique(dim=0).tolist() == [[-1, 1, 1], [1, 1, 1]]


def test_images_are_flipped_together_with_their_part_labels():
    parts = torch.arange(8, dtype=torch.uint8).expand(10, 2, 8, 8)
    warped = warp_images({"pictures": parts[:, :, None].float(), "parts": parts}, TrainConfig(mirror=True))
    torch.testing.assert_close(warped["pictures"][:, :, 0], warped["parts"])
    assert warped["parts"].flatten(0, 2).unique(dim=0).tolist() == [list(range(8)), list(range(7, -1, -1))]
