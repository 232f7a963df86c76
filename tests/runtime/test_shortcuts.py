"""Plain eager calls go round the dispatcher. They must behave as if they had not."""

import concurrent.futures
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from mamba_kernels import scan, selective_scan
from reference import assert_all_close, assert_matches_reference, draw

pytestmark = pytest.mark.triton


def selective(x, y, method):
    A, B = x[0, :, :2].neg(), y[:, :2].sin()
    return selective_scan(x, y, A, B, B.cos(), method=method)


def first_order(x, y, method):
    return scan(x, y, method=method)


both_scans = pytest.mark.parametrize("function", [selective, first_order])


@pytest.fixture
def pair(device):
    return [torch.rand(1, 3, 4, device=device, requires_grad=True) for _ in range(2)]


def assert_as_sequential(experiment):
    """`experiment(method)` gives some tensors."""
    assert_all_close(*(dict(enumerate(experiment(method))) for method in ("triton", "sequential")))


def test_a_second_call_sees_its_own_values(device):
    for seed in range(2):
        arguments = draw(1, 2, 2, 3, device=device, seed=seed)
        arguments["A"] = arguments["A"].T.contiguous().T  # Copied in each call.
        assert_matches_reference(arguments, "triton")


def test_bad_arguments_still_raise_after_good_ones(device):
    arguments = draw(1, 2, 2, 3, device=device)
    selective_scan(**arguments, method="triton")
    for name, bad, error in [
        ("z", arguments["z"][..., :2], ValueError),
        ("D", arguments["D"].int(), TypeError),
        ("A", arguments["A"].to("meta"), ValueError),
        ("delta", None, TypeError),
        ("u", None, TypeError),
        ("B", [1.0], TypeError),
    ]:
        with pytest.raises(error, match=f"^{name} must"):
            selective_scan(**arguments | {name: bad}, method="triton")


def test_a_weight_freed_before_the_backward_is_an_error(device):
    arguments = draw(1, 2, 2, 3, device=device)
    D = arguments["D"].requires_grad_()
    out = selective_scan(**arguments, method="triton")
    D.data = D.new_empty(0)  # As sharding does, without autograd's knowledge.
    with pytest.raises(ValueError, match="D must have shape"):
        out.sum().backward()


@both_scans
def test_a_lazily_negated_input_after_a_plain_one(function, pair):
    x, y = (tensor.detach() for tensor in pair)
    assert_as_sequential(lambda method: [function(x, z, method) for z in (y, y._neg_view())])


@both_scans
def test_a_gradient_of_zeros_that_has_no_memory(function, pair):
    out = function(*pair, "triton")
    torch.autograd.grad(out, pair, torch.ones_like(out), retain_graph=True)
    gradients = torch.autograd.grad(out.sgn(), pair, torch.ones_like(out))
    assert not any(gradient.any() for gradient in gradients)


@both_scans
def test_saved_tensors_may_come_back_in_another_layout(function, pair):
    def transposed(x):
        return x.detach().mT.contiguous().mT if x.ndim > 1 else x.detach().repeat_interleave(2)[::2]

    def experiment(method):
        plain = torch.autograd.grad(function(*pair, method).square().sum(), pair)
        with torch.autograd.graph.saved_tensors_hooks(transposed, lambda x: x):
            loss = function(*pair, method).square().sum()
        return *plain, *torch.autograd.grad(loss, pair)

    assert_as_sequential(experiment)


@both_scans
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(function, pair):
    douts = torch.randn(2, *pair[0].shape, device=pair[0].device)

    def experiment(method):
        out = function(*pair, method)
        mapped = torch.vmap(partial(torch.autograd.grad, out, pair, retain_graph=True))(douts)
        return *mapped, *torch.autograd.grad(out, pair, douts, is_grads_batched=True)

    assert_as_sequential(experiment)


@both_scans
def test_an_eager_forward_with_a_compiled_backward(function, pair):
    def experiment(method):
        leaves = [x.detach().requires_grad_() for x in pair]
        loss = function(*leaves, method).square().sum()
        compiler = torch.compile(backend="aot_eager")
        with compiled_autograd._enable(compiler) if method == "triton" else nullcontext():
            loss.backward()
        return [x.grad for x in leaves]

    assert_as_sequential(experiment)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **(kwargs or {}))


@both_scans
def test_modes_and_the_profiler_see_the_operators(function, pair):
    name = "mamba_kernels::" + ("scan" if function is first_order else "selective_scan")
    unwatched = function(*pair, "triton").sum()
    with Operators() as mode:
        function(*pair, "triton")
        unwatched.backward()
    assert [seen for seen in mode.names if "mamba" in seen] == [name, f"{name}_backward"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*pair, "triton")
    assert name in {event.name for event in profile.events()}


@pytest.mark.gpu
@both_scans
def test_threads_share_a_recording_on_their_own_streams(function, device):
    inputs = torch.rand(4, 2, 2, 64, 256, device=device)
    expected = [function(*pair, "triton") for pair in inputs]
    torch.cuda.synchronize()

    def work(pair):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # A launch on any other stream would read the copies too soon.
            x, y = (tensor.clone() for tensor in pair)
            return [function(x, y, "triton") for _ in range(20)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs))
    torch.cuda.synchronize()
    for outs, want in zip(results, expected, strict=True):
        assert all(torch.equal(out, want) for out in outs)


@pytest.mark.gpu
def test_tritons_launch_hooks_are_called(pair):
    import triton

    expected, names = selective(*pair, "triton"), []

    def hook(launch):
        names.append(launch.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        assert torch.equal(selective(*pair, "triton"), expected)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert names == ["time_major_kernel", "forward_kernel"]
