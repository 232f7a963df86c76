"""What a step reads near the start of its sequence.

`ids` names each step's sequence, and is empty if a row is one sequence. A step reads only steps
with its own id, and a negative id is padding. Before a sequence's start it reads the history:
one row for each of the batch or, if `K.packed`, one for each id.

`xs` and `ids` begin W - 1 steps before the run, so step i of the run is their entry i + W - 1.
"""

import triton
import triton.language as tl

from .equations import input_gradient
from .memory import load_steps


@triton.jit
def load_ids(
    seq_idx: tl.tensor, b: tl.tensor, start: tl.tensor, L: tl.tensor, AFTER: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    ids: tl.tuple = ()
    if seq_idx is not None:
        ids = load_steps((seq_idx + b * L, 1, True), start, L, K.width - 1, AFTER, -1, K)
    return ids


@triton.jit
def history_at(
    history: tl.tuple, b: tl.tensor, d: tl.tensor, ids: tl.tuple, first: tl.tensor,
    i: tl.constexpr, K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """For step i of a run: the address just past its history, and its place in its sequence.

    A place of W - 1 or more is out of the history's reach, and need not be exact.
    """
    pointer, row_stride, channel_stride, step_stride, length = history
    row, place = b + tl.zeros_like(first), first + i
    if K.packed:
        own = ids[i + K.width - 1]
        row, place = own.to(tl.int64), tl.where(own < 0, K.width, 0)
        for lag in tl.static_range(1, K.width):
            place += (ids[i + K.width - 1 - lag] == own).to(tl.int32)
    end = tl.cast(step_stride, tl.int64) * length
    return pointer + row * row_stride + d.to(tl.int64) * channel_stride + end, place


@triton.jit
def taps_of_step(
    xs: tl.tuple, ids: tl.tuple, history: tl.tuple, seq_idx: tl.tensor, b: tl.tensor, d: tl.tensor,
    dim: tl.tensor, first: tl.tensor, L: tl.tensor, i: tl.constexpr, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """x[t - lag] for each lag, where t is step i of the runs that begin at `first`."""
    NOW: tl.constexpr = i + K.width - 1
    taps: tl.tuple = ()
    for lag in tl.static_range(K.width):
        tap = xs[NOW - lag].to(tl.float32)
        if len(ids) > 0:
            tap = tl.where((ids[NOW - lag] == ids[NOW]) & (ids[NOW] >= 0), tap, 0.0)
        if history is not None and lag > (0 if K.packed else i):
            end, place = history_at(history, b, d, ids, first, i, K)
            reads = (d < dim) & (place < lag)
            if len(ids) > 0 and not K.packed:  # The history is of the row's first sequence.
                reads &= (ids[NOW] == tl.load(seq_idx + b * L)) & (ids[NOW] >= 0)
            tap += tl.load(end + (place - lag).to(tl.int64) * history[3], reads, 0.0).to(tl.float32)
        taps += (tap,)
    return taps


@triton.jit
def store_history_gradient(
    dhistory: tl.tuple, dpre: tl.tuple, ids: tl.tuple, weights: tl.tuple, b: tl.tensor,
    d: tl.tensor, dim: tl.tensor, first: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """Where a sequence starts: the input `age` steps earlier was read through lags >= age."""
    for i in tl.static_range(K.run if K.packed else 1):
        end, place = history_at(dhistory, b, d, ids, first, i, K)
        for age in tl.static_range(1, K.width):
            gradient = input_gradient(dpre, ids[K.width - 1 :], weights[age:], i)
            tl.store(end - tl.cast(dhistory[3], tl.int64) * age, gradient, (d < dim) & (place == 0))
