"""Check the fields that are read from a model's, an adapter's and a run's JSON files."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from rainbow_padding.errors import UserError

PositiveNumber = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def validate(schema: Any, value: object, path: Path, *keys: str) -> Any:
    """Return `value` as a `schema`, or name the field at fault. `keys` lead to the value in the file `path`."""
    try:
        return TypeAdapter(schema).validate_python(value, strict=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, (*keys, *fault["loc"])))
        if fault["type"] == "missing":
            raise UserError(f"{path} is damaged: it has no {key}.") from None
        raise UserError(f"{path} sets {key} to {fault['input']!r}: {fault['msg']}.") from None


class _Padding(BaseModel):
    eos: NonNegativeInt | None = None
    pad_ids: list[NonNegativeInt]
    scheme: str | None = None


class _Data(BaseModel):
    fingerprint: str


class RunRecord(BaseModel):
    """These fields of run.json are read back. An export has few of them, so the defaults stand for absent ones."""

    format_version: PositiveInt
    id: str = ""
    command: str = ""
    settings: dict[str, Any] = {}
    base: dict[str, str | None] = {}
    export: dict[str, Any] = {}
    start: str | None = None
    padding: _Padding = _Padding(pad_ids=[])
    more_stops: list[NonNegativeInt] = []
    any_order: dict[str, NonNegativeInt | None] = {}
    decoding: dict[str, Any] = {}
    total_steps: NonNegativeInt = 0
    data: _Data = _Data(fingerprint="")


class AdapterConfig(BaseModel):
    """PEFT does not check these fields of adapter_config.json, and would fail far from the cause."""

    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    lora_dropout: FiniteFloat = 0
    use_rslora: bool | None = None
    use_dora: bool | None = None
    bias: str = "none"
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, FiniteFloat] | None = None
    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None


class MaskedLMConfig(BaseModel):
    """These sizes come from a masked LM's config.json. transformers reads the rest."""

    vocab_size: PositiveInt
    max_position_embeddings: PositiveInt = 512


class ShardIndex(BaseModel):
    """The index of a sharded model names the file of each tensor."""

    weight_map: dict[str, str] = Field(min_length=1)
