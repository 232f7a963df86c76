"""The norm's operators. `add_norm` stands apart since its backward keeps the total, and not x."""

from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime import devices
from mamba_kernels._runtime.operator import Operator
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.recording import Recording
from mamba_kernels.norm import definition
from mamba_kernels.norm.checks import check_add_norm, check_gradients, check_norm
from mamba_kernels.norm.definition import total_dtype
from mamba_kernels.selective.precision import real_dtype

WIDEST = 32768  # A program holds whole rows. Wider ones take the PyTorch path.


def _fuses(record: Recording) -> bool:
    x = record.inputs[0]
    fits = real_dtype(record.inputs) == torch.float32 and x.numel() != 0 and x.shape[-1] <= WIDEST
    return fits and devices.uses_kernels("auto", x.device)


def _record_norm(
    record: Recording, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool
) -> Tensors | None:
    if not _fuses(record):
        return None
    from mamba_kernels.norm.fused.passes import record_forward

    return record_forward(record, x, weight, bias, None, eps, rms, None)[:1]


def _record_add_norm(
    record: Recording,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    rms: bool,
) -> Tensors | None:
    if not _fuses(record):
        return None
    from mamba_kernels.norm.fused.passes import record_forward

    return record_forward(record, x, weight, bias, residual, eps, rms, total_dtype(x, residual))


def _record_gradients(record: Recording, *arguments: Any) -> Tensors | None:
    if not _fuses(record):
        return None
    from mamba_kernels.norm.fused.passes import record_gradients

    return record_gradients(record, *arguments)


def _allocate_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *_: object
) -> Tensors:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=total_dtype(x, residual))


def _allocate_gradients(
    dy: Tensor, dtotal: Tensor | None, total: Tensor, weight: Tensor, bias: Tensor | None,
    eps: float, rms: bool, twice: bool,
) -> Tensors:  # fmt: skip
    models = dy, weight, bias, total if twice else None
    return [None if x is None else x.new_empty(x.shape) for x in models]


def _norm_backward(kept: Tensors, options: tuple, needed: tuple, dy: Tensor) -> Tensors:
    (x, weight, bias), (eps, rms) = kept, options
    return NORM_GRADIENTS(dy, None, x, weight, bias, eps, rms, False)[:3]


def _add_norm_backward(
    kept: Tensors, options: tuple, needed: tuple, dy: Tensor | None, dtotal: Tensor | None
) -> Tensors:
    if dy is None:
        return dtotal, None, None, dtotal
    (total, weight, bias), (eps, rms) = kept, options
    twice = needed[3] and total.dtype != dy.dtype
    dx, dweight, dbias, dresidual = NORM_GRADIENTS(dy, dtotal, total, weight, bias, eps, rms, twice)
    return dx, dweight, dbias, dresidual if twice else dx


NORM = Operator(
    "norm",
    results=("y",),
    definition=definition.norm,
    allocate=lambda x, *_: [x.new_empty(x.shape)],
    record=_record_norm,
    flops=lambda x, *_: 4 * x.numel(),
    check=check_norm,
    keeps=("x", "weight", "bias"),
    backward=_norm_backward,
)
ADD_NORM = Operator(
    "add_norm",
    results=("y", "total"),
    definition=definition.add_norm,
    allocate=_allocate_add_norm,
    record=_record_add_norm,
    flops=lambda x, *_: 5 * x.numel(),
    check=check_add_norm,
    keeps=("total", "weight", "bias"),
    backward=_add_norm_backward,
)
NORM_GRADIENTS = Operator(
    "norm_gradients",
    results=("dx", "dweight", "dbias", "dresidual"),
    definition=definition.gradients,
    allocate=_allocate_gradients,
    record=_record_gradients,
    flops=lambda dy, *_: 8 * dy.numel(),
    check=check_gradients,
)
