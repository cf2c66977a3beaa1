"""The baselines are the published algorithms, written plainly, for batches of prompts of one length.

They are LLaDA's official sampler, Fast-dLLM's, and from d2's release any-order rollouts and a round of StepMerge.
Each sampler returns the canvas [B, G].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from rainbow_padding.method.rl.grpo import advantages, token_loss
from rainbow_padding.method.sampler.schedule import even_tokens_per_step
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import LLADA

PROMPT_MASK_RATE = 0.15
TOKENS_PER_STEP = 2

Past = list[tuple[Tensor, Tensor]]


class PlainLLaDA:
    """This model runs LLaDA's forward pass as the published code does: stock operators, and logits for every token.

    It shares the weights of `model`, those of any LoRA included, and counts the work that it is given.
    """

    def __init__(self, model: Denoiser) -> None:
        assert model.spec.architecture and model.spec.family is LLADA
        self.sizes = model.spec.architecture
        self.tokens = model.spec.tokens
        self.modules = dict(model.network.get_submodule("model.transformer").named_modules())
        exponents = torch.arange(0, self.sizes.head_size, 2) / self.sizes.head_size
        angles = torch.outer(torch.arange(self.sizes.context), 1 / self.sizes.rope_theta**exponents)
        self.cos = angles.cos().repeat(1, 2).to(model.device)
        self.sin = angles.sin().repeat(1, 2).to(model.device)
        self._dtype = model.dtype
        self.passes = 0
        self.tokens_processed = 0

    def __call__(
        self,
        x: Tensor,
        past: Past | None = None,
        start: int = 0,
        *,
        allowed: Tensor | None = None,
        adapter: bool = True,
    ) -> tuple[Tensor, Past]:
        """Return logits [B, T, V] and each layer's keys and values. `x` replaces `past`'s columns from `start`."""
        self.passes += len(x)
        self.tokens_processed += x.numel()
        self._adapter = adapter
        columns = slice(start, start + x.shape[1])
        h = self.modules["wte"](x)
        present = []
        for layer in range(self.sizes.layers):
            block = f"blocks.{layer}."
            y = self._norm(h, block + "attn_norm")
            q = self._rotate(self._heads(y, block + "q_proj"), columns)
            k = self._rotate(self._heads(y, block + "k_proj"), columns)
            v = self._heads(y, block + "v_proj")
            if past:
                past[layer][0][:, :, columns] = k
                past[layer][1][:, :, columns] = v
                k, v = past[layer]
            present.append((k, v))
            mixed = F.scaled_dot_product_attention(q, k, v, None if allowed is None else allowed[:, None])
            h = h + self._linear(mixed.transpose(1, 2).flatten(2), block + "attn_out")
            y = self._norm(h, block + "ff_norm")
            gated = F.silu(self._linear(y, block + "ff_proj")) * self._linear(y, block + "up_proj")
            h = h + self._linear(gated, block + "ff_out")
        return self._linear(self._norm(h, "ln_f"), "ff_out"), present

    def _heads(self, x: Tensor, name: str) -> Tensor:
        heads: Tensor = self._linear(x, name).unflatten(-1, (-1, self.sizes.head_size))
        return heads.transpose(1, 2)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        layer: Any = self.modules[name]
        y = F.linear(x, layer.weight)
        if self._adapter and f"{name}.lora_A" in self.modules:
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                y = y + layer.lora_B["default"](layer.lora_A["default"](x)) * layer.scaling["default"]
        return y

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight: Tensor = self.modules[name].weight
        x = x.float()
        normed: Tensor = x * torch.rsqrt(x.pow(2).mean(dim=-1, keepdim=True) + self.sizes.norm_eps)
        return normed.to(self._dtype) * weight

    def _rotate(self, x: Tensor, columns: slice) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        rotated: Tensor = x * self.cos[columns] + torch.cat([-second, first], dim=-1) * self.sin[columns]
        return rotated.to(self._dtype)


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
    """Run the whole sequence in every step. `trace` [B, G] counts each slot's steps as a mask."""
    mask = model.tokens.mask
    x = F.pad(prompts, (0, gen_length), value=mask)
    for start in range(prompts.shape[1], x.shape[1], block_length):
        for count in even_tokens_per_step(block_length, steps * block_length // gen_length):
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
    """A block's first pass fills the cache, and the block ends once no row has a mask in it."""
    mask = model.tokens.mask
    x = F.pad(prompts, (0, gen_length), value=mask)
    for start in range(prompts.shape[1], x.shape[1], block_length):
        end = start + block_length
        past = None
        counts = iter(even_tokens_per_step(block_length, steps * block_length // gen_length))
        while (x[:, start:end] == mask).any():
            count = 1 if threshold else next(counts)
            if past is None or cache == "none":
                logits, past = model(x)
                _reveal(x, *propose(logits), end, mask, count, threshold)
            else:
                window = x[:, start : end if cache == "dual" else None]
                _reveal(window, *propose(model(window, past, start)[0]), block_length, mask, count, threshold)
    return x[:, -gen_length:]


def propose(logits: Tensor, temperature: float = 0) -> tuple[Tensor, Tensor]:
    """Return the confidence and the token [B, T] at every column, drawn with Gumbel noise."""
    p = logits.softmax(dim=-1)
    if not temperature:
        return p.max(dim=-1)
    x0 = (logits - temperature * (-torch.rand_like(logits).log()).log()).max(dim=-1, keepdim=True).indices
    return p.gather(-1, x0)[..., 0], x0[..., 0]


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


@torch.no_grad()
def any_order_rollouts(
    model: PlainLLaDA, prompts: Tensor, gen_length: int, block_length: int, temperature: float
) -> Tensor:
    """Run the prompt, all revealed tokens and the block's masks in every step, with no cache."""
    x = F.pad(prompts, (0, gen_length), value=model.tokens.mask)
    P = prompts.shape[1]
    rank = torch.where(x == model.tokens.mask, gen_length, -1)
    for done in range(0, gen_length, TOKENS_PER_STEP):
        end = P + (done // block_length + 1) * block_length
        keys = rank[:, None, :end]
        is_earlier = (keys <= rank[:, :end, None]) & (keys < gen_length)
        allowed = is_earlier | torch.eye(end, dtype=torch.bool, device=x.device)
        confidence, x0 = propose(model(x[:, :end], allowed=allowed)[0], temperature)
        confidence = confidence.masked_fill(rank[:, :end] < gen_length, -1)
        chosen = confidence.topk(TOKENS_PER_STEP).indices.sort().values
        x.scatter_(1, chosen, x0.gather(1, chosen))
        rank.scatter_(1, chosen, done + torch.arange(TOKENS_PER_STEP, device=x.device).expand_as(chosen))
    return x[:, P:]


def stepmerge_updates(
    model: PlainLLaDA, optimizer: Optimizer, x: Tensor, segment: Tensor, R: Tensor, N: int, mu: int
) -> None:
    """Learn from one group `x` [G, P + L]. `segment` [G, L] is each token's segment, and R [G] are the rewards.

    Each iteration masks the prompt anew, so the old and the reference policy take mu N passes each.
    """
    P = x.shape[1] - segment.shape[1]
    A = advantages(R[None], scale=False).T
    patterns = [torch.rand(len(x), P, device=x.device) < PROMPT_MASK_RATE for _ in range(mu)]

    def log_probs(pattern: Tensor, n: int, *, adapter: bool = True) -> Tensor:
        xt = x.masked_fill(torch.cat([pattern, segment >= n], dim=1), model.tokens.mask)
        logits = model(xt, adapter=adapter)[0][:, P:]
        return logits.log_softmax(dim=-1).gather(-1, x[:, P:, None])[..., 0]

    with torch.no_grad():
        old = [[log_probs(pattern, n) for n in range(N)] for pattern in patterns]
        ref = [[log_probs(pattern, n, adapter=False) for n in range(N)] for pattern in patterns]
    for i, pattern in enumerate(patterns):
        for n in range(N):
            loss = token_loss(log_probs(pattern, n), old[i][n], ref[i][n], A, epsilon=0.5, beta=0.04).loss
            torch.autograd.backward((loss * (segment == n)).mean())
        optimizer.step()
        optimizer.zero_grad()
