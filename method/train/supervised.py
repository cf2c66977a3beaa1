"""What `sft` and `any-order-sft` share: the corpus, the split into micro-batches, and validation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from rainbow_padding.data.corpus.load import load_corpus, needs_download
from rainbow_padding.data.corpus.store import Corpus
from rainbow_padding.data.settings import DEFAULT_MAX_LENGTH, DataSettings
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.epochs import Epochs
from rainbow_padding.method.train.job import Start, TrainingData
from rainbow_padding.method.train.loop import Objective
from rainbow_padding.method.train.metrics import Tally, as_floats, means
from rainbow_padding.method.train.settings import TrainingSettings

TOKENS = "tokens"
"""The metric that counts what a step feeds."""
Losses = Callable[[Sequence[int], int, int], Iterator[tuple[Tensor, Tally]]]
"""From a step's row indices, the seed and the step: this process's micro-batches of those rows' mean loss."""
Widths = Callable[[list[int], list[int], int, int], list[int]]
"""From a step's lengths, its prompts' lengths, --max_length and the step: the tokens that are fed for each row."""


class SupervisedSettings(Protocol):
    @property
    def corpus(self) -> DataSettings: ...
    @property
    def training(self) -> TrainingSettings: ...
    @property
    def validation_rows(self) -> int: ...


@dataclass
class Supervised(Objective):
    """An objective over the rows of a corpus."""

    epochs: Epochs
    processes: Processes
    losses_of: Losses
    sample: Callable[[], Mapping[str, Any]] = dict
    """What each validation logs besides the losses."""
    validation_losses: Losses | None = None
    """Where they are not those of training."""

    def __post_init__(self) -> None:
        self.total_steps = self.epochs.total_steps

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        return self.losses_of(self.epochs.rows(step), self.epochs.settings.seed, step)

    def validate(self, step: int) -> Mapping[str, Any]:
        """The same rows under the same noise each time, so that a change is the model's."""
        rows, size = self.epochs.validation, self.epochs.settings.rows_per_step
        tallies: list[Tally] = []
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            tallies.append({"loss": (0.0, len(some) / self.processes.count)})
            for loss, tally in (self.validation_losses or self.losses_of)(some, 0, 0):
                tallies.append(as_floats({"loss": (loss * len(some), 0), **tally}))
        scores = means(tally for some in self.processes.gather(tallies) for tally in some)
        return {**{f"val_{name}": value for name, value in scores.items() if name != TOKENS}, **self.sample()}


def training_data(corpus: Corpus, epochs: Epochs, widths: Widths) -> TrainingData:
    work, flags = _workload_of(corpus, epochs, widths), {"max_length": corpus.max_length}
    return TrainingData(corpus.fingerprint, len(corpus), epochs.total_steps, work, flags=flags)


def workload(settings: SupervisedSettings, start: Start, widths: Widths) -> Workload:
    """For a dry run. Data that would have to be fetched is taken to fill --max_length."""
    training, spec = settings.training, start.spec
    if needs_download(settings.corpus, spec):
        length = settings.corpus.max_length or min(DEFAULT_MAX_LENGTH, spec.context)
        (width,) = widths([length], [0], length, 0)
        return Workload(steps=training.max_steps, tokens=None, rows=training.rows_per_step, width=width)
    corpus = load_corpus(settings.corpus, spec)
    return _workload_of(corpus, Epochs(len(corpus), settings.validation_rows, training), widths)


def _workload_of(corpus: Corpus, epochs: Epochs, widths: Widths) -> Workload:
    def fed(step: int) -> list[int]:
        rows = epochs.rows(step)
        return widths(
            corpus.lengths[rows].tolist(), corpus.prompt_lengths[rows].tolist(), corpus.max_length, step
        )

    steps = [fed(step) for step in range(min(epochs.total_steps, epochs.steps_per_epoch))]
    tokens = sum(map(sum, steps)) * epochs.total_steps // len(steps)
    return Workload(steps=epochs.total_steps, tokens=tokens, rows=len(steps[0]), width=max(map(max, steps)))


def tally_by_kind(ce: Tensor, tail: Tensor) -> Tally:
    """Plain cross-entropy [N] by kind of token. `tail` [N] is 0 at the first <eos>, and negative before it."""
    kinds = {"content_loss": tail < 0, "eos_loss": tail == 0, "pad_loss": tail > 0}
    return {name: ((ce.detach() * kind).sum(), kind.sum()) for name, kind in kinds.items()}
