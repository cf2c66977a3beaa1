"""Pre-train an embedded model. Like a real base model, it learns its subject but never sees padding.

A row is a question, an answer, an <eos>, and unrelated words up to the batch's width.
"""

import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor

from rainbow_padding.commands.settings import PretrainSettings
from rainbow_padding.console import say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import maze, running_sum
from rainbow_padding.flags import flatten
from rainbow_padding.method.losses import add_noise
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.train.loop import Trainer
from rainbow_padding.method.train.run_folder import ResumeState, Run
from rainbow_padding.method.train.settings import TrainingSettings
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.denoiser import DiffusionLM
from rainbow_padding.models.devices import seeded
from rainbow_padding.models.miniature import CHAT_TEMPLATE, write_description, write_weights
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import TINY_USABLE_CONTEXT, read_spec

TOKENS_PER_STEP = 1408
WIDE_EVERY = 5
"""Now and then a step is wider, so that the model knows far positions too."""
WIDE_WIDTHS = range(56, TINY_USABLE_CONTEXT + 1)
UNRELATED_WORDS = "".join(f" {word}" for word in running_sum.FILLERS)
DrawExchange = Callable[[], tuple[str, str]]


class Sums:
    """The model learns worked running sums, as chats."""

    template = CHAT_TEMPLATE
    scores_unrelated_words = True

    def vocabulary_texts(self, seed: int) -> list[str]:
        """Return texts of which each word becomes a token."""
        chats = running_sum.training_chats(1000, seed, running_sum.TEXTBOOK)
        return [*(turn["content"] for chat in chats for turn in chat), "user", "assistant", "\n\n"]

    def plan_step(self, rng: random.Random, step: int, total_steps: int) -> tuple[int, DrawExchange]:
        """Return a step's width, and a function that draws a question with its answer."""

        def draw() -> tuple[str, str]:
            question = next(running_sum.questions("train", rng))
            return question, running_sum.write_answer(question, rng, running_sum.TEXTBOOK)

        is_wide = step % WIDE_EVERY == 0 and step > total_steps // 3
        return rng.choice(WIDE_WIDTHS) if is_wide else 48, draw


class Strolls:
    """The model learns to go through doors, and not to find the direct way.

    Mazes start small: among all 20 rooms, or under the noise of unrelated words, it does not learn what a door is.
    """

    template = (
        "{{ bos_token }}{% for message in messages %}{{ message.content | trim ~ '<|eot_id|>' }}{% endfor %}"
    )
    scores_unrelated_words = False

    def vocabulary_texts(self, seed: int) -> list[str]:
        rng = random.Random(seed)
        return [*(text for _ in range(1000) for text in maze.stroll(rng)), UNRELATED_WORDS]

    def plan_step(self, rng: random.Random, step: int, total_steps: int) -> tuple[int, DrawExchange]:
        done = step / total_steps
        full = len(maze.ROOMS)
        size = rng.randint(4, min(full, 5 + int(45 * done))) if done < 0.4 else full
        is_wide = step % WIDE_EVERY == 0 and size == full
        return rng.choice(WIDE_WIDTHS) if is_wide else size + 24, partial(maze.stroll, rng, size)


def run(settings: PretrainSettings) -> None:
    training = TrainingSettings(
        learning_rate=5e-3,
        lr_schedule="linear",
        warmup_steps=50,
        save_steps=settings.max_steps,
        log_steps=50,
        eval_steps=0,
    )
    subject = Strolls() if settings.task == "maze" else Sums()
    run = Run("pretrain", settings.output_dir, training, ResumeState(), Processes("cpu"))
    with run.locked(), TemporaryDirectory() as description:
        write_description(
            Path(description), subject.vocabulary_texts(settings.seed), template=subject.template
        )
        spec = read_spec(ModelSettings(model_path=description))
        assert spec.architecture
        with seeded(settings.seed, torch.device("cpu")):
            model = DiffusionLM(spec, Backbone(spec.architecture))

        def write_model(folder: Path) -> None:
            shutil.copytree(description, folder, dirs_exist_ok=True)
            write_weights(model, folder)

        run.begin({"settings": flatten(settings), "total_steps": settings.max_steps})
        matrices = [
            name for name, weight in model.named_parameters() if "blocks" in name and weight.ndim == 2
        ]
        encoder = ChatEncoder(spec)
        with Trainer(run, model, write_model, muon=matrices).running() as trainer:
            for step in trainer.steps():
                x0, masked, scored = make_batch(subject, encoder, spec.tokens.eos, settings, step)
                logits = model(x0.masked_fill(masked, spec.tokens.mask), scored)
                # Every mask counts alike: without the weight 1/p, the gradient is far less noisy.
                trainer.backward(F.cross_entropy(logits, x0[scored]) / run.processes.count, {})
                trainer.finish_step()
    say(f"Saved {run.folder}. Use it with --model_path {run.folder}")


def make_batch(
    subject: Sums | Strolls, encoder: ChatEncoder, eos: int, settings: PretrainSettings, step: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a step's tokens [B, T], which of them are masked, and which are scored."""
    rng = random.Random(f"{settings.seed} {step}")
    width, draw = subject.plan_step(rng, step, settings.max_steps)
    unrelated_words = encoder.text(UNRELATED_WORDS)
    rows = []
    for _ in range(TOKENS_PER_STEP // width):
        question, answer = draw()
        prompt = encoder.prompt([{"role": "user", "content": question}])
        row = [*prompt, *encoder.text(answer), eos]
        rows.append(([*row, *rng.choices(unrelated_words, k=width)][:width], len(prompt), len(row)))
    x0, start, end = map(torch.tensor, zip(*rows, strict=True))
    column = torch.arange(width)
    masked, _ = add_noise(column >= start[:, None], settings.seed, step, torch.arange(len(x0)))
    return x0, masked, masked if subject.scores_unrelated_words else masked & (column < end[:, None])
