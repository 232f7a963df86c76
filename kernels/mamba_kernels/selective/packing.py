"""Packed sequences: reading `cu_seqlens` on the host, and checking its values."""

from itertools import pairwise

import torch
from torch import Tensor

from mamba_kernels._runtime.operator import is_exporting_to_onnx
from mamba_kernels.selective.inputs import Inputs


def last_state_shape(inputs: Inputs) -> tuple[int, ...]:
    """(sequences, dim, N): a row for each of the batch, or for each packed sequence."""
    offsets = inputs.cu_seqlens
    return (inputs.u.shape[0] if offsets is None else offsets.shape[0] - 1, *inputs.A.shape)


def read(name: str, values: Tensor) -> list[int]:
    if is_exporting_to_onnx():
        raise NotImplementedError(f"{name} must be None in a model that is exported to ONNX")
    return values.tolist()


def read_offsets(cu_seqlens: Tensor, L: int) -> list[int]:
    """The offsets as integers, once they are seen to rise from 0 to L. Waits if on a GPU."""
    offsets = read("cu_seqlens", cu_seqlens)
    if offsets[0] != 0 or offsets[-1] != L:
        raise ValueError(
            f"cu_seqlens must run from 0 to L = {L}, got offsets from {offsets[0]} to {offsets[-1]}"
        )
    for index, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            raise ValueError(
                f"cu_seqlens must never decrease, got {start} then {end} at index {index}"
            )
    return offsets


def offsets_for_kernel(inputs: Inputs) -> Inputs:
    """Offsets on the CPU are checked and sent to u's device. Those on a GPU are left unread."""
    if inputs.cu_seqlens is None or not inputs.cu_seqlens.is_cpu:
        return inputs
    offsets = read_offsets(inputs.cu_seqlens, inputs.u.shape[2])
    return inputs._replace(cu_seqlens=send("cu_seqlens", offsets, inputs.cu_seqlens, inputs.u))


def send(name: str, values: list[int], source: Tensor, destination: Tensor) -> Tensor:
    """Checked values of the CPU tensor `source`, on the destination's device, without waiting."""
    if destination.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name} must be on {destination.device} while a CUDA graph is captured, got cpu"
        )
    # A copy of our own, which the caller cannot change while it is in flight.
    return torch.tensor(values, dtype=source.dtype, device="cpu").to(
        destination.device, non_blocking=True
    )
