"""The features that a classification head computes from a shape's measurements (see geometry/measurements.py).

The attribute names of these modules are the keys of the stored weights.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from v2gcli.geometry.frames import SIZE_FEATURE_COUNT, compute_log_sizes
from v2gcli.geometry.measurements import MEASUREMENT_COLUMNS, SIZE, compute_usable_mask
from v2gcli.ops.backend import disable_autocast

_ATTRIBUTE_CHANNELS = 240  # each attribute gets this many, however many statistics it has
_IMPUTATION_PENALTY = 0.3  # as a multiple of the standardised embeddings' total variance


class ThermometerEncoding(nn.Module):
    """A soft thermometer encoding of some values of a shape, with thresholds at their quantiles in training.

    Args:
        shape: (values, thresholds), or (thresholds,) for one value.
        min_std: a value that varies less than this is not amplified any further.
    """

    steps: Tensor
    sharpness: Tensor

    def __init__(self, shape: tuple[int, ...], min_std: float) -> None:
        super().__init__()
        self.register_buffer("steps", torch.zeros(shape))
        self.register_buffer("sharpness", torch.ones((shape[0], 1) if len(shape) > 1 else ()))
        self.out_channels, self._min_std = self.steps.numel(), min_std

    def compute_values(self, points: Tensor, measurements: Tensor) -> Tensor:
        """Return the (batch, values) to encode, from (batch, points, 3) `points` and their `measurements`."""
        raise NotImplementedError

    def fit_quantiles(self, points: Tensor, measurements: Tensor) -> None:
        values = self.compute_values(points, measurements)
        self.steps.copy_(values.quantile(torch.linspace(0, 1, self.steps.shape[1]), 0).T)
        self.sharpness.copy_(8 / values.std(0, correction=0).clamp(min=self._min_std)[:, None])

    def forward(self, points: Tensor, measurements: Tensor) -> Tensor:
        with disable_autocast(points):
            values = self.compute_values(points, measurements.float())
        return 2 * torch.tanh((values[..., None] - self.steps) * self.sharpness).flatten(1)


class SizeFeatures(ThermometerEncoding):
    """Encodes a shape's original size.

    Args:
        extents: encode all of `compute_log_sizes`. A model of format 1 encodes only the radius.
    """

    def __init__(self, extents: bool) -> None:
        super().__init__((SIZE_FEATURE_COUNT, 48) if extents else (64,), min_std=0.05)
        self.extents = extents

    def get_radius_quantiles(self) -> Tensor:
        return (self.steps[0] if self.extents else self.steps).exp()

    def compute_values(self, points: Tensor, measurements: Tensor) -> Tensor:
        radii = measurements[:, 0]
        return compute_log_sizes(points - points.mean(1, keepdim=True), radii) if self.extents else radii.log()


class AttributeFeatures(ThermometerEncoding):
    """Encodes the statistics of the per-point attribute `name`."""

    def __init__(self, name: str) -> None:
        columns = MEASUREMENT_COLUMNS[name]
        count = columns.stop - columns.start
        super().__init__((count, _ATTRIBUTE_CHANNELS // count), min_std=0.005)
        self._columns = columns

    def compute_values(self, points: Tensor, measurements: Tensor) -> Tensor:
        return measurements[:, self._columns]


def build_input_features(name: str) -> ThermometerEncoding:
    """Return the unfitted encoding of `size` or of an attribute."""
    return SizeFeatures(extents=True) if name == SIZE else AttributeFeatures(name)


class OptionalInput(nn.Module):
    """The features of an input that a query may lack, or have in another unit.

    Such a query gets the features that a linear regression predicts from its embedding, so that the head's output
    depends on its shape alone. Until `fit_imputation` they are zero, which is about their mean.

    Args:
        bounds: the range in which the input is used, from `compute_input_ranges`.
    """

    bounds: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, name: str, bounds: Sequence[float], embed_dim: int) -> None:
        super().__init__()
        self.name, self.features = name, build_input_features(name)
        self.register_buffer("bounds", torch.tensor(bounds, dtype=torch.float32))
        self.register_buffer("weight", torch.zeros(embed_dim, self.features.out_channels))
        self.register_buffer("bias", torch.zeros(self.features.out_channels))

    def fit_imputation(self, embeddings: Tensor, features: Tensor) -> None:
        """Fit a ridge regression from (samples, embed_dim) `embeddings` to their (samples, channels) `features`."""
        std = compute_regularised_std(embeddings).double()
        mean, feature_mean = embeddings.double().mean(0), features.double().mean(0)
        standardised = (embeddings - mean) / std
        gram = standardised.T @ standardised
        gram.diagonal().add_(_IMPUTATION_PENALTY * gram.trace() / len(embeddings) + 1e-9)
        weight = torch.linalg.solve(gram, standardised.T @ (features - feature_mean)) / std[:, None]
        self.weight.copy_(weight)
        self.bias.copy_(feature_mean - mean @ weight)

    def forward(self, embeddings: Tensor, points: Tensor, measurements: Tensor) -> Tensor:
        is_usable = compute_usable_mask(measurements, self.name, self.bounds)
        with disable_autocast(points):
            imputed = embeddings.detach().float() @ self.weight + self.bias
        return torch.where(is_usable[:, None], self.features(points, measurements), imputed)


def build_optional_inputs(input_ranges: Mapping[str, Sequence[float]], embed_dim: int) -> nn.ModuleDict:
    """Return an `OptionalInput` by name, in the order of MEASUREMENT_COLUMNS."""
    names = (name for name in MEASUREMENT_COLUMNS if name in input_ranges)
    return nn.ModuleDict({name: OptionalInput(name, input_ranges[name], embed_dim) for name in names})


def compute_regularised_std(inputs: Tensor) -> Tensor:
    """Return the standard deviation of each channel of (samples, channels) `inputs`, kept away from zero."""
    std = inputs.std(0)
    return regularise_std(std)


def regularise_std(std: Tensor) -> Tensor:
    """Add 1% of the mean of `std` to each entry, so that dividing by it amplifies no constant channel."""
    return std + 0.01 * std.mean() + 1e-6
