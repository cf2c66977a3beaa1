"""How a command gets one model's answers: shared out between the processes, timed, and kept as they finish."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property

from rainbow_padding.cost import metered, skip
from rainbow_padding.eval.scoring.arms import Arm
from rainbow_padding.eval.scoring.keys import settings_key
from rainbow_padding.eval.scoring.store import Replies, Reply, Shelf, Store, complete
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.sampler.cost import Watcher, decoding_work, report_steps
from rainbow_padding.method.sampler.loop import Generation, Prompts, Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.loading import choose_device


@dataclass
class Decoder:
    """The weights are loaded when an answer is first found missing."""

    arm: Arm
    processes: Processes
    shelf: Shelf
    seconds_per_batch: float | None = None
    """Of the answers that this process decoded last."""

    @cached_property
    def model(self) -> Denoiser:
        return self.arm.load()

    @cached_property
    def model_key(self) -> list[object]:
        return self.arm.key()

    def sampler(self, settings: SamplerSettings) -> Sampler:
        return Sampler(self.model, settings, self.arm.padding)

    def store(self, settings: SamplerSettings, asked: object) -> Store | None:
        """For this model's answers to `asked`, under these settings."""
        if self.shelf.home is None:  # which spares reading the weights for their key
            return None
        resolved = settings.for_model(self.arm.spec, self.arm.padding)
        device = choose_device(self.arm.settings.device).type
        return Store(self.shelf.folder([self.model_key, device, settings_key(resolved), asked]))

    def decode(
        self,
        settings: SamplerSettings,
        prompts: Prompts,
        label: str,
        show: Callable[[Sampler], AbstractContextManager[Watcher]] | None = None,
    ) -> list[Generation]:
        """All the answers, in order and in every process. `show` takes the place of the progress bar.

        A prompt's place keys its random draws, and names its answer in the store.
        """
        resolved, places = settings.for_model(self.arm.spec, self.arm.padding), range(len(prompts))

        def answer(missing: list[int]) -> Replies[int]:
            skip(decoding_work(resolved, [len(prompts[place]) for place in {*places} - {*missing}]))
            if not missing:
                return
            # A process with no share loads the model too: under FSDP it holds a part of it.
            sampler, mine = self.sampler(settings), self.processes.share(missing)
            work = decoding_work(resolved, [len(prompts[place]) for place in missing])
            some, began = [prompts[place] for place in mine], time.monotonic()
            with (
                nullcontext(_show_nothing) if show else metered(label, len(mine), work) as advance,
                show(sampler) if show else nullcontext(report_steps(advance)) as watch,
            ):
                for index, found in sampler.stream(some, mine, watch):
                    yield mine[index], as_reply(found)
                    advance()
            if some:
                batches = max(1, len(some) / sampler.rows_at_once(some))
                self.seconds_per_batch = (time.monotonic() - began) / batches

        names = {place: str(place) for place in places}
        replies = complete(self.store(settings, prompts), names, answer, self.processes)
        return [Generation(**replies[place]["generation"]) for place in places]


def as_reply(answer: Generation) -> Reply:
    return {"generation": vars(answer), "forward_passes": answer.forward_passes}


def _show_nothing() -> None: ...
