"""Launches the scan's kernels on tensors of any rank and strides, without copying them."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mamba_kernels._devices import multiprocessor_count
from mamba_kernels._recording import Recording
from mamba_kernels.scans import tiles, triton_kernels

Shape = tuple[int, ...]


class Plan(NamedTuple):
    """What a kernel knows while it is compiled."""

    rows: int
    steps: int
    stages: int
    reverse: bool
    run: int  # steps that a reversed scan loads at once, in rising order; otherwise 1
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


def launch(
    record: Recording, tensors: list[Tensor | None], dim: int, reverse: bool, gradient: bool
) -> None:
    """`tensors` are the kernel's first arguments: gates, tokens, ..., and last an output."""
    out = tensors[-1]
    assert out is not None
    dtype = out.dtype
    if dtype.itemsize > 4:  # The kernels mix half precision with fp32, and nothing else.
        widen = partial(Tensor.to, dtype=dtype)
        tensors = [x if x is None or x.dtype == dtype else record.apply(widen, x) for x in tensors]
    strides = [x.stride() for x in tensors if x is not None]
    sizes, row_strides = merge_row_axes(out.shape, strides, dim)
    row_count, L = math.prod(sizes), out.shape[dim]
    time_is_inner = row_count == 1 or strides[-1][dim] < row_strides[-1][-1]
    multiprocessors = multiprocessor_count(record.device)
    tile, segments = tiles.choose(row_count, L, time_is_inner, dtype.itemsize, multiprocessors)
    # Segments are whole tiles, so rounding their length up may leave the last ones with nothing.
    tile_count = math.ceil(L / tile.steps)
    segments = math.ceil(tile_count / math.ceil(tile_count / segments))
    # Triton loads 16 bytes at once if it knows that rows start on multiples of 16 elements.
    wide_loads = time_is_inner and L % 16 == 0 and not dtype.is_complex
    run = 16 // dtype.itemsize if reverse and wide_loads else 1
    plan = Plan(tile.rows, tile.steps, tile.stages, reverse, run, dtype.is_complex)

    if dtype.is_complex:
        tensors = [None if x is None else record.apply(torch.view_as_real, x) for x in tensors]
    steps = ((rows, stride[dim]) for rows, stride in zip(row_strides, strides, strict=True))
    views = [None if x is None else (x, *next(steps)) for x in tensors]
    grid, summaries = (math.ceil(row_count / tile.rows) * segments,), None
    shared = sizes, row_count, L, segments, plan
    if segments > 1:
        wide = torch.promote_types(dtype.to_real(), torch.float32)
        summaries = record.empty(2, segments, row_count, 2 if dtype.is_complex else 1, dtype=wide)
        arguments = *views[:2], summaries, *shared, gradient
        record.launch(triton_kernels.summary_kernel, grid, *arguments, num_warps=tile.warps)
    kernel = triton_kernels.backward_kernel if gradient else triton_kernels.forward_kernel
    record.launch(kernel, grid, *views, summaries, *shared, num_warps=tile.warps)


def forward(record: Recording, dim: int, reverse: bool, dtype: torch.dtype) -> list[Tensor]:
    """Inputs a, b and h0 give h, which has `dtype` and is laid out like b."""
    a, b, h0 = record.inputs
    h = record.empty_like(b, dtype)
    if h.numel() > 0:
        launch(record, [a, b, h0, h], dim, reverse, gradient=False)
    return [h]


def backward(record: Recording, dim: int, reverse: bool) -> list[Tensor]:
    """Inputs a, h0, h and dh give da and db, by a scan in the other direction."""
    a, h0, h, dh = record.inputs
    da, db = record.empty_like(h), record.empty_like(h)
    if h.numel() > 0:
        launch(record, [a, dh, h0, h, da, db], dim, not reverse, gradient=True)
    return [da, db]
