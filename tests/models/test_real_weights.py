"""Checks on published weights. `make test-hub` runs them."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import load
from rainbow_padding.commands import build_chat
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.models.spec import read_spec

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.skipif(
    "RAINBOW_TEST_HUB" not in os.environ, reason="it downloads: run `make test-hub`"
)


def test_converted_smollm2_under_a_causal_mask_is_the_original(rainbow):
    assert "Warning:" not in rainbow("convert", "--model_path", SMOLLM2, "--output_dir=converted")
    model = load("converted")
    chat = [{"role": "user", "content": "Why is the sky blue, and 2 + 2 = 4?"}]
    ids = ChatEncoder(model.spec).prompt(chat)
    original = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(chat, add_generation_prompt=True)
    assert ids == [model.tokenizer.get_vocab()["<|endoftext|>"], *original["input_ids"]]
    tokens = torch.tensor([ids])
    T = len(ids)
    actual = model(tokens, torch.arange(T)[None] > 0, visible=torch.ones(1, T, T).tril())
    stock = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)(tokens).logits[0, :-1].detach()
    print(f"The largest difference is {(actual[:, :49152] - stock).abs().max():.1e}.")
    torch.testing.assert_close(actual[:, :49152], stock, atol=1e-3, rtol=0)


def test_build_chats_prompt_keeps_smollm2s_attention_sink_under_full_attention(tmp_path):
    """A sink shows as a hidden state of huge norm. An ordinary token's is about 200."""
    spec = read_spec(build_chat.convert_once(SMOLLM2, tmp_path, None))
    ids = ChatEncoder(spec).prompt([{"role": "user", "content": "Why is the sky blue?"}])
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)

    def first_norm(prompt):
        tokens = torch.tensor([prompt + [spec.tokens.mask] * 16])
        return network(tokens, is_causal=False, output_hidden_states=True).hidden_states[15][0, 0].norm()

    assert first_norm(ids) > 3000 > first_norm(ids[1:])
