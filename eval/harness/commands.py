"""The flags of `eval` and `eval-paper`. Importing this file does not import torch."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from lm_eval._cli.run import Run
from tyro.conf import Suppress

from rainbow_padding.errors import UserError, require_at_least
from rainbow_padding.eval.harness.settings import MODEL_NAMES, HarnessSettings, given_flags
from rainbow_padding.flags import parse

_OUR_HELP = {
    "model": f"{' or '.join(MODEL_NAMES)}, which are the same model (the default)",
    "tasks": "Task names, patterns or YAML files; see `lm-eval ls tasks`. The embedded model's is running_sum",
    "apply_chat_template": "Put prompts in the model's chat template; takes true or false",
    "batch_size": "Sequences in a forward pass (default: 8). Results do not depend on it",
    "device": "cpu, cuda or cuda:N (default: this process's GPU, if there is one)",
    "use_cache": "A folder that keeps answers for later evaluations, by model, adapter and settings",
}
_WITHOUT_EFFECT = ("max_batch_size", "cache_requests", "check_integrity")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class EvalFlags:
    """lm-eval's flags, read by its own parser, and the model's."""

    lm_eval: argparse.Namespace
    data_dir: Path | None
    given: Mapping[str, Any]

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], program: str) -> Self:
        parser = _lm_eval_parser(program)
        if {"--help", "-h"}.intersection(arguments):
            parser.print_help()
            parse(HarnessSettings, ["--help"], program)
        namespace, rest = parser.parse_known_args(arguments)
        data_dir = vars(namespace).pop("data_dir")
        return cls(namespace, data_dir, given_flags(parse(HarnessSettings, rest, program), rest))


@dataclass(frozen=True, kw_only=True)
class PaperSettings:
    """Run the Rainbow Padding paper's benchmarks with its settings, and print the scores beside its figures.

    Without a model it takes the newest run under model/, or else the published adapter.
    """

    benchmarks: tuple[Literal["math500", "gsm8k", "humaneval", "mmlu", "hellaswag", "running_sum"], ...] = ()
    """Default: the paper's five; for the embedded model, running_sum."""
    data_dir: Path | None = None
    """Read the benchmarks from this folder instead of the hub."""
    output_path: Path = Path("results/eval")
    """Receives the results and the samples, in a folder named after the model."""
    limit: int | None = None
    """Score only this many items of each task."""
    num_fewshot: int | None = None
    """Examples in each prompt, instead of each benchmark's own number."""
    apply_chat_template: bool | None = None
    """Default: on, except for an untuned base model."""
    confirm_run_unsafe_code: bool = False
    """Let HumanEval run the code that the model writes. Without this it is left out."""
    harness: HarnessSettings = field(default_factory=HarnessSettings)
    given: Suppress[Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_at_least(1, limit=self.limit)
        require_at_least(0, num_fewshot=self.num_fewshot)

    @classmethod
    def from_arguments(cls, arguments: Sequence[str], program: str) -> Self:
        settings = parse(cls, arguments, program)
        return replace(settings, given=given_flags(settings.harness, arguments))


def _lm_eval_parser(program: str) -> argparse.ArgumentParser:
    commands = _Parser().add_subparsers()
    Run.create(commands)
    parser = commands.choices["run"]
    parser.prog, parser.usage, parser.epilog = program, f"{program} --tasks TASK... [FLAGS]", None
    parser.description = "Score a model with lm-eval. Its flags come first, then the model's."
    parser.allow_abbrev = False  # or --cache would be read as --cache_requests
    parser.add_argument(
        "--data_dir", type=Path, metavar="<path>", help="Read benchmarks from this folder instead of the hub"
    )
    for action in parser._actions:
        action.help = (
            "Has no effect" if action.dest in _WITHOUT_EFFECT else _OUR_HELP.get(action.dest, action.help)
        )
    return parser
