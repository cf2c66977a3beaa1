"""The `eval` command."""

import json
import logging
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.loggers import TrackioLogger
from lm_eval.utils import setup_logging

from rainbow_padding.console import say, warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.eval.harness import evaluation as output
from rainbow_padding.eval.harness.config import read_config
from rainbow_padding.eval.harness.evaluation import Evaluation, Prompting, on_every_process
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.saving import open_tracker
from rainbow_padding.eval.harness.settings import MODEL_NAMES, EvalFlags, HarnessSettings, combine
from rainbow_padding.eval.harness.tasks import TaskLoader
from rainbow_padding.eval.harness.work import plan
from rainbow_padding.eval.scoring.store import Shelf
from rainbow_padding.eval.settings import EMBEDDED_TASK
from rainbow_padding.flags import from_values
from rainbow_padding.models.settings import relative_at
from rainbow_padding.models.spec import ModelSpec

_TASK_OPTIONS = ("until", "do_sample")


def run(flags: EvalFlags) -> None:
    setup_logging(logging.ERROR)
    config, spelled_out = read_config(flags.lm_eval, flags.defaults)
    setup_logging((config.verbosity or "ERROR").upper())
    model = HarnessModel(**_model_args(config, spelled_out, flags.given))
    from_values(HarnessSettings, model.given)  # names those that have no effect
    model.spec.announce()
    names = [name for word in np.ravel(config.tasks) for name in str(word).split(",") if name]
    require(names or model.spec.own_task == EMBEDDED_TASK, "Give --tasks, such as --tasks gsm8k.")
    names = names or [EMBEDDED_TASK]
    prompting = _prompting(config, spelled_out, model.spec, names)
    with ExitStack() as stack:
        model = stack.enter_context(resumable(model, names, prompting))
        evaluation = on_every_process(model, partial(_prepare, model, names, prompting, config, flags))
        if not isinstance(evaluation, Evaluation):
            evaluation.run()
            return
        tracker = open_tracker(config.output_path, **config.hf_hub_log_args)
        loggers = [
            stack.enter_context(output.wandb_logger(model, config.wandb_args, config.wandb_config_args))
        ]
        if config.trackio_args:
            loggers.append(stack.enter_context(_trackio(config.trackio_args)))
        with plan([evaluation], "--tasks"):
            results = evaluation.run(write_out=config.write_out)
        if config.show_config:
            say(json.dumps(output.without_samples(results), indent=2, default=str))
        output.show(results)
        output.save(results, evaluation, tracker, config.log_samples)
        for logger in filter(None, loggers):
            output.log(logger, results, config.log_samples)


def _prepare(
    model: HarnessModel, names: list[str], prompting: Prompting, config: EvaluatorConfig, flags: EvalFlags
) -> Evaluation:
    loader = TaskLoader(
        data_dir=flags.data_dir,
        num_fewshot=config.num_fewshot,
        confirm_run_unsafe_code=config.confirm_run_unsafe_code,
        include_path=config.include_path,
        metadata=config.metadata,
    )
    random.seed(config.seed[0])  # some tasks shuffle their choices as they load
    np.random.seed(config.seed[1])
    loaded = loader.load(names)
    for task in loaded["tasks"].values() if config.predict_only else ():
        task.override_metric(metric_name="bypass")
    if config.gen_kwargs and all(task.OUTPUT_TYPE != "generate_until" for task in loaded["tasks"].values()):
        warn("--gen_kwargs is for tasks that generate text, and none of these does.")
    return Evaluation(model, loaded, prompting)


@contextmanager
def resumable(model: HarnessModel, *identity: object) -> Iterator[HarnessModel]:
    """Without use_cache, answers are kept only until the work is done: they would not notice edited code."""
    ignored = ("batch_size", "device", "wandb_log", "wandb_project", "wandb_entity")
    given = sorted(item for item in model.given.items() if item[0] not in ignored)
    shelf = Shelf() if model.settings.use_cache else Shelf.in_cache("eval")
    yield model.with_defaults(use_cache=str(shelf.folder(repr((given, *identity))))) if shelf.home else model
    if model.is_first:
        shelf.clear()


def is_chat_tuned(spec: ModelSpec) -> bool:
    """By its adapter, its record, its name, or an end-of-turn token that only a family's tuned models have."""
    has_turns = (
        spec.family.end_of_turn_means_instruct
        and spec.tokens.end_of_turn is not None
        and not spec.is_embedded
    )
    is_ours = spec.run.get("command") in ("sft", "export")
    return (
        bool(spec.adapter)
        or is_ours
        or has_turns
        or "instruct" in (relative_at(spec.model_path) or spec.name).lower()
    )


def _model_args(config: EvaluatorConfig, spelled_out: set[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    require(
        "model" not in spelled_out or config.model in MODEL_NAMES,
        f"--model {config.model} is not {' or '.join(MODEL_NAMES)}. For other models, run lm-eval itself.",
    )
    shared = {name: getattr(config, name) for name in spelled_out & {"batch_size", "device", "use_cache"}}
    if "seed" in spelled_out:
        shared["seed"] = config.seed[2]
    sampler_args = {name: value for name, value in config.gen_kwargs.items() if name not in _TASK_OPTIONS}
    given = combine(config.model_args, flags, shared, sampler_args)
    do_sample = config.gen_kwargs.get("do_sample")
    require(
        isinstance(do_sample, bool | None), f"--gen_kwargs: do_sample takes true or false, not {do_sample!r}."
    )
    require(
        do_sample is not False or not given.get("temperature"),
        f"do_sample=False takes the likeliest token, and temperature={given.get('temperature')} draws one. Keep one.",
    )
    return given


def _prompting(
    config: EvaluatorConfig, spelled_out: set[str], spec: ModelSpec, names: list[str]
) -> Prompting:
    is_chat = bool(config.apply_chat_template)
    if "apply_chat_template" not in spelled_out:
        is_chat = names == [EMBEDDED_TASK]
        if is_chat_tuned(spec) and not is_chat:
            warn("This model was tuned on chats, but gets plain prompts. Add --apply_chat_template.")
    return Prompting(
        limit=config.limit,
        samples=config.samples,
        apply_chat_template=is_chat,
        fewshot_as_multiturn=config.fewshot_as_multiturn is not False,
        system_instruction=config.system_instruction,
        gen_kwargs={name: value for name, value in config.gen_kwargs.items() if name in _TASK_OPTIONS},
        fewshot_seed=config.seed[3],
    )


@contextmanager
def _trackio(options: dict[str, Any]) -> Iterator[Any]:
    try:
        logger = TrackioLogger(options)
    except ImportError:
        raise UserError("--trackio_args needs trackio: pip install trackio.") from None
    except (TypeError, ValueError) as error:
        raise UserError(f"--trackio_args: {in_brief(error)}") from None
    yield logger
    logger.finish()
