"""A tile of the chunked scan, and the recurrence along its steps, in place."""

from functools import cached_property

from torch import Tensor

from mamba_kernels.scans.api import scan
from mamba_kernels.selective.chunked.blocks import TIME

# In elements. A loop over smaller steps spends its time starting operations, not running them.
CPU_SMALL_STEP = 2**12
ACCELERATOR_SMALL_STEP = 2**18
SHORTEST_TREE = 8  # steps


class Steps:
    """(batch, blocks, steps, N, width) values, and views of them that every chunk uses again.

    Making a view takes as long as the arithmetic on some thousands of numbers.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.first, self.later = values[:, :, :1], values[:, :, 1:]
        self.earlier, self.last = values[:, :, :-1], values[:, :, -1:]

    @cached_property
    def steps(self) -> tuple[Tensor, ...]:
        return self.values.unbind(TIME)


def recur(a: Steps, h: Steps, inner: str, reverse: bool = False) -> None:
    """h[t] += a[t] h[t - 1] upwards, or h[t - 1] += a[t] h[t] downwards. a[0] is not used."""
    small_step = CPU_SMALL_STEP if h.values.is_cpu else ACCELERATOR_SMALL_STEP
    if inner == "triton":
        start, rest = (h.last, h.earlier) if reverse else (h.first, h.later)
        rest.copy_(
            scan(a.later, rest, start.squeeze(TIME), dim=TIME, reverse=reverse, method=inner)
        )
    elif h.values.shape[TIME] > SHORTEST_TREE and h.first.numel() < small_step:
        _tree(a.later, h.values, reverse)
    else:
        _loop(a.steps[1:], h.steps, reverse)


def _loop(a: tuple[Tensor, ...], h: tuple[Tensor, ...], reverse: bool) -> None:
    """Each gate lies between two states."""
    if reverse:
        a, h = a[::-1], h[::-1]
    for gate, before, after in zip(a, h, h[1:], strict=False):
        after.addcmul_(gate, before)


def _tree(a: Tensor, h: Tensor, reverse: bool) -> None:
    """Make each two steps one, solve that, and fill in the states between."""
    steps = a.shape[TIME]
    if steps < SHORTEST_TREE:
        return _loop(a.unbind(TIME), h.unbind(TIME), reverse)

    def every_other(x: Tensor, first: int, count: int) -> Tensor:
        if reverse:
            first = x.shape[TIME] - first - 2 * count + 1
        return x[:, :, first : first + 2 * count : 2]

    pairs, between = steps // 2, (steps + 1) // 2
    second_gates = every_other(a, 1, pairs)
    every_other(h, 2, pairs).addcmul_(second_gates, every_other(h, 1, pairs))
    _tree(second_gates * every_other(a, 0, pairs), every_other(h, 0, pairs + 1), reverse)
    every_other(h, 1, between).addcmul_(every_other(a, 0, between), every_other(h, 0, between))
