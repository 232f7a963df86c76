"""The sequential scan as a loop that exporters keep. A traced Python loop would fix the length."""

import torch
from torch import Tensor

from mamba_kernels._runtime.private import traceable_loop
from mamba_kernels.scans.sequential import sequential_scan


def traceable_scan(a: Tensor, b: Tensor, h0: Tensor) -> Tensor:
    """Gates a and tokens b (..., L), and the state h0 (...) before them, give states (..., L)."""
    if not (traceable_loop or torch.jit.is_tracing()):
        return sequential_scan(a, b, h0)
    a, b = (x.detach().permute(x.ndim - 1, *range(x.ndim - 1)).contiguous() for x in (a, b))
    if torch.jit.is_tracing():
        states = torch.jit.script(_loop)(a, b, h0)  # type: ignore[attr-defined]
    else:
        states = traceable_loop(_step, [h0.detach().contiguous()], [a, b], ())[1]
    return states.permute(*range(1, states.ndim), 0)


def _step(h: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
    h = a * h + b
    return [h, h.clone()]


def _loop(a: Tensor, b: Tensor, h: Tensor) -> Tensor:
    states = []
    for t in range(a.shape[0]):
        h = a[t] * h + b[t]
        states.append(h)
    return torch.stack(states)
