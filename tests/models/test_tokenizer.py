"""Tokenizers, templates and end tokens: the model's own, an adapter's, and the flags that override them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from adapter_tools import one_still_step
from safetensors.torch import load_file
from transformers import AutoTokenizer, Qwen2Tokenizer

import rainbow_padding as rp
from helpers import DREAM, FAULTS, LLADA, edit_json, load
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.flags import parse
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.models.identity import model_identity
from rainbow_padding.models.settings import D2_STAGE_2, ModelSettings
from rainbow_padding.models.spec import read_spec

HI = [{"role": "user", "content": "Hi"}]
TEMPLATE = "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
OWN_TEMPLATE = FAULTS / "own_template"


def spec(folder=None, adapter=None, **flags):
    paths = {"model_path": folder, "lora_path": adapter} | flags
    texts = {name: str(value) if isinstance(value, Path) else value for name, value in paths.items()}
    return read_spec(ModelSettings(**texts))


def prompt(of):
    return ChatEncoder(of).render(HI)


def copy(folder, tmp_path, *respellings, ignore=()):
    """A copy whose tokenizer spells some tokens otherwise."""
    target = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns(*ignore))
    for path in target.glob("*token*.json"):
        for old, new in respellings:
            path.write_text(path.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    return target


def test_an_adapters_own_template_serves_in_decoding_training_and_export(rainbow, tmp_path):
    adapter = shutil.copytree(OWN_TEMPLATE, tmp_path / "adapter")
    flags = f"--model_path={DREAM}", "--lora_path=adapter"
    assert prompt(spec(DREAM, adapter)) == "[user] Hi\n[assistant] "
    rainbow("export", *flags, "--output_dir=out")
    one_still_step(rainbow, *flags)
    shutil.rmtree(adapter)
    rainbow("--resume_dir=run", "--max_steps=2")
    assert prompt(spec("out")) == prompt(spec(adapter="run")) == "[user] Hi\n[assistant] "
    stock = Qwen2Tokenizer.from_pretrained("out").apply_chat_template(HI, add_generation_prompt=True)
    assert stock["input_ids"] == ChatEncoder(spec("out")).prompt(HI)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_template_alone_overrides_the_bases(tmp_path, name):
    adapter = shutil.copytree(LLADA / "adapter", tmp_path / "adapter")
    named = [{"name": "tools", "template": "?"}, {"name": "default", "template": TEMPLATE}]
    (adapter / name).write_text(TEMPLATE if "jinja" in name else json.dumps({"chat_template": named}))
    for actual in (spec(LLADA, adapter), spec(LLADA, chat_template=adapter / name)):
        assert prompt(actual) == "<Hi>A:"
        assert actual.tokenizer.bos_token == "<|startoftext|>"


def test_a_run_keeps_the_three_flags_after_their_files_have_gone(rainbow, tmp_path):
    model = copy(LLADA, tmp_path, ignore=["*token*"])
    shutil.copytree(LLADA / "base-tokenizer", "words")
    Path("chat.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    flags = (
        "--model_path=model",
        "--tokenizer_path=words",
        "--chat_template=chat.jinja",
        "--learning_rate=1e-2",
    )
    flags += "--stop_tokens", "<role>", "77"
    one_still_step(rainbow, *flags, "--max_steps=2", output="whole")
    one_still_step(rainbow, *flags)
    assert "--chat_template" in rainbow("--resume_dir=run", "--chat_template={{ messages }}", status=2)
    shutil.rmtree("words")
    Path("chat.jinja").unlink()

    rainbow("--resume_dir=run", "--max_steps=2")
    torch.testing.assert_close(*(load_file(f"{run}/adapter_model.safetensors") for run in ("run", "whole")))
    rainbow("export", "--lora_path=run", "--output_dir=out")
    for actual in (spec(adapter="run"), spec(model, "run/checkpoints/step-000001"), spec("out")):
        assert (prompt(actual), actual.tokens.stops) == ("<Hi>A:", (449, 77, 476))


def test_the_flags_reach_the_api_and_lm_eval_and_stop_an_answer(tmp_path):
    (tmp_path / "t.jinja").write_text(TEMPLATE)
    free = rp.generate(rp.load(model_path=LLADA, chat_template=TEMPLATE), "Hi", gen_length=8).output_ids
    flags = {"model_path": LLADA, "chat_template": tmp_path / "t.jinja", "stop_tokens": free[3]}
    answer = rp.generate(rp.load(**flags), "Hi", gen_length=8)
    assert answer.ended and answer.output_ids == free[: free.index(free[3])]
    flags |= {"tokenizer": LLADA / "base-tokenizer", "stop_tokens": "77 <role>"}
    harness = HarnessModel.create_from_arg_string(
        ",".join(f"{name}={value}" for name, value in flags.items())
    )
    assert (harness.apply_chat_template(HI), harness.spec.tokens.stops) == ("<Hi>A:", (449, 77, 476))


def test_what_is_overridden_is_part_of_the_identity():
    flags = [{}, {"chat_template": TEMPLATE}, {"chat_template": TEMPLATE + " "}, {"stop_tokens": ("77",)}]
    flags.append({"tokenizer_path": LLADA / "base-tokenizer"})
    assert len({model_identity(spec(LLADA, **case)) for case in flags}) == len(flags)
    unchanged = spec(LLADA, tokenizer_path=LLADA, chat_template=LLADA, stop_tokens=("449",))
    assert model_identity(unchanged) == model_identity(spec(LLADA))


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--stop_tokens=not one token at all", "is not one token"),
        ("--stop_tokens=512", "ids 0 to 511"),
        ("--stop_tokens=<|mdm_mask|>", "is the mask"),
        ("--chat_template=missing.jinja", "no such file"),
        ("--chat_template={{ messages[0].value }}", "leaves out the user's message"),
        ("--chat_template={{ 1 / 0 }}", "division by zero"),
        ("--chat_template={% if %}", "--chat_template gives another"),
        ("--tokenizer_path=.", "has no tokenizer files"),
        ("--tokenizer_path=tiny_base", "does not fit the model"),
    ],
)
def test_a_mistaken_flag_is_refused(rainbow, flag, cause):
    assert cause in rainbow("generate", f"--model_path={LLADA}", "--prompt=Hi", flag, status=2)


def test_a_tokenizer_whose_mask_is_an_ordinary_word_is_refused(tmp_path):
    edit_json(copy(LLADA, tmp_path) / "config.json", mask_token_id=77)
    with pytest.raises(rp.UserError, match=r"mask \(77\) is no special token"):
        spec(tmp_path / "model", tokenizer_path=LLADA / "base-tokenizer")


def test_a_template_that_raises_is_named(rainbow, tmp_path):
    (copy(LLADA, tmp_path) / "chat_template.jinja").write_text("{{ messages[0].content + 1 }}")
    assert "model/chat_template.jinja" in rainbow("generate", "--model_path=model", "--prompt=Hi", status=2)


def test_token_ids_and_plain_text_need_no_template(rainbow, tmp_path):
    edit_json(copy(DREAM, tmp_path) / "tokenizer_config.json", chat_template=None)
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    rainbow("generate", "--model_path=model", "--input=ids.jsonl", "--gen_length=2")
    assert rp.generate(rp.load(model_path="model"), [[5, 6, 7]], gen_length=2)[0].forward_passes
    line = ["eval", "--model_path=model", "--tasks=running_sum", "--limit=1", "--gen_length=2"]
    rainbow(*line, "--apply_chat_template=false")
    assert "--chat_template plain" in rainbow(*line, status=2)


def test_a_model_without_a_template_is_given_the_plain_one_by_a_flag_or_by_tuning(rainbow, tmp_path):
    edit_json(copy(DREAM, tmp_path) / "tokenizer_config.json", chat_template=None)
    assert "--chat_template plain" in rainbow("generate", "--model_path=model", "--prompt=Hi", status=2)
    one_still_step(rainbow, "--model_path=model")
    for told in (spec("model", chat_template="plain"), spec("model", "run")):
        told.require_template()
        assert ChatEncoder(told).render(HI) == "<|beginoftext|>User: Hi\n\nAssistant:\n"
    rainbow("export", "--lora_path=run", "--output_dir=out")
    stock = Qwen2Tokenizer.from_pretrained("out")
    assert stock.apply_chat_template(HI, add_generation_prompt=True, tokenize=False).endswith(
        "User: Hi\n\nAssistant:\n"
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"eos_token_id": [458, 456, 477]}),
        ("generation_config.json", {"eos_token_id": [456, 477]}),
        ("special_tokens_map.json", {"eos_token": "<|file_sep|>"}),
        ("special_tokens_map.json", {"pad_token": "<|file_sep|>"}),
    ],
)
def test_every_end_token_that_the_files_name_is_a_stop(tmp_path, name, change):
    folder = copy(DREAM, tmp_path)
    for path in [name, "tokenizer_config.json"] if "tokens" in name else [name]:
        edit_json(folder / path, **change)
    assert spec(folder).tokens.stops == (456, 458, 477)


def test_diffucoders_pad_is_a_stop(tmp_path):
    assert spec(copy(DREAM, tmp_path, ("<|file_sep|>", "<|dlm_pad|>"))).tokens.stops == (456, 458, 477)


def test_diagnose_sees_a_masked_lm_that_writes_only_its_own_eos(rainbow, masked_lm, tmp_path):
    folder = copy(masked_lm, tmp_path)
    network = load(masked_lm).network
    network.get_output_embeddings().bias.data[0] = 100
    network.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", eos_token="[PAD]")
    assert spec(folder).tokens.stops == (0, 3)
    Path("prompts.txt").write_text("a\nb\n")
    rainbow("diagnose", "--model_path=model", "--input=prompts.txt", "--gen_lengths=4,8", "--output_dir=out")
    assert json.loads(Path("out/diagnose.json").read_text())["runs"][0]["verdict"] == "overflow"


def test_tokens_renamed_as_pads_are_the_pads_in_their_order(tmp_path):
    names = [(f"<|reserved_token_{n}|>", f"<|pad_{23 - n}|>") for n in range(24)]
    folder = copy(LLADA / "base-tokenizer", tmp_path, *names)
    assert spec(LLADA, tokenizer_path=folder).tokens.free == spec(LLADA).tokens.free[::-1]


def test_a_vocabulary_that_its_merges_do_not_fit_is_refused(rainbow, tmp_path):
    path = copy(DREAM, tmp_path) / "vocab.json"
    vocabulary = json.loads(path.read_text(encoding="utf-8"))
    renamed = {word if i < 300 else f"<|pad_{i}|>": i for word, i in vocabulary.items()}
    path.write_text(json.dumps(renamed))
    assert "vocab.json" in rainbow("generate", "--model_path=model", "--prompt=Hi", status=2)


def test_merges_that_were_cut_are_refused(rainbow, tmp_path):
    path = copy(DREAM, tmp_path) / "merges.txt"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:100]))
    assert "merges.txt is cut short" in rainbow("generate", "--model_path=model", "--prompt=Hi", status=2)


def test_a_template_for_single_turns_prepares_and_a_like_one_is_refused(rainbow):
    Path("rows.jsonl").write_text('{"system": "S", "prompt": "Q", "response": "A"}')
    prepare = "prepare", f"--model_path={LLADA}"
    single = "{% if messages[2] %}{{ raise_exception('one turn') }}{% endif %}" + TEMPLATE
    rainbow(*prepare, "--data=rows.jsonl", f"--chat_template={single}")
    rainbow(*prepare, "--data=rows.jsonl", f"--chat_template={TEMPLATE}", "--output_dir=rows")
    like = "{% if messages[0].role == 'system' %}!{% endif %}" + TEMPLATE
    assert "another chat template" in rainbow(*prepare, "--data=rows", f"--chat_template={like}", status=2)
    assert "another chat template" not in rainbow(*prepare, "--data=rows", f"--chat_template={TEMPLATE}")
    edit_json(Path("rows/prepared.json"), max_length=None)
    assert "prepared.json sets max_length" in rainbow(*prepare, "--data=rows", status=2)


def test_rl_does_not_resume_on_a_base_whose_template_was_edited(rainbow, tmp_path):
    base = copy(LLADA, tmp_path)
    small = "--gen_length=2", "--group_size=2", "--rows_per_step=2", "--eval_steps=0", "--segments=1"
    rainbow("rl", f"--model_path={base}", "--task=running_sum", "--max_steps=1", "--output_dir=run", *small)
    edit_json(base / "tokenizer_config.json", chat_template=TEMPLATE)
    assert "base's chat template" in rainbow("rl", "--resume_dir=run", "--max_steps=2", status=2)


def test_a_masked_lms_export_has_its_pads_eos_and_template(rainbow, masked_lm):
    one_still_step(rainbow, f"--model_path={masked_lm}", "--pad_num=2")
    rainbow("export", "--lora_path=run", "--output_dir=out")
    stock = AutoTokenizer.from_pretrained("out")
    actual = spec(adapter="run")
    assert stock.decode([20, 3, 5, 6], skip_special_tokens=True) == stock.decode([20])
    assert stock.eos_token_id == actual.tokens.eos == 3
    assert stock.apply_chat_template(HI, add_generation_prompt=True)["input_ids"] == ChatEncoder(
        actual
    ).prompt(HI)
    assert spec("out").tokens == actual.tokens


def test_d2s_checkpoint_takes_lladas_tokenizer(tmp_path, monkeypatch):
    hub = {D2_STAGE_2: copy(LLADA, tmp_path, ignore=["*token*"]), "GSAI-ML/LLaDA-8B-Instruct": LLADA}
    monkeypatch.setattr("rainbow_padding.models.sources.snapshot_download", lambda source, **_: hub[source])
    assert prompt(spec(D2_STAGE_2)) == prompt(spec(LLADA))
    model = parse(RLSettings, ["--recipe=any-order-gsm8k"], "rl").model
    assert (model.model_path, model.tokenizer_path) == (D2_STAGE_2, "GSAI-ML/LLaDA-8B-Instruct")
