"""Launching this shows that Triton can compile for a card, build its launcher and load both."""

import triton


@triton.jit
def empty_kernel(unused: int) -> None:
    pass
