"""Chooses the convolution's tile from the shape, the strides and the size of the card."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from mamba_kernels._runtime.devices import Card
from mamba_kernels._runtime.sizes import ceil_div, power_of_two
from mamba_kernels.convolution.definition import Convolution


class Tile(NamedTuple):
    channels: int
    runs: int
    run: int  # Steps in a row that one thread holds.
    warps: int
    span: int  # Tiles for each program.
    stages: int = 1
    halo_tiles: bool = True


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
    halvings: int  # log2(run)
    stages: int
    halo_tiles: bool


class Plan(NamedTuple):
    constants: Constants
    warps: int
    span: int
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
    tile = choose_tile(c.x, alignment, card, backward)
    constants = Constants(
        c.weight.shape[1], silu, c.cu_seqlens is not None, along_time, alignment,
        tile.channels, tile.runs, tile.run, tile.run.bit_length() - 1, tile.stages, tile.halo_tiles,
    )  # fmt: skip
    shares = batch * ceil_div(L, tile.runs * tile.run * tile.span)
    programs = shares * ceil_div(dim, tile.channels)
    return Plan(Constants(*map(tl.constexpr, constants)), tile.warps, tile.span, shares, programs)


def choose_tile(x: Tensor, alignment: int, card: Card, backward: bool) -> Tile:
    batch, dim, L = x.shape
    if is_along_time(x):
        run = 16 // x.element_size()
        runs = 32 if 16 * run < L else 4
        channels = 128 // runs
    else:
        channels, runs, run = (128, 1, 1) if L == 1 else (128, 4, 8 if L > 16 else 2)
    tiles = batch * ceil_div(dim, channels) * ceil_div(L, runs * run)
    span = min(power_of_two(ceil_div(tiles, 16 * card.multiprocessors)), 8 if backward else 2)
    return Tile(channels, runs, run, 4, span, 1, alignment > 1)
