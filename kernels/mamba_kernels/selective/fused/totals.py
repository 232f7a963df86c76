"""The backward pass's last kernel, which adds up the gradients that were left in parts."""

import triton
import triton.language as tl


@triton.jit
def _add_parts(
    parts: tl.tensor, total: tl.tensor, rows: tl.tensor, count: tl.tensor, height: tl.tensor,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """(rows, count, height, WIDTH) -> (rows, WIDTH, height), always in the same order."""
    tiles = tl.cdiv(height.to(tl.int64), TILE[1])
    for tile in range(tl.program_id(0), rows * tiles, tl.num_programs(0)):
        row, i = tile // tiles, tile % tiles * TILE[1] + tl.arange(0, TILE[1])[:, None]
        j = tl.arange(0, TILE[2])[None, :]
        mask = (i < height) & (j < WIDTH)
        sums = tl.zeros([TILE[0], TILE[1], TILE[2]], tl.float32)
        for first in range(0, count, TILE[0]):
            part = first + tl.arange(0, TILE[0])[:, None, None]
            pointers = parts + ((row * count + part) * height + i[None]) * WIDTH + j[None]
            sums += tl.load(pointers, mask=mask[None] & (part < count), other=0.0)
        tl.store(total + (row * WIDTH + j) * height + i, tl.sum(sums, 0), mask=mask)


@triton.jit
def _add_pieces(sums: tl.tuple, pieces: tl.tensor, size: tl.tensor) -> None:
    """(pieces, size) -> (size,)."""
    _add_parts(sums[0], sums[1], 1, pieces, size, 1, (64, 32, 1))


@triton.jit
def _add_projection(
    sums: tl.tuple, rows: tl.tensor, count: tl.tensor, pieces: tl.tensor, dim: tl.tensor,
    length: tl.tensor, N: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    if rows is None:
        _add_pieces(sums, pieces, dim.to(tl.int64) * N)
    else:
        _add_parts(sums[0], sums[1], rows, count, length, N, TILE)


@triton.jit(do_not_specialize=["B_rows", "B_count", "C_rows", "C_count", "pieces", "dim", "length"])
def totals_kernel(
    dA: tl.tuple, dB: tl.tuple, dC: tl.tuple, dD: tl.tuple, dbias: tl.tuple,
    B_rows: tl.tensor, B_count: tl.tensor, C_rows: tl.tensor, C_count: tl.tensor,
    pieces: tl.tensor, dim: tl.tensor, length: tl.tensor,
    N: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, STATES: tl.constexpr,
) -> None:  # fmt: skip
    """Each gradient is (parts, total), or None. The grid's second axis chooses among them.

    A varying dB has batch x groups `B_rows`, each in `B_count` time-major parts.
    """
    which = tl.program_id(1)
    if which == 0:
        _add_projection(dB, B_rows, B_count, pieces, dim, length, N, (PARTS, STEPS, STATES))
    elif which == 1:
        _add_projection(dC, C_rows, C_count, pieces, dim, length, N, (PARTS, STEPS, STATES))
    elif which == 2:
        _add_pieces(dA, pieces, dim.to(tl.int64) * N)
    if dD is not None and which == 3:
        _add_pieces(dD, pieces, dim)
    if dbias is not None and which == 4:
        _add_pieces(dbias, pieces, dim)
