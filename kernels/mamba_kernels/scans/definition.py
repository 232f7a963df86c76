"""Runs the algorithm that a method names, along any axis and in either direction.

From here on a and b have one shape, and h0 has that shape with a time axis of length 1.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.recording import play
from mamba_kernels.scans.blelloch import blelloch_scan
from mamba_kernels.scans.chunked import chunked_scan
from mamba_kernels.scans.heinsen import heinsen_scan
from mamba_kernels.scans.sequential import sequential_scan

ALGORITHMS = {
    "sequential": sequential_scan,
    "blelloch": blelloch_scan,
    "heinsen": heinsen_scan,
    "chunked": chunked_scan,
}


@functools.cache
def triton_launch() -> Any:
    """That module, and with it Triton, imported when first wanted."""
    return importlib.import_module("mamba_kernels.scans.fused.passes")


def states_dtype(a: Tensor, b: Tensor, h0: Tensor | None) -> torch.dtype:
    dtype = b.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    if h0 is not None and (h0.is_complex() or h0.dtype == torch.float64):
        dtype = torch.promote_types(dtype, h0.dtype)
    return dtype


def empty_states(a: Tensor, b: Tensor, h0: Tensor | None) -> Tensor:
    """Room for the result, laid out like b."""
    return torch.empty_like(b, dtype=states_dtype(a, b, h0))


def fastest_in_pytorch(b: Tensor, dim: int) -> str:
    """A loop does the least work, and wins once each of its turns has enough to do."""
    L = b.shape[dim]
    return "sequential" if L <= 16 or b.numel() // L >= 1024 else "blelloch"


def run(a: Tensor, b: Tensor, h0: Tensor | None, dim: int, reverse: bool, method: str) -> Tensor:
    if method == "triton":
        return play(triton_launch().forward, (a, b, h0), dim, reverse, states_dtype(a, b, h0))[0]

    h = empty_states(a, b, h0)
    if h.numel() == 0:
        return h
    algorithm = ALGORITHMS[fastest_in_pytorch(b, dim) if method == "auto" else method]
    wide = torch.promote_types(h.dtype, torch.float32)
    a, b = a.movedim(dim, -1).to(wide), b.movedim(dim, -1).to(wide)
    h0 = b.new_zeros(b.shape[:-1]) if h0 is None else h0.squeeze(dim).to(wide)
    states = algorithm(a.flip(-1), b.flip(-1), h0).flip(-1) if reverse else algorithm(a, b, h0)
    return h.copy_(states.movedim(-1, dim))
