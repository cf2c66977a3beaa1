"""--help, --version, --config, `latest` and `chat`."""

import io
import os
import re
from dataclasses import replace

import pytest

import rainbow_padding as rp
from helpers import LLADA, ROOT, read_jsonl, write_jsonl
from rainbow_padding.cli import COMMANDS
from rainbow_padding.commands.chat import answer
from rainbow_padding.flags import parse
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.settings import SFTSettings


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if command.usual])
def test_help_fits_a_screen_and_help_all_has_more(rainbow, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "100")
    short = rainbow(name, "--help")
    whole = rainbow(name, "--help-all")
    assert len(short.splitlines()) <= 36
    assert (
        {*re.findall(r"^  --(\w+)\S* +\S", short, re.M)}
        == {*COMMANDS[name].usual.split()}
        < {*re.findall(r"--(\w+)", whole)}
    )


def test_help_shows_the_recipe_every_command_and_the_version(rainbow):
    assert "--learning_rate=0.003" in rainbow("sft", "--help")
    assert "--learning_rate=5e-05" in rainbow("--model_type=llada_base", "--help")
    assert re.findall(r"^  (\S+)", rainbow("--help"), re.M) == list(COMMANDS)
    assert rainbow("--version").split() == ["rainbow-padding", rp.VERSION]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        (
            "a.toml",
            'pad_num = 3\nlearning-rate = 1e-4\nadam_betas = [0.8, 0.9]\ndry_run = true\nseed = 1\ndata = "é x"',
            "utf-8-sig",
        ),
        (
            "a.yaml",
            "pad_num: 3\r\nlearning_rate: 1e-4\r\nadam_betas: 0.8,0.9\r\ndry_run: yes\r\nseed: 1\r\ndata: [é x]",
            "utf-16",
        ),
    ],
)
def test_a_config_is_its_flags_and_typed_flags_win(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    arguments = ["--seed", "2", "--config", str(tmp_path / name), "--epochs=5"]
    typed = ["--data=é x", "--pad_num=3", "--learning_rate=1e-4", "--adam_betas=0.8,0.9", "--dry_run"]
    typed += ["--seed=2", "--epochs=5"]
    assert parse(SFTSettings, arguments, "sft") == parse(SFTSettings, typed, "sft")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pad_numb = 3", "Did you mean pad_num"),
        ("pad_num = 'many'", "pad_num cannot be 'many'"),
        ("pad_num 3", "line 1"),
        ("task = 'own.py:Mine'", "If you trust it, add: --task own.py:Mine"),
        ("extra_rewards = ['correct', 'own.py:f']", "--extra_rewards correct own.py:f"),
    ],
)
def test_a_bad_config_is_named_and_its_code_is_not_run(rainbow, tmp_path, text, cause):
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    (tmp_path / "c.toml").write_text(text)
    printed = rainbow("rl", "--config=c.toml", status=2)
    assert "c.toml" in printed and cause in printed and not (tmp_path / "ran").exists()


def test_latest_is_the_run_that_was_saved_last(rainbow, tmp_path):
    assert "no run under model/" in rainbow("generate", "--prompt=a", "--lora_path=latest", status=2)
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}])
    for name in ("b", "a"):
        rainbow("--data=rows.jsonl", "--max_steps=1", "--eval_steps=0", f"--output_dir=model/{name}")
    os.utime(tmp_path / "model/a/adapter_model.safetensors", (0, 0))
    rainbow("--resume_dir", "latest", "--max_steps=2")
    assert [len(read_jsonl(tmp_path / f"model/{name}/metrics.jsonl")) for name in "ab"] == [1, 2]


def test_chat_keeps_the_conversation_until_it_is_reset_or_too_long(rainbow, monkeypatch):
    lines = ["Hi", "", "More", "/reset", "Hi", "x " * 2000, "More", "y " * 475, "/exit", "Never"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    printed = rainbow("chat", f"--model_path={LLADA}", "--gen_length=4", "--system=Be brief")
    model = rp.load(model_path=LLADA)
    chat = [{"role": "system", "content": "Be brief"}]
    for line in ("Hi", "More"):
        chat.append({"role": "user", "content": line})
        chat.append({"role": "assistant", "content": rp.generate(model, [chat], gen_length=4)[0].text})
    answers = [line for line in printed.split("\n") if line in (chat[2]["content"], chat[4]["content"])]
    assert answers == [chat[2]["content"], chat[4]["content"]] * 2 and answers[0] != answers[1]
    assert printed.count("That message is left out") == printed.count("are forgotten") == 1


def test_chat_forgets_what_lies_beyond_the_usable_context():
    model = rp.load(model_path=LLADA)
    turns = [{"role": "user", "content": "x " * 40}]
    turns += [{"role": "assistant", "content": "y"}, {"role": "user", "content": "z"}]
    for usable, kept in ((None, 4), (60, 2)):
        sampler = Sampler(model, SamplerSettings(gen_length=2))
        sampler.spec = replace(
            model.spec,
            architecture=replace(
                model.spec.architecture, family=replace(model.spec.family, usable_context=usable)
            ),
        )
        assert len(answer(sampler, [], turns, 0)) == kept


def test_the_version_is_past_the_first_release_and_heads_the_changelog():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert newest == rp.VERSION != "0.1.0"
