"""MambaLM: against transformers, decoding, compiling and training on two processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mamba_kernels.nn import MambaLM, generation
from models import assert_same_gradients, next_token_loss, small_model, transformers_model
from reference import relative_error


def test_matches_transformers(device):
    theirs, ours = transformers_model(), MambaLM(64, 16, 2, device=device)
    ours.load_state_dict(theirs.state_dict())
    tokens = torch.randint(64, (2, 16))
    expected, logits = theirs(tokens, labels=tokens), ours(tokens.to(device))
    assert (logits.cpu() - expected.logits).abs().max() < 1e-4
    expected.loss.backward()
    next_token_loss(logits, tokens.to(device)).backward()
    assert_same_gradients(ours, theirs)

    greedy = theirs.generate(tokens, max_new_tokens=24, do_sample=False)
    assert greedy[:, 16:].unique().numel() > 8  # A model that repeats itself would prove nothing.
    for cuda_graph in (True, False):
        found = ours.generate(tokens.to(device), 24, cuda_graph=cuda_graph)
        assert torch.equal(found.cpu(), greedy)


def test_packed_and_carried_sequences():
    model, tokens = small_model(), torch.randint(64, (1, 12))
    first, state = model(tokens[:, :5], return_state=True)
    torch.testing.assert_close(
        torch.cat([first, model(tokens[:, 5:], state=state)], 1), model(tokens)
    )
    packed = model(tokens, cu_seqlens=torch.tensor([0, 5, 12]))
    torch.testing.assert_close(packed, torch.cat([first, model(tokens[:, 5:])], 1))
    torch.testing.assert_close(model(tokens, last=2), model(tokens)[:, -2:])


def test_generate_reads_a_long_prompt_in_pieces(monkeypatch):
    model, prompt = small_model(), torch.randint(64, (2, 11))
    expected, lengths = model.generate(prompt, 4), []
    monkeypatch.setattr(generation, "PROMPT_PIECE", 4)
    model.backbone.embeddings.register_forward_hook(lambda _, x, __: lengths.append(x[0].shape[1]))
    assert torch.equal(model.generate(prompt, 4), expected)
    assert lengths == [4, 4, 3, 1, 1, 1]


def test_generate_takes_prompts_of_different_lengths():
    model, prompts = small_model(), [torch.randint(64, (length,)) for length in (1, 7, 3)]
    for prompt, result in zip(prompts, model.generate(prompts, 5), strict=True):
        assert torch.equal(result, model.generate(prompt[None], 5)[0])
    assert torch.equal(model.generate(prompts[1][None], 0)[0], prompts[1])


def test_generate_stops_at_the_end_token():
    model, prompt = small_model(tie_embeddings=False), torch.randint(64, (2, 3))
    free = model.generate(prompt, 8)[:, 3:].tolist()
    end = next(token for token in free[0][1:-1] if token not in free[1])
    stop = free[0].index(end) + 1
    assert model.generate(prompt[:1], 8, eos_token_id=end)[0, 3:].tolist() == free[0][:stop]
    both = model.generate(prompt, 8, eos_token_id=end)[:, 3:].tolist()
    assert both == [free[0][:stop] + [end] * (8 - stop), free[1]]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1.0, None, None, [1, 4, 2, 3]),
        (0.5, None, None, [1, 16, 4, 9]),
        (None, 3, None, [0, 4, 2, 3]),
        (None, 99, 0.65, [0, 4, 0, 3]),
        (None, None, 1e-6, [0, 1, 0, 0]),
        (0.0, 3, None, [0, 1, 0, 0]),
        (1e-300, None, None, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_distribution(temperature, top_k, top_p, weights):
    logits = torch.tensor([1.0, 4, 2, 3]).log().expand(20_000, 4)
    counts = generation.Sampler(temperature, top_k, top_p, None)(logits).bincount(minlength=4)
    expected = torch.tensor(weights) / sum(weights)
    assert torch.equal(counts == 0, expected == 0)
    assert (counts / 20_000 - expected).abs().max() < 0.015


def test_sampling_repeats_with_its_generator(device):
    model, prompt = small_model(device=device), torch.randint(64, (2, 16), device=device)
    first, same, other = (
        model.generate(prompt, 20, top_k=9, generator=torch.Generator(device).manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, same) and not torch.equal(first, other)


@pytest.mark.parametrize(
    "bad",
    [
        {"input_ids": torch.tensor([[64]])},
        {"input_ids": torch.tensor([[-1]])},
        {"input_ids": torch.tensor([1])},
        {"input_ids": torch.ones(1, 1)},
        {"input_ids": torch.ones(1, 0, dtype=torch.int64)},
        {"input_ids": [[1, 2]]},
        {"max_new_tokens": -1},
        {"temperature": -1.0},
        {"top_k": 0},
        {"top_p": 0.0},
        {"eos_token_id": 64},
    ],
)
def test_generate_refuses(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
        small_model().generate(**{"input_ids": torch.tensor([[1]]), "max_new_tokens": 1, **bad})


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_as_one_graph_for_any_length(device, packed):
    torch.compiler.reset()
    model, eager = (small_model(n_layer=1, device=device) for _ in range(2))
    eager.load_state_dict(model.state_dict())
    # Inductor takes a minute and a C++ compiler on a CPU; aot_eager traces the same two graphs.
    backend = "inductor" if device.type == "cuda" and not packed else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for L, stance in (80, "default"), (96, "fail_on_recompile"):
        tokens = torch.randint(64, (1 if packed else 2, L), device=device)
        options = {"cu_seqlens": torch.tensor([0, 3, 3, 9, L], device=device)} if packed else {}
        with torch.compiler.set_stance(stance):
            logits = compiled(tokens, **options)
        expected = eager(tokens, **options)
        assert relative_error(logits, expected) < 1e-5
        (next_token_loss(logits, tokens) + next_token_loss(expected, tokens)).backward()
        assert_same_gradients(model, eager)


def test_two_processes_match_one(tmp_path):
    model, tokens = small_model(), torch.randint(64, (4, 9))
    torch.save((model.state_dict(), tokens), tmp_path / "given.pt")
    script = Path(__file__).parents[1] / "support/two_processes.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run([*torchrun, *local, script, tmp_path], check=True, timeout=240, env=environment)

    next_token_loss(model(tokens), tokens).backward()
    for rank in range(2):
        gradients = torch.load(tmp_path / f"{rank}.pt")
        for name, parameter in model.named_parameters():
            assert relative_error(gradients[name], parameter.grad) < 1e-5, name
