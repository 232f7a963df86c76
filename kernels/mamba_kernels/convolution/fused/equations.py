"""The convolution's equations, for one step of many runs.

`weights[lag]` multiplies `taps[lag]`, which is x[t - lag].
"""

import triton
import triton.language as tl

from mamba_kernels.selective.fused.math import sigmoid


@triton.jit
def pre_activation(taps: tl.tuple, weights: tl.tuple, bias: tl.tensor) -> tl.tensor:
    """pre[t] = bias + sum over lag of weights[lag] x[t - lag]."""
    pre = bias
    for lag in tl.static_range(len(weights)):
        pre += weights[lag] * taps[lag]
    return pre


@triton.jit
def silu(pre: tl.tensor) -> tl.tensor:
    return pre * sigmoid(pre)


@triton.jit
def silu_slope(pre: tl.tensor) -> tl.tensor:
    s = sigmoid(pre)
    return s + s * (pre - pre * s)


@triton.jit
def input_gradient(dpre: tl.tuple, ids: tl.tuple, weights: tl.tuple, i: tl.constexpr) -> tl.tensor:
    """dx[i] = sum over lag of weights[lag] dpre[i + lag], within the sequence of step i."""
    dx = weights[0] * dpre[i]
    for lag in tl.static_range(1, len(weights)):
        if len(ids) == 0:
            dx += weights[lag] * dpre[i + lag]
        else:  # Chosen, not multiplied by 0, so that no NaN crosses.
            dx = tl.where(ids[i + lag] == ids[i], dx + weights[lag] * dpre[i + lag], dx)
    return dx


@triton.jit
def add_parameter_gradients(sums: tl.tuple, dpre: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """dweights[lag] += dpre[t] x[t - lag], and last of all dbias += dpre[t]."""
    added: tl.tuple = ()
    for lag in tl.static_range(len(taps)):
        added += (sums[lag] + dpre * taps[lag],)
    return added + (sums[len(taps)] + dpre,)
