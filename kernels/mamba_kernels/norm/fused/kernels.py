"""The norm's two kernels. A tile is `K.rows` whole rows, so every element is read once.

Backward takes the mean and the scale from the rows again, which it has to read anyway. A program
goes through many tiles there, and writes its own share of the parameters' gradients at the end.
"""

import triton
import triton.language as tl


@triton.jit
def row_mean(x: tl.tensor, N: tl.tensor) -> tl.tensor:
    """x is zero past column N."""
    return tl.sum(x, 1, keep_dims=True) * (1.0 / N)


@triton.jit
def centre(x: tl.tensor, inside: tl.tensor, N: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Layer norm takes the mean away, and RMS norm does not."""
    if not K.rms:
        x = tl.where(inside, x - row_mean(x, N), 0.0)
    return x


@triton.jit
def scale_of(centred: tl.tensor, N: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(row_mean(centred * centred, N) + eps)


@triton.jit
def normalize_backward(
    centred: tl.tensor, scale: tl.tensor, g: tl.tensor, N: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """From the gradient g of n = centred * scale: dx = scale (g - n mean(g n) - mean(g))."""
    dx = g - centred * scale * (row_mean(g * centred, N) * scale)
    if not K.rms:
        dx -= row_mean(g, N)
    return dx * scale


@triton.jit
def columns(K: tl.constexpr) -> tl.tensor:
    return tl.max_contiguous(tl.arange(0, K.columns), K.vector)[None, :]


@triton.jit
def aligned(stride: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Seen to be a multiple of `K.vector`. By itself Triton only notices multiples of 16."""
    return stride // K.vector * K.vector


@triton.jit
def load(x: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x + offsets, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["M"])
def norm_forward_kernel(
    y: tl.tensor, total: tl.tensor, x: tl.tensor, x_stride: tl.tensor,
    residual: tl.tensor, residual_stride: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    M: tl.tensor, N: tl.constexpr, eps: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0).to(tl.int64) * K.rows + tl.arange(0, K.rows)[:, None]
    n = columns(K)
    inside = (m < M) & (n < N)
    rows = load(x, m * aligned(x_stride, K) + n, inside)
    if residual is not None:
        rows += load(residual, m * aligned(residual_stride, K) + n, inside)
    weights = load(weight, n, n < N)
    if total is not None:
        tl.store(total + m * N + n, rows, inside)

    centred = centre(rows, inside, N, K)
    result = centred * scale_of(centred, N, eps) * weights
    if bias is not None:
        result += load(bias, n, n < N)
    tl.store(y + m * N + n, result, inside)


@triton.jit(do_not_specialize=["M"])
def norm_backward_kernel(
    dx: tl.tensor, dresidual: tl.tensor, shares: tl.tensor, dy: tl.tensor, dy_stride: tl.tensor,
    dtotal: tl.tensor, dtotal_stride: tl.tensor, total: tl.tensor, total_stride: tl.tensor,
    weight: tl.tensor, M: tl.tensor, N: tl.constexpr, eps: tl.tensor, BIAS: tl.constexpr,
    K: tl.constexpr,
) -> None:  # fmt: skip
    n = columns(K)
    weights = load(weight, n, n < N)
    dweight = tl.zeros([K.rows, K.columns], tl.float32)
    dbias = tl.zeros([K.rows, K.columns], tl.float32)
    program = tl.program_id(0).to(tl.int64)
    for first in tl.range(program * K.rows, M, tl.num_programs(0) * K.rows, num_stages=K.stages):
        m = first + tl.arange(0, K.rows)[:, None]
        inside = (m < M) & (n < N)
        rows = load(total, m * aligned(total_stride, K) + n, inside)
        g = load(dy, m * aligned(dy_stride, K) + n, inside)
        if dtotal is not None:
            passed = load(dtotal, m * aligned(dtotal_stride, K) + n, inside)

        centred = centre(rows, inside, N, K)
        scale = tl.where(m < M, scale_of(centred, N, eps), 0.0)  # Past M, eps = 0 would give inf.
        dweight += g * (centred * scale)
        dbias += g
        gradient = normalize_backward(centred, scale, g * weights, N, K)
        if dtotal is not None:
            gradient += passed
        tl.store(dx + m * N + n, gradient, inside)
        if dresidual is not None:
            tl.store(dresidual + m * N + n, gradient, inside)

    # shares is (programs, 1 or 2, N): the weight, then any bias.
    shares += program * (2 if BIAS else 1) * N + n
    tl.store(shares, tl.sum(dweight, 0, keep_dims=True), n < N)
    if BIAS:
        tl.store(shares + N, tl.sum(dbias, 0, keep_dims=True), n < N)
