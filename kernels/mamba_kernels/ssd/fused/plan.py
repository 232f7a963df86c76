"""How a pass is cut up. It is worked out from the sizes and the card, and never tuned."""

from math import isqrt
from typing import NamedTuple

import torch
import triton

from mamba_kernels._runtime.devices import Card
from mamba_kernels._runtime.recording import MOST_STAGES, Recording
from mamba_kernels._runtime.sizes import ceil_div, power_of_two
from mamba_kernels.ssd.definition import Inputs

FORWARD_CHUNK = 64
BACKWARD_CHUNK = 128  # At N = 128, a state for each takes as many bytes as x.


class Tiles(NamedTuple):
    steps: int  # In one turn of a sweep's loop: a chunk, or a part of one.
    width: int  # Channels in a strip.
    warps: int
    stages: int  # Turns in flight: the next ones load while this one is scanned.
    tile: int  # The steps, and
    columns: int  # the states, that a program of gradients.py has.
    depth: int = 256  # The longest sum in one fp32 product.


class Config(NamedTuple):
    """What is fixed when a kernel is compiled: the `K` of every kernel."""

    steps: int
    width: int
    warps: int
    stages: int
    tile: int
    columns: int
    depth: int
    Q: int  # Steps in a chunk.
    heads: int
    P: int
    groups: int
    N: int
    states: int  # N, rounded up to a power of two.
    across: int  # Strips in a head,
    strips: int  # and in all the heads.
    precision: str  # Of the operands of matrix products.
    fine: bool  # Whether states are written with twice those digits. dA needs them.
    softplus: bool
    skips_by_channel: bool
    is_hopper: bool
    together: int = 8  # The heads that a program of steps.py has.


def precision_for(dtypes: set[torch.dtype], card: Card) -> str:
    """Tensor cores where they are as precise as the inputs: fp32 takes six bf16 products."""
    if triton.knobs.runtime.interpret or not (card.is_amd or card.capability >= (8, 0)):
        return "ieee"
    if dtypes == {torch.bfloat16}:
        return "bf16"
    return "fp16" if dtypes == {torch.float16} else "ieee" if card.is_amd else "bf16x6"


def tiles_for(precision: str, states: int, P: int, card: Card, backward: bool) -> Tiles:
    """The largest whose state and operands stay in registers, or nearly."""
    if precision in ("bf16", "fp16"):
        stages = 3 if card.shared_bytes > 800 * states else 2
        warps = 8 if backward and states > 128 and P > 32 else 4
        return Tiles(64, 64, warps, stages, 64, 128 if precision == "bf16" else 64)
    if triton.knobs.runtime.interpret:  # It is quickest with few, large operations.
        return Tiles(64, 64, 4, 1, BACKWARD_CHUNK, states)
    if precision == "ieee":
        return Tiles(16, 32 if states <= 128 else 16, 4, 1, 32, 32, depth=max(states // 8, 16))
    return Tiles(16, 64 if states <= 128 else 32, 4, 2, 32, 64)


def configure(inputs: Inputs, softplus: bool, record: Recording, backward: bool) -> Config:
    x, _, _, B, C, D, *_ = inputs
    (heads, P), (groups, N) = x.shape[2:], B.shape[2:]
    precision = precision_for({x.dtype, B.dtype, C.dtype}, record.card)
    states, Q = max(power_of_two(N), 16), BACKWARD_CHUNK if backward else FORWARD_CHUNK
    tiles = tiles_for(precision, states, P, record.card, backward)
    steps, width, warps, stages, tile, columns, depth = tiles
    # The recording starts again with fewer stages each time that a kernel does not fit the card.
    for _ in range(MOST_STAGES - record.most_stages):
        if stages > 1:
            stages -= 1
        else:
            steps, width, tile = (max(n // 2, 16) for n in (steps, width, tile))
    width = min(width, max(power_of_two(P), 16))
    across = ceil_div(P, width)
    return Config(
        steps, width, warps, stages, tile, min(columns, states), depth, Q, heads, P, groups, N,
        states, across, heads * across, precision, backward, softplus,
        D is not None and D.ndim == 2, record.card.capability[0] == 9,
    )  # fmt: skip


def _resident(K: Config, card: Card) -> int:
    """Programs of a sweep that the card holds at once."""
    return card.multiprocessors * (2 if K.states * K.width <= 128 * 64 else 1)


def span_for(batch: int, length: int, K: Config, card: Card) -> int:
    """Steps in a piece. Time is split where that fills the card, or evens out its last wave."""
    chunks, programs = ceil_div(length, K.Q), batch * K.strips
    resident = _resident(K, card)

    def turns(span: int) -> float:
        """A piece costs two turns more, and a quarter for each summary. Those take 0.3 to make."""
        pieces, own = ceil_div(length, span), span / K.steps
        sweeps = ceil_div(programs * pieces, resident) * (own + 2 + pieces / 4)
        summaries = 0.3 * own * max(programs * (pieces - 1) / resident, 1) + 1.5
        return sweeps + summaries * (pieces > 1)

    return min((ceil_div(chunks, n) * K.Q for n in range(1, 2 * isqrt(chunks) + 1)), key=turns)


def summary_span_for(batch: int, length: int, K: Config, card: Card) -> int:
    """The same for summaries alone. Splitting repeats no work, but the pieces must be joined."""
    chunks, programs = ceil_div(length, K.Q), batch * K.strips
    resident = _resident(K, card)

    def turns(span: int) -> float:
        pieces = ceil_div(length, span)
        return ceil_div(programs * pieces, resident) * (span / K.steps + 4) + 2 * pieces

    return min((ceil_div(chunks, n) * K.Q for n in range(1, isqrt(chunks) + 1)), key=turns)


def parts_for(slots: int, K: Config, card: Card) -> int:
    """How many programs share a group's heads in `scores_gradient_kernel`."""
    tiles = K.Q // K.tile
    busy = slots * K.groups * tiles * (tiles + 1) // 2
    return max(min(4 * card.multiprocessors // busy, K.strips // K.groups // 4), 1)
