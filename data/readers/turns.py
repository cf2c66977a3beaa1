"""The turns of a chat, as OpenAI, ShareGPT, Gemini, Anthropic and the usual trainers write them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rainbow_padding.data.readers.cells import as_json, as_list, as_switch, as_text, is_blank, plain_name
from rainbow_padding.data.readers.report import Cells, ReadReport
from rainbow_padding.errors import UserError, require

MAX_MESSAGES, MAX_PART_DEPTH = 2000, 8
TOO_MANY_MESSAGES = f"the chat is over the limit of {MAX_MESSAGES:,} messages"
ROLE_KEYS, CONTENT_KEYS = ("role", "from", "speaker", "author"), ("content", "value", "text", "parts")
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
"""For each mark, the value that means "learn this"."""

_TEXT_PARTS = ("", "text", "input_text", "output_text", "summary_text", "refusal")
_TRACE_PARTS = (*TRACE_KEYS, "analysis", "redacted_thinking")
_TOOL_PARTS = {
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool_result", "tool_response", "function_response"), "tool_response"),
}


@dataclass(slots=True)
class Turn:
    role: str
    """system, user or assistant."""
    content: str = ""
    trace: str = ""
    """The reasoning that came with an answer."""
    marked_by: str | None = None
    """The key that says not to learn it."""
    has_tools: bool = False


@dataclass(frozen=True)
class TurnReader:
    report: ReadReport
    ignored: frozenset[str] = frozenset()
    trains: bool = True
    """Whether answers will be learned, so that their weights matter."""

    def turns(self, value: Any, what: str) -> list[Turn]:
        """A list of turns, one turn, or the object of lists that `datasets` makes of a sequence."""
        if isinstance(value, dict) and all(isinstance(cells, list) for cells in value.values()):
            require(len(set(map(len, value.values()))) <= 1, f"the lists in {what} differ in length")
            value = [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
        given = [value] if isinstance(value, dict) else as_list(value, what)
        require(len(given) <= MAX_MESSAGES, TOO_MANY_MESSAGES)
        turns: list[Turn] = []
        trace = ""
        for number, raw in enumerate(given, 1):
            turn = self._turn(raw, number)
            if turn.role == "trace":
                trace = join(trace, turn.content)
                continue
            if trace:
                require(turn.role == "assistant", f"the reasoning before message {number} has no answer")
                turn.trace, trace = join(trace, turn.trace), ""
            turns.append(turn)
        return [*turns, Turn("assistant", trace=trace)] if trace else turns

    def of_content(self, role: str, value: Any, what: str) -> Turn:
        """A turn from text, or from parts."""
        turn = Turn(role)
        self._add(turn, value, what, 0)
        return turn

    def take_trace(self, cells: Cells, turn: Turn, depth: int = 0) -> None:
        """`reasoning: "on"` is a setting of whoever made the data, and no trace."""
        while name := next((n for n in TRACE_KEYS if n in cells.left and _is_trace(cells.left[n])), None):
            found = Turn("assistant")
            self._add(found, cells.take(name), name, depth + 1)
            trace = join(found.trace, found.content)
            if trace.strip() not in turn.trace:  # APIs give the same trace under two keys
                turn.trace = join(turn.trace, trace)

    def take_marks(self, cells: Cells) -> str | None:
        """The key that says not to learn this row or turn, if any. A value that is no yes or no is left."""
        marked_by = None
        for name in [name for name in cells.left if name in MARK_KEYS]:
            value = cells.left[name]
            says = _weight_as_switch(value) if name in WEIGHT_KEYS else as_switch(value)
            if says is not None:
                cells.take(name)
                marked_by = marked_by if says == MARK_KEYS[name] else name
            elif name in WEIGHT_KEYS and self.trains:
                raise UserError(
                    f"{name} is {value!r:.40}, but an answer is either learned (1) or not (0). "
                    f"--ignore_columns {name} learns all answers alike"
                )
        return marked_by

    def _open(self, raw: Mapping[Any, Any], kind: str) -> Cells:
        fields = {plain_name(str(key)): value for key, value in raw.items()}
        if len(fields) < len(raw):
            raise UserError(f"two of the keys {list(raw)[:20]} differ only in letter case or spaces")
        if ignored := self.ignored and self.ignored.intersection(fields):
            self.report.leave(kind, sorted(ignored))
            fields = {name: value for name, value in fields.items() if name not in ignored}
        return Cells(fields, kind, self.report)

    def _turn(self, raw: Any, number: int) -> Turn:
        if not isinstance(raw, dict):
            raise UserError(f"message {number} must have a role and content, but is {raw!r:.60}")
        if len(raw) == 2 and isinstance(raw.get("content"), str) and raw.get("role") in ("user", "assistant"):
            return Turn(raw["role"], raw["content"])  # nearly every turn, with nothing to account for
        with self._open(raw, "keys of turns") as cells:
            call = cells.take("function_call") if cells.filled(["function_call"]) else None
            calls = as_list(cells.take("tool_calls"), "tool_calls") or ([call] if call else [])
            if not (cells.find(ROLE_KEYS) and (cells.find(CONTENT_KEYS) or calls or cells.find(TRACE_KEYS))):
                raise UserError(f"message {number} needs a role and content, but has ({cells.listing()})")
            name = str(cells.take(*ROLE_KEYS))
            role = role_of(name)
            if not role:
                raise UserError(
                    f"message {number} has the role {name!r:.40}. Use system, user, assistant or tool"
                )
            if role == "assistant" and cells.left.get("channel") == "analysis" and not calls:
                role = ROLES[cells.take("channel")]
            content = cells.take(*CONTENT_KEYS)
            if role.startswith("tool"):  # as text, which every template can render
                turn = Turn("assistant" if role == "tool_call" else "user", tagged(role, content))
            else:
                turn = self.of_content(role, content, f"the content of message {number}")
            if calls:
                texts = [turn.content, *(tagged("tool_call", self._body(call)) for call in calls)]
                turn.content = "\n".join(filter(None, texts))
            turn.has_tools |= role.startswith("tool") or bool(calls)
            if turn.role == "assistant" and cells.left:
                self.take_trace(cells, turn)
                turn.marked_by = self.take_marks(cells) or turn.marked_by
        return turn

    def _body(self, call: Any) -> Any:
        if not (isinstance(call, dict) and "function" in call):
            return call
        with self._open(call, "keys of tool calls") as cells:
            return cells.take("function")

    def _add(self, turn: Turn, value: Any, what: str, depth: int) -> None:
        require(depth < MAX_PART_DEPTH, "the row is nested too deeply")
        if isinstance(value, list):
            for part in value:
                self._add(turn, part, what, depth + 1)
        elif isinstance(value, dict):
            with self._open(value, "keys of parts") as part:
                self._add_part(turn, part, what, depth)
        else:
            turn.content = join(turn.content, as_text(value, what))

    def _add_part(self, turn: Turn, part: Cells, what: str, depth: int) -> None:
        """A part says its kind in `type` or, as Gemini's do, by its key."""
        kind = plain_name(str(part.take("type", "content_type") or "")).replace(".", "_")
        is_trace = kind in _TRACE_PARTS or kind.startswith("reasoning") or part.left.get("thought") is True
        if tag := _TOOL_PARTS.get(kind or part.filled(_TOOL_PARTS) or ""):
            body = part.take(*_TOOL_PARTS) or {name: part.take(name) for name in list(part.left)}
            turn.content, turn.has_tools = join(turn.content, tagged(tag, body)), True
        elif (is_trace or part.filled(TRACE_KEYS)) and turn.role == "assistant":
            self.take_trace(part, turn, depth)
            text = Turn("assistant") if is_trace else turn
            self._add(text, part.take(*CONTENT_KEYS, "summary"), what, depth + 1)
            if is_trace:
                turn.trace = join(turn.trace, join(text.trace, text.content))
                part.left.pop("thought", None)
        elif kind in _TEXT_PARTS and (name := part.find((*CONTENT_KEYS, "refusal"))):
            # Parquet gives every part every key, so an image is a part whose text is null.
            is_other = not kind and part.left and part.fields[name] is None
            require(not is_other, f"{what} has a part with ({', '.join(part.left):.80}), which is not text")
            self._add(turn, part.take(name), what, depth + 1)
        else:
            found = f"of type {kind!r:.40}" if kind not in _TEXT_PARTS else f"with ({part.listing():.80})"
            raise UserError(f"{what} must be text or a number, but has a part {found}")
        if turn.role == "assistant":  # an answer is learned whole or not at all
            turn.marked_by = self.take_marks(part) or turn.marked_by


def role_of(name: str) -> str:
    """Empty for a name that is no role."""
    return ROLES.get(name.strip().lower()) or ROLES.get(plain_name(name), "")


def is_turns(value: Any) -> bool:
    """Whether a cell holds one turn or several, rather than text or its parts."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(plain_name(str(key)) in ROLE_KEYS for key in first)


def join(before: str, after: str) -> str:
    """Parts stand on lines of their own, unless they bring their own white space."""
    is_apart = is_blank(before[-1:]) or is_blank(after[:1])
    return before + after if is_apart else f"{before}\n{after}"


def tagged(tag: str, body: Any) -> str:
    return f"<{tag}>\n{as_json(body)}\n</{tag}>"


def _is_trace(value: Any) -> bool:
    if isinstance(value, dict):  # not an API's option, such as {"effort": "low"}
        return any(plain_name(str(key)) in (*CONTENT_KEYS, *TRACE_KEYS, "summary") for key in value)
    return isinstance(value, list) or (isinstance(value, str) and as_switch(value) is None)


def _weight_as_switch(value: Any) -> bool | None:
    with suppress(TypeError, ValueError, OverflowError):
        if float(value) <= 0 or float(value) == 1:
            return float(value) == 1
    return as_switch(value)
