"""A contract on one route and device, and what the contract tests do with it."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from contracts import CONTRACTS, Contract
from mamba_kernels._runtime import devices, plans
from reference import (
    TOLERANCE,
    _random_gradient,
    assert_all_close,
    in_float64,
    is_differentiable,
    map_tensors,
)

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "save"), reason="this PyTorch has no TorchScript"
)


@contextmanager
def taking_kernels(wanted):
    """Only a GPU takes the kernels by itself. This makes either choice on any device."""
    plans.forget()
    with mock.patch.object(devices, "prefers_kernels", lambda device: wanted):
        yield
    plans.forget()


def subjects(*, methods=True, samples=False, quick=False):
    """Parametrises `subject` over the operators' routes, and named methods, and samples.

    The interpreter is slow, so kernels run under `-m slow`, but for a `quick` test's first sample.
    """
    rows = []
    for name, contract in CONTRACTS.items():
        if not (methods or contract.has_kernels):
            continue
        for index, sample in enumerate(list(contract.samples)[: None if samples else 1]):
            label = f"{name}-{sample}" if samples else name
            rows.append(pytest.param((name, sample, False), id=f"{label}-pytorch"))
            if contract.has_kernels:
                marks = [pytest.mark.triton] + [pytest.mark.slow] * (index > 0 or not quick)
                rows.append(pytest.param((name, sample, True), id=f"{label}-kernel", marks=marks))
    return pytest.mark.parametrize("subject", rows, indirect=True)


def several(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if is_differentiable(x)}


class Subject:
    def __init__(self, name, sample, kernels, device):
        self.contract, self.kernels, self.device = CONTRACTS[name], kernels, device
        self._sample = self.contract.samples[sample]
        self.interpreted = kernels and device.type == "cpu"

    def sample(self, L=5, *, batch=1, dim=4, dtype=torch.float32):
        return map_tensors(lambda x: x.to(self.device), self._sample(batch, dim, L, dtype))

    def call(self, **arguments):
        """The operator as a pure function, which gives a tuple."""
        if (name := self.contract.mutates) is None:
            return several(self.contract.function(**arguments))
        arguments[name] = arguments[name].clone()
        return *several(self.contract.function(**arguments)), arguments[name]

    def loop(self, **arguments):
        return several(self.contract.loop(**arguments))

    def assert_close(self, actual, expected, floor=0.0):
        actual, expected = (dict(enumerate(several(x))) for x in (actual, expected))
        assert_all_close(actual, expected, floor=max(floor, self.contract.floor))

    def assert_right(self, experiment, arguments, floor=0.0):
        """`experiment(function, arguments)` gives the same tensors as with the loop in float64."""
        expected = experiment(self.loop, map_tensors(in_float64, arguments))
        self.assert_close(experiment(self.call, arguments), expected, floor)

    def assert_trains(self, arguments, function=None):
        """The results and every gradient, of the operator or of a function that stands for it."""
        actual = train(function or self.call, arguments)
        # A gradient is rounded up to three times in the narrowest of the inputs' dtypes.
        narrowest = max(TOLERANCE[x.dtype] for x in tensors_of(arguments).values())
        floor = 2 * narrowest if narrowest > 1e-5 else 0.0
        self.assert_close(actual, train(self.loop, map_tensors(in_float64, arguments)), floor)
        return actual


def train(function, arguments):
    """The results, and then every gradient for seeded gradients of the results."""
    leaves = map_tensors(lambda x: x.detach().requires_grad_(), tensors_of(arguments))
    results = function(**arguments | leaves)
    generator = torch.Generator().manual_seed(1)
    weights = [_random_gradient(x, generator) for x in results]
    # A result may depend on nothing, as the last state of no steps does.
    live, weights = zip(
        *[x for x in zip(results, weights, strict=True) if x[0].requires_grad], strict=True
    )
    gradients = torch.autograd.grad(live, list(leaves.values()), weights, materialize_grads=True)
    return [x.detach() for x in (*results, *gradients)]


def assert_trains_like(function, loop, arguments):
    """`Subject.assert_trains`, for a function with no contract of its own."""
    contract = Contract(function, loop, {"": None}, ())
    with mock.patch.dict(CONTRACTS, own=contract):
        return Subject("own", "", False, torch.device("cpu")).assert_trains(arguments)


def loss(results):
    return sum((x * x.conj()).real.sum() for x in results)


def free_sizes(subject):
    """`dynamic_shapes` for a sample's tensors: the axes that grow with L."""
    short, long, L = subject.sample(5), subject.sample(7), torch.export.Dim("L", min=2)
    return tuple(
        {axis: L for axis, size in enumerate(x.shape) if size != long[name].shape[axis]}
        for name, x in tensors_of(short).items()
    )


class AsModule(torch.nn.Module):
    """Takes a sample's tensors by position, and keeps its other arguments."""

    def __init__(self, subject, arguments):
        super().__init__()
        self.call, self.names = subject.call, list(tensors_of(arguments))
        self.options = {name: x for name, x in arguments.items() if name not in self.names}

    def forward(self, *tensors):
        return self.call(**dict(zip(self.names, tensors, strict=True)), **self.options)
