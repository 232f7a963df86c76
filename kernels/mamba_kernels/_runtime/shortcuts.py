"""Ways round PyTorch's dispatcher, which takes the host longer than a small scan takes the GPU."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from mamba_kernels._runtime.recording import playback, remembered, signature

_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
MOST_GUARDS = 4  # For calls that differ only in strides, dtypes or the like.


class BareFunction(_SingleLevelFunction):
    """`torch.autograd.Function`, without the layer that hands each call to torch.func."""

    apply: ClassVar[Callable]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def is_differentiating(*arguments: Any) -> bool:
    """Whether autograd, in either mode, may be following one of these arguments."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return True
    return forward_ad._current_level >= 0


def below_autograd(operator: Callable, *arguments: Any) -> Any:
    """Call an operator without a trip through its autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def is_watched() -> bool:
    """Whether a compiler, transform, mode, tracer or profiler needs to see our operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or torch.autograd._profiler_enabled()
    )


def plain_signature(tensors: tuple[Any, ...]) -> Hashable:
    """Their `signature`, if each is None or a tensor that a kernel can read as it is."""
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or tensors[0] is None or tensors[0].is_meta:
        return None
    for x in tensors:  # The memory of such a tensor does not hold its values.
        if x is not None and (x.is_neg() or x.is_conj() or x._is_zerotensor()):
            return None
    try:
        return signature(tensors)
    except RuntimeError:  # Sparse, nested or batched: no strides, or no address.
        return None


def shortcut(record: Callable, tensors: tuple[Any, ...], *options: Hashable) -> Any:
    """The playback of `record`, or None if these tensors need the dispatcher after all.

    For a caller that is not watched. Autograd is that caller's business.
    """
    types = tuple(map(type, tensors))
    if not _PLAIN_TYPES.issuperset(types) or tensors[0] is None:
        return None
    # Most calls are like a recent one. PyTorch's guards see that faster than Python can read a
    # signature. They compare all of it, and more, except the alignment.
    present = [x for x in tensors if x is not None]
    try:
        key = record, options, types, present[0].shape, *[x.data_ptr() % 16 for x in present]
    except RuntimeError:
        return None
    for guards, run in remembered.get(key, ()):
        if guards.check(*present):
            return run

    described = plain_signature(tensors)
    if described is None:
        return None
    run = playback(record, tensors, described, options)
    guards = _TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    remembered[key] = [(guards, run), *remembered.get(key, ())][:MOST_GUARDS]
    return run
