"""The block's short causal convolution and its SiLU, in plain PyTorch.

    pre[t] = bias + sum over lag < W of weight[W - 1 - lag] x[t - lag],    u = silu(pre)

Steps before a sequence's start come from its `history`, the last W inputs, or else are zero.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Convolution(NamedTuple):
    """Checked arguments, on one device and with any strides."""

    x: Tensor  # (batch, dim, L)
    weight: Tensor  # (dim, W)
    bias: Tensor | None  # (dim,)
    history: Tensor | None  # (sequences, dim, W), newest last
    cu_seqlens: Tensor | None  # (sequences + 1,)


def definition(c: Convolution) -> list[Tensor]:
    return [F.silu(_pre_activation(c)).to(c.x.dtype)]


def backward_definition(du: Tensor, c: Convolution) -> list[Tensor]:
    """dx, dpre, and the gradients of weight and bias side by side as (dim, W + 1)."""
    L, width = c.x.shape[2], c.weight.shape[1]
    pre = _pre_activation(c)
    sigmoid = pre.sigmoid()
    dpre = du * sigmoid * (1 + pre * (1 - sigmoid))
    sums = [(dpre * tap).sum((0, 2)) for tap in _taps(c)] + [dpre.sum((0, 2))]
    position = None if c.cu_seqlens is None else _positions(c.cu_seqlens, L)[1]
    dx = torch.zeros_like(dpre)
    for lag in range(width):
        readers = dpre if position is None else torch.where(position >= lag, dpre, 0)
        later = F.pad(readers, (0, lag)).narrow(2, lag, L)
        dx = torch.addcmul(dx, c.weight[:, width - 1 - lag, None], later)
    return [dx.to(c.x.dtype), dpre.to(c.x.dtype), torch.stack(sums, 1)]


def gradients(c: Convolution, dx: Tensor, dpre: Tensor, sums: Tensor) -> tuple[Tensor | None, ...]:
    """Those of x, weight, bias and history, from what `backward_definition` gives."""
    dweight = sums[:, :-1].to(c.weight.dtype)
    dbias = None if c.bias is None else sums[:, -1].to(c.bias.dtype)
    if c.history is None:
        return dx, dweight, dbias, None
    # Step p of a sequence reads column p + 1 + k of its history through column k of the weight.
    width = c.weight.shape[1]
    start, end = _bounds(c)
    index = start + torch.arange(width, device=dx.device)
    first = _gather(dpre, index, index < end).to(sums.dtype)
    dhistory = torch.zeros_like(first)
    for p in range(width - 1):
        dhistory = dhistory + F.pad(first[..., p, None] * c.weight[:, : width - 1 - p], (p + 1, 0))
    return dx, dweight, dbias, dhistory.to(c.history.dtype)


def last_inputs(c: Convolution) -> Tensor:
    """The history after x: each sequence's last W inputs, (sequences, dim, W)."""
    width = c.weight.shape[1]
    start, end = _bounds(c)
    index = end + torch.arange(-width, 0, device=c.x.device)  # (sequences, W)
    recent = _gather(c.x, index, index >= start)
    if c.history is None:
        return recent
    # A sequence shorter than W leaves some of its old history in place.
    older = _gather(c.history, index - start + width, index < start)
    return recent + older.to(recent.dtype)


def sequence_of_each_step(cu_seqlens: Tensor, L: int) -> Tensor:
    """(L,) rows of the history, which exist whatever values cu_seqlens holds."""
    steps = torch.arange(L, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.searchsorted(cu_seqlens[1:-1].contiguous(), steps, right=True)


def _bounds(c: Convolution) -> tuple[Tensor, Tensor]:
    """Where each sequence starts and ends, as (sequences, 1) columns."""
    if c.cu_seqlens is not None:
        return c.cu_seqlens[:-1, None], c.cu_seqlens[1:, None]
    start = torch.zeros(c.x.shape[0], 1, dtype=torch.int64, device=c.x.device)
    return start, start + c.x.shape[2]


def _gather(x: Tensor, index: Tensor, wanted: Tensor) -> Tensor:
    """Steps `index` (sequences, W) of x (sequences or 1, dim, L); zero where not wanted."""
    rows, dim, L = x.shape
    if L == 0:
        return x.new_zeros(index.shape[0], dim, index.shape[1])
    row = torch.arange(rows, device=x.device)[:, None]
    steps = x.transpose(1, 2)[row, index.clamp(0, L - 1)]
    return torch.where(wanted[..., None], steps, 0).transpose(1, 2).contiguous()


def _positions(cu_seqlens: Tensor, L: int) -> tuple[Tensor, Tensor]:
    """Each step's sequence, and how far into that sequence it is."""
    sequence = sequence_of_each_step(cu_seqlens, L)
    position = torch.arange(L, device=cu_seqlens.device) - cu_seqlens[sequence]
    return sequence, position.clamp(min=0)


def _taps(c: Convolution) -> Iterator[Tensor]:
    """What each column of the weight multiplies: x[t - lag], from the longest lag to none."""
    L, width = c.x.shape[2], c.weight.shape[1]
    x = c.x.to(torch.promote_types(c.x.dtype, torch.float32))
    if c.cu_seqlens is None:
        padded = F.pad(x, (width, 0)) if c.history is None else torch.cat([c.history, x], 2)
        for column in range(width):
            yield padded.narrow(2, column + 1, L).to(x.dtype)
        return
    padded = F.pad(x, (width, 0))
    sequence, position = _positions(c.cu_seqlens, L)
    for column in range(width):
        source = position - (width - 1 - column)
        before = x.new_zeros(())
        if c.history is not None:
            before = c.history[sequence, :, (width + source).clamp(max=width - 1)].T.to(x.dtype)
        yield torch.where(source >= 0, padded.narrow(2, column + 1, L), before)


def _pre_activation(c: Convolution) -> Tensor:
    pre = c.weight.new_zeros(()) if c.bias is None else c.bias[:, None]
    for column, tap in enumerate(_taps(c)):
        pre = torch.addcmul(pre, c.weight[:, column, None], tap)
    return pre
