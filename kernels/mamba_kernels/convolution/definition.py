"""The short causal convolution and its SiLU, in plain PyTorch.

    pre[t] = bias + sum over lag < W of weight[W - 1 - lag] x[t - lag],    u = silu(pre)

Steps before a sequence's start come from its `history`, or else are zero. A row may hold several
sequences, marked in one of two ways. With `cu_seqlens` each has its own history. With `seq_idx`,
(batch, L), a step reads only steps with its own id, the history has the id of step 0, and a
negative id is padding, which gives 0.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels.selective.precision import real_dtype


class Convolution(NamedTuple):
    """On one device, with any strides."""

    x: Tensor  # (batch, dim, L)
    weight: Tensor  # (dim, W)
    bias: Tensor | None  # (dim,)
    history: Tensor | None  # (sequences, dim, at least W - 1), newest last
    cu_seqlens: Tensor | None  # (sequences + 1,)


def definition(c: Convolution, seq_idx: Tensor | None = None, silu: bool = True) -> list[Tensor]:
    pre = _pre_activation(c, seq_idx)
    return [_without_padding(F.silu(pre) if silu else pre, seq_idx).to(c.x.dtype)]


def gradients_definition(
    du: Tensor, c: Convolution, seq_idx: Tensor | None, silu: bool
) -> list[Tensor | None]:
    """dx, dweight, dbias and dhistory."""
    L, width = c.x.shape[2], c.weight.shape[1]
    dpre = du.to(real_dtype(c))
    if silu:
        dpre = silu_backward(dpre, _pre_activation(c, seq_idx))
    dpre = _without_padding(dpre, seq_idx)

    dx = torch.zeros_like(dpre)
    for lag, reads in enumerate(_reads(c, seq_idx)):
        readers = dpre if reads is None else torch.where(reads, dpre, 0)
        later = F.pad(readers, (0, lag)).narrow(2, lag, L)
        dx = torch.addcmul(dx, c.weight[:, width - 1 - lag, None], later)
    dweight = torch.stack([(dpre * tap).sum((0, 2)) for tap in _taps(c, seq_idx)], 1).flip(1)
    dbias = None if c.bias is None else dpre.sum((0, 2)).to(c.bias.dtype)
    dhistory = None if c.history is None else _history_gradient(c, c.history, seq_idx, dpre)
    return [dx.to(c.x.dtype), dweight.to(c.weight.dtype), dbias, dhistory]


def silu_backward(du: Tensor, pre: Tensor) -> Tensor:
    sigmoid = pre.sigmoid()
    return du * sigmoid * (1 + pre * (1 - sigmoid))


def last_inputs(c: Convolution) -> Tensor:
    """The history after x: each sequence's last W inputs, (sequences, dim, W)."""
    width = c.weight.shape[1]
    start, end = _bounds(c)
    index = end + torch.arange(-width, 0, device=c.x.device)  # (sequences, W)
    recent = _gather(c.x, index, index >= start)
    if c.history is None:
        return recent
    # A sequence shorter than W leaves some of its old history in place.
    older_index = index - start + c.history.shape[2]
    older = _gather(c.history, older_index, (index < start) & (older_index >= 0))
    return recent + older.to(recent.dtype)


def last_steps(x: Tensor, count: int) -> Tensor:
    """x[..., -count:], for a count of 0 too."""
    return x.narrow(2, x.shape[2] - count, count)


def sequence_of_each_step(cu_seqlens: Tensor, L: int) -> Tensor:
    """(L,) rows of the history, which exist whatever values cu_seqlens holds."""
    steps = torch.arange(L, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    return torch.searchsorted(cu_seqlens[1:-1].contiguous(), steps, right=True, out_int32=True)


def _pre_activation(c: Convolution, seq_idx: Tensor | None) -> Tensor:
    pre = c.weight.new_zeros(()) if c.bias is None else c.bias[:, None]
    for lag, tap in enumerate(_taps(c, seq_idx)):
        pre = torch.addcmul(pre, c.weight[:, -1 - lag, None], tap)
    return pre


def _taps(c: Convolution, seq_idx: Tensor | None) -> Iterator[Tensor]:
    """x[t - lag], for each lag from 0 up."""
    L, reach = c.x.shape[2], c.weight.shape[1] - 1
    x = c.x.to(real_dtype(c))
    if c.history is None or c.cu_seqlens is not None:
        padded = F.pad(x, (reach, 0))
    else:
        padded = torch.cat([last_steps(c.history, reach).to(x.dtype), x], 2)
    for lag, reads in enumerate(_reads(c, seq_idx)):
        tap, otherwise = padded.narrow(2, reach - lag, L), x.new_zeros(())
        if c.history is not None and c.cu_seqlens is not None and lag > 0:
            sequence, position = _positions(c.cu_seqlens, L)
            otherwise = c.history[sequence, :, (position - lag).clamp(max=-1)].T.to(x.dtype)
        # Chosen, not multiplied by 0, so that no NaN crosses.
        yield tap if reads is None else torch.where(reads, tap, otherwise)


def _reads(c: Convolution, seq_idx: Tensor | None) -> list[Tensor | None]:
    """For each lag, whether step t - lag is in the sequence of step t. None if it always is."""
    L, lags = c.x.shape[2], range(c.weight.shape[1])
    if c.cu_seqlens is not None:
        position = _positions(c.cu_seqlens, L)[1]
        return [position >= lag for lag in lags]
    if seq_idx is None:
        return [None for _ in lags]
    ids, t = seq_idx[:, None], torch.arange(L, device=seq_idx.device)
    return [(ids[..., (t - lag).clamp(min=0)] == ids) & (ids >= 0) for lag in lags]


def _without_padding(x: Tensor, seq_idx: Tensor | None) -> Tensor:
    return x if seq_idx is None else torch.where(seq_idx[:, None] >= 0, x, 0)


def _history_gradient(
    c: Convolution, history: Tensor, seq_idx: Tensor | None, dpre: Tensor
) -> Tensor:
    """Step p of a sequence reads the last W - 1 - p of its history, through the first columns."""
    reach, length = c.weight.shape[1] - 1, history.shape[2]
    start, end = _bounds(c)
    index = start + torch.arange(reach, device=dpre.device)
    if seq_idx is not None:
        dpre = torch.where((seq_idx == seq_idx[:, :1])[:, None], dpre, 0)
    first = _gather(dpre, index, index < end)
    dhistory = dpre.new_zeros(history.shape)
    for p in range(reach):
        share = first[..., p, None] * c.weight[:, : reach - p]
        dhistory = dhistory + F.pad(share, (length - reach + p, 0))
    return dhistory.to(history.dtype)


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
