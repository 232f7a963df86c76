"""The convolution's operators: forward, its gradients, and the update for decoding."""

import torch
from torch import Tensor

from mamba_kernels._runtime import devices
from mamba_kernels._runtime.batching import as_channels
from mamba_kernels._runtime.operator import Operator
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.recording import Recording
from mamba_kernels.convolution.checks import check_convolution, check_gradients, check_update
from mamba_kernels.convolution.definition import (
    Convolution,
    definition,
    gradients_definition,
    silu_backward,
)
from mamba_kernels.convolution.update import Update, advance
from mamba_kernels.selective.precision import real_dtype

WIDEST = 16  # The kernels unroll W x W taps. Wider filters take the PyTorch path.


def _fuses(tensors: Convolution | Update) -> bool:
    x, weight = tensors.x, tensors.weight
    fits = real_dtype(tensors) == torch.float32 and x.numel() != 0 and weight.shape[1] <= WIDEST
    return fits and devices.uses_kernels("auto", x.device)


def _record(
    record: Recording, c: Convolution, seq_idx: Tensor | None, silu: bool
) -> Tensors | None:
    if not _fuses(c):
        return None
    from mamba_kernels.convolution.fused.passes import record_forward

    return record_forward(record, c, seq_idx, silu)


def _record_gradients(
    record: Recording, du: Tensor, c: Convolution, seq_idx: Tensor | None, silu: bool
) -> Tensors | None:
    if not _fuses(c):
        return None
    from mamba_kernels.convolution.fused.passes import record_gradients

    return record_gradients(record, du, c, seq_idx, silu)


def _record_update(record: Recording, update: Update, silu: bool) -> Tensors | None:
    if not _fuses(update) or update.state.numel() == 0:
        return None
    from mamba_kernels.convolution.fused.update import record_update

    return record_update(record, update, silu)


def _allocate_gradients(du: Tensor, c: Convolution, *_: object) -> Tensors:
    return [torch.empty_like(c.x), *[x if x is None else x.new_empty(x.shape) for x in c[1:4]]]


def _backward(kept: Tensors, options: tuple, needed: tuple, du: Tensor) -> Tensors:
    return CONVOLUTION_GRADIENTS(du, Convolution(*kept[:-1]), kept[-1], *options)


def _update(update: Update, silu: bool) -> list[Tensor]:
    """Where a gradient may be wanted, the update is made of the convolution and its kernels."""
    return [advance(update, lambda c: CONVOLUTION(c, None, silu)[0])]


def _products(tensors: Convolution | Update) -> int:
    return tensors.x.numel() * tensors.weight.shape[1]


CONVOLUTION = Operator(
    "causal_convolution",
    results=("u",),
    definition=definition,
    allocate=lambda c, *_: [torch.empty_like(c.x)],
    record=_record,
    flops=lambda c, *_: 2 * _products(c),
    check=check_convolution,
    keeps=(*Convolution._fields, "seq_idx"),
    backward=_backward,
    batched=as_channels,
)
CONVOLUTION_GRADIENTS = Operator(
    "causal_convolution_gradients",
    results=("dx", "dweight", "dbias", "dhistory"),
    definition=gradients_definition,
    allocate=_allocate_gradients,
    record=_record_gradients,
    flops=lambda du, c, *_: 4 * _products(c),
    check=check_gradients,
    batched=as_channels,
)
CONVOLUTION_UPDATE = Operator(
    "causal_convolution_update",
    results=("u",),
    definition=_update,
    allocate=lambda update, silu: [torch.empty_like(update.x)],
    record=_record_update,
    flops=lambda update, silu: 2 * _products(update),
    check=check_update,
    mutates="state",
)


def _backward_in_parts(du: Tensor, c: Convolution) -> list[Tensor]:
    """dx, dpre, and the gradients of weight and bias side by side as (dim, W + 1)."""
    dtype = real_dtype(c)
    bias = c.weight.new_zeros(c.weight.shape[0]) if c.bias is None else c.bias
    wide = c._replace(x=c.x.to(dtype), weight=c.weight.to(dtype), bias=bias.to(dtype))
    dpre = silu_backward(du.to(dtype), CONVOLUTION(wide, None, False)[0])
    dx, dweight, dbias, _ = CONVOLUTION_GRADIENTS(dpre, wide, None, False)
    return [dx.to(c.x.dtype), dpre.to(c.x.dtype), torch.cat([dweight, dbias[:, None]], 1)]


def _allocate_parts(du: Tensor, c: Convolution) -> Tensors:
    dim, width = c.weight.shape
    sums = c.x.new_empty(dim, width + 1, dtype=real_dtype(c))
    return torch.empty_like(c.x), torch.empty_like(c.x), sums


# Nothing here calls this one, but exported programs may name it.
CONVOLUTION_BACKWARD = Operator(
    "causal_convolution_backward",
    results=("dx", "dpre", "sums"),
    definition=_backward_in_parts,
    allocate=_allocate_parts,
    record=lambda record, du, c: None,
    flops=lambda du, c: 4 * _products(c),
    batched=as_channels,
)
