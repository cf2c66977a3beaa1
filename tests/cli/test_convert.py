"""`convert`: under a causal mask the result is the causal model, and it can be tuned."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from adapter_tools import TOKENS, all_logits
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import httpx
from peft import PeftModel
from stock_models import (
    END_OF_TURN,
    EOS,
    LLAMA_3_ROPE,
    WORDS,
    bidirectional_logits,
    stock_model,
    write_causal,
)
from transformers import AutoModelForCausalLM, AutoTokenizer
from trials.small_runs import arguments

from helpers import DREAM, edit_json, load
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.models import sources
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TEXT = TOKENS.clamp(max=WORDS - 1)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "rows", "options", "rows_after"),
    [
        ("llama", WORDS, {"rope_parameters": dict(LLAMA_3_ROPE)}, WORDS + 64),
        ("qwen2", WORDS + 7, {"tie_word_embeddings": False}, WORDS + 71),
        ("qwen3", WORDS + 8, {}, WORDS + 8),
    ],
)
def test_under_a_causal_mask_it_predicts_the_next_token_as_before(
    rainbow, tmp_path, kind, rows, options, rows_after
):
    causal = write_causal(tmp_path / "causal", kind, rows=rows, **options)
    converted = tmp_path / "converted"
    assert "Warning" not in rainbow("convert", "--model_path", causal, "--output_dir", converted)
    model = load(converted)
    slots = torch.arange(10)[None] > 0
    actual = model(TEXT, slots, visible=torch.ones(1, 10, 10).tril())
    close(actual[:, :rows], stock_model(causal)(TEXT).logits[0, :-1].detach())
    assert actual.argmax(dim=1).max() < rows

    tokens = model.spec.tokens
    assert (model.spec.rows, tokens.mask, tokens.free) == (
        rows_after,
        WORDS,
        (*range(WORDS + 1, rows_after),),
    )
    assert (tokens.eos, {*tokens.stops}) == (END_OF_TURN, {END_OF_TURN, EOS})
    assert (converted / "tokenizer.json").read_bytes() == (causal / "tokenizer.json").read_bytes()
    chat = [{"role": "user", "content": "Hi"}]
    original = AutoTokenizer.from_pretrained(causal).apply_chat_template(chat, add_generation_prompt=True)
    assert ChatEncoder(model.spec).prompt(chat) == [EOS, *original["input_ids"]]  # the attention sink
    # transformers reads from the config that it is no longer causal.
    close(AutoModelForCausalLM.from_pretrained(converted)(TEXT).logits[0, :-1].detach(), model(TEXT, slots))


def test_reserved_tokens_serve_before_any_row_is_added(rainbow, tmp_path):
    causal = write_causal(tmp_path / "causal", "llama", rows=WORDS)
    unused = (
        "object_ref_start",
        "object_ref_end",
        "box_start",
        "box_end",
        "quad_start",
        "quad_end",
        "vision_start",
    )
    for path in causal.glob("tokenizer*.json"):
        for number, name in enumerate([*unused, "vision_end"]):
            path.write_text(path.read_text().replace(f"<|{name}|>", f"<|reserved_special_token_{number}|>"))
    rainbow("convert", "--model_path", causal, "--output_dir=converted")
    actual = load("converted").spec
    assert (actual.rows, actual.tokens.mask, actual.tokens.free) == (WORDS, 459, (*range(460, 467),))


def test_sft_asks_for_it_and_then_trains_the_mask_and_the_pads(rainbow, tmp_path):
    causal = write_causal(tmp_path / "causal", "llama", rows=WORDS)
    converted = tmp_path / "converted"
    assert "rainbow convert --model_path" in rainbow(
        *arguments("sft", tmp_path, "run", model_path=causal), status=2
    )
    rainbow("convert", "--model_path", causal, "--output_dir", converted)
    ask = "generate", "--model_path", converted, "--prompt=Hi", "--gen_length=2"
    assert "writes nonsense" in rainbow(*ask, status=2)
    rainbow(*arguments("sft", tmp_path, "run", model_path=converted, max_steps=2, pad_num=2))
    rainbow("export", "--lora_path=run", "--output_dir=out")
    rainbow(*ask, "--lora_path=run")
    rainbow(*ask, "--model_path=out")

    before = load(converted)
    after = load("out")
    changed = (before.embedding != after.embedding).any(dim=1).nonzero()[:, 0].tolist()
    assert changed == [END_OF_TURN, WORDS, WORDS + 1, WORDS + 2] and after.is_tied
    for stock in (PeftModel.from_pretrained(stock_model(converted), "run"), stock_model(tmp_path / "out")):
        close(bidirectional_logits(stock, TOKENS, shifted=True), all_logits(load(converted, "run")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mistral"}, "takes llama, qwen2, qwen3"),
        ({"attention_bias": True}, "sets attention_bias"),
        ({"layer_types": ["sliding_attention"] * 2}, "sets layer_types"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "sets rope_parameters"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no rope_scaling.factor"),
        ({"quantization_config": {"bits": 4}}, "sets quantization_config"),
        ({"is_causal": False}, "nothing to convert"),
        ({"num_hidden_layers": 1}, "does not fit its config.json"),
        ({"vocab_size": 400}, "has ids up to 479"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_backbone_lacks_is_refused_and_leaves_nothing(rainbow, tmp_path, change, message):
    edit_json(write_causal(tmp_path / "causal", "llama") / "config.json", **change)
    assert message in rainbow("convert", "--model_path=causal", "--output_dir=converted", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["causal"]


def test_a_mirror_that_cannot_list_a_tree_is_read_file_by_file(monkeypatch):
    def no_tree(*_, **__):
        response = httpx.Response(404, request=httpx.Request("GET", "https://hub.invalid"))
        raise LocalEntryNotFoundError("no snapshot") from HfHubHTTPError("404", response=response)

    requested = []
    names = ["config.json", "onnx/config.json", "model.safetensors"]
    files = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])
    monkeypatch.setattr(sources, "snapshot_download", no_tree)
    monkeypatch.setattr(sources, "model_info", lambda _: files)
    monkeypatch.setattr(sources, "hf_hub_download", lambda _, name: requested.append(name) or DREAM / name)
    assert json.loads((sources.fetch("owner/name", ["*.json"], "--model_path") / "config.json").read_text())
    assert requested == ["config.json"]


@pytest.mark.parametrize("status", [403, 429, 500, None])
def test_a_download_that_fails_midway_gives_advice(rainbow, monkeypatch, status):
    def fail_on_weights(_, allow_patterns, **__):
        if "*.safetensors" not in allow_patterns:
            return shutil.copytree(
                DREAM, "cache", ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
            )
        response = httpx.Response(status or 200, request=httpx.Request("GET", "https://hub.invalid"))
        raise (
            HfHubHTTPError(f"{status} error", response=response)
            if status
            else RuntimeError("CAS service error")
        )

    monkeypatch.setattr(sources, "snapshot_download", fail_on_weights)
    printed = rainbow("generate", "--model_path=owner/name", "--prompt=Hi", status=2)
    assert f"{status or 'CAS service'} error" in printed and "run again" in printed


def test_llama_3s_template_gets_a_fixed_date_so_that_a_run_resumes_tomorrow(rainbow, tmp_path):
    rainbow(
        "convert", "--model_path", write_causal(tmp_path / "causal", "llama", rows=WORDS), "--output_dir=out"
    )
    template = (
        "{{ date_string if date_string is defined else strftime_now('%d %b %Y') }} {{ messages[0].content }}"
    )
    encoder = ChatEncoder(read_spec(ModelSettings(model_path="out", chat_template=template)))
    assert encoder.render([{"role": "user", "content": "Hi"}]) == "26 Jul 2024 Hi"
