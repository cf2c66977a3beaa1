"""Any-order causal attention gives a completion's likelihood in a single pass. Each kind of token sees:

    prompt token    the prompt
    clean token i   the prompt, and the clean tokens up to its own rank
    mask for i      the prompt, the clean tokens of earlier steps, and itself

So each token has a `rank`, from which on others see it, and a `horizon`, the last rank that it sees. Tokens of
one step are ranked from left to right, where d2's release keeps a waiting list.
"""

import torch
from torch import Tensor

from rainbow_padding.method.trajectories import Trajectories, pack
from rainbow_padding.models.denoiser import Denoiser

PROMPT = -1
NEVER = torch.iinfo(torch.long).max
"""Every token sees a key of rank PROMPT, and no other token sees a key of rank NEVER."""


def ranks(step: Tensor, tie: Tensor | None = None) -> Tensor:
    """Number the slots [B, L] in reveal order, with gaps. Within a step the lower `tie` (0..L-1) comes first."""
    L = step.shape[1]
    tie = torch.arange(L, device=step.device) if tie is None else tie
    return torch.where(step >= 0, step * L + tie, NEVER)


def before(step: Tensor, L: int) -> Tensor:
    """Return the horizon of a mask that is filled at `step`."""
    return step * L - 1


def may_see(horizon: Tensor, rank: Tensor, column: Tensor) -> Tensor:
    """Return the attention mask [B, T, S] from the queries' horizons and columns [B, T] and the keys' ranks."""
    is_itself = column[..., None] == torch.arange(rank.shape[1], device=rank.device)
    return (rank[:, None] <= horizon[..., None]) | is_itself


def one_pass(model: Denoiser, rows: Trajectories, slots: Tensor, tie: Tensor | None = None) -> Tensor:
    """Return the states [N, D] that the decoder had for `slots` [B, L] when it revealed them.

    The input is the prompt, the clean tokens, and a mask for each of `slots` at that slot's position. Clean
    tokens that no such mask sees are left out.
    """
    rank = ranks(rows.step, tie)
    horizon = before(rows.step, slots.shape[1])
    is_seen = rank <= horizon.masked_fill(~slots, PROMPT).amax(dim=1, keepdim=True)
    masks = torch.full_like(rows.x, model.spec.tokens.mask)
    clean = (is_seen, torch.zeros_like(slots), rows.x, rank, rank)
    masked = (slots, slots, masks, torch.full_like(rank, NEVER), horizon)
    return _run(model, rows, [clean, masked])


def all_masked(model: Denoiser, rows: Trajectories, slots: Tensor) -> Tensor:
    """Return the states [N, D] of diffu-GRPO on an any-order model: masks alone, each seeing those up to its rank."""
    rank = ranks(rows.step)
    masks = torch.full_like(rows.x, model.spec.tokens.mask)
    is_seen = rank <= rank.masked_fill(~slots, PROMPT).amax(dim=1, keepdim=True)
    return _run(model, rows, [(is_seen, slots, masks, rank, rank)])


def _run(model: Denoiser, rows: Trajectories, canvases: list[tuple[Tensor, ...]]) -> Tensor:
    """Run one pass over the prompt and `canvases`, each given as [B, L] (kept, read, tokens, rank, horizon)."""
    device = rows.x.device
    first = torch.full_like(rows.prompt, PROMPT)
    prompt_positions = torch.arange(rows.prompt.shape[1], device=device).expand_as(first)
    prompt = (rows.in_prompt, torch.zeros_like(rows.in_prompt), rows.prompt, first, first, prompt_positions)
    canvas_positions = rows.prompt_length[:, None] + torch.arange(rows.x.shape[1], device=device)
    parts = [prompt, *((*canvas, canvas_positions) for canvas in canvases)]
    joined = [torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True)]
    real, read, tokens, rank, horizon, positions = pack(*joined)
    visible = may_see(horizon, rank.masked_fill(~real, NEVER), torch.arange(real.shape[1], device=device))
    return model.hidden(tokens, read & real, positions=positions, visible=visible, any_order=True)
