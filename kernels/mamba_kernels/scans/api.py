"""The public `scan`."""

from numbers import Integral

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import (
    check_broadcast,
    check_choice,
    check_shape,
    check_tensor,
    is_numpy_bool,
)
from mamba_kernels.scans.definition import Scan
from mamba_kernels.scans.ops import SCAN

METHODS = ("auto", "sequential", "blelloch", "heinsen", "chunked", "triton")


def scan(
    gates: Tensor,
    tokens: Tensor,
    initial_state: Tensor | None = None,
    *,
    dim: int = -1,
    reverse: bool = False,
    method: str = "auto",
) -> Tensor:
    """Solve h[t] = gates[t] * h[t-1] + tokens[t] along one axis.

    Real or complex, of any rank, length and strides, and differentiable to any order in all
    three tensors. Half precision accumulates in fp32, and float64 stays float64.

    Every method but `"sequential"` multiplies runs of gates together. If gates above 1 make such
    a product overflow, later states are inf or NaN even where a loop's would be finite.

    Args:
        gates: What each step keeps of the state. Broadcasts against `tokens`.
        tokens: What each step adds.
        initial_state: The state before the first step, shaped as the result without `dim`.
            Zero by default.
        dim: The axis of time.
        reverse: Run from the last step to the first, as flip, scan, flip would.
        method: `"sequential"`, `"blelloch"`, `"heinsen"`, `"chunked"`, `"triton"` or `"auto"`.
            `"heinsen"` loses accuracy as the sum of log|gates| grows, and `"auto"` never takes
            it. `"triton"` needs a GPU, or `TRITON_INTERPRET=1`.

    Returns:
        The states h, in the shape and dtype of `gates * tokens`. A float64 or complex initial
        state promotes them; an fp32 one leaves half precision as it is.
    """
    check_choice("method", method, METHODS)
    check_tensor("tokens", tokens, allow_complex=True)
    device = tokens.device
    check_tensor("gates", gates, device, allow_complex=True)
    if gates.shape != tokens.shape:
        check_broadcast("gates", gates, "tokens", tokens)
        gates, tokens = torch.broadcast_tensors(gates, tokens)
    dim = _time_axis(dim, tokens)
    if not (isinstance(reverse, bool) or is_numpy_bool(reverse)):
        raise TypeError(f"reverse must be True or False, got {reverse!r}")
    if initial_state is not None:
        check_tensor("initial_state", initial_state, device, allow_complex=True)
        state_shape = tokens.shape[:dim] + tokens.shape[dim + 1 :]
        check_shape("initial_state", initial_state, state_shape, f"(tokens without axis {dim})")
        initial_state = initial_state.unsqueeze(dim)
    return SCAN(Scan(gates, tokens, initial_state, dim, bool(reverse), method))[0]


def _time_axis(dim: int, tokens: Tensor) -> int:
    rank = tokens.ndim
    if not isinstance(dim, (int, Integral)) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer, got {dim!r}")
    if rank == 0:
        raise ValueError("tokens must have an axis of time, got a tensor of shape ()")
    if not -rank <= dim < rank:
        raise ValueError(
            f"dim must be from {-rank} to {rank - 1} for tokens of shape {tuple(tokens.shape)}, "
            f"got {dim}"
        )
    return int(dim) % rank
