"""Who may see whom under any-order causal attention, and the likelihood that this makes a single pass.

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

PROMPT, NEVER = -1, torch.iinfo(torch.long).max
"""The ranks of what all tokens see, and of what none does."""


def ranks(step: Tensor, tie: Tensor | None = None) -> Tensor:
    """[B, L] numbers in reveal order, with gaps. Within a step the lower `tie` (0..L-1) comes first."""
    L = step.shape[1]
    tie = torch.arange(L, device=step.device) if tie is None else tie
    return torch.where(step >= 0, step * L + tie, NEVER)


def before(step: Tensor, L: int) -> Tensor:
    """The horizon of a mask that is filled at `step`."""
    return step * L - 1


def may_see(horizon: Tensor, rank: Tensor, own: Tensor) -> Tensor:
    """[B, T, S] from the queries' horizons [B, T], the keys' ranks [B, S] and each query's `own` key."""
    is_itself = own[..., None] == torch.arange(rank.shape[1], device=rank.device)
    return (rank[:, None] <= horizon[..., None]) | is_itself


def one_pass(model: Denoiser, rows: Trajectories, slots: Tensor, tie: Tensor | None = None) -> Tensor:
    """The states [N, D] that the decoder had for `slots` [B, L] when it revealed them.

    The input is the prompt, the clean tokens, and a mask for each of `slots` at that slot's position. Clean
    tokens that no such mask sees are left out.
    """
    rank, horizon = ranks(rows.step, tie), before(rows.step, slots.shape[1])
    is_seen = rank <= horizon.masked_fill(~slots, PROMPT).amax(dim=1, keepdim=True)
    masks = torch.full_like(rows.x, model.spec.tokens.mask)
    clean, stand_ins = (rows.x, rank, rank), (masks, torch.full_like(rank, NEVER), horizon)
    return _run(model, rows, [(is_seen, torch.zeros_like(slots), *clean), (slots, slots, *stand_ins)])


def all_masked(model: Denoiser, rows: Trajectories, slots: Tensor) -> Tensor:
    """The states [N, D] of diffu-GRPO on an any-order model: masks alone, each seeing those up to its rank."""
    rank, masks = ranks(rows.step), torch.full_like(rows.x, model.spec.tokens.mask)
    is_seen = rank <= rank.masked_fill(~slots, PROMPT).amax(dim=1, keepdim=True)
    return _run(model, rows, [(is_seen, slots, masks, rank, rank)])


def _run(model: Denoiser, rows: Trajectories, canvases: list[tuple[Tensor, ...]]) -> Tensor:
    """One pass over the prompt and `canvases`, each given as [B, L] (kept, read, tokens, rank, horizon)."""
    P, L, device = rows.prompt.shape[1], rows.x.shape[1], rows.x.device
    first = torch.full_like(rows.prompt, PROMPT)
    prompt = rows.in_prompt, torch.zeros_like(rows.in_prompt), rows.prompt, first, first
    on_canvas = rows.prompt_length[:, None] + torch.arange(L, device=device)
    parts = [(*prompt, torch.arange(P, device=device).expand_as(first)), *((*c, on_canvas) for c in canvases)]
    real, read, tokens, rank, horizon, positions = pack(
        *(torch.cat(x, dim=1) for x in zip(*parts, strict=True))
    )
    visible = may_see(horizon, rank.masked_fill(~real, NEVER), torch.arange(real.shape[1], device=device))
    return model.hidden(tokens, read & real, positions=positions, visible=visible, any_order=True)
