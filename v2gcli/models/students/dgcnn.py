"""DGCNN (Wang et al., ACM Transactions on Graphics 2019, "Dynamic Graph CNN for Learning on Point Clouds")."""

from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import GlobalConcatLayer, build_shared_mlp, check_choice, concatenate_features
from v2gcli.ops.edge_conv import apply_edge_convolution
from v2gcli.ops.layers import HalfDropout, LinearBatchNormActivation
from v2gcli.ops.neighbours import find_nearest_neighbours
from v2gcli.ops.pooling import embed_and_max_pool, embed_and_mean_pool

DGCNN_NEGATIVE_SLOPE = 0.2
DGCNN_ACTIVATION_SLOPES = {"leaky": DGCNN_NEGATIVE_SLOPE, "relu": 0.0}


class DGCNN(Encoder):
    """EdgeConv (Eq. 8 and 9) on k-NN graphs that are recomputed in feature space. Every point is an anchor.

    x_i' = max over neighbours j of activation(Theta (x_j - x_i) + Phi x_i).

    Args:
        activation: "leaky" as in the paper, or "relu" as in MV-V2GD's classifier.
        pooling: "max_mean" as in the paper, or "max" as in MV-V2GD's classifier.
    """

    embed_dim = 1024
    neighbour_count = 20
    block_channels: tuple[tuple[int, ...], ...] = ((64,), (64,), (128,), (256,))

    def __init__(self, activation: str = "leaky", pooling: str = "max_mean") -> None:
        super().__init__()
        check_choice("dgcnn", "activation", activation, DGCNN_ACTIVATION_SLOPES)
        check_choice("dgcnn", "pooling", pooling, ("max_mean", "max"))
        slope, self.uses_mean_pooling = DGCNN_ACTIVATION_SLOPES[activation], pooling == "max_mean"
        self.global_embed_dim = 2 * self.embed_dim if self.uses_mean_pooling else self.embed_dim
        output_channels = [channel_counts[-1] for channel_counts in self.block_channels]
        self.blocks = nn.ModuleList(
            build_shared_mlp(2 * in_channels, *channel_counts, slope=slope, bias=False)
            for in_channels, channel_counts in zip([3, *output_channels[:-1]], self.block_channels, strict=True)
        )
        self.embedding = LinearBatchNormActivation(sum(output_channels), self.embed_dim, slope=slope, bias=False)

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        features, outputs = points, []
        for block in self.blocks:
            graph = find_nearest_neighbours(features, features, self.neighbour_count)
            features = apply_edge_convolution(
                features, graph, cast(list[LinearBatchNormActivation], list(block.children()))
            )
            outputs.append(features)
        point_features = concatenate_features(outputs)
        return replace(self.pool_features(point_features, visible), features=(point_features,))

    def pool_features(self, point_features: Tensor, visible: Tensor | None) -> Encoding:
        if not self.uses_mean_pooling:
            return Encoding.from_pooled(embed_and_max_pool(point_features, self.embedding, visible), visible)
        pooled, mean = embed_and_mean_pool(point_features, self.embedding, visible)
        return replace(
            Encoding.from_pooled(pooled, visible), global_embedding=concatenate_features([pooled[:, 0], mean])
        )

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        return DGCNNDecoder(self.embedding.linear.in_features, self.global_embed_dim, context_dim)


class SegmentationDGCNN(DGCNN):
    """The part-segmentation variant: more neighbours, narrower and deeper blocks, and max pooling only."""

    neighbour_count = 40
    block_channels = ((64, 64), (64, 64), (64,))

    def __init__(self, activation: str = "leaky", pooling: str = "max") -> None:
        super().__init__(activation, pooling)


class DGCNNDecoder(PointDecoder):
    """A shared MLP on the EdgeConv outputs, concatenated with the global embedding and the embedded context."""

    out_channels = 128

    def __init__(self, local_channels: int, global_embed_dim: int, context_dim: int) -> None:
        super().__init__()
        self.context = (
            LinearBatchNormActivation(context_dim, 64, slope=DGCNN_NEGATIVE_SLOPE, bias=False) if context_dim else None
        )
        self.first = GlobalConcatLayer(
            local_channels + global_embed_dim + (64 if context_dim else 0), 256, slope=DGCNN_NEGATIVE_SLOPE, bias=False
        )
        self.rest = nn.Sequential(
            HalfDropout(),
            LinearBatchNormActivation(256, 256, slope=DGCNN_NEGATIVE_SLOPE, bias=False),
            HalfDropout(),
            LinearBatchNormActivation(256, self.out_channels, slope=DGCNN_NEGATIVE_SLOPE, bias=False),
        )

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        global_features = (
            encoding.global_embedding
            if self.context is None
            else concatenate_features([encoding.global_embedding, self.context(context)])
        )
        return self.rest(self.first.forward_with_global(encoding.features[0], global_features))
