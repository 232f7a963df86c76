"""What only the Triton scan can get wrong: tiling, the look-back, offsets and devices."""

import itertools
import math

import pytest
import torch

from mamba_kernels import scan
from mamba_kernels.scans.fused import tiling
from mamba_kernels.scans.fused.tiling import Tiling, Traffic
from scan_reference import TOLERANCE, assert_matches_loop, draw

pytestmark = pytest.mark.triton

AS_LOADED = Tiling(2, 16, run=0, warps=1)
IN_RUNS = Tiling(2, 8, run=4, warps=1)
LOOKING_BACK = IN_RUNS._replace(fan=2)


@pytest.fixture
def force(monkeypatch):
    def choose(forward, backward=None):
        chosen = {False: forward, True: backward or forward}
        monkeypatch.setattr(tiling, "choose", lambda traffic, _: chosen[traffic.gradient])

    return choose


def choose(rows, L, width=1, dtype=torch.float32, gradient=False):
    """The tile for contiguous tensors, on a card of 132 multiprocessors."""
    vector = 1 if dtype.is_complex else math.gcd(L if width == 1 else width, 16 // dtype.itemsize)
    return tiling.choose(
        Traffic(rows, L, width, dtype.itemsize, vector * dtype.itemsize, gradient), 132
    )


def every_choice():
    """Each dtype and pair of tiles that these shapes are given, with one shape that is."""
    lengths = [3, 16, 33, 80, 258, 2048, 2**16, 2**16 + 1, 2**16 + 2]
    dtypes = [torch.bfloat16, torch.float32]
    problems = [
        *itertools.product(dtypes, (8, 512, 10**5), lengths, [1]),
        *itertools.product(dtypes, (96, 12_288, 10**6), (7, 2**16), (3, 48)),
        *itertools.product(dtypes, [96], [2**16], (6, 12, 33)),
        *itertools.product([torch.complex64, torch.complex128], (96, 10**5), [2**16], (1, 48)),
    ]
    found = {}
    for dtype, rows, L, width in problems:
        pair = tuple(choose(rows, L, width, dtype, gradient) for gradient in (False, True))
        found[dtype, pair, width == 1] = dtype, pair, L % 16, width
    return list(found.values())


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "pair", "ragged", "width"), every_choice(), ids=str)
def test_the_tiles_that_are_chosen(dtype, pair, ragged, width, force, device):
    """The backward runs its tile reversed."""
    force(*pair)
    L = 2 * pair[0].steps + 16 + ragged
    shape = (pair[0].rows + 1, L) if width == 1 else (pair[0].rows // width + 2, L, width)
    assert_matches_loop(draw(shape, dtype, device, 1, smallest=0.99), "triton", dim=1)


@pytest.mark.sanitizer
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "tile"),
    [
        ((3, 36), torch.float32, AS_LOADED),
        ((3, 19), torch.bfloat16, IN_RUNS),
        ((2, 11, 3), torch.float64, IN_RUNS),
        ((1, 37), torch.float32, LOOKING_BACK),  # Three levels.
        ((3, 22), torch.float16, LOOKING_BACK),
        ((1, 19, 3), torch.complex64, LOOKING_BACK),
    ],
    ids=str,
)
def test_carries_between_tiles(shape, dtype, tile, reverse, force, device):
    force(tile)
    inputs = draw(shape, dtype, device, 1, smallest=0.95)
    assert_matches_loop(inputs, "triton", dim=1, reverse=reverse)


@pytest.mark.sanitizer
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    "rearrange",
    [
        pytest.param(lambda x: torch.cat([x, x[:, :1]], 1)[:, :-1], id="odd stride"),
        pytest.param(lambda x: torch.cat([x[:, :2], x, x[:, :2]], 1)[:, 2:-2], id="shifted"),
        pytest.param(lambda x: x.T.contiguous().T, id="transposed"),
        pytest.param(lambda x: x[:, :1], id="broadcast"),
        pytest.param(lambda x: x.half(), id="half"),
    ],
)
def test_gates_that_cannot_be_loaded_as_the_tokens_are(rearrange, dim, force, device):
    force(Tiling(4, 8, run=4, warps=1))
    a, b, h0 = draw((3, 12), torch.float32, device, dim, smallest=0.95)
    assert_matches_loop([rearrange(a), b, h0], "triton", dim=dim)


@pytest.mark.parametrize("bits", [0x7FC00000, -1, 0x7F800000], ids=["nan", "all ones", "inf"])
def test_what_is_not_finite_reaches_later_tiles_and_nothing_else(bits, force, device):
    """A NaN of all ones is the one float whose post could be taken for none."""
    force(LOOKING_BACK)
    a, b, _ = draw((2, 35), torch.float32, device, smallest=0.5)
    b.view(torch.int32)[0, 15] = bits
    finite = scan(a, b, method="triton").isfinite()
    assert finite.tolist() == [[True] * 15 + [False] * 20, [True] * 35]


def test_only_few_long_rows_look_back():
    assert choose(8, 2**22).fan
    assert choose(512, 2**16, width=512).fan
    assert not choose(8, 2**10).fan
    assert not choose(8 * 1536, 2**16).fan


def test_every_thread_has_a_word_of_the_board_to_wait_for():
    """Even with 64 threads to a warp. A row's summary is two words or more."""
    waiting = [tile for _, pair, _, _ in every_choice() for tile in pair if tile.fan]
    assert waiting
    assert [tile for tile in waiting if 2 * tile.rows * tile.fan < 64 * tile.warps] == []


@pytest.mark.parametrize("tile", [tiling.SMALL, LOOKING_BACK._replace(steps=2, run=2)], ids=str)
def test_a_stride_of_2_to_the_30(tile, force, device):
    force(tile)
    room = torch.empty(2**31 + 16, dtype=torch.float16, device=device)  # mostly never touched
    ones = room.as_strided((3, 4), (2**30, 1)).fill_(1)
    assert scan(ones, ones, method="triton").tolist() == [[1, 2, 3, 4]] * 3
    assert scan(ones, ones, dim=0, method="triton").tolist() == [[1] * 4, [2] * 4, [3] * 4]


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("shape", [(2**19 + 1, 4096), (1, 2**31 + 4096)])
def test_past_2_to_the_31_elements(shape, device):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    a = torch.full((), 0.5, dtype=torch.bfloat16, device=device)
    b = torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    h = scan(a, b)
    (db,) = torch.autograd.grad(h, b, b.detach())
    assert h[-1, -3:].tolist() == [2, 2, 2]
    assert db[-1, -3:].tolist() == [1.75, 1.5, 1]
    del b, h, db
    torch.cuda.empty_cache()


def long_rows(shape, device):
    """Gates of 1 or -1 never forget, so a summary from any level of the look-back matters."""
    a = torch.randn(shape, device=device).sign()
    return a, torch.randn(shape, device=device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 2**20 + 1), (1, 2**14, 64), (3, 2**15, 5)])
def test_many_waiting_tiles_are_right_and_repeat_bit_for_bit(shape, device):
    a, b = (x.requires_grad_() for x in long_rows(shape, device))

    def run(a, b, method):
        h = scan(a, b, dim=1, method=method)
        return h, *torch.autograd.grad(h, (a, b), b)

    first, *others = (run(a, b, "triton") for _ in range(10))
    assert all(all(map(torch.equal, first, other)) for other in others)
    for x, exact in zip(first, run(a.double(), b.double(), "blelloch"), strict=True):
        assert (x - exact).norm() <= TOLERANCE[torch.float32] * exact.norm()


@pytest.mark.gpu
def test_each_stream_and_each_replay_of_a_graph_has_a_fresh_board(device):
    problems = [long_rows((2, 2**20), device) for _ in range(4)]
    expected = [scan(*traffic) for traffic in problems]
    torch.cuda.synchronize()
    at_once = []
    for traffic in problems:
        with torch.cuda.stream(torch.cuda.Stream()):
            at_once.append(scan(*traffic))
    torch.cuda.synchronize()
    assert all(map(torch.equal, at_once, expected))

    a, b = (x.clone() for x in problems[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        h = scan(a, b)
    for traffic, states in zip(problems, expected, strict=True):
        a.copy_(traffic[0])
        b.copy_(traffic[1])
        graph.replay()
        assert torch.equal(h, states)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    with torch.cuda.device(0):
        assert_matches_loop(draw((3, 50), torch.float32, "cuda:1"), "triton")
