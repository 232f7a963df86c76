"""Runs the real launchers for a card that is not there: each launch compiles, and nothing runs.

In a test, `compile_for(card, launches)` calls the module-level function `launches` in a fresh
process, without TRITON_INTERPRET. That function calls launchers on tensors with device="meta",
which take no memory at any size. Operators answer meta tensors from their fake implementations,
so call the launcher beneath them.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock


class Card(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may use


CARDS = {
    "sm_75": Card("cuda", 75, 32, 40, 64 * 1024),  # T4
    "sm_80": Card("cuda", 80, 32, 108, 163 * 1024),  # A100
    "sm_90": Card("cuda", 90, 32, 132, 227 * 1024),  # H100
    "gfx942": Card("hip", "gfx942", 64, 304, 64 * 1024),  # MI300X
}


@contextlib.contextmanager
def pretend(card):
    """Yields a list, which gains each distinct kernel that is launched, compiled for `card`."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from mamba_kernels._runtime import devices

    stand_in = mock.Mock()
    stand_in.get_current_device.return_value = card  # Triton keeps its kernels by device.
    stand_in.get_current_target.return_value = GPUTarget(card.backend, card.arch, card.warp_size)
    kernels, run = [], JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel not in kernels:
            kernels.append(kernel)
        return kernel

    with (
        mock.patch.object(type(driver), "active", stand_in),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(devices, "_multiprocessor_count", lambda _: card.multiprocessors),
    ):
        yield kernels


def compile_for(card_name, launches):
    """Returns [(kernel's name, bytes of shared memory)], one for each distinct compilation."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, card_name, launches.__module__, launches.__name__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [tuple(kernel) for kernel in json.loads(result.stdout.splitlines()[-1])]


if __name__ == "__main__":
    card_name, module, function = sys.argv[1:]
    with pretend(CARDS[card_name]) as compiled:
        getattr(importlib.import_module(module), function)()
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compiled]))
