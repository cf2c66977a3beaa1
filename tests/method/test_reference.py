"""The outputs of the official LLaDA, Dream and Fast-dLLM code on the tiny checkpoints."""

import json

import pytest
import torch
from safetensors.torch import load_file

from helpers import DREAM, LLADA, load, reference_cases
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models.families import FAMILIES
from rainbow_padding.models.tokenizer import read_tokenizer


@pytest.mark.parametrize(
    ("folder", "key", "files"),
    [(LLADA, "tokenizer", "."), (LLADA, "base_tokenizer", "base-tokenizer"), (DREAM, "tokenizer", ".")],
)
def test_tokenizer(folder, key, files):
    cases = json.loads((folder / "cases.json").read_text())
    tokenizer = read_tokenizer(folder / files, FAMILIES[cases["family"]])
    assert len(tokenizer) == cases[key]["length"]
    for case in cases[key]["encode"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["decoded"]
    for case in cases[key]["chat"]:
        text = tokenizer.apply_chat_template(
            case["messages"], add_generation_prompt=case["add_generation_prompt"], tokenize=False
        )
        assert (text, tokenizer.encode(text)) == (case["text"], case["ids"])


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_special_tokens(folder):
    expected = json.loads((folder / "cases.json").read_text())["token_ids"]
    tokens = load(folder).spec.tokens
    for name in ("mask", "eos", "end_of_turn"):
        assert getattr(tokens, name) == expected[name]
    assert list(tokens.free) == expected["free"]


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize(("folder", "case"), reference_cases("forward"))
def test_forward(folder, case, merge):
    model = load(folder, case["adapter"] and folder / case["adapter"], merge=merge)
    tensors = load_file(folder / "expected.safetensors")
    inputs = {name: tensors[f"{case['name']}.{name}"] for name in case["inputs"]}
    expected = tensors[f"{case['name']}.logits"]
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    if folder == DREAM:  # the reference logits are raw
        expected = torch.cat([expected[:, :1], expected[:, :-1]], dim=1)
        real = real & torch.cat([real[:, :1], real[:, :-1]], dim=1)
    visible = inputs.get("allowed", inputs.get("attention_mask"))
    logits = model(inputs["input_ids"], real, positions=inputs.get("position_ids"), visible=visible)
    torch.testing.assert_close(logits, expected[real], atol=1e-3, rtol=0)


def decode(folder, case, device="cpu", **extra):
    flags = {name: value for name, value in case["settings"].items() if name != "eps"}
    rows = zip(case["prompt_ids"], case["attention_mask"], strict=True)
    prompts = [[token for token, real in zip(*row, strict=True) if real] for row in rows]
    model = load(folder, device=device)
    return model.spec, Sampler(model, SamplerSettings(**flags, **extra))(prompts)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("folder", "case"), reference_cases("sampling"))
def test_full_trace(folder, case, device):
    _, answers = decode(folder, case, device, full_trace=True)
    assert [answer.canvas for answer in answers] == case["output_ids"]
    assert [answer.reveal_step for answer in answers] == case["reveal_step"]
    assert {answer.forward_passes for answer in answers} == {case["forward_passes"]}


@pytest.mark.parametrize(("folder", "case"), reference_cases("sampling"))
def test_stopping_early_keeps_the_text_and_wastes_no_pass(folder, case):
    spec, answers = decode(folder, case)
    for answer, canvas, steps in zip(answers, case["output_ids"], case["reveal_step"], strict=True):
        length = next((slot for slot, token in enumerate(canvas) if token in spec.tokens.stops), len(canvas))
        assert answer.output_ids == canvas[:length]
        assert answer.reveal_step[: length + 1] == steps[: length + 1]
        assert answer.forward_passes == len({step for step in steps if step <= max(steps[: length + 1])})
