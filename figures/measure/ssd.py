"""Mamba-2's scan beside mamba-ssm's: time, memory, error and the first call."""

import contextlib
import functools
import importlib
import inspect
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

import mamba_kernels
from figures.measure import peers
from figures.measure.case import Case, Row
from figures.measure.inputs import BOTH, DTYPES, PASSES, one_pass, output_gradient
from figures.measure.timer import synchronize
from figures.measure.workload import OURS, PEER, against_peer, relative_error

WARMERS = 5  # Processes that share the compiling of the peer's configurations for one shape.
# A few slow heads make most of dA and ddt_bias, so their error differs severalfold between draws.
DRAWS = 16


@dataclass(frozen=True)
class Scan:
    batch: int
    length: int
    heads: int
    P: int = 64
    groups: int = 1
    N: int = 128
    dtype: str = "bf16"
    packed: bool = False  # By `seq_idx`, with sequences of 500 steps on average.
    bare: bool = False  # Without D, the bias and softplus.
    chunk: int = 256  # For the peers: their default, and the released models'.

    def tensors(self, device: str, seed: int = 0) -> dict[str, Tensor]:
        """As at Mamba-2's initialisation: A in [-16, -1], and steps from 0.001 to 0.1."""
        generator = torch.Generator(device).manual_seed(seed)

        def normal(*shape: int) -> Tensor:
            made = torch.empty(self.batch, self.length, *shape, device=device)
            return made.normal_(generator=generator).to(DTYPES[self.dtype])

        def uniform(low: float, high: float) -> Tensor:
            return torch.empty(self.heads, device=device).uniform_(low, high, generator=generator)

        bias = uniform(math.log(1e-3), math.log(1e-1)).exp().expm1().log()
        x, dt = normal(self.heads, self.P), normal(self.heads) / 2
        B, C = normal(self.groups, self.N), normal(self.groups, self.N)
        tensors = {"x": x, "dt": dt, "A": uniform(-16, -1), "B": B, "C": C}
        if self.bare:
            return tensors | {"dt": torch.nn.functional.softplus(dt + bias).to(x.dtype)}
        return tensors | {"D": uniform(-1, 1), "dt_bias": bias}

    def call(
        self, name: str, which: str, device: str, exact: bool = False, seed: int = 0
    ) -> Callable[[], tuple]:
        inputs, function = self.tensors(device, seed), implementation(name)
        dout, options = output_gradient(inputs["x"]), dict[str, Any](dt_softplus=not self.bare)
        if self.packed:
            draws = torch.rand(self.batch, self.length, generator=torch.Generator().manual_seed(0))
            options["seq_idx"] = (draws < 1 / 500).cumsum(1).to(device, torch.int32)
        if exact:
            inputs, dout = {key: x.double() for key, x in inputs.items()}, dout.double()

        def scan(*tensors: Tensor) -> Tensor:
            named = dict(zip(list(inputs)[5:], tensors[5:], strict=True))
            return function(*tensors[:5], self.chunk, **named, **options)

        return one_pass(scan, inputs, which, dout)


LAYER = Scan(8, 2048, 24)  # The 130M model's.
MAIN = {"130M": LAYER, "2.7B": Scan(4, 4096, 80), "long": Scan(1, 32768, 32)}
OTHERS = {
    "ragged": replace(LAYER, length=2001),
    "N = 64": replace(LAYER, N=64),
    "N = 256": replace(LAYER, N=256),
    "8 groups": replace(LAYER, groups=8),
    "heads of 128": replace(LAYER, P=128),
    "packed": replace(LAYER, packed=True),
    "fp16": replace(LAYER, dtype="fp16"),
    "fp32": replace(LAYER, dtype="fp32"),
}
TINY = Scan(1, 5, 2, P=3, N=4, dtype="fp32")


def implementation(name: str) -> Callable[..., Tensor]:
    if name == PEER:
        module = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
        peers.tune_briefly()
        return module.mamba_chunk_scan_combined
    if name == "transformers":  # Its own PyTorch, whatever kernels are installed.
        module = importlib.import_module("transformers.models.mamba2.modeling_mamba2")
        return inspect.unwrap(module.mamba2_chunk_scan)
    return mamba_kernels.mamba_chunk_scan_combined


def _tuners() -> set[Any]:
    from triton.runtime import Autotuner

    modules = [x for name, x in sys.modules.items() if name.startswith("mamba_ssm.ops.triton.ssd")]
    return {x for module in modules for x in vars(module).values() if isinstance(x, Autotuner)}


def _with_a_share_of_its_configurations(call: Callable[[], tuple], share: int) -> None:
    """For a busy GPU: it compiles those, and forgets the choice that it makes among them."""
    from triton import OutOfResources

    before = {tuner: (tuner.configs, tuner.cache, tuner.cache_results) for tuner in _tuners()}
    try:
        for tuner in before:
            tuner.configs = tuner.configs[share::WARMERS] or tuner.configs[:1]
            tuner.cache, tuner.cache_results = {}, False
        with contextlib.suppress(OutOfResources):  # In fp32, a share may have none that fits.
            call()
    finally:
        for tuner, settings in before.items():
            tuner.configs, tuner.cache, tuner.cache_results = settings


def warmers(scan: Scan, which: str, device: str) -> list[Callable[[], object]]:
    def peer(share: int) -> None:
        _with_a_share_of_its_configurations(scan.call(PEER, which, device), share)

    shares = range(WARMERS if peers.usable(PEER, device) else 0)
    return [lambda: scan.call(OURS, which, device)(), *(functools.partial(peer, k) for k in shares)]


def _errors(scan: Scan, draws: int, device: str) -> list[Row]:
    """The root mean square over the draws, against our PyTorch path in float64."""
    sides = [OURS, *[PEER] * peers.usable(PEER, device)]
    names = ["out", *(f"d{name}" for name in scan.tensors(device))]
    errors: dict[tuple[str, str], list[float]] = {(side, x): [] for side in sides for x in names}
    for seed in range(draws):
        exact = scan.call(OURS, BOTH, device, exact=True, seed=seed)()
        for side in sides:
            results = scan.call(side, BOTH, device, seed=seed)()
            for name, value, reference in zip(names, results, exact, strict=True):
                errors[side, name].append(relative_error(value, reference))
    return [
        {"implementation": side, "result": name, "error": math.hypot(*each) / math.sqrt(draws)}
        for (side, name), each in errors.items()
    ]


def _first_call(scan: Scan, device: str) -> Row:
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TRITON_CACHE_DIR"] = empty
        call, start = scan.call(OURS, BOTH, device), time.perf_counter()
        call()
        synchronize(device)
        return {"implementation": OURS, "ms": (time.perf_counter() - start) * 1e3}


def cases(device: str, tiny: bool) -> Iterator[Case]:
    def labels(quantity: str, name: str, scan: Scan, which: str = BOTH) -> dict[str, Any]:
        return {"quantity": quantity, "name": name, **asdict(scan), "pass": which}

    run: Callable[[], Any]
    shapes = {"tiny": TINY} if tiny else MAIN | OTHERS
    for name, scan in shapes.items():
        for which in PASSES:
            call_of = functools.partial(scan.call, which=which, device=device)
            run = functools.partial(against_peer, call_of, device)
            warm = warmers(scan, which, device) if which == BOTH else []
            if name in ("ragged", "packed"):  # The peer reuses its choices for the first shape.
                warm = warm[:1]
            yield Case(labels("time", name, scan, which), run, warm, compared=[PEER], limit_s=120)

    for scan in [TINY] if tiny else [replace(LAYER, dtype=dtype) for dtype in DTYPES]:
        run = functools.partial(_errors, scan, 2 if tiny else DRAWS, device)
        yield Case(labels("error", scan.dtype, scan), run, compared=[PEER], limit_s=120)

    scan = TINY if tiny else MAIN["long"]  # It is split in time, and so needs every kernel.
    run = functools.partial(_first_call, scan, device)
    yield Case(labels("first call", "long", scan), run, timed=False, fresh=True, limit_s=120)
