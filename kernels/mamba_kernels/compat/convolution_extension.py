"""causal-conv1d's compiled module, which projects call from autograd Functions of their own."""

from typing import Any

import torch
from torch import Tensor

from mamba_kernels import causal_conv1d_fn, causal_conv1d_update


@torch.no_grad()
def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    wanted, activation = final_states_out is not None, "silu" if silu_activation else None
    result = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, wanted, final_states_out, activation
    )
    return result[0] if wanted else result


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Any, ...]:
    """The gradients of x (written into `dx`, if given), weight, bias and the initial states."""
    if return_dinitial_states and initial_states is None:
        raise ValueError("return_dinitial_states needs initial_states, got None")
    given = {"x": x, "weight": weight, "bias": bias, "initial_states": initial_states}
    leaves: dict[str, Any] = {
        name: tensor.detach().requires_grad_()
        for name, tensor in given.items()
        if tensor is not None
    }
    with torch.enable_grad():
        outputs = causal_conv1d_fn(
            **leaves,
            seq_idx=seq_idx,
            return_final_states=dfinal_states is not None,
            activation="silu" if silu_activation else None,
        )
    douts = [dout] if dfinal_states is None else [dout, dfinal_states]
    found = dict(zip(leaves, torch.autograd.grad(outputs, [*leaves.values()], douts), strict=True))
    dx = found["x"] if dx is None else dx.copy_(found["x"])
    dinitial_states = found["initial_states"] if return_dinitial_states else None
    return dx, found["weight"], found.get("bias"), dinitial_states


@torch.no_grad()
def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )


def forward_of_any_version(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """The number of arguments tells the version."""
    match rest:
        case (silu,):  # 1.0
            return forward(x, weight, bias, None, None, None, silu)
        case (seq_idx, silu):  # 1.1
            return forward(x, weight, bias, seq_idx, None, None, silu)
        case (_, _, _, _):  # 1.2 and on
            return forward(x, weight, bias, *rest)
    raise TypeError(f"causal_conv1d_fwd takes 4, 5 or 7 arguments, got {3 + len(rest)}")


def backward_of_any_version(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, *rest: Any
) -> tuple[Any, ...]:
    match rest:
        case (dx, silu):  # 1.0
            return backward(x, weight, bias, dout, None, None, None, dx, False, silu)[:3]
        case (seq_idx, dx, silu):  # 1.1
            return backward(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)[:3]
        case (_, _, _, _, _, _):  # 1.2 and on
            return backward(x, weight, bias, dout, *rest)
    raise TypeError(f"causal_conv1d_bwd takes 6, 7 or 10 arguments, got {4 + len(rest)}")
