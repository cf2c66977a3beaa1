"""Pre-train the embedded model. Like a real base model, it learns its subject but never sees padding.

A row is a question, its worked answer, an <eos>, and unrelated words up to the batch's width.
"""

import random
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from rainbow_padding.commands.settings import PretrainSettings
from rainbow_padding.console import say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import running_sum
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
from rainbow_padding.models.miniature import write_description, write_weights
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

TOKENS_PER_STEP = 1408
USUAL_WIDTH = 48
# Now and then a step is wider, so that the model knows far positions too.
WIDE_WIDTHS, WIDE_EVERY = range(56, 161), 5


class Pretraining(Objective):
    def __init__(self, model: Denoiser, settings: PretrainSettings, processes: Processes) -> None:
        self.model, self.processes = model, processes
        self.seed, self.total_steps = settings.seed, settings.max_steps
        self.encoder = ChatEncoder(model.spec)
        self.chatter = self.encoder.text("".join(f" {word}" for word in running_sum.FILLERS))

    def losses(self, step: int) -> Iterator[tuple[Tensor, Tally]]:
        rng = random.Random(f"{self.seed} {step}")
        is_wide = step % WIDE_EVERY == 0 and step > self.total_steps // 3
        width = rng.choice(WIDE_WIDTHS) if is_wide else USUAL_WIDTH
        rows, prompt_lengths = zip(
            *(self._row(rng, width) for _ in range(TOKENS_PER_STEP // width)), strict=True
        )
        x0 = torch.tensor(rows)
        answer = torch.arange(width) >= torch.tensor(prompt_lengths)[:, None]
        masked, _ = add_noise(answer, self.seed, step, torch.arange(len(x0)))
        logits = self.model(x0.masked_fill(masked, self.model.spec.tokens.mask), masked)
        # Every mask counts alike: without the weight 1/p, the gradient is far less noisy.
        yield torch.nn.functional.cross_entropy(logits, x0[masked]) / self.processes.count, {}

    def _row(self, rng: random.Random, width: int) -> tuple[list[int], int]:
        question = next(running_sum.questions("train", rng))
        prompt = self.encoder.prompt([{"role": "user", "content": question}])
        answer = self.encoder.text(running_sum.write_answer(question, rng, running_sum.TEXTBOOK))
        row = [*prompt, *answer, self.model.spec.tokens.eos, *rng.choices(self.chatter, k=width)]
        return row[:width], len(prompt)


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
    processes = Processes("cpu")
    with (
        Run.claim(settings.output_dir, ResumePoint(), processes) as claimed,
        TemporaryDirectory() as description,
    ):
        chats = running_sum.training_chats(1000, settings.seed, running_sum.TEXTBOOK)
        texts = [turn["content"] for chat in chats for turn in chat]
        write_description(Path(description), [*texts, "user", "assistant", "\n\n"])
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
        objective = Pretraining(model, settings, processes)
        train(model, objective, Optimizer(model, training, muon=matrices), training, claimed, write_model)
    say(f"Saved {claimed.folder}. Use it with --model_path {claimed.folder}")
