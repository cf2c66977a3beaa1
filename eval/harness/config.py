"""Read lm-eval's flags, its --config file and its `model_args`. lm-eval takes any value, and fails on it later."""

import json
import logging
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import numpy as np
from lm_eval._cli.utils import key_val_to_dict
from lm_eval.config.evaluate_config import DICT_KEYS, EvaluatorConfig
from lm_eval.utils import setup_logging
from pydantic import BeforeValidator, Field, NonNegativeInt, StrictInt, TypeAdapter, ValidationError

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.eval.harness.settings import MODEL_NAMES, WITHOUT_EFFECT, EvalFlags, HarnessSettings
from rainbow_padding.flags import TRUTH, typed

TASK_OPTIONS = ("until", "do_sample")
"""These keys of --gen_kwargs go to the tasks. Any other is a setting of the model."""
LENGTH_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_ALIASES = {
    "cfg": "cfg_scale",
    "remasking": "alg",
    "pretrained": "model_path",
    "peft": "lora_path",
    "tokenizer": "tokenizer_path",
    "diffusion_steps": "steps",
} | dict.fromkeys(LENGTH_NAMES, "gen_length")
"""LLaDA's, Dream's, Fast-dLLM's and lm-eval's own models have these names for our settings."""
_FIXED: dict[str, tuple[object, str]] = {
    "nll_type": ("mc", "Likelihoods are Monte Carlo estimates."),
    "log_type": ("ftb", "Likelihoods are of the answer, given the prompt."),
    "sampling_eps": (1e-3, "Dream's lowest mask rate is 0.001."),
    "classifier_free_guidance": (1, "For LLaDA's guidance set cfg_scale, where 0 is off."),
    "escape_until": (False, "To cut at no stop string, give --gen_kwargs 'until=[]'."),
    "factor": (None, "Use threshold or entropy_bound."),
    "save_dir": (None, "use_cache=FOLDER keeps answers, and --output_path results."),
    "parallelize": (False, "For several GPUs, use `accelerate launch`."),
    "apply_chat_template": (None, "Give it as the flag --apply_chat_template."),
}
"""Each of these settings of theirs has one value that describes what happens here, and advice for any other."""


def _as_dict(value: Any) -> dict[str, Any]:
    """Join words of `key=value,...` or JSON. lm-eval itself drops whatever follows a JSON object."""
    if isinstance(value, dict):
        return value
    words = map(str, value if isinstance(value, list) else [value])
    parts = [json.loads(word) if word.lstrip().startswith("{") else key_val_to_dict(word) for word in words]
    return {name: entry for part in parts for name, entry in part.items()}


_TYPES: dict[str, Any] = get_type_hints(EvaluatorConfig) | {
    **dict.fromkeys(DICT_KEYS, Annotated[dict[str, Any], BeforeValidator(_as_dict)]),
    **dict.fromkeys(("batch_size", "cache_requests", "seed"), Any),
    **dict.fromkeys(("output_path", "include_path"), Path),
    "apply_chat_template": bool,
    "use_cache": str | bool,
    "limit": Annotated[float, Field(gt=0, lt=2**63)],
    "num_fewshot": NonNegativeInt,
    "verbosity": Annotated[str, Field(pattern="(?i)^(DEBUG|INFO|WARNING|ERROR|CRITICAL)$")],
}
_SAMPLES: Any = dict[str, Annotated[list[StrictInt], Field(min_length=1)]] | None


def read_config(flags: EvalFlags) -> EvaluatorConfig:
    """Return lm-eval's settings. `model_args` has all of the model's, and `apply_chat_template` may be None."""
    setup_logging(logging.ERROR)
    arguments = dict(flags.lm_eval)
    path = arguments.pop("config")
    try:
        from_file = _typed(EvaluatorConfig.load_yaml_config(path), f"{path}: ") if path else {}
        given = {**flags.defaults, **from_file, **_typed(arguments, "--")}
        for name in from_file.keys() & DICT_KEYS:  # lm-eval would drop the file's model for one more argument
            given[name] = from_file[name] | given[name]
        config = EvaluatorConfig.from_cli(Namespace(**{"apply_chat_template": True} | given))
        samples = TypeAdapter(_SAMPLES).validate_python(config.samples)
    except ValidationError:
        raise UserError('--samples takes JSON such as {"gsm8k": [0, 3]}, or a file that holds it.') from None
    except (ValueError, TypeError, OverflowError, OSError) as error:
        raise UserError(f"{in_brief(error).removesuffix('.')}.") from None
    require(0 <= (config.seed[1] or 0) < 2**32, f"--seed must be from 0 to 2**32 - 1, not {config.seed[1]}.")
    require(
        config.log_samples or not config.hf_hub_log_args.get("push_samples_to_hub"),
        "--hf_hub_log_args push_samples_to_hub needs --log_samples.",
    )
    if "stop" in config.gen_kwargs and "until" not in config.gen_kwargs:  # lm-eval's help calls it so
        config.gen_kwargs["until"] = config.gen_kwargs.pop("stop")
    setup_logging((config.verbosity or "ERROR").upper())
    for name in sorted(given.keys() & WITHOUT_EFFECT):
        warn(f"--{name} has no effect.")
    config.tasks = [name for word in np.ravel(config.tasks) for name in str(word).split(",") if name]
    config.samples = samples and {name: sorted(set(places)) for name, places in samples.items()}
    config.apply_chat_template = given.get("apply_chat_template")
    config.fewshot_as_multiturn = given.get("fewshot_as_multiturn", True)
    config.model_args = _model_args(config, given, flags.given)
    return config


def combine(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Join the model's settings from several places, under our names and in their types. Places may not disagree."""
    given: dict[str, Any] = {}
    for name, raw in (item for source in sources for item in _translate(source)):
        if (value := typed(HarnessSettings, {name: raw})[name]) is not None:
            earlier = given.setdefault(name, value)
            require(earlier == value, f"{name} is given twice, as {earlier} and as {value}. Keep one.")
    # Fast-dLLM's harness for Dream has other defaults. It is known by its names for the model and the steps.
    arguments = {name: value for source in sources for name, value in source.items()}
    if arguments.keys() & {"pretrained", "diffusion_steps"}:
        if arguments.get("alg") == "confidence_threshold":
            given.setdefault("threshold", 0.9)
        if _switch(arguments.get("use_cache")):
            given.setdefault("block_length", 32)
    return given


def _translate(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield another harness's arguments as our names and values. One name may come twice."""
    rest = dict(arguments)
    uses_cache = _switch(rest.get("use_cache"))
    is_dual = _switch(rest.pop("dual_cache", False))
    require(is_dual is False or (is_dual and uses_cache), "dual_cache can be True, and needs use_cache=True.")
    if uses_cache is not None:  # Fast-dLLM's switch, and not lm-eval's folder
        del rest["use_cache"]
        yield "cache", ("dual" if is_dual else "prefix") if uses_cache else "none"
    for name, value in rest.items():
        if name in ("show_speed", "trust_remote_code", "max_batch_size"):
            warn(f"{name} has no effect.")
        elif name in _FIXED:
            require(value in (None, _FIXED[name][0]), f"{name}={value} is not supported. {_FIXED[name][1]}")
        elif str(value).lower() == "none":  # lm-eval reads the word as None
            yield _ALIASES.get(name, name), "none" if name == "cache" else None
        elif not (name == "batch_size" and str(value).startswith("auto")):
            yield _ALIASES.get(name, name), value


def _switch(value: object) -> bool | None:
    return TRUTH.get(str(value).lower())


def _typed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return those of lm-eval's flags that have a value, in their types. Errors put `prefix` before a name."""
    flags = {}
    for name, value in values.items():
        require(name in _TYPES and name != "config", f"{prefix}{name} is not a setting of lm-eval's.")
        if value not in (None, ""):
            try:
                value = TypeAdapter(_TYPES[name]).validate_python(value)
            except ValidationError as error:
                raise UserError(f"{prefix}{name} cannot be {value!r}: {error.errors()[0]['msg']}.") from None
            flags[name] = str(value.expanduser()) if isinstance(value, Path) else value
    return flags


def _model_args(
    config: EvaluatorConfig, given: Mapping[str, Any], flags: Mapping[str, Any]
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
    model_args = combine(config.model_args, flags, shared, sampler_args)
    do_sample = config.gen_kwargs.get("do_sample")
    require(isinstance(do_sample, bool | None), "--gen_kwargs: do_sample takes true or false.")
    require(
        do_sample is not False or not model_args.get("temperature"),
        "do_sample=False takes the likeliest token, and a temperature draws one. Keep one.",
    )
    return model_args
