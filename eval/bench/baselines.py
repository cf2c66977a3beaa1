"""LLaDA's official sampler and Fast-dLLM's, for batches of prompts of one length."""

import torch
from torch import Tensor

from rainbow_padding.eval.bench.plain import PlainLLaDA


@torch.no_grad()
def official(
    model: PlainLLaDA,
    prompts: Tensor,
    gen_length: int,
    steps: int,
    block_length: int,
    temperature: float = 0,
    trace: Tensor | None = None,
) -> Tensor:
    """The canvas [B, G]. Every step runs the whole sequence. `trace` [B, G] counts each slot's steps as a mask."""
    x, mask = with_masks(model, prompts, gen_length), model.tokens.mask
    for start in range(prompts.shape[1], x.shape[1], block_length):
        for count in _counts(block_length, steps * block_length // gen_length):
            _reveal(x, *propose(model(x)[0], temperature), start + block_length, mask, count, None)
            if trace is not None:
                trace += x[:, -gen_length:] == mask
    return x[:, -gen_length:]


@torch.no_grad()
def fast_dllm(
    model: PlainLLaDA,
    prompts: Tensor,
    gen_length: int,
    steps: int,
    block_length: int,
    cache: str,
    threshold: float | None,
) -> Tensor:
    """The canvas [B, G]. A block's first pass fills the cache, and the block ends once no row has a mask in it."""
    x, mask = with_masks(model, prompts, gen_length), model.tokens.mask
    for start in range(prompts.shape[1], x.shape[1], block_length):
        end, past = start + block_length, None
        counts = iter(_counts(block_length, steps * block_length // gen_length))
        while (x[:, start:end] == mask).any():
            count = 1 if threshold else next(counts)
            if past is None or cache == "none":
                logits, past = model(x)
                _reveal(x, *propose(logits), end, mask, count, threshold)
            else:
                window = x[:, start : end if cache == "dual" else None]
                _reveal(window, *propose(model(window, past, start)[0]), block_length, mask, count, threshold)
    return x[:, -gen_length:]


def with_masks(model: PlainLLaDA, prompts: Tensor, gen_length: int) -> Tensor:
    return torch.cat([prompts, prompts.new_full((len(prompts), gen_length), model.tokens.mask)], dim=1)


def propose(logits: Tensor, temperature: float = 0) -> tuple[Tensor, Tensor]:
    """The confidence and the token [B, T] at every column, drawn with Gumbel noise."""
    p = logits.softmax(dim=-1)
    if not temperature:
        return p.max(dim=-1)
    x0 = (logits - temperature * (-torch.rand_like(logits).log()).log()).max(dim=-1, keepdim=True).indices
    return p.gather(-1, x0)[..., 0], x0[..., 0]


def _counts(slots: int, steps: int) -> list[int]:
    return [len(range(step, slots, steps)) for step in range(steps)]


def _reveal(
    x: Tensor, confidence: Tensor, x0: Tensor, end: int, mask: int, count: int, threshold: float | None
) -> None:
    """Write the `count` most confident of `x0` before column `end` into `x`, and any above `threshold`."""
    confidence[:, end:] = -1
    confidence = confidence.masked_fill(x != mask, -1)
    chosen = torch.zeros_like(x, dtype=torch.bool).scatter(1, confidence.topk(count).indices, True)
    if threshold:
        chosen |= confidence >= threshold
    x.copy_(torch.where(chosen & (confidence >= 0), x0, x))
