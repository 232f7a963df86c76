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

from mamba_kernels._runtime import devices, private
from mamba_kernels._runtime.plans import Tensors, plan_for
from mamba_kernels._runtime.playback import Launch, Playback, Slot, Starter, Step, fill, same_kind
from mamba_kernels._runtime.sizes import ceil_div

ALIGNMENT = 512  # Bytes, as PyTorch's own allocations have.
MOST_STAGES = 5


def play(record: Callable[..., Tensors], tensors: Tensors, *options: Hashable) -> Tensors:
    """Do what `record(recording, *options)` records for these inputs, and give what it returns."""
    return plan_for(_plan, tensors, (record, *options))(tensors)


def _plan(tensors: Tensors, options: tuple) -> Any:
    return record_pass(lambda recording: options[0](recording, *options[1:]), tensors)


def record_pass(
    record: Callable[["Recording"], Tensors | None], tensors: Tensors
) -> Playback | None:
    """None if `record` declines by returning that.

    Each stage of a loop's pipeline takes shared memory, and only the compiler knows how much.
    So a pass that does not fit the card is recorded again, with fewer.
    """
    for most_stages in range(MOST_STAGES, 0, -1):
        recording = Recording(tensors, most_stages)
        with devices.on_device(recording.device):
            if (results := record(recording)) is None:
                return None
            if playback := recording.finish(results):
                return playback
    raise RuntimeError(
        f"a kernel needs more than the {recording.card.shared_bytes} bytes of shared memory "
        f"that {recording.device} has"
    )


class Recording:
    """New tensors, then Triton launches on them and on the inputs.

    While recording, nothing is launched, and the new tensors are stand-ins without memory. A launch
    takes those and the inputs themselves, nested in tuples at will, but not views of them.
    """

    def __init__(self, inputs: Tensors, most_stages: int = MOST_STAGES) -> None:
        # Aliases, so that one tensor passed twice is still two inputs.
        self.inputs: list[Any] = [None if x is None else x.detach() for x in inputs]
        self.device = self.inputs[0].device
        self.card, self.most_stages = devices.card(self.device), most_stages
        self._finishes: dict[int, Callable[[Tensor], Tensor]] = {}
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

    def afterwards(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Return this as a result, to give `function(x)` once the kernels have been launched."""
        self._finishes[id(x)] = function
        return x

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """As `kernel[grid](*arguments, **options)`, with every argument given by position."""
        # Triton 3.9 warns that it will stop fusing multiply-adds unless asked to.
        options["enable_fp_fusion"] = True
        if self.card.is_amd or not options.get("maxnreg"):
            options.pop("maxnreg", None)
        x, y, z = (*grid, 1, 1)[:3]
        self._launches.append(Launch(kernel, (x, y, z), self._slots(arguments), options))

    def finish(self, results: Tensors) -> Playback | None:
        """None if a kernel does not fit the card's shared memory."""
        for x in self.inputs:  # Triton would check this, but not of bare addresses.
            if x is not None and x.device != self.device:
                raise ValueError(f"every tensor must be on {self.device}, got one on {x.device}")
        kernels = []
        for kernel, grid, arguments, options in self._launches:
            filled = fill(arguments, self._tensors)
            kernels.append(private.compile_kernel(kernel, grid, filled, options))
            if private.shared_bytes(kernels[-1]) > self.card.shared_bytes:
                return None
        steps, start = list(self._steps.values()), self._plain_start()
        wanted = [None if x is None else self._numbers[id(x)] for x in results]
        gpu = self.device.index if self.device.type == "cuda" else None
        if gpu is not None and all(kernels) and private.launch_settings():
            steps, start, wanted = self.on_addresses(kernels, wanted)
        finishes = [(i, f) for i, x in enumerate(results) if (f := self._finishes.get(id(x)))]
        return Playback(steps, start, wanted, finishes, gpu)

    def _plain_start(self) -> Callable[[list[Any]], None]:
        """Triton's usual way in, and the only one to its interpreter."""
        launches = self._launches  # Not `self`, which would keep the inputs alive.

        def start(tensors: list[Any]) -> None:
            for kernel, grid, arguments, options in launches:
                kernel[grid](*fill(arguments, tensors), **options)

        return start

    def on_addresses(self, kernels: list[Any], wanted: list[Any]) -> tuple[list, Starter, list]:
        """Tensors that only the kernels touch are carved from one allocation, made last."""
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
            size += ceil_div(self._tensors[n].nbytes, ALIGNMENT) * ALIGNMENT
        if scratch:
            steps.append(self._allocation((size,), (1,), torch.uint8))
        start = Starter(self._launches, kernels, places, offsets, self.device.index)
        return steps, start, [None if n is None else places[n] for n in wanted]

    def _allocate(self, x: Tensor) -> Tensor:
        return self._add(x, self._allocation(tuple(x.shape), x.stride(), x.dtype))

    def _allocation(self, shape: tuple, strides: tuple, dtype: torch.dtype) -> Step:
        if self.device.type == "cuda" and private.empty_on_gpu:
            # It skips the dispatcher, and so too the filling of new tensors in deterministic mode,
            # which is wasted on those that a kernel overwrites.
            return Step(partial(private.empty_on_gpu, shape, strides, dtype))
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
