"""A command's --help on one screen: its usual flags, each with the first sentence of its description."""

import ast
import dataclasses
import inspect
import re
import shutil
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rainbow_padding.flags import default_of, defaults_for, flag_types, flatten

_INDENT = " " * 30


def short_help(program: str, summary: str, kind: type, usual: Sequence[str], arguments: Sequence[str]) -> str:
    """Describe the `usual` flags. If `arguments` choose a recipe, its values are the defaults that are shown."""
    docstrings, defaults = _docstrings_and_defaults(kind)
    if recipe := defaults_for(kind, arguments):
        defaults = flatten(recipe)
    width = max(80, shutil.get_terminal_size().columns)
    lines = [f"usage: {program} [FLAGS]", "", inspect.cleandoc(summary), ""]
    for name in usual:
        default = defaults[name]
        is_shown = isinstance(default, int | float | str) and default is not False and default != ""
        flag = f"  --{name}={default} " if is_shown else f"  --{name} "
        flag = flag.ljust(len(_INDENT))
        sentence = re.split(r"(?<=\.) (?=[A-Z])", " ".join(docstrings[name].split()))[0]
        lines += textwrap.wrap(sentence, width, initial_indent=flag, subsequent_indent=_INDENT)
    lines += ["", f"--help-all describes these in full, and {len(flag_types(kind)) - len(usual)} more flags."]
    return "\n".join(lines)


def _docstrings_and_defaults(kind: type) -> tuple[dict[str, str], dict[str, Any]]:
    docstrings = {}
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        definition: Any = ast.parse(inspect.getsource(owner)).body[0]
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstrings[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    defaults = {field.name: default_of(field) for field in dataclasses.fields(kind)}
    for group in filter(dataclasses.is_dataclass, list(defaults.values())):
        docstrings |= _docstrings_and_defaults(type(group))[0]
        defaults |= flatten(group)
    return docstrings, defaults
