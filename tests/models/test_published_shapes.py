"""LLaDA-8B and Dream-7B on the meta device, against the names, shapes and counts of the published files."""

import pytest
import torch
from trials.published import describe

from rainbow_padding.models.loading import choose_dtype, skeleton
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings, ModelSettings
from rainbow_padding.models.spec import read_spec

TARGETS = ("q_proj", "k_proj", "v_proj", "ff_proj", "gate_proj", "up_proj", "ff_out", "down_proj")


def llada_tensors():
    V = 126464
    d = 4096
    f = 12288
    outer = {"wte": (V, d), "ln_f": (d,), "ff_out": (V, d)}
    block = {"attn_norm": (d,), "ff_norm": (d,), "ff_proj": (f, d), "up_proj": (f, d), "ff_out": (d, f)}
    block |= dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (d, d))
    inner = {f"blocks.{i}.{name}": shape for i in range(32) for name, shape in block.items()}
    return {f"model.transformer.{name}.weight": shape for name, shape in (outer | inner).items()}


def dream_tensors():
    V = 152064
    d = 3584
    f = 18944
    k = 512
    outer = {"model.embed_tokens.weight": (V, d), "model.norm.weight": (d,), "lm_head.weight": (V, d)}
    block = {"input_layernorm.weight": (d,), "post_attention_layernorm.weight": (d,)}
    block |= {"mlp.gate_proj.weight": (f, d), "mlp.up_proj.weight": (f, d), "mlp.down_proj.weight": (d, f)}
    block |= {"self_attn.o_proj.weight": (d, d)}
    for name, width in (("q", d), ("k", k), ("v", k)):
        block |= {f"self_attn.{name}_proj.weight": (width, d), f"self_attn.{name}_proj.bias": (width,)}
    return outer | {f"model.layers.{i}.{name}": shape for i in range(28) for name, shape in block.items()}


@pytest.mark.parametrize(
    ("family", "tensors", "billions"), [("llada", llada_tensors(), 8.02), ("dream", dream_tensors(), 7.62)]
)
def test_true_shapes(tmp_path, family, tensors, billions):
    model = skeleton(read_spec(ModelSettings(model_path=str(describe(family, tmp_path)))))
    assert {name: tuple(tensor.shape) for name, tensor in model.network.state_dict().items()} == tensors
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9, 2) == billions
    assert choose_dtype(model, "auto") == torch.bfloat16

    tune(model.requires_grad_(False), AdapterSettings(lora_rank=32), seed=0)
    adapted = [shape for name, shape in tensors.items() if len(shape) == 2 and name.split(".")[-2] in TARGETS]
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    assert trained == 32 * sum(map(sum, adapted))
