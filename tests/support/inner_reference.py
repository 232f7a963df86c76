"""The oracle for `mamba_inner_fn` and the blocks built on it: float64, with no code of ours."""

import torch
import torch.nn.functional as F

from reference import in_float64, reference_scan


def draw_inner(batch=2, dim=6, N=3, L=11, *, rank=2, width=4, d_model=5, dtype=torch.float32):
    """The arguments that a Mamba block passes. Only xz has a `dtype` narrower than fp32."""
    weight = torch.promote_types(dtype, torch.float32)

    def normal(*shape, scale=0.5):
        return (scale * torch.randn(shape)).to(weight)

    return {
        "xz": normal(batch, 2 * dim, L, scale=1).to(dtype),
        "conv1d_weight": normal(dim, 1, width),
        "conv1d_bias": normal(dim),
        "x_proj_weight": normal(rank + 2 * N, dim, scale=max(dim, 1) ** -0.5),
        "delta_proj_weight": normal(dim, rank),
        "out_proj_weight": normal(d_model, dim),
        "out_proj_bias": normal(d_model),
        "A": -normal(dim, N).exp(),
        "D": normal(dim),
        "delta_bias": normal(dim) - 1,
    }


def reference_convolution(x, weight, bias):
    """With its SiLU. The weight is (dim, 1, W)."""
    return F.silu(F.conv1d(F.pad(x, (weight.shape[2] - 1, 0)), weight, bias, groups=x.shape[1]))


def reference_inner(**arguments):
    """(batch, L, d_model), or (batch, L, dim) without an `out_proj_weight`."""
    a = {name: in_float64(x) if torch.is_tensor(x) else x for name, x in arguments.items()}
    x, z = a["xz"].chunk(2, dim=1)
    u = reference_convolution(x, a["conv1d_weight"], a["conv1d_bias"])
    selection = F.linear(u.mT, a["x_proj_weight"])  # (batch, L, rows)
    rank, N = a["delta_proj_weight"].shape[1], a["A"].shape[1] * (1 + a["A"].is_complex())

    def normed(x, weight):
        eps = a.get("b_c_dt_rms_eps", 1e-6)
        return x if weight is None else F.rms_norm(x, x.shape[-1:], weight, eps)

    def matrix(name, columns):
        if a.get(name) is not None:
            return a[name]
        M = normed(columns + a.get(f"{name}_proj_bias", 0), a.get(f"{name.lower()}_rms_weight"))
        if a["A"].is_complex():
            return torch.stack([M[..., 0::2].mT, M[..., 1::2].mT], -1).flatten(2)
        return M.mT

    delta = normed(F.linear(selection[..., :rank], a["delta_proj_weight"]), a.get("dt_rms_weight"))
    scan = {
        "B": matrix("B", selection[..., rank : rank + N]),
        "C": matrix("C", selection[..., -N:]),
        **{name: a[name] for name in ("A", "D", "delta_bias") if a.get(name) is not None},
        "delta_softplus": a.get("delta_softplus", True),
    }
    out = reference_scan(u=u, delta=delta.mT, z=z, **scan)[0].mT
    if "A_b" in a:  # Vim's "v1" scans the same selection backwards too.
        scan |= {"A": a["A_b"], "B": scan["B"].flip(2), "C": scan["C"].flip(2)}
        back = reference_scan(u=u.flip(2), delta=delta.mT.flip(2), z=z.flip(2), **scan)[0]
        out = out + back.flip(2).mT
    if a.get("out_proj_weight") is None:
        return out
    return F.linear(out, a["out_proj_weight"], a["out_proj_bias"])


def reference_block(weights, hidden, kind="none", *, halve=False, slices=None):
    """A block of any number of directions, from a dict of its float64 parameters."""
    xz = F.linear(hidden, weights["in_proj.weight"], weights.get("in_proj.bias")).mT
    steps = torch.arange(xz.shape[2])

    def direction(suffix, order, **more):
        out = reference_inner(
            xz=xz[..., order],
            conv1d_weight=weights[f"conv1d{suffix}.weight"],
            conv1d_bias=weights.get(f"conv1d{suffix}.bias"),
            x_proj_weight=weights[f"x_proj{suffix}.weight"],
            delta_proj_weight=weights[f"dt_proj{suffix}.weight"],
            A=-weights[f"A{suffix}_log"].exp(),
            D=weights[f"D{suffix}"],
            delta_bias=weights[f"dt_proj{suffix}.bias"],
            **more,
        )
        return out[:, order.argsort()]

    out = direction("", steps, **({"A_b": -weights["A_b_log"].exp()} if kind == "v1" else {}))
    if kind in ("v2", "v3"):
        out = out + direction("_b", steps.flip(0))
    if kind == "v3":
        out = out + direction("_s", steps.view(slices, -1).T.flatten())
    out = F.linear(out / (1 + halve), weights["out_proj.weight"], weights.get("out_proj.bias"))
    return out * weights.get("gamma", 1)


def float64_weights(module):
    return {name: in_float64(p.detach()).requires_grad_() for name, p in module.named_parameters()}


def below(prefix, weights):
    return {name.removeprefix(prefix): x for name, x in weights.items() if name.startswith(prefix)}


def with_gradients(out, leaves):
    """The output, and under each leaf's name its gradient for a seeded one of the output."""
    generator = torch.Generator().manual_seed(1)
    dout = (torch.randint(-32, 33, out.shape, generator=generator) / 16).to(out)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}
