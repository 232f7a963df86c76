"""Decoding: read the prompt in pieces, then take one step for each new token."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mamba_kernels.nn.block import State
from mamba_kernels.nn.checks import check_count, check_number
from mamba_kernels.nn.graphs import Step, replayed
from mamba_kernels.nn.ranks import in_step
from mamba_kernels.nn.sequences import arrange

Prompt = tuple[Tensor, Tensor | None]  # (rows, L), and its mask if it has padding

PROMPT_PIECE = 2048  # tokens read at once
FIRST_ROOM = 256  # for new tokens, where an end token may come before the limit


class Sampler:
    """Chooses each row's next token: the likeliest, unless one of the first three is given."""

    def __init__(
        self,
        temperature: float | None,
        top_k: int | None,
        top_p: float | None,
        generator: torch.Generator | None,
    ) -> None:
        self.temperature = None if temperature is None else check_number("temperature", temperature)
        self.top_k = None if top_k is None else check_count("top_k", top_k, least=0)
        self.top_p = None if top_p is None else check_number("top_p", top_p, most=1)
        self.generator = generator

    def __call__(self, logits: Tensor) -> Tensor:
        """(batch, vocab_size) -> (batch,)."""
        if self.temperature == 0 or (self.temperature, self.top_k, self.top_p) == (None,) * 3:
            return logits.argmax(1)
        chances, tokens = self.candidates(logits)
        choice = torch.multinomial(chances, 1, generator=self.generator)
        return (choice if tokens is None else tokens.gather(1, choice))[:, 0]

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Weights to draw by, and their tokens unless those are the whole vocabulary in order."""
        logits, tokens = logits.float(), None
        if self.top_k or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        # With the largest at zero, no temperature can overflow.
        limits = torch.finfo(torch.float32)
        temperature = min(max(self.temperature or 1.0, limits.tiny), limits.max)
        chances = ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
        if self.top_p is not None:  # The likeliest always stays, since nothing comes before it.
            enough = max(self.top_p, limits.tiny)
            chances = chances.masked_fill(chances.cumsum(1) - chances >= enough, 0)
        return chances, tokens


def generate(
    model: Any,
    input_ids: Tensor | Sequence[Tensor],
    max_new_tokens: int,
    sampler: Sampler,
    eos_token_id: int | Sequence[int] | None,
    cuda_graph: bool,
    attention_mask: Tensor | None = None,
) -> Any:
    limit = check_count("max_new_tokens", max_new_tokens, least=0)
    ends = _check_ends(eos_token_id, getattr(model.lm_head, "out_features", model.vocab_size))
    prompts = _check_prompts(model, input_ids, attention_mask)
    steps_in_place = model._can_step()
    with contextlib.ExitStack() as stack:
        call = model
        if not steps_in_place:  # FSDP2 hooks the root, so a sharded model comes here.
            call = stack.enter_context(in_step(model, prompts[0][0][:1, :1]))
        logits, state = _read_prompts(call, prompts)
        step: Step = functools.partial(_step_by_calling, call, state)
        if steps_in_place:
            step = functools.partial(model._step, state=state)
            if cuda_graph:
                step = stack.enter_context(replayed(step, model, logits.device, limit))
        new = _decode(step, logits, sampler, limit, ends).to(prompts[0][0])

    if isinstance(input_ids, Tensor):
        return torch.cat([input_ids, new], dim=1)
    return [torch.cat(pair) for pair in zip(input_ids, new, strict=True)]


def _decode(step: Step, logits: Tensor, sampler: Sampler, limit: int, ends: list[int]) -> Tensor:
    """The new tokens, (batch, at most `limit`), starting from the prompts' last logits."""
    new = logits.new_empty(
        len(logits), min(limit, FIRST_ROOM) if ends else limit, dtype=torch.int64
    )
    end_tokens, finished = new.new_tensor(ends), None
    for index in range(limit):
        tokens = sampler(logits)
        if ends:
            tokens = (
                tokens if finished is None else torch.where(finished, new[:, index - 1], tokens)
            )
            finished = (tokens[:, None] == end_tokens).any(1)
        if index == new.shape[1]:
            new = torch.cat([new, torch.empty_like(new)], dim=1)
        new[:, index] = tokens
        if index + 1 == limit or (finished is not None and finished.all()):
            return new[:, : index + 1]
        logits = step(tokens)
    return new


def _step_by_calling(model: Any, state: list[State], tokens: Tensor) -> Tensor:
    """Slower than the model's own step, but every hook and wrapper has its turn."""
    logits, state[:] = model(tokens[:, None], state=state, return_state=True, last=1)
    return logits[:, 0]


def _check_ends(eos_token_id: Any, vocab_size: int) -> list[int]:
    if eos_token_id is None:
        return []
    several = isinstance(eos_token_id, (list, tuple)) or getattr(eos_token_id, "ndim", 0) == 1
    given = eos_token_id if several else [eos_token_id]
    ends = [check_count("eos_token_id", end, least=0) for end in given]
    if any(end >= vocab_size for end in ends):
        raise ValueError(f"eos_token_id must be under {vocab_size}, got {max(ends)}")
    return ends


def _check_prompts(model: Any, input_ids: Any, mask: Any) -> list[Prompt]:
    prompts = [input_ids]
    if isinstance(input_ids, (list, tuple)):
        if not input_ids or not all(isinstance(p, Tensor) and p.ndim == 1 for p in input_ids):
            kinds = [tuple(p.shape) if isinstance(p, Tensor) else type(p) for p in input_ids[:3]]
            raise TypeError(f"input_ids must be a tensor or a list of 1-D tensors, got {kinds}")
        if mask is not None:
            raise ValueError("attention_mask must be None for a list of prompts: none is padded")
        prompts = [prompt[None] for prompt in input_ids]
    for prompt in prompts:
        model.backbone.check_ids(prompt, wait=True)
        if prompt.numel() == 0:
            raise ValueError(f"input_ids must hold a token, got shape {tuple(prompt.shape)}")
    if mask is None:
        return [(prompt, None) for prompt in prompts]
    return [_pad_on_the_left(input_ids, mask)]


def _pad_on_the_left(prompt: Tensor, mask: Any) -> Prompt:
    """So that the last position's logits are those of every row's last token."""
    batch, L = prompt.shape
    mask = mask.cpu() if isinstance(mask, Tensor) else mask
    padding = arrange((batch, L), torch.device("cpu"), attention_mask=mask).padding
    if padding is None:
        return prompt, None
    if not padding.lengths.all():
        row = int(padding.lengths.argmin())
        raise ValueError(f"attention_mask must leave each prompt a token, got none in row {row}")
    real, order = (~padding.padded).sort(stable=True)
    return prompt.gather(1, order.to(prompt.device)), real


def _read_prompts(model: Any, prompts: list[Prompt]) -> tuple[Tensor, list[State]]:
    """The last logits and the state, with a row for each row of each prompt."""
    logits, states = zip(*(_read_prompt(model, *prompt) for prompt in prompts), strict=True)
    return torch.cat(logits), [
        (torch.cat([conv for conv, _ in layer]), torch.cat([ssm for _, ssm in layer]))
        for layer in zip(*states, strict=True)
    ]


def _read_prompt(model: Any, prompt: Tensor, mask: Tensor | None) -> tuple[Tensor, list[State]]:
    state: Any = None
    for start in range(0, prompt.shape[1], PROMPT_PIECE):
        piece = slice(start, start + PROMPT_PIECE)
        padding = {} if mask is None else {"attention_mask": mask[:, piece]}
        logits, state = model(prompt[:, piece], state=state, return_state=True, last=1, **padding)
    return logits[:, 0], state
