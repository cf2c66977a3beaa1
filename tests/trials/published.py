"""Model folders with the published sizes of LLaDA-8B and Dream-7B, and the tiny checkpoints' tokenizers."""

import json
import shutil

import torch
from safetensors.torch import save_file

from helpers import DREAM, LLADA
from rainbow_padding.models.loading import skeleton
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.spec import read_spec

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


def write_random_weights(folder, dtype, shards=1):
    """Random weights for the model that `folder` describes. Memory holds one shard at a time."""
    model = skeleton(read_spec(ModelSettings(model_path=str(folder))))
    shapes = {name: tensor.shape for name, tensor in model.network.state_dict().items()}
    pool = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0)).to(dtype)

    def draw(shape):  # drawing eight billion numbers would take minutes
        count = shape.numel()
        return (
            torch.ones(shape, dtype=dtype)
            if len(shape) == 1
            else pool.repeat(count // len(pool) + 1)[:count].view(shape)
        )

    places = {name: f"model-{1 + i * shards // len(shapes):05d}.safetensors" for i, name in enumerate(shapes)}
    for file in sorted({*places.values()}):
        save_file({name: draw(shapes[name]) for name in shapes if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder
