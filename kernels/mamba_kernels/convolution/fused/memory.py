"""Reading and writing runs of steps, in either memory layout.

A tile is `K.runs` runs of `K.run` steps, for each of `K.channels` channels. The kernels hold it as
a tuple with a (channels, runs) tensor for each step of a run. A thread then has whole runs in its
registers, and x[t - lag] is only another entry of the tuple: nothing is shifted, and no load is
unaligned. The few steps around a run are its neighbours', and come from the cache.

Where channels are neighbours in memory, one load takes a step of several channels. Where steps are,
it takes a vector of steps, which is then dealt out in the registers.
"""

import triton
import triton.language as tl


@triton.jit
def aligned(n: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """n, seen to be a multiple of `K.alignment`. By itself Triton only notices multiples of 16."""
    return n // K.alignment * K.alignment


@triton.jit
def rows(x: tl.tuple, b: tl.tensor, d: tl.tensor, dim: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """Channels d of x[b]: where each starts, the stride of a step, and whether it exists."""
    pointer, batch_stride, channel_stride, step_stride = x
    if K.along_time:
        channel_stride = aligned(channel_stride, K)
    else:
        step_stride = aligned(step_stride, K)
    start = pointer + b * aligned(batch_stride, K) + d.to(tl.int64) * channel_stride
    return start, step_stride, d < dim


@triton.jit
def run_starts(start: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """(1, runs): the first step of each run, in the tile that begins at `start`."""
    return start + tl.arange(0, K.runs)[None, :] * K.run


@triton.jit
def deal(tile: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """(channels, runs x vector) -> a (channels, runs) tensor for each step of a vector."""
    steps: tl.tuple = (tile,)
    for _ in tl.static_range(K.halvings):
        even: tl.tuple = ()
        odd: tl.tuple = ()
        for i in tl.static_range(len(steps)):
            pair = tl.split(tl.reshape(steps[i], [tile.shape[0], steps[i].shape[1] // 2, 2]))
            even, odd = even + (pair[0],), odd + (pair[1],)
        steps = even + odd
    return steps


@triton.jit
def collect(steps: tl.tuple, K: tl.constexpr) -> tl.tensor:
    """The inverse of `deal`."""
    for _ in tl.static_range(K.halvings):
        merged: tl.tuple = ()
        for i in tl.static_range(len(steps) // 2):
            merged += (tl.interleave(steps[i], steps[i + len(steps) // 2]),)
        steps = merged
    return steps[0]


@triton.jit
def one_vector(
    x: tl.tuple, start: tl.tensor, L: tl.tensor, i: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """The addresses of `K.vector` steps from step i of each run on, and which of them exist."""
    pointer, stride, exists = x
    n = tl.arange(0, K.runs * K.vector)[None, :]
    t = start + i + (n if K.run == K.vector else n // K.vector * K.run + n % K.vector)
    return pointer + t.to(tl.int64) * stride, exists & (t >= 0) & (t < L)


@triton.jit
def one_step(x: tl.tuple, first: tl.tensor, L: tl.tensor, i: tl.constexpr) -> tl.tuple:
    """The addresses of step i of the runs that begin at `first`, and which of them exist."""
    pointer, stride, exists = x
    offset = first.to(tl.int64) * stride + tl.cast(stride, tl.int64) * i
    return pointer + offset, exists & (first >= -i) & (first < L - i)


@triton.jit
def load_steps(
    x: tl.tuple, start: tl.tensor, L: tl.tensor, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    OUTSIDE: tl.constexpr, K: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each run, BEFORE steps in front and at least AFTER behind. Those past an end are OUTSIDE."""
    steps: tl.tuple = ()
    first = run_starts(start, K)
    for i in tl.static_range(-BEFORE, K.run + AFTER):
        # In unaligned rows a vector is many loads, too many for the few steps around a run.
        if not K.along_time or (K.alignment < K.vector and (i < 0 or i >= K.run)):
            pointers, inside = one_step(x, first, L, i)
            steps += (tl.load(pointers, inside, OUTSIDE),)
        elif i == i // K.vector * K.vector or i == -BEFORE:
            pointers, inside = one_vector(x, start, L, i // K.vector * K.vector, K)
            steps += deal(tl.load(pointers, inside, OUTSIDE), K)[i - i // K.vector * K.vector :]
    return steps


@triton.jit
def store_steps(
    x: tl.tuple, start: tl.tensor, L: tl.tensor, steps: tl.tuple, K: tl.constexpr
) -> None:
    if K.along_time:
        for i in tl.static_range(0, K.run, K.vector):
            pointers, inside = one_vector(x, start, L, i, K)
            tl.store(pointers, collect(steps[i : i + K.vector], K), inside)
    else:
        first = run_starts(start, K)
        for i in tl.static_range(K.run):
            pointers, inside = one_step(x, first, L, i)
            tl.store(pointers, steps[i], inside)


@triton.jit
def load_filter(
    weight: tl.tensor, bias: tl.tensor, d: tl.tensor, dim: tl.tensor, W: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The weight of each lag, which is its columns from the last to the first, and the bias."""
    weights: tl.tuple = ()
    for lag in tl.static_range(W):
        weights += (
            tl.load(weight + d.to(tl.int64) * W + (W - 1 - lag), d < dim, 0.0).to(tl.float32),
        )
    if bias is None:
        offset = tl.zeros(d.shape, tl.float32)
    else:
        offset = tl.load(bias + d, d < dim, 0.0).to(tl.float32)
    return weights, offset
