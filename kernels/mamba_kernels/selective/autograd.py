"""Autograd kernels for our operators, which behave as those of PyTorch's own do.

`torch.library.register_autograd` would be shorter, but it refuses `torch.func.grad` and drops
forward-mode tangents without a word. The price is a few of PyTorch's private names.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from mamba_kernels._runtime.shortcuts import BareFunction, below_autograd, is_differentiating


class Differentiated(BareFunction):
    """An autograd function whose forward gets the operator to call, then its arguments."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            'selective_scan has no forward-mode derivative by method "chunked" or "triton", which '
            '"auto" chooses between: pass method="sequential" or "blelloch"'
        )


def with_autograd(operator: Callable, function: Any, *arguments: Any) -> Any:
    """Call `operator`, recording `function` as its derivative if one may be wanted."""
    if not is_differentiating(*arguments):
        return below_autograd(operator, *arguments)
    if not torch._C._are_functorch_transforms_active():
        return function.apply(partial(below_autograd, operator), *arguments)

    # An autograd function turns both modes off, which would blind an enclosing transform.
    reverse_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def call(*arguments: Any) -> Any:
        with torch.set_grad_enabled(reverse_mode), forward_ad._set_fwd_grad_enabled(forward_mode):
            return below_autograd(operator, *arguments)

    with enable_single_level_autograd_function():
        return function.apply(call, *arguments)


def entry_point(operator: Callable, autograd_kernel: Callable) -> Callable:
    """The operator; or in eager mode its autograd kernel, which saves a trip to the dispatcher."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return operator
    return autograd_kernel
