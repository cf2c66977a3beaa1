"""The denoising loop predicts, scores, chooses and commits.

Greedy text is that of the official samplers. The departures cost nothing: a pass that would reveal nothing is
skipped, a row stops once its text is final, the mask token is never drawn, and equal scores go left first.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor

from rainbow_padding.console import warn
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.errors import is_out_of_memory, require
from rainbow_padding.extensions import look_up
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.randomness import Stream, uniform
from rainbow_padding.method.sampler import tail
from rainbow_padding.method.sampler.any_order import AnyOrderPredictor
from rainbow_padding.method.sampler.batch import NOT_YET, Batch
from rainbow_padding.method.sampler.cost import Watcher
from rainbow_padding.method.sampler.orders import ORDERS
from rainbow_padding.method.sampler.predict import CachedPredictor, LivePredictor, Predictor
from rainbow_padding.method.sampler.question import QuestionFinder
from rainbow_padding.method.sampler.schedule import Schedule
from rainbow_padding.method.sampler.score import NOT_FINITE, Proposal, choose, guided_logits, propose
from rainbow_padding.method.sampler.settings import SamplerSettings, rows_per_batch
from rainbow_padding.method.sampler.void import choose_canvas
from rainbow_padding.models import sharding
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.spec import ModelSpec

Prompts = Sequence[Sequence[int]]
MIN_LIVE_LENGTH = 128
MIN_FROZEN_LENGTH = 64
"""Freezing fewer tokens, such as a template's system turn, could change the answer and would save little."""
PREDICTORS = {"none": Predictor, "prefix": CachedPredictor, "dual": CachedPredictor, "live": LivePredictor}


@dataclass(frozen=True)
class Generation:
    """A generation is the answer to one prompt."""

    text: str
    """The text never holds a mask, a pad or another special token."""
    output_ids: list[int]
    """These ids are the canvas up to, but not including, the first <eos> or end-of-turn token."""
    ended: bool
    """This is false when the answer ran out of canvas."""
    pad_count: int
    """This counts the pads among `output_ids`."""
    forward_passes: int
    """A guided pair of passes counts once."""
    tokens_processed: int
    """This counts the tokens fed to the model, over all passes."""
    canvas: list[int] = field(repr=False)
    """This is the whole canvas that was used. Slots after the end stay masks, unless `full_trace` is on."""
    reveal_step: list[int] = field(repr=False)
    """Each slot has the step that revealed it, in the official numbering, or -1."""
    log_probs: list[float] = field(repr=False)
    """Each revealed token has its log-probability under the distribution that it was drawn from."""

    @property
    def length(self) -> int:
        """The paper's response length counts the tokens before the first <eos>."""
        return len(self.output_ids)


def check_prompts(spec: ModelSpec, prompts: Prompts, gen_length: int) -> None:
    """Refuse prompts that are empty or do not fit. It needs no weights, so call it before loading them."""
    for number, prompt in enumerate(prompts, start=1):
        require(len(prompt), f"Prompt {number} has no tokens.")
        is_known = 0 <= min(prompt) <= max(prompt) < spec.rows
        require(is_known, f"Prompt {number} has ids that {spec.name} lacks.")
    if prompts:
        longest = max(range(len(prompts)), key=lambda index: len(prompts[index]))
        what = f"Prompt {longest + 1} ({len(prompts[longest])} tokens) plus the canvas ({gen_length})"
        spec.check_fits(len(prompts[longest]) + gen_length, what, "Lower --gen_length or shorten the prompt.")


class Sampler:
    def __init__(self, model: Denoiser, settings: SamplerSettings, padding: Padding | None = None) -> None:
        self.model = model
        self.spec = model.spec
        self.padding = padding or Padding.for_decoding(self.spec)
        self.settings = settings.for_model(self.spec, self.padding)
        self.schedule = Schedule(self.settings, self.spec.family)
        self.order = look_up(ORDERS, str(self.settings.alg), "--alg")
        self.encoder = ChatEncoder(self.spec)
        self.questions = QuestionFinder(self.encoder)
        self.pads = {*self.padding.pad_ids, *self.spec.tokens.free}
        self.is_void = self.settings.decoder == "void"
        stops = (self.spec.tokens.eos,) if self.is_void else self.spec.tokens.stops
        banned = {*self.padding.pad_ids} if self.is_void else self.pads
        self.stops = torch.tensor(stops, device=model.device)
        self.pad_ids = self.stops.new_tensor(self.padding.pad_ids)
        self.banned = tuple(sorted(banned)) if self.settings.ban_pads else ()
        self.max_rows = sys.maxsize
        """This limit is lowered for good when memory runs out."""
        self.is_sized_to_answer = self.settings.start_length != self.settings.gen_length

    def __call__(self, prompts: Prompts, keys: Sequence[int] | None = None) -> list[Generation]:
        """Return the answers in the order of `prompts`."""
        answers = dict(self.stream(prompts, keys))
        return [answers[index] for index in range(len(prompts))]

    def stream(
        self, prompts: Prompts, keys: Sequence[int] | None = None, watch: Watcher | None = None
    ) -> Iterator[tuple[int, Generation]]:
        """Yield (index, answer) as rows finish. A row's random draws depend on the seed and its key alone.

        The longest prompts go first, so rows in a batch are alike and a lack of memory shows at once.
        """
        check_prompts(self.spec, prompts, self.settings.gen_length)
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        all_keys = torch.tensor(range(len(prompts)) if keys is None else keys)
        while waiting:
            rows = self.rows_at_once([prompts[index] for index in waiting])
            finished = set()
            try:
                for index, answer in self._stream(prompts, all_keys, [*waiting], rows, watch):
                    finished.add(index)
                    yield index, answer
            except (RuntimeError, MemoryError) as error:
                # Under FSDP, the other processes are in the middle of this very pass.
                if rows == 1 or not is_out_of_memory(error) or sharding.shard_count() > 1:
                    raise
                self.max_rows = rows // 2
                warn(f"Out of memory with {rows} prompts at once. Going on with {self.max_rows}.")
            waiting = [index for index in waiting if index not in finished]

    def rows_at_once(self, prompts: Prompts) -> int:
        width = max(map(len, prompts)) + self.settings.gen_length
        return min(self.max_rows, len(prompts), rows_per_batch(self.settings, width, self.model.device.type))

    def _stream(
        self, prompts: Prompts, keys: Tensor, waiting: list[int], rows: int, watch: Watcher | None
    ) -> Iterator[tuple[int, Generation]]:
        width = len(prompts[waiting[0]])

        def admit(count: int) -> Batch:
            index = waiting[:count]
            del waiting[:count]
            return self._start(index, keys[index], [prompts[i] for i in index], width)

        predictor = self._predictor()
        batch = admit(rows)
        while len(batch):
            with torch.inference_mode(self.model.allows_inference_mode), torch.no_grad():
                finished = self._step(batch, predictor)
            if watch:
                watch(batch)
            if finished.any():
                yield from self._answers(batch[finished].to("cpu"))
                staying = (~finished).nonzero()[:, 0]
                predictor.keep(staying)
                batch = batch[staying]
                if waiting:
                    batch += admit(rows - len(batch))

    def _predictor(self) -> Predictor:
        kind = AnyOrderPredictor if self.settings.any_order else PREDICTORS[str(self.settings.cache)]
        return kind(self.model, self.settings)

    def _start(self, index: list[int], keys: Tensor, prompts: Prompts, width: int) -> Batch:
        """Put all-mask canvases after `prompts`, which are stored `width` wide."""
        mask = self.spec.tokens.mask
        slots = (len(prompts), self.settings.gen_length)
        batch = Batch(
            index=torch.tensor(index),
            key=keys,
            prompt=torch.tensor([[*prompt, *[mask] * (width - len(prompt))] for prompt in prompts]),
            prompt_length=torch.tensor([len(prompt) for prompt in prompts]),
            live_length=torch.tensor([self._live_length(prompt) for prompt in prompts]),
            canvas=torch.full(slots, mask),
            size=torch.full_like(keys, self.settings.slots_at_start),
            end=torch.full_like(keys, self.settings.slots_at_start),
            reveal_schedule=self.schedule.for_rows(keys),
            step=torch.full_like(keys, NOT_YET),
            reveal_step=torch.full(slots, NOT_YET),
            log_prob=torch.zeros(slots),
            cached_block=torch.full_like(keys, NOT_YET),
            cached_prompt=torch.full_like(keys, NOT_YET),
            passes=torch.zeros_like(keys),
            tokens_processed=torch.zeros_like(keys),
        ).to(self.model.device)
        if self.is_void and self.is_sized_to_answer:
            with torch.no_grad():
                choose_canvas(batch, Predictor(self.model, self.settings), self.padding.repeated_ids)
        return batch

    def _live_length(self, prompt: Sequence[int]) -> int:
        if self.settings.live_length or self.settings.cache != "live":
            return min(self.settings.live_length or 0, len(prompt))
        length = max(MIN_LIVE_LENGTH, self.questions.question_length(prompt))
        return length if len(prompt) - length >= MIN_FROZEN_LENGTH else len(prompt)

    def _step(self, batch: Batch, predictor: Predictor) -> Tensor:
        """Advance by one forward pass, and return which rows [B] have finished."""
        block, step, count, slots = self._plan(batch)
        active, slots = predictor.narrow(batch, block, count, slots)
        states = predictor.predict(batch, block, active, slots)
        batch.step = torch.where(active, step, batch.step)
        batch.passes = batch.passes + active
        proposal = self._score(batch, states, slots)
        if self.settings.ban_pads and not self.is_void:
            proposal = tail.deprioritize(proposal, batch.slot > self._first_stop(batch)[:, None])
        if self.settings.defer_pads:
            proposal = tail.rank_last(proposal, torch.isin(proposal.token, self.pad_ids))
        grows = self.is_sized_to_answer and not self.is_void
        if grows:
            stop = self._first_stop(batch)
            cramped = tail.needs_longer_canvas(batch, proposal.unbanned_token, slots, stop, self.padding)
            slots = slots & ~cramped[:, None]
        self._commit(batch, proposal, choose(proposal, slots, count, self.settings))
        stop = self._first_stop(batch)
        if grows:
            mask = self.spec.tokens.mask
            tail.grow(batch, cramped | tail.is_full_without_end(batch, stop, mask), self.padding, mask)
        if self.settings.fill_tail:
            tail.fill_tail(batch, stop, self.padding)
        return self._finished(batch, stop)

    def _plan(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each row's block (as its first slot), next step, number of slots due, and slots to choose from."""
        size = self.settings.slots_per_block
        masked = batch.canvas == self.spec.tokens.mask
        block = batch.first(masked).minimum(batch.end - 1) // size * size
        reached = batch.slot < (block + size)[:, None]
        step = batch.step + 1
        if self.settings.is_adaptive:
            count = torch.ones_like(step)
        else:
            revealed = (reached & ~masked).sum(dim=1)
            next_due = batch.reveal_schedule.gather(1, revealed.clamp(max=len(batch.slot) - 1)[:, None])[:, 0]
            if not self.settings.full_trace:
                step = step.maximum(next_due)
            count = (batch.reveal_schedule <= step.minimum(next_due)[:, None]).sum(dim=1) - revealed
        return block, step, count, masked & reached & (batch.slot < batch.end[:, None]) & (count > 0)[:, None]

    def _score(self, batch: Batch, states: list[Tensor], slots: Tensor) -> Proposal:
        """Return the proposals for `slots`, laid out on the canvas as [B, L]."""
        rows, places = slots.nonzero(as_tuple=True)
        parts = []

        @cache
        def draws(stream: Stream, *more: int) -> Tensor:
            return uniform(self.settings.seed, stream, batch.key[rows], batch.step[rows], places, *more)

        def chunk_draws(chunk: slice, *keys: int) -> Tensor:
            return draws(*keys)[chunk]

        for chunk in self.model.chunks(len(rows)):
            logits = guided_logits(self.model, states, chunk, self.settings.cfg_scale)
            draw = partial(chunk_draws, chunk)
            part = propose(logits, places[chunk], draw, self.order, self.settings, self.spec, self.banned)
            parts.append(part)
        flat = parts[0] if len(parts) == 1 else Proposal(*map(torch.cat, zip(*parts, strict=True)))
        require(not flat.log_prob.isnan().any(), NOT_FINITE)
        return Proposal(*(field.new_zeros(slots.shape).index_put_((rows, places), field) for field in flat))

    def _commit(self, batch: Batch, proposal: Proposal, chosen: Tensor) -> None:
        batch.canvas = torch.where(chosen, proposal.token, batch.canvas)
        batch.log_prob = torch.where(chosen, proposal.log_prob, batch.log_prob)
        batch.reveal_step = torch.where(chosen, batch.step[:, None], batch.reveal_step)

    def _first_stop(self, batch: Batch) -> Tensor:
        return batch.first((batch.canvas[..., None] == self.stops).any(dim=-1))

    def _finished(self, batch: Batch, stop: Tensor) -> Tensor:
        first_mask = batch.first(batch.canvas == self.spec.tokens.mask)
        if not self.settings.full_trace:
            return first_mask >= stop.minimum(batch.end)
        follows_schedule = not self.settings.is_adaptive
        return (first_mask >= batch.end) & (batch.step + 1 >= follows_schedule * self.schedule.steps)

    def _answers(self, batch: Batch) -> Iterator[tuple[int, Generation]]:
        stops = self.spec.tokens.stops
        for row, (index, size) in enumerate(zip(batch.index.tolist(), batch.size.tolist(), strict=True)):
            canvas = batch.canvas[row, :size].tolist()
            length = next((slot for slot, token in enumerate(canvas) if token in stops), size)
            words = [token for token in canvas[:length] if token not in self.pads]
            answer = Generation(
                text=self.encoder.decode(words),
                output_ids=canvas[:length],
                ended=length < size or canvas[-1] in self.padding.pad_ids,
                pad_count=length - len(words),
                forward_passes=int(batch.passes[row]),
                tokens_processed=int(batch.tokens_processed[row]),
                canvas=canvas,
                reveal_step=batch.reveal_step[row, :size].tolist(),
                log_probs=batch.log_prob[row, :size].tolist(),
            )
            yield index, answer


def decode(
    sampler: Sampler, prompts: Prompts, processes: Processes, keys: Sequence[int] | None = None
) -> list[Generation]:
    """Return all the answers, in order and in every process. Each process takes a share, and nothing is stored.

    `keys` fix the random draws, and default to the prompts' places.
    """
    places = processes.share(range(len(prompts)), consecutive=True)
    local_keys = places if keys is None else [keys[place] for place in places]
    local_answers = sampler([prompts[place] for place in places], local_keys)
    return [answer for answers in processes.gather(local_answers) for answer in answers]
