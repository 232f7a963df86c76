"""The 130M language model: a training step, what a block keeps for backward, and decoding.

A step is forward, loss, backward and fused AdamW, with fp32 weights under bf16 autocast. It runs
eagerly, or as one CUDA graph, which takes the host's time out of it.

"mamba-ssm" is our model with only the scan swapped for that package's CUDA kernels: the same
convolution, layout and recomputation. Like mamba-ssm's own block, it keeps the scan's ungated
output, which its backward needs, and has that backward rebuild the gated one.
"""

import contextlib
import functools
import gc
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from figures.measure import peers, timer
from figures.measure.case import Case, Row
from mamba_kernels import hf
from mamba_kernels.nn import Mamba, MambaLM, configs, mixing, recompute
from mamba_kernels.selective.inputs import Gradients, Inputs

PLAIN, GRAPH = ", no recomputation", ", CUDA graph"
BLOCKS = ("ours", "mamba-ssm", "ours" + PLAIN, "mamba-ssm" + PLAIN)
# transformers' loop gives each step's slice a gradient as large as all the states, so its time
# grows with the square of the length. A short sequence is kind to it.
LOOP_SHAPE = (8, 256)

Size = tuple[int, int, int]  # The vocabulary, d_model and layers.


def cases(device: str, tiny: bool) -> Iterator[Case]:
    size, shape = ((64, 32, 2), (2, 32)) if tiny else ((50280, 768, 24), (8, 2048))
    shallow = (64, size[1], 1)  # It compiles the same kernels.

    def case(work: str, name: str, shape: tuple[int, int], run: Callable[..., Row]) -> Case:
        peer = next((peer for peer in peers.MODULES if name.startswith(peer)), None)
        labels = {"work": work, "implementation": name, "batch": shape[0], "length": shape[1]}
        small = functools.partial(run, name, shallow, shape, device)
        warm = [] if work == "block" or name == "transformers" else [small]
        return Case(labels, functools.partial(run, name, size, shape, device), warm, peer)

    yield from (case("train", name, shape, train) for name in BLOCKS)
    yield from (case("block", name, shape, keep) for name in BLOCKS)
    for batch in (1, 64):
        for name in ("ours", "ours, no CUDA graph"):
            new_tokens = 20 if tiny else 512 if name == "ours" else 64
            yield case("decode", name, (batch, new_tokens), decode)
    if device == "cuda":
        yield from (case("train", name + GRAPH, shape, train) for name in BLOCKS[:2])
    yield case("train", "transformers, patched", shape, train)
    yield case("train", "transformers", shape if tiny else LOOP_SHAPE, train)


def train(name: str, size: Size, shape: tuple[int, int], device: str) -> Row:
    """`peak_mib` counts everything: weights, gradients, AdamW's moments and activations."""
    gc.collect()
    torch.manual_seed(0)
    # The timer's buffer and cuBLAS's workspaces would otherwise be charged to the first contender.
    square = torch.ones(64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    timer.measure(lambda: F.linear(square, square, square[0]).sum().backward(), device, 1)
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    tokens, targets = torch.randint(size[0], (2, *shape), device=device)
    model: Any = MambaLM(*size, use_fast_path=not name.endswith(PLAIN), device=device)
    if name.startswith("transformers"):
        model = _as_transformers(model, device)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-4, fused=True, capturable=name.endswith(GRAPH)
    )
    losses = []

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            result = model(tokens)
            logits = getattr(result, "logits", result)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        del result, logits
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    with _scan_of(name):
        call, peak = _captured(step) if name.endswith(GRAPH) else (step, 0)
        row = {"ms": timer.measure(call, device, budget_ms=700)["ms"]}
    row["tokens_per_s"] = tokens.numel() / row["ms"] * 1e3
    # After one update, so it shows that contenders of one shape agree on the gradients too.
    row["second_loss"] = losses[1].item()
    if device == "cuda":
        row["peak_mib"] = (max(torch.cuda.max_memory_allocated(), peak) - before) / 2**20
    return row


def _captured(step: Callable[[], None]) -> tuple[Callable[[], None], int]:
    """The replay of a step, and the peak of memory while it was captured."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay, torch.cuda.max_memory_allocated()


def keep(name: str, size: Size, shape: tuple[int, int], device: str) -> Row:
    made: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
    module = Mamba(size[1], use_fast_path=not name.endswith(PLAIN), **made)
    with _scan_of(name):
        hidden = torch.randn(*shape, size[1], requires_grad=True, **made)
        return {"kept_bytes": kept_bytes(module, hidden)}


def kept_bytes(module: nn.Module, hidden: Tensor) -> float:
    """All the memory that autograd holds after a forward, bar parameters, over hidden's size."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(hidden)
    for parameter in module.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()) / hidden.numel()


def decode(name: str, size: Size, shape: tuple[int, int], device: str) -> Row:
    """One whole greedy `generate` in bf16, with its 16-token prompt and its graph's capture."""
    batch, new_tokens = shape
    model = MambaLM(*size, device=device, dtype=torch.bfloat16)
    prompt = torch.randint(size[0], (batch, 16), device=device)
    for count in (20, new_tokens):  # The first compiles.
        timer.synchronize(device)
        start = time.perf_counter()
        model.generate(prompt, count, cuda_graph=name == "ours")
        timer.synchronize(device)
    seconds = (time.perf_counter() - start) / new_tokens
    return {"ms": seconds * 1e3, "tokens_per_s": batch / seconds}


def _as_transformers(model: MambaLM, device: str) -> nn.Module:
    transformers = importlib.import_module("transformers")
    with _hidden("mamba_ssm"), _hidden("causal_conv1d"):  # The baseline is transformers' own loop.
        importlib.import_module("transformers.models.mamba.modeling_mamba")
    weights = model.state_dict()
    settings = configs.from_model(model, weights, tied=True)
    config = transformers.MambaConfig.from_dict({**settings, "use_cache": False})
    with torch.device(device):
        theirs = transformers.MambaForCausalLM(config)
    theirs.load_state_dict(weights)
    return theirs.train()


@contextlib.contextmanager
def _hidden(package: str) -> Iterator[None]:
    """Importing it fails meanwhile."""
    modules: dict[str, Any] = sys.modules
    kept, modules[package] = modules.get(package), None
    try:
        yield
    finally:
        del modules[package]
        if kept is not None:
            modules[package] = kept


@contextlib.contextmanager
def _scan_of(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if name.startswith("mamba-ssm"):
            swapped = {"scan_forward": _peer_forward, "scan_backward": _peer_backward}
            stack.enter_context(mock.patch.multiple(recompute, **swapped))  # type: ignore[call-overload]
            stack.enter_context(mock.patch.object(mixing, "selective_scan", _peer_scan))
        elif name == "transformers, patched":
            hf.patch()
            stack.callback(hf.unpatch)
        yield


def _peer_scan(*arguments: Any, initial_state: None, cu_seqlens: None, **options: Any) -> Any:
    return peers.mamba_ssm_scan(*arguments, **options)


def _peer_forward(inputs: Inputs) -> tuple[Tensor, ...]:
    y, carries, out = importlib.import_module("selective_scan_cuda").fwd(*inputs[:8], True)
    return out, carries[:, :, -1, 1::2], carries, y


def _peer_backward(
    inputs: Inputs, saved: tuple[Tensor, ...], dout: Tensor, _: Tensor, again: bool
) -> tuple[Gradients, Tensor]:
    extension = importlib.import_module("selective_scan_cuda")
    du, ddelta, dA, dB, dC, dD, dbias, dz, out = extension.bwd(
        *inputs[:8], dout, *saved, None, True, again
    )
    return Gradients(du, ddelta, dA, dB, dC, dD, dz, dbias, None), out
