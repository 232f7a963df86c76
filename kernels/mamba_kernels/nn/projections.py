"""When a layer may be left uncalled, and projections that leave time as the contiguous axis.

Inside the block a sequence has shape (batch, channels, L) and is stored as one
(channels, batch x L) matrix. A matmul reads or writes that order at no extra cost, so the block
uses a layer's weights directly, but only where nothing could tell that the layer was not called.
PyTorch's older ONNX exporter cannot follow `.mT` or `.unflatten`, so neither is used on its path.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels._runtime.private import convolves_as_usual, has_hooks
from mamba_kernels.nn.checks import is_exporting

# As PyTorch defines them, whatever is patched in later.
_LINEAR, _CONVOLUTION = nn.Linear.forward, nn.Conv1d.forward


def only_runs(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Whether calling the module runs this `forward` and nothing else: no wrapper and no hook."""
    kind = type(module)
    return kind.forward is forward and kind.__call__ is nn.Module.__call__ and not has_hooks(module)


def is_plain(weight: Any) -> bool:
    """Not sharded or quantised, as subclasses of Tensor are. Those of `torch.export` stand in."""
    return type(weight) is nn.Parameter or type(weight) is Tensor or is_exporting()


def is_bare(layer: nn.Module, forward: Callable[..., Any] = _LINEAR) -> bool:
    """Whether using the weights equals calling the layer, which is linear unless said."""
    kind = type(layer)
    # A parametrisation is a property, and may draw or iterate each time that it is read.
    computes_weights = hasattr(kind, "weight") or hasattr(kind, "bias")
    return only_runs(layer, forward) and not computes_weights and is_plain(layer.weight)


def is_bare_convolution(layer: Any) -> bool:
    """Whether using the weights equals calling the layer, as a causal depthwise convolution."""
    return (
        is_bare(layer, _CONVOLUTION)
        and convolves_as_usual(type(layer))
        and (layer.groups, layer.stride, layer.dilation) == (layer.in_channels, (1,), (1,))
        and layer.padding_mode == "zeros"
        and layer.padding in ((layer.kernel_size[0] - 1,), (0,))
    )


def as_matrix(x: Tensor) -> Tensor:
    """(batch, channels, L) -> (channels, batch x L)."""
    return x.transpose(0, 1).reshape(x.shape[1], x.shape[0] * x.shape[2])


def from_matrix(matrix: Tensor, like: Tensor) -> Tensor:
    """(channels, batch x L) -> (batch, channels, L), with the batch and L of `like`."""
    return matrix.view(matrix.shape[0], like.shape[0], like.shape[2]).transpose(0, 1)


def project(weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer over the channels of x: (batch, inputs, L) -> (batch, outputs, L)."""
    result = weight @ as_matrix(x)
    if bias is not None:
        result = result + bias.to(result.dtype)[:, None]
    return from_matrix(result, x)


def apply(layer: nn.Linear, x: Tensor) -> Tensor:
    """`project`, by calling the layer if it does more than multiply."""
    return (
        project(layer.weight, x, layer.bias)
        if is_bare(layer)
        else layer(x.transpose(1, 2)).transpose(1, 2)
    )


def project_up(in_proj: nn.Linear, hidden_states: Tensor) -> tuple[Tensor, ...]:
    """(batch, L, d_model) -> x and z, each (batch, dim, L)."""
    if not is_bare(in_proj):
        return _as_autocast(in_proj(hidden_states)).transpose(1, 2).chunk(2, dim=1)
    # Cast once, so that both matmuls keep the same copy.
    inputs, bias = _as_autocast(hidden_states).contiguous().transpose(1, 2), in_proj.bias
    # Two matmuls, so that backward need not concatenate the gradients of x and z.
    x_weight, z_weight = in_proj.weight.chunk(2)
    x_bias, z_bias = (None, None) if bias is None else bias.chunk(2)
    return project(x_weight, inputs, x_bias), project(z_weight, inputs, z_bias)


def project_down(out_proj: nn.Linear, y: Tensor) -> Tensor:
    """(batch, dim, L) -> (batch, L, d_model)."""
    if not is_bare(out_proj):
        return out_proj(y.transpose(1, 2))
    tokens = as_matrix(y).t()  # (batch x L, dim), without a copy
    return out_proj(tokens).reshape(y.shape[0], y.shape[2], out_proj.weight.shape[0])


def is_autocasting(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float64:
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def _as_autocast(x: Tensor) -> Tensor:
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_autocasting(x) else x


def widen(tensor: Tensor) -> Tensor:
    """At least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
