"""The scan in plain PyTorch, by any of its algorithms, along any axis and in either direction."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mamba_kernels._runtime.operator import is_exporting_to_onnx
from mamba_kernels.scans.blelloch import blelloch_scan
from mamba_kernels.scans.chunked import chunked_scan
from mamba_kernels.scans.heinsen import heinsen_scan
from mamba_kernels.scans.sequential import sequential_scan
from mamba_kernels.scans.traceable import traceable_scan

ALGORITHMS: dict[str, Callable[..., Tensor]] = {
    "sequential": sequential_scan,
    "blelloch": blelloch_scan,
    "heinsen": heinsen_scan,
    "chunked": chunked_scan,
}


class Scan(NamedTuple):
    a: Tensor
    b: Tensor  # with a's shape
    h0: Tensor | None  # with that shape, but for a time axis of length 1
    dim: int
    reverse: bool
    method: str


def definition(scan: Scan) -> list[Tensor]:
    """Whatever the method, since autograd cannot follow Heinsen's through a zero."""
    algorithm = traceable_scan if is_exporting_to_onnx() else fastest(scan.b, scan.dim)
    return [solve(algorithm, scan).to(states_dtype(scan))]


def solve(algorithm: Callable[..., Tensor], scan: Scan) -> Tensor:
    """The states, in at least single precision."""
    a, b, h0, dim, reverse, _ = scan
    wide = torch.promote_types(states_dtype(scan), torch.float32)
    if b.shape[dim] == 0:
        return (a * b).to(wide)
    last = b.ndim - 1  # The older ONNX exporter cannot move an axis to -1.
    a, b = a.movedim(dim, last).to(wide), b.movedim(dim, last).to(wide)
    h0 = b.new_zeros(b.shape[:-1]) if h0 is None else h0.squeeze(dim).to(wide)
    states = algorithm(a.flip(-1), b.flip(-1), h0).flip(-1) if reverse else algorithm(a, b, h0)
    return states.movedim(last, dim)


def fastest(b: Tensor, dim: int) -> Callable[..., Tensor]:
    """A loop does the least work, and wins once each of its turns has enough to do."""
    L = b.shape[dim]
    return sequential_scan if L <= 16 or b.numel() // L >= 1024 else blelloch_scan


def states_dtype(scan: Scan) -> torch.dtype:
    dtype, h0 = torch.promote_types(scan.a.dtype, scan.b.dtype), scan.h0
    if h0 is not None and (h0.is_complex() or h0.dtype == torch.float64):
        dtype = torch.promote_types(dtype, h0.dtype)
    return dtype
