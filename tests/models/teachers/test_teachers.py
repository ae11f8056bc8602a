import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import v2gcli
from tests.support import BACKBONE
from v2gcli.config.recipes import PROBE_BACKBONE
from v2gcli.models.teachers.backbone import Backbone, FeaturePyramidBackbone
from v2gcli.models.teachers.base import DenseFeatureExtractor
from v2gcli.models.teachers.finetuned import AutoEncoder, ChannelGate, MultiViewClassifier, SpatialGate, UNet
from v2gcli.models.teachers.probe import ProbeFeatureExtractor
from v2gcli.models.torch_utils import use_seed
from v2gcli.rendering.renderer import render_points
from v2gcli.store.model_config import TeacherModelConfig
from v2gcli.training.model_wrapper import TeacherWrapper


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv2_100", BACKBONE, "test_vit", "test_convnext"])
def test_any_backbone_serves_every_teacher(name):
    images = torch.rand(2, 3, 1, 48, 48)
    classifier = MultiViewClassifier(Backbone(name, 48, None), 5).eval()
    output = classifier.extract_features(images)
    assert (output.views.shape, output.shape.shape, output.logits.shape) == ((2, 3, 512), (2, 512), (2, 5))
    torch.testing.assert_close(classifier.extract_features(images.flip(1)).logits, output.logits)
    flat = images.flatten(0, 1)
    unet, autoencoder = (
        UNet(FeaturePyramidBackbone(name, 48, None), 2, 7),
        AutoEncoder(FeaturePyramidBackbone(name, 48, None), 1, 48),
    )
    assert unet(flat, torch.tensor([0, 0, 0, 1, 1, 1])).shape == (6, 8, 48, 48)
    assert autoencoder(flat).shape == flat.shape
    assert unet.extract_features(images).views.shape == (2, 3, 512)


@pytest.mark.slow
def test_vgg_has_the_published_stages_and_each_gate_feeds_the_next():
    encoder = UNet(FeaturePyramidBackbone("vgg11_bn", 32, None), 2, 3).encoder.eval()
    assert [type(gate) for gate in encoder.gates] == [SpatialGate, SpatialGate, ChannelGate, ChannelGate]
    maps = encoder(torch.rand(1, 1, 32, 32))
    assert [tuple(stage.shape[1:3]) for stage in maps] == [(128, 16), (256, 8), (512, 4), (512, 2)]
    maps[-1].sum().backward()
    assert encoder.gates[0].gate.weight.grad.abs().sum() > 0


def test_frozen_layers_keep_their_weights_and_statistics():
    backbone = Backbone("mobilenetv2_100", 64, None)
    backbone.freeze_early_layers(4)
    backbone.train()(torch.rand(2, 1, 64, 64)).sum().backward()
    early, late = backbone.network.blocks[1][0], backbone.network.blocks[2][1]
    assert (early.conv_pw.weight.grad, early.bn1.num_batches_tracked) == (None, 0)
    assert late.conv_pw.weight.grad is not None
    assert late.bn1.num_batches_tracked == 1


@pytest.mark.slow
def test_a_weights_file_is_loaded_and_its_contents_are_in_the_key(tiny, tmp_path):
    keys = set()
    for seed in (0, 1):
        torch.manual_seed(seed)
        source = timm.create_model(BACKBONE).state_dict()
        save_file(source, tmp_path / "custom.safetensors")
        loaded = Backbone(BACKBONE, 32, tmp_path / "custom.safetensors").network.state_dict()
        assert all(torch.equal(tensor, source[name]) for name, tensor in loaded.items())
        teacher = v2gcli.train_teacher(
            tiny.views, backbone=BACKBONE, weights=tmp_path / "custom.safetensors", frozen=True
        )
        keys.add(teacher.key)
    assert len(keys) == 2
    assert v2gcli.distill(teacher, epochs=1).settings["transfer"]["logit_weight"] == 0


# For its stages, timm builds a MobileNet without a classifier, but cuts the others' off after loading.
@pytest.mark.parametrize(
    ("name", "when_renamed"),
    [
        ("mobilenetv2_050", r"custom\.safetensors lacks weights .*\(conv_stem\.weight, bn1"),
        ("test_resnet", r"custom\.safetensors lacks weights .*\(conv1\.0\.weight, conv1\.1"),
        ("test_convnext", r"cannot be built from .*custom\.safetensors: 'encoder\.stages"),
    ],
)
@pytest.mark.parametrize("backbone_class", [Backbone, FeaturePyramidBackbone])
def test_weights_load_completely_without_logs_or_are_rejected(backbone_class, name, when_renamed, tmp_path, caplog):
    source, file = timm.create_model(name).state_dict(), tmp_path / "custom.safetensors"
    save_file(source, file)
    loaded = backbone_class(name, 32, file).network.state_dict()
    assert all(map(torch.equal, loaded.values(), source.values()))
    assert caplog.text == ""
    first = next(iter(source))
    save_file({key: tensor for key, tensor in source.items() if key != first}, file)
    with pytest.raises(v2gcli.InputError, match=rf"custom\.safetensors lacks weights .*\({first}\)"):
        backbone_class(name, 32, file)
    save_file({f"encoder.{key}": tensor for key, tensor in source.items()}, file)
    with pytest.raises(v2gcli.InputError, match=when_renamed):
        backbone_class(name, 32, file)


@pytest.mark.parametrize(
    ("backbone", "message"), [(BACKBONE, "cannot be fetched.*--no-pretrained"), ("mobilenet_v9", "no such model")]
)
def test_unreachable_weights_stop_the_run_before_any_work(tiny, store, backbone, message):
    with pytest.raises(v2gcli.InputError, match=message):
        v2gcli.train_teacher(tiny.data_directory, backbone=backbone)
    assert not list(store.glob("shapes-*"))


def test_a_strided_depthwise_layer_learns_the_same_under_autocast():
    torch.manual_seed(0)
    layer = Backbone("mobilenetv2_100", 32, None).network.blocks[1][0].conv_dw
    maps = torch.randn(2, layer.in_channels, 8, 8).bfloat16().requires_grad_()
    expected = torch.nn.Conv2d.forward(layer, maps.float())
    with torch.autocast("cpu"):
        actual = layer(maps)
    torch.testing.assert_close(actual, expected.bfloat16())
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), layer.weight) for out in (actual, expected)))


def test_a_frozen_vgg_averages_its_last_convolution_map():
    model_config = TeacherModelConfig(
        task="cls", classes=[], parts=[], backbone="vgg11_bn", frozen=True, averages_map=True,
        render={"size": 32, "views": 4},
    )  # fmt: skip
    with torch.device("meta"):
        assert TeacherWrapper(model_config).network.eval().extract_features(
            torch.rand(1, 4, 1, 32, 32)
        ).views.shape == (1, 4, 512)


class IdentityBackbone(nn.Module):
    """A backbone whose every feature map is the input image."""

    stage_channels = (1, 1, 1)

    def forward(self, images):
        return [images] * 3


def test_a_point_gets_the_features_of_the_pixels_that_show_it():
    centres = np.array([[0.5, 0.1, 0.4], [-0.3, 0.5, -0.5], [-0.2, -0.6, 0.1]], np.float32)
    blobs = (centres[:, None] + np.random.default_rng(0).uniform(-0.08, 0.08, (3, 200, 3))).astype(np.float32)
    parts = np.repeat(np.arange(3, dtype=np.uint8), 200)
    labels = render_points(
        blobs.reshape(-1, 3), views=4, size=64, shading="grey", splat="ball", point_parts=parts
    ).parts
    teacher = DenseFeatureExtractor(IdentityBackbone(), 64)
    teacher.projection.fill_(0.5)
    visible = torch.ones(1, 4, 4, dtype=torch.bool)
    visible[:, :, 3] = False
    points = torch.from_numpy(centres)[None, [0, 1, 2, 0]]
    output = teacher.extract_point_features(torch.from_numpy(labels).float()[None, :, None], points, visible)
    torch.testing.assert_close(output.points[0, :, 0], torch.tensor([1.0, 2, 3, 0]), atol=0.3, rtol=0)


def test_a_fixed_size_backbone_gets_density_projections_of_its_size():
    network = ProbeFeatureExtractor("test_vit", 32, 1, None).eval()
    assert network.extract_density_features(
        network.render_density_projections(torch.rand(1, 64, 3), "stored")
    ).shape == (1, 6, 9 * network.middle_channels)


@pytest.mark.slow
def test_fusing_batch_norms_preserves_the_features():
    with use_seed(0), torch.no_grad():
        network, images = ProbeFeatureExtractor(PROBE_BACKBONE, 64, 1, None).train(), torch.rand(2, 4, 3, 64, 64)
        for _ in range(20):  # gives the normalisations their statistics
            network(images)
        expected = network.eval()(images)
        network.backbone.fuse_batch_norms()
        assert (network(images) - expected).abs().mean() < 1e-3 * expected.abs().mean()
    assert sum(isinstance(layer, torch.nn.BatchNorm2d) for layer in network.modules()) == 1


@pytest.mark.parametrize("name", [PROBE_BACKBONE, "test_resnet", "test_efficientnet", "test_convnext"])
def test_the_penultimate_stage_is_computed_without_the_last(name):
    backbone, images, calls = FeaturePyramidBackbone(name, 64, None).eval(), torch.rand(2, 3, 64, 64), []
    for layer in backbone.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda *_: calls.append(1))
    middle, early = backbone.extract_penultimate_stage(images), len(calls)
    assert torch.equal(middle, backbone(images)[-2])
    assert early < len(calls) - early
