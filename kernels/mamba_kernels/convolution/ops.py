"""The convolution's two operators."""

import torch
from torch import Tensor

from mamba_kernels._runtime import devices
from mamba_kernels._runtime.batching import as_channels
from mamba_kernels._runtime.checks import check_indices, check_real, check_shape, check_tensor
from mamba_kernels._runtime.operator import Operator
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.recording import Recording
from mamba_kernels.convolution import definition
from mamba_kernels.convolution.definition import Convolution, gradients
from mamba_kernels.selective.precision import real_dtype


def _check(c: Convolution) -> tuple[Convolution]:
    check_tensor("x", c.x)
    check_tensor("weight", c.weight, device := c.x.device)
    if c.x.ndim != 3:
        raise ValueError(f"x must have shape (batch, dim, L), got {tuple(c.x.shape)}")
    (sequences, dim, _), width = c.x.shape, c.weight.shape[-1]
    check_shape("weight", c.weight, (dim, width), "(dim, W)")
    if c.bias is not None:
        check_real("bias", c.bias, device, (dim,), "(dim,)")
    if c.cu_seqlens is not None:
        check_indices("cu_seqlens", c.cu_seqlens, device)
        sequences = c.cu_seqlens.shape[0] - 1
    if c.history is not None:
        check_real("history", c.history, device, (sequences, dim, width), "(sequences, dim, W)")
    return (c,)


def _fuses(c: Convolution) -> bool:
    fits = real_dtype(c) == torch.float32 and c.x.numel() != 0
    return fits and devices.uses_kernels("auto", c.x.device)


def _record(record: Recording, c: Convolution) -> Tensors | None:
    if not _fuses(c):
        return None
    from mamba_kernels.convolution.fused import record_forward

    return record_forward(record, c)


def _record_backward(record: Recording, du: Tensor, c: Convolution) -> Tensors | None:
    if not _fuses(c):
        return None
    from mamba_kernels.convolution.fused import record_backward

    return record_backward(record, du, c)


def _allocate_backward(du: Tensor, c: Convolution) -> Tensors:
    dim, width = c.weight.shape
    sums = c.x.new_empty(dim, width + 1, dtype=real_dtype(c))
    return torch.empty_like(c.x), torch.empty_like(c.x), sums


def _backward(kept: Tensors, options: tuple, needed: tuple, du: Tensor) -> Tensors:
    c = Convolution(*kept)
    return gradients(c, *CONVOLUTION_BACKWARD(du, c))


CONVOLUTION = Operator(
    "causal_convolution",
    results=("u",),
    definition=definition.definition,
    allocate=lambda c: [torch.empty_like(c.x)],
    record=_record,
    flops=lambda c: 2 * c.x.numel() * c.weight.shape[1],
    check=_check,
    keeps=Convolution._fields,
    backward=_backward,
    batched=as_channels,
)
CONVOLUTION_BACKWARD = Operator(
    "causal_convolution_backward",
    results=("dx", "dpre", "sums"),
    definition=definition.backward_definition,
    allocate=_allocate_backward,
    record=_record_backward,
    flops=lambda du, c: 4 * c.x.numel() * c.weight.shape[1],
    batched=as_channels,
)
