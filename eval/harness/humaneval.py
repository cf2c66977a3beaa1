"""How HumanEval's programs are read from an answer. `programs.py` runs them.

Each answer is scored twice. `create_test` is the stock reading: the answer continues the prompt, up to a stop
string. `flexible-extract` also accepts what chat models write: whole functions, in any fences and amid prose.
"""

import ast
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from rainbow_padding.eval.harness.programs import pass_at_k

Doc = Mapping[str, str]
_FENCE = re.compile(r"[ \t]*```(?:[\w+]*[ \t]*(?:\r?\n|\Z))?")
_UNINDENTED_LINE = re.compile(r"^(?=\S)", re.MULTILINE)
_MAX_CHUNKS = 50
"""A statement is looked for in this many unindented lines, with the lines under them."""


def configure(stock: Mapping[str, Any]) -> dict[str, Any]:
    """Give a stock HumanEval task this file's filters and runner. Its prompts stay as they are."""
    # The stop strings move into the filters, since "\ndef" would cut a whole function off at its start.
    stops = [*stock["generation_kwargs"]["until"], *(["```"] if "gen_prefix" in stock else [])]
    readings: dict[str, Any] = {"create_test": partial(_continued, stops), "flexible-extract": any_function}
    return dict(stock) | {
        "generation_kwargs": stock["generation_kwargs"] | {"until": []},
        "metric_list": [metric | {"metric": pass_at_k} for metric in stock["metric_list"]],
        "filter_list": [
            {"name": name, "filter": [{"function": "custom", "filter_fn": partial(_programs, read)}]}
            for name, read in readings.items()
        ],
    }


def _continued(stops: Sequence[str], doc: Doc, answer: str) -> str:
    for stop in stops:
        answer = answer.partition(stop)[0]
    return doc["prompt"] + answer


def any_function(doc: Doc, answer: str) -> str:
    """Return the prompt and all the code of an answer but its trial calls. The last definition of a name counts."""
    name = re.escape(doc["entry_point"])
    pieces = [piece for piece in _FENCE.split(answer) if piece.strip()]
    sources = [textwrap.dedent(piece) for piece in pieces]
    if not any(re.search(rf"(?m)^(def {name}\b|{name} =)", source) for source in sources):
        bodies = [place for place, piece in enumerate(pieces) if piece.lstrip("\r\n")[0] in " \t"]
        for place in bodies[:1]:
            sources[place] = doc["prompt"] + pieces[place]
    program = [doc["prompt"]]
    for code in (statement for source in sources for statement in _statements(source)):
        if code.startswith(("def ", "class ", "@")):
            program.append(code)
        elif not re.search(rf"\b({name}|input)\(|__future__", code) or code.startswith(f"{name} ="):
            # It may be an import or a constant, but also prose, or what is left of a trial call.
            program.append(f"try:\n{textwrap.indent(code, '    ')}\nexcept BaseException:\n    pass")
    return "\n".join(program)


def _statements(source: str) -> Iterator[str]:
    """Yield the top-level statements of a text, and pass over whatever is not Python."""
    chunks = _UNINDENTED_LINE.split(source)
    while chunks:
        for count in range(min(len(chunks), _MAX_CHUNKS), 0, -1):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                module = ast.parse("".join(chunks[:count]))
                compile(module, "answer", "exec")  # a stray `return` parses, but does not compile
                yield from [ast.unparse(statement) for statement in module.body]
                break
        del chunks[:count]


def _programs(
    read: Callable[..., str], answers: Sequence[Sequence[str]], docs: Sequence[Doc]
) -> list[list[str]]:
    return [[read(doc, text) for text in texts] for texts, doc in zip(answers, docs, strict=True)]
