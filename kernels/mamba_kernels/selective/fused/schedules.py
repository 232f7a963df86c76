"""From a problem to its kernels' sizes, compile-time constants and compiler options."""

import math
from typing import Any, NamedTuple

import triton.language as tl

from mamba_kernels._runtime.sizes import ceil_div

from .arguments import CHUNK, Config, Sizes
from .plan import Plan, plan_backward, plan_forward

LONG = 2**29  # From this length, a time plus a segment could overflow 32 bits.
ORDERED_SUMS = 2**26  # Floats that ordered sums of dB may take, where u has fewer elements.
LONGEST_OVER_MEAN = 8


class Problem(NamedTuple):
    """All that a schedule depends on."""

    batch: int
    dim: int
    length: int
    N: int
    B_groups: int | None  # None if it is fixed.
    C_groups: int | None
    softplus: bool
    zoh: bool
    packed_sequences: int | None
    multiprocessors: int
    backward: bool
    ordered: bool


class Schedule(NamedTuple):
    sizes: Sizes
    blocks: int  # Blocks of channels in a span.
    wave: int  # How many of them one launch of the backward kernel takes.
    config: Config
    summary_config: Config
    options: dict[str, Any]


def _plan(problem: Problem, span: int) -> tuple[Plan, int]:
    """The rule's plan, and in how many waves the blocks of channels are launched."""
    batch, dim, length, N = problem[:4]
    sequences = problem.packed_sequences or batch
    mean_length = ceil_div(batch * length, sequences)
    shape = span, N, mean_length, problem.multiprocessors
    waves = 1
    if not problem.backward:
        plan = plan_forward(sequences * dim, *shape, problem.packed_sequences or 1)
    else:
        plan = plan_backward(sequences * dim, *shape, problem.ordered)
    if problem.ordered:  # Each block's own dB grows with N, and waves put a bound on that.
        elements = batch * dim * length
        waves = ceil_div(elements * N, plan.tile.channels * max(elements, ORDERED_SUMS))
        plan = plan_backward(ceil_div(sequences * dim, waves), *shape, True)
    if problem.packed_sequences and plan.segment >= mean_length:
        # The host does not know each length. Cut only those that would keep the card waiting.
        plan = plan._replace(
            segment=min(LONGEST_OVER_MEAN * plan.segment, ceil_div(length, CHUNK) * CHUNK)
        )
    return plan, waves


def schedule(problem: Problem, plan: Plan | None, most_stages: int, warp_size: int) -> Schedule:
    """Follow `plan`, or the rule if there is none."""
    _, dim, length, N, B_groups, C_groups, softplus, zoh = problem[:8]
    B_width, C_width = dim // (B_groups or 1), dim // (C_groups or 1)
    span = math.gcd(B_width, C_width)
    plan, waves = _plan(problem, span) if plan is None else (plan, 1)
    tile = plan.tile
    blocks, lanes = ceil_div(span, tile.channels), tile.channels // tile.folds
    config = Config(
        tile.steps, tile.folds, tile.states, lanes, tile.channels, tile.threads // lanes,
        min(tile.stages, most_stages), CHUNK, N, softplus, zoh, length >= LONG, problem.ordered,
        waves > 1 or not problem.ordered,
    )  # fmt: skip
    # A summary keeps nothing for later, so it has registers for more steps.
    summary_config = config._replace(steps=max(tile.steps, 16), ordered=False, adds=True)
    registers = None if zoh else tile.registers  # ZOH would spill.
    options = {"num_warps": max(tile.threads // warp_size, 1), "maxnreg": registers}
    return Schedule(
        Sizes(dim, length, B_width, C_width, span, plan.segment), blocks,
        ceil_div(blocks, waves), Config(*map(tl.constexpr, config)),
        Config(*map(tl.constexpr, summary_config)), options,
    )  # fmt: skip
