"""The scan of one tile: a loop inside each thread, and a tree across threads.

That is fast only if each thread holds a run of neighbouring steps. Loads of 16 bytes along time
leave a tile so. After any others, `tl.associative_scan` would shuffle every number between threads
five times over, and it pays to deal the tile out afresh, once, through shared memory.

Triton deals a new tile's last axes out to threads, and what is left stays in their registers. So
runs are shaped (step in the run, row, run). That decides the speed, and never the result.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from mamba_kernels.scans.fused import numbers
from mamba_kernels.scans.fused.lookback import afresh, look_back


@triton.jit
def scan_tile(a, b, carry, board, place, K: tl.constexpr):
    """The states of a tile, and the carry for the next. With a board, `carry` is the rows' h0."""
    a, b = flip_vectors(a, K), flip_vectors(b, K)
    if K.run == 0:
        tl.static_assert(K.time_axis == 1 and K.fan == 0)
        kept, from_zero = numbers.combine_prefixes(numbers.widen(a), numbers.widen(b), 1)
        states = numbers.multiply_add(kept, numbers.expand(carry, 1), from_zero)
        carry = numbers.last(states)
    else:
        states, carry = scan_in_runs(a, b, carry, board, place, K)
    return flip_vectors(states, K), carry


@triton.jit
def scan_in_runs(a, b, carry, board, place, K: tl.constexpr):
    """Summarise each run, scan the summaries, and then scan each run from where it starts."""
    step = tl.arange(0, K.run)[:, None, None]
    packed = [to_runs(part, K) for part in pack(a, b)]
    gates, tokens = unpack(packed, a, b, 16)
    kept, added = numbers.combine_prefixes(gates, tokens, 0)
    ends = step == K.run - 1
    kept, added = numbers.pick(kept, ends, 0), numbers.pick(added, ends, 0)  # (rows, runs)

    kept, added = numbers.combine_prefixes(kept, added, 1)
    if board is not None:
        carry = look_back(carry, numbers.last(kept), numbers.last(added), board, place, K)
    carry = numbers.expand(carry, 1)
    leaving = numbers.multiply_add(kept, carry, added)
    run = tl.broadcast_to(tl.arange(0, kept[0].shape[1])[None, :], kept[0].shape)
    entering = [tl.gather(part, tl.maximum(run - 1, 0), 1) for part in leaving]
    entering = numbers.where(run == 0, carry, entering)

    gates, tokens = unpack(packed, a, b, afresh(16, place))
    tokens = numbers.where(step == 0, numbers.multiply_add(gates, entering, tokens), tokens)
    states = numbers.combine_prefixes(gates, tokens, 0)[1]
    return [from_runs(part, K) for part in states], numbers.last(leaving)


@triton.jit
def flip_vectors(x, K: tl.constexpr):
    """A reversed scan's wide loads still go up in memory. One thread holds each: this is free."""
    if K.reverse and K.time_axis == 1 and K.vector > 1:
        vectors = x[0].reshape(K.rows, K.steps // K.vector, K.vector)
        x = (tl.flip(vectors, 2).reshape(K.rows, K.steps),)
    return x


@triton.jit
def pin(x):
    """x again. Triton cannot see through a sum of one term, so each side keeps its own layout."""
    return tl.sum(x[None], 0)


@triton.jit
def to_runs(x, K: tl.constexpr):
    """A tile -> (step in the run, row, run)."""
    if K.time_axis == 0:
        x = tl.trans(x)
    return pin(x.reshape(K.rows, K.steps // K.run, K.run).permute(2, 0, 1))


@triton.jit
def from_runs(x, K: tl.constexpr):
    x = pin(x).permute(1, 2, 0).reshape(K.rows, K.steps)
    if K.time_axis == 0:
        x = tl.trans(x)
    return x


@triton.jit
def pack(a, b):
    """A gate and a token in half precision share one word, and so one register."""
    if a[0].dtype.primitive_bitwidth + b[0].dtype.primitive_bitwidth == 32:
        high, low = a[0].to(tl.uint16, bitcast=True), b[0].to(tl.uint16, bitcast=True)
        return (high.to(tl.int32) << 16 | low.to(tl.int32),)
    else:
        return numbers.widen(a) + numbers.widen(b)


@triton.jit
def unpack(packed, a, b, half):
    """Undo `pack(a, b)`, and widen. `half` is 16, the bits in half a word."""
    if len(packed) == 1:
        half = tl.cast(half, tl.int32)
        gates = upper_half(packed[0] & (-1 << half), a[0].dtype)
        return (gates,), (upper_half(packed[0] << half, b[0].dtype),)
    else:
        return packed[: len(a)], packed[len(a) :]


@triton.jit
def upper_half(words, dtype: tl.constexpr):
    if dtype == tl.bfloat16:  # which is the upper half of an fp32
        return words.to(tl.float32, bitcast=True)
    else:
        return (words >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
