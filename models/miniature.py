"""Define the embedded model's shape and tokenizer, and write it in LLaDA's published layout."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from rainbow_padding.files import write_json
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.families import LLADA

SIZES = {
    "d_model": 64,
    "n_layers": 4,
    "n_heads": 4,
    "n_kv_heads": 4,
    "mlp_hidden_size": 128,
    "max_sequence_length": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
}
BOS = "<|startoftext|>"
EOS = "<|endoftext|>"
MASK = "<|mdm_mask|>"
RESERVED = [f"<|reserved_token_{number}|>" for number in range(24)]
TURN_MARKERS = ["<|start_header_id|>", "<|end_header_id|>", LLADA.end_of_turn]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|start_header_id|>' ~ message.role ~ '<|end_header_id|>\n\n' ~ message.content | trim ~ '<|eot_id|>' }}"
    "{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}"
)


def write_description(
    folder: Path, texts: Iterable[str], sizes: Mapping[str, float] = SIZES, template: str = CHAT_TEMPLATE
) -> None:
    """Write config.json and a byte-level tokenizer, which encodes any text and each word of `texts` as one token."""
    bpe = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\S+|\s+"), behavior="isolated")
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    bpe.decoder = decoders.ByteLevel()
    bpe.train_from_iterator(
        texts, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    )
    bpe.add_special_tokens([BOS, EOS, MASK, *RESERVED, *TURN_MARKERS])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token=BOS, eos_token=EOS, pad_token=EOS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    ids = {
        "mask_token_id": bpe.token_to_id(MASK),
        "eos_token_id": bpe.token_to_id(EOS),
        "pad_token_id": bpe.token_to_id(EOS),
    }
    rows = {"vocab_size": len(tokenizer), "embedding_size": len(tokenizer)}
    identity = {"model_type": LLADA.name, "architectures": ["LLaDAModelLM"]}
    write_json(folder / "config.json", {**identity, **sizes, **rows, **ids, **LLADA.fixed_config})


def write_weights(model: Denoiser, folder: Path) -> None:
    save_file(model.network.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
