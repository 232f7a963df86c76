"""Remembers what to do for each `signature` of a call, so that it is checked and planned once."""

from collections.abc import Callable, Hashable, Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.private import TensorGuards, is_deterministic

Tensors = Sequence[Any]  # Each a tensor or None.
Run = Callable[[Tensors], Sequence[Any]]
Planner = Callable[[Tensors, tuple], Run]  # Takes a call's tensors and its options.

MOST_PLANS = 4096  # Past this, all are forgotten, and made again as they are needed.
MOST_GUARDS = 4  # For calls that differ only in strides, dtypes or the like.
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])

remembered: dict[Hashable, Any] = {}
forget = remembered.clear


def signature(tensors: Tensors) -> tuple[Any, ...]:
    """All that a plan may depend on, or a kernel be compiled specially for."""
    return tuple([
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
        for x in tensors
    ])  # fmt: skip


def plan_for(planner: Planner, tensors: Tensors, options: tuple) -> Run:
    key = planner, options, is_deterministic(), signature(tensors)
    run = remembered.get(key)
    if run is None:
        run = planner(tensors, options)
        if len(remembered) >= MOST_PLANS:
            forget()
        remembered[key] = run
    return run


def shortcut(planner: Planner, tensors: Tensors, options: tuple) -> Run | None:
    """`plan_for` arguments that may be anything; or None, if they need PyTorch's dispatcher."""
    types = tuple(map(type, tensors))
    if not _PLAIN_TYPES.issuperset(types) or tensors[0] is None:
        return None
    # Most calls are like a recent one. PyTorch's guards see that faster than Python can read a
    # signature. They compare all of it, and more, except the alignment.
    present = [x for x in tensors if x is not None]
    try:
        addresses = [*map(Tensor.data_ptr, present)]
        alignments = gcd(16, *addresses) == 16 or tuple([x % 16 for x in addresses])
        key = planner, options, is_deterministic(), types, present[0].shape, alignments
    except RuntimeError:  # Sparse, nested or batched: no address, or no shape.
        return None
    for guards, run in remembered.get(key, ()):
        if guards.check(*present):
            return run

    if 0 in addresses or any(x.is_neg() or x.is_conj() for x in present):
        return None  # The memory of such a tensor does not hold its values.
    run = plan_for(planner, tensors, options)
    if TensorGuards:
        guards = TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        remembered[key] = [(guards, run), *remembered.get(key, ())][:MOST_GUARDS]
    return run
