"""Adapters of each kind, whose every weight has moved."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import Qwen2Config, Qwen2ForCausalLM

from helpers import DREAM, load, write_jsonl
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings

TOKENS = torch.tensor([[5, 9, 449, 452, 453, 456, 480, 481, 7, 472]])
KINDS = {
    "lora": {"lora_rank": 3, "train_pad_rows": "off"},
    "rows": {"lora_rank": 2, "train_pad_rows": "on", "lora_targets": ("q_proj", "up_proj")},
    "qkv": {"full_finetune": True, "lora_targets": ("q_proj", "k_proj", "v_proj")},
    "full": {"full_finetune": True},
}


def all_logits(model, tokens=TOKENS):
    return model.eval()(tokens.to(model.device), tokens.to(model.device) >= 0).detach()


def tuned(folder, target, parent=None, **flags):
    """Save an adapter whose every weight has moved, and return its logits."""
    model = load(folder)
    before = all_logits(load(folder, parent), TOKENS[:, :2])
    tuning = tune(model, AdapterSettings(**flags), seed=0, pad_ids=model.spec.tokens.free[:2], parent=parent)
    torch.testing.assert_close(
        all_logits(model, TOKENS[:, :2])[:, 10:60], before[:, 10:60], atol=1e-4, rtol=0
    )
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    with tuning.adapter.disable_adapter():
        torch.testing.assert_close(all_logits(model, TOKENS[:, :2]), before, atol=1e-4, rtol=0)
    target.mkdir()
    tuning.save(target)
    return tuning


def stock_qwen(folder=DREAM):
    """Dream is Qwen2 with nothing masked, so this shares no model code with the project."""
    config = json.loads((folder / "config.json").read_text())
    qwen = Qwen2ForCausalLM(Qwen2Config(**{key: config[key] for key in config.keys() - {"model_type"}}))
    qwen.load_state_dict({k: v for shard in DREAM.glob("model-*") for k, v in load_file(shard).items()})
    return qwen.eval()


def stock_logits(qwen):
    """With Dream's shift."""
    raw = qwen.eval()(TOKENS, attention_mask=torch.zeros(1, 1, 10, 10)).logits[0].detach()
    return torch.cat([raw[:1], raw[:-1]])


def one_still_step(rainbow, *flags, output="run"):
    """A run whose weights stay where they started."""
    write_jsonl(Path("chats.jsonl"), [{"prompt": "Hi", "response": "Hello"}])
    still = "--data=chats.jsonl", "--max_steps=1", "--learning_rate=1e-12", "--eval_steps=0", "--lora_rank=2"
    return rainbow("sft", *still, "--rows_per_step=1", f"--output_dir={output}", *flags)
