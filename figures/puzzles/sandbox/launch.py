"""What is sent to a worker, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class KernelError(Exception):
    """Something is wrong with a kernel. The message is a whole report, written for its author."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, which would hold none of the kernel."""
        return f"✗ {self}".splitlines()


@dataclass(frozen=True)
class Pointer:
    """A tensor argument: where its elements lie in one of the launch's buffers."""

    name: str
    buffer: int
    start: int  # bytes from the start of the buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # PyTorch's name for it, such as "float32"
    itemsize: int
    read_only: bool

    def data_ptr(self) -> int:
        """With `dtype`, all that Triton's compiler asks of a tensor. It looks at the alignment."""
        return self.start


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]  # by name, with a Pointer for each tensor
    options: dict[str, Any]  # such as num_warps
    buffers: list[np.ndarray]  # bytes; tensors that share a storage share a buffer
    cpu_seconds: float  # for one interpreted program, before its loop is taken to be endless


@dataclass
class Outcome:
    buffers: list[np.ndarray] | None = None  # as the kernel left them, if it ran to its end
    faults: list[str] = field(default_factory=list)
    printed: str = ""


def map_arguments(arguments: dict[str, Any], change: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Replaces each value with `change(name, value)`, looking inside tuples as Triton does."""

    def visit(name: str, value: Any) -> Any:
        if not isinstance(value, tuple):
            return change(name, value)
        items = [visit(f"{name}[{index}]", item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)

    return {name: visit(name, value) for name, value in arguments.items()}


def map_pointers(launch: Launch, change: Callable[[Pointer], Any]) -> dict[str, Any]:
    """The launch's arguments, with `change(pointer)` for each tensor."""
    return map_arguments(
        launch.arguments, lambda _, value: change(value) if isinstance(value, Pointer) else value
    )
