"""Chooses the convolution's tile from the shape, the strides and the size of the card."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.devices import Card
from mamba_kernels._runtime.sizes import ceil_div, power_of_two
from mamba_kernels.convolution.definition import Convolution

WARPS_WANTED = 24  # For each multiprocessor, before a program takes more than one tile.


class Tile(NamedTuple):
    channels: int
    runs: int
    run: int  # Steps in a row that one thread holds.
    warps: int
    span: int  # Tiles for each program.
    registers: int | None = None


class Constants(NamedTuple):
    """What a kernel is compiled for."""

    width: int
    silu: bool
    packed: bool  # Whether the history has a row for each id, not for each of the batch.
    along_time: bool  # Whether a load takes neighbouring steps, not neighbouring channels.
    alignment: int  # Divides the length of that axis, and the strides of the other two.
    channels: int
    runs: int
    run: int
    vector: int  # Steps in one load along time.
    halvings: int  # log2(vector)


class Plan(NamedTuple):
    constants: Constants
    tile: Tile
    shares: int  # Programs for each channel.
    programs: int


def strides(x: Tensor) -> list[int]:
    """An axis of one element may have any stride. Zero spoils no alignment."""
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def is_along_time(x: Tensor) -> bool:
    return strides(x)[2] == 1


def plan(c: Convolution, others: Sequence[Tensor], silu: bool, card: Card, backward: bool) -> Plan:
    """`others` are the pass's other tensors with the shape of x."""
    batch, dim, L = c.x.shape
    along_time = is_along_time(c.x)
    axes = (0, 1) if along_time else (0, 2)
    lengths = [strides(x)[axis] for x in (c.x, *others) for axis in axes]
    alignment = math.gcd(8, L if along_time else dim, *lengths)
    tile = choose_tile(c, alignment, card, backward)
    vector = min(tile.run, 16 // c.x.element_size(), alignment if alignment >= 4 else 8)
    constants = Constants(
        c.weight.shape[1], silu, c.cu_seqlens is not None, along_time, alignment,
        tile.channels, tile.runs, tile.run, vector, vector.bit_length() - 1,
    )  # fmt: skip
    shares = batch * ceil_div(L, tile.runs * tile.run * tile.span)
    programs = shares * ceil_div(dim, tile.channels)
    return Plan(Constants(*map(tl.constexpr, constants)), tile, shares, programs)


def choose_tile(c: Convolution, alignment: int, card: Card, backward: bool) -> Tile:
    """The tile for this layout, with its span cut short until the card has enough programs."""
    (batch, dim, L), width = c.x.shape, c.weight.shape[1]
    if is_along_time(c.x):
        tile = _tile_along_time(L, 16 // c.x.element_size(), alignment, backward)
    else:
        tile = _tile_along_channels(L, c.x.element_size(), width, backward)
    if width > 4 or c.history is not None:  # These need more registers than any limit here.
        tile = tile._replace(registers=None)
    warps = batch * ceil_div(dim, tile.channels) * ceil_div(L, tile.runs * tile.run) * tile.warps
    filling = power_of_two(ceil_div(warps, WARPS_WANTED * card.multiprocessors))
    return tile._replace(span=min(tile.span, filling))


def _tile_along_time(L: int, vector: int, alignment: int, backward: bool) -> Tile:
    """Backward likes long runs, as it computes W - 1 steps past each, and long spans, as each
    ends with sums across threads.
    """
    if ceil_div(L, vector) <= 16:
        return Tile(channels=32, runs=4, run=vector, warps=4, span=8 if backward else 4)
    if alignment < 4:  # Such rows are dealt out through shared memory: let no warp wait for others.
        tile = Tile(channels=2, runs=32, run=8, warps=1, span=8 if backward else 2)
    else:
        run = 2 * vector if backward and 32 * vector < L else vector
        tile = Tile(channels=4, runs=32, run=run, warps=4, span=8 if backward else 4)
    # Allowed more registers, the assembler starts all of a tile's loads at once. Runs of 16 have
    # enough in flight as it is, and do better with more warps.
    return tile._replace(registers=96) if backward and tile.run < 16 else tile


def _tile_along_channels(L: int, element_size: int, width: int, backward: bool) -> Tile:
    span = 4 if backward else 4 // element_size
    if L == 1:
        return Tile(channels=128, runs=1, run=1, warps=4, span=1)
    if L <= 16:
        return Tile(channels=128, runs=4, run=2, warps=4, span=span)
    if width > 4:  # One channel for each thread, or its weights would fill the registers.
        return Tile(channels=32, runs=4, run=8, warps=4, span=span)
    if backward:
        return Tile(channels=64, runs=4, run=16, warps=4, span=span)
    return Tile(channels=128, runs=4, run=8, warps=4, span=span)
