"""The `build-chat` command: convert a small causal model, let it answer short prompts, and tune it on its answers."""

import gc
import shlex
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rainbow_padding.commands.convert import SINK, convert
from rainbow_padding.commands.settings import BuildChatSettings
from rainbow_padding.console import counted, duration, say
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus.load import check_sources, load_corpus
from rainbow_padding.data.corpus.store import prompt_of
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import require
from rainbow_padding.eval.core.answers import ANSWERS, AnswerStore, NamedAnswers
from rainbow_padding.eval.core.model import Model
from rainbow_padding.files import digest, locked, read_json, write_json, write_jsonl
from rainbow_padding.flags import from_values, non_default_flags, precedence
from rainbow_padding.method import sft
from rainbow_padding.method.settings import SFTSettings, read_sft_flags
from rainbow_padding.method.teacher import Ids, first_sentences
from rainbow_padding.method.train.tuning_run import train_or_resume
from rainbow_padding.models.causal import fetch_causal
from rainbow_padding.models.devices import choose_device
from rainbow_padding.models.record import RUN_FILE
from rainbow_padding.models.settings import ModelSettings, absolute
from rainbow_padding.models.spec import ModelSpec, read_spec

MAX_PROMPTS = 2000
MAX_PROMPT_TOKENS = 24
MAX_ANSWER_TOKENS = 32
MIN_ROWS = 10
RECIPE: dict[str, Any] = {
    "pad_num": 7,
    "rows_per_step": 12,
    "batch_size": 12,
    "max_steps": 700,
    "learning_rate": 1e-3,
    "lr_schedule": "linear",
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
"""This is SmolLM2's and Qwen2's template, less their system turn, which is longer than these prompts."""
EMPTY_CHAT = [{"role": "user", "content": ""}]
SOURCE_FILE = "source.json"
# Writing an answer, and training on a row, take as long on a CPU as this many products of `estimate_seconds`.
PRODUCTS_PER_ANSWER = 28
PRODUCTS_PER_ROW = 57


def run(settings: BuildChatSettings) -> None:
    folder = settings.output_dir.expanduser()
    sft_flags, reading = read_sft_flags(settings.sft_flags, settings.data, "build-chat")
    check_sources(reading)
    recipe = precedence(given=sft_flags, run={}, recipe=RECIPE, displaces=DISPLACES)
    device = choose_device(recipe.get("device", "auto"))
    say(f"Building a chat model from {settings.model_path}, in {folder}.")
    say(
        f"It takes about {duration(estimate_seconds(recipe, device))} here, if the model is of SmolLM2's size."
    )

    with locked(folder):
        say("\n[1/3] Converting")
        base = convert_once(absolute(settings.model_path), folder, sft_flags.get("chat_template"))
        model = Model.read(base)
        prompts = short_prompts(reading, model.spec)

        say("\n[2/3] The causal model answers")
        data = write_answers(prompts, settings.model_path, model, folder, device)

        say("\n[3/3] Tuning")
        gc.collect()
        recipe |= non_default_flags(model.settings)
        recipe |= {"data": [str(data)], "seed": settings.seed, "output_dir": folder / "run"}
        trained = train_or_resume(sft.run, from_values(SFTSettings, recipe), "The build")
        write_json(trained / RUN_FILE, {"decoding": DECODING} | read_json(trained / RUN_FILE))
    say(f"\nTalk to it:\n  rainbow chat --lora_path {shlex.quote(str(trained))}")


def estimate_seconds(recipe: Mapping[str, Any], device: torch.device) -> float:
    """Estimate the build's time from this machine's speed at one of SmolLM2's matrix products."""
    x = torch.ones(512, 576, device=device)
    weight = torch.ones(576, 1536, device=device)
    times = timeit.repeat(lambda: (x @ weight)[0, 0].item(), number=1, repeat=10)
    rows = recipe["rows_per_step"] * recipe.get("max_steps", 0) or recipe["epochs"] * MAX_PROMPTS
    return float(min(times) * (PRODUCTS_PER_ANSWER * MAX_PROMPTS + PRODUCTS_PER_ROW * rows))


def convert_once(source: str, folder: Path, chat_template: str | None) -> ModelSettings:
    base = folder / "base"
    note = folder / SOURCE_FILE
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
    """Return a template with no system turn, or None if the model's template adds none."""
    if not ChatEncoder(spec).render(EMPTY_CHAT).removeprefix(SINK).startswith("<|im_start|>system"):
        return None
    return SINK + CHATML if SINK in spec.tokenizer.get_vocab() else CHATML


def short_prompts(reading: DataSettings, spec: ModelSpec) -> list[Ids]:
    """Return distinct prompts, in an order that does not depend on that of the files."""
    say(f"Prompts of up to {MAX_PROMPT_TOKENS} tokens are used. The answers in the data are not.")
    markers = len(ChatEncoder(spec).prompt(EMPTY_CHAT))
    corpus = load_corpus(replace(reading, max_length=markers + MAX_PROMPT_TOKENS + 1, turns="each"), spec)
    prompts = sorted({tuple(prompt_of(row)) for row in corpus} - {()}, key=digest)
    require(
        len(prompts) >= MIN_ROWS,
        f"--data has {counted(len(prompts), 'short prompt')}. Give a thousand or more.",
    )
    say(f"Using {min(len(prompts), MAX_PROMPTS):,} of {len(prompts):,} distinct prompts.")
    return [*prompts[:MAX_PROMPTS]]


def write_answers(
    prompts: Sequence[Ids], source: str, model: Model, folder: Path, device: torch.device
) -> Path:
    """Return a file of rows for `sft`. Each answer is kept as it is written."""
    by_name = {digest(prompt): prompt for prompt in prompts}

    def answer(missing: list[str]) -> NamedAnswers:
        if missing:
            weights = fetch_causal(source, "--model_path")
            waiting = [by_name[name] for name in missing]
            for prompt, text in first_sentences(weights, model.spec, waiting, MAX_ANSWER_TOKENS, device):
                yield digest(prompt), {"text": text}

    answers = AnswerStore(folder / ANSWERS, None).complete(model, "first sentence", list(by_name), answer)
    encoder = ChatEncoder(model.spec)
    rows = [
        {"input_ids": [*prompt, *encoder.text(text)], "prompt_length": len(prompt), "truncated": False}
        for name, prompt in by_name.items()
        if (text := answers[name]["text"])
    ]
    summary = (
        f"{len(rows):,} of {len(prompts):,} answers open with a sentence of up to {MAX_ANSWER_TOKENS} tokens"
    )
    require(len(rows) >= MIN_ROWS, f"Only {summary}. Is {source} a chat model?")
    say(f"{summary}. Those sentences are the training data.")
    data = folder / f"rows-{digest(rows, 8)}.jsonl"
    if not data.exists():
        write_jsonl(data, rows)
    return data
