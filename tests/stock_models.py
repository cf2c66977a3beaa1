"""Tiny random checkpoints that transformers' own classes wrote, and those classes' logits."""

import json

import torch
import transformers
from transformers import Qwen2Tokenizer

from helpers import DREAM, edit_json

LLAMA_3_ROPE = {
    "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
STOCK = {"a2d-qwen3": "qwen3", "a2d-qwen2": "qwen2", "illada": "llama"}
CLASSES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
MASK = 479
EOS = 456
END_OF_TURN = 458
WORDS = 480


def write_causal(folder, kind, *, rows=512, shard_size="100KB", **options):
    """With Dream's tokenizer, which names no mask here."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": rows}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"bos_token_id": None, "eos_token_id": END_OF_TURN, "tie_word_embeddings": True}
    sizes |= {} if kind == "qwen2" else {"head_dim": 12}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = getattr(transformers, CLASSES[kind])(
            transformers.AutoConfig.for_model(kind, **sizes | options)
        )
        for weight in network.parameters():  # the norms and the biases too
            weight.data += 0.2 * torch.randn(weight.shape)
    network.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = Qwen2Tokenizer.from_pretrained(DREAM, mask_token=None)
    tokenizer.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config = {key: config[key] for key in config.keys() - {"auto_map", "mask_token"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_family(folder, family, **options):
    write_causal(folder, STOCK[family], **options)
    edit_json(folder / "config.json", model_type=family, architectures=["LLaDAModelLM"])
    if family == "illada":
        for path in folder.glob("tokenizer*.json"):
            path.write_text(path.read_text().replace("<|mask|>", "<[MASK]>"))
    return folder


def stock_model(folder):
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    return getattr(transformers, CLASSES[STOCK.get(kind, kind)]).from_pretrained(folder).eval()


def bidirectional_logits(network, tokens, shifted=False):
    raw = network(input_ids=tokens, is_causal=False).logits[0].detach()
    return torch.cat([raw[:1], raw[:-1]]) if shifted else raw
