"""Construction of students by name, and the adapter for a user's own network."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from v2gcli.config.registry import STUDENTS
from v2gcli.errors import InputError
from v2gcli.models.students.encoder import Encoder, Encoding, PointDecoder
from v2gcli.models.students.layers import GlobalConcatDecoder
from v2gcli.ops.neighbours import gather_masks, gather_points, interpolate_features
from v2gcli.ops.pooling import pool_cloud_and_views

# Not 1,024 points: that is a common channel count, and would hide features with swapped axes.
_DUMMY_INPUT_SHAPE = (2, 1000, 3)
_FORWARD_CONTRACT_MESSAGE = (
    "Its forward(points), for points (batch, N, 3), must return features (batch, N, channels); or a pair: "
    "features (batch, anchors, channels) and the anchors' integer indices into the points (batch, anchors); "
    "or one vector per shape (batch, channels)."
)


def import_network(student: str) -> type[nn.Module]:
    """Import the class that `student` names as `package.module:Class`, installed or under the working directory."""
    module_name, _, class_name = student.partition(":")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in [*module_name.split("."), class_name]):
        raise InputError(f"Student {student!r} is not of the form package.module:Class; for net.py, write net:Class.")
    # A console script's sys.path lacks the working directory. Append it, so that it shadows no installed package.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"Student {student}: cannot import {module_name} ({error}). "
            "It must be installed, or lie under the working directory."
        ) from error
    network = getattr(module, class_name, None)
    if not (inspect.isclass(network) and issubclass(network, nn.Module)):
        raise InputError(f"Student {student}: {module_name} has no torch.nn.Module class named {class_name}.")
    return network


class CustomEncoder(Encoder):
    """Wraps a user's module, which receives points in input order.

    Attributes:
        has_point_features: the module returns per-point features, which are max-pooled, and not a vector per shape.
    """

    sorts_points = False

    def __init__(self, name: str, network: nn.Module) -> None:
        super().__init__()
        self.name, self.network = name, network
        features = self._compute_dummy_features()
        self.embed_dim = self.global_embed_dim = features.shape[-1]
        self.has_point_features = features.dim() == 3

    def require_point_features(self, *, pools_views: bool, decodes_points: bool) -> None:
        """Raise InputError if the module returns one vector per shape, and either use of its points is requested."""
        if self.has_point_features or not (pools_views or decodes_points):
            return
        reason = (
            "a per-point task (--task partseg, or pretrain's type and instance) needs"
            if decodes_points
            else "--method vafp needs"
        )
        raise InputError(
            f"Student {self.name} returns one vector per shape, but {reason} per-point features. "
            f"Return (batch, N, channels){'' if decodes_points else ', or pass --method feature, logit or none'}."
        )

    def encode_points(self, points: Tensor, visible: Tensor | None) -> Encoding:
        self.require_point_features(pools_views=visible is not None, decodes_points=False)
        features, anchors = self._run_network(points)
        if not self.has_point_features:
            return Encoding(features)
        if anchors is not None:
            visible = gather_masks(visible, anchors)
        encoding = Encoding.from_pooled(pool_cloud_and_views(features, visible), visible)
        return replace(encoding, anchors=anchors, points=(points,), features=(features,))

    def build_point_decoder(self, context_dim: int) -> PointDecoder:
        self.require_point_features(pools_views=False, decodes_points=True)
        return AnchorDecoder(3 + self.embed_dim, self.global_embed_dim, context_dim)

    def _compute_dummy_features(self) -> Tensor:
        modes = {module: module.training for module in self.network.modules()}
        points = torch.rand(_DUMMY_INPUT_SHAPE, generator=torch.Generator().manual_seed(0)) - 0.5
        self.network.eval()
        try:
            with torch.no_grad():
                features, anchors = self._run_network(points)
        except (RuntimeError, TypeError, IndexError) as error:
            raise InputError(
                f"Student {self.name} fails on points {_DUMMY_INPUT_SHAPE}: {error}\n{_FORWARD_CONTRACT_MESSAGE}"
            ) from error
        for module, training in modes.items():
            module.training = training
        if anchors is not None and (anchors.min() < 0 or anchors.max() >= points.shape[1]):
            raise InputError(
                f"Student {self.name} returned anchor indices outside its points. {_FORWARD_CONTRACT_MESSAGE}"
            )
        return features

    def _run_network(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        output = self.network(points)
        features, anchors = output if isinstance(output, tuple | list) and len(output) == 2 else (output, None)
        if not _is_valid_output(points, features, anchors):
            raise InputError(
                f"Student {self.name} returned {_format_output_shapes(output)} for points "
                f"{tuple(points.shape)}. {_FORWARD_CONTRACT_MESSAGE}"
            )
        return features, None if anchors is None else anchors.long()


class AnchorDecoder(GlobalConcatDecoder):
    """PointNet's segmentation head, on each point's coordinates and the interpolated anchor features."""

    def decode_points(self, encoding: Encoding, context: Tensor | None) -> Tensor:
        (points,), (features,) = encoding.points, encoding.features
        if encoding.anchors is not None:
            features = interpolate_features(features, gather_points(points, encoding.anchors), points)
        return super().decode_points(replace(encoding, features=(points, features)), context)


def _is_valid_output(points: Tensor, features: object, anchors: object) -> bool:
    if not (isinstance(features, Tensor) and features.is_floating_point() and features.dim() in (2, 3)):
        return False
    if features.dim() == 2:
        return anchors is None and features.shape[0] == points.shape[0]
    if anchors is None:
        return features.shape[:2] == points.shape[:2]
    return (
        isinstance(anchors, Tensor)
        and anchors.dtype in (torch.int32, torch.int64)
        and anchors.shape == features.shape[:2]
        and anchors.shape[0] == points.shape[0]
        and anchors.shape[1] > 0
    )


def _format_output_shapes(output: object) -> str:
    if isinstance(output, tuple | list):
        return " and ".join(map(_format_output_shapes, output))
    return f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"


def build_encoder(student: str, arguments: Mapping[str, Any], *, segmentation: bool = False) -> Encoder:
    """Build an untrained encoder.

    Args:
        student: a name in STUDENTS, or `package.module:Class` for a module as `CustomEncoder` wraps.
        arguments: keyword arguments of its constructor.
        segmentation: use the published part-segmentation variant, if there is one.
    """
    if ":" in student:
        network_class = import_network(student)
        _check_constructor_arguments(student, network_class, arguments)
        try:
            network = network_class(**arguments)
        except (TypeError, ValueError) as error:
            argument_text = ", ".join(f"{name}={value!r}" for name, value in arguments.items()) or "no arguments"
            raise InputError(f"Student {student} cannot be built with {argument_text}: {error}") from error
        return CustomEncoder(student, network)
    if student not in STUDENTS:
        raise InputError(
            f"Unknown student {student!r}. Choose {', '.join(STUDENTS)}, or your own package.module:Class."
        )
    entry = STUDENTS[student]
    module, _, name = ((segmentation and entry.segmentation_encoder) or entry.encoder).partition(":")
    encoder_class = getattr(importlib.import_module(f"v2gcli.models.students.{module}"), name)
    _check_constructor_arguments(student, encoder_class, arguments)
    return encoder_class(**arguments)


def validate_encoder(student: str, arguments: Mapping[str, Any], *, segmentation: bool, pools_views: bool) -> None:
    """Raise InputError unless the encoder can be built, and has per-point features if either flag needs them."""
    with torch.random.fork_rng(devices=[]):
        encoder = build_encoder(student, arguments, segmentation=segmentation)
    if isinstance(encoder, CustomEncoder):
        encoder.require_point_features(pools_views=pools_views, decodes_points=segmentation)


def _check_constructor_arguments(student: str, constructor: Callable, arguments: Mapping[str, Any]) -> None:
    signature = inspect.signature(constructor)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        parameter_names = ", ".join(signature.parameters) or "no arguments"
        raise InputError(f"Student {student}: {error}. It takes {parameter_names}; check --student-arg.") from error
