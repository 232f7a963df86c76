"""Imports the package with each private name missing in turn, and prints those that it survives.

A name is put back after the import, as PyTorch itself needs most of them.
"""

import importlib
import os
import pkgutil
import sys
import traceback

import torch
import torch._dynamo


def exercise():
    from contracts import CONTRACTS
    from mamba_kernels._runtime import private
    from subjects import Subject, loss, taking_kernels, tensors_of

    def derivatives(function, arguments):
        tensors = tensors_of(arguments)
        gradients = torch.func.grad(lambda x: loss(function(**arguments | x)))(tensors)
        tangents = torch.func.jvp(lambda x: function(**arguments | x), (tensors,), (tensors,))[1]
        return *gradients.values(), *tangents

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for name, contract in CONTRACTS.items():
        kernels = device.type == "cuda" or name == "scan"  # The interpreter is slow.
        if contract.has_kernels:
            subject = Subject(name, next(iter(contract.samples)), kernels, device)
            with taking_kernels(kernels):
                for _ in range(2):
                    subject.assert_trains(subject.sample(3))
                subject.assert_right(derivatives, subject.sample(3))
    private.launch_settings()


def without(name):
    module, _, path = name.partition(":")
    parent, _, last = path.rpartition(".")
    owner = (
        pkgutil.resolve_name(f"{module}:{parent}") if parent else importlib.import_module(module)
    )
    value = getattr(owner, last)
    delattr(owner, last)
    from mamba_kernels._runtime import private

    private.launch_settings()
    setattr(owner, last, value)
    assert name in private.NAMES
    exercise()


if __name__ == "__main__":
    import triton.compiler  # noqa: F401

    for name in sys.argv[1:]:
        if (child := os.fork()) == 0:
            try:
                without(name)
                print(name, flush=True)
            except Exception:
                traceback.print_exc()
            os._exit(0)
        os.waitpid(child, 0)
