"""What `export` writes works for people who do not have this package, in each layout."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from adapter_tools import KINDS, TOKENS, all_logits, one_still_step, tuned
from huggingface_hub import ModelCard
from stock_models import LLAMA_3_ROPE, write_causal, write_family
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Tokenizer

import rainbow_padding as rp
from helpers import DREAM, LLADA, edit_json, families, load
from rainbow_padding.data.chat import ChatEncoder

LAYOUTS = ("published", "transformers", "adapter")
OUTSIDER = """
import contextlib, io, sys
import torch
sys.modules["rainbow_padding"] = None  # importing it now fails
for folder, lines, tokens in torch.load("cards.pt"):
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(lines, card := {})
        torch.save((card["predict"](tokens), card["generate"]("Hi", 16), printed.getvalue()), "result.pt")
"""


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def card_lines(folder):
    return re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def run_card(folder, base=None):
    """Return the names that the card's lines define. Its closing example is left to the outsider's test."""
    lines = card_lines(folder).partition("\nanswer = ")[0].replace('MODEL = "."', f"MODEL = {str(folder)!r}")
    exec(re.sub("BASE = .*", f"BASE = {str(base)!r}", lines), names := {})
    return names


def export(rainbow, base, layout, *flags, adapter="adapter", out="out"):
    paths = f"--model_path={base}", f"--lora_path={adapter}", f"--output_dir={out}"
    return rainbow("export", *paths, f"--layout={layout}", *flags)


@pytest.mark.slow
def test_the_cards_lines_run_without_this_package(rainbow, tmp_path):
    cases = [(folder, kind, "transformers") for folder in (LLADA, DREAM) for kind in ("lora", "rows")]
    cases += [(DREAM, "rows", "published"), (DREAM, "rows", "adapter")]
    models = {}
    for number, (folder, kind, layout) in enumerate(cases):
        tuned(folder, tmp_path / f"adapter{number}", **KINDS[kind])
        export(rainbow, folder, layout, "--pad_num=2", adapter=f"adapter{number}", out=number)
        Path(str(number), folder.name).symlink_to(folder)  # where an adapter's card looks for a local base
        models[str(number)] = rp.load(model_path=folder, lora_path=f"adapter{number}", pad_num=2)
    cards = {out: card_lines(out).replace("gen_length=128", "gen_length=12") for out in models}  # for speed
    torch.save([(out, lines, TOKENS[0]) for out, lines in cards.items()], "cards.pt")
    subprocess.run([sys.executable, "-c", OUTSIDER], check=True)
    for out, model in models.items():
        logits, ids, printed = torch.load(f"{out}/result.pt")
        close(logits, all_logits(model))
        assert ids == rp.generate(model, "Hi", gen_length=16).output_ids != []
        assert printed == rp.generate(model, "Hello", gen_length=12).text + "\n"


@families
def test_a_stock_export_is_bidirectional_unasked_and_the_same_family_here(rainbow, tmp_path, folder):
    base = shutil.copytree(folder, tmp_path / "base")
    (base / "modeling.py").touch()
    tuned(base, tmp_path / "adapter", **KINDS["rows"])
    export(rainbow, base, "transformers", "--pad_num=2")
    original = rp.load(model_path=base, lora_path="adapter", pad_num=2)
    stock = AutoModelForCausalLM.from_pretrained("out")
    assert type(stock).__name__ == {LLADA: "LlamaForCausalLM", DREAM: "Qwen2ForCausalLM"}[folder]
    raw = stock(TOKENS).logits[0].detach()
    close(torch.cat([raw[:1], raw[:-1]]) if folder is DREAM else raw, all_logits(original))
    assert not [*Path("out").glob("*.py")]
    assert not any("auto_map" in path.read_text() for path in Path("out").glob("*.json"))

    assert "Warning" not in one_still_step(rainbow, "--model_path=out")
    export(rainbow, "out", "published", "--max_drift=1", adapter="run", out="again")
    for name in ("out", "again"):
        model = rp.load(model_path=name)
        assert (model.spec.family.name, model.spec.tokens) == (
            original.spec.family.name,
            original.spec.tokens,
        )
        assert rp.padding_for(model) == rp.padding_for(original)
    answers = (rp.generate(model, "Hi", gen_length=16) for model in (rp.load(model_path="out"), original))
    assert len({(*answer.canvas, *answer.reveal_step) for answer in answers}) == 1

    edit_json(Path("out/config.json"), diffusion_family="other")
    assert "diffusion_family" in rainbow("generate", "--model_path=out", "--prompt=Hi", status=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@families
def test_the_pads_are_special_tokens_and_nothing_else_changes(rainbow, tmp_path, folder, layout):
    one_still_step(rainbow, f"--model_path={folder}", "--pad_num=3")
    rainbow("export", "--lora_path=run", f"--layout={layout}", "--output_dir=out", "--max_drift=1")
    original = load(folder, "run").spec
    exported = (load(folder, "out") if layout == "adapter" else load("out")).spec
    pads = original.run["padding"]["pad_ids"]
    loader = Qwen2Tokenizer if (folder, layout) == (DREAM, "published") else AutoTokenizer
    tokenizer = loader.from_pretrained("out")
    assert {*pads, *original.tokenizer.all_special_ids} == {*tokenizer.all_special_ids}
    assert tokenizer.encode(tokenizer.decode(pads)) == pads
    text = "Hello, <pad> and 12 spare rows.\n"
    assert tokenizer.encode(text) == original.tokenizer.encode(text)
    assert tokenizer.decode(tokenizer.encode(text) + pads, skip_special_tokens=True) == text
    assert (exported.tokens, exported.run["padding"]) == (original.tokens, original.run["padding"])
    assert ChatEncoder(exported).fingerprint == ChatEncoder(original).fingerprint  # prepared corpora fit
    card = ModelCard.load("out/README.md")
    assert card.data.base_model == folder.name
    assert card.data.library_name == ("peft" if layout == "adapter" else "transformers")
    assert f"mask is {original.tokens.mask}, and `<eos>` is {original.tokens.eos}" in card.text
    assert ("slot i - 1" in card.text) == (folder is DREAM)
    for path in Path("out").iterdir():
        assert not any(str(place).encode() in path.read_bytes() for place in (tmp_path, folder))


def test_a_pad_that_is_a_word_stays_one(rainbow, tmp_path):
    export(rainbow, DREAM, "transformers", "--pad_ids", 300, 490, adapter=DREAM / "adapter")
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert 490 in tokenizer.all_special_ids and 300 not in tokenizer.added_tokens_decoder
    assert "[300] are ordinary tokens" in Path("out/README.md").read_text()


def test_an_exported_adapter_stands_alone_and_needs_no_flags(rainbow, tmp_path):
    template = "--chat_template={% for m in messages %}<{{ m.content }}>{% endfor %}"
    one_still_step(rainbow, "--pad_num=3", "--train_pad_rows=on", "--learning_rate=1e-2", template)
    rainbow("export", "--lora_path=run", "--layout=adapter", "--output_dir=out")
    assert {path.name for path in Path("out").rglob("*")} == {
        "README.md", "run.json", "adapter_config.json", "adapter_model.safetensors",
        "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
    }  # fmt: skip
    exported, original = rp.load(lora_path="out"), rp.load(lora_path="run")
    assert rp.padding_for(exported) == rp.padding_for(original)
    assert rp.encode(exported, "Hi", "") == rp.encode(original, "Hi", "") != rp.encode(rp.load(), "Hi", "")
    rainbow("export", "--lora_path=run", "--output_dir=merged")
    assert "other base" in rainbow(
        "generate", "--lora_path=out", "--model_path=merged", "--prompt=Hi", status=2
    )


@pytest.mark.parametrize("kind", ["rows", "full"])
@families
def test_an_exported_adapter_has_nothing_that_old_peft_drops(rainbow, tmp_path, folder, kind):
    expected = all_logits(tuned(folder, tmp_path / "adapter", **KINDS[kind]).model)
    export(rainbow, folder, "adapter")
    known_to_peft_0_14 = json.loads((folder / "adapter/adapter_config.json").read_text()).keys()
    assert json.loads(Path("out/adapter_config.json").read_text()).keys() <= known_to_peft_0_14
    close(all_logits(load(folder, "out")), expected)
    export(rainbow, folder, "published", adapter="out", out="merged")
    close(all_logits(load("merged")), expected)
    child = tuned(folder, tmp_path / "child", parent=tmp_path / "out", **KINDS["lora"])
    close(all_logits(load(folder, "child")), all_logits(child.model))


@pytest.mark.parametrize(
    ("folder", "record"),
    [
        (LLADA, {"any_order": {"block_length": 8}}),
        (DREAM, {"any_order": {"block_length": 8}}),
        (LLADA, {"decoding": {"alg": "margin", "block_length": 6}}),
        (DREAM, {"decoding": {"alg": "left_to_right"}}),
        (DREAM, {"decoding": {"ban_pads": True}, "more_stops": [*range(0, 400, 9)]}),
    ],
)
def test_the_card_decodes_as_the_run_does(rainbow, tmp_path, folder, record):
    adapter = shutil.copytree(folder / "adapter", tmp_path / "adapter")
    adapter.chmod(0o755)
    (adapter / "run.json").write_text(json.dumps({"format_version": 2} | record))
    export(rainbow, folder, "transformers", "--pad_num=2")
    generate = run_card("out")["generate"]
    model = rp.load(model_path=folder, lora_path=adapter, pad_num=2)
    for prompt in ("Hi", "What is 2 + 3?"):
        assert generate(prompt, 16) == rp.generate(model, prompt, gen_length=16).output_ids


def test_the_card_runs_a_small_model_in_float32_as_this_package_does(rainbow):
    export(rainbow, LLADA, "transformers", "--dtype=bfloat16", adapter=LLADA / "adapter")
    close(run_card("out")["predict"](TOKENS[0]), all_logits(load("out")))


def check_card(rainbow, base, layout, tokens):
    steps = "--max_steps=2", "--learning_rate=1e-2", "--pad_num=2", "--train_pad_rows=on"
    one_still_step(rainbow, f"--model_path={base}", *steps)
    export(rainbow, base, layout, adapter="run")
    original = rp.load(lora_path="run")
    exported = load(base, "out") if layout == "adapter" else load("out")
    card = run_card("out", base)
    close(card["predict"](tokens[0]), all_logits(original, tokens))
    close(all_logits(exported, tokens), all_logits(original, tokens))
    assert card["generate"]("Hi", 8) == rp.generate(original, "Hi", gen_length=8).output_ids
    assert card["tokenizer"].decode(card["PADS"], skip_special_tokens=True) == ""
    assert (exported.spec.tokens, exported.spec.family.name) == (
        original.spec.tokens,
        original.spec.family.name,
    )


@pytest.mark.parametrize("layout", ["transformers", "adapter"])
@pytest.mark.parametrize("kind", ["llama", "a2d-qwen3"])
def test_llama_and_qwen_models_are_handed_over(rainbow, tmp_path, kind, layout):
    if kind == "llama":
        write_causal(tmp_path / "causal", kind, rope_scaling=LLAMA_3_ROPE)
        rainbow("convert", "--model_path=causal", "--output_dir=base")
    else:
        write_family(tmp_path / "base", kind)
    check_card(rainbow, tmp_path / "base", layout, TOKENS)


@pytest.mark.parametrize("layout", ["transformers", "adapter"])
def test_a_masked_lm_is_handed_over(rainbow, masked_lm, layout):
    check_card(rainbow, masked_lm, layout, TOKENS % 60)
