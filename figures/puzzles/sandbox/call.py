"""One call of a kernel on some tensors, as the notebook sees it."""

import inspect
import math
from collections.abc import Collection
from typing import Any

import torch

from .launch import Launch, Outcome, Pointer, map_arguments
from .transport import is_kernel, pack
from .worker import Worker

MOST_PROGRAMS = 4096
MOST_BYTES = 16 * 2**20
PROGRAM_CPU_SECONDS = 10.0  # not the clock's seconds, so a busy machine gives the same verdict
ALIGNMENT = 16  # bytes; Triton compiles differently for a pointer that is a multiple of this

COMPILER, INTERPRETER, GPU = Worker("compiler"), Worker("interpreter"), Worker("gpu")


class Call:
    """Works on copies. The tensors change only when `keep` is called."""

    def __init__(
        self,
        kernel: Any,
        grid: Any,
        arguments: dict[str, Any],
        options: dict[str, Any] | None = None,
        read_only: Collection[str] = (),
    ) -> None:
        tensors: dict[str, Any] = {}
        map_arguments(arguments, tensors.setdefault)
        tensors = {name: x for name, x in tensors.items() if isinstance(x, torch.Tensor)}
        self.devices = {x.device for x in tensors.values()}
        self.spans, pointers = _lay_out(tensors, read_only)
        if (size := sum(span.numel() for span in self.spans)) > MOST_BYTES:
            raise ValueError(
                f"tensors: expected at most {MOST_BYTES:,d} bytes in a checked launch, "
                f"got {size:,d}"
            )
        self.launch = Launch(
            kernel,
            _checked_grid(grid(arguments) if callable(grid) else grid),
            map_arguments(arguments, pointers.get),
            options or {},
            [span.cpu().numpy().copy() for span in self.spans],
            PROGRAM_CPU_SECONDS,
        )
        self.packed = pack(self.launch)

    def rehearse(self) -> Outcome:
        """Compiles the kernel, and runs it on the CPU with every access checked."""
        INTERPRETER.start()  # so that the two import Triton side by side
        compiled = COMPILER.ask(self.packed)
        return compiled if compiled.faults else INTERPRETER.ask(self.packed)

    def run_on_gpu(self) -> Outcome:
        outcome = GPU.ask(self.packed)
        if outcome.faults:
            GPU.stop()  # its CUDA context may be beyond use
        return outcome

    def keep(self, outcome: Outcome) -> None:
        """Gives the tensors what the kernel wrote."""
        assert outcome.buffers is not None
        for span, buffer in zip(self.spans, outcome.buffers, strict=True):
            span.copy_(torch.from_numpy(buffer))


def signature_of(kernel: Any) -> inspect.Signature:
    if not is_kernel(kernel):
        raise TypeError(
            f"kernel: expected a function with @triton.jit above it, got a plain "
            f"{type(kernel).__name__}"
        )
    return inspect.signature(kernel.fn)


def _checked_grid(grid: Any) -> tuple[int, ...]:
    if not (
        isinstance(grid, tuple | list)
        and 1 <= len(grid) <= 3
        and all(isinstance(size, int) and size >= 0 for size in grid)
    ):
        raise ValueError(f"grid: expected one to three counts, such as (3,), got {grid!r}")
    if math.prod(grid) > MOST_PROGRAMS:
        raise ValueError(
            f"grid: expected at most {MOST_PROGRAMS:,d} programs in a checked launch, got {grid}"
        )
    return tuple(grid)


def _lay_out(
    tensors: dict[str, torch.Tensor], read_only: Collection[str]
) -> tuple[list[torch.Tensor], dict[str, Pointer]]:
    """The bytes of each storage that the tensors reach, and where each tensor lies in those."""
    by_storage: dict[Any, dict[str, torch.Tensor]] = {}
    for name, x in tensors.items():
        by_storage.setdefault((x.device, x.untyped_storage().data_ptr()), {})[name] = x

    spans, pointers = [], {}
    for buffer, views in enumerate(by_storage.values()):
        starts, ends = zip(*map(_byte_range, views.values()), strict=True)
        first = min(starts) // ALIGNMENT * ALIGNMENT
        for (name, x), start in zip(views.items(), starts, strict=True):
            dtype = str(x.dtype).removeprefix("torch.")
            layout = (buffer, start - first, tuple(x.shape), x.stride())
            pointers[name] = Pointer(name, *layout, dtype, x.itemsize, name in read_only)
        everything = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        spans.append(everything[first : max(ends)])
    return spans, pointers


def _byte_range(x: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    start = int(x.storage_offset())
    return start * x.itemsize, (start + (last + 1 if x.numel() else 0)) * x.itemsize
