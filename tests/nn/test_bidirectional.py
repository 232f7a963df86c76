"""The block of Vim, VideoMamba and SegMamba, against float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from inner_reference import float64_weights, reference_block, with_gradients
from mamba_kernels.nn import BiMamba, Mamba
from models import stirred
from reference import assert_all_close

KINDS = {
    "none": {"init_layer_scale": 0.5},
    "v1": {"bias": True},
    "v2": {"if_divide_out": True, "init_layer_scale": 0.5, "bias": True, "conv_bias": False},
    "v3": {"nslices": 3},
}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_against_float64(kind, fast, device):
    block = stirred(BiMamba(6, 3, bimamba_type=kind, use_fast_path=fast, **KINDS[kind]))
    weights, hidden = float64_weights(block), torch.randn(2, 12, 6)
    wide, ours = hidden.double().requires_grad_(), hidden.to(device).requires_grad_()
    expected = reference_block(weights, wide, kind, halve=kind == "v2", slices=3)
    actual = block.to(device)(ours)
    assert_all_close(
        with_gradients(actual, {"hidden": ours, **dict(block.named_parameters())}),
        with_gradients(expected, {"hidden": wide, **weights}),
        2e-5,
    )


def test_the_names_and_order_of_vims_parameters():
    """A checkpoint goes by the names, and a saved optimiser by the order."""
    assert list(BiMamba(8, init_layer_scale=0.1).state_dict()) == [
        *("gamma", "A_log", "D", "A_b_log", "D_b", "in_proj.weight"),
        *("conv1d.weight", "conv1d.bias", "x_proj.weight", "dt_proj.weight", "dt_proj.bias"),
        *("conv1d_b.weight", "conv1d_b.bias", "x_proj_b.weight"),
        *("dt_proj_b.weight", "dt_proj_b.bias", "out_proj.weight"),
    ]
    assert BiMamba(8, bimamba_type="v1").state_dict().keys() == {*Mamba(8).state_dict(), "A_b_log"}


def test_the_second_direction_is_drawn_between_the_first_and_out_proj():
    block = BiMamba(8)
    torch.manual_seed(0)
    for layer in nn.Linear(8, 32, False), nn.Conv1d(16, 16, 4, groups=16):
        assert any(torch.equal(layer.weight, p) for p in block.parameters())
    nn.Linear(16, 33, False), nn.Linear(1, 16), torch.rand(16), torch.rand(16)
    assert_close(block.conv1d_b.weight, nn.Conv1d(16, 16, 4, groups=16).weight)
    nn.Linear(16, 33, False)
    assert_close(block.dt_proj_b.state_dict(), nn.Linear(1, 16).state_dict())
    assert_close(block.out_proj.weight, nn.Linear(16, 8, False).weight)


@pytest.mark.parametrize("kind", ["v1", "v2", "v3"])
def test_a_hook_on_any_layer_counts(kind):
    block, hidden = stirred(BiMamba(6, bimamba_type=kind)), torch.randn(2, 10, 6)
    for name, layer in block.named_children():
        hooked, doubled = copy.deepcopy(block), copy.deepcopy(block)
        hooked.get_submodule(name).register_forward_hook(lambda _, __, out: 2 * out)
        doubled.get_submodule(name).load_state_dict(
            {key: 2 * value for key, value in layer.state_dict().items()}
        )
        assert_close(hooked(hidden), doubled(hidden), rtol=1e-4, atol=1e-4)


def test_deferred_initialisation_and_marks():
    block = BiMamba(8, bimamba_type="v3", init_layer_scale=0.25, device="meta")
    block = copy.deepcopy(block.to_empty(device="cpu"))
    for parameter in block.parameters():
        nn.init.constant_(parameter, torch.nan)
    block.apply(lambda module: module.reset_parameters())
    assert all(parameter.isfinite().all() for parameter in block.parameters())
    assert_close(block.A_s_log, block.A_log)
    assert (block.D_b == 1).all() and (block.gamma == 0.25).all()
    marked = {name for name, p in block.named_parameters() if hasattr(p, "_no_weight_decay")}
    assert marked == {"A_log", "A_b_log", "A_s_log", "D", "D_b", "D_s"}


def test_autocast(device):
    block, hidden = BiMamba(16, device=device), torch.randn(2, 20, 16, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        out = block(hidden)
    out.sum().backward()
    assert out.dtype == torch.bfloat16
    assert_all_close({"out": out}, {"out": block(hidden)}, 2e-2)


def test_what_only_one_direction_can_do_is_refused():
    block, hidden = BiMamba(4), torch.randn(1, 6, 4)
    for name, value in {
        "inference_params": object(),
        "return_state": True,
        "cu_seqlens": torch.tensor([0, 2, 6]),
        "attention_mask": torch.ones(1, 6),
    }.items():
        with pytest.raises(ValueError, match=name):
            block(hidden, **{name: value})
    with pytest.raises(ValueError, match="step"):
        block.step(hidden[:, :1], *block.allocate_inference_cache(1))
    with pytest.raises(ValueError, match="nslices"):
        BiMamba(4, bimamba_type="v3", nslices=4)(hidden)
    with pytest.raises(ValueError, match="bimamba_type"):
        BiMamba(4, bimamba_type="V2")
