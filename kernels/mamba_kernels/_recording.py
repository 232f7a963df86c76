"""Plan a pass once, and from then on only allocate and launch.

A small scan takes the GPU less time than Python needs to choose tiles, gather arguments and have
Triton find the compiled kernel. None of that depends on the values in the tensors. So a launcher
writes its allocations and launches into a `Recording`, once for each `signature` of its inputs,
and every call plays that back. Unlike a CUDA graph, a recording holds no memory and no stream.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba_kernels._devices import on_device

MOST_RECORDINGS = 4096  # Past this, all are forgotten, and made again as they are needed.

Tensors = Sequence[Tensor | None]
_playbacks: dict[Hashable, Any] = {}


def play(record: Callable[..., Tensors], tensors: Tensors, *options: Hashable) -> list[Any]:
    """Do what `record(recording, *options)` records for these inputs, and give what it returns."""
    return playback(record, tensors, signature(tensors), options)(tensors)


def playback(record: Callable, tensors: Tensors, described: Hashable, options: tuple) -> Any:
    """The `Playback` for tensors so described, or None if `record` declines by returning that."""
    key = record, options, described
    found = _playbacks.get(key, key)
    if found is key:
        recording = Recording(tensors)
        with on_device(recording.device):
            results = record(recording, *options)
            found = None if results is None else recording.finish(results)
        if len(_playbacks) >= MOST_RECORDINGS:
            forget()
        _playbacks[key] = found
    return found


def forget() -> None:
    _playbacks.clear()


def signature(tensors: Tensors) -> tuple[Any, ...]:
    """All that a plan may depend on, or a kernel be compiled specially for."""
    return tuple([
        None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16)
        for x in tensors
    ])  # fmt: skip


class _Slot(NamedTuple):
    """Stands for a tensor in a launch's arguments."""

    number: int


class _Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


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
        self._makers: list[Callable[[list[Any]], Tensor]] = []
        self._launches: list[_Launch] = []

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
        number = self._slots(x).number
        return self._add(function(x).detach(), lambda tensors: function(tensors[number]))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """As `kernel[grid](*arguments, **options)`, with every argument given by position."""
        # Triton 3.9 warns that it will stop fusing multiply-adds unless asked to.
        options["enable_fp_fusion"] = True
        x, y, z = (*grid, 1, 1)[:3]
        self._launches.append(_Launch(kernel, (x, y, z), self._slots(arguments), options))

    def finish(self, results: Tensors) -> "Playback":
        slots = [None if x is None else self._slots(x).number for x in results]
        if self.device.type == "cpu":
            return Playback(self._makers, slots, functools.partial(_interpret, self._launches))
        kernels = [
            kernel.warmup(*_fill(arguments, self._tensors), grid=grid, **options)
            for kernel, grid, arguments, options in self._launches
        ]
        if self.device.type == "meta":  # Enough to see that the kernels compile.
            return Playback(self._makers, slots, lambda _: None)
        start = _Starter(self._launches, kernels, len(self._tensors), self.device.index)
        return Playback(self._makers, slots, start, self.device.index)

    def _allocate(self, stand_in: Tensor) -> Tensor:
        shape, strides, dtype = tuple(stand_in.shape), stand_in.stride(), stand_in.dtype
        if self.device.type == "cuda":
            # What compiled PyTorch calls. It skips the dispatcher, and so too the filling of new
            # tensors in deterministic mode, which is wasted on those that a kernel overwrites.
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            return self._add(stand_in, lambda _: allocate(shape, strides, dtype))
        like = {"dtype": dtype, "device": self.device}
        return self._add(stand_in, lambda _: torch.empty_strided(shape, strides, **like))

    def _add(self, stand_in: Tensor, maker: Callable[[list[Any]], Tensor]) -> Tensor:
        self._numbers[id(stand_in)] = len(self._tensors)
        self._tensors.append(stand_in)
        self._makers.append(maker)
        return stand_in

    def _slots(self, x: Any) -> Any:
        """x with a slot in place of each tensor, so that no recording keeps one alive."""
        if isinstance(x, Tensor):
            return _Slot(self._numbers[id(x)])
        return _same_kind(x, map(self._slots, x)) if isinstance(x, tuple) else x


class Playback(NamedTuple):
    """Call it on tensors with the signature that was recorded."""

    makers: list[Callable[[list[Any]], Tensor]]
    results: list[int | None]
    start: Callable[[list[Any]], None]
    gpu: int | None = None

    def __call__(self, inputs: Tensors) -> list[Any]:
        makers, results, start, gpu = self
        if gpu is not None and gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return self(inputs)
        tensors = list(inputs)
        for make in makers:
            tensors.append(make(tensors))
        start(tensors)
        return [None if number is None else tensors[number] for number in results]


class _Starter:
    """Starts compiled kernels on bare addresses, which Triton takes without inspecting them."""

    def __init__(self, launches: list[_Launch], kernels: list[Any], tensors: int, gpu: int) -> None:
        import triton

        self._settings, self._gpu, self._tensors = triton.knobs.runtime, gpu, tensors
        # A call's values are its tensors' addresses, then these: constants, and room for each
        # tuple that holds an address. Those are picked from earlier values, innermost first.
        self._rest: list[Any] = []
        self._tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []
        # Reading `run` loads the kernel, so it must come before `function`.
        self._kernels = [
            (kernel, launch.grid, kernel.run, kernel.function, self._place(launch.arguments))
            for kernel, launch in zip(kernels, launches, strict=True)
        ]

    def _place(self, x: Any) -> int:
        """Where x will be among a call's values."""
        if isinstance(x, _Slot):
            return x.number
        parts = [self._place(part) for part in x] if _holds_tensor(x) else []
        place = self._tensors + len(self._rest)
        self._rest.append(x)
        if parts:  # Given one index, itemgetter makes no tuple.
            pick = itemgetter(*parts) if len(parts) > 1 else lambda values: (values[parts[0]],)
            self._tuples.append((place, pick))
        return place

    def __call__(self, tensors: list[Any]) -> None:
        values: list[Any] = [None if x is None else x.data_ptr() for x in tensors] + self._rest
        for place, pick in self._tuples:
            values[place] = pick(values)
        stream = torch._C._cuda_getCurrentRawStream(self._gpu)
        hook = self._settings.launch_enter_hook
        watched = getattr(hook, "calls", hook)  # By a profiler, which Triton's own way informs.
        for kernel, grid, run, function, place in self._kernels:
            if watched:
                kernel[grid](*values[place])
            else:
                metadata = kernel.packed_metadata
                run(*grid, stream, function, metadata, None, None, None, *values[place])


def _interpret(launches: list[_Launch], tensors: list[Any]) -> None:
    for kernel, grid, arguments, options in launches:
        kernel[grid](*_fill(arguments, tensors), **options)


def _fill(x: Any, tensors: list[Any]) -> Any:
    if isinstance(x, _Slot):
        return tensors[x.number]
    return _same_kind(x, [_fill(part, tensors) for part in x]) if isinstance(x, tuple) else x


def _holds_tensor(x: Any) -> bool:
    return isinstance(x, _Slot) or (isinstance(x, tuple) and any(map(_holds_tensor, x)))


def _same_kind(old: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `parts`, with the field names of the old one if it had any."""
    return getattr(old, "_make", tuple)(parts)
