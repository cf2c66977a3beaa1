"""Load a model from its published files, without running any code from them."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import save_file
from torch import Tensor, nn

from rainbow_padding.console import counted, progress, warn
from rainbow_padding.errors import require
from rainbow_padding.files import write_json
from rainbow_padding.models import four_bit, sharding
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.denoiser import Denoiser, DiffusionLM
from rainbow_padding.models.devices import choose_device
from rainbow_padding.models.lora.adapters import is_mergeable, load_adapter, merge_token_rows
from rainbow_padding.models.lora.files import read_config, variants
from rainbow_padding.models.masked_lm import build_masked_lm, load_masked_lm
from rainbow_padding.models.record import read_run
from rainbow_padding.models.settings import ModelSettings
from rainbow_padding.models.sources import INDEX_FILE, fetch_shards, read_shard
from rainbow_padding.models.spec import ModelSpec

LARGE_MODEL_PARAMETERS = 10**9

Weights = dict[str, Tensor]


def load_model(
    spec: ModelSpec, settings: ModelSettings, *, merge: bool = True, base: Denoiser | None = None
) -> Denoiser:
    """Load the base with its adapter, ready to decode. A `base` that is in memory already is not read again.

    With `merge`, an adapter is folded into the weights, which is faster, unless their precision would lose it.
    """
    if spec.adapter is None:
        return distribute(load_base(spec, settings), settings)
    load_adapter(skeleton(spec), spec.adapter)  # a misfit shows before gigabytes are fetched
    model = base or load_base(spec, settings)
    model.spec = spec
    adapter = load_adapter(model, spec.adapter)
    if merge:
        prepare_for_decoding(model, adapter, fold=not spec.is_4bit and is_mergeable(model, adapter))
    return distribute(model.requires_grad_(False).eval(), settings)


def prepare_for_decoding(model: Denoiser, adapter: PeftModel, *, fold: bool) -> None:
    """Do once what each pass would: add the trained token rows, round the adapter, and with `fold` add all of it."""
    if fold:
        adapter.merge_and_unload()
    else:
        merge_token_rows(model)
    config: Any = adapter.peft_config["default"]
    if not variants(config):  # a variant also reads its weights outside autocast's products
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.to(model.dtype)


def load_base(spec: ModelSpec, settings: ModelSettings) -> Denoiser:
    """Load the frozen base model alone. Under FSDP it waits on the CPU, mapped from its files, for `distribute`."""
    check_loadable(spec, settings)
    spec.check_base()
    device = choose_device("cpu" if sharding.shard_count() > 1 else settings.device)
    model = skeleton(spec)
    if device.type == "mps":
        warn("Apple's GPU is untested. If a command fails or seems wrong, compare with --device cpu.")
    dtype = choose_dtype(model, settings.dtype)
    if not isinstance(model, DiffusionLM):
        return load_masked_lm(spec, dtype, device)
    packed = four_bit.packable(model) if spec.is_4bit else {}
    weights = {}
    for _, name, tensor in read_shards(model, "Loading weights"):
        weights[name] = tensor.to(device, dtype)
        if name in packed:
            layer = four_bit.FourBitLinear(packed[name], weights[name])
            model.network.set_submodule(name.removesuffix(".weight"), layer)
            weights[name] = layer.weight
    model.network.load_state_dict(weights, assign=True, strict=False)  # `read_shards` has checked the names
    if model.network.sizes.is_tied:
        model.network.tie_head()
    model.dtype = dtype
    model.allows_inference_mode = not packed
    if settings.compile:
        model.network.compile_blocks()
    return model.requires_grad_(False).eval()


def distribute(model: Denoiser, settings: ModelSettings) -> Denoiser:
    """Shard the model if the processes were launched for FSDP. Any adapter must be in place."""
    if sharding.shard_count() > 1:
        sharding.shard(model, choose_device(settings.device))
    return model


def check_loadable(spec: ModelSpec, settings: ModelSettings) -> None:
    """Refuse what cannot be combined. It needs no weights."""
    is_sharded = sharding.shard_count() > 1
    features = {"--compile": settings.compile, "--load_in_4bit": spec.is_4bit, "FSDP": is_sharded}
    for name, is_on in features.items():
        require(not (is_on and spec.family.is_masked_lm), f"{name} does not work on a masked LM.")
    device = choose_device(settings.device)
    if device.type == "cuda" and settings.dtype == "auto" and torch.cuda.get_device_capability(device)[0] < 8:
        require(
            choose_dtype(skeleton(spec), "auto") == torch.float32,
            "This GPU is older than Ampere, and has no bfloat16. Pass --dtype float32, with --load_in_4bit if "
            "memory is short; or --dtype bfloat16, which is then emulated, slowly and with unfused attention.",
        )
    if not spec.is_4bit:
        return
    require(not is_sharded, "4-bit weights are not sharded. Launch with DDP, or pass --load_in_4bit false.")
    require(
        find_spec("bitsandbytes"),
        "--load_in_4bit is on, by your flag, a recipe or the run, and needs bitsandbytes. "
        "Run `pip install bitsandbytes`, or turn it off with --load_in_4bit false.",
    )
    if spec.adapter:
        config = read_config(spec.adapter)
        require(
            not (variants(config) or config.modules_to_save),
            f"4-bit weights take plain LoRA only, and {spec.adapter} holds more. Pass --load_in_4bit false; "
            "or, for a full-rank run, `export` it and give that as --model_path.",
        )


def skeleton(spec: ModelSpec) -> Denoiser:
    """Build the model on the meta device, where it has every name and shape, and takes no memory."""
    with torch.device("meta"):
        if spec.architecture:
            return DiffusionLM(spec, Backbone(spec.architecture))
        return build_masked_lm(spec)


def is_large(model: Denoiser) -> bool:
    return sum(weight.numel() for weight in model.parameters()) >= LARGE_MODEL_PARAMETERS


def choose_dtype(model: Denoiser, name: str) -> torch.dtype:
    if name == "auto":
        is_float32_export = read_run(model.spec.folder).get("export", {}).get("dtype") == "float32"
        return torch.bfloat16 if is_large(model) and not is_float32_export else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def read_shards(model: Denoiser, label: str) -> Iterator[tuple[Path, str, Tensor]]:
    """Yield the file, the name and the value of each of the base's tensors, which must be those of `model`.

    A tied weight comes once, as the embedding, under whichever of its two names the files hold it.
    """
    shapes = {name: tensor.shape for name, tensor in model.network.state_dict().items()}
    embedding = f"{model.embedding_path}.weight"
    head = f"{model.head_path}.weight"
    is_tied = model.is_tied
    missing = shapes.keys() - ({head} if is_tied else set())
    tied_weight = None
    paths = fetch_shards(model.spec.source)
    with progress(label, len(missing)) as advance:
        for path in paths:
            for name, tensor in read_shard(path):
                if name.endswith(".rotary_emb.inv_freq"):  # old files hold what config.json implies
                    continue
                require(
                    shapes.get(name) == tensor.shape,
                    f"{path} holds {name} {list(tensor.shape)}, which does not fit its config.json.",
                )
                if is_tied and name in (embedding, head):
                    if tied_weight is not None:
                        require(
                            torch.equal(tied_weight, tensor),
                            f"The config.json of {path.parent} ties {head} to the embedding, but the two differ. "
                            "Set tie_word_embeddings to false.",
                        )
                        continue
                    name = embedding
                    tied_weight = tensor
                missing.discard(name)
                yield path, name, tensor
                advance()
    require(
        not missing,
        f"{paths[0].parent} lacks {counted(len(missing), 'tensor')}, such as {sorted(missing)[:1]}. Download it again.",
    )


def write_shards(model: Denoiser, folder: Path, label: str, change: Callable[[str, Tensor], Weights]) -> None:
    """Copy the base's weights to `folder`, each as `change` returns it. One shard is in memory at a time."""
    weight_map: dict[str, str] = {}
    size = 0
    for path, tensors in groupby(read_shards(model, label), key=lambda entry: entry[0]):
        shard: Weights = {}
        for _, name, tensor in tensors:
            shard |= change(name, tensor)
        weight_map |= dict.fromkeys(shard, path.name)
        size += sum(tensor.nbytes for tensor in shard.values())
        save_file(shard, folder / path.name, metadata={"format": "pt"})
    if (model.spec.folder / INDEX_FILE).exists():
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})
