"""The kernel for decoding. A thread takes its channels of one row through the few new steps."""

import triton
import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.recording import Recording
from mamba_kernels._runtime.sizes import ceil_div, power_of_two
from mamba_kernels.convolution.update import Update
from mamba_kernels.step.fused import occurrences

from .equations import pre_activation, silu
from .memory import load_filter

MOST_SLOTS_AT_ONCE = 16


@triton.jit
def channels_of(x: tl.tuple, row: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where channels d of x[row] start, and the stride of a step."""
    pointer, row_stride, channel_stride, step_stride = x
    return pointer + row * row_stride + d * channel_stride, tl.cast(step_stride, tl.int64)


@triton.jit(do_not_specialize=["batch", "pool"])
def convolution_update_kernel(
    u: tl.tuple, x: tl.tuple, state: tl.tuple, weight: tl.tensor, bias: tl.tensor,
    cursors: tl.tensor, indices: tl.tensor, batch: tl.tensor, pool: tl.tensor, dim: tl.tensor,
    L: tl.tensor, slots: tl.tensor, W: tl.constexpr, SILU: tl.constexpr, CHANNELS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:  # fmt: skip
    groups = tl.cdiv(dim, CHANNELS)
    row = (tl.program_id(0) // groups).to(tl.int64)
    d = (tl.program_id(0) % groups).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    index, live = row, d < dim
    if indices is not None:
        index = tl.load(indices + row).to(tl.int64)
        alone = occurrences(indices, 1, batch, index) == 1
        live = d < tl.where((index >= 0) & (index < pool) & alone, dim, 0)
    u_rows, u_step = channels_of(u, row, d)
    x_rows, x_step = channels_of(x, row, d)
    state_rows, slot_step = channels_of(state, index, d)
    weights, offset = load_filter(weight, bias, d, dim, W)

    cursor = 0  # The slot after the newest, round the ring.
    if cursors is not None:
        cursor = ((tl.load(cursors + row) % slots + slots) % slots).to(tl.int32)
    past: tl.tuple = ()
    for lag in tl.static_range(1, W):
        slot = tl.where(cursor < lag, cursor - lag + slots, cursor - lag)
        past += (tl.load(state_rows + slot * slot_step, live, 0.0).to(tl.float32),)
    for step in range(L):
        taps = (tl.load(x_rows + step * x_step, live, 0.0).to(tl.float32),) + past
        value = pre_activation(taps, weights, offset)
        if SILU:
            value = silu(value)
        if indices is not None:
            value = tl.where(live, value, tl.where(index < 0, 0.0, float("nan")))
        tl.store(u_rows + step * u_step, value, d < dim)
        past = taps[: W - 1]

    # The new state is the last `slots` of the old one followed by x. In a ring the old stay put.
    for first in range(0, slots if cursors is None else tl.minimum(slots, L), AT_ONCE):
        place = first + tl.arange(0, AT_ONCE)[None, :]
        if cursors is None:
            t, target, wanted = place + L - slots, place, live & (place < slots)
        else:
            t = place + tl.maximum(L - slots, 0)
            target, wanted = (cursor + t) % slots, live & (t < L)
        kept = tl.load(x_rows + t * x_step, wanted & (t >= 0)).to(tl.float32)
        if cursors is None:
            older = tl.load(state_rows + (place + L) * slot_step, wanted & (t < 0))
            kept = tl.where(t < 0, older.to(tl.float32), kept)
        tl.debug_barrier()  # Every thread has read before any writes.
        tl.store(state_rows + target * slot_step, kept, wanted)


def record_update(record: Recording, update: Update, silu: bool) -> list[Tensor]:
    x, state, weight, bias, cursors, indices = update
    (batch, dim), (pool, _, slots) = x.shape[:2], state.shape
    L = x.shape[2] if x.ndim == 3 else 1
    u = record.empty_like(x)
    strided = [(tensor, *tensor.stride(), 0)[:4] for tensor in (u, x, state)]
    small = map(record.contiguous, (weight, bias, cursors, indices))
    at_once = min(power_of_two(slots if cursors is None else min(slots, L)), MOST_SLOTS_AT_ONCE)
    # A channel for each thread, or two once the card cannot hold that many threads at a time.
    channels = 128 if batch * dim <= 2048 * record.card.multiprocessors else 256
    record.launch(
        convolution_update_kernel, (batch * ceil_div(dim, channels),), *strided, *small,
        batch, pool, dim, L, slots, weight.shape[1], silu, channels, at_once, num_warps=4,
    )  # fmt: skip
    return [u]
