"""lm-eval's flags and its --config file, checked. lm-eval itself takes any value, and fails on it later."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numpy as np
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.config.evaluate_config import DICT_KEYS, EvaluatorConfig
from lm_eval.utils import setup_logging
from pydantic import Field, NonNegativeInt, StrictInt, TypeAdapter, ValidationError

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.eval.harness.settings import (
    MODEL_NAMES,
    TASK_OPTIONS,
    WITHOUT_EFFECT,
    EvalFlags,
    combine,
)

_TYPES: dict[str, Any] = (
    get_type_hints(EvaluatorConfig)
    | dict.fromkeys(DICT_KEYS, dict[str, Any] | str)
    | {"apply_chat_template": bool, "batch_size": int | str, "cache_requests": Any, "seed": Any}
    | {
        "use_cache": str | bool,
        "limit": Annotated[float, Field(gt=0, lt=2**63)],
        "num_fewshot": NonNegativeInt,
    }
    | {"verbosity": Annotated[str, Field(pattern="(?i)^(DEBUG|INFO|WARNING|ERROR|CRITICAL)$")]}
)
_SAMPLES = dict[str, Annotated[list[StrictInt], Field(min_length=1)]]


def read_config(flags: EvalFlags) -> EvaluatorConfig:
    """Return lm-eval's settings. `model_args` has all of the model's, and `apply_chat_template` may be None."""
    setup_logging(logging.ERROR)
    arguments = {name: value for name, value in vars(flags.lm_eval).items() if name != "func"}
    path = arguments.pop("config")
    try:
        from_file = EvaluatorConfig.load_yaml_config(path) if path else {}
        unknown = from_file.keys() - (_TYPES.keys() - {"config"})
        require(not unknown, f"{path} has unknown keys: {', '.join(sorted(map(str, unknown)))}")
        from_file = _typed(from_file, f"{path}: ")
        given = {**flags.defaults, **from_file, **_typed(arguments, "--")}
        for name in from_file.keys() & DICT_KEYS:  # lm-eval would drop the file's model for one more argument
            given[name] = from_file[name] | given[name]
        config = EvaluatorConfig.from_cli(Namespace(**{"apply_chat_template": True} | given))
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise UserError(f"{in_brief(error).removesuffix('.')}.") from None
    if "stop" in config.gen_kwargs:  # lm-eval's help calls it so
        require("until" not in config.gen_kwargs, "--gen_kwargs takes stop or until, not both.")
        config.gen_kwargs = dict(config.gen_kwargs)
        config.gen_kwargs["until"] = config.gen_kwargs.pop("stop")
    _check(config)
    setup_logging((config.verbosity or "ERROR").upper())
    for name in sorted(given.keys() & WITHOUT_EFFECT):
        warn(f"--{name} has no effect.")
    config.tasks = [name for word in np.ravel(config.tasks) for name in str(word).split(",") if name]
    config.samples = config.samples and {name: sorted(set(places)) for name, places in config.samples.items()}
    config.apply_chat_template = given.get("apply_chat_template")
    config.fewshot_as_multiturn = given.get("fewshot_as_multiturn", True)
    config.model_args = _model_args(config, given, flags.given)
    return config


def _typed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    typed = {}
    for name, value in values.items():
        if value in (None, ""):
            continue
        try:
            typed[name] = TypeAdapter(_TYPES[name]).validate_python(value)
            if name in DICT_KEYS and isinstance(value, str):
                typed[name] = key_val_to_dict(value)
        except ValueError as error:
            reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise UserError(f"{prefix}{name} cannot be {value!r}: {reason}.") from None
        if name in ("output_path", "include_path"):
            typed[name] = str(Path(value).expanduser())
    return typed


def _check(config: EvaluatorConfig) -> None:
    try:
        TypeAdapter(_SAMPLES | None).validate_python(config.samples)
    except ValidationError:
        raise UserError('--samples takes JSON such as {"gsm8k": [0, 3]}, or a file that holds it.') from None
    require(0 <= (config.seed[1] or 0) < 2**32, f"--seed must be from 0 to 2**32 - 1, not {config.seed[1]}.")
    require(
        config.log_samples or not config.hf_hub_log_args.get("push_samples_to_hub"),
        "--hf_hub_log_args push_samples_to_hub needs --log_samples.",
    )


def _model_args(
    config: EvaluatorConfig, given: Mapping[str, Any], model_flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Gather the model's settings. Of lm-eval's flags only the `given` count, as its defaults suit other models."""
    require(
        given.get("model") in (None, *MODEL_NAMES),
        f"--model {config.model} is not {' or '.join(MODEL_NAMES)}. For other models, run lm-eval itself.",
    )
    shared = {name: given[name] for name in given.keys() & {"batch_size", "device", "use_cache"}}
    if "seed" in given:
        shared["seed"] = config.seed[2]
    sampler_args = {name: value for name, value in config.gen_kwargs.items() if name not in TASK_OPTIONS}
    model_args = combine(config.model_args, model_flags, shared, sampler_args)
    do_sample = config.gen_kwargs.get("do_sample")
    require(isinstance(do_sample, bool | None), "--gen_kwargs: do_sample takes true or false.")
    require(
        do_sample is not False or not model_args.get("temperature"),
        "do_sample=False takes the likeliest token, and a temperature draws one. Keep one.",
    )
    return model_args
