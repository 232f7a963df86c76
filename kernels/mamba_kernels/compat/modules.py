"""`mamba_ssm.modules.mamba_simple`: the block of mamba-ssm and of its forks, and 1.x's `Block`."""

from typing import Any

import torch
from torch import nn

from mamba_kernels.nn import bidirectional, residual
from mamba_kernels.nn.block import State


class Mamba(bidirectional.BiMamba):
    """One direction, unless an argument from one of mamba-ssm's forks asks for more.

    The arguments are spelt out, since some projects pass only those that the signature shows.
    """

    # Subclasses written for mamba-ssm use these in a forward of their own.
    activation = "silu"

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        bimamba_type: str | None = "none",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
        *,
        nslices: int = 5,
        bimamba: bool = False,  # VideoMamba's spelling of "v2"
        if_devide_out: bool = False,  # as Vim first spelled it
    ) -> None:
        kind = bimamba_type or "none"
        super().__init__(
            *(d_model, d_state, d_conv, expand, dt_rank, dt_min, dt_max, dt_init, dt_scale),
            *(dt_init_floor, conv_bias, bias, use_fast_path, layer_idx, device, dtype),
            bimamba_type="v2" if bimamba and kind == "none" else kind,
            if_divide_out=if_divide_out or if_devide_out,
            init_layer_scale=init_layer_scale,
            nslices=nslices,
        )
        self.act = nn.SiLU()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """What mamba-ssm or a fork pickled has only the settings that it knew."""
        settings = {
            "bimamba_type": "v2" if state.get("bimamba") else "none",
            "if_divide_out": state.get("if_devide_out", False),
            "init_layer_scale": None,
            "nslices": 5,
        }
        super().__setstate__(settings | state)

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> State:
        if self.layer_idx is None:
            raise ValueError("layer_idx must be set to use inference_params, got None")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch_size)
        for state in cache[self.layer_idx] if initialize_states else ():
            state.zero_()
        return cache[self.layer_idx]


class Block(residual.Block):
    """mamba-ssm 1.x's, which has no `mlp_cls`."""

    def __init__(
        self,
        dim: int,
        mixer_cls: residual.Maker,
        norm_cls: residual.Maker = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)
        # There the norm comes after the mixer, and a saved optimiser goes by that order.
        norm = self.norm
        del self.norm
        self.norm = norm
