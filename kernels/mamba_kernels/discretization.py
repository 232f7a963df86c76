"""From the equation h' = A h + B u to the recurrence h[t] = A_bar h[t-1] + B_bar u[t]."""

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_broadcast, check_choice, check_tensor


def zoh(delta: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Zero-order hold: exact if u is constant during the step. B_bar = (A_bar - 1) / A * B."""
    return torch.exp(delta * A), exprel(delta * A) * delta * B


def bilinear(delta: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """The trapezoid rule: follow the mean of the slopes at the two ends of the step."""
    half_step = delta * A / 2
    return (1 + half_step) / (1 - half_step), delta * B / (1 - half_step)


def euler(delta: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Follow the slope at the start of the step. Diverges once |1 + delta A| > 1."""
    return 1 + delta * A, delta * B


def mamba(delta: Tensor, A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    """Zero-order hold for A and Euler for B, which released checkpoints were trained with."""
    return torch.exp(delta * A), delta * B


def exprel(x: Tensor) -> Tensor:
    """(exp(x) - 1) / x, which is 1 at x = 0.

    Near 0 the quotient's derivative is a difference of two huge terms, even with expm1, so
    there we sum the series 1 + x/2! + x^2/3! + ... until its terms fall below rounding.
    """
    near_zero = x.abs() < 0.5
    # Each branch sees only values that are safe for it: `where` lets a NaN gradient through.
    small, large = torch.where(near_zero, x, 0), torch.where(near_zero, 1, x)
    terms = 16 if x.dtype in (torch.float64, torch.complex128) else 9
    series = torch.ones_like(x)
    for k in range(terms, 1, -1):
        series = 1 + series * small / k
    return torch.where(near_zero, series, (torch.exp(large) - 1) / large)


RULES = {"zoh": zoh, "bilinear": bilinear, "euler": euler, "mamba": mamba}


def discretize(delta: Tensor, A: Tensor, B: Tensor, rule: str = "mamba") -> tuple[Tensor, Tensor]:
    """Turn h' = A h + B u into h[t] = A_bar h[t-1] + B_bar u[t], for a step of length delta.

    A is diagonal, so everything is elementwise, and the three tensors broadcast. Half precision
    is computed in fp32.

    Args:
        delta: The step's length.
        A: The diagonal of the state matrix, real or complex.
        B: The input's weights, real or complex.
        rule: `"zoh"` (exact, and accurate as delta·A goes to 0), `"bilinear"`, `"euler"`, or
            `"mamba"`: exp(delta·A) with delta·B, which released checkpoints use.

    Returns:
        `(A_bar, B_bar)`, in the dtype that the three inputs promote to. Each has the broadcast
        shape of the inputs that the rule computes it from.
    """
    check_choice("rule", rule, tuple(RULES))
    check_tensor("delta", delta, allow_complex=True)
    check_tensor("A", A, delta.device, allow_complex=True)
    check_tensor("B", B, delta.device, allow_complex=True)
    check_broadcast("A", A, "delta", delta)
    check_broadcast("B", B, "delta", delta)
    check_broadcast("B", B, "A", A)
    dtype = torch.promote_types(torch.promote_types(delta.dtype, A.dtype), B.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    A_bar, B_bar = RULES[rule](delta.to(wide), A.to(wide), B.to(wide))
    return A_bar.to(dtype), B_bar.to(dtype)
