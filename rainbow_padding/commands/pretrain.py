"""Pre-train an embedded model. Like a real base model, it learns its subject but never sees padding.

A row is a question, an answer, an <eos>, and unrelated words up to the batch's width.
"""

import random
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from rainbow_padding.commands.settings import PretrainSettings
from rainbow_padding.console import say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import maze, running_sum
from rainbow_padding.flags import flatten
from rainbow_padding.method.losses import add_noise
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.loop import Objective, train
from rainbow_padding.method.train.metrics import Tally
from rainbow_padding.method.train.optimizer import Optimizer
from rainbow_padding.method.train.run_folder import ResumePoint, Run
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.denoiser import Denoiser, DiffusionLM
from rainbow_padding.models.miniature import CHAT_TEMPLATE, write_description, write_weights
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import TINY_USABLE_CONTEXT, read_spec

TOKENS_PER_STEP = 1408
WIDE_EVERY = 5
"""Now and then a step is wider, so that the model knows far positions too."""
WIDE_WIDTHS = range(56, TINY_USABLE_CONTEXT + 1)


class Pretraining(Objective, ABC):
    template: str
    scores_unrelated_words: bool

    def __init__(self, model: Denoiser, settings: PretrainSettings, processes: Processes) -> None:
        self.model, self.processes = model, processes
        self.seed, self.total_steps = settings.seed, settings.max_steps
        self.encoder = ChatEncoder(model.spec)
        self.chatter = self.encoder.text("".join(f" {word}" for word in running_sum.FILLERS))

    @staticmethod
    @abstractmethod
    def texts(seed: int) -> list[str]:
        """Each of their words becomes a token."""

    @abstractmethod
    def lesson(self, rng: random.Random, step: int) -> tuple[int, Callable[[], tuple[str, str]]]:
        """A step's width, and how to draw a question with its answer."""

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        rng = random.Random(f"{self.seed} {step}")
        width, draw = self.lesson(rng, step)
        rows = [self._row(*draw(), rng, width) for _ in range(TOKENS_PER_STEP // width)]
        (x0, start, end), column = map(torch.tensor, zip(*rows, strict=True)), torch.arange(width)
        masked, _ = add_noise(column >= start[:, None], self.seed, step, torch.arange(len(x0)))
        scored = masked if self.scores_unrelated_words else masked & (column < end[:, None])
        logits = self.model(x0.masked_fill(masked, self.model.spec.tokens.mask), scored)
        # Every mask counts alike: without the weight 1/p, the gradient is far less noisy.
        yield torch.nn.functional.cross_entropy(logits, x0[scored]) / self.processes.count, {}

    def _row(self, question: str, answer: str, rng: random.Random, width: int) -> tuple[list[int], int, int]:
        prompt = self.encoder.prompt([{"role": "user", "content": question}])
        row = [*prompt, *self.encoder.text(answer), self.model.spec.tokens.eos]
        return [*row, *rng.choices(self.chatter, k=width)][:width], len(prompt), len(row)


class Sums(Pretraining):
    template, scores_unrelated_words = CHAT_TEMPLATE, True

    @staticmethod
    def texts(seed: int) -> list[str]:
        chats = running_sum.training_chats(1000, seed, running_sum.TEXTBOOK)
        return [*(turn["content"] for chat in chats for turn in chat), "user", "assistant", "\n\n"]

    def lesson(self, rng: random.Random, step: int) -> tuple[int, Callable[[], tuple[str, str]]]:
        def draw() -> tuple[str, str]:
            question = next(running_sum.questions("train", rng))
            return question, running_sum.write_answer(question, rng, running_sum.TEXTBOOK)

        is_wide = step % WIDE_EVERY == 0 and step > self.total_steps // 3
        return rng.choice(WIDE_WIDTHS) if is_wide else 48, draw


class Strolls(Pretraining):
    """It learns to go through doors, and not to find the direct way.

    Mazes start small: among all 20 rooms, or under the noise of unrelated words, it does not learn what a door is.
    """

    template = (
        "{{ bos_token }}{% for message in messages %}{{ message.content | trim ~ '<|eot_id|>' }}{% endfor %}"
    )
    scores_unrelated_words = False

    @staticmethod
    def texts(seed: int) -> list[str]:
        rng = random.Random(seed)
        return [
            *(text for _ in range(1000) for text in maze.stroll(rng)),
            " ".join(["", *running_sum.FILLERS]),
        ]

    def lesson(self, rng: random.Random, step: int) -> tuple[int, Callable[[], tuple[str, str]]]:
        done, full = step / self.total_steps, len(maze.ROOMS)
        size = rng.randint(4, min(full, 5 + int(45 * done))) if done < 0.4 else full
        is_wide = step % WIDE_EVERY == 0 and size == full
        return rng.choice(WIDE_WIDTHS) if is_wide else size + 24, partial(maze.stroll, rng, size)


SUBJECTS: dict[str, type[Pretraining]] = {"running_sum": Sums, "maze": Strolls}


def run(settings: PretrainSettings) -> None:
    training = TrainingSettings(
        learning_rate=5e-3,
        lr_schedule="linear",
        warmup_steps=50,
        max_steps=settings.max_steps,
        save_steps=settings.max_steps,
        log_steps=50,
        eval_steps=0,
    )
    processes, subject = Processes("cpu"), SUBJECTS[settings.task]
    with (
        Run.claim(settings.output_dir, ResumePoint(), processes) as claimed,
        TemporaryDirectory() as description,
    ):
        write_description(Path(description), subject.texts(settings.seed), template=subject.template)
        spec = read_spec(ModelSettings(model_path=description))
        assert spec.architecture
        with torch.random.fork_rng([]):
            torch.manual_seed(settings.seed)
            model = DiffusionLM(spec, Backbone(spec.architecture))

        def write_model(folder: Path) -> None:
            shutil.copytree(description, folder, dirs_exist_ok=True)
            write_weights(model, folder)

        matrices = frozenset(
            name for name, weight in model.named_parameters() if "blocks" in name and weight.ndim == 2
        )
        claimed.begin({"command": "pretrain", "settings": flatten(settings)})
        objective = subject(model, settings, processes)
        train(model, objective, Optimizer(model, training, muon=matrices), training, claimed, write_model)
    say(f"Saved {claimed.folder}. Use it with --model_path {claimed.folder}")
