import sys

import pytest
import torch

from tests.models.students.reference.common import pool_visible
from v2gcli.errors import InputError
from v2gcli.models.students.registry import build_encoder

NETWORKS = """
import torch
from torch import nn

class Dense(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, width), nn.BatchNorm1d(width)

    def forward(self, points):
        return self.norm(self.linear(points).mT).mT

class Sparse(Dense):
    def forward(self, points):
        anchors = torch.arange(0, points.shape[1], 4).expand(len(points), -1)
        return super().forward(points[:, ::4]), anchors

class Pooled(Dense):
    def forward(self, points):
        return super().forward(points).amax(1)

class PooledOverBatch(Dense):
    def forward(self, points):
        return super().forward(points).amax(0)

class ChannelsFirst(Dense):
    def forward(self, points):
        return super().forward(points).mT

class ExpectsChannelsFirst(Dense):
    def forward(self, points):
        return super().forward(points.mT)

class OutOfRangeAnchors(Sparse):
    def forward(self, points):
        features, anchors = super().forward(points)
        return features, anchors + 100

class Centres(Sparse):
    def forward(self, points):
        return super().forward(points)[0], points[:, ::4]

class Bare(nn.Module):
    def forward(self, points):
        return points
"""


@pytest.fixture(autouse=True)
def custom_networks(tmp_path, monkeypatch):
    (tmp_path / "custom_nets.py").write_text(NETWORKS)
    (tmp_path / "custom_broken.py").write_text("class Net(:\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("custom_nets", None)


@pytest.mark.parametrize(("name", "step"), [("Dense", 1), ("Sparse", 4)])
def test_custom_network_in_the_working_directory_is_pooled_and_decoded(name, step):
    encoder = build_encoder(f"custom_nets:{name}", {"width": 10})
    assert encoder.embed_dim == encoder.global_embed_dim == 10
    assert encoder.network.norm.training and encoder.network.norm.num_batches_tracked == 0
    points, visible = torch.randn(2, 64, 3), torch.rand(2, 3, 64) < 0.5
    visible[0, 0, ::step] = False
    encoding = encoder(points, visible)
    (features,) = encoding.features
    assert encoding.global_embedding.equal(features.amax(1)) and encoding.view_embeddings.equal(
        pool_visible(features, visible[:, :, ::step])
    )
    assert encoding.view_mask.tolist() == [[False, True, True], [True] * 3]
    decoder = encoder.build_point_decoder(2)
    point_features = decoder(encoding, torch.eye(2))
    point_features.square().sum().backward()
    assert point_features.shape == (2, 64, decoder.out_channels) and encoder.network.linear.weight.grad.any()


def test_one_vector_per_shape_is_the_global_embedding_and_has_no_point_features():
    encoder, points = build_encoder("custom_nets:Pooled", {"width": 10}), torch.randn(2, 64, 3)
    assert encoder.global_embed_dim == 10
    assert encoder(points).global_embedding.equal(encoder.network(points))
    with pytest.raises(InputError, match=r"one vector per shape, but --method vafp.*--method feature"):
        encoder(points, torch.ones(2, 3, 64, dtype=torch.bool))
    with pytest.raises(InputError, match=r"one vector per shape, but .*--task partseg"):
        encoder.build_point_decoder(0)


@pytest.mark.parametrize(
    ("student", "arguments", "message"),
    [
        ("pointnet3", {}, "Choose lean, pointnet, pointnet2, dgcnn, curvenet, foldingnet"),
        ("pointnet", {"width": 3}, "'width'.*It takes transforms"),
        ("pointnet", {"transforms": "fat"}, "slim, full, none, not 'fat'"),
        ("curvenet", {"k": 3}, "It takes no arguments"),
        ("custom_nets:Dense", {"depth": 3}, "'depth'.*It takes width"),
        ("custom_nets:Dense", {"width": "wide"}, "cannot be built with width='wide'"),
        ("custom_nets:Bare", {"depth": 3}, "cannot be built with depth=3"),
        ("custom_nets:", {}, "not of the form"),
        ("nets/own.py:Dense", {}, "not of the form"),
        ("custom_nets.py:Dense", {}, "write net:Class"),
        ("custom_absent:Dense", {}, "cannot import custom_absent"),
        ("custom_broken:Net", {}, r"custom_broken.py, line 1"),
        ("custom_nets:torch", {}, "no torch.nn.Module class named torch"),
        ("custom_nets:PooledOverBatch", {}, r"returned torch.float32 \(1000, 8\)"),
        ("custom_nets:ChannelsFirst", {}, r"returned torch.float32 \(2, 8, 1000\)"),
        ("custom_nets:ChannelsFirst", {"width": 1024}, r"returned torch.float32 \(2, 1024, 1000\)"),
        ("custom_nets:ExpectsChannelsFirst", {}, r"fails on points \(2, 1000, 3\)"),
        ("custom_nets:OutOfRangeAnchors", {}, "indices outside its points"),
        ("custom_nets:Centres", {}, "integer indices"),
    ],
)
def test_invalid_student_raises_a_specific_error(student, arguments, message):
    with pytest.raises(InputError, match=message):
        build_encoder(student, arguments)
