"""Applies one `@triton.jit` function to a vector. A module apart, since it needs Triton."""

import triton
import triton.language as tl


@triton.jit
def elementwise_kernel(x, y, count, FUNCTION: tl.constexpr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(y + i, FUNCTION(tl.load(x + i, mask=i < count, other=0.0)), mask=i < count)
