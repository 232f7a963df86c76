"""The norms as their formulas read, and samples for them."""

import torch


def sample(batch, dim, L, dtype, residual=True, **options):
    """Rows are `dim` times three wide: the gradient of a norm of one or two numbers is about 0."""
    wide, N = torch.promote_types(dtype, torch.float32), 3 * dim
    arguments = {"x": torch.randn(batch, L, N).to(dtype)}
    if residual:
        arguments["residual"] = torch.randn(batch, L, N, dtype=wide)
    return arguments | {name: torch.randn(N, dtype=wide) for name in ("weight", "bias")} | options


def formula(
    x, weight, bias, residual=None, x1=None, weight1=None, bias1=None, eps=1e-6, rowscale=None,
    prenorm=False, residual_in_fp32=False, is_rms_norm=False,
):  # fmt: skip
    total = x if rowscale is None else x * rowscale[..., None]
    total = total + sum(term for term in (x1, residual) if term is not None)
    centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
    n = centred / ((centred**2).mean(-1, keepdim=True) + eps) ** 0.5
    pairs = (weight, bias), (weight1, bias1)
    results = [n * w + (0 if b is None else b) for w, b in pairs if w is not None]
    return (*results, total) if prenorm else tuple(results)
