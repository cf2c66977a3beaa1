"""All that differs between LLaDA, Dream and masked LMs: their published files, and their authors' rules.

Code reads a family's fields and never its name. Importing this file does not import torch.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, require

_BOOKKEEPING_KEYS = frozenset({
    "_attn_implementation_autoset", "_name_or_path", "architectures", "auto_map", "dtype", "gradient_checkpointing",
    "model_type", "tie_weights_", "torch_dtype", "transformers_version", "use_cache",
})  # fmt: skip
"""Keys of any config.json that leave the logits alone."""
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_FIXED_FOR_ALL = {"is_causal": False, "partial_rotary_factor": 1, "quantization_config": None}


@dataclass(frozen=True, kw_only=True)
class Family:
    """The rules' defaults are LLaDA's."""

    name: str

    # The files
    is_masked_lm: bool = False
    """transformers runs it, not our backbone. It has no cache, and its head never learned to write <eos>."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """Role -> module path from the root."""
    block_modules: Mapping[str, str] = field(default_factory=dict)
    """Role -> module path inside a block."""
    config_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """`Architecture` field -> keys of config.json; the first that is set wins."""
    fixed_config: Mapping[str, object] = field(default_factory=dict)
    """Switches of the published code that the backbone implements in one position only."""
    inert_config: tuple[str, ...] = ()
    """Keys that only training reads, or only an option that `fixed_config` turns off."""
    tokenizer_class: str = "AutoTokenizer"
    """In transformers."""
    end_of_turn: str | None = None
    end_tokens: tuple[str, ...] = ()
    """Those that end the answers of derived models, whose files do not say so."""
    qkv_bias: bool = False
    shifted: bool = False
    """The prediction for slot i is the output at slot i - 1."""
    usable_context: int | None = None

    # Training
    loss_weights: Literal["answer_length", "mask_count"] = "answer_length"
    """What a masked token's 1/p is divided by: a key of `losses.LOSS_WEIGHTS`."""
    group_size: int = 6
    """Rows that share a canvas and a loss's denominator: the micro-batch of the authors' trainer."""
    paper_pad_ids: tuple[int, ...] = ()
    corpus_drive_id: str | None = None
    """The Google Drive folder with the Rainbow Padding authors' corpus for this tokenizer."""

    # Decoding
    schedule: Literal["even", "linear_time"] = "even"
    """How many slots each step reveals: a key of `schedule.SCHEDULES`."""
    default_order: str = "confidence"
    ranks_as_it_draws: bool = False
    """Slots are scored by the tempered and truncated distribution, not by the model's own."""
    void_limits: tuple[float, float] = (0.09, -0.45)
    """c_max and g_min of VoidPadding's scripts, by which its decoder accepts a canvas."""

    # Evaluation
    likelihood_masks: Literal["count", "rate"] = "count"
    """How a Monte-Carlo copy is masked: a key of `likelihood.MASKS`."""
    likelihood_adds_eos: bool = False
    """An <eos> that is never masked follows the scored answer."""
    tuned_likelihood: bool = True
    """The authors' harness sets the guidance and the number of copies for each benchmark."""
    end_of_turn_means_instruct: bool = False
    """Only the instruct model's tokenizer has `end_of_turn`."""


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
    inert_config=(
        "alibi_bias_max", "attention_dropout", "attention_layer_norm_with_affine", "embedding_dropout",
        "flash_attention", "init_cutoff_factor", "init_device", "init_fn", "init_std", "mlp_ratio", "precision",
        "residual_dropout", "rope_full_precision",
    ),
    tokenizer_class="PreTrainedTokenizerFast",
    end_of_turn="<|eot_id|>",
    paper_pad_ids=tuple(range(126084, 126336)),
    corpus_drive_id="1U8kVGYiWRsqWCDRsHUjeKTiDPrL0FsMp",
    end_of_turn_means_instruct=True,
)  # fmt: skip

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
        "tie_word_embeddings": False,
        "use_mrope": False,
        "use_sliding_window": False,
    },
    inert_config=("attention_dropout", "initializer_range", "max_window_layers", "sliding_window"),
    tokenizer_class="Qwen2Tokenizer",  # its own is remote code, but this one under another name
    end_of_turn="<|im_end|>",
    end_tokens=("<|dlm_pad|>",),  # DiffuCoder
    qkv_bias=True,
    shifted=True,
    usable_context=2048,
    loss_weights="mask_count",
    group_size=4,
    paper_pad_ids=(56940, 86766, 79871, 65271, 51475, 95429, 97417, 39484, 81221, 58591,
                   55799, 14642, 41056, 46145, 37144, 22335, 46771, 42708, 51068, 19273),
    corpus_drive_id="1-oei1KRTFADMRljPqX5rPuTGcJ7fpHdI",
    schedule="linear_time",
    default_order="entropy",
    ranks_as_it_draws=True,
    void_limits=(0.15, 0.55),
    likelihood_masks="rate",
    likelihood_adds_eos=True,
    tuned_likelihood=False,
)  # fmt: skip

MASKED_LM = Family(name="masked_lm", is_masked_lm=True)

FAMILIES = {family.name: family for family in (LLADA, DREAM)}
"""Those that the backbone runs, by the `model_type` of config.json."""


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
    def from_config(cls, config: Mapping[str, Any], path: Path = Path("config.json")) -> "Architecture":
        """Read a published config.json. A key is used, known to be inert, refused, or named as unknown."""
        family = FAMILIES[config["model_type"].lower()]
        config = {**config, "rope_theta": _rope_theta(config, path)}
        sizes = {}
        for size, keys in family.config_keys.items():
            key = next((key for key in keys if config.get(key) is not None), None)
            if key is None:
                raise UserError(f"{path} has no {keys[0]}, which a {family.name} model needs.")
            sizes[size] = read_size(key, config[key], cls.__annotations__[size], path)
        found = cls(family, **sizes)
        require(
            found.width % (2 * found.heads) == 0 and found.heads % found.kv_heads == 0,
            f"{path}: a width of {found.width} cannot have {found.heads} heads and {found.kv_heads} key-value heads.",
        )
        implied = {"head_dim": found.head_size, "layer_types": ["full_attention"] * found.layers}
        fixed = {**_FIXED_FOR_ALL, **implied, **family.fixed_config}
        for key, supported in fixed.items():
            require(
                config.get(key) in (None, supported),
                f"{path} sets {key} to {config.get(key)!r}, but only {supported!r} is supported.",
            )
        used = [key for keys in family.config_keys.values() for key in keys]
        name_unknown_keys(config.keys() - {*used, *fixed, *family.inert_config, *_ROPE_KEYS}, path)
        return found


def read_size(key: str, value: Any, kind: type, path: Path) -> Any:
    """A positive number of a config.json. `kind` is int or float."""
    require(
        type(value) in (int, kind) and 0 < value < math.inf,
        f"{path} sets {key} to {value!r}, which is not a {'whole ' if kind is int else ''}number above 0.",
    )
    return value


def name_unknown_keys(keys: Collection[str], path: Path) -> None:
    """`keys` are those of a config.json that nothing has read."""
    if unknown := sorted(key for key in {*keys} - _BOOKKEEPING_KEYS if not key.endswith("_token_id")):
        warn(f"{path} has keys that are not known, and have no effect here: {', '.join(unknown)}.")


def _rope_theta(config: Mapping[str, Any], path: Path) -> Any:
    """transformers 5 keeps it in `rope_parameters`, which the published code does not read."""
    thetas = {"rope_theta": config.get("rope_theta")}
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    for key in _ROPE_KEYS:
        rope = config.get(key) or {}
        require(
            isinstance(rope, dict)
            and all(name == "rope_theta" or (name, rope[name]) in plain.items() for name in rope),
            f"{path} sets {key} to {rope!r}, but only the default rotary embedding is supported.",
        )
        thetas[f"{key}.rope_theta"] = rope.get("rope_theta")
    given = {key: theta for key, theta in thetas.items() if theta is not None}
    first = next(iter(given.values()), None)
    require(
        all(theta == first for theta in given.values()),
        f"{path} sets {' and '.join(f'{key} to {theta!r}' for key, theta in given.items())}. Libraries differ "
        "in which they read: set both to the value that the model was trained with.",
    )
    return first
