"""The step's argument checks. They read no values, so they never wait for a GPU."""

from torch import Tensor

from mamba_kernels._runtime.checks import (
    check_indices,
    check_real,
    check_shape,
    check_tensor,
    check_writable,
)
from mamba_kernels.step.definition import Token


def check_token(token: Token, softplus: bool) -> tuple[Token, bool]:
    state, x, dt, A, B, C, D, z, dt_bias, indices = token
    check_tensor("state", state)
    device, shape = state.device, state.shape
    if len(shape) not in (3, 4):
        raise ValueError(
            f"state must have shape (batch, dim, N) or (batch, heads, dim, N), got {tuple(shape)}"
        )
    check_writable("state", state)
    batch, heads, dim, N = shape[0], shape[1] if len(shape) == 4 else 1, shape[-2], shape[-1]
    if indices is not None:
        check_indices("state_batch_indices", indices, device)
        check_tensor("x", x, device)
        check_shape("state_batch_indices", indices, x.shape[:1], "(batch,)")
        batch = indices.shape[0]

    def check(name: str, value: Tensor, before: tuple, after: tuple, meaning: str) -> None:
        """A head axis of length 1 may be left out or put in, for each argument on its own."""
        has_heads = len(shape) == 4
        if heads == 1 and isinstance(value, Tensor):
            has_heads = value.ndim > len(before) + len(after)
        if has_heads:
            before, meaning = (*before, heads), meaning.replace("dim", "heads, dim")
        check_real(name, value, device, (*before, *after), meaning)

    check("x", x, (batch,), (dim,), "(batch, dim)")
    check("dt", dt, (batch,), (dim,), "(batch, dim)")
    check("A", A, (), (dim, N), "(dim, N)")
    if D is not None:
        check("D", D, (), (dim,), "(dim,)")
    if z is not None:
        check("z", z, (batch,), (dim,), "(batch, dim)")
    if dt_bias is not None:
        check("dt_bias", dt_bias, (), (dim,), "(dim,)")
    for name, matrix in (("B", B), ("C", C)):
        check_tensor(name, matrix, device)
        if matrix.ndim != 3:
            check_shape(name, matrix, (batch, N), "(batch, N)")
            continue
        groups = matrix.shape[1]
        check_shape(name, matrix, (batch, groups, N), "(batch, groups, N)")
        if groups == 0 or heads % groups != 0:
            raise ValueError(
                f"{name} must have a number of groups that divides heads = {heads}, got {groups}"
            )
    return token, softplus
