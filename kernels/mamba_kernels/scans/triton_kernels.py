"""The first-order scan in Triton: a scan inside each tile, and a carry from tile to tile.

A program owns a block of rows and walks along them. When there are too few rows to fill the card,
each program takes a single tile instead, and gets its carry from the others through a `board`
(see `triton_lookback`). Either way the inputs are read once, and the order of every sum is fixed.

A tensor arrives as (pointer, strides of the row axes, stride of time, a unit that divides its outer
strides), and its rows are numbered across all the axes but time, whose lengths are `sizes`. A tile
is (rows, steps), or (steps, rows) if that is their order in memory. PLAN is a `triton_launch.Plan`.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl

from mamba_kernels.scans import triton_numbers as numbers
from mamba_kernels.scans.triton_lookback import afresh, take_ticket
from mamba_kernels.scans.triton_tile_scan import scan_tile


@triton.jit
def multiple(n, UNIT: tl.constexpr):
    """n again, but now known to be a multiple of UNIT. Triton itself looks only for 16."""
    return tl.cast(n, tl.int64) // UNIT * UNIT


@triton.jit
def locate(board, row_count, L, PLAN: tl.constexpr):
    """This program's rows, which of them exist, and its place as `look_back` wants it."""
    blocks = tl.cdiv(tl.cast(row_count, tl.int64), PLAN.rows).to(tl.int32)
    tiles = tl.cdiv(tl.cast(L, tl.int64), PLAN.steps).to(tl.int32)
    if board is None:
        block, first = tl.program_id(0), 0
    else:
        ticket = take_ticket(board)
        block, first = ticket % blocks, ticket // blocks
    rows = block.to(tl.int64) * PLAN.rows + tl.arange(0, PLAN.rows)  # So no offset overflows.
    in_rows = rows < multiple(row_count, 1 if PLAN.time_axis else PLAN.vector)
    return rows, in_rows, (block, blocks, first, tiles)


@triton.jit
def row_starts(tensor, rows, sizes, PLAN: tl.constexpr):
    strides, offsets = tensor[1], tl.zeros_like(rows)
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        if PLAN.time_axis == 0 and axis == len(sizes) - 1:  # The inner axis.
            size, stride = multiple(sizes[axis], PLAN.vector), strides[axis]
        else:
            size, stride = sizes[axis], multiple(strides[axis], tensor[3])
        offsets += (rows % size if axis > 0 else rows) * stride
        rows //= size
    return offsets


@triton.jit
def select_rows(tensor, rows, sizes, PLAN: tl.constexpr):
    """Narrow a tensor to this program's rows: (pointer, offset of each row, stride of time)."""
    offsets, time_stride = row_starts(tensor, rows, sizes, PLAN), tensor[2]
    if PLAN.time_axis == 0:
        time_stride = multiple(time_stride, tensor[3])
    return tensor[0], tl.expand_dims(offsets, PLAN.time_axis), time_stride


@triton.jit
def tile_steps(PLAN: tl.constexpr):
    """The steps of a tile, counted from its start in memory, in the order that they are loaded.

    A reversed scan loads its tile backwards, as associative_scan(reverse=True) costs many times
    the shuffles. But a wide load only goes up in memory, and `scan_tile` turns each one round.
    """
    step = tl.arange(0, PLAN.steps)
    if PLAN.reverse:
        VECTOR: tl.constexpr = PLAN.vector if PLAN.time_axis else 1
        step = (PLAN.steps // VECTOR - 1 - step // VECTOR) * VECTOR + step % VECTOR
    return tl.expand_dims(step, 1 - PLAN.time_axis)


@triton.jit
def tile_start(i, place, L, PLAN: tl.constexpr):
    """When this program's i-th tile starts, and how many steps are left, capped to fit 32 bits."""
    tile = place[2] + i
    if PLAN.reverse:
        # The `&` changes nothing, but stops LLVM from keeping a falling pointer for every load.
        tile = (place[3] - 1 - tile) & 0x7FFFFFFF
    start = tile.to(tl.int64) * PLAN.steps
    left = multiple(L, PLAN.vector if PLAN.time_axis else 1) - start
    return start, tl.minimum(left, 2 * PLAN.steps).to(tl.int32)


@triton.jit
def line_up(x, PLAN: tl.constexpr):
    """With no wide loads to go by, Triton might deal a tile out to threads along its outer axis."""
    if PLAN.flat:
        x = x.reshape(x.numel)
    return x


@triton.jit
def address(x, start, step, PLAN: tl.constexpr):
    """(pointer, offsets) of the times start + step in x's rows."""
    pointer, row_offsets, time_stride = x
    # In two parts, one for the thread and one for its register, which then folds into the load.
    near = step % PLAN.steps_a_load
    far = step // PLAN.steps_a_load * PLAN.steps_a_load
    offsets = row_offsets + near.to(tl.int64) * time_stride + far.to(tl.int64) * time_stride
    return pointer + start * time_stride * (2 if PLAN.complex else 1), line_up(offsets, PLAN)


@triton.jit
def read(x, start, step, mask, other: tl.constexpr, PLAN: tl.constexpr):
    pointer, offsets = address(x, start, step, PLAN)
    tile = numbers.load(pointer, offsets, line_up(mask, PLAN), other, PLAN.complex)
    return [part.reshape(mask.shape) for part in tile]


@triton.jit
def write(x, start, step, tile, mask, PLAN: tl.constexpr):
    pointer, offsets = address(x, start, step, PLAN)
    tile = [line_up(part, PLAN) for part in tile]
    numbers.store(pointer, offsets, tile, line_up(mask, PLAN))


@triton.jit
def initial_state(h0, h, rows, in_rows, sizes, PLAN: tl.constexpr):
    if h0 is None:
        return numbers.zeros(rows.shape, h[0], PLAN.complex)
    else:
        offsets = row_starts(h0, rows, sizes, PLAN)
        return numbers.widen(numbers.load(h0[0], offsets, in_rows, 0.0, PLAN.complex))


@triton.jit
def forward_kernel(a, b, h0, h, board, sizes, row_count, L, PLAN: tl.constexpr):
    """h[t] = a[t] h[t-1] + b[t]."""
    rows, in_rows, place = locate(board, row_count, L, PLAN)
    carry = initial_state(h0, h, rows, in_rows, sizes, PLAN)
    a, b = select_rows(a, rows, sizes, PLAN), select_rows(b, rows, sizes, PLAN)
    h = select_rows(h, rows, sizes, PLAN)
    in_rows, step = tl.expand_dims(in_rows, PLAN.time_axis), tile_steps(PLAN)

    for i in tl.range(place[3] if board is None else 1, num_stages=PLAN.stages):
        start, left = tile_start(i, place, L, PLAN)
        mask = in_rows & (step < left)
        gates = read(a, start, step, mask, 1.0, PLAN)  # A step (1, 0) changes nothing.
        tokens = read(b, start, step, mask, 0.0, PLAN)
        states, carry = scan_tile(gates, tokens, carry, board, place, PLAN)
        write(h, start, step, states, in_rows & (step < afresh(left, place)), PLAN)


@triton.jit
def backward_kernel(a, dh, h0, h, da, db, board, sizes, row_count, L, PLAN: tl.constexpr):
    """g[t] = a[t+1] g[t+1] + dh[t], db[t] = g[t], da[t] = g[t] h[t-1]. PLAN runs against time."""
    rows, in_rows, place = locate(board, row_count, L, PLAN)
    carry = numbers.zeros(rows.shape, h[0], PLAN.complex)
    first_state = initial_state(h0, h, rows, in_rows, sizes, PLAN)
    first_state = numbers.expand(first_state, PLAN.time_axis)
    a, dh = select_rows(a, rows, sizes, PLAN), select_rows(dh, rows, sizes, PLAN)
    da, db = select_rows(da, rows, sizes, PLAN), select_rows(db, rows, sizes, PLAN)
    h = select_rows(h, rows, sizes, PLAN)
    in_rows, step = tl.expand_dims(in_rows, PLAN.time_axis), tile_steps(PLAN)
    TICK: tl.constexpr = 1 if PLAN.reverse else -1  # One step on, as the forward scan ran.
    earlier, later = step - TICK, step + TICK

    for i in tl.range(place[3] if board is None else 1, num_stages=PLAN.stages):
        start, left = tile_start(i, place, L, PLAN)
        mask = in_rows & (step < left)
        first = tl.where(start > 0, -1, 0)
        has_earlier = (earlier >= first) & (earlier < left)
        h_earlier = numbers.widen(read(h, start - TICK, step, mask & has_earlier, 0.0, PLAN))
        gates = read(a, start + TICK, step, mask & (later >= first) & (later < left), 1.0, PLAN)
        tokens = read(dh, start, step, mask, 0.0, PLAN)
        g, carry = scan_tile(numbers.conjugate(gates), tokens, carry, board, place, PLAN)
        mask = in_rows & (step < afresh(left, place))
        if PLAN.run == 0:
            h_earlier = numbers.where(has_earlier, h_earlier, first_state)
        elif h0 is not None:  # The same. But here a `where` would wait for each load in turn.
            nothing = numbers.constant_like(first_state, 0.0)
            h_earlier = numbers.add(h_earlier, numbers.where(has_earlier, nothing, first_state))
        write(da, start, step, numbers.multiply(g, numbers.conjugate(h_earlier)), mask, PLAN)
        write(db, start, step, g, mask, PLAN)
