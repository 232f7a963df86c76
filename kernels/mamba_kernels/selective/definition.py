"""The selective scan as its equations read: discretize, scan, read out.

Nothing is fused, so every (batch, dim, N, L) tensor is really made and autograd keeps them.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_kernels.discretization import discretize
from mamba_kernels.scans.api import scan
from mamba_kernels.selective.inputs import Inputs
from mamba_kernels.selective.packing import read_offsets
from mamba_kernels.selective.precision import real_dtype, state_dtype, widen_matrix


def definition(inputs: Inputs, softplus: bool, rule: str, method: str) -> tuple[Tensor, Tensor]:
    """The output and the last state, with `method` as the scan in the middle."""
    u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens = broadcastable(inputs)

    if delta_bias is not None:
        delta = delta + delta_bias
    if softplus:
        delta = F.softplus(delta)

    a, B_bar = discretize(delta, A, B, rule)  # (batch, dim, N, L)
    b = B_bar * u
    h, last_state = scan_sequences(a, b, initial_state, cu_seqlens, method)

    y = (C * h).sum(dim=2, keepdim=True)  # (batch, dim, 1, L)
    if y.is_complex():
        y = 2 * y.real  # each state stands for itself and its conjugate
    if D is not None:
        y = y + D * u
    out = y if z is None else y * F.silu(z)
    return out.squeeze(2).to(inputs.u.dtype), last_state


def scan_sequences(
    a: Tensor, b: Tensor, initial_state: Tensor | None, cu_seqlens: Tensor | None, method: str
) -> tuple[Tensor, Tensor]:
    """All the states, and each sequence's last one."""
    if cu_seqlens is None:
        h = scan(a, b, initial_state, method=method)
        if h.shape[-1] > 0:
            return h, h[..., -1].contiguous()
        return h, h.sum(-1) if initial_state is None else initial_state.clone()

    # A zero gate at each boundary would be shorter, but 0 * NaN is NaN: scan each on its own.
    # One split, since the gradient of every slice would be as large as the whole.
    lengths = [end - start for start, end in pairwise(read_offsets(cu_seqlens, b.shape[-1]))]
    h0s = [None] * len(lengths) if initial_state is None else initial_state[:, None].unbind()
    states, last_states = [b[..., :0]], [b[:0].sum(-1)]  # right even for no sequences
    for gates, tokens, h0 in zip(a.split(lengths, -1), b.split(lengths, -1), h0s, strict=True):
        h, last_state = scan_sequences(gates, tokens, h0, None, method)
        states.append(h)
        last_states.append(last_state)
    return torch.cat(states, dim=-1), torch.cat(last_states)


def broadcastable(inputs: Inputs) -> Inputs:
    """The inputs in at least fp32, shaped to broadcast against (batch, dim, N, L)."""
    u, delta, A, B, C, D, z, delta_bias, initial_state, cu_seqlens = inputs
    real, state = real_dtype(inputs), state_dtype(inputs)

    def for_each_channel(matrix: Tensor) -> Tensor:
        matrix = widen_matrix(matrix, inputs)
        if matrix.ndim == 2:
            return matrix[:, :, None]
        batch, groups, N, L = matrix.shape
        return matrix[:, :, None].expand(batch, groups, A.shape[0] // groups, N, L).flatten(1, 2)

    return Inputs(
        u=u.to(real)[:, :, None],
        delta=delta.to(real)[:, :, None],
        A=A.to(state)[:, :, None],
        B=for_each_channel(B),
        C=for_each_channel(C),
        D=None if D is None else D.to(real)[:, None, None],
        z=None if z is None else z.to(real)[:, :, None],
        delta_bias=None if delta_bias is None else delta_bias.to(real)[:, None, None],
        initial_state=None if initial_state is None else initial_state.to(state),
        cu_seqlens=cu_seqlens,
    )
