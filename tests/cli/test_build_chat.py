"""`build-chat`, on a tiny causal model and a stand-in for the hub's data."""

import json
from pathlib import Path

import pytest
import torch
from stock_models import WORDS, stock_model, write_causal

from helpers import edit_json, load, read_jsonl, write_jsonl
from rainbow_padding import generate
from rainbow_padding.commands import build_chat
from rainbow_padding.commands.settings import BuildChatSettings
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.corpus import load as corpus
from rainbow_padding.data.padding import Padding
from rainbow_padding.files import locked
from rainbow_padding.flags import as_arguments, override
from rainbow_padding.method import teacher
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import FAST, SamplerSettings


@pytest.mark.parametrize(
    ("text", "has_ended", "expected"),
    [
        ("Paris is in France. It is", False, "Paris is in France."),
        ("It is 3.14, says Dr. J. Li of the U.S. navy! So", False, "It is 3.14, says Dr. J. Li of the U.S. navy!"),
        ('He said "stop." Then', False, 'He said "stop."'),
        ("Sure! It is 42. Next", False, "Sure! It is 42."),
        ("Go to a café. Then", False, "Go to a café."),
        ("It costs 100.", False, None),
        ("It costs 100.", True, "It costs 100."),
        ("Here are some:\n1. Apples. Pears", False, None),
    ],
)  # fmt: skip
def test_only_a_whole_first_sentence_is_kept(text, has_ended, expected):
    assert teacher.first_sentence(text, has_ended=has_ended) == expected


def test_a_second_build_in_one_folder_is_refused_before_it_writes(rainbow, tmp_path):
    causal = write_causal(tmp_path / "causal", "llama")
    with locked(tmp_path / "chat"):
        assert "Another job" in rainbow("build-chat", "--model_path", causal, "--output_dir=chat", status=2)
    assert not list(tmp_path.glob("chat/[!.]*"))


def test_it_tunes_on_the_causal_models_answers_resumes_and_sets_the_decoding(rainbow, tmp_path, monkeypatch):
    causal = write_causal(tmp_path / "causal", "llama", rows=WORDS)
    rows = [
        {"instruction": f"Say {n}", "context": "long " * 50 * (n == 0), "response": "No"} for n in range(15)
    ]
    dolly = write_jsonl(tmp_path / "dolly.jsonl", rows)
    opened = corpus.open_source
    hub = {BuildChatSettings.data[0]: str(dolly)}
    monkeypatch.setattr(
        corpus, "open_source", lambda name, *rest, **more: opened(hub.get(name, name), *rest, **more)
    )
    # A random model writes no sentences.
    monkeypatch.setattr(
        teacher, "first_sentence", lambda text, has_ended: text[:4] if len(text) > 4 else None
    )
    monkeypatch.setattr(build_chat, "MIN_ROWS", 5)
    command = (
        "build-chat",
        "--model_path",
        causal,
        "--sft_flags",
        "max_steps=2",
        "lora_rank=2",
        "rows_per_step=2",
    )

    def interrupted(*arguments):
        yield next(teacher.first_sentences(*arguments))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(build_chat, "first_sentences", interrupted)
        assert "It takes about" in rainbow(*command, status=130).partition("[1/3]")[0]
    printed = rainbow(*command)
    assert "Dropped 1: prompt fills" in printed and "Reusing 1 of 14 answers" in printed
    assert "Talk to it:\n  rainbow chat --lora_path model/chat/run\n" in printed

    encoder = ChatEncoder(load("model/chat/base", "model/chat/run").spec)
    network = stock_model(causal)
    (data,) = Path("model/chat").glob("rows-*.jsonl")
    row = read_jsonl(data)[0]
    prompt = row["input_ids"][: row["prompt_length"]]
    answer = row["input_ids"][row["prompt_length"] :]
    assert prompt in encoder.prompts([[{"role": "user", "content": f"Say {n}"}] for n in range(15)])
    assert encoder.decode(prompt, keep_special=True).startswith("<|endoftext|><|im_start|>user\nSay")
    greedy = network.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    assert encoder.decode(answer) == encoder.decode(greedy)[:4]

    assert "has finished" in rainbow(*command)
    rainbow("sft", "--resume_dir=model/chat/run", "--max_steps=3")
    rainbow("export", "--lora_path=model/chat/run", "--output_dir=out")
    recorded = " ".join(as_arguments(build_chat.DECODING))
    assert f"records: {recorded}." in rainbow(
        "generate", "--model_path=out", "--prompt=Hi", "--gen_length=48"
    )
    model = load("model/chat/base", "model/chat/run")
    plain = Sampler(model, SamplerSettings(gen_length=48, **build_chat.DECODING))
    assert generate(model, [prompt], gen_length=48) == plain([prompt])
    fast = SamplerSettings(fast=True, alg="margin")
    used = override(fast, fast.recorded(model.spec)).for_model(model.spec, Padding.for_decoding(model.spec))
    assert (used.alg, used.block_length, used.start_length, used.cache) == ("margin", 4, 40, FAST["cache"])
    assert "was not converted from" in rainbow("build-chat", "--model_path=out", status=2)

    edit_json(Path("out/run.json"), decoding={"alg": "theirs.py:order"})
    assert "an order that is built in" in rainbow("generate", "--model_path=out", "--prompt=Hi", status=2)
    assert json.loads(Path("model/chat/run/run.json").read_text())["settings"]["max_steps"] == 3
