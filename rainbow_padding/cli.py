"""The command line. It imports a command's code only to run it, so that --help answers at once."""

import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rainbow_padding.console import console, printable
from rainbow_padding.errors import UserError, explain
from rainbow_padding.flags import parse


@dataclass(frozen=True)
class Command:
    summary: str
    settings: str
    """`module:class` of its flags, under rainbow_padding. With `from_arguments`, it parses them itself."""
    run: str
    """`module:function` that takes those flags."""


# fmt: off
COMMANDS = {
    "sft": Command("tune a model with Rainbow Padding (the default)", "method.settings:SFTSettings", "method.sft:run"),
    "prepare": Command("tokenize chats for training, and preview them", "commands.settings:PrepareSettings", "commands.prepare:run"),
    "generate": Command("answer a prompt or a file of prompts", "commands.settings:GenerateSettings", "commands.generate:run"),
    "export": Command("merge an adapter into its base model", "commands.settings:ExportSettings", "commands.export:run"),
    "eval": Command("score a model with lm-eval", "eval.harness.settings:EvalFlags", "eval.harness.run:run"),
    "eval-paper": Command("run the paper's benchmarks, as eval/eval.sh does", "eval.harness.settings:PaperSettings", "eval.harness.paper:run"),
    "demo": Command("tune the embedded model both ways, and compare", "eval.settings:DemoSettings", "eval.demo:run"),
    "sweep": Command("score runs against canvas length, blocks and order", "eval.settings:SweepSettings", "eval.sweep:sweep"),
    "diagnose": Command("find out whether a model overflows, and why", "eval.settings:DiagnoseSettings", "eval.diagnose.command:run"),
    "study": Command("train and score a grid of settings over seeds", "eval.study.settings:StudySettings", "eval.study.command:run"),
    "any-order-sft": Command("teach a model any-order causal attention", "method.any_order.settings:AnyOrderSFTSettings", "method.any_order.sft:run"),
    "rl": Command("raise a task's reward with diffu-GRPO or d2", "method.rl.settings:RLSettings", "method.rl.train:run"),
    "eval-tasks": Command("evaluate on GSM8K, MATH-500, Countdown and Sudoku", "eval.reasoning.settings:EvalTasksSettings", "eval.reasoning.evaluate:run"),
    "score": Command("grade saved generations of those tasks", "eval.reasoning.settings:ScoreSettings", "eval.reasoning.score:run"),
    "bench": Command("time our code beside the published algorithms", "eval.bench.settings:BenchSettings", "eval.bench.command:run"),
    "pretrain": Command("rebuild the embedded model", "commands.settings:PretrainSettings", "commands.pretrain:run"),
}
# fmt: on


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends with exit status 2 and no traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        dispatch(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        out = console(stderr=True)
        out.quiet = False  # any process may be the one that failed
        out.print(printable(f"Error: {message}"), style="red", soft_wrap=True)
        sys.exit(2)


def dispatch(arguments: list[str]) -> None:
    if arguments[:1] in (["--help"], ["-h"]):
        print(overview())
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "sft"
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    kind = pkgutil.resolve_name(f"rainbow_padding.{command.settings}")
    settings = getattr(kind, "from_arguments", partial(parse, kind))(arguments, f"rainbow {name}")
    pkgutil.resolve_name(f"rainbow_padding.{command.run}")(settings)


def overview() -> str:
    lines = [f"  {name:<15}{command.summary}" for name, command in COMMANDS.items()]
    return "\n".join(
        ["usage: rainbow [COMMAND] [FLAGS]", "", *lines, "", "Each command has its own --help.", ""]
    )
