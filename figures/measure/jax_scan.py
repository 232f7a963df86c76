"""The selective scan in JAX by every method, and the same kernel called from PyTorch."""

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from figures.measure import timer
from figures.measure.case import Case, Row
from figures.measure.inputs import FORWARD, PASSES
from figures.measure.workload import Workload, relative_error
from mamba_kernels.selective.inputs import Inputs

KERNEL, PYTORCH = "triton", "triton, from PyTorch"
# XLA's own two scans are each written in several ways. They count by their best.
UNROLLS = {f"unroll {n}": n for n in (1, 8, 32, 64, 128)}
ORDERS = {
    "(L, batch, N, dim)": (0, 1, 2, 3),
    "(batch, L, dim, N)": (1, 0, 3, 2),
    "(batch, dim, N, L)": (1, 3, 2, 0),
}
# XLA may otherwise fuse the making of a and b into several levels of the tree, and repeat it.
APART = ", a and b stored first"
VARIANTS = {
    PYTORCH: [""],
    KERNEL: [""],
    "chunked": [""],
    "sequential": list(UNROLLS),
    "associative": [order + how for how in ("", APART) for order in ORDERS],
}


def _jax() -> Any:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Or it takes 75% of the card.
    jax = importlib.import_module("jax")
    if jax.default_backend() == "gpu":  # So that several processes can share the compiling.
        jax.config.update("jax_compilation_cache_dir", str(Path.home() / ".cache" / "jax"))
    return jax


def _tree(variant: str, of: Callable, _h: Any, steps: Any) -> tuple:
    """`plain.associative` with its axes in the variant's order, and no initial state to fold in."""
    from mamba_kernels.jax.plain import compose

    lax, order = _jax().lax, ORDERS[variant.removesuffix(APART)]
    apart = lax.optimization_barrier if variant.endswith(APART) else lambda x: x
    a, b, C = (x.transpose(order) for x in of(steps))
    states = apart(lax.associative_scan(compose, apart((a, b)), axis=order.index(0))[1])
    rest = [axis for axis in order if axis != 2]
    return _h, (C * states).sum(order.index(2)).transpose([rest.index(i) for i in (0, 1, 3)])


def function(name: str, variant: str, which: str) -> Callable[[dict, Any], tuple]:
    """Takes the inputs and dout. Gives out and then, with backward, each input's gradient."""
    jax = _jax()
    from mamba_kernels.jax import plain, selective_scan

    def scan(x: dict) -> Any:
        if not variant:
            return selective_scan(**x, delta_softplus=True, method=name)
        if variant in UNROLLS:
            method = functools.partial(plain.sequential, unroll=UNROLLS[variant])
        else:
            method = functools.partial(_tree, variant)
        return plain.scan(x | {key: x[key][:, None] for key in "BC"}, True, "mamba", method)[0]

    def both(inputs: dict, dout: Any) -> tuple:
        out, pull_back = jax.vjp(scan, inputs)
        (gradients,) = pull_back(dout)
        return out, *(gradients[key] for key in Inputs._fields[:8])

    return (lambda inputs, _: (scan(inputs),)) if which == FORWARD else both


def compiled(work: Workload, name: str, variant: str, which: str) -> Any:
    jax, small = _jax(), Workload(1, 1, 1, 1, work.dtype).tensors("cpu")
    big, matrix = (work.batch, work.dim, work.length), (work.batch, work.N, work.length)
    shapes = {"A": (work.dim, work.N), "B": matrix, "C": matrix}
    shapes |= dict.fromkeys(("D", "delta_bias"), (work.dim,))
    inputs = {
        key: jax.ShapeDtypeStruct(shapes.get(key, big), str(x.dtype).removeprefix("torch."))
        for key, x in small.items()
    }
    dout = inputs.pop("dout")
    return jax.jit(function(name, variant, which)).lower(inputs, dout).compile()


def _wall_clock(call: Callable[[], Any], wait: Callable[[Any], object]) -> Row:
    """As `timer.wall_clock`, which can wait only for PyTorch."""

    def in_a_row(repeats: int, rounds: int) -> dict[str, float]:
        def turn() -> None:
            for _ in range(repeats - 1):
                call()
            wait(call())

        timing = timer.wall_clock({"": turn}, "cpu", rounds, round_ms=0)[""]
        return {key: ms / repeats for key, ms in timing.items()}

    return in_a_row(math.ceil(timer.ROUND_MS / in_a_row(1, 1)["ms"]), 5)


def _measure(work: Workload, name: str, variant: str, which: str, device: str) -> Row:
    jax = _jax()
    if device == "cuda" and jax.default_backend() != "gpu":
        return {"status": "not run: this JAX has no GPU"}
    theirs = work.call("triton", which, device)
    if name == PYTORCH:
        peak = timer.measure(theirs, device, budget_ms=0).get("peak_bytes")
        return {**_wall_clock(theirs, lambda _: timer.synchronize(device)), "peak_bytes": peak}

    program = compiled(work, name, variant, which)
    inputs = {key: jax.numpy.from_dlpack(x) for key, x in work.tensors(device).items()}
    call = functools.partial(program, inputs, inputs.pop("dout"))
    pairs = zip(jax.block_until_ready(call()), theirs(), strict=True)
    errors = torch.tensor([relative_error(torch.from_dlpack(x), y) for x, y in pairs])
    memory = program.memory_analysis()
    return {
        **_wall_clock(call, jax.block_until_ready),
        "peak_bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes,
        "difference": errors.max().item(),
        "jax": jax.__version__,
    }


def _warm(work: Workload, name: str, variant: str, which: str, device: str) -> None:
    if name == PYTORCH:
        work.call("triton", which, device)()
    elif device == "cuda":
        compiled(work, name, variant, which)


def cases(device: str, tiny: bool) -> Iterator[Case]:
    if importlib.util.find_spec("jax") is None:
        return
    work = Workload(1, 2, 3, 2, "fp32") if tiny else Workload(8, 1536, 2048)
    for which in PASSES:
        for name, variants in VARIANTS.items():
            for variant in variants:
                yield Case(
                    {**asdict(work), "implementation": name, "variant": variant, "pass": which},
                    functools.partial(_measure, work, name, variant, which, device),
                    [functools.partial(_warm, work, name, variant, which, device)],
                    taints=True,  # JAX never gives memory back.
                    limit_s=180,
                )
