"""Our operators, with the orders of arguments that earlier releases gave them."""

import functools
from typing import Any

import torch
from torch import Tensor

import mamba_kernels

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="cuda")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="cuda")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Any = None,
    initial_states: Any = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """The activation was the fourth argument in causal-conv1d 1.0, and the fifth in 1.1."""
    if activation is None and isinstance(seq_idx, str):
        activation, seq_idx = seq_idx, None
    if activation is None and isinstance(initial_states, str):
        activation, initial_states = initial_states, None
    return mamba_kernels.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation
    )


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """The same operator, since it runs on any device."""
    return causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation
    )


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """As in mamba-ssm 1.x."""
    return mamba_kernels.layer_norm_fn(
        *(x, weight, bias, residual),
        eps=eps,
        prenorm=prenorm,
        residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    """As in mamba-ssm 1.x, where eps comes last."""
    return layer_norm_fn(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


def layer_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    upcast: bool = False,
    **keywords: Any,
) -> Any:
    """The operator itself, which always upcasts. The releases' orders differ after `residual`."""
    for name in ("dropout_mask", "dropout_mask1"):
        if keywords.pop(name, None) is not None:
            raise NotImplementedError(f"{name} must be None, since the operator draws its own")
    return mamba_kernels.layer_norm_fn(x, weight, bias, residual, **keywords)


rms_norm_ref = functools.partial(layer_norm_ref, is_rms_norm=True)


def layer_norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    *,
    residual_dtype: torch.dtype | None = None,
    is_rms_norm: bool = False,
) -> tuple[Tensor]:
    """The first result of `_layer_norm_fwd`, which copies of 2.x's scan interface import."""
    return (layer_norm_fn(x, weight, bias, residual, eps, is_rms_norm=is_rms_norm),)
