"""The selective scan in plain PyTorch, a chunk at a time, with a recomputing backward.

A chunk is a few steps, whose states fit in cache. A span is a few chunks, whose inputs are loaded
together. The forward saves a state every N steps or more, so what it keeps is one number for each
element of u at most, whatever N is. The backward goes from the last chunk, rebuilding its states.
The shapes are in `blocks`.

`inner` is the scan used inside a chunk: "chunked" (PyTorch only), or "triton" for a complex A.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels.selective.chunked.blocks import STATES, TIME, as_given, in_chunks
from mamba_kernels.selective.chunked.recurrence import recur
from mamba_kernels.selective.chunked.workspace import Workspace, window, zoh_weight_slope
from mamba_kernels.selective.inputs import Given, Gradients, Inputs
from mamba_kernels.selective.packing import last_state_shape, read_offsets

SHORTEST_SPAN, LONGEST_SPAN = 64, 128  # steps: a few cache lines of each channel
CPU_TILE = 2**18  # elements: a few such tiles stay in cache
ACCELERATOR_TILE = 2**24  # elements: enough work to hide the cost of a launch


def lengths(inputs: Inputs) -> tuple[int, int, int]:
    """The steps in a chunk, between saved states, and in a span. Each divides the next."""
    batch, dim, _ = inputs.u.shape
    N = inputs.A.shape[1]
    tile = CPU_TILE if inputs.u.is_cpu else ACCELERATOR_TILE
    chunk: Any = torch.sym_max(16, tile // torch.sym_max(1, batch * dim * N))
    interval: Any = chunk * torch.sym_max(1, (N + chunk - 1) // chunk)
    in_two_tiles = 2 * tile // torch.sym_max(1, batch * dim)
    span: Any = torch.sym_max(SHORTEST_SPAN, torch.sym_min(LONGEST_SPAN, in_two_tiles))
    return chunk, interval, interval * torch.sym_max(1, span // interval)


def saved_shape(inputs: Inputs) -> tuple[int, ...]:
    """Flat. A state saved before step t is in row t // interval, in packed sequences too."""
    batch, dim, L = inputs.u.shape
    return (((L // lengths(inputs)[1] + 1) * batch * inputs.A.shape[1] * dim),)


@torch.no_grad()
def forward(
    inputs: Inputs, softplus: bool, rule: str, save: bool, inner: str = "chunked"
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the last states, and the saved states (empty unless `save`)."""
    chunk, interval, span_length = lengths(inputs)
    work = Workspace(inputs, softplus, rule, inner, chunk)
    out = torch.empty_like(inputs.u)
    saved = work.A.new_zeros(saved_shape(inputs) if save else (0,))
    saved_states = _saved_states(work, saved, interval) if save else None
    last_state = work.A.new_empty(last_state_shape(inputs))

    for rows, whole, state_rows in _sequences(work):
        carry = _state(work, inputs.initial_state, state_rows)
        for span in _cut(whole, span_length):
            u, (delta, _) = work.load(inputs.u[rows, :, span]), work.load_delta(rows, span)
            B, C = window(work.B, rows, span), window(work.C, rows, span)
            ys: list[Tensor] = []
            for u_chunk, delta_chunk, B_chunk, C_chunk in in_chunks(chunk, u, delta, B, C):
                t = span.start + len(ys) * chunk
                is_due = t > whole.start and (t - whole.start) % interval == 0
                if is_due and saved_states is not None:
                    saved_states[t // interval, rows].copy_(carry)
                *_, h = work.states(u_chunk, delta_chunk, B_chunk, carry)
                ys.append(work.read_out(C_chunk, h.values))
                carry.copy_(h.last)
            y = torch.cat(ys, TIME)
            if work.D is not None:
                y.addcmul_(work.D, u)
            z = None if inputs.z is None else inputs.z[rows, :, span].to(work.real)
            _gate(work.blocks.unload(y, out), z, out[rows, :, span])
        work.blocks.state(last_state[state_rows]).copy_(carry)

    return out, last_state, saved


@torch.no_grad()
def backward(
    inputs: Inputs, softplus: bool, rule: str, given: Given, inner: str = "chunked"
) -> tuple[Gradients, Tensor | None]:
    """Every gradient, and the output again if `recompute_out`."""
    saved, dout, dlast_state, recompute_out = given
    assert saved is not None
    chunk, interval, span_length = lengths(inputs)
    work = Workspace(inputs, softplus, rule, inner, chunk, "g", "dA")
    saved_states = _saved_states(work, saved, interval)
    sweep = _ReverseSweep(work, chunk, dout, recompute_out)
    dinitial_state = work.A.new_empty(last_state_shape(inputs))

    for rows, whole, state_rows in _sequences(work):
        dcarry = _state(work, dlast_state, state_rows).conj().resolve_conj()
        for span in reversed(_cut(whole, span_length)):
            carries = {
                (t - span.start) // chunk: saved_states[t // interval, rows]
                for t in range(span.start, span.stop, interval)
            }
            if span.start == whole.start:
                carries[0] = _state(work, inputs.initial_state, state_rows)
            sweep.through_span(rows, span, carries, dcarry)
        work.blocks.state(dinitial_state[state_rows]).copy_(dcarry)

    return sweep.gradients(dinitial_state), sweep.out


class _Chunk(NamedTuple):
    """One chunk's views of what the backward reads, adds to (dB, dC) and fills in."""

    u: Tensor
    delta: Tensor
    B: Tensor
    C: Tensor
    dread: Tensor  # the gradient of the sum of C h
    dB: Tensor
    dC: Tensor
    y: Tensor
    du: Tensor
    ddelta: Tensor


class _ReverseSweep:
    """The gradients gathered so far.

    Complex ones are plain derivatives here, which obey the same equations as real ones. PyTorch's
    convention is their conjugate, taken once at each end.
    """

    def __init__(self, work: Workspace, chunk: int, dout: Tensor, recompute_out: bool) -> None:
        self.work, self.chunk, self.dout = work, chunk, dout
        u, delta, z = work.inputs.u, work.inputs.delta, work.inputs.z
        self.du, self.ddelta = torch.empty_like(u), torch.empty_like(delta)
        self.dz = None if z is None else torch.empty_like(z)
        self.out = torch.empty_like(u) if recompute_out else None
        self._needs_y = z is not None or recompute_out
        self.dB, self.dC = torch.zeros_like(work.B), torch.zeros_like(work.C)
        self.dA = work.memory["dA"].zero_()  # summed over rows and steps at the end
        self.dD = u.new_zeros(work.blocks.count, 1, 1, work.blocks.width, dtype=work.real)
        self.ddelta_bias = torch.zeros_like(self.dD)

    def through_span(
        self, rows: slice, span: slice, carries: dict[int, Tensor], dcarry: Tensor
    ) -> None:
        """Take `dcarry`, the gradient of a span's last state, back to the state before the span.

        `carries` holds the states before some of its chunks, by their index within the span.
        """
        work, inputs = self.work, self.work.inputs
        u, (delta, raw_delta) = work.load(inputs.u[rows, :, span]), work.load_delta(rows, span)
        B, C, dB, dC = (window(M, rows, span) for M in (work.B, work.C, self.dB, self.dC))
        dout = self.dout[rows, :, span].to(work.real)
        z = None if inputs.z is None else inputs.z[rows, :, span].to(work.real)
        dy = work.load(dout if z is None else F.silu(z).mul_(dout))
        dread = 2 * dy if work.dtype.is_complex else dy
        y, du, ddelta = (torch.empty_like(u) for _ in range(3))

        views = in_chunks(self.chunk, u, delta, B, C, dread, dB, dC, y, du, ddelta)
        chunks = [_Chunk(*chunk) for chunk in views]
        for index, chunk in enumerate(chunks[:-1]):
            if index + 1 not in carries:
                *_, h = work.states(chunk.u, chunk.delta, chunk.B, carries[index])
                carries[index + 1] = h.last.clone()
        for index in reversed(range(len(chunks))):
            self._through_chunk(chunks[index], carries.pop(index), dcarry)

        if work.D is not None:
            if self._needs_y:
                y.addcmul_(work.D, u)
            du.addcmul_(work.D, dy)
            self.dD += _total(u.mul_(dy))
        if work.softplus:
            ddelta *= raw_delta.sigmoid_()
        self.ddelta_bias += _total(ddelta)
        unload = work.blocks.unload
        self.du[rows, :, span] = unload(du, self.du)
        self.ddelta[rows, :, span] = unload(ddelta, self.ddelta)
        if self._needs_y:
            y = unload(y, self.du if z is None else z)
        if self.out is not None:
            _gate(y, z, self.out[rows, :, span])
        if self.dz is not None:
            self.dz[rows, :, span] = torch.ops.aten.silu_backward(y.mul_(dout), z)

    def _through_chunk(self, chunk: _Chunk, carry: Tensor, dcarry: Tensor) -> None:
        """Rebuild a chunk's states from `carry`, and take `dcarry` back through them."""
        work, u, delta = self.work, chunk.u, chunk.delta
        dA = self.dA[: u.shape[0], :, : u.shape[TIME]]
        a, weight, weighted_u, h = work.states(u, delta, chunk.B, carry)
        if self._needs_y:
            chunk.y.copy_(work.read_out(chunk.C, h.values))
        work.add_products(chunk.dC, h.values, chunk.dread)

        # g[t] = C[t] dy[t] + a[t + 1] g[t + 1]
        g = work.tile("g", u)
        torch.mul(chunk.C, chunk.dread, out=g.values)
        g.last.add_(dcarry)
        recur(a, g, work.inner, reverse=True)

        # Back through the token, weight u B. Its part of ddelta is through_token u.
        work.add_products(chunk.dB, g.values, weighted_u)
        if work.rule == "zoh":
            gB = work.times(chunk.B, g.values)
            chunk.du.copy_((gB * weight).sum(STATES, keepdim=True).real)
            through_token = (gB * a.values).sum(STATES, keepdim=True).real
            dA.addcmul_(gB.mul_(u), zoh_weight_slope(delta, work.A, a.values, weight))
        else:
            through_token = work.sum_over_states(chunk.B, g.values).real
            torch.mul(through_token, delta, out=chunk.du)

        # Back through the gate: g becomes g a h_before, the gradient of the exponent, delta A.
        dexponent = g.values.mul_(a.values)
        dcarry.copy_(g.first)
        g.first.mul_(carry)
        g.later.mul_(h.earlier)
        dA.addcmul_(dexponent, delta)
        through_gate = dexponent.mul_(work.A).sum(STATES, keepdim=True).real
        torch.addcmul(through_gate, through_token, u, out=chunk.ddelta)

    def gradients(self, dinitial_state: Tensor) -> Gradients:
        inputs = self.work.inputs
        D, bias, initial_state = inputs.D, inputs.delta_bias, inputs.initial_state
        return Gradients(
            u=self.du,
            delta=self.ddelta,
            A=_finish(as_given(_total(self.dA), inputs.A), inputs.A),
            B=_finish(as_given(self.dB, inputs.B), inputs.B),
            C=_finish(as_given(self.dC, inputs.C), inputs.C),
            D=None if D is None else _finish(self.dD.flatten(), D),
            z=self.dz,
            delta_bias=None if bias is None else _finish(self.ddelta_bias.flatten(), bias),
            initial_state=None if initial_state is None else _finish(dinitial_state, initial_state),
        )


def _gate(y: Tensor, z: Tensor | None, out: Tensor) -> None:
    """out = y silu(z). In the inputs' own layout, which spares z a transposition."""
    if z is None:
        out.copy_(y)
    else:
        torch.mul(y, F.silu(z), out=out)


def _total(x: Tensor) -> Tensor:
    """The sum over steps, and then over rows."""
    return x.sum(TIME, keepdim=True).sum(0)


def _finish(derivative: Tensor, like: Tensor) -> Tensor:
    """PyTorch's gradient for the input `like`, contiguous and in its dtype."""
    gradient = derivative.conj() if like.is_complex() else derivative.real
    return like.new_empty(like.shape).copy_(gradient)


def _sequences(work: Workspace) -> list[tuple[slice, slice, slice]]:
    """Rows of the batch, their steps, and their rows of the states. Packed sequences go alone."""
    batch, _, L = work.inputs.u.shape
    if work.inputs.cu_seqlens is None:
        return [(rows, slice(0, L), rows) for rows in _cut(slice(0, batch), work.blocks.rows)]
    bounds = pairwise(read_offsets(work.inputs.cu_seqlens, L))
    return [(slice(0, 1), slice(*bound), slice(i, i + 1)) for i, bound in enumerate(bounds)]


def _cut(whole: slice, length: int) -> list[slice]:
    starts = range(whole.start, whole.stop, length)
    return [slice(start, min(start + length, whole.stop)) for start in starts]


def _state(work: Workspace, states: Tensor | None, rows: slice) -> Tensor:
    """A copy of some rows of (sequences, dim, N) states, as one step of a tile; zeros for None."""
    state = work.A.new_zeros(rows.stop - rows.start, *work.A.shape)
    return state if states is None else state.copy_(work.blocks.state(states[rows]))


def _saved_states(work: Workspace, saved: Tensor, interval: int) -> Tensor:
    """Kept as (batch, N, dim), not in blocks: the backward may have other threads, and blocks."""
    (batch, dim, L), N = work.inputs.u.shape, work.inputs.A.shape[1]
    return work.blocks.state(saved.view(L // interval + 1, batch, N, dim).mT)
