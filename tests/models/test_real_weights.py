"""Checks on published weights. `make test-hub` runs them."""

import os

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import load
from rainbow_padding.data.chat import ChatEncoder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.skipif(
    "RAINBOW_TEST_HUB" not in os.environ, reason="it downloads: run `make test-hub`"
)


def test_converted_smollm2_under_a_causal_mask_is_the_original(rainbow):
    assert "Warning:" not in rainbow("convert", "--model_path", SMOLLM2, "--output_dir=converted")
    model, chat = load("converted"), [{"role": "user", "content": "Why is the sky blue, and 2 + 2 = 4?"}]
    ids = ChatEncoder(model.spec).prompt(chat)
    original = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(chat, add_generation_prompt=True)
    assert ids == original["input_ids"]
    tokens, T = torch.tensor([ids]), len(ids)
    ours = model(tokens, torch.arange(T)[None] > 0, visible=torch.ones(1, T, T).tril())
    theirs = (
        AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)(tokens).logits[0, :-1].detach()
    )
    print(f"The largest difference is {(ours[:, :49152] - theirs).abs().max():.1e}.")
    torch.testing.assert_close(ours[:, :49152], theirs, atol=1e-3, rtol=0)
