"""The block from its convolution to its output projection, keeping little for backward.

It keeps x, z, the narrow output of x_proj and the fused scan's sparse states. The wide tensors
between them (u, delta and the scan's output) are cheap, and backward makes them again.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_kernels._runtime.operator import without_autocast
from mamba_kernels._runtime.private import in_forward_mode, in_transform
from mamba_kernels.convolution.api import convolve, convolve_backward
from mamba_kernels.convolution.definition import Convolution
from mamba_kernels.nn.mixing import decay_rates
from mamba_kernels.nn.projections import (
    as_matrix,
    from_matrix,
    is_bare,
    is_bare_convolution,
    project,
    widen,
)
from mamba_kernels.nn.sequences import WHOLE_ROWS, Sequences
from mamba_kernels.selective.inputs import Given, Gradients, Inputs, Options, Wanted
from mamba_kernels.selective.ops import SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD

OPTIONS = Options(softplus=True, rule="mamba", method="auto")


class Branch(NamedTuple):
    """What lies between a block's two projections."""

    conv1d: nn.Conv1d
    x_proj: nn.Linear
    dt_proj: nn.Linear
    A_log: Tensor
    D: Tensor

    def is_bare(self) -> bool:
        """Whether nothing could tell that `run` does not call the layers."""
        return (
            is_bare_convolution(self.conv1d)
            and is_bare(self.x_proj)
            and self.x_proj.bias is None
            and is_bare(self.dt_proj)
        )


def is_possible() -> bool:
    """Whether `Recomputed` may run now: transforms, forward mode and tracers need operators."""
    if not torch.is_grad_enabled() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    return not in_transform() and not in_forward_mode()


def run(
    branch: Branch,
    out_proj: nn.Linear | None,
    x: Tensor,
    z: Tensor,
    history: Tensor | None = None,
    h0: Tensor | None = None,
    sequences: Sequences = WHOLE_ROWS,
) -> tuple[Tensor, Tensor]:
    """The output, (batch, L, d_model) or without `out_proj` (batch, dim, L), and the last state.

    The layers must be bare. Padding is read as input.
    """
    conv1d, x_proj, dt_proj, A_log, D = branch
    out, h = Recomputed.apply(
        *(sequences.join(x), conv1d.weight.squeeze(1), conv1d.bias, sequences.spread(history)),
        *(sequences.offsets, sequences.join(z), x_proj.weight, dt_proj.weight),
        None if out_proj is None else out_proj.weight,
        *(decay_rates(A_log), widen(D), None if dt_proj.bias is None else widen(dt_proj.bias)),
        *(sequences.spread(h0), sequences.cu_seqlens),
    )
    if out_proj is None:
        return sequences.split(out), sequences.collect(h)
    if out_proj.bias is not None:
        out = out + out_proj.bias.to(out.dtype)
    return out.unflatten(0, (x.shape[0], x.shape[2])), sequences.collect(h)


class Arguments(NamedTuple):
    """The first five are a `Convolution`. Projections are cast to x's dtype where they are used."""

    x: Tensor  # (batch, dim, L)
    conv_weight: Tensor  # (dim, W)
    conv_bias: Tensor | None  # (dim,)
    conv_state: Tensor | None  # (sequences, dim, W)
    conv_offsets: Tensor | None  # cu_seqlens, on x's device
    z: Tensor  # (batch, dim, L)
    x_proj: Tensor  # (rank + 2 N, dim)
    dt_proj: Tensor  # (dim, rank)
    out_proj: Tensor | None  # (d_model, dim)
    A: Tensor  # (dim, N)
    D: Tensor | None  # (dim,)
    delta_bias: Tensor | None  # (dim,)
    ssm_state: Tensor | None  # (sequences, dim, N)
    cu_seqlens: Tensor | None


def scan_inputs(a: Arguments, u: Tensor, selection: Tensor) -> Inputs:
    """`selection` is x_proj's output, (batch, rank + 2 N, L): delta before widening, B and C."""
    N = a.A.shape[1]
    narrow_delta, B, C = selection.split([a.dt_proj.shape[1], N, N], dim=1)
    delta = project(a.dt_proj.to(u.dtype), narrow_delta)
    return Inputs(
        u, delta, a.A, B[:, None], C[:, None], a.D, a.z, a.delta_bias, a.ssm_state, a.cu_seqlens
    )


def scan_forward(inputs: Inputs) -> tuple[Tensor, ...]:
    """The output, the last state, and then whatever `scan_backward` needs."""
    # The PyTorch scan saves states twice as often as the kernel, which is too many to keep.
    save = inputs.u.is_cuda
    return tuple(SELECTIVE_SCAN(inputs, OPTIONS, Wanted(save))[: 3 if save else 2])


def scan_backward(
    inputs: Inputs, saved: tuple[Tensor, ...], dout: Tensor, dlast_state: Tensor, again: bool
) -> tuple[Gradients, Any]:
    """The gradients, and if asked the output `again`."""
    given = Given(saved[0] if saved else None, dout, dlast_state, recompute_out=again)
    *g, out = SELECTIVE_SCAN_BACKWARD(inputs, OPTIONS, given)
    return Gradients(*g), out


def outer(dresult: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """The gradient of the weight in result = project(weight, x)."""
    return (as_matrix(dresult) @ as_matrix(x).T).to(weight.dtype)


class Recomputed(torch.autograd.Function):
    """`Arguments` -> the output as (batch x L, d_model), and the scan's last state.

    Without `out_proj`, the output is the scan's: (batch, dim, L).
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        a = Arguments(*arguments)
        u = convolve(Convolution(*arguments[:5]))
        selection = project(a.x_proj.to(u.dtype), u)
        out, last_state, *saved = scan_forward(scan_inputs(a, u, selection))
        ctx.save_for_backward(*arguments, selection, *saved)
        if a.out_proj is None:
            return out, last_state
        result = F.linear(as_matrix(out).T, a.out_proj.to(u.dtype))
        return result, last_state

    @staticmethod
    def backward(ctx: Any, dresult: Tensor, dlast_state: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("Mamba has no second derivative: drop create_graph=True")
        count, kept = len(Arguments._fields), ctx.saved_tensors
        a, selection, saved = Arguments(*kept[:count]), kept[count], kept[count + 1 :]
        return tuple(without_autocast(a.x, _gradients, (a, selection, saved, dresult, dlast_state)))


def _gradients(
    a: Arguments, selection: Tensor, saved: tuple[Tensor, ...], dresult: Tensor, dlast_state: Tensor
) -> tuple[Tensor | None, ...]:
    batch, _, L = a.x.shape
    convolution = Convolution(a.x, a.conv_weight, a.conv_bias, a.conv_state, a.conv_offsets)
    u = convolve(convolution)
    dout = dresult
    if a.out_proj is not None:
        dresult = dresult.reshape(batch, L, a.out_proj.shape[0]).transpose(1, 2)
        dout = project(a.out_proj.to(u.dtype).T, dresult)
    inputs = scan_inputs(a, u, selection)
    g, out = scan_backward(inputs, saved, dout, dlast_state, again=a.out_proj is not None)
    dout_proj = None if a.out_proj is None else outer(dresult, out, a.out_proj)
    del inputs, dout, out

    ddt_proj = outer(g.delta, selection[:, : a.dt_proj.shape[1]], a.dt_proj)
    parts = project(a.dt_proj.to(u.dtype).T, g.delta), g.B[:, 0], g.C[:, 0]
    dselection = torch.cat([part.transpose(0, 1) for part in parts]).transpose(0, 1)
    dx_proj = outer(dselection, u, a.x_proj)
    # u reached the loss through the scan and through x_proj; the matmul adds the two in place.
    du = as_matrix(g.u).addmm_(a.x_proj.to(u.dtype).T, as_matrix(dselection))
    dconvolution = convolve_backward(convolution, from_matrix(du, a.x))
    optional = (a.D, g.D), (a.delta_bias, g.delta_bias), (a.ssm_state, g.initial_state)
    doptional = [None if given is None else gradient for given, gradient in optional]
    return *dconvolution, None, g.z, dx_proj, ddt_proj, dout_proj, g.A, *doptional, None
