"""Decoding: read the prompt in pieces, then take one step for each new token."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mamba_kernels._runtime.private import has_hooks
from mamba_kernels.nn.block import State
from mamba_kernels.nn.checks import check_count, check_tokens

PROMPT_PIECE = 2048  # tokens read at once
LEAST_REPLAYS = 16  # Capturing a graph costs as much as several steps.


@dataclass(frozen=True)
class Sampler:
    temperature: float | None
    top_k: int | None
    top_p: float | None
    generator: torch.Generator | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be finite and at least 0, got {self.temperature}")
        if self.top_k is not None:
            check_count("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")

    def __call__(self, logits: Tensor) -> Tensor:
        """(batch, vocab_size) -> (batch,)."""
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return logits.argmax(1)
        logits, tokens = logits.float(), None
        if self.top_k is not None or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # With the largest at zero, no temperature can overflow.
        temperature = max(self.temperature or 1.0, torch.finfo(torch.float32).tiny)
        chances = ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        if self.top_p is not None:
            chances = chances.masked_fill(chances.cumsum(1) - chances >= self.top_p, 0)
        choice = torch.multinomial(chances, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(1, choice))[:, 0]


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Tensor],
    max_new_tokens: int,
    sampler: Sampler,
    eos_token_id: int | None,
    cuda_graph: bool,
) -> Any:
    check_count("max_new_tokens", max_new_tokens, least=0)
    if eos_token_id is not None:
        check_count("eos_token_id", eos_token_id, least=0)
        if eos_token_id >= model.vocab_size:
            raise ValueError(f"eos_token_id must be under {model.vocab_size}, got {eos_token_id}")
    prompts = _check_prompts(model, input_ids)
    all_logits, states = zip(*(_read_prompt(model, prompt) for prompt in prompts), strict=True)
    logits = torch.cat(all_logits)
    state = [
        (torch.cat([conv for conv, _ in layer]), torch.cat([ssm for _, ssm in layer]))
        for layer in zip(*states, strict=True)
    ]

    step: Callable[[Tensor], Tensor] = functools.partial(model._step, state=state)
    replay = cuda_graph and logits.is_cuda and max_new_tokens > LEAST_REPLAYS
    if replay and not any(map(has_hooks, model.modules())):
        step = _Replayed(step)
    new = prompts[0].new_empty(len(logits), max_new_tokens)
    finished = torch.zeros(len(logits), dtype=torch.bool, device=logits.device)
    for index in range(max_new_tokens):
        tokens = sampler(logits)
        if eos_token_id is not None:
            tokens = tokens.masked_fill(finished, eos_token_id)
            finished = tokens == eos_token_id
        new[:, index] = tokens
        if index + 1 == max_new_tokens or (eos_token_id is not None and finished.all()):
            new = new[:, : index + 1]
            break
        logits = step(tokens)

    if isinstance(input_ids, Tensor):
        return torch.cat([input_ids, new], dim=1)
    return [torch.cat(pair) for pair in zip(input_ids, new, strict=True)]


def _check_prompts(model: Any, input_ids: Any) -> list[Tensor]:
    """The prompts as batches, each (rows, L)."""
    prompts = [input_ids]
    if isinstance(input_ids, (list, tuple)):
        if not input_ids or not all(isinstance(p, Tensor) and p.ndim == 1 for p in input_ids):
            kinds = [tuple(p.shape) if isinstance(p, Tensor) else type(p) for p in input_ids[:3]]
            raise TypeError(f"input_ids must be a tensor or a list of 1-D tensors, got {kinds}")
        prompts = [prompt[None] for prompt in input_ids]
    for prompt in prompts:
        check_tokens(prompt, model.backbone.embeddings.weight, wait=True)
        if prompt.numel() == 0:
            raise ValueError(f"input_ids must hold a token, got shape {tuple(prompt.shape)}")
    return prompts


def _read_prompt(model: Any, prompt: Tensor) -> tuple[Tensor, list[State]]:
    state: Any = None
    for piece in prompt.split(PROMPT_PIECE, dim=1):
        logits, state = model(piece, state=state, return_state=True, last=1)
    return logits[:, 0], state


class _Replayed:
    """Runs a step once, which compiles its kernels, and from then on replays it as a CUDA graph."""

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        with torch.cuda.device(tokens.device):
            if self.graph is None:
                return self._capture(tokens)
            self.tokens.copy_(tokens)
            self.graph.replay()
            return self.logits

    def _capture(self, tokens: Tensor) -> Tensor:
        logits = self.step(tokens)
        self.tokens, graph = tokens.clone(), torch.cuda.CUDAGraph()
        stream = _capture_stream(tokens.device)
        # Capturing runs nothing, so the state moves on only once.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            self.logits = self.step(self.tokens)
        self.graph = graph
        return logits


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each card, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)
