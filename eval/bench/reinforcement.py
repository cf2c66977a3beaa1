"""Time RL, for one group of six completions, beside what d2's release does."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.task import Grade, Item, Task
from rainbow_padding.eval.bench import baselines, timing
from rainbow_padding.eval.bench.baselines import PlainLLaDA
from rainbow_padding.eval.bench.decoding import run_baseline, run_sampler, trained_model
from rainbow_padding.eval.bench.settings import BenchSettings
from rainbow_padding.eval.bench.timing import Measures, Part, random_prompts, speedup, take_turns
from rainbow_padding.flags import override
from rainbow_padding.method.processes import Processes
from rainbow_padding.method.rl.objective import GRPO, encode
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.train.optimizer import Optimizer
from rainbow_padding.models.lora.tuning import Tuning, tune
from rainbow_padding.models.settings import AdapterSettings

G = 6
PROMPT_LENGTH = 128
CANVAS = 256
BLOCK_LENGTH = 32
TEMPERATURE = 0.9
# d2's Sudoku recipe with eight segments:
L = 128
T = 64
N = 8
MU = 8
ADAPTER = AdapterSettings(lora_rank=8, lora_dropout=0, lora_targets=("q_proj", "k_proj", "v_proj", "up_proj"))
"""These are the release's targets, at its ratio of rank to width."""


def any_order(settings: BenchSettings) -> Part:
    model = timing.random_llada(settings.device)
    prompts = random_prompts(1, PROMPT_LENGTH) * G
    shape = {"gen_length": CANVAS, "block_length": BLOCK_LENGTH, "temperature": TEMPERATURE}
    sampler = override(SamplerSettings(), shape | {"steps": CANVAS // 2, "any_order": True})
    release = partial(run_baseline, PlainLLaDA(model), baselines.any_order_rollouts, prompts, **shape)
    contenders = {"d2's release": release, "ours": partial(run_sampler, model, sampler, prompts)}
    rows = take_turns(contenders, settings.repeats)
    for row in rows.values():
        row["mean_length"] = sum(map(len, row.pop("answers"))) / G
    return {"any_order_vs_d2": speedup(rows, "ours", "d2's release")}, rows


def stepmerge(settings: BenchSettings) -> Part:
    """The random model never ends an answer. The variant that masks the prompt is timed once."""
    tuning = tune(timing.random_llada(settings.device), ADAPTER, seed=0)
    task = Checksum()
    rows = time_rounds(tuning, task, settings)
    rate = baselines.PROMPT_MASK_RATE
    masked = partial(_our_round, tuning, task, Processes(settings.device), rate)
    rows |= take_turns({f"ours, --prompt_mask_rate {rate}": masked}, 1)
    return {"stepmerge_vs_d2": speedup(rows, "ours", "d2's release")}, rows


def stepmerge_trained(settings: BenchSettings) -> Part:
    """Time the same round on the trained miniature, whose answers end."""
    tuning = tune(trained_model(settings), ADAPTER, seed=0)
    rows = time_rounds(tuning, _RunningSum(), settings)
    return {"stepmerge_trained_vs_d2": speedup(rows, "ours", "d2's release")}, rows


def stepmerge_8b(settings: BenchSettings) -> Part:
    adapter = replace(ADAPTER, lora_rank=timing.WIDTH // 32)
    rows = time_rounds(tune(timing.random_8b(settings.device), adapter, seed=0), Checksum(), settings)
    return {"stepmerge_8b_vs_d2": speedup(rows, "ours", "d2's release")}, rows


def time_rounds(tuning: Tuning, task: Task, settings: BenchSettings) -> dict[str, Measures]:
    contenders = {
        "d2's release": partial(_d2_round, tuning, task),
        "ours": partial(_our_round, tuning, task, Processes(settings.device), 0.0),
    }
    return take_turns(contenders, settings.repeats)


class Checksum(Task):
    """A task with prompts of 128 tokens, whose rewards differ whenever texts do, so that no group is skipped."""

    def read(self, split: str) -> Iterator[Item]:
        letters = "XYZ" if split == "train" else "Q"
        return (Item(letter + "#" * (PROMPT_LENGTH - 11), 0) for letter in letters)

    def grade(self, item: Item, text: str) -> Grade:
        return {"correct": False}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        return {"checksum": zlib.crc32(text.encode()) / 2**32}


class _RunningSum(Checksum):
    def read(self, split: str) -> Iterator[Item]:
        sums = ("+3 +9 +4 +2", "+2 +4 +9 +3") if split == "train" else ("+1 +5 +7 +8",)
        return (Item(f"Sum mod 5: {terms}", 0) for terms in sums)


def _our_round(tuning: Tuning, task: Task, processes: Processes, rate: float) -> Measures:
    flags = {"method": "d2-stepmerge", "segments": N, "inner_iterations": MU, "prompt_mask_rate": rate}
    flags |= {"gen_length": L, "steps": T, "block_length": BLOCK_LENGTH, "temperature": TEMPERATURE}
    settings = override(RLSettings(), flags | {"group_size": G, "rows_per_step": G, "batch_size": G})
    objective = GRPO(tuning, task, Padding.for_decoding(tuning.model.spec), settings, processes)
    optimizer = Optimizer(tuning.model, settings.training)
    fed = []
    with tuning.model.network.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape)):
        for step in range(MU):
            for loss, _ in objective.losses(step):
                torch.autograd.backward(loss)
            optimizer.step(settings.training.learning_rate)
    return {"passes": sum(rows for rows, _ in fed) / G, "tokens": sum(shape.numel() for shape in fed) / G}


def _d2_round(tuning: Tuning, task: Task) -> Measures:
    model = PlainLLaDA(tuning.model)
    encoder = ChatEncoder(tuning.model.spec)
    item = task.items("train")[0]
    prompts = torch.tensor([encode(task, encoder, item, training=True)] * G, device=tuning.model.device)
    step = torch.zeros(G, L, dtype=torch.long, device=prompts.device)
    x = baselines.official(model, prompts, L, T, BLOCK_LENGTH, TEMPERATURE, step)
    rewards = [task.rewards(item, encoder.decode(row))["checksum"] for row in x.tolist()]
    R = torch.tensor(rewards, device=x.device)
    trained = [weight for weight in tuning.model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=RLSettings().training.learning_rate, fused=True)
    baselines.stepmerge_updates(model, optimizer, torch.cat([prompts, x], dim=1), step * N // T, R, N, MU)
    return {"passes": model.passes / G, "tokens": model.tokens_processed / G}
