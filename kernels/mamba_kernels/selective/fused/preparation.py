"""Two small kernels that put the small inputs in order before a pass."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["sequences", "length"])
def check_offsets_kernel(
    cu_seqlens: tl.tensor, offsets: tl.tensor, sequences: tl.tensor, length: tl.tensor
) -> None:
    """Copy cu_seqlens if it rises from 0 to L, else write one long sequence. Append the verdict.

    Reading the values on the host, to raise an error, would stall the GPU.
    """
    faults = ((tl.load(cu_seqlens) != 0) | (tl.load(cu_seqlens + sequences) != length)).to(tl.int32)
    for first in range(0, sequences, 1024):
        i = first + tl.arange(0, 1024)
        begin = tl.load(cu_seqlens + i, mask=i < sequences, other=0)
        end = tl.load(cu_seqlens + i + 1, mask=i < sequences, other=0)
        faults |= tl.max((end < begin).to(tl.int32))
    for first in range(0, sequences + 1, 1024):
        i = first + tl.arange(0, 1024)
        given = tl.load(cu_seqlens + i, mask=i <= sequences).to(tl.int64)
        safe = tl.where(i == 0, 0, length).to(tl.int64)
        tl.store(offsets + i, tl.where(faults == 0, given, safe), mask=i <= sequences)
    tl.store(offsets + sequences + 1, faults)


@triton.jit
def _copy_tile(
    source: tl.tensor, strides: tl.tuple, target: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    batch: tl.tensor, length: tl.tensor, N: tl.constexpr, STATES: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, STEPS)
    row, t = program // tiles, program % tiles * STEPS + tl.arange(0, STEPS)[:, None]
    n = tl.arange(0, STATES)[None, :].to(tl.int64)
    if row // groups < batch:  # The grid is sized for whichever of B and C has more groups.
        first = source + row // groups * strides[0] + row % groups * strides[1]
        mask = (t < length) & (n < N)
        values = tl.load(first + n * strides[2] + t * strides[3], mask=mask)
        tl.store(target + (row * length + t) * N + n, values.to(tl.float32), mask=mask)
        if zeros is not None:
            tl.store(zeros + (row * length + t) * N + n, 0.0, mask=mask)


@triton.jit(do_not_specialize=["batch", "length"])
def time_major_kernel(
    B: tl.tensor, B_strides: tl.tuple, B_copy: tl.tensor, dB: tl.tensor, B_groups: tl.tensor,
    C: tl.tensor, C_strides: tl.tuple, C_copy: tl.tensor, dC: tl.tensor, C_groups: tl.tensor,
    batch: tl.tensor, length: tl.tensor, N: tl.constexpr, STATES: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """Copy B and C, where they vary, from (batch, groups, N, L) to float32 (batch, groups, L, N).

    Every block of channels reads them. Like this, a tile's share is one aligned run of memory
    that needs no conversion, whatever the length, the strides and the dtype. If there is a dB or
    a dC, it has the copy's shape, and is zeroed.
    """
    if B_groups is not None and tl.program_id(1) == 0:
        _copy_tile(B, B_strides, B_copy, dB, B_groups, batch, length, N, STATES, STEPS)
    if C_groups is not None and tl.program_id(1) == 1:
        _copy_tile(C, C_strides, C_copy, dC, C_groups, batch, length, N, STATES, STEPS)
