"""Name the usual columns of chat data, and undo what saving a table does to them."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rainbow_padding.data.readers.cells import first_object, is_blank, parse_cell, plain_name
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.report import COLUMNS, ReadReport
from rainbow_padding.data.readers.turns import MARK_KEYS, TRACE_KEYS, has_chat_roles, is_turns
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError

MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns", "contents")
PROMPT = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "inputs")
ANSWER = (
    *("response", "output", "completion", "solution", "answer", "assistant", "reply"),
    *("target", "targets", "outputs"),
)
CHOSEN = (
    *("chosen", "chosen_response", "response_chosen", "chosen_messages"),
    *("preferred_output", "preferred", "accepted"),
)
REJECTED = (
    *("rejected", "rejected_response", "response_rejected", "rejected_messages"),
    *("non_preferred_output", "dispreferred"),
)
RESPONSE = (*ANSWER, *CHOSEN)
CONTEXT = ("input", "context")
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS = ("tools", "functions")

_OPTIONAL = frozenset([*MESSAGES, *CONTEXT, *SYSTEM, *TOOLS, *TRACE_KEYS, *MARK_KEYS, "history"])
HEEDED = _OPTIONAL.union(PROMPT, RESPONSE, REJECTED)
"""These are all the columns that can change a chat."""
_PRINTED_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")


def known_columns(settings: DataSettings) -> frozenset[str]:
    """Return the names by which a header, or an object that is a row, is recognised."""
    named = (plain_name(name) for name in settings.named_columns)
    return frozenset([*MESSAGES, *PROMPT, *RESPONSE, *CONTEXT, *SYSTEM, "input_ids", *named])


def tidy(
    record: Record, known: Collection[str], ignored: Collection[str], report: ReadReport
) -> dict[str, Any]:
    """Return the row's fields without the `ignored` ones, and as they were before they were nested or printed."""
    fields = dict(record.fields)
    for name in ("input", "body", "request"):  # OpenAI nests a request's `messages` and `tools`
        request = _parse_objects(fields[name], name) if name in fields else None
        if isinstance(request, dict) and any(is_turns(request.get(key)) for key in MESSAGES):
            del fields[name]
            for key, value in request.items():
                is_free = is_blank(fields.get(plain_name(str(key))))
                fields[plain_name(str(key)) if is_free else f"{name}.{key}"] = value
    for name, value in list(fields.items()):
        if name in ignored:
            del fields[name]
            report.leave(COLUMNS, [name])
        elif name in _OPTIONAL and value in ("nan", "NaN", "<NA>"):
            fields[name] = None
            report.leave(f"the text {value}, taken for an empty cell, in", [name])
        elif name in CHOSEN or (record.format == "csv" and name in known):
            # Elsewhere, and unless it holds turns or parts, an object in a cell is the user's text.
            parsed = _parse_objects(value, name)
            first = first_object(parsed)
            is_typed = isinstance(parsed, list) and first.get("type") in ("text", "thinking")
            fields[name] = parsed if is_typed or "parts" in first or has_chat_roles(parsed) else value
    return fields


def _parse_objects(value: Any, what: str) -> Any:
    """Return the objects that a cell spells, or else the cell."""
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        with suppress(UserError):
            return parse_cell(value, what)
    return value
