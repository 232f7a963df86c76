"""The block of Vim and VideoMamba, which scans in more than one order and adds the results."""

from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels._runtime.checks import check_choice
from mamba_kernels.nn import mixing, recompute
from mamba_kernels.nn.block import Mamba
from mamba_kernels.nn.checks import check_count
from mamba_kernels.nn.initialisation import start_rates
from mamba_kernels.nn.projections import project_down, project_up

# For each `bimamba_type`, the suffixes of the directions that have layers of their own.
SUFFIXES = {"none": (), "v1": (), "v2": ("_b",), "v3": ("_b", "_s")}


class BiMamba(Mamba):
    """A `Mamba` that also reads backwards, with Vim's parameter names and initialisation.

    It loads the state dicts of Vim's, VideoMamba's and SegMamba's forks of mamba-ssm. The
    directions share `in_proj` and `out_proj`. It takes whole rows only: no state, mask or packing.

    Args:
        d_model: The width of the input and the output.
        *arguments: As for `Mamba`.
        bimamba_type: `"v2"` gives the backward direction a convolution and a selection of its own.
            `"v1"` gives it only its own A. `"v3"` adds to `"v2"` SegMamba's third direction, across
            slices. `"none"` is a plain `Mamba`.
        if_divide_out: Whether `"v2"` averages its two directions, as Vim's models do, or adds them,
            as VideoMamba's do.
        init_layer_scale: If given, the first value of `gamma`, a learnt factor for each output.
        nslices: `"v3"` cuts L into this many slices, and takes a step from each in turn.
        **keywords: As for `Mamba`.
    """

    MARKS = Mamba.MARKS | dict.fromkeys(("A_b_log", "D_b", "A_s_log", "D_s"), "_no_weight_decay")

    def __init__(
        self,
        d_model: int,
        *arguments: Any,
        bimamba_type: str = "v2",
        if_divide_out: bool = False,
        init_layer_scale: float | None = None,
        nslices: int = 5,
        **keywords: Any,
    ) -> None:
        check_choice("bimamba_type", bimamba_type, tuple(SUFFIXES))
        self.bimamba_type, self.nslices = bimamba_type, check_count("nslices", nslices)
        self.if_divide_out, self.init_layer_scale = if_divide_out, init_layer_scale
        super().__init__(d_model, *arguments, **keywords)

    def _add_directions(self, made: dict[str, Any]) -> None:
        """In the forks' order, which decides what a seed draws and what an optimiser saves."""
        if self.init_layer_scale is not None:
            A_log, D = self.A_log, self.D
            del self.A_log, self.D
            self.gamma = nn.Parameter(torch.empty(self.d_model, **made))
            self.A_log, self.D = A_log, D
        if self.bimamba_type == "v1":
            self.A_b_log = nn.Parameter(torch.empty_like(self.A_log))
        dim, width, has_bias = self.d_inner, self.d_conv, self.conv1d.bias is not None
        for suffix in SUFFIXES[self.bimamba_type]:
            branch = recompute.Branch(
                nn.Conv1d(dim, dim, width, padding=width - 1, groups=dim, bias=has_bias, **made),
                nn.Linear(dim, self.x_proj.out_features, bias=False, **made),
                nn.Linear(self.dt_rank, dim, **made),  # The forks leave this as PyTorch draws it.
                nn.Parameter(torch.empty_like(self.A_log)),
                nn.Parameter(torch.empty_like(self.D)),
            )
            for name, part in zip(_names(suffix), branch, strict=True):
                setattr(self, name, part)
        self._start_directions()

    def reset_parameters(self) -> None:
        """Initialise every parameter again, as after `to_empty`."""
        super().reset_parameters()
        self._start_directions()

    def _start_directions(self) -> None:
        if self.init_layer_scale is not None:
            nn.init.constant_(self.gamma, self.init_layer_scale)
        if self.bimamba_type == "v1":
            start_rates(self.A_b_log, self.D)
        for suffix in SUFFIXES[self.bimamba_type]:
            start_rates(*self._direction(suffix)[3:])

    def step(self, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Only for `"none"`, without `init_layer_scale`."""
        if not self._is_plain():
            raise self._refusal("take a step")
        return super().step(*arguments, **keywords)

    def forward(self, hidden_states: Tensor, inference_params: Any = None, **options: Any) -> Any:
        """(batch, L, d_model) in and out. Only a plain block takes `Mamba`'s other arguments."""
        if self._is_plain():
            return super().forward(hidden_states, inference_params, **options)
        for name, value in {"inference_params": inference_params, **options}.items():
            if value is not None and value is not False:
                raise self._refusal(f"take {name}")
        self._check_input(hidden_states)
        kind, L, slices = self.bimamba_type, hidden_states.shape[1], self.nslices
        if kind == "v3" and L % slices:
            raise ValueError(f"L must be a multiple of nslices = {slices}, got {L}")

        x, z = project_up(self.in_proj, hidden_states)
        y = self._both_ways(x, z) if kind == "v1" else self._mix("", x, z)
        if kind in ("v2", "v3"):
            y = y + self._mix("_b", x.flip(2), z.flip(2)).flip(2)
        if kind == "v3":
            across = self._mix("_s", _deal(x, slices, L // slices), _deal(z, slices, L // slices))
            y = y + _deal(across, L // slices, slices)
        out = project_down(self.out_proj, y / 2 if self.if_divide_out and kind == "v2" else y)
        return out if self.init_layer_scale is None else out * self.gamma

    def _mix(self, suffix: str, x: Tensor, z: Tensor) -> Tensor:
        """One direction's gated output, (batch, dim, L)."""
        branch = self._direction(suffix)
        if self.use_fast_path and recompute.is_possible() and branch.is_bare():
            return recompute.run(branch, None, x, z)[0]
        u = mixing.convolve_with(branch.conv1d, self.d_conv, x)
        selection = mixing.select(branch.x_proj, branch.dt_proj, self.d_state, u)
        return mixing.scan_with(selection, mixing.decay_rates(branch.A_log), branch.D, u, z)[0]

    def _both_ways(self, x: Tensor, z: Tensor) -> Tensor:
        u = mixing.convolve_with(self.conv1d, self.d_conv, x)
        delta, B, C, bias = selection = self._select(u)
        ahead, _ = mixing.scan_with(selection, self._A(), self.D, u, z)
        delta, B, C, u, z = [tensor.flip(2) for tensor in (delta, B, C, u, z)]
        A_b = mixing.decay_rates(self.A_b_log)
        return ahead + mixing.scan_with((delta, B, C, bias), A_b, self.D, u, z)[0].flip(2)

    def _direction(self, suffix: str) -> recompute.Branch:
        return recompute.Branch(*[getattr(self, name) for name in _names(suffix)])

    def _is_plain(self) -> bool:
        return self.bimamba_type == "none" and self.init_layer_scale is None

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"a block with bimamba_type={self.bimamba_type!r} and init_layer_scale="
            f"{self.init_layer_scale} reads whole rows, and cannot {what}"
        )


def _names(suffix: str) -> tuple[str, ...]:
    """Those of a `Branch`'s parts."""
    return f"conv1d{suffix}", f"x_proj{suffix}", f"dt_proj{suffix}", f"A{suffix}_log", f"D{suffix}"


def _deal(x: Tensor, slices: int, length: int) -> Tensor:
    """(batch, dim, L) as the first step of every slice, then the second of every slice..."""
    return x.unflatten(2, (slices, length)).mT.flatten(2)
