"""The code, commands and flags that the docs name exist, and their links lead somewhere."""

import ast
import io
import json
import re
import shlex
from collections import Counter
from contextlib import redirect_stdout
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from helpers import ROOT
from rainbow_padding import cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`]*`")
CODE_NAME = re.compile(r"([\w/]+\.py):(\w+(?:\.\w+)*)")
HEADING = re.compile(r"^#{1,6} +(.+)", re.MULTILINE)
TARGET = re.compile(r"""(?:\]\(|^\[[^\]]+\]: +|\b(?:src|href)=")([^\s)"]+)""", re.MULTILINE)
HERE_DOCUMENT = re.compile(r"^cat > (\S+) <<'END'\n(.*?)^END\n", re.MULTILINE | re.DOTALL)
SHELL_VARIABLE = re.compile(r'^(\w+)="([^"]*)"', re.MULTILINE)
COMMAND_LINE = re.compile(r"(?<![\w/-])(rainbow|main\.py|eval/\w+\.(?:sh|py)) +([a-z][\w-]*)?([^\n`#;&|]*)")
SCRIPT_COMMANDS = {"eval/eval.sh": "eval-paper", "eval/eval_llada_instruct.py": "eval"}
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
FLAG_IN_HELP = re.compile(r"^. (--\w+)", re.MULTILINE)
COMMON_FLAGS = {"--help", "--help-all", "--config"}
ACCELERATE_FLAGS = {"--num_processes", "--machine_rank", "--main_process_ip", "--main_process_port"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def definitions(body, prefix=""):
    """Yield the names that a module defines, with the members of its classes as Class.member."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield prefix + node.name
        if isinstance(node, ast.ClassDef):
            yield from definitions(node.body, f"{prefix}{node.name}.")
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (prefix + target.id for target in targets if isinstance(target, ast.Name))


def exists(path, name):
    file = ROOT / path
    return file.is_file() and name in definitions(ast.parse(file.read_bytes()).body)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchors that GitHub makes of the headings. A repeated heading gets -1, -2 and so on."""
    headings = HEADING.findall(prose(page))
    slugs = Counter(re.sub(r"[^\w -]", "", text.strip().lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def broken_links(page):
    for target in TARGET.findall(INLINE_CODE.sub("", prose(page))):
        url = urlsplit(target)
        if url.scheme or url.netloc:
            continue
        file = page.parent / unquote(url.path) if url.path else page
        is_section = url.fragment and file.suffix == ".md"
        if not file.exists() or (is_section and unquote(url.fragment) not in anchors(file)):
            yield target


@cache
def flags_of(command):
    """Return the flags that the command's --help-all lists."""
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help-all"])
    return set(FLAG_IN_HELP.findall(output.getvalue())) | COMMON_FLAGS


def command_lines(page):
    """Yield each command in the page's code, with its flags. Shell variables are expanded first."""
    for code in FENCED.findall(page.read_text(encoding="utf-8")) + INLINE_CODE.findall(prose(page)):
        if code.startswith("```") and not code.startswith("```sh"):
            continue
        script = code.replace("\\\n", " ")
        for name, value in reversed(SHELL_VARIABLE.findall(script)):
            script = script.replace(f"${name}", value.replace("\n", " "))
        for program, command, arguments in COMMAND_LINE.findall(script):
            yield SCRIPT_COMMANDS.get(program, command or "sft"), FLAG.findall(arguments)


def unknown_commands_and_flags(page):
    for command, flags in command_lines(page):
        if command in cli.COMMANDS:
            yield from (f"{command} {flag}" for flag in flags if flag not in flags_of(command))
        else:
            yield command


def test_the_code_that_the_pages_name_exists():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    named = [(path, name) for path, name in CODE_NAME.findall(text) if "/" in path]
    assert named
    assert [f"{path}:{name}" for path, name in named if not exists(path, name)] == []


@each_page
def test_commands_use_flags_that_they_have(page):
    assert list(unknown_commands_and_flags(page)) == []


@each_page
def test_flags_in_the_text_belong_to_some_command(page):
    known = ACCELERATE_FLAGS.union(*map(flags_of, cli.COMMANDS))
    assert set(FLAG.findall(prose(page))) - known == set()


@each_page
def test_links_anchors_and_images_resolve(page):
    assert list(broken_links(page)) == []


def test_the_checks_notice_what_is_missing(tmp_path):
    assert exists("data/padding.py", "Padding.tail")
    assert not exists("data/padding.py", "tail")
    assert not exists("data/gone.py", "Padding")
    page = tmp_path / "page.md"
    page.write_text(
        "# It's `here`\n[a](#its-here) [b](page.md#its-here) [c](https://example.org) `[d](code.md)`\n"
        "```sh\n# comment\n[e](fenced.md)\n```\n"
        "[`f`](gone.md) ![g](gone.png) [h](page.md#gone) [i](#comment)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "gone.png", "page.md#gone", "#comment"]


def test_the_check_of_commands_notices_what_is_missing(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        '```sh\nmore="--limit 2\n  --hidden"\n'
        "rainbow sweep --runs model/rainbow $more \\\n  --continued=1  # --comment\n"
        "accelerate launch --num_processes 2 main.py --pad_num=7 --gen_lengths 8\n"
        "sh eval/eval.sh RUN --benchmarks gsm8k --tasks gsm8k\n```\n"
        "Run `rainbow gone`.\n"
    )
    assert list(unknown_commands_and_flags(page)) == [
        "sweep --hidden",
        "sweep --continued",
        "sft --gen_lengths",
        "eval-paper --tasks",
        "gone",
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("rainbow")
def test_the_python_page_trains_and_evaluates():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.DOTALL)
    (code,) = [block for block in blocks if "rp.train(" in block]
    names = {}
    exec(code, names)
    answers = names["results"].to_pandas()
    assert answers.groupby(["run", "gen_length"]).size().tolist() == [50] * 4


@pytest.mark.slow
def test_the_follow_up_page_runs_from_start_to_finish(rainbow, tmp_path):
    """Only the training and the number of prompts are cut short."""
    shorter = {"sft": ["--max_steps=2"], "study": ["--limit=2", "--sft_flags", "max_steps=2"]}
    script = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / "docs/follow-up.md").read_text("utf-8"), re.DOTALL)
    )
    for name, text in HERE_DOCUMENT.findall(script):
        (tmp_path / name).write_text(text)
    printed = ""
    for program, *arguments in map(shlex.split, HERE_DOCUMENT.sub("", script).splitlines()):
        if program == "cat":
            printed += (tmp_path / arguments[0]).read_text()
        else:
            printed += rainbow(*arguments, *shorter.get(arguments[0], []))
    assert re.search(r"(?s)\\caption.*Untrained.*Rainbow.*Countdown.*\\end\{table", printed)
    assert printed.count("GPU-hours: ") == 2
    assert json.loads((tmp_path / "shared/config.json").read_text())["model_type"] == "llama"
    assert re.search(r"answer \d", printed.splitlines()[-2])
