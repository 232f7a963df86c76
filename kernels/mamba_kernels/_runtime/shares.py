"""Adds up the gradients of a weight and a bias, of which every program has written its own share.

Atomic additions would need no second kernel, but they land in a different order on every run.
"""

import triton
import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.recording import Recording

TILE = 4096  # Elements that a program reads at a time.


@triton.jit(do_not_specialize=["count"])
def add_shares_kernel(
    dweight: tl.tensor, dbias: tl.tensor, shares: tl.tensor, count: tl.tensor, dim: tl.tensor,
    COLUMNS: tl.constexpr, PARTS: tl.constexpr, SHARES: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    part, d = tl.program_id(1), tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    totals = tl.zeros([SHARES, CHANNELS], tl.float32)
    for first in range(0, count, SHARES):
        share = (first + tl.arange(0, SHARES)[:, None]).to(tl.int64)
        totals += tl.load(
            shares + (share * PARTS + part) * dim + d, (share < count) & (d < dim), 0.0
        )
    total = tl.sum(totals, 0)
    if part < COLUMNS:
        tl.store(dweight + d * COLUMNS + part, total, d < dim)
    elif dbias is not None:
        tl.store(dbias + d, total, d < dim)


def add_shares(
    record: Recording, shares: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """dweight and dbias. shares is (count, parts, dim): the weight's columns, then any bias."""
    count, parts, dim = shares.shape
    columns = weight.numel() // dim
    dweight = record.empty(*weight.shape, dtype=weight.dtype)
    dbias = None if bias is None else record.empty(dim, dtype=bias.dtype)
    at_once = 32 if count <= 64 else 512
    channels = TILE // at_once
    grid = triton.cdiv(dim, channels), columns + (bias is not None)
    sizes = count, dim, columns, parts, at_once, channels
    record.launch(add_shares_kernel, grid, dweight, dbias, shares, *sizes)
    return dweight, dbias
