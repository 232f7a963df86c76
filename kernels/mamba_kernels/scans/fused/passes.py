"""Launches the scan's kernels on tensors of any rank and strides, without copying them."""

import math
from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.recording import Recording
from mamba_kernels.scans.fused import kernels, lookback, tiling

Shape = tuple[int, ...]


class Constants(NamedTuple):
    """What a kernel knows while it is compiled."""

    rows: int  # The first five are those of a `tiling.Tiling`.
    steps: int
    run: int
    stages: int
    fan: int
    time_axis: int  # of a tile: 1 if time is the inner axis in memory, and otherwise 0
    vector: int  # numbers along the inner axis that one load can take
    flat: bool  # whether a tile is loaded as one long axis
    steps_a_load: int  # steps that the threads cover with one load each, if time is outer
    reverse: bool
    complex: bool


def merge_row_axes(shape: Shape, strides: list[Shape], dim: int) -> tuple[Shape, list[Shape]]:
    """Order the axes but time as the last tensor has them in memory, and merge all that can be."""
    axes = [axis for axis, size in enumerate(shape) if axis != dim and size > 1]
    sizes: list[int] = []
    kept: list[int] = []
    for axis in sorted(axes, key=lambda axis: -strides[-1][axis]):
        if kept and all(stride[kept[-1]] == stride[axis] * shape[axis] for stride in strides):
            sizes[-1] *= shape[axis]
            kept[-1] = axis
        else:
            sizes.append(shape[axis])
            kept.append(axis)
    if not kept:
        return (1,), [(0,)] * len(strides)
    return tuple(sizes), [tuple(stride[axis] for axis in kept) for stride in strides]


class Placement(NamedTuple):
    """Where a tensor's numbers lie, seen from the output's inner axis."""

    row_strides: Shape
    time_stride: int
    time_is_inner: bool
    aligned: bool  # to 16 bytes, at its start

    @property
    def inner_stride(self) -> int:
        return self.time_stride if self.time_is_inner else self.row_strides[-1]

    @property
    def outer_strides(self) -> Shape:
        if self.time_is_inner:
            return self.row_strides
        return *self.row_strides[:-1], self.time_stride

    @property
    def is_transposed(self) -> bool:
        return self.inner_stride > 1 and self.outer_strides[-1] == 1

    def vector(self, most: int) -> int:
        """How many numbers along the inner axis one load can take."""
        return math.gcd(most, *self.outer_strides) if self.inner_stride == 1 and self.aligned else 1


def make_constants(
    tile: tiling.Tiling, placements: list[Placement], most: int, reverse: bool, is_complex: bool
) -> Constants:
    time_is_inner = placements[-1].time_is_inner
    # A broadcast or transposed input is loaded its own way, and need not hold back the others.
    vectors = [x.vector(most) for x in placements if x.inner_stride and not x.is_transposed]
    vector = min([*vectors, most, tile.steps if time_is_inner else tile.rows])
    if tile == tiling.SMALL:  # One compilation serves every layout.
        time_is_inner, vector = True, 1
    flat = vector == 1 and not any(x.is_transposed for x in placements)
    steps_a_load = 1 if time_is_inner else max(32 * tile.warps * vector // tile.rows, 1)
    shape = tile.rows, tile.steps, tile.run, tile.stages, tile.fan
    return Constants(*shape, int(time_is_inner), vector, flat, steps_a_load, reverse, is_complex)


def describe(record: Recording, x: Tensor, placement: Placement, constants: Constants) -> tuple:
    """A tensor as the kernels take it."""
    floats = record.apply(torch.view_as_real, x) if constants.complex else x
    # A stride between steps is a width, which seldom changes. As a constant it saves registers.
    time_stride = (
        placement.time_stride if constants.time_axis else tl.constexpr(placement.time_stride)
    )
    unit = math.gcd(constants.vector, *placement.outer_strides)
    return floats, placement.row_strides, time_stride, tl.constexpr(unit)


def launch(
    record: Recording, tensors: list[Tensor | None], dim: int, reverse: bool, gradient: bool
) -> None:
    """`tensors` are the kernel's first arguments: gates, tokens, h0, ..., and last an output."""
    out = tensors[-1]
    assert out is not None
    dtype = out.dtype
    if dtype.itemsize > 4:  # The kernels mix half precision with fp32, and nothing else.
        widen = partial(Tensor.to, dtype=dtype)
        tensors = [x if x is None or x.dtype == dtype else record.apply(widen, x) for x in tensors]
    given = {place: x for place, x in enumerate(tensors) if x is not None}
    sizes, row_strides = merge_row_axes(out.shape, [x.stride() for x in given.values()], dim)
    row_count, L = math.prod(sizes), out.shape[dim]
    time_is_inner = row_count == 1 or out.stride(dim) < row_strides[-1][-1]
    placements = {
        place: Placement(strides, x.stride(dim), time_is_inner, x.data_ptr() % 16 == 0)
        for (place, x), strides in zip(given.items(), row_strides, strict=True)
    }

    tiled = [
        placement for place, placement in placements.items() if place != 2
    ]  # h0 is read just once.
    width = 1 if time_is_inner else sizes[-1]
    most = 1 if dtype.is_complex else 16 // dtype.itemsize
    most = math.gcd(most, L if time_is_inner else width)
    load_bytes = dtype.itemsize * min(placement.vector(most) for placement in tiled)
    traffic = tiling.Traffic(row_count, L, width, dtype.itemsize, load_bytes, gradient)
    tile = tiling.choose(traffic, record.card.multiprocessors)
    tile = tile._replace(stages=min(tile.stages, record.most_stages))
    constants = make_constants(tile, tiled, most, reverse, dtype.is_complex)

    programs, board = math.ceil(row_count / tile.rows), None
    if tile.fan:
        count = math.ceil(L / tile.steps)
        size = lookback.board_size(programs, count, tile.rows, tile.fan, dtype.is_complex)
        word = torch.int64 if dtype.to_real() == torch.float64 else torch.int32
        programs, board = programs * count, record.zeros(size, dtype=word)
    options = {"num_warps": tile.warps, "maxnreg": tile.registers}
    views = [
        None if x is None else describe(record, x, placements[place], constants)
        for place, x in enumerate(tensors)
    ]
    kernel = kernels.scan_backward_kernel if gradient else kernels.scan_forward_kernel
    record.launch(kernel, (programs,), *views, board, sizes, row_count, L, constants, **options)


def record_forward(record: Recording, dim: int, reverse: bool, dtype: torch.dtype) -> list[Tensor]:
    """Inputs a, b and h0 give h, which has `dtype` and is laid out like b."""
    a, b, h0 = record.inputs
    h = record.empty_like(b, dtype)
    launch(record, [a, b, h0, h], dim, reverse, gradient=False)
    return [h]


def record_backward(record: Recording, dim: int, reverse: bool) -> list[Tensor]:
    """Inputs a, h0, h and dh give da and db, by a scan in the other direction."""
    a, h0, h, dh = record.inputs
    da, db = record.empty_like(h), record.empty_like(h)
    launch(record, [a, dh, h0, h, da, db], dim, not reverse, gradient=True)
    return [da, db]
