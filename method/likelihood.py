"""Estimate log p(answer | prompt) by Monte Carlo, by the rules of LLaDA's and Dream's own harnesses.

Both mask the answer at random `mc_num` times and average the weighted log-probabilities of the masked tokens.
The departures: the noise levels are spread over all `mc_num` copies rather than over each batch, so the batch
size changes nothing; and equal inputs run once, so one pass serves every one-token choice of a question.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rainbow_padding.errors import require
from rainbow_padding.method.randomness import Stream, keyed_bits, uniform
from rainbow_padding.method.sampler.score import NOT_FINITE, guided_logits
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.spec import ModelSpec

Tokens = tuple[int, ...]
DREAM_EPSILON = 1e-3


class Pair(NamedTuple):
    prompt: Tokens
    answer: Tokens
    key: int = 0
    """The key and the seed fix the pair's masks."""


class Estimate(NamedTuple):
    log_likelihood: float
    forward_passes: int
    """This counts the distinct masked copies that were scored. Pairs that share a copy each count it."""


class _Copy(NamedTuple):
    """A copy is one input to the model. It has a weight in the estimate of each pair that drew it."""

    prompt: Tokens
    xt: Tokens
    weights: dict[int, float]


def stratified_mask_counts(k: int, length: int, copies: int) -> Tensor:
    """Return how many of `length` tokens each copy masks: evenly spread from `k` on, wrapping around."""
    return ((k + torch.arange(copies, dtype=torch.float64) * length / copies).round().long() - 1) % length + 1


def llada_masks(length: int, copies: int, *keys: int) -> tuple[Tensor, Tensor]:
    """Return masks [copies, length] with x uniformly chosen slots each, and their weights L / x."""
    x = stratified_mask_counts(int(keyed_bits(*keys, Stream.MASK_RATE)) % length + 1, length, copies)
    order = keyed_bits(*keys, Stream.MASK, torch.arange(copies)[:, None], torch.arange(length))
    return order.argsort(dim=1, stable=True) < x[:, None], length / x.double()


def dream_masks(length: int, copies: int, *keys: int) -> tuple[Tensor, Tensor]:
    """Return masks [copies, length] that hide each slot with probability p, and their weights 1 / p."""
    t = (uniform(*keys, Stream.MASK_RATE) + torch.arange(copies, dtype=torch.float64) / copies) % 1
    p = (1 - DREAM_EPSILON) * t + DREAM_EPSILON
    u = uniform(*keys, Stream.MASK, torch.arange(copies)[:, None], torch.arange(length))
    return u < p[:, None], 1 / p


MASKS = {"count": llada_masks, "rate": dream_masks}
"""The keys are the values of `Family.likelihood_masks`."""


def closing(spec: ModelSpec) -> Tokens:
    """Return the tokens that follow the answer and are never masked."""
    return (spec.tokens.eos,) if spec.family.likelihood_adds_eos else ()


@dataclass(frozen=True)
class Likelihood:
    model: Denoiser
    mc_num: int = 128
    cfg_scale: float = 0.0
    batch_size: int = 8
    seed: int = 0

    def masks(self, pair: Pair) -> tuple[Tensor, Tensor]:
        rule = MASKS[self.model.spec.family.likelihood_masks]
        return rule(len(pair.answer), self.mc_num, self.seed, pair.key)

    def stream(self, pairs: Sequence[Pair]) -> Iterator[tuple[int, Estimate]]:
        """Yield (index, estimate) as pairs finish. The longest prompts go first."""
        passes: Counter[int] = Counter()
        terms: dict[int, list[float]] = defaultdict(list)
        copies = self._copies(pairs, passes)
        while batch := list(islice(copies, self.batch_size)):
            for copy, log_probs in zip(batch, self._log_probs(batch, pairs), strict=True):
                for (index, weight), log_prob in zip(copy.weights.items(), log_probs, strict=True):
                    terms[index].append(weight * log_prob)
                    if len(terms[index]) == passes[index]:
                        yield index, Estimate(sum(sorted(terms.pop(index))), passes[index])
        yield from ((index, Estimate(0.0, 0)) for index in range(len(pairs)) if not passes[index])

    @torch.no_grad()
    def is_greedy(self, pair: Pair) -> tuple[bool, int]:
        """Return whether revealing the most confident token in each pass writes the answer, and the passes taken."""
        mask = self.model.spec.tokens.mask
        xt = [mask] * len(pair.answer)
        for passes in range(1, len(xt) + 1):
            states = self._states([_Copy(pair.prompt, tuple(xt), {})])
            best = [self._predict(states, chunk).max(dim=-1) for chunk in self.model.chunks(len(states[0]))]
            choice = int(torch.cat([part.values for part in best]).argmax())
            slot = [slot for slot, token in enumerate(xt) if token == mask][choice]
            xt[slot] = int(torch.cat([part.indices for part in best])[choice])
            if xt[slot] != pair.answer[slot]:
                return False, passes
        return True, len(xt)

    def _copies(self, pairs: Sequence[Pair], passes: Counter[int]) -> Iterator[_Copy]:
        """Yield the distinct inputs, prompt by prompt. `passes` has a pair's count before its first copy."""
        order = [index for index, pair in enumerate(pairs) if pair.answer]
        order.sort(key=lambda index: (-len(pairs[index].prompt), pairs[index].prompt))
        for prompt, indices in groupby(order, key=lambda index: pairs[index].prompt):
            drawn: dict[Tokens, dict[int, float]] = defaultdict(lambda: defaultdict(float))
            for index in indices:
                masks, weights = self.masks(pairs[index])
                xts = torch.where(masks, self.model.spec.tokens.mask, torch.tensor(pairs[index].answer))
                scored = masks.any(dim=1)
                for xt, weight in zip(xts[scored].tolist(), weights[scored].tolist(), strict=True):
                    drawn[tuple(xt)][index] += weight / self.mc_num
            passes.update(index for shares in drawn.values() for index in shares)
            yield from (_Copy(prompt, xt, shares) for xt, shares in drawn.items())

    @torch.no_grad()
    def _log_probs(self, batch: Sequence[_Copy], pairs: Sequence[Pair]) -> list[list[float]]:
        """Return the summed log-probability of the masked tokens, for each copy and each pair that drew it."""
        picks = []
        first_row = 0
        terms = 0
        for copy in batch:
            slots = [slot for slot, token in enumerate(copy.xt) if token == self.model.spec.tokens.mask]
            for index in copy.weights:
                answer = pairs[index].answer
                picks += [(row, answer[slot], terms) for row, slot in enumerate(slots, first_row)]
                terms += 1
            first_row += len(slots)
        row, x0, term = torch.tensor(picks, device=self.model.device).unbind(dim=1)
        states = self._states(batch)
        values = torch.zeros(len(picks), device=self.model.device)
        for chunk in self.model.chunks(first_row):
            inside = (row >= chunk.start) & (row < chunk.stop)
            values[inside] = self._predict(states, chunk)[row[inside] - chunk.start, x0[inside]]
        require(not values.isnan().any(), NOT_FINITE)
        sums = iter(torch.zeros(terms).double().index_add(0, term.cpu(), values.cpu().double()).tolist())
        return [list(islice(sums, len(copy.weights))) for copy in batch]

    def _states(self, batch: Sequence[_Copy]) -> list[Tensor]:
        """Return the states [N, D] of the masked slots; under guidance, also with the prompts masked."""
        spec = self.model.spec
        device = self.model.device
        rows = [torch.tensor(copy.prompt + copy.xt + closing(spec)) for copy in batch]
        tokens = pad_sequence(rows, batch_first=True, padding_value=spec.tokens.eos).to(device)
        column = torch.arange(tokens.shape[1], device=device)
        in_prompt = column < torch.tensor([len(copy.prompt) for copy in batch], device=device)[:, None]
        lengths = [len(row) for row in rows]
        visible = None if len(set(lengths)) == 1 else column < torch.tensor(lengths, device=device)[:, None]
        slots = (tokens == spec.tokens.mask) & ~in_prompt
        views = [tokens, tokens.masked_fill(in_prompt, spec.tokens.mask)] if self.cfg_scale else [tokens]
        return [self.model.hidden(view, slots, visible=visible) for view in views]

    def _predict(self, states: list[Tensor], chunk: slice) -> Tensor:
        return guided_logits(self.model, states, chunk, self.cfg_scale).log_softmax(dim=-1)
