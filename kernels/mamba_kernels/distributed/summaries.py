"""Each of a rank's sequences as a single step, h -> decay h + state, for both scans.

Given the output's gradient, a summary goes the other way, and its state is what that gradient
alone sends back to the state before the sequence. On a GPU, kernels make it without running the
scan. Elsewhere it is read off a pass of the plain scan.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels._runtime.recording import play
from mamba_kernels.convolution.definition import sequence_of_each_step
from mamba_kernels.selective import ops as selective_ops
from mamba_kernels.selective.inputs import Given, Inputs, Options, Wanted
from mamba_kernels.selective.packing import last_state_shape
from mamba_kernels.selective.precision import real_dtype, state_dtype
from mamba_kernels.ssd import definition as ssd
from mamba_kernels.ssd import ops as ssd_ops

INITIAL = 8  # Where both scans have their initial states among their inputs.
Pair = tuple[Tensor, Tensor]


class Scan(NamedTuple):
    """What differs between the two scans. Results have a row for each sequence."""

    forward: Callable[..., Any]  # The operator, which takes `wanted(whether it trains)` last,
    wanted: Callable[[bool], Any]
    backward: Callable[..., Any]  # and its backward, which takes `given(*saved, dout, dlast)`.
    given: Callable[..., Any]
    dlast: str  # The last of those, by its name there.
    blank: Callable[[Any], Pair]  # Empty decays and states for these inputs.
    decay: Callable[[Any, Any], Tensor]
    fused: Callable[..., Any]  # (inputs, options, dout) -> a summary, or None to decline.
    describe: Callable[[Any, Any], str]  # All that the ranks must agree on, but the states' shape.

    def summarise(self, inputs: Any, options: Any, given: Any) -> Pair:
        """Forward, from the initial states, if `given` is None."""
        if summary := self.fused(inputs, options, given and given.dout):
            return summary
        if given is None:
            state = self.forward(inputs, options, self.wanted(False))[1]
        else:  # Every rank that sends this has an initial state, from the ranks before it.
            state = self.backward(inputs, options, given)[INITIAL]
        return self.decay(inputs, options), state


def combine(decays: Tensor, states: Tensor, linked: Tensor | None, backward: bool) -> Tensor:
    """The sum over ranks of each state, times the decays of the ranks that it has yet to cross.

    States travel past the last of these ranks, or `backward` past the first, so the farthest one's
    decay goes unread. `linked`, (ranks, batch), is true of the nearest few. Only those count.
    """
    if backward:
        weights, far, near = decays[: len(states) - 1].cumprod(0), slice(1, None), 0
    else:
        weights, far, near = decays[1:].flip(0).cumprod(0).flip(0), slice(-1), -1
    terms, nearest = weights * states[far], states[near]
    if linked is not None:  # Chosen, not multiplied by 0, so that no NaN crosses.
        linked = linked.view(*linked.shape, *[1] * (states.ndim - 2))
        terms, nearest = terms.where(linked[far], 0), nearest.where(linked[near], 0)
    return terms.sum(0).add_(nearest)


def with_initial(inputs: Any, states: Tensor | None) -> Any:
    return inputs._make((*inputs[:INITIAL], states, *inputs[INITIAL + 1 :]))


def _elapsed(steps: Tensor, offsets: Tensor | None) -> Tensor:
    """(batch, L, width) -> the sum over each sequence, (sequences, width)."""
    if offsets is None:
        return steps.sum(1)
    sums = steps.new_zeros(len(offsets) - 1, steps.shape[2])
    return sums.index_add_(0, sequence_of_each_step(offsets, steps.shape[1]), steps[0])


def _exp(elapsed: Tensor, A: Tensor) -> Tensor:
    """Where no time passes nothing decays, even if A is infinite."""
    return torch.where(elapsed == 0, 0, elapsed * A).exp()


def _given(inputs: Any, *names: str) -> str:
    return ", ".join([name for name in names if getattr(inputs, name) is not None]) or "no more"


def _blank_selective(inputs: Inputs) -> Pair:
    state = inputs.u.new_empty(last_state_shape(inputs), dtype=state_dtype(inputs))
    return state, state


def _decay_selective(inputs: Inputs, options: Options) -> Tensor:
    delta = inputs.delta.mT.to(real_dtype(inputs))
    delta = delta if inputs.delta_bias is None else delta + inputs.delta_bias
    elapsed = _elapsed(F.softplus(delta) if options.softplus else delta, inputs.cu_seqlens)
    return _exp(elapsed[..., None], inputs.A)


def _fused_selective(inputs: Inputs, options: Options, dout: Tensor | None) -> Any:
    if not (selective_ops.fuses(inputs, options.method) and selective_ops.fits_a_tile(inputs)):
        return None
    from mamba_kernels.distributed.fused import record_selective

    return play(record_selective, (*inputs, dout), options)


def _describe_selective(inputs: Inputs, options: Options) -> str:
    B, C = (f"{x.shape[1]} groups" if x.ndim == 4 else "fixed" for x in (inputs.B, inputs.C))
    return (
        f"selective_scan of u in {inputs.u.dtype}, with B {B}, C {C} and "
        f"{_given(inputs, 'D', 'z', 'delta_bias', 'initial_state')}, "
        f"delta_softplus={options.softplus}, rule={options.rule}"
    )


def _blank_ssd(inputs: ssd.Inputs) -> Pair:
    state = inputs.x.new_empty(ssd.states_shape(inputs), dtype=real_dtype(inputs))
    return state.new_empty(*state.shape[:2], 1, 1), state


def _decay_ssd(inputs: ssd.Inputs, options: ssd.Options) -> Tensor:
    dt = ssd.step_sizes(inputs.dt.to(real_dtype(inputs)), inputs.dt_bias, options)
    return _exp(_elapsed(dt, inputs.cu_seqlens), inputs.A)[..., None, None]


def _fused_ssd(inputs: ssd.Inputs, options: ssd.Options, dout: Tensor | None) -> Any:
    if not ssd_ops.fuses(inputs, options.method):
        return None
    from mamba_kernels.distributed.fused import record_ssd

    return play(record_ssd, (*inputs, dout), options)


def _describe_ssd(inputs: ssd.Inputs, options: ssd.Options) -> str:
    return (
        f"mamba_chunk_scan_combined of x in {inputs.x.dtype}, with {inputs.B.shape[2]} groups and "
        f"{_given(inputs, 'D', 'z', 'dt_bias', 'initial_states')}, "
        f"dt_softplus={options.softplus}, dt_limit={options.dt_min, options.dt_max}"
    )


SELECTIVE = Scan(
    forward=selective_ops.SELECTIVE_SCAN,
    wanted=Wanted,
    backward=selective_ops.SELECTIVE_SCAN_BACKWARD,
    given=lambda saved, dout, dlast: Given(saved, dout, dlast, recompute_out=False),
    dlast="dlast_state",
    blank=_blank_selective,
    decay=_decay_selective,
    fused=_fused_selective,
    describe=_describe_selective,
)
SSD = Scan(
    forward=ssd_ops.SSD,
    wanted=lambda trains: ssd_ops.Wanted(True),
    backward=ssd_ops.SSD_BACKWARD,
    given=ssd_ops.Given,
    dlast="dstates",
    blank=_blank_ssd,
    decay=_decay_ssd,
    fused=_fused_ssd,
    describe=_describe_ssd,
)
