"""The convolution's argument checks. They read no values, so they never wait for a GPU."""

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_real, check_shape, check_tensor, check_writable
from mamba_kernels.convolution.definition import Convolution
from mamba_kernels.convolution.update import Update


def check_activation(activation: object) -> bool:
    """Whether it names the SiLU."""
    if activation is None:
        return False
    if not isinstance(activation, str) or activation not in ("silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")
    return True


def check_convolution(
    c: Convolution, seq_idx: Tensor | None = None, silu: bool = True
) -> tuple[Convolution, Tensor | None, bool]:
    x, weight, bias, history, cu_seqlens = c
    check_tensor("x", x)
    if x.ndim != 3:
        raise ValueError(f"x must have shape (batch, dim, L), got {tuple(x.shape)}")
    _check_filter(x, weight, bias)
    sequences = x.shape[0]
    if seq_idx is not None:
        _check_integers("seq_idx", seq_idx, x.device)
        check_shape("seq_idx", seq_idx, (sequences, x.shape[2]), "(batch, L)")
    if cu_seqlens is not None:
        _check_integers("cu_seqlens", cu_seqlens, x.device)
        if seq_idx is not None:
            raise ValueError("seq_idx must be None beside cu_seqlens, got both")
        has_sequences = cu_seqlens.numel() > 1 or (cu_seqlens.numel() == 1 and x.shape[2] == 0)
        if sequences != 1 or cu_seqlens.ndim != 1 or not has_sequences:
            raise ValueError(
                "cu_seqlens must have shape (sequences + 1,), beside a batch of 1, "
                f"got {tuple(cu_seqlens.shape)} and a batch of {sequences}"
            )
        sequences = cu_seqlens.shape[0] - 1
    if history is not None:
        _check_past("history", history, x, weight, sequences)
    return c, seq_idx, silu


def check_gradients(du: Tensor, c: Convolution, seq_idx: Tensor | None, silu: bool) -> tuple:
    check_convolution(c, seq_idx, silu)
    check_real("du", du, c.x.device, c.x.shape, "(batch, dim, L)")
    return du, c, seq_idx, silu


def check_states(name: str, states: Tensor, x: Tensor, weight: Tensor) -> None:
    shape = x.shape[0], x.shape[1], weight.shape[1] - 1
    check_real(name, states, x.device, shape, "(batch, dim, W - 1)")


def check_update(update: Update, silu: bool) -> tuple[Update, bool]:
    x, state, weight, bias, cursors, indices = update
    check_tensor("x", x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x must have shape (batch, dim) or (batch, dim, L), got {tuple(x.shape)}")
    _check_filter(x, weight, bias)
    for name, vector in (("cache_seqlens", cursors), ("conv_state_indices", indices)):
        if vector is not None:
            _check_integers(name, vector, x.device)
            check_shape(name, vector, x.shape[:1], "(batch,)")
    _check_past("conv_state", state, x, weight, x.shape[0] if indices is None else None)
    check_writable("conv_state", state)
    return update, silu


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dim = x.shape[1]
    check_tensor("weight", weight, x.device)
    if weight.ndim != 2 or weight.shape[0] != dim or weight.shape[1] == 0:
        hint = ": pass a Conv1d's weight.squeeze(1)" if weight.ndim == 3 else ""
        raise ValueError(
            f"weight must have shape (dim, W), with x's dim = {dim} and W at least 1, "
            f"got {tuple(weight.shape)}{hint}"
        )
    if bias is not None:
        check_real("bias", bias, x.device, (dim,), "(dim,)")


def _check_past(name: str, past: Tensor, x: Tensor, weight: Tensor, rows: int | None) -> None:
    """`rows` is None for a pool, which may have any number."""
    check_tensor(name, past, x.device)
    dim, reach = x.shape[1], weight.shape[1] - 1
    fits = past.ndim == 3 and past.shape[1] == dim and past.shape[2] >= reach
    if not fits or (rows is not None and past.shape[0] != rows):
        raise ValueError(
            f"{name} must have shape (rows, dim, at least W - 1) = "
            f"({'any' if rows is None else rows}, {dim}, at least {reach}), got {tuple(past.shape)}"
        )


def _check_integers(name: str, value: object, device: torch.device) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must have dtype int32 or int64, got {value.dtype}")
    if value.device != device:
        raise ValueError(f"{name} must be on device {device} like the others, got {value.device}")
