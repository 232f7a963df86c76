"""The convolution and its update as loops over steps, and samples for them."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from mamba_kernels.convolution.api import convolve
from mamba_kernels.convolution.definition import Convolution


def draw_filter(dim, W, dtype):
    wide = torch.promote_types(dtype, torch.float32)
    return {"weight": torch.randn(dim, W, dtype=wide), "bias": torch.randn(dim, dtype=wide)}


def by_either_entry(public, for_the_block):
    """One contract serves both: only the block's entry takes `cu_seqlens`."""
    return lambda **arguments: (for_the_block if "cu_seqlens" in arguments else public)(**arguments)


def block_sample(batch, dim, L, dtype):
    arguments = {"x": torch.randn(1, dim, L).to(dtype), **draw_filter(dim, 4, dtype)}
    arguments["history"] = torch.randn(3, dim, 4).to(dtype)
    return arguments | {"cu_seqlens": torch.tensor([0, L // 2, L // 2, L])}


def block_entry(x, weight, bias, history, cu_seqlens):
    return convolve(Convolution(x, weight, bias, history, cu_seqlens))


def block_loop(x, weight, bias, history, cu_seqlens):
    outputs = [
        loop(x[..., start:end], weight, bias, None, past[None, :, 1:], activation="silu")
        for past, (start, end) in zip(history, pairwise(cu_seqlens.tolist()), strict=True)
    ]
    return torch.cat(outputs, -1)


def sample(batch, dim, L, dtype, ids=False, W=4):
    arguments = {"x": torch.randn(batch, L, dim).to(dtype).mT, **draw_filter(dim, W, dtype)}
    arguments["initial_states"] = torch.randn(batch, dim, W - 1).to(dtype)
    if ids:
        return arguments | {"seq_idx": torch.randint(-1, 2, (batch, L), dtype=torch.int32)}
    return arguments | {"activation": "silu"}


def loop(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    activation=None,
):
    batch, dim, L = x.shape
    W = weight.shape[1]
    past = x.new_zeros(batch, dim, W - 1) if initial_states is None else initial_states
    inputs = torch.cat([past, x], -1)
    outputs = [x[..., :0]]
    for t in range(L):
        window = inputs[..., t : t + W]
        if seq_idx is not None:
            ids = seq_idx[:, None, [max(s, 0) for s in range(t - W + 1, t + 1)]]
            window = torch.where(ids == ids[..., -1:], window, 0)
        out = (window * weight).sum(-1, keepdim=True) + (0 if bias is None else bias[:, None])
        out = F.silu(out) if activation else out
        outputs.append(out if seq_idx is None else torch.where(ids[..., -1:] < 0, 0, out))
    out = torch.cat(outputs, -1)
    return (out, inputs[..., L:]) if return_final_states else out


def update_sample(batch, dim, L, dtype, ring=False):
    """L is the batch, and `batch` the number of new steps in a ring."""
    arguments = {
        "x": torch.randn((L, dim, batch) if ring else (L, dim)).to(dtype),
        "conv_state": torch.randn(L, dim, 4).to(dtype),
        **draw_filter(dim, 4, dtype),
        "activation": "silu",
    }
    return arguments | ({"cache_seqlens": torch.randint(9, (L,))} if ring else {})


def update_loop(
    x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None
):
    """The output, and the state afterwards."""
    steps, W, slots = x if x.ndim == 3 else x[..., None], weight.shape[1], conv_state.shape[2]
    pool = [list(row.unbind(-1)) for row in conv_state]
    rows = range(len(x)) if conv_state_indices is None else conv_state_indices.tolist()
    outputs = [steps[:0]]
    for b, row in enumerate(rows):
        own = [steps[b, :, :0]]
        for t, new in enumerate(steps[b].unbind(-1)):
            if row < 0:
                own.append(0 * new[:, None])
                continue
            cursor = 0 if cache_seqlens is None else int(cache_seqlens[b]) + t
            past = [pool[row][(cursor - lag) % slots] for lag in range(W - 1, 0, -1)]
            out = (torch.stack([*past, new], -1) * weight).sum(-1) + (0 if bias is None else bias)
            own.append((F.silu(out) if activation else out)[:, None])
            if cache_seqlens is None:
                pool[row] = [*pool[row][1:], new]
            else:
                pool[row][cursor % slots] = new
        outputs.append(torch.cat(own, -1)[None])
    after = torch.cat([conv_state[:0], *[torch.stack(row, -1)[None] for row in pool]])
    return torch.cat(outputs).reshape(x.shape), after
