"""Read the turns of a chat, as OpenAI, ShareGPT, Gemini, Anthropic and the usual trainers write them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rainbow_padding.data.readers import cells
from rainbow_padding.data.readers.cells import as_bool, as_list, first_object, is_blank, plain_name
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.errors import UserError, require

MAX_PART_DEPTH = 8
ROLE_KEYS = ("role", "from", "speaker", "author")
CONTENT_KEYS = ("content", "value", "text", "parts")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "tool_call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool_response"),
    **dict.fromkeys(("reasoning", "thinking", "thought", "analysis"), "trace"),
}
TRACE_KEYS = (
    *("reasoning_content", "reasoning", "reasoning_text", "reasoning_trace", "reasoning_details"),
    *("thinking", "thinking_content", "thinking_blocks", "think", "thought", "thoughts"),
    *("chain_of_thought", "cot", "complex_cot", "rationale"),
)
WEIGHT_KEYS = ("weight", "loss_weight", "sample_weight")
MARK_KEYS = {
    **dict.fromkeys(("label", "kto_tag", "desirable", "chosen", *WEIGHT_KEYS), True),
    **dict.fromkeys(("train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("masked", "mask", "rejected"), False),
}
"""Each mark is given with the value that means "learn this"."""

_TEXT_PARTS = ("", "text", "input_text", "output_text", "summary_text", "refusal")
_TRACE_PARTS = (*TRACE_KEYS, "analysis", "redacted_thinking")
_TOOL_PARTS = {
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool_result", "tool_response", "function_response"), "tool_response"),
}


@dataclass(slots=True)
class Turn:
    role: str
    content: str = ""
    trace: str = ""
    """This is the reasoning that came with an answer."""
    marked_by: str | None = None
    """This key says not to learn the turn."""
    has_tools: bool = False


@dataclass
class TurnReader:
    report: ReadReport
    ignored: frozenset[str] = frozenset()
    trains: bool = True
    """The answers will be learned, so their weights matter."""
    is_null_filled: bool = False
    """The row has been through Arrow, which gives each object the keys of all others, with null values."""

    def read(self, value: Any, what: str) -> list[Turn]:
        """Read a list of turns, one turn, or the object of lists that `datasets` makes of a sequence."""
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            require(len(set(map(len, value.values()))) <= 1, f"the lists in {what} differ in length")
            value = [dict(zip(value, items, strict=True)) for items in zip(*value.values(), strict=True)]
        messages = [value] if isinstance(value, dict) else as_list(value, what)
        turns: list[Turn] = []
        trace = ""
        for number, message in enumerate(messages, 1):
            turn = self._turn(message, number)
            if turn.role == "trace":
                trace = join(trace, turn.content)
                continue
            if trace:
                require(turn.role == "assistant", f"the reasoning before message {number} has no answer")
                turn.trace = join(trace, turn.trace)
                trace = ""
            turns.append(turn)
        return [*turns, Turn("assistant", trace=trace)] if trace else turns

    def add_content(self, turn: Turn, value: Any, what: str, depth: int = 0) -> Turn:
        """Add text, or parts, to `turn`, and return it."""
        require(depth < MAX_PART_DEPTH, "the row is nested too deeply")
        if isinstance(value, list):
            for part in value:
                self.add_content(turn, part, what, depth + 1)
        elif isinstance(value, dict):
            with self._open(value, "keys of parts") as part:
                self._add_part(turn, part, what, depth)
        else:
            turn.content = join(turn.content, cells.as_text(value, what))
        return turn

    def take_trace(self, keys: Cells, turn: Turn, depth: int = 0) -> None:
        """Move the reasoning in `keys` to `turn`."""
        for name in [name for name in TRACE_KEYS if name in keys.left and _is_trace(keys.left[name])]:
            trace = self._trace(keys.take(name), name, depth)
            if trace.strip() not in turn.trace:  # APIs give the same trace under two keys
                turn.trace = join(turn.trace, trace)

    def take_marks(self, keys: Cells) -> str | None:
        """Return the key that says not to learn this row or turn, if any. A value that is no yes or no is left."""
        marked_by = None
        for name in [name for name in keys.left if name in MARK_KEYS]:
            value = keys.left[name]
            mark = _weight_as_bool(value) if name in WEIGHT_KEYS else as_bool(value)
            if mark is not None:
                keys.take(name)
                marked_by = marked_by if mark == MARK_KEYS[name] else name
            elif name in WEIGHT_KEYS and self.trains:
                raise UserError(
                    f"{name} is {value!r:.40}, but an answer is either learned (1) or not (0). "
                    f"--ignore_columns {name} learns all answers alike"
                )
        return marked_by

    def tool_text(self, tag: str, body: Any) -> str:
        """Write a tool's definition, call or result as text, which every template can render."""
        body = _without_nulls(body) if self.is_null_filled else body
        # OpenAI writes `arguments` as JSON text, which must not be encoded a second time.
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            call = cells.JSON.decode(body) if isinstance(body, str) else body
            body = call | {"arguments": cells.JSON.decode(call["arguments"])}
        return tagged(tag, body)

    def _trace(self, value: Any, what: str, depth: int) -> str:
        turn = self.add_content(Turn("assistant"), value, what, depth + 1)
        return join(turn.trace, turn.content)

    def _open(self, mapping: Mapping[Any, Any], kind: str) -> Cells:
        fields = {plain_name(str(key)): value for key, value in mapping.items()}
        if len(fields) < len(mapping):
            raise UserError(f"two of the keys {list(mapping)[:20]} differ only in letter case or spaces")
        if ignored := self.ignored and self.ignored.intersection(fields):
            self.report.leave(kind, sorted(ignored))
            fields = {name: value for name, value in fields.items() if name not in ignored}
        return Cells(fields, kind, self.report)

    def _turn(self, message: Any, number: int) -> Turn:
        if not isinstance(message, dict):
            raise UserError(f"message {number} must have a role and content, but is {message!r:.60}")
        is_plain = len(message) == 2 and isinstance(message.get("content"), str)
        if is_plain and message.get("role") in ("user", "assistant"):
            return Turn(message["role"], message["content"])  # nearly every turn, with nothing to account for
        self.is_null_filled |= message.get("tool_calls", []) is None  # as `Dataset.to_json` leaves it
        with self._open(message, "keys of turns") as keys:
            call = keys.take("function_call") if keys.filled(["function_call"]) else None
            calls = as_list(keys.take("tool_calls"), "tool_calls") or ([call] if call else [])
            if not (keys.find(ROLE_KEYS) and (keys.find(CONTENT_KEYS) or calls or keys.find(TRACE_KEYS))):
                raise UserError(f"message {number} needs a role and content, but has ({keys.listing()})")
            name = str(keys.take(*ROLE_KEYS))
            role = role_of(name)
            require(role, f"message {number} has the role {name!r:.40}. Use system, user, assistant or tool")
            if role == "assistant" and keys.left.get("channel") == "analysis" and not calls:
                role = ROLES[keys.take("channel")]
            content = keys.take(*CONTENT_KEYS)
            if role.startswith("tool"):
                turn = Turn("assistant" if role == "tool_call" else "user", self.tool_text(role, content))
            else:
                turn = self.add_content(Turn(role), content, f"the content of message {number}")
            if calls:
                turn.content = "\n".join(filter(None, [turn.content, *map(self._call_text, calls)]))
            turn.has_tools |= role.startswith("tool") or bool(calls)
            if turn.role == "assistant" and keys.left:
                self.take_trace(keys, turn)
                turn.marked_by = self.take_marks(keys) or turn.marked_by
        return turn

    def _call_text(self, call: Any) -> str:
        if isinstance(call, dict) and "function" in call:
            with self._open(call, "keys of tool calls") as keys:
                call = keys.take("function")
        return self.tool_text("tool_call", call)

    def _add_part(self, turn: Turn, part: Cells, what: str, depth: int) -> None:
        """Add one part. It gives its kind in `type` or, as Gemini's parts do, by its key."""
        kind = plain_name(str(part.take("type", "content_type") or "")).replace(".", "_")
        is_trace = kind in _TRACE_PARTS or kind.startswith("reasoning") or part.left.get("thought") is True
        if tag := _TOOL_PARTS.get(kind or part.filled(_TOOL_PARTS) or ""):
            body = part.take(*_TOOL_PARTS) or {name: part.take(name) for name in list(part.left)}
            turn.content = join(turn.content, self.tool_text(tag, body))
            turn.has_tools = True
        elif (is_trace or part.filled(TRACE_KEYS)) and turn.role == "assistant":
            self.take_trace(part, turn, depth)
            content = part.take(*CONTENT_KEYS, "summary")
            if is_trace:
                turn.trace = join(turn.trace, self._trace(content, what, depth))
                part.left.pop("thought", None)
            else:
                self.add_content(turn, content, what, depth + 1)
        elif kind in _TEXT_PARTS and (name := part.find((*CONTENT_KEYS, "refusal"))):
            # Parquet gives every part every key, so an image is a part whose text is null.
            is_other = not kind and part.left and part.fields[name] is None
            require(not is_other, f"{what} has a part with ({', '.join(part.left):.80}), which is not text")
            self.add_content(turn, part.take(name), what, depth + 1)
        else:
            details = f"of type {kind!r:.40}" if kind not in _TEXT_PARTS else f"with ({part.listing():.80})"
            raise UserError(f"{what} must be text or a number, but has a part {details}")
        if turn.role == "assistant":  # an answer is learned whole or not at all
            turn.marked_by = self.take_marks(part) or turn.marked_by


def role_of(name: str) -> str:
    """Return the role that a name stands for, or an empty string."""
    return ROLES.get(name.strip().lower()) or ROLES.get(plain_name(name), "")


def is_turns(value: Any) -> bool:
    """Tell whether a cell holds one turn or several, rather than text or its parts."""
    return any(plain_name(str(key)) in ROLE_KEYS for key in first_object(value))


def has_chat_roles(value: Any) -> bool:
    """Tell whether a cell holds the turns of a chat, and not documents that have an `author`, say."""
    first = first_object(value)
    role = first.get("role", first.get("from"))
    return isinstance(role, list) or bool(role_of(str(role)))


def join(before: str, after: str) -> str:
    """Join two parts by a line break, unless they bring their own white space."""
    is_apart = is_blank(before[-1:]) or is_blank(after[:1])
    return before + after if is_apart else f"{before}\n{after}"


def tagged(tag: str, body: Any) -> str:
    return f"<{tag}>\n{cells.as_json(body)}\n</{tag}>"


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_trace(value: Any) -> bool:
    """Tell a trace from a setting of whoever made the data, such as `"on"` or `{"effort": "low"}`."""
    if isinstance(value, dict):
        return any(plain_name(str(key)) in (*CONTENT_KEYS, *TRACE_KEYS, "summary") for key in value)
    return isinstance(value, list) or (isinstance(value, str) and as_bool(value) is None)


def _weight_as_bool(value: Any) -> bool | None:
    with suppress(TypeError, ValueError, OverflowError):
        if float(value) <= 0 or float(value) == 1:
            return float(value) == 1
    return as_bool(value)
