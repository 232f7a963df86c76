"""Plays a `Recording` back: allocates its tensors, and starts its kernels."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mamba_kernels._runtime import private
from mamba_kernels._runtime.plans import Tensors
from mamba_kernels._runtime.schema import picker


class Slot(NamedTuple):
    """Stands for a tensor in a launch's arguments."""

    number: int


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Step(NamedTuple):
    """Makes the next tensor, from nothing or from an earlier one."""

    make: Callable[..., Tensor]
    source: int | None = None


class Playback(NamedTuple):
    """Call it on inputs with the signature that was recorded. Its tensors come after those."""

    steps: list[Step]
    start: Callable[[list[Any]], None]
    results: list[int | None]
    finishes: list[tuple[int, Callable[[Tensor], Tensor]]]  # For the results at these places.
    gpu: int | None

    def __call__(self, inputs: Tensors, /) -> list[Any]:
        steps, start, results, finishes, gpu = self
        if gpu is not None and gpu != private.current_gpu():
            with torch.cuda.device(gpu):
                return self(inputs)
        tensors = list(inputs)
        for make, source in steps:
            tensors.append(make() if source is None else make(tensors[source]))
        start(tensors)
        found: list[Any] = [None if number is None else tensors[number] for number in results]
        for place, finish in finishes:
            found[place] = finish(found[place])
        return found


class Starter:
    """Starts compiled kernels on bare addresses, which Triton takes without inspecting them.

    A call's values are its tensors' addresses; then those at `offsets` into the last tensor; then
    constants, and the tuples that hold addresses, which are picked from earlier values.
    """

    def __init__(
        self,
        launches: list[Launch],
        kernels: list[Any],
        places: dict[int, int],
        offsets: list[int],
        gpu: int,
    ) -> None:
        """`places` says where each slot's address is among the values."""
        self._places, self._offsets, self._gpu = places, offsets, gpu
        self._rest: list[Any] = []
        self._tuples: list[tuple[int, Callable[[list[Any]], Any]]] = []
        self._launches = [
            (private.bare_launch(kernel, launch.grid), self._place(launch.arguments))
            for kernel, launch in zip(kernels, launches, strict=True)
        ]

    def _place(self, x: Any) -> int:
        if isinstance(x, Slot):
            return self._places[x.number]
        parts = [self._place(part) for part in x] if _holds_slot(x) else []
        place = len(self._places) + len(self._rest)
        self._rest.append(x)
        if parts:
            self._tuples.append((place, picker(parts)))
        return place

    def __call__(self, tensors: list[Any]) -> None:
        values: list[Any] = [None if x is None else x.data_ptr() for x in tensors]
        block = values[-1]
        for offset in self._offsets:
            values.append(block + offset)
        values += self._rest
        for place, pick in self._tuples:
            values[place] = pick(values)
        stream = private.current_stream(self._gpu)
        for launch, place in self._launches:
            launch(stream, values[place])


def fill(x: Any, tensors: list[Any]) -> Any:
    """x with a tensor in place of each slot."""
    if isinstance(x, Slot):
        return tensors[x.number]
    return same_kind(x, [fill(part, tensors) for part in x]) if isinstance(x, tuple) else x


def same_kind(old: Any, parts: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `parts`, with the field names of the old one if it had any."""
    return getattr(old, "_make", tuple)(parts)


def _holds_slot(x: Any) -> bool:
    return isinstance(x, Slot) or (isinstance(x, tuple) and any(map(_holds_slot, x)))
