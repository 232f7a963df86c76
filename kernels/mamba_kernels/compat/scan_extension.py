"""mamba-ssm's compiled module, which projects call from autograd Functions of their own.

Its forward hands the caller a tensor x, (batch, dim, rows, 2 N), to pass on to its backward, and
callers read the last state from `x[:, :, -1, 1::2]`. Ours has that there too. Its earlier rows hold
the states that our backward starts from, in an order of their own.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.checks import check_flag
from mamba_kernels.selective.checks import check_inputs
from mamba_kernels.selective.inputs import Given, Gradients, Inputs, Options, Wanted
from mamba_kernels.selective.ops import SELECTIVE_SCAN, SELECTIVE_SCAN_BACKWARD, saved_states_shape


@torch.no_grad()
def forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
) -> list[Any]:
    """The output before its gate, x, and the gated output if there is a z."""
    inputs = Inputs(u, delta, A, B, C, D, z, delta_bias, None, None)
    options = Options(check_flag("delta_softplus", delta_softplus), "mamba", "auto")
    out, last_state, saved = SELECTIVE_SCAN(inputs, options, Wanted(save=True))
    x = _pack(saved, last_state)
    if z is None:
        return [out, x]
    # The kernel never writes the output before its gate, so that takes a second scan.
    ungated = SELECTIVE_SCAN(inputs._replace(z=None), options, Wanted(save=False, last=False))[0]
    return [ungated, x, out]


@torch.no_grad()
def backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    dz: Tensor | None,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Any]:
    """du, ddelta, dA, dB, dC, dD and ddelta_bias; dz if there is a z; the output if asked for."""
    inputs = check_inputs(u, delta, A, B, C, D, z, delta_bias)
    options = Options(check_flag("delta_softplus", delta_softplus), "mamba", "auto")
    saved = None if x is None else _unpack(x, inputs)
    given = Given(saved, dout, None, check_flag("recompute_out_z", recompute_out_z))
    *found, out_z = SELECTIVE_SCAN_BACKWARD(inputs, options, given)
    g = Gradients(*found)
    results = [g.u, g.delta, g.A, g.B.view(B.shape), g.C.view(C.shape), g.D, g.delta_bias]
    if g.z is not None:
        results.append(g.z if dz is None else dz.copy_(g.z))
    return [*results, out_z] if recompute_out_z else results


def ungated_forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
    out_float: bool = False,
) -> list[Any]:
    """VMamba's, with no z. `nrows` tuned its kernel, and `out_float` asks for an fp32 output."""
    u = _at_least(u, torch.float32) if out_float else u  # Our output has u's dtype.
    return forward(u, delta, A, B, C, D, None, delta_bias, delta_softplus)


def ungated_backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    delta_bias: Tensor | None,
    dout: Tensor,
    x: Tensor | None,
    delta_softplus: bool,
    nrows: int = 1,
) -> list[Any]:
    scan = _at_least(u, dout.dtype), delta, A, B, C, D, None, delta_bias
    du, *rest = backward(*scan, dout, x, None, None, delta_softplus, False)
    return [du.to(u.dtype), *rest]


def _at_least(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, dtype))


def _pack(saved: Any, last_state: Any) -> Tensor:
    batch, dim, N = last_state.shape
    rows = math.ceil(saved.numel() / max(2 * last_state.numel(), 1)) + 1
    x = last_state.new_zeros(rows, batch, dim, 2 * N)
    x.view(-1)[: saved.numel()] = saved.flatten()
    x[-1, :, :, 1::2] = last_state
    return x.movedim(0, 2)


def _unpack(x: Tensor, inputs: Inputs) -> Tensor:
    shape = saved_states_shape(inputs, "auto")
    if x.ndim != 4 or x[:, :, :-1].numel() < math.prod(shape):
        raise ValueError(f"x must be what fwd returned for these inputs, got {tuple(x.shape)}")
    return x.movedim(2, 0).flatten()[: math.prod(shape)].view(shape)
