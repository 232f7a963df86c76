"""The norm's argument checks. They read no values, so they never wait for a GPU."""

import sys
from numbers import Real

from torch import Tensor

from mamba_kernels._runtime.checks import check_real, check_tensor


def check_number(name: str, value: object, below: float = sys.float_info.max) -> float:
    """Require 0 <= value < below, which a NaN is not."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not 0 <= number < below:
        limit = "finite" if below == sys.float_info.max else f"less than {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, got {number}")
    return number


def check_like(name: str, value: Tensor | None, x: Tensor) -> None:
    if value is not None:
        check_real(name, value, x.device, x.shape, "(..., N) of x")


def check_parameters(x: Tensor, weight: Tensor, bias: Tensor | None, suffix: str = "") -> None:
    check_tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x must have shape (..., N), got ()")
    check_real("weight" + suffix, weight, x.device, x.shape[-1:], "(N,)")
    if bias is not None:
        check_real("bias" + suffix, bias, x.device, x.shape[-1:], "(N,)")


def check_norm(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> tuple:
    check_parameters(x, weight, bias)
    return x, weight, bias, *options


def check_add_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: object
) -> tuple:
    check_parameters(x, weight, bias)
    check_like("residual", residual, x)
    return x, weight, bias, residual, *options


def check_gradients(
    dy: Tensor,
    dtotal: Tensor | None,
    total: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: object,
) -> tuple:
    check_parameters(total, weight, bias)
    check_like("dy", dy, total)
    check_like("dtotal", dtotal, total)
    return dy, dtotal, total, weight, bias, *options
