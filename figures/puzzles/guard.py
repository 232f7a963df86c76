"""Launches any kernel so that a mistake in it gets a report, and harms nothing."""

from typing import Any

from .sandbox.call import Call, signature_of
from .sandbox.launch import KernelError

__all__ = ["KernelError", "guarded"]

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")


class guarded:
    """`guarded(kernel)[grid](...)` does what `kernel[grid](...)` does, if that is safe.

    The kernel runs in other processes: first interpreted, with every access checked, and then, if
    its tensors are on a GPU, compiled. If it cannot be compiled, goes out of bounds, races, stores
    an undefined value or never ends, this raises `KernelError` and leaves the tensors as they were.
    It is slow, and so it refuses large launches.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.signature = kernel, signature_of(kernel)

    def __getitem__(self, grid: Any) -> Any:
        return lambda *args, **named: self._launch(grid, args, named)

    def _launch(self, grid: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        options = {
            name: named.pop(name)
            for name in LAUNCH_OPTIONS
            if name in named and name not in self.signature.parameters
        }
        bound = self.signature.bind(*args, **named)
        bound.apply_defaults()
        call = Call(self.kernel, grid, bound.arguments, options)
        if len(call.devices) > 1:
            devices = " and ".join(sorted(map(str, call.devices)))
            raise ValueError(f"tensors: expected all on one device, got {devices}")

        outcome = call.rehearse()
        print(outcome.printed, end="")
        if not outcome.faults and any(device.type == "cuda" for device in call.devices):
            outcome = call.run_on_gpu()
        if outcome.faults:
            raise KernelError(
                "\n\n".join([f"{self.kernel.fn.__name__} was stopped.", *outcome.faults])
            )
        call.keep(outcome)
