"""A head that shares the embeddings' weight, through all that would undo or abuse the sharing."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mamba_kernels._runtime import private
from mamba_kernels.nn.projections import is_plain

EMBEDDINGS, HEAD = "backbone.embeddings.weight", "lm_head.weight"

# What PEFT's initialisations do to the layer that they adapt.
_KEEP_THE_WEIGHT = ("gaussian", "orthogonal", "eva")
_SUBTRACT_THE_ADAPTER = ("pissa", "olora")


class Tying(private.Module):
    """For a model with `backbone.embeddings` and `lm_head`."""

    backbone: Any
    lm_head: Any

    def _embeddings(self) -> Any:
        return self.backbone.embeddings

    def _is_tied(self) -> bool:
        weight = getattr(self.lm_head, "weight", None)
        return weight is not None and weight is getattr(self._embeddings(), "weight", None)

    def _tie(self) -> None:
        if not self._is_tied():
            self.lm_head.weight = self._embeddings().weight

    def _keep_tie(self) -> None:
        self._tie_after_load = False
        self.register_load_state_dict_pre_hook(_before_load)
        self.register_load_state_dict_post_hook(_after_load)
        self.register_state_dict_post_hook(_separate_for_trainer)

    def around_conversion(self, convert: Callable[[], object]) -> None:
        """`to_empty`, and moving to or from the meta device, make each layer a new parameter."""
        tied = self._is_tied()
        convert()
        if tied:
            self._tie()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "lm_head" and hasattr(self, name):
            tied = self._is_tied()
            unshare_for(value, self.lm_head)
            self._untied_for_adapter = tied and not self._is_tied()
        elif name == "peft_config" and vars(self).pop("_untied_for_adapter", False):
            self._restore_embeddings(value)
        super().__setattr__(name, value)

    @torch.no_grad()
    def _restore_embeddings(self, configs: dict[str, Any]) -> None:
        """PEFT may take a new adapter out of the head's weight before we could untie the two."""
        for adapter, config in configs.items():
            scheme = getattr(config, "init_lora_weights", True)
            if not isinstance(scheme, str) or scheme.lower() in _KEEP_THE_WEIGHT:
                continue
            if not scheme.lower().startswith(_SUBTRACT_THE_ADAPTER):
                raise ValueError(
                    f"init_lora_weights={scheme!r} may have rewritten the embeddings with the tied "
                    "head: load the model again, and pass exclude_modules=['lm_head']"
                )
            weight = self._embeddings().weight
            weight += self.lm_head.get_delta_weight(adapter).to(weight.dtype)


def unshare_for(wrapper: object, layer: Any) -> None:
    """Merging an adapter adds to its layer's weight, which must not then be the other layer's."""
    if layer is None or layer is wrapper or not isinstance(wrapper, nn.Module):
        return
    inside = list(wrapper.modules())
    if layer in inside and any(hasattr(type(module), "merge") for module in inside):
        _unshare(layer)


def _unshare(layer: nn.Module) -> None:
    if (weight := dict(layer.named_parameters(recurse=False)).get("weight")) is not None:
        layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)


def _before_load(model: Tying, weights: dict[str, Any], prefix: str, *_: object) -> None:
    model._tie_after_load = model._is_tied()
    embeddings, head = weights.get(prefix + EMBEDDINGS), weights.get(prefix + HEAD)
    if model._tie_after_load and embeddings is None and head is not None:
        model._tie_after_load = False  # With `assign`, tying again would discard what was loaded.
    if model._tie_after_load and _differ(embeddings, head) and is_plain(model.lm_head.weight):
        warnings.warn(
            f"{HEAD} differs from {EMBEDDINGS}, so the head is no longer tied to them", stacklevel=2
        )
        model._tie_after_load = False
        _unshare(model.lm_head)


def _after_load(model: Tying, _: object) -> None:
    """`assign=True` gives each layer a new parameter."""
    if model._tie_after_load:
        model._tie()


def _differ(first: Any, second: Any) -> bool:
    if not all(isinstance(x, Tensor) and is_plain(x) and not x.is_meta for x in (first, second)):
        return False
    return first.shape == second.shape and not are_equal(first, second)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN here, or a model that has diverged would seem untied."""
    if first.shape != second.shape:
        return False
    second = second.to(first)
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)


def _separate_for_trainer(model: Tying, weights: dict[str, Any], prefix: str, _: object) -> None:
    """transformers' Trainer hands the state dict to safetensors, which refuses shared memory.

    The copy costs memory and file size, so only programs that have imported the Trainer get one.
    """
    head = weights.get(prefix + HEAD)
    if type(head) is Tensor and "transformers.trainer" in sys.modules and model._is_tied():
        weights[prefix + HEAD] = head.clone()
