"""Checks for the rungs that have a launcher and many results."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from figures.notebook import check, relative_error
from figures.puzzles.guard import guarded

TOLERANCE = 1e-5


def guarded_launcher(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a plain function, which starts each kernel that it names through `guarded`."""
    from triton.runtime import KernelInterface

    scope = launcher.__globals__
    named = {name: scope.get(name) for name in launcher.__code__.co_names}
    kernels = {name: guarded(x) for name, x in named.items() if isinstance(x, KernelInterface)}
    return types.FunctionType(launcher.__code__, scope | kernels, argdefs=launcher.__defaults__)


def check_each(
    claim: str,
    out: Tensor,
    gradients: Sequence[Tensor],
    true_out: Tensor,
    true_gradients: Mapping[str, Tensor],
) -> None:
    """`check` for nine tensors, each on its own scale. Names every one that is wrong."""
    pairs = {"out": (out, true_out)}
    for got, (name, want) in zip(gradients, true_gradients.items(), strict=True):
        pairs[f"d{name}"] = got, want
    errors = {name: relative_error(*pair) for name, pair in pairs.items()}
    if wrong := [f"{name} by {e:.0e}" for name, e in errors.items() if not e <= TOLERANCE]:
        raise AssertionError(f"{claim}: wrong in {', '.join(wrong)} (relative errors)")
    check(claim, *pairs[max(errors, key=errors.__getitem__)], TOLERANCE)
