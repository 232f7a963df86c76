"""The selective scan as a plain loop, under the name that mamba-ssm gives its own."""

from typing import Any

from torch import Tensor

from mamba_kernels.selective.api import selective_scan


def selective_scan_ref(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """`selective_scan` with `method="sequential"`: one step at a time, in plain PyTorch.

    It shares no kernel with the fast methods, so it can check them. It has derivatives of every
    order, and keeps every state for them: (batch, dim, N, L) numbers.
    """
    arguments = u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
    return selective_scan(*arguments, method="sequential")
