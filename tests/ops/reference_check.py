"""Comparison of a float32 operator with its float64 reference implementation."""

import copy

import torch
from torch import nn
from torch.nn import functional

from v2gcli.ops.layers import LinearBatchNormActivation


def make_randomised_layer(in_channels, out_channels, **options):
    """Build a layer with random BatchNorm scales of both signs, and random running statistics."""
    layer = LinearBatchNormActivation(in_channels, out_channels, **options)
    for tensor in (layer.norm.weight, layer.norm.bias, layer.norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.norm.running_var, 0.5, 2)
    return layer


def apply_reference_layers(x, *layers):
    for layer in layers:
        rows = layer.norm(layer.linear(x).flatten(0, -2))
        x = functional.leaky_relu(rows, layer.slope).view(*x.shape[:-1], -1)
    return x


def make_edge_case_masks(batch, points):
    """Return masks of four views, including an empty view, a single-point view and a full view."""
    visible = torch.rand(batch, 4, points) < 0.4
    visible[:, :2] = False
    visible[:, 1, -1] = visible[0, 2] = True
    return visible


def assert_matches_reference(optimised, reference, inputs, modules=(), *, device="cpu", training=True, tolerance=1e-4):
    """Compare outputs, gradients and buffers of `optimised` and `reference`, called on (*inputs, *modules)."""
    actual = _run_forward_backward(optimised, inputs, modules, device, torch.float32, training)
    expected = _run_forward_backward(reference, inputs, modules, "cpu", torch.float64, training)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        # The gradient of a bias before BatchNorm is pure rounding error, which scales with the other gradients.
        minimum_scale = 10 if name.endswith("linear.bias") else 1
        absolute_tolerance = tolerance * max(minimum_scale, value.abs().max().item())
        torch.testing.assert_close(
            actual[name], value, rtol=0, atol=absolute_tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def _run_forward_backward(function, inputs, modules, device, dtype, training):
    modules = copy.deepcopy(nn.ModuleList(modules)).to(device, dtype).train(training)
    inputs = [x.detach().to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device) for x in inputs]
    output = function(*inputs, *modules)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output))
    results = {"output": output, **dict(modules.named_buffers())}
    results |= {f"gradient of input {index}": x.grad for index, x in enumerate(inputs) if x.requires_grad}
    results |= {f"gradient of {name}": parameter.grad for name, parameter in modules.named_parameters()}
    return {name: value.detach().cpu().double() for name, value in results.items()}
