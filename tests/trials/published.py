"""Model folders with the published sizes of LLaDA-8B and Dream-7B, and the tiny checkpoints' tokenizers."""

import json
import shutil

from helpers import DREAM, LLADA

SIZES = {
    "llada": {
        "d_model": 4096,
        "n_layers": 32,
        "n_heads": 32,
        "n_kv_heads": 32,
        "mlp_hidden_size": 12288,
        "embedding_size": 126464,
        "vocab_size": 126464,
        "max_sequence_length": 4096,
    },
    "dream": {
        "hidden_size": 3584,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "intermediate_size": 18944,
        "vocab_size": 152064,
        "max_position_embeddings": 131072,
    },
}


def describe(family, folder, **sizes):
    """Write everything but the weights. `sizes` replace keys of the published config.json."""
    skipped = shutil.ignore_patterns("*.safetensors*", "adapter*", "base-tokenizer", "cases.json")
    shutil.copytree({"llada": LLADA, "dream": DREAM}[family], folder, ignore=skipped, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | SIZES[family] | sizes))
    return folder
