"""The command line. It imports a command's code only to run it, so that --help answers at once."""

import ast
import atexit
import inspect
import io
import os
import pkgutil
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from rainbow_padding import VERSION
from rainbow_padding.budget import budgeting
from rainbow_padding.console import console, each_warning_once, is_first_process, printable
from rainbow_padding.errors import UserError, explain
from rainbow_padding.extensions import trusting_only
from rainbow_padding.flags import HELP_FLAGS, default_of, defaults_for, flag_types, flatten, override, parse


@dataclass(frozen=True)
class Command:
    """A command names its code as `module:name` under rainbow_padding, which is imported when it is needed."""

    summary: str
    settings: str
    """This class holds its flags. One that has `from_arguments` parses them itself."""
    function: str
    """This function takes the settings and does the work."""
    usual: str = ""
    """--help shows these flags, or all if none is named. --help-all shows the rest."""

    def settings_class(self) -> Any:
        return pkgutil.resolve_name(f"rainbow_padding.{self.settings}")

    def run(self, settings: Any) -> Any:
        function = pkgutil.resolve_name(f"rainbow_padding.{self.function}")
        if (plan_for := flatten(settings).get("plan_for")) is None:
            return function(settings)
        with budgeting(plan_for):
            return function(override(settings, {"dry_run": True, "plan_for": None}))


_MODEL = "model_type model_path lora_path"
_SAMPLER = "gen_length steps block_length temperature alg fast"
# fmt: off
JOBS = {
    "See the effect": {
        "demo": Command("tune the embedded model both ways, and compare", "eval.settings:DemoSettings", "eval.commands.demo:run"),
        "build-chat": Command("make a diffusion chat model of SmolLM2, on a CPU", "commands.settings:BuildChatSettings", "commands.build_chat:run"),
        "study-chat": Command("make a chat model overflow, and cure it both ways", "commands.settings:StudyChatSettings", "commands.study_chat:run",
            "model_type model_path dtype data max_tokens rows_per_doubling sft_flags output_dir"),
        "diagnose": Command("find out whether a model overflows, and why", "eval.settings:DiagnoseSettings", "eval.commands.diagnose.command:run",
            f"runs {_MODEL} input limit gen_lengths tokens_per_step output_dir"),
        "sweep": Command("score runs against canvas length, blocks and order", "eval.settings:SweepSettings", "eval.commands.sweep:sweep",
            "runs labels model_type task input limit gen_lengths blocks algs tokens_per_step data_dir output_dir plan_for"),
    },
    "Repair my model": {
        "repair": Command("cure a tuned model that stops early, and prove it", "eval.commands.repair.settings:RepairSettings", "eval.commands.repair.command:run",
            f"{_MODEL} input data task data_dir limit gen_lengths sft_flags output_dir plan_for"),
    },
    "Train": {
        "sft": Command("tune a model with Rainbow Padding (the default)", "method.settings:SFTSettings", "method.sft:run",
            f"{_MODEL} data pad_num scheme max_length canvas learning_rate epochs max_steps lora_rank batch_size output_dir resume_dir dry_run plan_for"),
        "prepare": Command("tokenize chats for training, and preview them", "commands.settings:PrepareSettings", "commands.prepare:run",
            "model_type model_path data max_length output_dir turns skip_broken sample decontaminate preview"),
        "any-order-sft": Command("teach a model any-order causal attention", "method.any_order.settings:AnyOrderSFTSettings", "method.any_order.sft:run",
            f"{_MODEL} data recipe block_length learning_rate epochs batch_size output_dir resume_dir dry_run"),
        "rl": Command("raise a task's reward with diffu-GRPO or d2", "method.rl.settings:RLSettings", "method.rl.train:run",
            f"{_MODEL} recipe task method data_dir segments group_size gen_length learning_rate max_steps output_dir resume_dir dry_run plan_for"),
        "export": Command("merge an adapter into its base model", "commands.settings:ExportSettings", "commands.export:run",
            "lora_path output_dir model_type model_path dtype push_to_hub"),
        "convert": Command("make a causal Llama or Qwen tunable as a diffusion model", "commands.settings:ConvertSettings", "commands.convert:run"),
        "pretrain": Command("rebuild the embedded model", "commands.settings:PretrainSettings", "commands.pretrain:run"),
    },
    "Use a model": {
        "chat": Command("talk to a model, and watch its canvas fill", "commands.settings:ChatSettings", "commands.chat:run",
            f"{_MODEL} system {_SAMPLER}"),
        "generate": Command("answer a prompt or a file of prompts", "commands.settings:GenerateSettings", "commands.generate:run",
            f"{_MODEL} prompt input output show {_SAMPLER}"),
    },
    "Evaluate": {
        "eval": Command("score a model with lm-eval", "eval.harness.settings:EvalFlags", "eval.harness.run:run",
            f"{_MODEL} {_SAMPLER} mc_num use_cache"),
        "eval-paper": Command("run the paper's benchmarks, as eval/eval.sh does", "eval.harness.settings:PaperSettings", "eval.harness.paper:run",
            f"{_MODEL} benchmarks data_dir limit output_path confirm_run_unsafe_code gen_length fast mc_num plan_for"),
        "eval-tasks": Command("evaluate on GSM8K, Sudoku or another task, as d2 does", "eval.commands.task_settings:EvalTasksSettings", "eval.commands.tasks:run",
            f"{_MODEL} task checkpoints data_dir split limit gen_length fast output_dir"),
        "score": Command("grade saved generations of those tasks", "eval.commands.task_settings:ScoreSettings", "eval.commands.score:run"),
        "study": Command("train and score a grid of settings over seeds", "eval.commands.study.settings:StudySettings", "eval.commands.study.command:run",
            "grid model_type model_path data task seeds arms gen_lengths limit sft_flags rl_flags output_dir dry_run plan_for"),
        "bench": Command("time our code beside the published algorithms", "eval.bench.settings:BenchSettings", "eval.bench.command:run"),
    },
}
# fmt: on
COMMANDS = {name: command for commands in JOBS.values() for name, command in commands.items()}
_IN_ONE_PROCESS = ("bench", "build-chat", "chat", "convert", "export", "prepare", "score", "study-chat")
"""These commands do not share out their work, so under a launcher the first process does it alone."""
_HELP_COLUMN = 30
_LAUNCHER_VARIABLES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "ACCELERATE_USE_FSDP"}


def main(argv: Sequence[str] | None = None) -> None:
    """Run one command. A user's mistake ends with exit status 2 and no traceback."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):  # users' text may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = list(sys.argv[1:] if argv is None else argv)
    atexit.unregister(destroy_process_group)
    try:
        with each_warning_once(), trusting_only(arguments):
            dispatch(arguments)
        atexit.register(destroy_process_group)  # until then, a calling program may run more commands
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
    if arguments in (["--help"], ["-h"], ["--version"]):
        print(f"rainbow-padding {VERSION}" if arguments == ["--version"] else overview())
        sys.exit(0)
    name = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "sft"
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. Choose from {', '.join(COMMANDS)}.")
    command = COMMANDS[name]
    program = f"rainbow {name}"
    kind = command.settings_class()
    if command.usual and HELP_FLAGS.intersection(arguments):
        print(short_help(program, kind, command.usual.split(), arguments))
        sys.exit(0)
    arguments = ["--help" if word in ("--help-all", "--help_all") else word for word in arguments]
    read_arguments = getattr(kind, "from_arguments", partial(parse, kind))
    if name == "eval-paper":
        run_on_all_gpus(name, arguments, read_arguments(arguments, program))
    elif name not in _IN_ONE_PROCESS:
        command.run(read_arguments(arguments, program))
    elif is_first_process():
        hidden = {variable: os.environ.pop(variable) for variable in _LAUNCHER_VARIABLES & os.environ.keys()}
        try:
            command.run(read_arguments(arguments, program))
        finally:
            os.environ.update(hidden)


def run_on_all_gpus(name: str, arguments: list[str], settings: Any) -> None:
    from rainbow_padding.method.launch import launch, processes_to_start

    is_dry = settings.dry_run or settings.plan_for is not None
    if not is_dry and (count := processes_to_start(flatten(settings)["device"])) > 1:
        launch(main, [name, *arguments], count)
    else:
        COMMANDS[name].run(settings)


def destroy_process_group() -> None:
    """Call it only after a good run. After a failure it could wait for ever on the other processes."""
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


def overview() -> str:
    lines = ["usage: rainbow [COMMAND] [FLAGS]"]
    for job, commands in JOBS.items():
        lines += ["", f"{job}:", *(f"  {name:<15}{command.summary}" for name, command in commands.items())]
    lines += [
        "",
        "With no command it is sft, as in: rainbow --pad_num=7 --model_type=llada_base",
        "COMMAND --help shows its usual flags, and --help-all every one. --config FILE holds flags as TOML or YAML.",
        "`latest` stands for the newest run under model/. --version prints the version.",
    ]
    return "\n".join(lines)


def short_help(program: str, command: Any, usual: Sequence[str], arguments: Sequence[str]) -> str:
    """Give each `usual` flag its first sentence. If `arguments` choose a recipe, its values are the defaults."""
    kind = getattr(command, "FLAGS", command)
    docstrings, defaults = _docstrings_and_defaults(kind)
    if recipe := defaults_for(kind, arguments):
        defaults = flatten(recipe)
    width = max(80, shutil.get_terminal_size().columns)
    lines = [f"usage: {program} [FLAGS]", "", inspect.cleandoc(command.__doc__), ""]
    for name in usual:
        default = defaults[name]
        is_shown = isinstance(default, int | float | str) and default is not False and default != ""
        flag = (f"  --{name}={default} " if is_shown else f"  --{name} ").ljust(_HELP_COLUMN)
        sentence = re.split(r"(?<=\.) (?=[A-Z])", " ".join(docstrings[name].split()))[0]
        lines += textwrap.wrap(sentence, width, initial_indent=flag, subsequent_indent=" " * _HELP_COLUMN)
    lines += ["", f"--help-all describes these in full, and {len(flag_types(kind)) - len(usual)} more flags."]
    return "\n".join(lines)


def _docstrings_and_defaults(kind: type) -> tuple[dict[str, str], dict[str, Any]]:
    docstrings = {}
    for owner in filter(is_dataclass, reversed(kind.__mro__)):
        definition: Any = ast.parse(inspect.getsource(owner)).body[0]
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstrings[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    defaults = {field.name: default_of(field) for field in fields(kind)}
    for group in filter(is_dataclass, list(defaults.values())):
        docstrings |= _docstrings_and_defaults(type(group))[0]
        defaults |= flatten(group)
    return docstrings, defaults
