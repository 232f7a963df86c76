"""What only a GPU can show: huge tensors, CUDA graphs, no waiting, and a second card."""

import pytest
import torch

from mamba_kernels import selective_scan
from reference import (
    assert_all_close,
    assert_matches_reference,
    draw,
    in_float64,
    is_differentiable,
    map_tensors,
    ours,
    outputs_and_gradients,
    reference_scan,
)

pytestmark = [pytest.mark.gpu, pytest.mark.triton]

PAST_32_BITS = (129, 4096, 4096)  # The last of the batch starts at element 2^31.
LONGEST = 2**20


def need_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.fixture(autouse=True)
def _return_memory():
    """Other test processes share the card."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("rule", ["mamba", "zoh"])
@pytest.mark.parametrize("complex_A", [False, True])
def test_auto_on_a_long_sequence(rule, complex_A, device):
    assert_matches_reference(draw(2, 48, 16, 1100, rule=rule, complex_A=complex_A, device=device))


@pytest.mark.xdist_group("large")
def test_more_than_two_to_the_31_elements(device):
    need_memory(28)
    batch, dim, L = PAST_32_BITS
    u, delta, B, C = (
        torch.randn(batch, rows, L, device=device, dtype=torch.bfloat16)
        for rows in (dim, dim, 4, 4)
    )
    A = -torch.rand(dim, 4, device=device) - 0.1

    def run(function, u, delta, A, B, C):
        leaves = {"u": u, "delta": delta, "B": B, "C": C}
        leaves = map_tensors(lambda x: x.detach().requires_grad_(), leaves)
        out, last_state = function(**leaves, A=A, delta_softplus=True)
        gradients = torch.autograd.grad(out, list(leaves.values()), u)  # u as dout saves 4 GB.
        names = ["out", "last_state", "du", "ddelta", "dB", "dC"]
        return dict(zip(names, (out.detach(), last_state.detach(), *gradients), strict=True))

    last = map_tensors(lambda x: x[-1:].clone(), run(ours("auto"), u, delta, A, B, C))
    u, delta, B, C = (x[-1:].clone() for x in (u, delta, B, C))
    alone = run(ours("auto"), u, delta, A, B, C)
    assert_all_close(last, alone)

    del last["dB"], last["dC"]  # These sum over all channels, and the loop takes only four.
    expected = run(reference_scan, *map(in_float64, (u[:, -4:], delta[:, -4:], A[-4:], B, C)))
    assert_all_close(map_tensors(lambda x: x[:, -4:], last), {n: expected[n] for n in last})


@pytest.mark.xdist_group("large")
def test_a_million_steps(device):
    """The loop would take minutes, so the oracle is Blelloch's scan in float64."""
    need_memory(16)
    arguments = draw(1, 4, 16, LONGEST, device=device)
    expected = outputs_and_gradients(ours("blelloch"), map_tensors(torch.Tensor.double, arguments))
    assert_all_close(outputs_and_gradients(ours("auto"), arguments), expected)


def training_step(arguments, method="auto"):
    leaves = [value.requires_grad_() for value in arguments.values() if is_differentiable(value)]
    out, last_state = ours(method)(**arguments)
    gradients = torch.autograd.grad(out.square().sum() + last_state.abs().sum(), leaves)
    return dict(enumerate((out.detach(), last_state.detach(), *gradients)))


@pytest.mark.parametrize(
    ("method", "captured", "replayed"),
    [
        ("auto", {}, {}),
        ("auto", {"offsets": [0, 9, 70, 100]}, {"offsets": [0, 50, 50, 100]}),
        ("auto", {"complex_A": True}, {"complex_A": True}),
        ("chunked", {}, {}),
    ],
    ids=["plain", "packed", "complex", "chunked"],
)
def test_cuda_graph_of_forward_and_backward(method, captured, replayed, device):
    """Capture also fails if anything waits for the GPU."""
    static = draw(1, 4, 3, 100, device=device, **captured)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        training_step(static, method)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        results = training_step(static, method)

    fresh = draw(1, 4, 3, 100, device=device, seed=1, **replayed)
    for name, value in fresh.items():
        if torch.is_tensor(value):
            static[name].detach().copy_(value)
    graph.replay()
    graph.replay()  # Twice, in case a sum is not cleared within the graph.
    assert_all_close(results, training_step(fresh, method))


@pytest.mark.parametrize("offsets_on", ["cpu", "cuda"])
def test_packed_sequences_never_wait_for_the_gpu(offsets_on, device):
    arguments = draw(1, 4, 3, 100, offsets=[0, 9, 70, 100], device=device)
    expected = training_step(arguments)
    arguments["cu_seqlens"] = arguments["cu_seqlens"].to(offsets_on)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = training_step(arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_close(results, expected)


def test_capture_refuses_offsets_on_the_cpu(device):
    arguments = draw(1, 4, 3, 100, options=(), device=device)
    offsets = torch.tensor([0, 9, 100])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        arguments["u"].mul_(1)  # An empty graph draws a warning.
        with pytest.raises(ValueError, match="cu_seqlens must be on cuda.* captured, got cpu"):
            selective_scan(**arguments, cu_seqlens=offsets)


def test_a_cpu_tensor_among_gpu_ones(device):
    arguments = draw(2, 4, 3, 5, device=device)
    with pytest.raises(ValueError, match="D must be on device cuda.*got cpu"):
        selective_scan(**arguments | {"D": arguments["D"].cpu()})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_a_gpu_that_is_not_current():
    arguments = draw(2, 4, 3, 5, device="cuda:1")
    with torch.cuda.device(0):
        assert_matches_reference(arguments)
    with pytest.raises(ValueError, match="D must be on device cuda:1.*got cuda:0"):
        selective_scan(**arguments | {"D": arguments["D"].to("cuda:0")})
