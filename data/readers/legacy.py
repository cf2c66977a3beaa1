"""Rows as release 0.1.0 saw them, for its runs, which resume on the rows that they began with.

That release read fewer columns and keys. A row is narrowed to those, and then goes through the one reader.
"""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from rainbow_padding.data.readers.cells import (
    MAX_PYTHON_CHARACTERS,
    as_json,
    as_list,
    as_text,
    is_list_of_objects,
    parse_json,
    plain_name,
)
from rainbow_padding.data.readers.chats import D2_HEADER
from rainbow_padding.data.readers.columns import CONTEXT_COLUMNS, PROMPT_COLUMNS
from rainbow_padding.data.readers.turns import role_of
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require

Fields = Mapping[str, Any]

_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
_RESPONSES = (
    *("response", "output", "completion", "solution", "answer", "assistant", "reply"),
    *("target", "targets", "outputs", "chosen"),
)
_TOKENS = ("input_ids", "attention_mask", "labels", "prompt_length", "prompt_lengths", "prompt_len")
_UNREAD = "release 0.1.0, under which this run began, does not read such a row"


def narrow_tokens(fields: Fields) -> dict[str, Any]:
    kept = {name: fields[name] for name in _TOKENS if name in fields}
    if fields.get("truncated") is not None and (cut := str(fields["truncated"]).strip().lower()):
        kept["truncated"] = cut in ("true", "1")
    return kept


def narrow_chat(fields: Fields, settings: DataSettings) -> dict[str, Any]:
    """Under the usual names, whatever `settings` call the columns."""
    kept: dict[str, Any] = {name: as_text(fields.get(name), name) for name in ("system", "system_prompt")}
    kept["tools"] = as_json(fields.get("tools") or "")
    is_pair = settings.prompt_column or settings.response_column
    column = None if is_pair else _first(fields, _MESSAGES, settings.messages_column)
    if column and (settings.messages_column or fields[column] or fields.keys().isdisjoint(PROMPT_COLUMNS)):
        return kept | {"messages": [_turn(turn) for turn in _list(fields[column])]}

    asked = _first(fields, PROMPT_COLUMNS, settings.prompt_column)
    answered = _first(fields, _RESPONSES, settings.response_column)
    if not (asked and answered):
        raise UserError(_UNREAD)
    prompt, beside = fields[asked], dict[str, Any]()
    if not _is_turns(prompt):
        if isinstance(prompt, str) and D2_HEADER.match(prompt.lstrip()):
            return kept | {"prompt": prompt, "response": as_text(fields[answered], answered)}
        prompt = as_text(prompt, asked)
        extras = [name for name in CONTEXT_COLUMNS if name not in (asked, answered)]
        beside = {name: as_text(fields.get(name), name) for name in extras}
        beside["history"] = _list(fields.get("history"))
        require(all(isinstance(pair, list) and len(pair) == 2 for pair in beside["history"]), _UNREAD)
    answer = _cell(fields[answered], answered)
    if isinstance(answer, list) and any(
        role_of(turn["role"]) in ("user", "tool_response") for turn in answer[:-1]
    ):
        return kept | {"messages": answer}
    return kept | beside | {"prompt": _cell(prompt, asked), "response": answer}


def _first(fields: Fields, usual: Sequence[str], named: str | None = None) -> str | None:
    """An empty text counts as a value."""
    present = [name for name in ([plain_name(named)] if named else usual) if name in fields]
    require(present or not named, _UNREAD)
    return next((name for name in present if fields[name] is not None), present[0] if present else None)


def _is_turns(value: Any) -> bool:
    return is_list_of_objects(value) and "type" not in value[0]


def _cell(value: Any, what: str) -> str | list[dict[str, Any]]:
    return [_turn(turn) for turn in value] if _is_turns(value) else as_text(value, what)


def _turn(raw: Any) -> dict[str, Any]:
    require(isinstance(raw, dict), _UNREAD)
    turn = {plain_name(str(key)): value for key, value in raw.items()}
    role, text = _first(turn, ("role", "from", "speaker")), _first(turn, ("content", "value", "text"))
    calls = _list(turn.get("tool_calls")) or ([turn["function_call"]] if turn.get("function_call") else [])
    name = str(turn.get(role or ""))
    kind = role_of(name)
    require(kind not in ("", "trace") and (text or calls), _UNREAD)
    content = turn.get(text or "")
    content = as_json(content) if kind.startswith("tool") else as_text(content, "content")
    return {"role": name, "content": content, "tool_calls": calls}


def _list(value: Any) -> list[Any]:
    """NaN and numpy's lists made a row broken, and --skip_broken passed over it."""
    require(not isinstance(value, float), _UNREAD)
    if isinstance(value, str) and value.strip() and isinstance(parse_json(value), ValueError):
        try:
            value = ast.literal_eval(value.strip() if len(value) <= MAX_PYTHON_CHARACTERS else "")
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(_UNREAD) from None
    return as_list(value, "the cell")
