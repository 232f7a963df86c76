"""The public `causal_conv1d_fn` and `causal_conv1d_update`, and the block's way in."""

from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_flag, check_writable
from mamba_kernels.convolution.checks import check_activation, check_convolution, check_states
from mamba_kernels.convolution.definition import Convolution, last_steps
from mamba_kernels.convolution.ops import CONVOLUTION, CONVOLUTION_GRADIENTS, CONVOLUTION_UPDATE
from mamba_kernels.convolution.update import Update


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolve each channel with its own short filter, as causal-conv1d's function does.

        out[t] = activation(bias + sum over lag < W of weight[W - 1 - lag] x[t - lag])

    Every argument works with any strides and any mix of real dtypes. Sums are in float32, or in
    float64 if a tensor is, and gradients have the same bits on every run. On a GPU this is a Triton
    kernel each way. It is plain PyTorch elsewhere, in float64, and for W over 16.

    Args:
        x: (batch, dim, L). Fastest with a stride of 1 along L or along dim.
        weight: (dim, W). Its last column multiplies the current step.
        bias: (dim,).
        seq_idx: The id of each step's sequence, (batch, L), int32 or int64. A step reads only steps
            with its own id, and not even a NaN crosses. A negative id is padding, which gives 0.
        initial_states: The inputs before x, newest last, (batch, dim, W - 1). Zero by default.
            With `seq_idx`, they belong to the sequence of step 0.
        return_final_states: Whether to return the last W - 1 inputs too. Not with `seq_idx`.
        final_states_out: Where `return_final_states` writes them, (batch, dim, W - 1). It may be
            `initial_states` itself.
        activation: None, or "silu" or "swish", which are the same.

    Returns:
        The output, with the shape, dtype and layout of x; or that and the final states.
    """
    silu = check_activation(activation)
    c = Convolution(x, weight, bias, None, None)
    returns_states = check_flag("return_final_states", return_final_states)
    if initial_states is None and not returns_states:
        return CONVOLUTION(c, seq_idx, silu)[0]

    check_convolution(c, seq_idx)
    if initial_states is not None:
        check_states("initial_states", initial_states, x, weight)
    if not returns_states:
        return CONVOLUTION(c._replace(history=initial_states), seq_idx, silu)[0]
    if seq_idx is not None:
        raise ValueError("return_final_states must be False beside seq_idx, got True")
    if final_states_out is not None:
        check_states("final_states_out", final_states_out, x, weight)
        check_writable("final_states_out", final_states_out)
        if initial_states is not None and torch.is_grad_enabled():
            initial_states = initial_states.clone()  # Backward needs what may be overwritten.

    out = CONVOLUTION(c._replace(history=initial_states), None, silu)[0]
    reach = weight.shape[1] - 1
    # No branch on a short L, which an exported model would not keep.
    recent = x[..., -reach:] if reach else x[..., :0]
    before = x.new_zeros(*x.shape[:2], reach) if initial_states is None else initial_states
    final = last_steps(torch.cat([before.to(x.dtype), recent], 2), reach)
    return out, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continue `causal_conv1d_fn` by a step or a few, overwriting `conv_state` with the inputs.

    On a GPU this is one Triton kernel, which can be compiled and captured in a CUDA graph.
    Whenever a gradient may be wanted, it is `causal_conv1d_fn` and a few copies instead, so that
    gradients flow through the output and the state: decode under `torch.no_grad()`.

    Args:
        x: The new inputs, (batch, dim) or (batch, dim, L).
        conv_state: The earlier inputs, newest last, (batch, dim, slots) with at least W - 1 slots.
            With `conv_state_indices`, (pool, dim, slots). Any real dtype and strides.
        weight: (dim, W).
        bias: (dim,).
        activation: None, or "silu" or "swish", which are the same.
        cache_seqlens: How many steps each row has seen, (batch,), int32 or int64. The state is
            then a ring: nothing moves, and x is written from slot `cache_seqlens % slots` on.
        conv_state_indices: The row of the pool for each row of x, (batch,), int32 or int64. A
            negative index gives zero output and changes no state. An index past the pool, or one
            that repeats, raises. The Triton kernel leaves them unread by the host: there such rows
            get NaN output, and change no state.

    Returns:
        The output, with the shape and dtype of x.
    """
    update = Update(x, conv_state, weight, bias, cache_seqlens, conv_state_indices)
    return CONVOLUTION_UPDATE(update, check_activation(activation))[0]


def convolve(c: Convolution, seq_idx: Tensor | None = None, silu: bool = True) -> Tensor:
    """u, with the shape and dtype of x. Differentiable."""
    return CONVOLUTION(c, seq_idx, silu)[0]


def convolve_backward(
    c: Convolution, du: Tensor, seq_idx: Tensor | None = None, silu: bool = True
) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias and history."""
    gradients = CONVOLUTION_GRADIENTS(du, c, seq_idx, silu)
    return tuple([None if x is None else dx for x, dx in zip(c[:4], gradients, strict=True)])
