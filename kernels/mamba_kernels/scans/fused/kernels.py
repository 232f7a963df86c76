"""The first-order scan in Triton: a scan inside each tile, and a carry from tile to tile.

A program owns a block of rows and walks along them. When there are too few rows to fill the card,
each program takes a single tile instead, and gets its carry from the others through a `board`
(see `lookback`). Either way the inputs are read once, and the order of every sum is fixed.

A tensor arrives as (pointer, strides of the row axes, stride of time, a unit that divides its outer
strides), and its rows are numbered across all the axes but time, whose lengths are `sizes`. A tile
is (rows, steps), or (steps, rows) if that is their order in memory. K is a `passes.Constants`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from mamba_kernels.scans.fused import numbers
from mamba_kernels.scans.fused.lookback import afresh, take_ticket
from mamba_kernels.scans.fused.tile_scan import scan_tile


@triton.jit
def multiple(n, UNIT: tl.constexpr):
    """n again, but now known to be a multiple of UNIT. Triton itself looks only for 16."""
    return tl.cast(n, tl.int64) // UNIT * UNIT


@triton.jit
def locate(board, row_count, L, K: tl.constexpr):
    """This program's rows, which of them exist, and its place as `look_back` wants it."""
    blocks = tl.cdiv(tl.cast(row_count, tl.int64), K.rows).to(tl.int32)
    tiles = tl.cdiv(tl.cast(L, tl.int64), K.steps).to(tl.int32)
    if board is None:
        block, first = tl.program_id(0), 0
    else:
        ticket = take_ticket(board)
        block, first = ticket % blocks, ticket // blocks
    rows = block.to(tl.int64) * K.rows + tl.arange(0, K.rows)  # So no offset overflows.
    in_rows = rows < multiple(row_count, 1 if K.time_axis else K.vector)
    return rows, in_rows, (block, blocks, first, tiles)


@triton.jit
def row_starts(tensor, rows, sizes, K: tl.constexpr):
    strides, offsets = tensor[1], tl.zeros_like(rows)
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        if K.time_axis == 0 and axis == len(sizes) - 1:  # The inner axis.
            size, stride = multiple(sizes[axis], K.vector), strides[axis]
        else:
            size, stride = sizes[axis], multiple(strides[axis], tensor[3])
        offsets += (rows % size if axis > 0 else rows) * stride
        rows //= size
    return offsets


@triton.jit
def select_rows(tensor, rows, sizes, K: tl.constexpr):
    """Narrow a tensor to this program's rows: (pointer, offset of each row, stride of time)."""
    offsets, time_stride = row_starts(tensor, rows, sizes, K), tensor[2]
    if K.time_axis == 0:
        time_stride = multiple(time_stride, tensor[3])
    return tensor[0], tl.expand_dims(offsets, K.time_axis), time_stride


@triton.jit
def tile_steps(K: tl.constexpr):
    """The steps of a tile, counted from its start in memory, in the order that they are loaded.

    A reversed scan loads its tile backwards, as associative_scan(reverse=True) costs many times
    the shuffles. But a wide load only goes up in memory, and `scan_tile` turns each one round.
    """
    step = tl.arange(0, K.steps)
    if K.reverse:
        VECTOR: tl.constexpr = K.vector if K.time_axis else 1
        step = (K.steps // VECTOR - 1 - step // VECTOR) * VECTOR + step % VECTOR
    return tl.expand_dims(step, 1 - K.time_axis)


@triton.jit
def tile_start(i, place, L, K: tl.constexpr):
    """When this program's i-th tile starts, and how many steps are left, capped to fit 32 bits."""
    tile = place[2] + i
    if K.reverse:
        # The `&` changes nothing, but stops LLVM from keeping a falling pointer for every load.
        tile = (place[3] - 1 - tile) & 0x7FFFFFFF
    start = tile.to(tl.int64) * K.steps
    left = multiple(L, K.vector if K.time_axis else 1) - start
    return start, tl.minimum(left, 2 * K.steps).to(tl.int32)


@triton.jit
def line_up(x, K: tl.constexpr):
    """With no wide loads to go by, Triton might deal a tile out to threads along its outer axis."""
    if K.flat:
        x = x.reshape(x.numel)
    return x


@triton.jit
def address(x, start, step, K: tl.constexpr):
    """(pointer, offsets) of the times start + step in x's rows."""
    pointer, row_offsets, time_stride = x
    # In two parts, one for the thread and one for its register, which then folds into the load.
    near = step % K.steps_a_load
    far = step // K.steps_a_load * K.steps_a_load
    offsets = row_offsets + near.to(tl.int64) * time_stride + far.to(tl.int64) * time_stride
    return pointer + start * time_stride * (2 if K.complex else 1), line_up(offsets, K)


@triton.jit
def read(x, start, step, mask, other: tl.constexpr, K: tl.constexpr):
    pointer, offsets = address(x, start, step, K)
    tile = numbers.load(pointer, offsets, line_up(mask, K), other, K.complex)
    return [part.reshape(mask.shape) for part in tile]


@triton.jit
def write(x, start, step, tile, mask, K: tl.constexpr):
    pointer, offsets = address(x, start, step, K)
    tile = [line_up(part, K) for part in tile]
    numbers.store(pointer, offsets, tile, line_up(mask, K))


@triton.jit
def initial_state(h0, h, rows, in_rows, sizes, K: tl.constexpr):
    if h0 is None:
        return numbers.zeros(rows.shape, h[0], K.complex)
    else:
        offsets = row_starts(h0, rows, sizes, K)
        return numbers.widen(numbers.load(h0[0], offsets, in_rows, 0.0, K.complex))


@triton.jit
def scan_forward_kernel(a, b, h0, h, board, sizes, row_count, L, K: tl.constexpr):
    """h[t] = a[t] h[t-1] + b[t]."""
    rows, in_rows, place = locate(board, row_count, L, K)
    carry = initial_state(h0, h, rows, in_rows, sizes, K)
    a, b = select_rows(a, rows, sizes, K), select_rows(b, rows, sizes, K)
    h = select_rows(h, rows, sizes, K)
    in_rows, step = tl.expand_dims(in_rows, K.time_axis), tile_steps(K)

    for i in tl.range(place[3] if board is None else 1, num_stages=K.stages):
        start, left = tile_start(i, place, L, K)
        mask = in_rows & (step < left)
        gates = read(a, start, step, mask, 1.0, K)  # A step (1, 0) changes nothing.
        tokens = read(b, start, step, mask, 0.0, K)
        states, carry = scan_tile(gates, tokens, carry, board, place, K)
        write(h, start, step, states, in_rows & (step < afresh(left, place)), K)


@triton.jit
def scan_backward_kernel(a, dh, h0, h, da, db, board, sizes, row_count, L, K: tl.constexpr):
    """g[t] = a[t+1] g[t+1] + dh[t], db[t] = g[t], da[t] = g[t] h[t-1]. K runs against time."""
    rows, in_rows, place = locate(board, row_count, L, K)
    carry = numbers.zeros(rows.shape, h[0], K.complex)
    first_state = initial_state(h0, h, rows, in_rows, sizes, K)
    first_state = numbers.expand(first_state, K.time_axis)
    a, dh = select_rows(a, rows, sizes, K), select_rows(dh, rows, sizes, K)
    da, db = select_rows(da, rows, sizes, K), select_rows(db, rows, sizes, K)
    h = select_rows(h, rows, sizes, K)
    in_rows, step = tl.expand_dims(in_rows, K.time_axis), tile_steps(K)
    TICK: tl.constexpr = 1 if K.reverse else -1  # One step on, as the forward scan ran.
    earlier, later = step - TICK, step + TICK

    for i in tl.range(place[3] if board is None else 1, num_stages=K.stages):
        start, left = tile_start(i, place, L, K)
        mask = in_rows & (step < left)
        first = tl.where(start > 0, -1, 0)
        has_earlier = (earlier >= first) & (earlier < left)
        h_earlier = numbers.widen(read(h, start - TICK, step, mask & has_earlier, 0.0, K))
        gates = read(a, start + TICK, step, mask & (later >= first) & (later < left), 1.0, K)
        tokens = read(dh, start, step, mask, 0.0, K)
        g, carry = scan_tile(numbers.conjugate(gates), tokens, carry, board, place, K)
        mask = in_rows & (step < afresh(left, place))
        if K.run == 0:
            h_earlier = numbers.where(has_earlier, h_earlier, first_state)
        elif h0 is not None:  # The same. But here a `where` would wait for each load in turn.
            nothing = numbers.constant_like(first_state, 0.0)
            h_earlier = numbers.add(h_earlier, numbers.where(has_earlier, nothing, first_state))
        write(da, start, step, numbers.multiply(g, numbers.conjugate(h_earlier)), mask, K)
        write(db, start, step, g, mask, K)
