"""The public `layer_norm_fn` and `rms_norm_fn`."""

import math
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_flag, check_tensor
from mamba_kernels.norm.checks import check_like, check_number, check_parameters
from mamba_kernels.norm.ops import ADD_NORM, NORM
from mamba_kernels.selective.precision import real_dtype


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Add the residual and normalise over the last axis, as mamba-ssm's function does.

        total = dropout(rowscale x) + dropout(x1) + residual,    y = norm(total) weight + bias

    Tensors may have any strides and any mix of real dtypes. Sums are in float32, or in float64 if a
    tensor is, and gradients have the same bits on every run. On a GPU the residual and the norm are
    one Triton kernel each way; dropout, `rowscale` and `x1` are PyTorch in front of it. It is all
    plain PyTorch elsewhere, in float64, and for N over 32,768.

    Args:
        x: (..., N).
        weight: (N,).
        bias: (N,), or None.
        residual: Added to x, with the same shape.
        x1: A parallel branch, also added, with the same shape. Not with `rowscale`.
        weight1: With `bias1`, the parameters of a second output from the same total.
        bias1: (N,).
        eps: Added to the variance.
        dropout_p: The share of x and x1 to drop. It applies whenever it is not 0.
        rowscale: A factor for each row of x, (...).
        prenorm: Whether to return the total too, as the next layer's residual.
        residual_in_fp32: Whether the total is float32 when there is no residual. With one, the
            total has the residual's dtype.
        is_rms_norm: Whether to leave the mean in, and only scale.
        return_dropout_mask: Whether to return which elements of x and of x1 were kept. Each mask
            is None if nothing was drawn for it.

    Returns:
        y, with the shape and dtype of x. If more is asked for, a tuple in this order: y, the second
            output, the total, and the two masks.
    """
    eps, dropout_p = check_number("eps", eps), check_number("dropout_p", dropout_p, below=1)
    rms, prenorm = check_flag("is_rms_norm", is_rms_norm), check_flag("prenorm", prenorm)
    widens = check_flag("residual_in_fp32", residual_in_fp32)
    returns_masks = check_flag("return_dropout_mask", return_dropout_mask)
    if weight1 is None and bias1 is not None:
        raise ValueError("bias1 must be None when weight1 is, got a value")

    masks: list[Tensor | None] = [None, None]
    if x1 is None and weight1 is None and rowscale is None and dropout_p == 0:
        check_tensor("x", x)
        if residual is not None or (prenorm and widens and x.dtype.itemsize < 4):
            y, total = ADD_NORM(x, weight, bias, residual, eps, rms)
        else:
            y, total = NORM(x, weight, bias, eps, rms)[0], x
        outputs = [y]
    else:
        parameters = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
        for pair, suffix in zip(parameters, ("", "1"), strict=False):
            check_parameters(x, *pair, suffix)
        total, masks = _add_branches(x, x1, residual, rowscale, dropout_p)
        outputs = [NORM(total, *pair, eps, rms)[0].to(x.dtype) for pair in parameters]
        if residual is not None or not widens:
            total = total.to(x.dtype if residual is None else residual.dtype)

    results = (*outputs, *([total] if prenorm else []), *(masks if returns_masks else []))
    return results[0] if len(results) == 1 else results


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm=True`: y = total / sqrt(mean(total^2) + eps) weight."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, True, return_dropout_mask,
    )  # fmt: skip


def _add_branches(
    x: Tensor, x1: Tensor | None, residual: Tensor | None, rowscale: Tensor | None, dropout_p: float
) -> tuple[Tensor, list[Tensor | None]]:
    """The total, in at least float32, and the masks of x and x1."""
    check_like("x1", x1, x)
    check_like("residual", residual, x)
    dtype = real_dtype((x, x1, residual, rowscale))
    total = x.to(dtype)
    if rowscale is not None:
        check_tensor("rowscale", rowscale, x.device)
        if x1 is not None:
            raise ValueError("rowscale must be None beside x1, got both")
        if rowscale.numel() != math.prod(x.shape[:-1]):
            raise ValueError(
                f"rowscale must have a value for each row of x, {tuple(x.shape[:-1])}, "
                f"got shape {tuple(rowscale.shape)}"
            )
        total = total * rowscale.reshape(*x.shape[:-1], 1)
    total, mask = _dropout(total, dropout_p)
    mask1 = None
    if x1 is not None:
        branch, mask1 = _dropout(x1.to(dtype), dropout_p)
        total = total + branch
    return total if residual is None else total + residual, [mask, mask1]


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    return (x, None) if p == 0 else torch.native_dropout(x, p, True)
