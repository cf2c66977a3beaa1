"""LLaDA and Dream: one network under two sets of published names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rainbow_padding.errors import UserError, require


@dataclass(frozen=True)
class Family:
    """Everything in which one family's published files differ from another's."""

    name: str
    modules: Mapping[str, str]
    """Role -> module path from the root."""
    block_modules: Mapping[str, str]
    """Role -> module path inside a block."""
    config_keys: Mapping[str, tuple[str, ...]]
    """`Architecture` field -> keys of config.json; the first that is set wins."""
    fixed_config: Mapping[str, object]
    """Switches of the published code that the backbone implements in one position only."""
    end_of_turn: str
    qkv_bias: bool
    shifted: bool
    """The prediction for slot i is the output at slot i - 1."""
    usable_context: int | None = None


LLADA = Family(
    name="llada",
    modules={
        "embedding": "model.transformer.wte",
        "blocks": "model.transformer.blocks",
        "norm": "model.transformer.ln_f",
        "head": "model.transformer.ff_out",
    },
    block_modules={
        "attention_norm": "attn_norm",
        "q": "q_proj",
        "k": "k_proj",
        "v": "v_proj",
        "out": "attn_out",
        "mlp_norm": "ff_norm",
        "gate": "ff_proj",
        "up": "up_proj",
        "down": "ff_out",
    },
    config_keys={
        "width": ("d_model",),
        "layers": ("n_layers",),
        "heads": ("n_heads",),
        "kv_heads": ("n_kv_heads", "n_heads"),
        "mlp_width": ("mlp_hidden_size",),
        "rows": ("embedding_size", "vocab_size"),
        "context": ("max_sequence_length",),
        "norm_eps": ("rms_norm_eps",),
        "rope_theta": ("rope_theta",),
    },
    fixed_config={
        "activation_type": "silu",
        "alibi": False,
        "attention_layer_norm": False,
        "bias_for_layer_norm": False,
        "block_group_size": 1,
        "block_type": "llama",
        "clip_qkv": None,
        "include_bias": False,
        "include_qkv_bias": False,
        "input_emb_norm": False,
        "layer_norm_type": "rms",
        "layer_norm_with_affine": True,
        "multi_query_attention": False,
        "rope": True,
        "scale_logits": False,
        "weight_tying": False,
    },
    end_of_turn="<|eot_id|>",
    qkv_bias=False,
    shifted=False,
)

DREAM = Family(
    name="dream",
    modules={
        "embedding": "model.embed_tokens",
        "blocks": "model.layers",
        "norm": "model.norm",
        "head": "lm_head",
    },
    block_modules={
        "attention_norm": "input_layernorm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    config_keys={
        "width": ("hidden_size",),
        "layers": ("num_hidden_layers",),
        "heads": ("num_attention_heads",),
        "kv_heads": ("num_key_value_heads", "num_attention_heads"),
        "mlp_width": ("intermediate_size",),
        "rows": ("vocab_size",),
        "context": ("max_position_embeddings",),
        "norm_eps": ("rms_norm_eps",),
        "rope_theta": ("rope_theta",),
    },
    fixed_config={
        "hidden_act": "silu",
        "rope_scaling": None,
        "tie_word_embeddings": False,
        "use_sliding_window": False,
    },
    end_of_turn="<|im_end|>",
    qkv_bias=True,
    shifted=True,
    usable_context=2048,
)

FAMILIES = {family.name: family for family in (LLADA, DREAM)}


@dataclass(frozen=True)
class Architecture:
    """The sizes of one checkpoint."""

    family: Family
    width: int
    layers: int
    heads: int
    kv_heads: int
    mlp_width: int
    rows: int
    context: int
    norm_eps: float
    rope_theta: float

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Read a published config.json, refusing options that would silently give other logits."""
        family = FAMILIES[config["model_type"].lower()]
        for key, supported in family.fixed_config.items():
            require(
                config.get(key) in (None, supported),
                f"config.json sets {key} to {config.get(key)!r}, but only {supported!r} is supported.",
            )
        sizes = {}
        for field, keys in family.config_keys.items():
            found = [config[key] for key in keys if config.get(key) is not None]
            if not found:
                raise UserError(f"config.json has no {keys[0]}, which a {family.name} model needs.")
            sizes[field] = found[0]
        return cls(family, **sizes)
