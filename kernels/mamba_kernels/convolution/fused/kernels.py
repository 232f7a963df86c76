"""The convolution's two kernels. A program takes `span` tiles in a row, of a few channels.

Forward reads x and writes u. Backward reads x and du and writes dx: it computes `pre` again, for
its runs and the W - 1 steps after each, so dpre never leaves the registers. Each program writes
its own share of the parameters' gradients, so that every run gives the same bits.
"""

import triton
import triton.language as tl

from .boundaries import load_ids, store_history_gradient, taps_of_step
from .equations import add_parameter_gradients, input_gradient, pre_activation, silu, silu_slope
from .memory import aligned, load_filter, load_steps, rows, run_starts, store_steps


@triton.jit
def locate(dim: tl.tensor, L: tl.tensor, span: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """This program's share of the batch and time, its batch row, its channels, and its tiles."""
    groups, tiles = tl.cdiv(dim, K.channels), (L - 1) // (K.runs * K.run) + 1
    program, spans = tl.program_id(0), tl.cdiv(tiles, span)
    if K.along_time:  # Programs that run together take neighbouring memory.
        which, group = program % spans, program // spans % groups
    else:
        group, which = program % groups, program // groups % spans
    b = (program // (spans * groups)).to(tl.int64)
    d = group * K.channels + tl.arange(0, K.channels)[:, None]
    return b * spans + which, b, d, which * span, tl.minimum((which + 1) * span, tiles)


@triton.jit(do_not_specialize=["span"])
def convolution_forward_kernel(
    u: tl.tuple, x: tl.tuple, weight: tl.tensor, bias: tl.tensor, history: tl.tuple,
    seq_idx: tl.tensor, dim: tl.tensor, L: tl.tensor, span: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    if K.along_time:
        L = aligned(L, K)
    else:
        dim = aligned(dim, K)
    _, b, d, first_tile, last_tile = locate(dim, L, span, K)
    weights, offset = load_filter(weight, bias, d, dim, K.width)
    x_rows, u_rows = rows(x, b, d, dim, K), rows(u, b, d, dim, K)

    for tile in range(first_tile, last_tile):
        start = tile * (K.runs * K.run)
        first = run_starts(start, K)
        xs = load_steps(x_rows, start, L, K.width - 1, 0, 0.0, K)
        ids = load_ids(seq_idx, b, start, L, 0, K)
        us: tl.tuple = ()
        for i in tl.static_range(K.run):
            taps = taps_of_step(xs, ids, history, seq_idx, b, d, dim, first, L, i, K)
            value = pre_activation(taps, weights, offset)
            if K.silu:
                value = silu(value)
            if seq_idx is not None:
                value = tl.where(ids[i + K.width - 1] >= 0, value, 0.0)
            us += (value,)
        store_steps(u_rows, start, L, us, K)


@triton.jit(do_not_specialize=["span"])
def convolution_backward_kernel(
    dx: tl.tuple, shares: tl.tensor, dhistory: tl.tuple, du: tl.tuple,
    x: tl.tuple, weight: tl.tensor, bias: tl.tensor, history: tl.tuple,
    seq_idx: tl.tensor, dim: tl.tensor, L: tl.tensor, span: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    REACH: tl.constexpr = K.width - 1
    if K.along_time:
        L = aligned(L, K)
    else:
        dim = aligned(dim, K)
    share, b, d, first_tile, last_tile = locate(dim, L, span, K)
    weights, offset = load_filter(weight, bias, d, dim, K.width)
    x_rows, du_rows, dx_rows = rows(x, b, d, dim, K), rows(du, b, d, dim, K), rows(dx, b, d, dim, K)
    sums: tl.tuple = ()
    for _ in tl.static_range(K.width + 1):
        sums += (tl.zeros([K.channels, K.runs], tl.float32),)

    for tile in range(first_tile, last_tile):
        start = tile * (K.runs * K.run)
        first = run_starts(start, K)
        xs = load_steps(x_rows, start, L, REACH, REACH, 0.0, K)
        dus = load_steps(du_rows, start, L, 0, REACH, 0.0, K)
        ids = load_ids(seq_idx, b, start, L, REACH, K)
        dpre: tl.tuple = ()
        for i in tl.static_range(K.run + REACH):
            taps = taps_of_step(xs, ids, history, seq_idx, b, d, dim, first, L, i, K)
            gradient = dus[i].to(tl.float32)
            if K.silu:
                gradient *= silu_slope(pre_activation(taps, weights, offset))
            if seq_idx is not None:
                gradient = tl.where(ids[i + REACH] >= 0, gradient, 0.0)
            if i < K.run:
                sums = add_parameter_gradients(sums, gradient, taps)
            dpre += (gradient,)
        dxs: tl.tuple = ()
        for i in tl.static_range(K.run):
            dxs += (input_gradient(dpre, ids[REACH:], weights, i),)
        store_steps(dx_rows, start, L, dxs, K)
        if history is not None:
            store_history_gradient(dhistory, dpre, ids, weights, b, d, dim, first, K)

    # shares is (programs for each channel, W + 1, dim): the weight's columns, then the bias.
    for lag in tl.static_range(K.width + 1):
        column = REACH - lag if lag < K.width else lag
        total = tl.sum(sums[lag], 1, keep_dims=True)
        tl.store(shares + (share * (K.width + 1) + column) * dim + d, total, d < dim)
