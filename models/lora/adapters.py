"""Read PEFT adapters that were made on the published module names."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from peft.utils.other import TrainableTokensWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from rainbow_padding.errors import UserError, require
from rainbow_padding.files import read_json
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.four_bit import hidden_package

WEIGHTS_FILE = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."


def load_adapter(model: Denoiser, folder: Path) -> PeftModel:
    """Put a saved adapter into `model`. PEFT would skip weights that do not fit; here they are an error."""
    weights = read_weights(folder)
    misfit = f"The adapter {folder} does not fit {model.spec.name}"
    fix = "Choose its base with --model_type or --model_path."
    try:
        adapter = inject(model, read_config(folder))
    except UserError as error:
        raise UserError(f"{misfit}: {error} {fix}") from None
    needed = adapter_state(adapter)
    known = adapter.state_dict() | needed  # some adapters carry a copy of the base's embedding
    for key, tensor in weights.items():
        name = key.removeprefix(KEY_PREFIX)
        require(key in known, f"{misfit}, which has no place for {name}. {fix}")
        require(
            known[key].shape == tensor.shape,
            f"{misfit}: {name} is {list(tensor.shape)}, not {list(known[key].shape)}. {fix}",
        )
    missing = sorted(key.removeprefix(KEY_PREFIX) for key in needed.keys() - weights.keys())
    require(not missing, f"{misfit}: it lacks {len(missing)} tensors, such as {missing[:1]}. {fix}")
    if model.device.type != "meta":
        set_peft_model_state_dict(adapter, weights)
    return adapter


def inject(model: Denoiser, config: LoraConfig) -> PeftModel:
    """Add fresh adapter weights to `model` in place, in float32. The result is a handle on them."""
    with warnings.catch_warnings(), _without_bitsandbytes():
        warnings.filterwarnings("ignore", message=".*tie_word_embeddings.*")
        try:
            adapter = PeftModel(model.network, config)
        except (ValueError, TypeError) as error:
            raise UserError(str(error).splitlines()[0]) from None
    for name, weight in adapter.named_parameters():
        if weight.requires_grad or ".modules_to_save." in name:
            weight.data = weight.data.float()
    return adapter


def merge_token_rows(model: Denoiser) -> None:
    """Write trained rows into the embedding and the head. Until then, PEFT copies both in every pass."""
    for module in model.network.modules():
        if isinstance(module, TrainableTokensWrapper):
            module.token_adapter.merge()


def adapter_state(adapter: PeftModel) -> dict[str, Tensor]:
    """The adapter's tensors under the keys of its file."""
    state: dict[str, Tensor] = get_peft_model_state_dict(adapter, save_embedding_layers=False)
    return state


def read_config(folder: Path) -> LoraConfig:
    kind = read_json(folder / "adapter_config.json").get("peft_type")
    require(kind == "LORA", f"{folder} holds a {kind} adapter, and only LoRA is supported.")
    config = LoraConfig.from_pretrained(str(folder))
    assert isinstance(config, LoraConfig)
    config.task_type = None  # PEFT's task wrappers expect an autoregressive model
    config.inference_mode = False
    return config


def is_plain(config: LoraConfig) -> bool:
    """Whether the update is B @ A and nothing else. Variants such as DoRA and PiSSA read the base's weights."""
    is_variant = config.use_dora or config.lora_bias or config.alora_invocation_tokens
    return not is_variant and config.init_lora_weights in (True, False, "gaussian", "eva", "orthogonal")


def read_weights(folder: Path) -> dict[str, Tensor]:
    path, legacy = folder / WEIGHTS_FILE, folder / "adapter_model.bin"
    require(path.exists() or legacy.exists(), f"{folder} has no {WEIGHTS_FILE}.")
    try:
        return load_file(path) if path.exists() else torch.load(legacy, map_location="cpu", weights_only=True)
    except (SafetensorError, UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"The adapter weights in {folder} are damaged, or hold more than tensors.") from None


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """PEFT imports it whenever it is installed, which takes seconds, to look for layers that are never used here."""
    checks = (is_bnb_available, is_bnb_4bit_available)
    try:
        with hidden_package("bitsandbytes"):
            for check in checks:
                check.cache_clear()
            yield
    finally:
        for check in checks:
            check.cache_clear()
