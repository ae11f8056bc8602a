"""Any timm model as an image backbone, with either all of its pretrained weights or none."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any, ClassVar, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from v2gcli.errors import InputError
from v2gcli.models.teachers.hub import check_backbone_name
from v2gcli.ops.backend import disable_autocast


def choose_input_size(name: str, size: int, options: dict[str, Any]) -> int:
    """Return `size` if the network and its published weights support it, and otherwise its native image size.

    The result does not depend on whether weights are loaded, since a saved teacher is rebuilt without them.
    """
    import timm

    meta_network = _create_meta_network(name)
    config = meta_network.pretrained_cfg
    size_options = _get_size_options(meta_network, size)
    if not (size_options or config.get("fixed_input_size") or config.get("min_input_size")):
        return size
    overlay = {"state_dict": meta_network.state_dict(), "custom_load": False}
    try:
        with torch.device("meta"), torch.no_grad(), _capture_loading_logs():
            network = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options, **size_options)
            network.eval()(torch.empty(1, 3, size, size))
    except Exception:  # timm rejects a size with many exception types; other faults recur at the native size
        return config["input_size"][-1]
    return size


def _create_meta_network(name: str) -> Any:
    """Build the network at its native size on the meta device, which allocates no memory."""
    import timm

    check_backbone_name(name)
    with torch.device("meta"):
        return timm.create_model(name)


def _get_size_options(meta_network: Any, size: int) -> dict[str, Any]:
    return {"img_size": size} if "img_size" in inspect.signature(type(meta_network).__init__).parameters else {}


def create_timm_network(name: str, size: int, weights: Path | None, options: dict[str, Any]) -> Any:
    import timm  # slow to import, and students do not need it

    meta_network = _create_meta_network(name)
    options = options | _get_size_options(meta_network, size)
    if weights is not None:
        options = options | {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights), "custom_load": False}}
        if weights.suffix != ".safetensors":
            raise InputError(f"{weights}: weights must be a .safetensors file, since a pickle can run code")
    try:
        with _capture_loading_logs() as log_messages:
            network = timm.create_model(name, **options)
    except (RuntimeError, KeyError, SafetensorError) as error:
        source = f" from {weights}" if weights else ""
        raise InputError(f"--backbone {name} cannot be built{source}: {str(error).splitlines()[0]}") from error
    if missing := _find_missing_keys(log_messages, meta_network.pretrained_cfg.get("classifier") or ()):
        raise InputError(
            f"{weights} lacks weights that --backbone {name} needs "
            f"({shorten(', '.join(missing), 80, placeholder=' ...')}); "
            "name the backbone that it was saved from, or save that network's own state_dict()"
        )
    return network


def _find_missing_keys(log_messages: list[str], classifier: str | Sequence[str]) -> list[str]:
    """Parse the missing keys from timm's log, except those of `classifier`, which timm drops from the file."""
    classifier_names = [classifier] if isinstance(classifier, str) else classifier
    key_lists = [
        message.partition("(")[2].rpartition(")")[0] for message in log_messages if message.startswith("Missing keys")
    ]
    return [
        name for names in key_lists for name in names.split(", ") if name.rpartition(".")[0] not in classifier_names
    ]


@contextmanager
def _capture_loading_logs() -> Iterator[list[str]]:
    """Collect and suppress timm's loading log, the only record of missing keys when there is no classifier."""
    log_messages: list[str] = []
    logger = logging.getLogger("timm.models._builder")
    level = logger.level

    def capture_record(record: logging.LogRecord) -> bool:
        log_messages.append(record.getMessage())
        return False

    logger.setLevel(logging.INFO)
    logger.addFilter(capture_record)
    try:
        yield log_messages
    finally:
        logger.removeFilter(capture_record)
        logger.setLevel(level)


# timm's blocks in which nothing but the BatchNorm reads a convolution's output.
_CONV_AND_NORM = {"ConvNormAct": ("conv", "bn"), "ConvBnAct": ("conv", "bn1")}


class Backbone(nn.Module):
    """Takes (images, 1 or 3, size, size) in [0, 1], and returns (images, channels).

    Images are resized to the network's native size if it does not support `size`.
    """

    network: Any
    mean: Tensor
    spread: Tensor  # the standard deviation; the name is a state_dict key
    _options: ClassVar[dict[str, Any]] = {"num_classes": 0}

    def __init__(self, name: str, size: int, weights: Path | None) -> None:
        super().__init__()
        self._image_size = choose_input_size(name, size, self._options)
        self._resizes_input = self._image_size != size
        self.network = create_timm_network(name, self._image_size, weights, self._options)
        self.register_buffer("mean", torch.tensor(self.network.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("spread", torch.tensor(self.network.pretrained_cfg["std"]).view(1, 3, 1, 1))
        self._frozen_layers: list[nn.Module] = []
        for layer in self.network.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1 and max(layer.stride) > 1:
                layer.forward = partial(_convolve_in_float32, layer)  # type: ignore[method-assign]

    @property
    def embed_dim(self) -> int:
        return self._run_dummy_input().shape[1]

    @property
    def has_fixed_size(self) -> bool:
        return bool(self.network.pretrained_cfg.get("fixed_input_size"))

    def forward(self, images: Tensor) -> Any:
        if self._resizes_input:
            images = nn.functional.interpolate(images, self._image_size, mode="bilinear", antialias=True)
        return self.network(((images - self.mean) / self.spread).contiguous(memory_format=torch.channels_last))

    def freeze_early_layers(self, stride: int) -> None:
        """Freeze the layers that run before the feature maps' stride exceeds `stride`.

        They have the largest feature maps, so they cost most on a CPU, and their features are the most generic.
        """
        early_layers: list[nn.Module] = []
        late_convolutions = []

        def record_layer(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(module, nn.Conv2d) and output.shape[-1] * stride < self._image_size:
                late_convolutions.append(module)
            elif not late_convolutions:
                early_layers.append(module)

        layers = [module for module in self.network.modules() if list(module.parameters(recurse=False))]
        hooks = [layer.register_forward_hook(record_layer) for layer in layers]
        self._run_dummy_input()
        for hook in hooks:
            hook.remove()
        self._frozen_layers = early_layers if late_convolutions else []
        for layer in self._frozen_layers:
            layer.requires_grad_(False)

    def fuse_batch_norms(self) -> None:
        """Fold BatchNorm layers into their convolutions where safe. The backbone then cannot be trained or saved."""
        from timm.layers import BatchNormAct2d

        for block in list(self.network.eval().modules()):
            conv, norm = _CONV_AND_NORM.get(type(block).__name__, ("", ""))
            if type(layer := getattr(block, norm, None)) is BatchNormAct2d:
                setattr(block, conv, fuse_conv_bn_eval(getattr(block, conv), layer))
                setattr(block, norm, layer.act)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen_layers:
            layer.eval()
        return self

    def _run_dummy_input(self) -> Any:
        self.eval()
        try:
            with torch.no_grad():
                return self(torch.zeros(1, 1, self._image_size, self._image_size))
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"this backbone cannot take {self._image_size}-pixel images; change --size ({error})"
            ) from error


class FeaturePyramidBackbone(Backbone):
    """Returns the feature maps (images, channels, height, width) of its four coarsest stages, from fine to coarse.

    Attributes:
        stage_channels: each stage's channels.
        stage_output_layers: each stage's last layer; None where the next stage does not read just that map.
    """

    _options: ClassVar[dict[str, Any]] = {"features_only": True}

    def __init__(self, name: str, size: int, weights: Path | None) -> None:
        super().__init__(name, size, weights)
        layers = {path.replace(".", "_"): layer for path, layer in self.network.named_modules()}
        output_layers = [layers.get(path.replace(".", "_")) for path in self.network.feature_info.module_name()]
        end = len(output_layers) - isinstance(output_layers[-1], nn.MaxPool2d)  # VGG's last pooling layer is dropped
        self._stages = slice(max(end - 4, 0), end)
        self._channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
        self.stage_output_layers = [None if self._channels_last else layer for layer in output_layers[self._stages]]
        self.stage_channels = [maps.shape[1] for maps in self._run_dummy_input()]

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = super().forward(images)[self._stages]
        return [maps.movedim(-1, 1) for maps in stages] if self._channels_last else stages

    def extract_penultimate_stage(self, images: Tensor) -> Tensor:
        """Return the penultimate stage's feature maps, skipping the later layers if its output layer is known."""

        def stop_forward(layer: nn.Module, inputs: Any, maps: Tensor) -> None:
            raise _StopForward(maps)

        # Export cannot trace the exception, and removes the unused layers itself.
        if (output_layer := self.stage_output_layers[-2]) is None or torch.compiler.is_exporting():
            return self(images)[-2]
        try:
            with output_layer.register_forward_hook(stop_forward):
                return self(images)[-2]
        except _StopForward as stopped:
            return stopped.args[0]


class _StopForward(Exception):
    """Carries a layer's output out of a forward pass."""


def downsample_images(images: Tensor, size: int) -> Tensor:
    """Resize (images, channels, height, width) to `size` x `size` by area averaging."""
    return images if images.shape[-1] == size else nn.functional.interpolate(images, size, mode="area")


def _convolve_in_float32(layer: nn.Conv2d, feature_maps: Tensor) -> Tensor:
    """On a CPU, a strided depthwise convolution's backward pass can be twenty times slower in bfloat16."""
    convolve = type(layer).forward
    if feature_maps.device.type != "cpu" or feature_maps.dtype != torch.bfloat16 or not feature_maps.requires_grad:
        return convolve(layer, feature_maps)
    with disable_autocast(feature_maps):
        return convolve(layer, feature_maps.float()).to(feature_maps.dtype)
