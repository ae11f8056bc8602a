"""FoldingNet (Yang et al., CVPR 2018): its graph-based encoder, and the decoder that folds a 2D grid into a cloud."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from v2gcli.config.pretraining import GRID_SIDE
from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import GlobalConcatDecoder, concatenate_features
from v2gcli.ops.backend import disable_autocast, promote_to_float32
from v2gcli.ops.layers import linear_relu
from v2gcli.ops.neighbours import find_nearest_neighbours, gather_points
from v2gcli.ops.pooling import embed_and_max_pool, pool_neighbours

FOLDINGNET_NEIGHBOUR_COUNT = 16
GRID_HALF_EXTENT = 0.3
FOLDING_HIDDEN_DIM = 512


class FoldingNet(Encoder):
    """The encoder, with graph layers Y = A_max(X) K, where A_max is max pooling over the k-NN graph.

    Every point is an anchor, and the global embedding is the codeword.
    """

    embed_dim, global_embed_dim = 1024, 512

    def __init__(self) -> None:
        super().__init__()
        self.local = nn.Sequential(
            nn.Linear(3 + 9, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
        )
        self.first_graph = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 128), nn.ReLU())
        self.second_graph = nn.Linear(128, 128)
        self.embedding = nn.Linear(128, self.embed_dim)
        self.codeword = nn.Sequential(nn.Linear(self.embed_dim, 512), nn.ReLU(), nn.Linear(512, self.global_embed_dim))
        # Without normalisation, torch's default initialisation lets the biases dominate after nine layers.
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.kaiming_normal_(layer.weight)
                nn.init.zeros_(layer.bias)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        with disable_autocast(points):  # Codewords can differ by less than bfloat16 resolves.
            return self._encode_in_float32(points, visible)

    def _encode_in_float32(self, points: Tensor, visible: Tensor | None) -> Encoding:
        graph = find_nearest_neighbours(points, points, FOLDINGNET_NEIGHBOUR_COUNT)
        local_features = self.local(concatenate_features([points, _compute_local_covariance(points, graph)]))
        graph_features = self.first_graph(pool_neighbours(local_features, graph))
        pooled = embed_and_max_pool(self.second_graph(pool_neighbours(graph_features, graph)), self.embedding, visible)
        encoding = Encoding.from_pooled(pooled, visible)
        return replace(
            encoding,
            global_embedding=self.codeword(encoding.global_embedding),
            features=(local_features, graph_features),
        )

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        return GlobalConcatDecoder(64 + 128, self.global_embed_dim, context_dim)


def _compute_local_covariance(points: Tensor, graph: Tensor) -> Tensor:
    """Return the flattened covariance matrix of each point's neighbours, (batch, points, 9)."""
    patches = gather_points(points, graph)
    patches = patches - patches.mean(2, keepdim=True)
    return (patches.mT @ patches).flatten(2) / graph.shape[2]


class FoldingLayer(nn.Module):
    """A folding operation: an MLP on (point, codeword). The codeword's term is computed once per cloud."""

    def __init__(self, point_dim: int, code_width: int) -> None:
        super().__init__()
        self.first = nn.Linear(point_dim + code_width, FOLDING_HIDDEN_DIM)
        self.middle = nn.Linear(FOLDING_HIDDEN_DIM, FOLDING_HIDDEN_DIM)
        self.last = nn.Linear(FOLDING_HIDDEN_DIM, 3)
        # With the default initialisation the codeword dominates the coordinates, and the grid collapses to a point.
        nn.init.uniform_(self.first.weight[:, :point_dim], -1 / GRID_HALF_EXTENT, 1 / GRID_HALF_EXTENT)

    def forward(self, points: Tensor, code: Tensor) -> Tensor:
        """Map (batch or 1, points, point_dim) points and a (batch, code_width) codeword to (batch, points, 3)."""
        point_weight, code_weight = self.first.weight.split([points.shape[2], code.shape[1]], 1)
        hidden = (
            functional.linear(points, point_weight) + functional.linear(code, code_weight, self.first.bias)[:, None]
        )
        return self.last(linear_relu(hidden.relu_(), self.middle.weight, self.middle.bias))


class FoldingDecoder(nn.Module):
    """Folds a square grid twice: (batch, code_width) to (batch, grid_side², 3). Weights are independent of the grid."""

    def __init__(self, code_width: int) -> None:
        super().__init__()
        self.grid_side = GRID_SIDE
        self.first = FoldingLayer(2, code_width)
        self.second = FoldingLayer(3, code_width)

    def forward(self, code: Tensor) -> Tensor:
        steps = torch.linspace(-GRID_HALF_EXTENT, GRID_HALF_EXTENT, self.grid_side, device=code.device)
        steps = steps.to(self.first.last.bias.dtype)
        return promote_to_float32(self.second(self.first(torch.cartesian_prod(steps, steps)[None], code), code))
