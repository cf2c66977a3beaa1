"""lm-eval's flags and its --config file, checked. lm-eval itself takes any value, and fails on it later."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from lm_eval._cli.utils import key_val_to_dict
from lm_eval.config.evaluate_config import DICT_KEYS, EvaluatorConfig
from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, in_brief, require, require_at_least
from rainbow_padding.eval.harness.settings import WITHOUT_EFFECT

_TYPES: dict[str, Any] = (
    get_type_hints(EvaluatorConfig)
    | dict.fromkeys(DICT_KEYS, dict[str, Any] | str)
    | {"apply_chat_template": bool, "batch_size": int | str, "cache_requests": Any, "seed": Any}
    | {"use_cache": str | bool}
)
_SAMPLES = dict[str, Annotated[list[StrictInt], Field(min_length=1)]]


def read_config(namespace: Namespace, defaults: Mapping[str, Any]) -> tuple[EvaluatorConfig, set[str]]:
    """lm-eval's settings, and the names of those that are spelled out. Its own defaults suit other models."""
    flags = {name: value for name, value in vars(namespace).items() if name != "func"}
    path = flags.pop("config")
    try:
        from_file = EvaluatorConfig.load_yaml_config(path) if path else {}
        unknown = from_file.keys() - (_TYPES.keys() - {"config"})
        require(not unknown, f"{path} has unknown keys: {', '.join(sorted(map(str, unknown)))}")
        from_file, flags = _typed(from_file, f"{path}: "), _typed(flags, "--")
        given = {**defaults, **from_file, **flags}
        config = EvaluatorConfig.from_cli(Namespace(**given))
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise UserError(f"{in_brief(error).removesuffix('.')}.") from None
    if "stop" in config.gen_kwargs:  # lm-eval's help calls it so
        require("until" not in config.gen_kwargs, "--gen_kwargs takes stop or until, not both.")
        config.gen_kwargs = dict(config.gen_kwargs)
        config.gen_kwargs["until"] = config.gen_kwargs.pop("stop")
    _check(config)
    for name in DICT_KEYS:
        if lost := [key for key in from_file.get(name, ()) if key not in given[name]]:
            warn(f"--{name} replaces all of {name} in {path}, so these are not used: {', '.join(lost)}.")
    for name in WITHOUT_EFFECT:
        if name in given:
            warn(f"--{name} has no effect.")
    return config, set(given)


def _typed(values: Mapping[str, Any], where: str) -> dict[str, Any]:
    found = {}
    for name, value in values.items():
        if value in (None, ""):
            continue
        try:
            found[name] = TypeAdapter(_TYPES[name]).validate_python(value)
            if name in DICT_KEYS and isinstance(value, str):
                found[name] = key_val_to_dict(value)
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise UserError(f"{where}{name} cannot be {value!r}: {reason}.") from None
        if name in ("output_path", "include_path"):
            found[name] = str(Path(value).expanduser())
    return found


def _check(config: EvaluatorConfig) -> None:
    require_at_least(0, num_fewshot=config.num_fewshot)
    try:
        TypeAdapter(_SAMPLES | None).validate_python(config.samples)
    except ValidationError:
        raise UserError('--samples takes JSON such as {"gsm8k": [0, 3]}, or a file that holds it.') from None
    numpy_seed = config.seed[1] or 0
    require(0 <= numpy_seed < 2**32, f"--seed must be from 0 to 2**32 - 1, not {numpy_seed}.")
    require(
        (config.verbosity or "ERROR").upper() in logging.getLevelNamesMapping(),
        f"--verbosity takes DEBUG, INFO, WARNING, ERROR or CRITICAL, not {config.verbosity}.",
    )
    require(
        config.log_samples or not config.hf_hub_log_args.get("push_samples_to_hub"),
        "--hf_hub_log_args push_samples_to_hub needs --log_samples.",
    )
