"""What transformers' Trainer and PEFT expect of a language model. Neither is imported."""

import dataclasses
import json
from typing import Any, Self

from torch import nn

from mamba_kernels._runtime import private
from mamba_kernels.nn.backbone import Checkpointing
from mamba_kernels.nn.checks import check_count

# What they and their collators pass to `forward` unasked.
_REPEATS_THE_PACKING = ("cu_seq_lens_k", "max_length_q", "max_length_k")
_MUST_BE_OFF = ("output_attentions", "output_hidden_states", "use_cache")
_READ = ("cu_seq_lens_q", "num_items_in_batch", "return_dict")


@dataclasses.dataclass
class Config:
    """A description for those tools to read and annotate. Only its token ids are saved."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    bos_token_id: Any = None
    eos_token_id: Any = None
    pad_token_id: Any = None
    use_cache: bool = False
    # Not "mamba", for which PEFT refuses adapters on the layers that transformers leaves uncalled.
    model_type: str = "mamba_kernels"

    def get_text_config(self, **_: Any) -> Self:
        return self

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str) + "\n"


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _MUST_BE_OFF and value:
            raise ValueError(f"{name} must be off for MambaLM, got {value!r}")
        if name not in _REPEATS_THE_PACKING + _MUST_BE_OFF + _READ:
            raise TypeError(f"MambaLM.forward() got an unexpected keyword argument {name!r}")


class _OfTheEmbeddings:
    """An attribute of their weight. Unlike a property, it gives way to one that a program sets."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        return getattr(next(model.backbone.embeddings.parameters()), self.name)


class Trainable(private.Module):
    """For a model with a `backbone` and an `lm_head`."""

    backbone: Any
    lm_head: Any

    accepts_loss_kwargs = True  # The loss is divided by the tokens of all accumulated batches,
    loss_type = "ForCausalLM"  # counted after the shift.
    # To smooth labels the Trainer computes the loss itself, and shifts only for a name it knows.
    known_as = "MambaForCausalLM"
    device, dtype = _OfTheEmbeddings(), _OfTheEmbeddings()
    generation_config = None
    _keys_to_ignore_on_save = None

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.embeddings

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        every_n_layers: int = 1,
        offload: bool = False,
    ) -> None:
        """In training, keep only each layer's input for backward, and run the layer again there.

        Args:
            gradient_checkpointing_kwargs: For `torch.utils.checkpoint.checkpoint`. It is never
                reentrant, so adapters get their gradients behind frozen embeddings.
            every_n_layers: Treat only every nth layer so.
            offload: Whether the inputs wait on the CPU.
        """
        options = {**(gradient_checkpointing_kwargs or {}), "use_reentrant": False}
        every_n_layers = check_count("every_n_layers", every_n_layers)
        self.backbone.checkpointing = Checkpointing(every_n_layers, offload, options)

    def gradient_checkpointing_disable(self) -> None:
        self.backbone.checkpointing = None

    def activation_checkpointing_enable(
        self, activation_checkpointing_kwargs: dict[str, Any] | None = None, **options: Any
    ) -> None:
        """transformers' newer name."""
        self.gradient_checkpointing_enable(activation_checkpointing_kwargs, **options)

    activation_checkpointing_disable = gradient_checkpointing_disable

    def enable_input_require_grads(self) -> None:
        """Scripts call this for the sake of reentrant checkpoints. Ours have no need of it."""

    def prepare_inputs_for_generation(self, *_: Any, **__: Any) -> None:
        """PEFT takes this name from a causal model, and then calls the model's own `generate`."""
        raise NotImplementedError("MambaLM decodes with its own generate(), not transformers'")

    def _refuse_virtual_tokens(self) -> None:
        """Prompt tuning puts its own method here while it generates, and would go unheard."""
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:
            raise NotImplementedError("MambaLM.generate cannot add prompt tuning's virtual tokens")
