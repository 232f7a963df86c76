"""The three steps: summarise this rank's share, exchange the summaries, and finish.

Finishing is the plain scan, from the state that the earlier ranks' summaries give. Its backward is
the plain one too, from the gradient of its last state, which the later ranks' summaries give.

Results are differentiated as if the objective were the sum of every rank's. So a result that every
rank gets, such as the last state, has the sum of their gradients.
"""

from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.operator import without_autocast
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.private import keeps_graph
from mamba_kernels.distributed.exchange import Ranks
from mamba_kernels.distributed.numbering import Numbers, number
from mamba_kernels.distributed.summaries import INITIAL, Scan, combine, with_initial
from mamba_kernels.nn.sequences import WHOLE_ROWS, Sequences


class Crossing:
    """One call of a scan across the ranks. Its two passes stand in for the scan's two operators.

    Packed rows need their `numbers`, or else `edges` to send along. If they are joined, as
    `sequences` says, states have a row for each sequence: a row's first takes its state, and its
    last gives it. The last states are those after the last rank if `wants_last`, and else useless.
    """

    def __init__(
        self,
        scan: Scan,
        ranks: Ranks,
        wants_last: bool,
        sequences: Sequences = WHOLE_ROWS,
        numbers: Numbers | None = None,
        edges: Tensor | None = None,
    ) -> None:
        self.scan, self.ranks, self.wants_last = scan, ranks, wants_last
        self.first, self.last, self.offsets = sequences.first, sequences.last, sequences.offsets
        self.numbers, self.edges = numbers, edges
        self.trains = False  # Whoever puts the call in autograd's graph says if it will be there.
        self.subject = ""  # What the ranks must agree on, if not the scan's own arguments.

    def __call__(self, inputs: Any, options: Any) -> tuple[Tensor, Tensor]:
        """The output and the last states, under autograd."""
        self.trains = needs_gradients(*inputs)
        return _Node.apply(self, inputs._make, options, *inputs)

    def forward(self, inputs: Any, options: Any, wanted: Any) -> Tensors:
        ranks, scan = self.ranks, self.scan
        is_read = self.wants_last or ranks.rank < ranks.size - 1
        decay, state = self._summary(inputs, options, None, is_read)
        self.what = (
            f"{self.subject or scan.describe(inputs, options)}"
            f", states {tuple(state.shape)} in {state.dtype}"
            f"{', with seq_idx' * (self.edges is not None)}"
            f"{', giving the last state' * self.wants_last}"
            f", {'with' if self.trains else 'without'} gradients"
        )
        edges = [] if self.edges is None else [self.edges]
        decays, states, *edges = ranks.gather(self.what, decay, state, *edges)
        self.count = ranks.history.count
        if edges:
            self.numbers = number(edges[0])

        def before(rank: int, decays: Tensor, states: Tensor) -> Tensor:
            linked = self.numbers and self.numbers.reaching(rank)
            return combine(decays[:rank], states[:rank], linked, backward=False)

        self.arriving = before(ranks.rank, decays, states) if ranks.rank > 0 else None
        last = before(ranks.size, decays, states) if self.wants_last else None
        del decay, state, decays, states, edges
        out, own, *saved = scan.forward(self._resumed(inputs), options, wanted)
        ranks.settle()
        return out, own if last is None else self._spread(last, self.last), *saved

    def backward(self, inputs: Any, options: Any, given: Any) -> Tensors:
        ranks, name, inputs = self.ranks, self.scan.dlast, self._resumed(inputs)
        parts = self._summary(inputs, options, given._replace(**{name: None}), ranks.rank > 0)
        if self.wants_last:
            dlast = getattr(given, name)
            parts = *parts, dlast if self.last is None else dlast[self.last]
        decays, states, *dlasts = ranks.gather(self.what, *parts, answers=self.count)
        decays, states, dleaving = decays[ranks.rank + 1 :], states[ranks.rank + 1 :], None
        if dlasts:  # As if from one more rank, after the last.
            states = torch.cat([states, dlasts[0].sum(0, keepdim=True)])
        if len(states):
            linked = self.numbers and self.numbers.reached(ranks.rank)[: len(states)]
            dleaving = combine(decays.conj(), states, linked, backward=True)
            dleaving = self._spread(dleaving, self.last)
        del parts, decays, states, dlasts
        gradients = self.scan.backward(inputs, options, given._replace(**{name: dleaving}))
        if not keeps_graph():  # Autograd frees what it has saved, but a kept loss keeps this call.
            self.arriving = None
        ranks.settle()
        return gradients

    def _summary(self, inputs: Any, options: Any, given: Any, is_read: bool) -> Tensors:
        """Of one sequence in each row: the last, or in backward the first."""
        with self.ranks.reporting():
            if is_read:
                parts = without_autocast(inputs, self.scan.summarise, (inputs, options, given))
            else:
                parts = self.scan.blank(inputs)
            rows = self.last if given is None else self.first
            return parts if rows is None else [part[rows] for part in parts]

    def _resumed(self, inputs: Any) -> Any:
        if self.arriving is None:
            return inputs
        return with_initial(inputs, self._spread(self.arriving, self.first))

    def _spread(self, state: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None or self.offsets is None:
            return state
        return state.new_zeros(len(self.offsets) - 1, *state.shape[1:]).index_copy_(0, rows, state)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])


def on_first_rank(ranks: Ranks, state: Tensor | None) -> Tensor | None:
    """The other ranks get zeros, which give their state a gradient of zero, as DDP wants."""
    if state is None or ranks.rank == 0:
        return state
    return torch.zeros_like(state) + state[:0].sum().to(state.dtype)


def refuse_second_derivative(ranks: Ranks) -> None:
    if torch.is_grad_enabled():
        with ranks.reporting():
            raise NotImplementedError("there is no second derivative across ranks")


class _Node(torch.autograd.Function):
    """One node for both results, so that using either brings this rank to the exchange."""

    @staticmethod
    def forward(ctx: Any, crossing: Crossing, make: Any, options: Any, *tensors: Any) -> tuple:
        wanted = crossing.scan.wanted(crossing.trains)
        out, last, *saved = crossing.forward(make(tensors), options, wanted)
        ctx.call, ctx.count = (crossing, make, options), len(tensors)
        ctx.save_for_backward(*tensors, *saved)
        return out, last

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlast: Tensor | None) -> tuple[Tensor | None, ...]:
        (crossing, make, options), kept = ctx.call, ctx.saved_tensors
        refuse_second_derivative(crossing.ranks)
        given = crossing.scan.given(*kept[ctx.count :], dout, dlast)
        found = crossing.backward(make(kept[: ctx.count]), options, given)[: INITIAL + 1]
        needed = ctx.needs_input_grad[3:]
        return None, None, None, *[found[k] if x else None for k, x in enumerate(needed)]
