"""The Mamba block: project up, convolve, select, scan, gate, project down."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels._runtime.checks import check_choice, check_shape, check_tensor
from mamba_kernels._runtime.private import in_forward_mode, in_transform
from mamba_kernels.convolution.api import convolve
from mamba_kernels.convolution.definition import Convolution, last_inputs
from mamba_kernels.nn.checks import check_count, count_sequences
from mamba_kernels.nn.projections import apply, as_matrix, is_bare, project
from mamba_kernels.nn.recompute import Recomputed
from mamba_kernels.selective.api import selective_scan
from mamba_kernels.step.api import selective_state_update

State = tuple[Tensor, Tensor]  # (sequences, d_inner, d_conv) and (sequences, d_inner, d_state)


class Mamba(nn.Module):
    """The Mamba block, with the arguments, parameter names and initialisation of mamba-ssm's.

    Args:
        d_model: The width of the input and the output.
        d_state: N, the states for each channel.
        d_conv: The width of the causal convolution.
        expand: The scan has `d_inner = expand * d_model` channels.
        dt_rank: The rank of delta's projection; "auto" is `ceil(d_model / 16)`.
        dt_min: With `dt_max`, the range from which delta starts, log-uniformly.
        dt_max: See `dt_min`.
        dt_init: "random" or "constant" weights for delta's projection.
        dt_scale: Scales those weights.
        dt_init_floor: The least initial delta.
        conv_bias: Whether the convolution has a bias.
        bias: Whether the input and output projections have one.
        use_fast_path: Whether backward recomputes the convolution, delta and the scan's output,
            which halves what is kept for it. Turned off by adapters or hooks on `x_proj`,
            `dt_proj` or `out_proj`, which are then called as modules.
        layer_idx: This block's key in mamba-ssm's `inference_params`.
        device: Where the parameters are made.
        dtype: Their dtype, except that `A_log` and `D` have at least single precision.
    """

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("d_model", d_model)
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        dim = int(expand * d_model)
        sizes = {"d_state": d_state, "d_conv": d_conv, "dt_rank": rank, "expand * d_model": dim}
        for name, size in sizes.items():
            check_count(name, size)
        check_choice("dt_init", dt_init, ("random", "constant"))
        if not 0 < dt_min <= dt_max:
            raise ValueError(f"dt_min must be above 0 and at most dt_max = {dt_max}, got {dt_min}")
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner, self.dt_rank = dim, rank
        self.use_fast_path, self.layer_idx = use_fast_path, layer_idx

        # Random numbers are drawn in mamba-ssm's order, so one seed gives the same weights.
        made: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, 2 * dim, bias=bias, **made)
        self.conv1d = nn.Conv1d(
            dim, dim, d_conv, padding=d_conv - 1, groups=dim, bias=conv_bias, **made
        )
        self.x_proj = nn.Linear(dim, rank + 2 * d_state, bias=False, **made)
        self.dt_proj = nn.Linear(rank, dim, **made)
        _initialise_delta(self.dt_proj, dt_init, dt_scale, dt_min, dt_max, dt_init_floor)
        precise = torch.promote_types(self.dt_proj.weight.dtype, torch.float32)
        rates = torch.arange(1, d_state + 1, device=device, dtype=precise)
        self.A_log = nn.Parameter(rates.log().repeat(dim, 1))
        self.D = nn.Parameter(rates.new_ones(dim))
        self.out_proj = nn.Linear(dim, d_model, bias=bias, **made)
        # Training code written for mamba-ssm looks for these marks.
        vars(self.dt_proj.bias)["_no_reinit"] = True
        vars(self.A_log)["_no_weight_decay"] = vars(self.D)["_no_weight_decay"] = True

    def forward(
        self,
        hidden_states: Tensor,
        inference_params: Any = None,
        *,
        state: State | None = None,
        cu_seqlens: Tensor | None = None,
        return_state: bool = False,
    ) -> Any:
        """Run whole sequences, or continue them from a state.

        Args:
            hidden_states: (batch, L, d_model).
            inference_params: mamba-ssm's cache, which is updated in place. Not with the others.
            state: `(conv_state, ssm_state)` from an earlier call. Differentiable, and unchanged.
            cu_seqlens: Offsets [0, ..., L] of sequences packed into a batch of 1. The convolution
                and the scan both start afresh at each, and states have a row for each sequence.
            return_state: Whether to return the state after the last step too.

        Returns:
            The output, (batch, L, d_model), or `(output, state)`.
        """
        self._check(hidden_states, state, cu_seqlens)
        if inference_params is not None:
            if state is not None or cu_seqlens is not None or return_state:
                raise ValueError(
                    "inference_params must come without state, cu_seqlens and return_state"
                )
            return self._run_cached(hidden_states, inference_params)

        conv_state, ssm_state = (None, None) if state is None else state
        x, z = self._project_up(hidden_states)
        offsets = None
        if cu_seqlens is not None:  # A copy: torch.compile refuses a Function one tensor twice.
            offsets = cu_seqlens.clone().to(x.device, non_blocking=True)
        convolution = self._convolution(x, conv_state, offsets)
        run = self._recomputed if self._recomputes() else self._plain
        out, ssm_state = run(convolution, z, ssm_state, cu_seqlens)
        return (out, (last_inputs(convolution), ssm_state)) if return_state else out

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take one step, (batch, 1, d_model), overwriting both states. Fastest under `no_grad`.

        Returns:
            The output and the two states.
        """
        self._check(hidden_states, (conv_state, ssm_state), None)
        check_shape(
            "hidden_states",
            hidden_states,
            (hidden_states.shape[0], 1, self.d_model),
            "(batch, 1, d_model)",
        )
        x, z = self.in_proj(hidden_states).transpose(1, 2).chunk(2, dim=1)
        window = torch.cat([conv_state, x], dim=2)
        # Backward must not read the state that is about to be overwritten.
        history = window[..., :-1] if torch.is_grad_enabled() else conv_state
        u = convolve(self._convolution(x, history))
        delta, B, C, delta_bias = self._select(u)
        u, delta, B, C, z = (tensor.squeeze(2) for tensor in (u, delta, B, C, z))
        out = selective_state_update(
            ssm_state, u, delta, self._A(), B, C, self.D, z, delta_bias, dt_softplus=True
        )
        conv_state.copy_(window[..., 1:])
        return self.out_proj(out.unsqueeze(1)), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int = 0, dtype: torch.dtype | None = None, **_: Any
    ) -> State:
        """The state before any input. Its size does not depend on `max_seqlen`.

        The scan's state has at least single precision, whatever `dtype` is.
        """
        weight = self.conv1d.weight
        conv_state = weight.new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype)
        return conv_state, _widen(weight.new_zeros(batch_size, self.d_inner, self.d_state))

    def _plain(
        self, convolution: Convolution, z: Tensor, h0: Tensor | None, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The block after its input projection, under ordinary autograd."""
        u = convolve(convolution)  # (batch, dim, L), mixed over d_conv steps and through a SiLU
        delta, B, C, delta_bias = self._select(u)
        out, h = selective_scan(
            *(u, delta, self._A(), B, C, _widen(self.D), z, delta_bias),
            delta_softplus=True,
            return_last_state=True,
            initial_state=h0,
            cu_seqlens=cu_seqlens,
        )
        tokens = as_matrix(out).t()  # (batch x L, dim), without a copy
        return self.out_proj(tokens).reshape(z.shape[0], z.shape[2], self.d_model), h

    def _select(self, u: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Selection: the input chooses its own delta, B and C. Also returns delta's bias."""
        sizes = [self.dt_rank, self.d_state, self.d_state]
        narrow_delta, B, C = apply(self.x_proj, u).split(sizes, dim=1)
        if not is_bare(self.dt_proj):
            return apply(self.dt_proj, narrow_delta), B, C, None
        # The scan adds the bias, in single precision.
        return project(self.dt_proj.weight, narrow_delta), B, C, _widen(self.dt_proj.bias)

    def _recomputed(
        self, convolution: Convolution, z: Tensor, h0: Tensor | None, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = self.x_proj.weight, self.dt_proj.weight, self.out_proj.weight
        parameters = self._A(), _widen(self.D), _widen(self.dt_proj.bias)
        out, h = Recomputed.apply(*convolution, z, *weights, *parameters, h0, cu_seqlens)
        if self.out_proj.bias is not None:
            out = out + self.out_proj.bias.to(out.dtype)
        return out.unflatten(0, (z.shape[0], z.shape[2])), h

    def _recomputes(self) -> bool:
        bare = is_bare(self.x_proj) and is_bare(self.dt_proj) and is_bare(self.out_proj)
        # Transforms, forward mode and tracers need ordinary operators.
        traced = torch.compiler.is_exporting() or torch.jit.is_tracing()
        traced = traced or in_transform() or in_forward_mode()
        return self.use_fast_path and torch.is_grad_enabled() and bare and not traced

    def _project_up(self, hidden_states: Tensor) -> tuple[Tensor, ...]:
        """x and z, each (batch, dim, L)."""
        if not is_bare(self.in_proj):
            return self.in_proj(hidden_states).transpose(1, 2).chunk(2, dim=1)
        device = hidden_states.device.type
        if _autocasting(hidden_states):  # Cast once, so that both matmuls keep the same copy.
            hidden_states = hidden_states.to(torch.get_autocast_dtype(device))
        # Two matmuls, so that backward need not concatenate the gradients of x and z.
        inputs, bias = hidden_states.contiguous().transpose(1, 2), self.in_proj.bias
        x_weight, z_weight = self.in_proj.weight.chunk(2)
        x_bias, z_bias = (None, None) if bias is None else bias.chunk(2)
        return project(x_weight, inputs, x_bias), project(z_weight, inputs, z_bias)

    def _convolution(
        self, x: Tensor, history: Tensor | None, offsets: Tensor | None = None
    ) -> Convolution:
        if type(self.conv1d).forward is not nn.Conv1d.forward:
            raise TypeError(
                "conv1d must be a plain Conv1d, since only its weight and bias are read, "
                f"got {type(self.conv1d).__name__}"
            )
        return Convolution(x, self.conv1d.weight.squeeze(1), self.conv1d.bias, history, offsets)

    def _A(self) -> Tensor:
        return -torch.exp(_widen(self.A_log))

    def _run_cached(self, hidden_states: Tensor, inference_params: Any) -> Tensor:
        if self.layer_idx is None:
            raise ValueError("layer_idx must be set to use inference_params, got None")
        cache, started = inference_params.key_value_memory_dict, inference_params.seqlen_offset > 0
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(hidden_states.shape[0])
        state = tuple(cache[self.layer_idx])
        self._check(hidden_states, state, None)
        if started and hidden_states.shape[1] == 1:
            return self.step(hidden_states, *state)[0]
        before = (state[0].clone(), state[1].clone()) if started else None
        out, after = self.forward(hidden_states, state=before, return_state=True)
        for kept, new in zip(state, after, strict=True):
            kept.copy_(new)
        return out

    def _check(self, hidden_states: Tensor, state: object, cu_seqlens: Tensor | None) -> None:
        weight = self.conv1d.weight
        check_tensor("hidden_states", hidden_states, weight.device)
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.d_model:
            raise ValueError(
                f"hidden_states must have shape (batch, L, d_model) with d_model = {self.d_model}, "
                f"got {tuple(hidden_states.shape)}"
            )
        if hidden_states.dtype != weight.dtype and not _autocasting(hidden_states):
            raise TypeError(
                f"hidden_states must have the block's dtype {weight.dtype} outside autocast, "
                f"got {hidden_states.dtype}"
            )
        sequences = count_sequences("hidden_states", hidden_states, cu_seqlens)
        if state is None:
            return
        if not isinstance(state, (tuple, list)) or len(state) != 2:
            raise TypeError(
                f"state must be a pair (conv_state, ssm_state), got {type(state).__name__}"
            )
        parts = ("conv_state", "d_conv", self.d_conv), ("ssm_state", "d_state", self.d_state)
        for tensor, (name, axis, size) in zip(state, parts, strict=True):
            check_tensor(name, tensor, weight.device)
            shape = (sequences, self.d_inner, size)
            check_shape(name, tensor, shape, f"(sequences, d_inner, {axis})")


def _initialise_delta(
    dt_proj: nn.Linear, scheme: str, scale: float, low: float, high: float, floor: float
) -> None:
    bound = dt_proj.in_features**-0.5 * scale
    if scheme == "constant":
        nn.init.constant_(dt_proj.weight, bound)
    else:
        nn.init.uniform_(dt_proj.weight, -bound, bound)
    log_delta = torch.rand_like(dt_proj.bias) * (math.log(high) - math.log(low)) + math.log(low)
    delta = log_delta.exp().clamp(min=floor)
    with torch.no_grad():  # softplus(bias) = delta
        dt_proj.bias.copy_(delta + torch.log(-torch.expm1(-delta)))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _autocasting(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float64:
        return False
    return torch.is_autocast_enabled(tensor.device.type)
