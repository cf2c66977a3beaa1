"""A command's --help on one screen: its usual flags, each with the first sentence of its description."""

import ast
import dataclasses
import inspect
import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, get_type_hints

from rainbow_padding.flags import defaults_for, flatten

_COLUMN = 30


def short_help(program: str, about: str, kind: type, usual: Sequence[str], arguments: Sequence[str]) -> str:
    """`arguments` may choose a recipe, whose values are then the defaults that are shown."""
    flags, width = dict(_described(kind)), max(80, shutil.get_terminal_size().columns)
    recipe = defaults_for(kind, arguments)
    lines = [f"usage: {program} [FLAGS]", "", inspect.cleandoc(about), ""]
    for name in usual:
        description, default = flags[name]
        default = flatten(recipe)[name] if recipe else default
        is_shown = isinstance(default, int | float | str) and default is not False and default != ""
        flag = f"  --{name}={default}" if is_shown else f"  --{name}"
        sentence = re.split(r"(?<=\.) (?=[A-Z])", " ".join(description.split()))[0]
        lines += textwrap.wrap(
            sentence, width, initial_indent=f"{flag} ".ljust(_COLUMN), subsequent_indent=" " * _COLUMN
        )
    return "\n".join(
        [*lines, "", f"--help-all describes these in full, and {len(flags) - len(usual)} more flags."]
    )


def _described(kind: type) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Each flag's docstring and default."""
    docstrings, hints = {}, get_type_hints(kind)
    for owner in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        definition: Any = ast.parse(inspect.getsource(owner)).body[0]
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                docstrings[ast.unparse(field.target)] = ast.literal_eval(after.value)
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(hints[field.name]):
            factory = field.default_factory
            group = field.default if factory is dataclasses.MISSING else factory()
            for name, (description, _) in _described(hints[field.name]):
                yield name, (description, flatten(group)[name])
        else:
            yield field.name, (docstrings.get(field.name, ""), field.default)
