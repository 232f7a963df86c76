"""The layer that mamba-ssm's models stack: add to the residual stream, normalise, mix."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_kernels.nn.norm import RMSNorm
from mamba_kernels.nn.projections import is_plain, only_runs, widen
from mamba_kernels.norm.api import layer_norm_fn

Maker = Callable[[int], nn.Module]  # Makes a layer of the given width.


class Block(nn.Module):
    """mamba-ssm's residual layer. It returns its update apart from the stream, for the next to add.

    That lets one kernel do the addition and the norm after it.

    Args:
        dim: The width of the stream.
        mixer_cls: Makes the mixer from `dim`, such as `Mamba` or a `functools.partial` of it.
        mlp_cls: Makes a second layer, behind a norm of its own. `nn.Identity` means none.
        norm_cls: Makes a norm.
        fused_add_norm: Whether to add and normalise in one kernel, which needs `nn.LayerNorm` or
            `RMSNorm`. A norm with a hook or a forward of its own is called instead.
        residual_in_fp32: Whether the stream has at least single precision.
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Maker,
        mlp_cls: Maker = nn.Identity,
        norm_cls: Maker = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm = norm_cls(dim)
        if fused_add_norm and not isinstance(self.norm, (nn.LayerNorm, RMSNorm)):
            raise TypeError(
                "norm_cls must make a LayerNorm or mamba_kernels' RMSNorm for fused_add_norm, "
                f"got {type(self.norm).__name__}"
            )
        self.mixer: Any = mixer_cls(dim)
        mlp = None if mlp_cls is nn.Identity else mlp_cls(dim)
        if isinstance(mlp, (nn.LayerNorm, nn.RMSNorm, RMSNorm)):
            raise TypeError(
                f"mlp_cls must make an MLP, got {type(mlp).__name__}: the third argument was "
                "norm_cls in mamba-ssm 1.x, so pass that by name"
            )
        if mlp is not None:
            self.norm2 = norm_cls(dim)
        self.mlp = mlp

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Add the last layer's update to the stream, and compute this one's.

        Args:
            hidden_states: The last layer's update, or the embeddings: (batch, L, dim).
            residual: The stream before that update. None in the first layer.
            inference_params: mamba-ssm's cache, for the mixer.
            **mixer_kwargs: For the mixer too.

        Returns:
            This layer's update, and the stream without it.
        """
        options = self.fused_add_norm, self.residual_in_fp32
        normed, stream = add_and_norm(self.norm, hidden_states, residual, *options)
        update = self.mixer(normed, inference_params=inference_params, **mixer_kwargs)
        mlp = getattr(self, "mlp", None)  # One that mamba-ssm 1.x pickled has no such attribute.
        if mlp is None:
            return update, stream
        normed, stream = add_and_norm(self.norm2, update, stream, *options)
        return mlp(normed), stream

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **keywords: Any
    ) -> Any:
        """The mixer's."""
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **keywords)


def add_and_norm(
    norm: Any, update: Tensor, stream: Tensor | None, fused: bool, in_fp32: bool
) -> tuple[Tensor, Tensor]:
    """The stream with its update added: normalised, and as it is."""
    is_rms = isinstance(norm, RMSNorm)
    forward = RMSNorm.forward if is_rms else nn.LayerNorm.forward
    if fused and only_runs(norm, forward) and is_plain(norm.weight) and norm.weight is not None:
        return layer_norm_fn(
            *(update, norm.weight, norm.bias, stream),
            eps=norm.eps,
            prenorm=True,
            residual_in_fp32=in_fp32,
            is_rms_norm=is_rms,
        )
    stream = update if stream is None else update + stream
    dtype = getattr(getattr(norm, "weight", None), "dtype", update.dtype)
    # Our norm takes the stream at its full width, where fp16 might overflow. Others may not.
    normed = norm(stream).to(dtype) if is_rms else norm(stream.to(dtype))
    return normed, widen(stream) if in_fp32 else stream


class GatedMLP(nn.Module):
    """mamba-ssm's MLP: half of fc1's output gates the other half, and fc2 projects that down."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = 8 * in_features // 3 if hidden_features is None else hidden_features
        width += -width % multiple_of
        self.fc1 = nn.Linear(in_features, 2 * width, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(width, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, dim=-1)
        return self.fc2(value * self.activation(gate))


@torch.no_grad()
def initialise(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """mamba-ssm's `_init_weights`, for `Module.apply`. It draws the same random numbers."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    has_bias = isinstance(module, nn.Linear) and module.bias is not None
    if has_bias and not getattr(module.bias, "_no_reinit", False):
        nn.init.zeros_(module.get_parameter("bias"))
    for name, weight in module.named_parameters() if rescale_prenorm_residual else ():
        # These write to the stream, whose variance should not grow with depth. They are drawn
        # afresh, as nn.Linear draws them, since a model and its parts may each apply this.
        if name in ("out_proj.weight", "fc2.weight"):
            nn.init.kaiming_uniform_(weight, a=math.sqrt(5))
            weight.div_(math.sqrt(n_residuals_per_layer * n_layer))
