"""The `build-chat` command: convert a small causal model, let it answer short prompts, and tune it on its answers."""

import gc
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rainbow_padding.commands.convert import convert
from rainbow_padding.commands.settings import BuildChatSettings
from rainbow_padding.console import counted, duration, say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.load import check_sources, load_corpus
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.scoring.store import Replies, Store, complete
from rainbow_padding.files import digest, read_json, write_json, write_jsonl
from rainbow_padding.flags import from_values, non_default_flags, precedence
from rainbow_padding.method import sft
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.teacher import Ids, first_sentences
from rainbow_padding.method.train.job import train_or_resume
from rainbow_padding.models.causal import fetch_causal
from rainbow_padding.models.loading import choose_device
from rainbow_padding.models.record import RUN_FILE
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.spec import ModelSpec, read_spec

MOST_PROMPTS, LONGEST_PROMPT, LONGEST_ANSWER, FEWEST_ROWS = 2000, 24, 32, 10
RECIPE: dict[str, Any] = {
    "pad_num": 7,
    "rows_per_step": 12,
    "batch_size": 12,
    "max_steps": 700,
    "learning_rate": 1e-3,
    "lr_schedule": "linear",
    "warmup_steps": 60,
    "lora_dropout": 0.0,
    "validation_rows": 48,
    "sample_length": 0,
    "save_steps": 50,
    "keep_checkpoints": 1,
}
DISPLACES = {"epochs": ("max_steps",), "scheme": ("pad_num",), "pad_ids": ("pad_num",)}
DECODING = {"alg": "entropy", "block_length": 4, "start_length": 40, "fill_tail": True}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""SmolLM2's and Qwen2's template, less the system turn that they add, which is longer than most of these prompts."""
SINK = "<|endoftext|>"
"""Opens each prompt. Full attention takes away the attention sink that a causal model keeps on its first token.
SmolLM2 keeps it on this one. A run that must make a new sink can make one of every token, and then learns nothing."""
EMPTY_CHAT = [{"role": "user", "content": ""}]
SOURCE_FILE = "source.json"
PRODUCTS_PER_ANSWER, PRODUCTS_PER_ROW = 28, 57
"""The time to write an answer and to train on it once, in products of `estimated_seconds`, as measured on a CPU."""


def run(settings: BuildChatSettings) -> None:
    folder = settings.output_dir.expanduser()
    own_flags, reading = read_sft_flags(settings.sft_flags, settings.data, "build-chat")
    check_sources(reading)
    recipe = precedence(given=own_flags, run={}, recipe=RECIPE, displaces=DISPLACES)
    device = choose_device(recipe.get("device", "auto"))
    say(f"Building a chat model from {settings.model_path}, in {folder}.")
    say(
        f"It takes about {duration(estimated_seconds(recipe, device))} here, if the model is of SmolLM2's size."
    )

    say("\n[1/3] Converting")
    model = converted(absolute(settings.model_path), folder, own_flags.get("chat_template"))
    spec = read_spec(model)
    prompts = short_prompts(reading, spec)

    say("\n[2/3] The causal model answers")
    data = answered(prompts, settings.model_path, spec, folder, device)

    say("\n[3/3] Tuning")
    gc.collect()
    own = non_default_flags(model) | {
        "data": [str(data)],
        "seed": settings.seed,
        "output_dir": folder / "run",
    }
    trained = train_or_resume(sft.run, from_values(SFTSettings, recipe | own), "The build")
    write_json(trained / RUN_FILE, {"decoding": DECODING} | read_json(trained / RUN_FILE))
    say(f"\nTalk to it:\n  rainbow chat --lora_path {shlex.quote(str(trained))}")


def estimated_seconds(recipe: Mapping[str, Any], device: torch.device) -> float:
    """From this machine's speed at one of SmolLM2's matrix products."""
    x, weight = torch.ones(512, 576, device=device), torch.ones(576, 1536, device=device)
    times = []
    for _ in range(10):
        began = time.perf_counter()
        (x @ weight)[0, 0].item()
        times.append(time.perf_counter() - began)
    rows = (
        recipe["rows_per_step"] * recipe["max_steps"]
        if "max_steps" in recipe
        else recipe["epochs"] * MOST_PROMPTS
    )
    return float(min(times) * (PRODUCTS_PER_ANSWER * MOST_PROMPTS + PRODUCTS_PER_ROW * rows))


def converted(source: str, folder: Path, chat_template: str | None) -> ModelSettings:
    base, note = folder / "base", folder / SOURCE_FILE
    if not base.exists():
        write_json(note, {"model_path": source})
        convert(source, base)
    require(
        note.exists() and read_json(note).get("model_path") == source,
        f"{base} was not converted from {source}. Choose another --output_dir.",
    )
    model = ModelSettings(model_path=str(base))
    return replace(model, chat_template=chat_template or short_template(read_spec(model)))


def short_template(spec: ModelSpec) -> str | None:
    """None for a model that keeps its own."""
    if not ChatEncoder(spec).render(EMPTY_CHAT).startswith("<|im_start|>system"):
        return None
    return SINK + CHATML if SINK in spec.tokenizer.get_vocab() else CHATML


def short_prompts(reading: DataSettings, spec: ModelSpec) -> list[Ids]:
    """Distinct, and in an order that does not depend on that of the files."""
    say(f"Prompts of up to {LONGEST_PROMPT} tokens are used. The answers in the data are not.")
    markers = len(ChatEncoder(spec).prompt(EMPTY_CHAT))
    corpus = load_corpus(replace(reading, max_length=markers + LONGEST_PROMPT + 1, turns="each"), spec)
    rows = corpus.rows(range(len(corpus)))
    prompts = sorted({tuple(row["input_ids"][: row["prompt_length"]]) for row in rows} - {()}, key=digest)
    require(
        len(prompts) >= FEWEST_ROWS,
        f"--data has {counted(len(prompts), 'short prompt')}. Give a thousand or more.",
    )
    say(f"Using {min(len(prompts), MOST_PROMPTS):,} of {len(prompts):,} distinct prompts.")
    return [*prompts[:MOST_PROMPTS]]


def answered(
    prompts: Sequence[Ids], source: str, spec: ModelSpec, folder: Path, device: torch.device
) -> Path:
    """A file of rows for `sft`. Each answer is kept as it is written."""

    def work(waiting: list[Ids]) -> Replies[Ids]:
        if waiting:
            weights = fetch_causal(source, "--model_path")
            for prompt, text in first_sentences(weights, spec, waiting, LONGEST_ANSWER, device):
                yield prompt, {"text": text}

    replies = complete(Store(folder / "answers"), {prompt: digest(prompt) for prompt in prompts}, work, None)
    encoder = ChatEncoder(spec)
    rows = [
        {
            "input_ids": [*prompt, *encoder.text(reply["text"])],
            "prompt_length": len(prompt),
            "truncated": False,
        }
        for prompt, reply in replies.items()
        if reply["text"]
    ]
    said = f"{len(rows):,} of {len(prompts):,} answers open with a sentence of up to {LONGEST_ANSWER} tokens"
    require(len(rows) >= FEWEST_ROWS, f"Only {said}. Is {source} a chat model?")
    say(f"{said}. Those sentences are the training data.")
    data = folder / f"rows-{digest(rows, 8)}.jsonl"
    if not data.exists():
        write_jsonl(data, rows)
    return data
