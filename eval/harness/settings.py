"""Flags of `eval` and `eval-paper`, and the lm-eval `model_args`. Importing this file does not import torch."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

from lm_eval._cli.run import Run
from lm_eval._cli.utils import MergeDictAction
from tyro.conf import Suppress

from rainbow_padding.budget import PlanSettings
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.errors import UserError, require, require_at_least
from rainbow_padding.flags import flag_types, parse, parse_with_given
from rainbow_padding.method.sampler.settings import LARGEST, SamplerSettings
from rainbow_padding.models.settings import ModelSettings

MODEL_NAMES = ("diffusion_lm", "llada_dist")
AUTHORS_SWITCH = "--as_the_authors"
"""With this, eval_llada_instruct.py asks for its defaults, over which both flags and --config win."""
_AUTHORS_DEFAULTS = {"apply_chat_template": True, "fewshot_as_multiturn": False}
WITHOUT_EFFECT = ("max_batch_size", "cache_requests", "check_integrity")
_OUR_HELP = dict.fromkeys(WITHOUT_EFFECT, "Has no effect") | {
    "model": f"{' or '.join(MODEL_NAMES)}, which are the same model (the default)",
    "tasks": "Task names, patterns or YAML files; see `lm-eval ls tasks`. The embedded model's is running_sum",
    "apply_chat_template": "Use the model's chat template: true or false (default: if the model is tuned)",
    "batch_size": "Sequences in a pass (default: 8, or by tokens on a GPU). Results do not depend on it",
    "device": "cpu, cuda or cuda:N (default: this process's GPU, if there is one)",
    "use_cache": "A folder that keeps answers for later evaluations, by model, adapter and settings",
}


@dataclass(frozen=True, kw_only=True)
class HarnessSettings:
    """The model's settings. Each works as a flag and in --model_args.

    Without --gen_length the canvas is the task's max_gen_toks, or else 1024.
    """

    model: ModelSettings = field(default_factory=ModelSettings)
    padding: PaddingSettings = field(default_factory=PaddingSettings)
    sampler: SamplerSettings = field(default_factory=lambda: SamplerSettings(gen_length=1024))
    mc_num: int = 128
    """Average a likelihood over this many masked copies."""
    is_check_greedy: bool | None = None
    """Check whether greedy decoding writes each scored answer. Default: when a metric reads that."""
    add_bos_token: bool = False
    """Start prompts that have no chat template with the tokenizer's first token, as Dream's scripts do."""
    enable_thinking: bool | None = None
    """Pass this switch to the chat template. Default: as the model was tuned."""
    think_end_token: str = "</think>"
    """Grade only what follows this text, or the token with this id."""
    max_length: int | None = None
    """Refuse a prompt and answer longer than this. Default: the model's context. Nothing is ever cut."""
    mask_id: int | None = None
    """The model's files name its mask token. If given, this must agree with them."""
    use_cache: str | None = None
    """Keep answers in this folder for later evaluations. Default: answers/ in --output_path, if there is one."""
    wandb_log: bool = False
    """Log the results to Weights & Biases."""
    wandb_project: str = "rainbow-padding"
    """--wandb_log writes to this project."""
    wandb_entity: str | None = None
    """--wandb_log writes as this user or team."""

    def __post_init__(self) -> None:
        require_at_least(1, mc_num=self.mc_num)
        require(self.mc_num <= LARGEST, f"--mc_num must be at most {LARGEST:,}.")
        require_at_least(8, max_length=self.max_length)
        require(self.think_end_token, "--think_end_token cannot be empty.")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class EvalFlags:
    """Score a model with lm-eval.

    It takes lm-eval's own flags, such as --tasks, --num_fewshot, --limit, --apply_chat_template and --output_path,
    and --data_dir for local benchmark files. The model's flags also work in --model_args.
    """

    FLAGS: ClassVar[type] = HarnessSettings
    """This class takes the flags that lm-eval's parser leaves over."""

    lm_eval: Mapping[str, Any]
    data_dir: Path | None
    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    """These replace the defaults of lm-eval's flags."""

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], program: str) -> Self:
        parser = _lm_eval_parser(program)
        if {"--help", "-h"}.intersection(arguments):
            parser.print_help()
            parse(HarnessSettings, ["--help"], program)
        namespace, rest = parser.parse_known_args([word for word in arguments if word != AUTHORS_SWITCH])
        flags = {name: value for name, value in vars(namespace).items() if name not in ("func", "data_dir")}
        data_dir = namespace.data_dir and namespace.data_dir.expanduser()
        _, given = parse_with_given(HarnessSettings, rest, program, is_complete=False)
        return cls(flags, data_dir, given, _AUTHORS_DEFAULTS if AUTHORS_SWITCH in arguments else {})


@dataclass(frozen=True, kw_only=True)
class PaperSettings(PlanSettings):
    """Run the Rainbow Padding paper's benchmarks with its settings, and print the scores beside its figures.

    Without a model it takes the newest run under model/, or else the published adapter.
    """

    benchmarks: tuple[Literal["math500", "gsm8k", "humaneval", "mmlu", "hellaswag", "running_sum"], ...] = ()
    """Run these benchmarks. Default: the paper's five; for the embedded model, running_sum."""
    data_dir: Path | None = None
    """Read the benchmarks from this folder instead of the hub."""
    output_path: Path = Path("results/eval")
    """It receives the results and samples, in a folder named after the model. Answers that it holds are reused."""
    limit: int | None = None
    """Score only this many items of each task."""
    num_fewshot: int | None = None
    """Put this many examples in each prompt, instead of each benchmark's own number."""
    apply_chat_template: bool | None = None
    """Put prompts in the chat template. Default: on, except for an untuned base model."""
    fewshot_as_multiturn: bool = False
    """Give each example its own turns of the chat. The paper's harness puts all in the question's turn."""
    confirm_run_unsafe_code: bool = False
    """Let HumanEval run the code that the model writes. Without this it is left out."""
    harness: HarnessSettings = field(default_factory=HarnessSettings)
    given: Suppress[Mapping[str, Any]] = field(default_factory=dict)
    """The command line spells out these flags of `harness`. Only they override a task's own."""

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        require_at_least(0, num_fewshot=self.num_fewshot)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], program: str) -> Self:
        settings, given = parse_with_given(cls, arguments, program, is_complete=False)
        harness_flags = {name: given[name] for name in flag_types(HarnessSettings) if name in given}
        return replace(settings, given=harness_flags)


def _lm_eval_parser(program: str) -> argparse.ArgumentParser:
    commands = _Parser().add_subparsers()
    Run.create(commands)
    parser = commands.choices["run"]
    parser.prog = program
    parser.usage = f"{program} --tasks TASK... [FLAGS]"
    parser.epilog = None
    parser.description = "Score a model with lm-eval. Its flags come first, then the model's."
    parser.allow_abbrev = False  # or --cache would be read as --cache_requests
    parser.add_argument("--data_dir", type=Path, metavar="<path>", help="Read benchmarks from this folder")
    for action in parser._actions:
        if isinstance(action, MergeDictAction):  # keep the words, which `read_config` parses
            action.__class__ = argparse._ExtendAction
        if action.dest == "fewshot_as_multiturn":  # lm-eval would read any unknown word as false
            action.type = str
        action.help = _OUR_HELP.get(action.dest, action.help)
    return parser
