"""Small language models, ours and transformers', stirred so that the scan matters to them."""

import pytest
import torch
import torch.nn.functional as F

from mamba_kernels.nn import MambaLM


@torch.no_grad()
def stirred(model):
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    return model


def small_model(n_layer=2, **options):
    return stirred(MambaLM(64, 16, n_layer, **options))


def transformers_model(family="Mamba", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(**sizes | options, eos_token_id=None)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.generation_config.pad_token_id = None  # Otherwise token 0 in a prompt is masked.
    return stirred(model).eval()


def next_token_loss(logits, tokens):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def assert_same_gradients(model, other):
    expected = dict(other.named_parameters())
    assert dict(model.named_parameters()).keys() == expected.keys()
    for name, parameter in model.named_parameters():
        wanted = expected[name].grad.cpu()
        assert (parameter.grad.cpu() - wanted).norm() <= 1e-4 * wanted.norm(), name
