"""What d2's released code does, written plainly: any-order rollouts, and a round of d2-StepMerge."""

import torch
from torch import Tensor

from rainbow_padding.eval.bench.baselines import propose, with_masks
from rainbow_padding.eval.bench.plain import PlainLLaDA
from rainbow_padding.method.rl.grpo import advantages, token_loss

PROMPT_MASK_RATE = 0.15
TOKENS_PER_STEP = 2


@torch.no_grad()
def any_order_rollouts(
    model: PlainLLaDA, prompts: Tensor, gen_length: int, block_length: int, temperature: float
) -> Tensor:
    """The canvas [B, G]. Every step runs the prompt, all revealed tokens and the block's masks, with no cache."""
    x, P = with_masks(model, prompts, gen_length), prompts.shape[1]
    rank = torch.where(x == model.tokens.mask, gen_length, -1)
    for done in range(0, gen_length, TOKENS_PER_STEP):
        end = P + (done // block_length + 1) * block_length
        keys, queries = rank[:, None, :end], rank[:, :end, None]
        allowed = ((keys <= queries) & (keys < gen_length)) | torch.eye(
            end, dtype=torch.bool, device=x.device
        )
        confidence, x0 = propose(model(x[:, :end], allowed=allowed)[0], temperature)
        chosen = (
            confidence.masked_fill(rank[:, :end] < gen_length, -1).topk(TOKENS_PER_STEP).indices.sort().values
        )
        x.scatter_(1, chosen, x0.gather(1, chosen))
        rank.scatter_(1, chosen, done + torch.arange(TOKENS_PER_STEP, device=x.device).expand_as(chosen))
    return x[:, P:]


def stepmerge_updates(
    model: PlainLLaDA,
    optimizer: torch.optim.Optimizer,
    x: Tensor,
    segment: Tensor,
    R: Tensor,
    N: int,
    mu: int,
) -> None:
    """Learn from one group `x` [G, P + L]. `segment` [G, L] owns each token, and R [G] are the rewards.

    Each iteration masks the prompt anew, so the old and the reference policy take mu N passes each.
    """
    P, A = x.shape[1] - segment.shape[1], advantages(R[None], scale=False).T
    patterns = [torch.rand(len(x), P, device=x.device) < PROMPT_MASK_RATE for _ in range(mu)]

    def log_probs(pattern: Tensor, n: int, *, adapter: bool = True) -> Tensor:
        xt = x.masked_fill(torch.cat([pattern, segment >= n], dim=1), model.tokens.mask)
        logits = model(xt, adapter=adapter)[0][:, P:]
        return logits.log_softmax(dim=-1).gather(-1, x[:, P:, None])[..., 0]

    with torch.no_grad():
        old, ref = (
            [[log_probs(p, n, adapter=on) for n in range(N)] for p in patterns] for on in (True, False)
        )
    for i, pattern in enumerate(patterns):
        for n in range(N):
            loss = token_loss(log_probs(pattern, n), old[i][n], ref[i][n], A, epsilon=0.5, beta=0.04).loss
            torch.autograd.backward((loss * (segment == n)).mean())
        optimizer.step()
        optimizer.zero_grad()
