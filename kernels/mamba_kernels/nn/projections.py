"""Projections that leave time as the contiguous axis, so that the block never copies to transpose.

Inside the block a sequence has shape (batch, channels, L) and is stored as one
(channels, batch x L) matrix. A matmul reads or writes that order at no extra cost.
"""

from torch import Tensor, nn

from mamba_kernels._runtime.private import has_hooks


def as_matrix(x: Tensor) -> Tensor:
    """(batch, channels, L) -> (channels, batch x L)."""
    return x.transpose(0, 1).flatten(1)


def project(weight: Tensor, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer over the channels of x: (batch, inputs, L) -> (batch, outputs, L)."""
    result = weight @ as_matrix(x)
    if bias is not None:
        result = result + bias.to(result.dtype)[:, None]
    return result.view(weight.shape[0], x.shape[0], x.shape[2]).transpose(0, 1)


def is_bare(layer: nn.Module) -> bool:
    """Whether using the weights equals calling the layer: no adapter, quantisation or hook."""
    return type(layer).forward is nn.Linear.forward and not has_hooks(layer)


def apply(layer: nn.Linear, x: Tensor) -> Tensor:
    """`project`, by calling the layer if it does more than multiply."""
    return (
        project(layer.weight, x, layer.bias)
        if is_bare(layer)
        else layer(x.transpose(1, 2)).transpose(1, 2)
    )
