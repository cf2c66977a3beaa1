"""The shapes that chat data comes in, all read into one: a list of `role` and `content` strings.

A row that cannot be understood raises a UserError. The caller adds the file and line.
"""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rainbow_padding.data.readers.files import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    WrittenFloat,
    is_list_of_objects,
    parse_json,
    plain_name,
)
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require

Fields = Mapping[str, Any]
Turn = dict[str, str]

MAX_MESSAGES = 2000
MAX_PYTHON_CHARACTERS = 1_000_000
"""Python's parser needs seconds and gigabytes for a list much longer than this."""
MESSAGES_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog", "turns")
PROMPT_COLUMNS = ("instruction", "prompt", "question", "problem", "query", "user", "human", "input", "inputs")
RESPONSE_COLUMNS = (
    *("response", "output", "completion", "solution", "answer", "assistant", "reply"),
    *("target", "targets", "outputs", "chosen"),
)
CONTEXT_COLUMNS = ("input", "context")
SYSTEM_COLUMNS = ("system", "system_prompt")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool_response"),
}

_D2_HEADER = re.compile(r"<role>(SYSTEM|HUMAN|ASSISTANT)</role>")
_D2_END = "<|role_end|>"


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Turn]
    has_tools: bool = False
    verbatim: bool = False
    """The answer keeps its white space whatever the template does, as in d2."""


def known_columns(settings: DataSettings) -> frozenset[str]:
    """Every column name that `to_chat` looks for, and that of token ids."""
    named = (settings.prompt_column, settings.response_column, settings.messages_column)
    usual = (*MESSAGES_COLUMNS, *PROMPT_COLUMNS, *RESPONSE_COLUMNS, *CONTEXT_COLUMNS, *SYSTEM_COLUMNS)
    return frozenset([*usual, "input_ids", *(plain_name(name) for name in named if name)])


def to_chat(fields: Fields, settings: DataSettings, *, needs_answer: bool = True) -> Conversation:
    """Read a row as `messages`, ShareGPT, Alpaca, Dolly, d2 or a pair of prompt and response."""
    is_pair = settings.prompt_column or settings.response_column
    column = None if is_pair else _find(fields, MESSAGES_COLUMNS, settings.messages_column, "messages")
    # A table that mixes shapes leaves the other shape's cells empty.
    if column and (settings.messages_column or fields[column] or fields.keys().isdisjoint(PROMPT_COLUMNS)):
        chat = _read_turns(as_list(fields[column], column))
    else:
        chat = _read_pair(fields, settings, needs_answer)
    messages = _with_system_turn(chat.messages, fields)
    require(len(messages) <= MAX_MESSAGES, f"the chat is over the limit of {MAX_MESSAGES:,} messages")
    require(sum(len(turn["content"]) for turn in messages) <= MAX_ROW_CHARACTERS, TOO_LARGE)
    return Conversation(messages, chat.has_tools, chat.verbatim)


def doubts(fields: Fields, settings: DataSettings) -> Iterator[str]:
    """Say which column is read where several could be the prompt, or the response."""
    if settings.messages_column or any(fields.get(name) for name in MESSAGES_COLUMNS):
        return
    choices = (
        ("prompt", settings.prompt_column, [name for name in PROMPT_COLUMNS if name not in CONTEXT_COLUMNS]),
        ("response", settings.response_column, RESPONSE_COLUMNS),
    )
    for flag, named, usual in choices:
        filled = [name for name in usual if fields.get(name) is not None]
        if len(filled) > 1 and not named:
            yield f"{' or '.join(filled)} could be the {flag}. Using {filled[0]}; --{flag}_column chooses."


def as_text(value: Any, what: str) -> str:
    """A cell as text. Numbers are spelled out, a missing value is empty, and text parts are joined."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, WrittenFloat):
        return value.spelling
    if isinstance(value, int | float):
        return json.dumps(value).removesuffix(".0")
    if isinstance(value, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in value):
        return "".join(part["text"] for part in value)
    if isinstance(value, list | dict | bytes):
        raise UserError(f"{what} must be text or a number, not {value!r:.60}")
    return str(value)  # a decimal or a date, from Parquet


def as_list(value: Any, what: str) -> list[Any]:
    """A cell as a list. In a CSV file it is written as JSON or, by pandas, as Python."""
    if isinstance(value, str) and value.strip():
        text, value = value.strip(), parse_json(value)
        if isinstance(value, ValueError):
            try:
                value = ast.literal_eval(text if len(text) <= MAX_PYTHON_CHARACTERS else "")
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                raise UserError(f"{what} must be a list, but {value}") from None
    if not isinstance(value, list) and not is_blank(value):
        raise UserError(f"{what} must be a list, not {value!r:.60}")
    return value if isinstance(value, list) else []


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _find(fields: Fields, usual: tuple[str, ...], named: str | None, flag: str) -> str | None:
    """The named column, or else the first usual one that this row fills, or else the first it has."""
    if named:
        if plain_name(named) not in fields:
            raise UserError(f"--{flag}_column {named} is not one of the columns ({_listed(fields)})")
        return plain_name(named)
    present = [name for name in usual if name in fields]
    return next((name for name in present if fields[name] is not None), present[0] if present else None)


def _listed(fields: Fields) -> str:
    return ", ".join(fields)[:300]


def _read_pair(fields: Fields, settings: DataSettings, needs_answer: bool) -> Conversation:
    asked = _find(fields, PROMPT_COLUMNS, settings.prompt_column, "prompt")
    answered = _find(fields, RESPONSE_COLUMNS, settings.response_column, "response") if needs_answer else None
    if not asked or (needs_answer and not answered):
        fix = "Name them with --prompt_column and --response_column, or --messages_column"
        raise UserError(
            f"there is no {'response' if asked else 'prompt'} among the columns ({_listed(fields)}). "
            + (fix if needs_answer else "A row needs prompt, messages or input_ids")
        )
    prompt, answer = fields[asked], fields[answered] if answered else None
    if isinstance(prompt, str) and _D2_HEADER.match(prompt.lstrip()):
        text = as_text(answer, str(answered)).removesuffix(_D2_END)
        return Conversation(
            [*_read_d2_markup(prompt), *([_turn("assistant", text)] if answered else [])], verbatim=True
        )
    if not _is_turns(prompt):
        extras = [name for name in CONTEXT_COLUMNS if name in fields and name not in (asked, answered)]
        parts = [as_text(fields[name], name) for name in (asked, *extras)]
        prompt = [*_history(fields), _turn("user", "\n\n".join(part for part in parts if part.strip()))]
    if answered and not _is_turns(answer):
        answer = [_turn("assistant", as_text(answer, answered))]
    # Preference data repeats the prompt at the start of its `chosen` chat.
    repeats_prompt = answer and any(turn["role"] == "user" for turn in _read_turns(answer[:-1]).messages)
    return _read_turns(answer if answer and repeats_prompt else [*prompt, *(answer or [])])


def _is_turns(value: Any) -> bool:
    return is_list_of_objects(value) and "type" not in value[0]


def _history(fields: Fields) -> list[Turn]:
    """Alpaca's earlier turns: a list of [prompt, response] pairs."""
    pairs = as_list(fields.get("history"), "history")
    require(
        all(isinstance(p, list) and len(p) == 2 for p in pairs), "history must hold [prompt, response] pairs"
    )
    roles = ("user", "assistant")
    return [_turn(role, as_text(text, "history")) for p in pairs for role, text in zip(roles, p, strict=True)]


def _read_d2_markup(prompt: str) -> list[Turn]:
    """d2's prompts come rendered for LLaDA 2.0. Their system turn is dropped, as d2 does."""
    pieces = _D2_HEADER.split(prompt)[1:]
    texts = [text.partition(_D2_END)[0] for text in pieces[1::2]]
    turns = [_turn(ROLES[role.lower()], text) for role, text in zip(pieces[::2], texts, strict=True)]
    return [turn for turn in turns if turn["role"] != "system" and turn["content"].strip()]


def _read_turns(turns: list[Any]) -> Conversation:
    """Tool calls become assistant text, and their results user text, so every template can render them."""
    messages, has_tools = [], False
    for number, raw in enumerate(turns[: MAX_MESSAGES + 1], 1):
        if not isinstance(raw, dict):
            raise UserError(f"message {number} must have a role and content, but is {raw!r:.60}")
        turn = {plain_name(str(key)): value for key, value in raw.items()}
        role_key = _find(turn, ("role", "from", "speaker"), None, "")
        text_key = _find(turn, ("content", "value", "text"), None, "")
        call = turn.get("function_call")
        calls = as_list(turn.get("tool_calls"), "tool_calls") or ([call] if call else [])
        if not (role_key and (text_key or calls)):
            raise UserError(f"message {number} needs a role and content, but has only ({_listed(turn)})")
        name = str(turn[role_key])
        role = ROLES.get(name.strip().lower()) or ROLES.get(plain_name(name))
        if role is None:
            raise UserError(
                f"message {number} has the role {name!r:.40}. Use system, user, assistant or tool"
            )
        content = turn[text_key] if text_key else None
        if role.startswith("tool"):
            text = _tagged(role, content)
        else:
            text = as_text(content, f"the content of message {number}")
        if calls:
            bodies = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
            text = "\n".join(filter(None, [text, *(_tagged("tool_call", body) for body in bodies)]))
        has_tools |= role.startswith("tool") or bool(calls)
        messages.append(_turn({"tool_call": "assistant", "tool_response": "user"}.get(role, role), text))
    return Conversation(messages, has_tools)


def _with_system_turn(messages: list[Turn], fields: Fields) -> list[Turn]:
    """Put a `system` column and the definitions in a `tools` column into the opening system turn."""
    parts = [as_text(fields[name], name) for name in SYSTEM_COLUMNS if name in fields]
    if messages and messages[0]["role"] == "system":
        parts, messages = [messages[0]["content"]], messages[1:]
    if fields.get("tools") and str(fields["tools"]).strip() not in ("", "[]"):
        parts.append(_tagged("tools", fields["tools"]))
    system = "\n\n".join(part for part in parts if part.strip())
    return [_turn("system", system), *messages] if system else messages


def _tagged(tag: str, body: Any) -> str:
    text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False, default=str)
    return f"<{tag}>\n{text}\n</{tag}>"


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}
