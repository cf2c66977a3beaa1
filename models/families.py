"""A family holds all that differs between kinds of model: their published files, and their authors' rules.

Code reads a family's fields and never its name. Importing this file does not import torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

FAMILY_KEY = "diffusion_family"
"""This key of config.json names the family of a model that was exported as a stock Llama or Qwen."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """The rules' defaults are LLaDA's."""

    name: str

    # The files
    is_masked_lm: bool = False
    """transformers runs it, not our backbone. It has no cache, and its head never learned to write <eos>."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """This maps each role to its module's path from the root."""
    block_modules: Mapping[str, str] = field(default_factory=dict)
    """This maps each role to its module's path inside a block."""
    config_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """This maps each field of `Architecture` to keys of config.json. The first that is set wins."""
    fixed_config: Mapping[str, object] = field(default_factory=dict)
    """The backbone implements these switches of the published code with these values only."""
    inert_config: tuple[str, ...] = ()
    """These keys are read only in training, or by an option that `fixed_config` turns off."""
    default_config: Mapping[str, object] = field(default_factory=dict)
    """The published code takes these values for keys that are absent."""
    is_stock: bool = False
    """Its network is one of transformers' own, and so reads head_dim, a tied head and Llama 3's rotary scaling."""
    is_converted: bool = False
    """`convert` made it from a causal model, which has never seen a mask."""
    tokenizer_class: str = "AutoTokenizer"
    """transformers reads its tokenizer with this class."""
    template_options: Mapping[str, object] = field(default_factory=dict)
    """Its chat template is given these variables."""
    lacks_system_turn: bool = False
    """Its template refuses a system turn, so that text goes before the user's."""
    mask_token: str | None = None
    """This token is the mask if the files do not name one."""
    end_of_turn: str | None = None
    end_tokens: tuple[str, ...] = ()
    """These tokens end the answers of derived models, whose files do not say so."""
    qkv_bias: bool = False
    qk_norm: bool = False
    """Each head's query and key are normalised before they are rotated."""
    shifted: bool = False
    """The prediction for slot i is the output at slot i - 1."""
    usable_context: int | None = None

    # Training
    loss_weights: Literal["answer_length", "mask_count"] = "answer_length"
    """This key of `losses.LOSS_WEIGHTS` says what a masked token's 1/p is divided by."""
    group_size: int = 6
    """This many rows share a canvas and a loss's denominator, as a micro-batch of the authors' trainer does."""
    paper_pad_ids: tuple[int, ...] = ()
    has_alike_pad_rows: bool = False
    """The published model's spare rows are nearly equal, so a plan that reads no weights counts on training them."""
    corpus_drive_id: str | None = None
    """This Google Drive folder holds the Rainbow Padding authors' corpus for this tokenizer."""

    # Decoding
    schedule: Literal["even", "linear_time"] = "even"
    """This key of `schedule.SCHEDULES` says how many slots each step reveals."""
    default_order: str = "confidence"
    ranks_as_it_draws: bool = False
    """Slots are scored by the tempered and truncated distribution, not by the model's own."""
    void_limits: tuple[float, float] = (0.09, -0.45)
    """VoidPadding's decoder accepts a canvas by these two limits, c_max and g_min in its scripts."""

    # Evaluation
    likelihood_masks: Literal["count", "rate"] = "count"
    """This key of `likelihood.MASKS` says how a Monte-Carlo copy is masked."""
    likelihood_adds_eos: bool = False
    """An <eos> that is never masked follows the scored answer."""
    tuned_likelihood: bool = True
    """The authors' harness sets the guidance and the number of copies for each benchmark."""
    end_of_turn_means_instruct: bool = False
    """Only the tuned models' tokenizers have `end_of_turn`."""

    @property
    def stock_type(self) -> str:
        """Return the `model_type` under which transformers has the same network."""
        return "qwen3" if self.qk_norm else "qwen2" if self.qkv_bias else "llama"

    def in_stock_layout(self) -> "Family":
        """Return the family with its own tokens and rules, but with the files of its `stock_type`."""
        stock = FAMILIES[self.stock_type]
        names = ("modules", "block_modules", "config_keys", "inert_config", "is_stock")
        fixed = {**stock.fixed_config, "shifted_logits": self.shifted, FAMILY_KEY: self.name}
        return replace(self, fixed_config=fixed, **{name: getattr(stock, name) for name in names})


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

_LLAMA_LAYOUT = Family(
    name="",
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
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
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
    inert_config=("attention_dropout", "initializer_range", "max_window_layers", "sliding_window"),
)

DREAM = replace(
    _LLAMA_LAYOUT,
    name="dream",
    fixed_config={
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "use_mrope": False,
        "use_sliding_window": False,
    },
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
    has_alike_pad_rows=True,
    tuned_likelihood=False,
)  # fmt: skip

_LLAMA = replace(
    _LLAMA_LAYOUT,
    is_stock=True,
    config_keys={**_LLAMA_LAYOUT.config_keys, "head_dim": ("head_dim",), "is_tied": ("tie_word_embeddings",)},
    fixed_config={"attention_bias": False, "hidden_act": "silu", "mlp_bias": False},
    inert_config=(
        *_LLAMA_LAYOUT.inert_config, "is_llama_config", "pretraining_tp", "rope_interleaved", "transformers.js_config",
    ),
)  # fmt: skip
_QWEN2 = replace(
    _LLAMA,
    fixed_config={"hidden_act": "silu", "use_mrope": False, "use_sliding_window": False},
    tokenizer_class="Qwen2Tokenizer",
    end_of_turn="<|im_end|>",
    qkv_bias=True,
)
_QWEN3 = replace(
    _QWEN2,
    fixed_config={**_QWEN2.fixed_config, "attention_bias": False},
    default_config={"head_dim": 128},
    template_options={"enable_thinking": False},
    qkv_bias=False,
    qk_norm=True,
)

# dllm's small models, and iLLaDA. None is shifted, and all decode by LLaDA's rules.
A2D_QWEN2 = replace(_QWEN2, name="a2d-qwen2", mask_token="<|mask|>", end_of_turn_means_instruct=True)
A2D_QWEN3 = replace(_QWEN3, name="a2d-qwen3", mask_token="<|mask|>", end_of_turn_means_instruct=True)
ILLADA = replace(
    _LLAMA,
    name="illada",
    default_config={"tie_word_embeddings": True},
    tokenizer_class="PreTrainedTokenizerFast",
    mask_token="<[MASK]>",
    lacks_system_turn=True,
)

CONVERTED_CONFIG = {"is_causal": False, "shifted_logits": True}
"""`convert` adds these keys to a causal model's config.json. transformers reads the first key too."""
_LLAMA_3 = replace(
    _LLAMA,
    default_config={"rope_theta": 10_000.0},
    # Llama 3.1's default. 3.2 would write today's date, and a run could not resume tomorrow.
    template_options={"date_string": "26 Jul 2024"},
    end_of_turn="<|eot_id|>",
)
CONVERTED = tuple(
    replace(
        family,
        name=name,
        fixed_config={**family.fixed_config, **CONVERTED_CONFIG},
        is_converted=True,
        tokenizer_class="AutoTokenizer",
        shifted=True,
    )
    for name, family in {"llama": _LLAMA_3, "qwen2": _QWEN2, "qwen3": _QWEN3}.items()
)

MASKED_LM = Family(name="masked_lm", is_masked_lm=True)

FAMILIES = {family.name: family for family in (LLADA, DREAM, A2D_QWEN2, A2D_QWEN3, ILLADA, *CONVERTED)}
"""The backbone runs these families. They are keyed by the `model_type` of config.json."""
