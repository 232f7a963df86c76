"""Checks of the block's and the model's arguments."""

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_indices
from mamba_kernels._runtime.private import in_transform


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def count_sequences(name: str, batched: Tensor, cu_seqlens: Tensor | None) -> int:
    """The rows that a state has for `batched`, whose first axes are (batch, L)."""
    if cu_seqlens is None:
        return batched.shape[0]
    check_indices("cu_seqlens", cu_seqlens, batched.device)
    if batched.shape[0] != 1:
        raise ValueError(
            f"{name} must have batch 1 when cu_seqlens packs it, got {tuple(batched.shape)}"
        )
    count, L = cu_seqlens.shape[0], batched.shape[1]
    if count == 0 or (count == 1 and L != 0):
        raise ValueError(f"cu_seqlens must run from 0 to L = {L}, got only {count} offsets")
    return count - 1


def check_tokens(input_ids: object, embeddings: Tensor, *, wait: bool = False) -> None:
    """Values on a GPU are read only if `wait`; otherwise PyTorch's embedding asserts on them."""
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor, got {type(input_ids).__name__}")
    if input_ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids must have dtype int32 or int64, got {input_ids.dtype}")
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids must have shape (batch, L), got {tuple(input_ids.shape)}")
    if input_ids.device != embeddings.device:
        raise ValueError(
            f"input_ids must be on the model's device {embeddings.device}, got {input_ids.device}"
        )
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or in_transform()
    if (wait or input_ids.is_cpu) and not traced and input_ids.numel():
        low, high = map(int, input_ids.aminmax())
        if low < 0 or high >= len(embeddings):
            raise ValueError(
                f"input_ids must be from 0 to {len(embeddings) - 1}, got ids from {low} to {high}"
            )
