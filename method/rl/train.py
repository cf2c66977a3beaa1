"""The `rl` command settles its flags, checks its prompts, and trains with GRPO."""

import heapq
import math
from dataclasses import replace
from pathlib import Path

from rainbow_padding.budget import BUDGET, planned_processes
from rainbow_padding.console import counted, say
from rainbow_padding.cost import Work
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.task import Task
from rainbow_padding.errors import require
from rainbow_padding.extensions import short_name
from rainbow_padding.files import digest
from rainbow_padding.flags import flatten, override
from rainbow_padding.method.cost_model import Pricer, used_share
from rainbow_padding.method.rl.estimators import StepMerge
from rainbow_padding.method.rl.objective import GRPO, encode, schedule
from rainbow_padding.method.rl.sequence import SequenceGRPO
from rainbow_padding.method.rl.settings import RLSettings, method_named
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.settings import d2_decoding
from rainbow_padding.method.train.dry_run import Workload
from rainbow_padding.method.train.settings import run_name
from rainbow_padding.method.train.tuning_run import TuningRun, resolve_model
from rainbow_padding.models.lora.tuning import Tuning
from rainbow_padding.models.spec import ModelSpec

PROMPTS_CHECKED = 64


def run(flags: RLSettings) -> Path:
    """Train, and return the run's folder."""
    task = load_task(flags.problem)
    settings, spec, resume = resolve_model(flags)
    if not (resume.run or BUDGET.get()):  # in a study's budget, the base stands in for a tuned parent
        spec.require_tuned()
        spec.require_template()
    settings = resolve(settings, spec, task)
    rollouts = settings.rollouts
    padding = Padding.for_decoding(spec, settings.padding)
    block_length = rollouts.block_length if rollouts.any_order else None
    run = TuningRun("rl", settings, spec, padding, resume, default_name(settings, spec, task), block_length)

    with run.locked():
        items = task.items("train")
        workload = _workload(run, task)
        say(
            f"{settings.grpo.method} on {counted(len(items), 'item')} of {task.name}. A round is "
            f"{counted(settings.training.rows_per_step // rollouts.group_size, 'prompt')} x {rollouts.group_size} "
            f"completions, and feeds {counted(settings.grpo.inner_iterations, 'step')}."
        )
        if settings.training.dry_run:
            workload = _plan_rounds(run, task, workload)
        fingerprint = digest([(item.question, item.ground_truth) for item in items])
        enable_thinking = bool(spec.run.get("enable_thinking"))
        if tuning := run.load(workload, fingerprint, len(items), enable_thinking):
            train(run, tuning, task)
    return run.folder


def train(run: TuningRun[RLSettings], tuning: Tuning, task: Task) -> None:
    kind = SequenceGRPO if method_named(str(run.settings.grpo.method)).spans_completions else GRPO
    objective = kind(tuning, task, run.padding, run.settings, run.processes)
    with run.trainer(tuning) as trainer:
        if trainer.objective_state:
            objective.load_state(trainer.objective_state)
        for step in trainer.steps():
            for loss, tally in objective.losses(step):  # a round's first step draws and rewards its rollouts
                trainer.backward(loss, tally)
            trainer.finish_step(objective.report(step), objective.state())
            if trainer.should_validate:
                trainer.log_validation(objective.validate())


def resolve(settings: RLSettings, spec: ModelSpec, task: Task) -> RLSettings:
    """Fill in the flags that depend on the model and the task, and refuse those that do not fit them."""
    grpo = settings.grpo
    rollouts = settings.rollouts
    any_order = rollouts.sampler(seed=0).is_any_order(spec)
    name = grpo.method or ("d2-anyorder" if any_order else "d2-stepmerge")
    method = method_named(name)
    require(
        any_order or method.standard,
        f"--method {name} needs an any-order model, and {spec.adapter or spec.name} is not recorded as one. "
        "Tune it with `any-order-sft`, add --any_order if it is one of d2's checkpoints, or use d2-stepmerge.",
    )
    require(
        not any_order or method.any_order,
        f"--method {name} is for standard models. On an any-order model d2-anyorder is exact in one pass.",
    )
    if grpo.prompt_mask_rate:
        require(not any_order, "--prompt_mask_rate is for standard models. Leave it out.")
        require(
            not method.spans_completions,
            f"--method {name} scores with a clean prompt. Leave out --prompt_mask_rate.",
        )
    require(
        settings.training.rows_per_step % rollouts.group_size == 0,
        f"A step's {settings.training.rows_per_step} rows are not whole groups of --group_size "
        f"{rollouts.group_size}. Set --rows_per_step to a multiple of it.",
    )
    defaults = d2_decoding(rollouts.gen_length or task.gen_length, spec if any_order else None) | {
        "method": name,
        "any_order": any_order,
        "prompt_mask_rate": 0.0 if any_order else method.prompt_mask_rate,
        "scale_advantages": any_order,
    }
    flags = flatten(settings)
    return override(settings, {name: value for name, value in defaults.items() if flags[name] is None})


def default_name(settings: RLSettings, spec: ModelSpec, task: Task) -> str:
    """Name a run by its method and task, with a suffix for whatever departs from their recipe."""
    method = settings.grpo.method
    any_order = bool(settings.rollouts.any_order)
    preset = RLSettings.preset(settings.recipe, settings.problem.task, method, spec.model_type, any_order)
    recipe = resolve(override(preset, {"method": method, "any_order": any_order}), spec, task)
    stem = f"{short_name(str(method))}_{settings.recipe or task.name}"
    return run_name(stem, settings, recipe, in_stem=["recipe", "task"])


def _check_prompts(task: Task, spec: ModelSpec, settings: RLSettings) -> int:
    """Return the longest prompt's length, and refuse it if it does not fit: none is ever cut.

    Tokenizing a million would take minutes, so only the longest texts are tried.
    """
    encoder = ChatEncoder(spec)
    L = settings.rollouts.gen_length or 0
    splits = [(task.items("train"), True)]
    if settings.training.eval_steps and settings.validation_rows:
        splits.append((task.items("validation")[: settings.validation_rows], False))
    longest = max(
        len(encode(task, encoder, item, training=training))
        for items, training in splits
        for item in heapq.nlargest(PROMPTS_CHECKED, items, key=lambda item: len(item.question))
    )
    what = f"The longest prompt of {task.name} ({longest} tokens) plus the canvas ({L})"
    spec.check_fits(longest + L, what, "Lower --gen_length, or take the item out of the data.")
    return longest


def _workload(run: TuningRun[RLSettings], task: Task) -> Workload:
    """Count the work as if every completion filled its canvas after the longest prompt."""
    settings = run.settings
    rollouts = settings.rollouts
    completions = settings.training.rows_per_step
    method = method_named(str(settings.grpo.method))
    longest = _check_prompts(task, run.spec, settings)
    width = longest + (rollouts.gen_length or 0) * method.canvases_per_pass
    rows = completions * method.passes(settings.grpo.segments)
    steps = schedule(task, settings)[1]
    sampler = rollouts.sampler(seed=0).for_model(run.spec, run.padding)
    rounds = math.ceil(steps / settings.grpo.inner_iterations)
    return Workload(
        steps=steps,
        tokens=steps * rows * width,
        passes=steps * rows,
        rows=rows,
        width=width,
        decoded_rows=min(
            rollouts.decode_batch_size, math.ceil(completions / planned_processes(run.processes.count))
        ),
        caches=bool(rollouts.any_order) or rollouts.cache != "none",
        rollouts=decoding_work(sampler, [longest]) * (rounds * completions),
    )


def _plan_rounds(run: TuningRun[RLSettings], task: Task, work: Workload) -> Workload:
    """Plan the passes that do not train, and return `work` with the usual share of those that do."""
    training = run.settings.training
    grpo = run.settings.grpo
    method = method_named(str(grpo.method))
    sampler = run.settings.rollouts.sampler(seed=0).for_model(run.spec, run.padding)
    pricer = Pricer(run.spec, run.settings.model.dtype, "unmerged")
    pricer.add_decoding("Rollouts", work.rollouts, sampler)
    if training.eval_steps and (rows := run.settings.validation_rows):
        answers = len(task.items("validation")[:rows]) * math.ceil(work.steps / training.eval_steps)
        greedy = replace(sampler, temperature=0.0, cache="none")
        pricer.add_decoding("Validation", work.rollouts * (answers / work.rollouts.answers), greedy)
    passes = method.passes(grpo.segments)
    share = used_share(run.spec, sampler, passes) if method.is_segmented else 1
    if method.standard is StepMerge and not (sampler.any_order or grpo.prompt_mask_rate):
        # A group's first segments are alike, and run once in a micro-batch.
        share -= (1 - 1 / min(run.settings.rollouts.group_size, training.batch_size)) / passes
    mu = grpo.inner_iterations
    # A round scores this many steps' worth of distinct passes.
    distinct = mu if grpo.prompt_mask_rate or method.spans_completions else 1
    if method.spans_completions and method.is_segmented:
        distinct = min(mu, math.ceil(grpo.segments / passes))
    if scorings := distinct * (1 + bool(grpo.kl_weight)) + mu * method.spans_completions - 1:
        scoring = Work(0, work.passes, work.tokens) * (scorings / mu)
        pricer.add("Scoring with no gradient", scoring, share, training.batch_size)
    return replace(work, share=share)
