"""Changes to (batch, vocab_size) logits, in place, that mamba-ssm makes before it draws a token."""

import math

import torch
from torch import Tensor


def penalise_repeats(
    logits: Tensor, prev_output_tokens: Tensor, repetition_penalty: float = 1.0
) -> Tensor:
    """Lower the logits of each row's earlier tokens, (batch, L)."""
    seen = logits.gather(1, prev_output_tokens)
    lowered = torch.where(seen < 0, seen * repetition_penalty, seen / repetition_penalty)
    return logits.scatter_(1, prev_output_tokens, lowered)


def keep_top_k(logits: Tensor, top_k: int) -> Tensor:
    """Rule out all but the likeliest `top_k` tokens, and those that tie with the last of them."""
    return logits.masked_fill_(logits < logits.topk(top_k).values[..., -1:], -math.inf)


def keep_top_p(logits: Tensor, top_p: float, temperature: float = 1.0) -> Tensor:
    """Rule out all but the fewest tokens whose probability reaches `top_p`. 0 keeps them all."""
    if not 0 < top_p < 1:
        return logits
    chances, tokens = (logits.float() / temperature).softmax(-1).sort(descending=True)
    beyond = chances.cumsum(-1) - chances >= top_p
    return logits.masked_fill_(beyond.scatter(-1, tokens, beyond), -math.inf)


def keep_min_p(logits: Tensor, min_p: float) -> Tensor:
    """Rule out the tokens that are less than `min_p` times as likely as their row's likeliest."""
    return logits.masked_fill_(logits < logits.amax(-1, keepdim=True) + math.log(min_p), -math.inf)
