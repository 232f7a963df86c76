"""What only the Triton scan can get wrong: tiles, segments, offsets and devices."""

import itertools

import pytest
import torch

from mamba_kernels import scan
from mamba_kernels.scans import tiles
from mamba_kernels.scans.tiles import Tile
from scan_reference import assert_matches_loop, draw

pytestmark = pytest.mark.triton


@pytest.fixture
def force(monkeypatch):
    def choose(tile, segments):
        monkeypatch.setattr(tiles, "choose", lambda *_: (tile, segments))

    return choose


def every_choice():
    """Each (dtype, tile, whether split, time_is_inner, L % 16) that the rule can give."""
    dtypes = [torch.bfloat16, torch.float32, torch.complex64, torch.complex128]
    lengths = [2**power - ragged for power in range(4, 21) for ragged in (0, 1)]
    found = {}
    for dtype, inner, rows, L in itertools.product(dtypes, (True, False), (2, 512, 10**5), lengths):
        tile, segments = tiles.choose(rows, L, inner, dtype.itemsize, 132)
        ragged = L % 16 if inner and not dtype.is_complex else 0
        found[dtype, tile, segments > 1, inner, ragged] = None
    return list(found)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tile", "split", "inner", "ragged"), every_choice(), ids=str)
def test_every_tile_that_can_be_chosen(dtype, tile, split, inner, ragged, force, device):
    """The backward runs each tile reversed."""
    force(tile, 3 if split else 1)
    L = 2 * tile.steps + 16 + ragged
    shape = (tile.rows + 1, L) if inner else (2, L, tile.rows + 16)
    assert_matches_loop(draw(shape, dtype, device, 1, smallest=0.99), "triton", dim=1)


@pytest.mark.sanitizer
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype", "segments"),
    [
        ((3, 37), torch.float32, 1),
        ((3, 37), torch.float32, 2),
        ((1, 48), torch.float16, 3),
        ((2, 35, 3), torch.complex64, 3),
    ],
)
def test_carries_between_tiles_and_segments(shape, dtype, segments, reverse, force, device):
    force(Tile(2, 16, 1), segments)
    inputs = draw(shape, dtype, device, 1, smallest=0.95)
    assert_matches_loop(inputs, "triton", dim=1, reverse=reverse)


@pytest.mark.parametrize("reverse", [False, True])
def test_more_segments_than_a_tile_has_steps(reverse, force, device):
    force(Tile(1, 4, 1), 10)
    inputs = draw((39,), torch.float32, device, smallest=0.95)
    assert_matches_loop(inputs, "triton", reverse=reverse)


def test_a_nan_stays_out_of_earlier_segments(force, device):
    force(Tile(2, 16, 1), 3)
    a, b, _ = draw((2, 45), torch.float32, device)
    a[0, 20] = torch.nan
    assert scan(a, b, method="triton").isnan().tolist() == [
        [False] * 20 + [True] * 25,
        [False] * 45,
    ]


def test_only_few_long_rows_are_cut():
    assert tiles.choose(8, 2**22, True, 4, 132)[1] > 132
    assert tiles.choose(8, 2**10, True, 4, 132)[1] == 1
    assert tiles.choose(8 * 1536, 2**16, True, 4, 132)[1] == 1


def test_a_row_stride_of_2_to_the_30(device):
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


@pytest.mark.gpu
def test_repeated_runs_are_bit_identical(device):
    inputs = [x.requires_grad_() for x in draw((4, 2**16), torch.float32, device, smallest=0.99)]
    first, *others = (torch.autograd.grad(scan(*inputs), inputs, inputs[1]) for _ in range(20))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current():
    with torch.cuda.device(0):
        assert_matches_loop(draw((3, 50), torch.float32, "cuda:1"), "triton")
