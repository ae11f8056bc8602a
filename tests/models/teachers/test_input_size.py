"""Backbones that support only some image sizes."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone, choose_input_size


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("test_resnet", 50, 50),
        ("test_vit", 48, 48),
        ("maxvit_pico_rw_256", 64, 64),
        ("maxvit_pico_rw_256", 112, 256),  # the attention window must divide each feature map
        ("resmlp_12_224", 112, 224),  # it runs at 112, but its weights do not fit
    ],
)
def test_the_native_size_is_used_only_where_required(name, size, expected):
    assert choose_input_size(name, size, {"num_classes": 0}) == expected


@pytest.mark.slow
@pytest.mark.parametrize("backbone_class", [Backbone, FeaturePyramidBackbone])
def test_a_fixed_size_network_loads_weights_and_reads_smaller_images(backbone_class, tmp_path):
    save_file(timm.create_model("levit_128s").state_dict(), tmp_path / "levit.safetensors")
    backbone = backbone_class("levit_128s", 112, tmp_path / "levit.safetensors").eval()
    restored = backbone_class("levit_128s", 224, None).eval()
    restored.load_state_dict(backbone.state_dict())
    intensities = torch.tensor([0.2, 0.9]).view(2, 1, 1, 1)
    expected = restored(intensities.expand(2, 1, 224, 224))
    torch.testing.assert_close(backbone(intensities.expand(2, 1, 112, 112)), expected)
