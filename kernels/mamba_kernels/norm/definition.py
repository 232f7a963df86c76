"""Layer norm and RMS norm over the last axis, in plain PyTorch.

    total = x + residual,    n = centred / sqrt(mean(centred^2) + eps),    y = n weight + bias

`centred` is the total less its mean in a layer norm, and the total itself in an RMS norm.
"""

import torch
from torch import Tensor

from mamba_kernels.selective.precision import real_dtype


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, rms: bool) -> list[Tensor]:
    y = _normalize(x.to(real_dtype((x, weight, bias))), eps, rms)[0] * weight
    return [(y if bias is None else y + bias).to(x.dtype)]


def add_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, eps: float, rms: bool
) -> list[Tensor]:
    """y and the total. y is made from the sum before that is rounded."""
    total = x.to(real_dtype((x, residual)), copy=residual is None)
    if residual is not None:
        total = total + residual
    return [norm(total, weight, bias, eps, rms)[0].to(x.dtype), total.to(total_dtype(x, residual))]


def gradients(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    rms: bool,
    twice: bool,
) -> list[Tensor | None]:
    """dx, dweight, dbias and, if `twice`, dx again in the total's dtype: that is dresidual."""
    dtype, N = real_dtype((dy, total, weight, bias)), weight.shape[0]
    n, scale = _normalize(total.to(dtype), eps, rms)
    wide = dy.to(dtype)
    g = wide * weight
    dx = g - n * (g * n).mean(-1, keepdim=True)
    if not rms:
        dx = dx - g.mean(-1, keepdim=True)
    dx = dx * scale if dtotal is None else dx * scale + dtotal
    dweight = (wide * n).sum_to_size(N).to(weight.dtype)
    dbias = None if bias is None else wide.sum_to_size(N).to(bias.dtype, copy=True)
    return [dx.to(dy.dtype), dweight, dbias, dx.to(total.dtype, copy=True) if twice else None]


def total_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    """The residual's. Without one, a total is only wanted in order to widen x."""
    return real_dtype([x]) if residual is None else residual.dtype


def _normalize(total: Tensor, eps: float, rms: bool) -> tuple[Tensor, Tensor]:
    """n, and the scale that made it."""
    centred = total if rms else total - total.mean(-1, keepdim=True)
    scale = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return centred * scale, scale
