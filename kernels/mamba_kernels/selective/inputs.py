"""The selective scan's arguments, and their gradients."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """With any strides. `sequences` is batch, or the count of packed sequences."""

    u: Tensor  # (batch, dim, L)
    delta: Tensor  # (batch, dim, L)
    A: Tensor  # (dim, N)
    B: Tensor  # fixed (dim, N), or varying (batch, groups, N, L): a caller may leave out groups
    C: Tensor  # like B, and independent of it in form and in groups
    D: Tensor | None  # (dim,)
    z: Tensor | None  # (batch, dim, L)
    delta_bias: Tensor | None  # (dim,)
    initial_state: Tensor | None  # (sequences, dim, N)
    cu_seqlens: Tensor | None  # (sequences + 1,)


class Options(NamedTuple):
    softplus: bool
    rule: str
    method: str  # "triton", "chunked" or "auto"


class Wanted(NamedTuple):
    """Which results the forward gives, besides the output."""

    save: bool  # The few states that the backward starts from.
    last: bool = True  # The last state.


class Given(NamedTuple):
    """What the backward takes, besides the forward's arguments."""

    saved: Tensor | None  # Without it, the forward runs again.
    dout: Tensor
    dlast_state: Tensor | None
    recompute_out: bool  # Whether to give the output again, after the gradients.


class Gradients(NamedTuple):
    """Each has its input's shape and dtype, or is None where that input is."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None
