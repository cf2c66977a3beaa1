"""The usual names of the columns of chat data, and what saving a table does to them."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from rainbow_padding.data.readers.cells import is_blank, parse_cell, plain_name
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.report import COLUMNS, ReadReport
from rainbow_padding.data.readers.turns import MARK_KEYS, TRACE_KEYS, is_turns, role_of
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError

MESSAGES_COLUMNS = (
    *("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns"),
    "contents",
)
PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "inputs")
ANSWER_COLUMNS = (
    *("response", "output", "completion", "solution", "answer", "assistant", "reply"),
    *("target", "targets", "outputs"),
)
CHOSEN_COLUMNS = (
    *("chosen", "chosen_response", "response_chosen", "chosen_messages"),
    *("preferred_output", "preferred", "accepted"),
)
REJECTED_COLUMNS = (
    *("rejected", "rejected_response", "response_rejected", "rejected_messages"),
    *("non_preferred_output", "dispreferred"),
)
RESPONSE_COLUMNS = (*ANSWER_COLUMNS, *CHOSEN_COLUMNS)
CONTEXT_COLUMNS = ("input", "context")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "system_instruction")
TOOLS_COLUMNS = ("tools", "functions")

_PRINTED_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
_REQUEST_COLUMNS = ("input", "body", "request")
_OPTIONAL_COLUMNS = frozenset(
    [*MESSAGES_COLUMNS, *CONTEXT_COLUMNS, *SYSTEM_COLUMNS, *TOOLS_COLUMNS, *TRACE_KEYS, *MARK_KEYS, "history"]
)
HEEDED_COLUMNS = _OPTIONAL_COLUMNS.union(PROMPT_COLUMNS, RESPONSE_COLUMNS, REJECTED_COLUMNS)
"""Every column that can change a chat."""


def known_columns(settings: DataSettings) -> frozenset[str]:
    """The names by which a header, or an object that is a row, is recognised."""
    named = (settings.prompt_column, settings.response_column, settings.messages_column)
    usual = (*MESSAGES_COLUMNS, *PROMPT_COLUMNS, *RESPONSE_COLUMNS, *CONTEXT_COLUMNS, *SYSTEM_COLUMNS)
    return frozenset([*usual, "input_ids", *(plain_name(name) for name in named if name)])


def tidy(
    record: Record, known: Collection[str], ignored: Collection[str], report: ReadReport
) -> dict[str, Any]:
    """The row's fields without the `ignored` ones, and as they were before they were nested or printed."""
    fields = dict(record.fields)
    for name in _REQUEST_COLUMNS:  # OpenAI nests a request's `messages` and `tools`
        if name in fields and _is_request(inner := _unprinted(fields[name], name)):
            del fields[name]
            for key, value in inner.items():
                is_free = is_blank(fields.get(plain_name(str(key))))
                fields[plain_name(str(key)) if is_free else f"{name}.{key}"] = value
    for name, value in fields.items():
        if name in ignored:
            report.leave(COLUMNS, [name])
        elif not isinstance(value, str):
            continue
        elif name in _OPTIONAL_COLUMNS and value in ("nan", "NaN", "<NA>"):
            fields[name] = None
            report.leave(f"the text {value}, taken for an empty cell, in", [name])
        elif name in CHOSEN_COLUMNS or (record.is_table and name in known):
            # Elsewhere, and unless it holds turns or parts, an object in a cell is the user's text.
            found = _unprinted(value, name)
            fields[name] = found if _is_chat_content(found) else value
    for name in ignored:
        fields.pop(name, None)
    return fields


def _unprinted(value: Any, what: str) -> Any:
    """The objects that a cell spells, or else the cell."""
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        with suppress(UserError):
            return parse_cell(value, what)
    return value


def _is_request(value: Any) -> bool:
    return isinstance(value, dict) and any(is_turns(value.get(name)) for name in MESSAGES_COLUMNS)


def has_chat_roles(value: Any) -> bool:
    """Whether a cell holds the turns of a chat, and not documents that have an `author`, say."""
    first = value[0] if isinstance(value, list) and value else value
    role = first.get("role", first.get("from")) if isinstance(first, dict) else None
    return isinstance(role, list) or bool(role and role_of(str(role)))


def _is_chat_content(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    is_parts = "parts" in first or (isinstance(value, list) and first.get("type") in ("text", "thinking"))
    return is_parts or has_chat_roles(value)
