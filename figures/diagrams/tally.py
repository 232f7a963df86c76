"""Counts the kernels that a PyTorch computation launches, and the bytes that they move."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mamba_kernels import selective_scan
from mamba_kernels.scans.definition import Scan
from mamba_kernels.scans.ops import SCAN


class _Tally(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches = self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.mamba_kernels.scan.default:
            with self:  # look inside our own operator
                assert SCAN.run
                return SCAN.run(Scan(*args))[0]
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__ and "view" not in func.__name__:
            read = args[1:] if func is torch.ops.aten.copy_.default else args
            self.launches += 1
            self.bytes += sum(_bytes(x) for x in tree_leaves((read, result)) if torch.is_tensor(x))
        return result


def _bytes(x: Tensor) -> int:
    """A broadcast axis repeats the same memory, so it counts once."""
    sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return x.element_size() * math.prod(sizes)


def tally(call: Callable[[], Any]) -> tuple[int, int]:
    """Launches and bytes, if each operation reads its inputs and writes its output once."""
    with _Tally() as counted:
        call()
    return counted.launches, counted.bytes


def tally_method(method: str, batch: int, dim: int, L: int, N: int) -> tuple[int, int]:
    """The tally of a bf16 selective scan, on tensors that have shapes but no data."""
    with torch.device("meta"):
        u, B = torch.empty(batch, dim, L).bfloat16(), torch.empty(batch, N, L).bfloat16()
        A, D = torch.empty(dim, N), torch.empty(dim)
    return tally(lambda: selective_scan(u, u, A, B, B, D, u, D, True, method=method))
