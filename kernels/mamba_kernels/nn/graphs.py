"""Replaying one step of decoding as a CUDA graph, without disturbing other threads.

`torch.cuda.graph` waits for the whole device, which breaks another thread's capture, and while it
captures, no thread can draw random numbers. So the graph is captured through CUDA's own bindings,
which PyTorch installs on Linux. Without them, PyTorch captures it if no other thread exists.
"""

import collections
import contextlib
import importlib
import importlib.util
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mamba_kernels._runtime.private import has_hooks

Step = Callable[[Tensor], Tensor]  # tokens (batch,) -> logits (batch, vocab_size)

LEAST_REPLAYS = 16  # Capturing a graph costs as much as several steps.
# Where the modules are defined whose `forward` does nothing but launch the same kernels each time.
_STEADY = ("torch.nn.modules.", "mamba_kernels.", "peft.tuners.lora.layer")


class _Workshop(NamedTuple):
    """A stream to capture on, and memory that no other work is given. Lent to one graph at once."""

    stream: torch.cuda.Stream
    memory: Any


# Kept for good, because cuBLAS keeps a workspace for every stream that it has seen.
_idle: dict[torch.device, list[_Workshop]] = collections.defaultdict(list)


def is_replayable(model: nn.Module) -> bool:
    """Whether nothing could tell that a replay calls no module, and no step draws at random."""
    return all(
        _is_steady(type(module).forward)
        and _is_steady(type(module).__call__)
        and not has_hooks(module)
        and not (module.training and "Dropout" in type(module).__name__)
        for module in model.modules()
    )


def _is_steady(method: object) -> bool:
    return str(getattr(method, "__module__", "")).startswith(_STEADY)


@contextlib.contextmanager
def replayed(step: Step, model: nn.Module, device: torch.device, steps: int) -> Iterator[Step]:
    """`step`, or where that is safe and worth it for so many `steps`, its replay.

    The step must keep its state in place. Each replay overwrites the logits of the one before.
    """
    if device.type != "cuda" or steps <= LEAST_REPLAYS or not is_replayable(model):
        yield step
        return
    with torch.cuda.device(device), contextlib.ExitStack() as cleanup:
        yield _Replayed(step, cleanup)


class _Replayed:
    """Runs a step once, which compiles its kernels, and from then on replays it."""

    def __init__(self, step: Step, cleanup: contextlib.ExitStack) -> None:
        self.step, self.cleanup = step, cleanup
        self.tokens: Tensor | None = None
        self.replay: Callable[[], object] | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self.tokens is None:
            logits, self.tokens = self.step(tokens), tokens.clone()
            self.replay = self._capture(self.tokens)  # It runs nothing, so the state stays.
            return logits
        if self.replay is None:
            return self.step(tokens)
        self.tokens.copy_(tokens)
        self.replay()
        return self.logits

    def _capture(self, tokens: Tensor) -> Callable[[], object] | None:
        def work() -> None:
            self.logits = self.step(tokens)

        if torch.version.cuda and _has_bindings():
            try:
                return _capture_with_cuda(work, tokens.device, self.cleanup)
            except RuntimeError as error:  # Such as another thread's wait for the whole device.
                warnings.warn(f"decoding goes on without a CUDA graph: {error}", stacklevel=2)
                return None
        if threading.active_count() > 1:
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_borrow(tokens.device, self.cleanup).stream):
            work()
        return graph.replay


def _has_bindings() -> bool:
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def _borrow(device: torch.device, cleanup: contextlib.ExitStack) -> _Workshop:
    try:
        workshop = _idle[device].pop()
    except IndexError:
        # PyTorch hands out a few streams in turn. Those of high priority are seldom another's too.
        workshop = _Workshop(torch.cuda.Stream(device, priority=-1), torch.cuda.MemPool())
    cleanup.callback(_idle[device].append, workshop)
    cleanup.callback(torch.cuda.current_stream(device).synchronize)  # The last replay has ended.
    return workshop


def _capture_with_cuda(
    work: Callable[[], None], device: torch.device, cleanup: contextlib.ExitStack
) -> Callable[[], object]:
    cuda = importlib.import_module("cuda.bindings.driver")
    stream, memory = _borrow(device, cleanup)
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(memory):
        _checked(cuda.cuStreamBeginCapture(stream.cuda_stream, mode))
        try:
            work()
        finally:
            ended = cuda.cuStreamEndCapture(stream.cuda_stream)
    graph = _checked(ended)
    cleanup.callback(cuda.cuGraphDestroy, graph)
    runnable = _checked(cuda.cuGraphInstantiate(graph, 0))
    cleanup.callback(cuda.cuGraphExecDestroy, runnable)
    ours = torch.cuda.current_stream(device).cuda_stream
    return lambda: _checked(cuda.cuGraphLaunch(runnable, ours))


def _checked(answer: tuple) -> Any:
    """The bindings return a status, and then any result."""
    if int(answer[0]):
        raise RuntimeError(f"CUDA answered {answer[0].name}")
    return answer[-1]
