"""Plan a pass once, and from then on only allocate and launch.

A small scan takes the GPU less time than Python needs to choose tiles, gather arguments and have
Triton find the compiled kernel. None of that depends on the values in the tensors. So a launcher
writes its allocations and launches into a `Recording`, once for each `signature` of its inputs,
and every call plays that back. Unlike a CUDA graph, a recording holds no memory and no stream.
"""

import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.devices import on_device
from mamba_kernels._runtime.playback import (
    Launch,
    Playback,
    Slot,
    Starter,
    Step,
    Tensors,
    fill,
    interpret,
    same_kind,
)

ALIGNMENT = 512  # Bytes, as PyTorch's own allocations have.
MOST_RECORDINGS = 4096  # Past this, all are forgotten, and made again as they are needed.

remembered: dict[Hashable, Any] = {}


def play(record: Callable[..., Tensors], tensors: Tensors, *options: Hashable) -> list[Any]:
    """Do what `record(recording, *options)` records for these inputs, and give what it returns."""
    return playback(record, tensors, signature(tensors), options)(tensors)


def playback(record: Callable, tensors: Tensors, described: Hashable, options: tuple) -> Any:
    """The `Playback` for tensors so described, or None if `record` declines by returning that."""
    key = record, options, described
    found = remembered.get(key, key)
    if found is key:
        recording = Recording(tensors)
        with on_device(recording.device):
            results = record(recording, *options)
            found = None if results is None else recording.finish(results)
        if len(remembered) >= MOST_RECORDINGS:
            forget()
        remembered[key] = found
    return found


def forget() -> None:
    remembered.clear()


def signature(tensors: Tensors) -> tuple[Any, ...]:
    """All that a plan may depend on, or a kernel be compiled specially for."""
    return tuple([
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
        for x in tensors
    ])  # fmt: skip


class Recording:
    """New tensors, then Triton launches on them and on the inputs.

    While recording, nothing is launched, and the new tensors are stand-ins without memory. A launch
    takes those and the inputs themselves, nested in tuples at will, but not views of them.
    """

    def __init__(self, inputs: Tensors) -> None:
        # Aliases, so that one tensor passed twice is still two inputs.
        self.inputs: list[Any] = [None if x is None else x.detach() for x in inputs]
        self.device = self.inputs[0].device
        self._tensors = list(self.inputs)
        self._numbers = {id(x): number for number, x in enumerate(self.inputs)}
        self._steps: dict[int, Step] = {}  # By the number of the tensor that each makes.
        self._launches: list[Launch] = []

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._allocate(torch.empty(shape, dtype=dtype, device="meta"))

    def empty_like(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self._allocate(torch.empty_like(x, dtype=dtype, device="meta"))

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.apply(Tensor.zero_, self.empty(*shape, dtype=dtype))

    def contiguous(self, x: Tensor | None) -> Any:
        return x if x is None or x.is_contiguous() else self.apply(Tensor.contiguous, x)

    def apply(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`function(x)`, by PyTorch, in every call and before any launch."""
        return self._add(function(x).detach(), Step(function, self._numbers[id(x)]))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """As `kernel[grid](*arguments, **options)`, with every argument given by position."""
        # Triton 3.9 warns that it will stop fusing multiply-adds unless asked to.
        options["enable_fp_fusion"] = True
        x, y, z = (*grid, 1, 1)[:3]
        self._launches.append(Launch(kernel, (x, y, z), self._slots(arguments), options))

    def finish(self, results: Tensors) -> Playback:
        for x in self.inputs:  # Triton would check this, but not of bare addresses.
            if x is not None and x.device != self.device:
                raise ValueError(f"every tensor must be on {self.device}, got one on {x.device}")
        steps, wanted = list(self._steps.values()), self._numbered(results)
        if self.device.type == "cpu":
            return Playback(steps, partial(interpret, self._launches), wanted)
        kernels = [
            kernel.warmup(*fill(arguments, self._tensors), grid=grid, **options)
            for kernel, grid, arguments, options in self._launches
        ]
        if self.device.type == "meta":  # Enough to see that the kernels compile.
            return Playback(steps, lambda _: None, wanted)
        return self.compiled(kernels, results)

    def compiled(self, kernels: list[Any], results: Tensors) -> Playback:
        """Tensors that only the kernels touch are carved from one allocation, made last."""
        wanted = self._numbered(results)
        exposed = {*wanted, *(source for _, source in self._steps.values())}
        scratch = [n for n, step in self._steps.items() if step.source is None and n not in exposed]
        if "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ:  # Show memory checkers every bound.
            scratch = []
        whole = [n for n in range(len(self._tensors)) if n not in scratch]
        block = [len(self._tensors)] if scratch else []  # A number that no slot has.
        places = {n: place for place, n in enumerate(whole + block + scratch)}
        steps = [
            Step(make, None if source is None else places[source])
            for n, (make, source) in self._steps.items()
            if n not in scratch
        ]
        offsets, size = [], 0
        for n in scratch:
            offsets.append(size)
            size += -(-self._tensors[n].nbytes // ALIGNMENT) * ALIGNMENT
        if scratch:
            steps.append(self._allocation((size,), (1,), torch.uint8))
        start = Starter(self._launches, kernels, places, offsets, self.device.index)
        moved = [None if n is None else places[n] for n in wanted]
        return Playback(steps, start, moved, self.device.index)

    def _numbered(self, tensors: Tensors) -> list[int | None]:
        return [None if x is None else self._numbers[id(x)] for x in tensors]

    def _allocate(self, x: Tensor) -> Tensor:
        return self._add(x, self._allocation(tuple(x.shape), x.stride(), x.dtype))

    def _allocation(self, shape: tuple, strides: tuple, dtype: torch.dtype) -> Step:
        if self.device.type == "cuda":
            # What compiled PyTorch calls. It skips the dispatcher, and so too the filling of new
            # tensors in deterministic mode, which is wasted on those that a kernel overwrites.
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            return Step(partial(allocate, shape, strides, dtype))
        return Step(partial(torch.empty_strided, shape, strides, dtype=dtype, device=self.device))

    def _add(self, stand_in: Tensor, step: Step) -> Tensor:
        number = self._numbers[id(stand_in)] = len(self._tensors)
        self._tensors.append(stand_in)
        self._steps[number] = step
        return stand_in

    def _slots(self, x: Any) -> Any:
        """x with a slot in place of each tensor, so that no recording keeps one alive."""
        if isinstance(x, Tensor):
            return Slot(self._numbers[id(x)])
        return same_kind(x, map(self._slots, x)) if isinstance(x, tuple) else x
