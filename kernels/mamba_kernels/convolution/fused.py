"""The causal convolution in Triton. A program takes a (channels, steps) tile of one batch row.

Backward is two kernels. The first recomputes `pre`, takes du back through the SiLU, and writes its
tile's share of the parameters' gradients. The second convolves dpre backwards in time. Nothing is
added atomically, so every run gives the same bits.
"""

# mypy: allow-untyped-defs

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.recording import Recording
from mamba_kernels.convolution.definition import Convolution, sequence_of_each_step

TILE = 2048  # elements: 16 for each thread of four warps


@triton.jit
def locate(dim, L, CHANNELS: tl.constexpr, STEPS: tl.constexpr):
    """This program's batch row, its channels, its steps as a row, and its tile along time."""
    time_tiles, channel_tiles = tl.cdiv(L, STEPS), tl.cdiv(dim, CHANNELS)
    program = tl.program_id(0)
    time_tile, rest = program % time_tiles, program // time_tiles
    d = (rest % channel_tiles) * CHANNELS + tl.arange(0, CHANNELS)
    t = time_tile.to(tl.int64) * STEPS + tl.arange(0, STEPS)[None, :]
    return (rest // channel_tiles).to(tl.int64), d.to(tl.int64), t, time_tile


@triton.jit
def address(tensor, strides, b, d, t):
    return tensor + b * strides[0] + d[:, None] * strides[1] + t * strides[2]


@triton.jit
def place(cu_seqlens, sequences, b, t, L):
    """Each step's sequence and its position there. Bad offsets cannot lead outside [0, t]."""
    if cu_seqlens is None:
        sequence = b
        position = t
    else:
        sequence = tl.load(sequences + t, mask=t < L, other=0)
        position = t - tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), t)
    return sequence, position


@triton.jit
def tap(x, x_step, history, position, inside, lag: tl.constexpr, W: tl.constexpr):
    """x[t - lag], or the history's entry where that is before the sequence's start."""
    value = tl.load(x - tl.cast(x_step, tl.int64) * lag, mask=inside & (position >= lag), other=0.0)
    value = value.to(tl.float32)
    if history is not None and lag > 0:
        before = tl.load(history + (W + position - lag), mask=inside & (position < lag), other=0.0)
        value += before.to(tl.float32)
    return value


@triton.jit
def coefficient(weight, d, dim, lag: tl.constexpr, W: tl.constexpr):
    return tl.load(weight + d * W + (W - 1 - lag), mask=d < dim, other=0.0).to(tl.float32)[:, None]


@triton.jit
def pre_activation(x, x_step, weight, bias, history, position, inside, d, dim, W: tl.constexpr):
    pre = tl.zeros(inside.shape, tl.float32)
    if bias is not None:
        pre += tl.load(bias + d, mask=d < dim, other=0.0).to(tl.float32)[:, None]
    for lag in tl.static_range(W):
        value = tap(x, x_step, history, position, inside, lag, W)
        pre += coefficient(weight, d, dim, lag, W) * value
    return pre


@triton.jit
def convolution_forward_kernel(
    u, u_strides, x, x_strides, weight, bias, history, cu_seqlens, sequences, dim, L,
    W: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    b, d, t, _ = locate(dim, L, CHANNELS, STEPS)
    inside = (d < dim)[:, None] & (t < L)
    sequence, position = place(cu_seqlens, sequences, b, t, L)
    x = address(x, x_strides, b, d, t)
    if history is not None:
        history += (sequence * dim + d[:, None]) * W

    pre = pre_activation(x, x_strides[2], weight, bias, history, position, inside, d, dim, W)
    tl.store(address(u, u_strides, b, d, t), pre * tl.sigmoid(pre), mask=inside)


@triton.jit
def activation_backward_kernel(
    dpre, dpre_strides, shares, du, du_strides,
    x, x_strides, weight, bias, history, cu_seqlens, sequences, dim, L,
    W: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    b, d, t, time_tile = locate(dim, L, CHANNELS, STEPS)
    inside = (d < dim)[:, None] & (t < L)
    sequence, position = place(cu_seqlens, sequences, b, t, L)
    x = address(x, x_strides, b, d, t)
    if history is not None:
        history += (sequence * dim + d[:, None]) * W

    pre = pre_activation(x, x_strides[2], weight, bias, history, position, inside, d, dim, W)
    sigmoid = tl.sigmoid(pre)
    gradient = tl.load(address(du, du_strides, b, d, t), mask=inside, other=0.0).to(tl.float32)
    gradient *= sigmoid * (1 + pre * (1 - sigmoid))
    tl.store(address(dpre, dpre_strides, b, d, t), gradient, mask=inside)

    # shares is (batch, time tiles, dim, W + 1): the weight's columns, then the bias.
    shares += ((b * tl.cdiv(L, STEPS) + time_tile) * dim + d) * (W + 1)
    tl.store(shares + W, tl.sum(gradient, 1), mask=d < dim)
    for lag in tl.static_range(W):
        products = gradient * tap(x, x_strides[2], history, position, inside, lag, W)
        tl.store(shares + (W - 1 - lag), tl.sum(products, 1), mask=d < dim)


@triton.jit
def input_backward_kernel(
    dx, dpre, strides, weight, cu_seqlens, sequences, dim, L,
    W: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    b, d, t, _ = locate(dim, L, CHANNELS, STEPS)
    total = tl.zeros((CHANNELS, STEPS), tl.float32)
    for lag in tl.static_range(W):
        # Step t + lag read x[t], unless a new sequence began in between.
        _, position = place(cu_seqlens, sequences, b, t + lag, L)
        read = (d < dim)[:, None] & (t + lag < L) & (position >= lag)
        later = tl.load(address(dpre, strides, b, d, t + lag), mask=read, other=0.0)
        total += coefficient(weight, d, dim, lag, W) * later.to(tl.float32)
    tl.store(address(dx, strides, b, d, t), total, mask=(d < dim)[:, None] & (t < L))


def record_forward(record: Recording, c: Convolution) -> list[Tensor]:
    u = record.empty_like(c.x)
    grid, sizes = _plan(c)
    record.launch(
        convolution_forward_kernel,
        grid,
        u,
        u.stride(),
        c.x,
        c.x.stride(),
        *_small(record, c),
        *sizes,
    )
    return [u]


def record_backward(record: Recording, du: Tensor, c: Convolution) -> list[Tensor]:
    grid, sizes = _plan(c)
    dim, L, width, _, steps = sizes
    dx, dpre = record.empty_like(c.x), record.empty_like(c.x)
    shares = record.empty(c.x.shape[0] * triton.cdiv(L, steps), dim, width + 1)
    weight, _, _, *packing = small = _small(record, c)
    tensors = dpre, dpre.stride(), shares, du, du.stride(), c.x, c.x.stride()
    record.launch(activation_backward_kernel, grid, *tensors, *small, *sizes)
    record.launch(input_backward_kernel, grid, dx, dpre, dx.stride(), weight, *packing, *sizes)
    return [dx, dpre, record.afterwards(partial(Tensor.sum, dim=0), shares)]


def _small(record: Recording, c: Convolution) -> list[Tensor | None]:
    """weight, bias, history, cu_seqlens and each step's sequence, all contiguous."""
    tensors = [record.contiguous(tensor) for tensor in c[1:]]
    if c.cu_seqlens is None:
        return [*tensors, None]
    return [*tensors, record.apply(partial(sequence_of_each_step, L=c.x.shape[2]), c.cu_seqlens)]


def _plan(c: Convolution) -> tuple[tuple[int], tuple[int, ...]]:
    """The grid, and (dim, L, W, CHANNELS, STEPS). The tile is long on the contiguous axis."""
    batch, dim, L = c.x.shape
    if L == 1:
        channels, steps = 128, 1
    else:
        steps = 256 if c.x.stride(2) == 1 and L > 64 else 32
        channels = TILE // steps
    grid = (batch * triton.cdiv(dim, channels) * triton.cdiv(L, steps),)
    return grid, (dim, L, c.weight.shape[1], channels, steps)
