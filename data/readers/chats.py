"""Read a row of chat data, in any of the usual shapes, as a list of turns.

A row that cannot be understood raises a UserError. The caller adds the file and line.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from rainbow_padding.data.readers import cells, markup
from rainbow_padding.data.readers.cells import as_json, as_list, as_text, first_object, is_blank, plain_name
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.report import COLUMNS, Cells, ReadReport
from rainbow_padding.data.readers.turns import (
    MARK_KEYS,
    TRACE_KEYS,
    Turn,
    TurnReader,
    has_chat_roles,
    is_turns,
)
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require

MAX_MESSAGES = 2000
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
_HEEDED = _OPTIONAL.union(PROMPT, RESPONSE, REJECTED)
"""These are all the columns that can change a chat."""
_PRINTED_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    given: Any
    """This is the prompt as the row has it: the user's text, or the cell that holds the turns."""
    verbatim: bool = False
    """The answer keeps its white space whatever the template does, as in d2."""

    @property
    def messages(self) -> list[dict[str, str]]:
        """Return the turns as a chat template takes them, with no reasoning traces."""
        return [{"role": turn.role, "content": turn.content} for turn in self.turns]

    @property
    def prompt(self) -> list[dict[str, str]]:
        """Return the messages without a final answer."""
        return self.messages[:-1] if _ends_with_answer(self.turns) else self.messages


class ChatReader:
    """This reads rows as chats, and enters in `report` all that it leaves out or has to choose."""

    def __init__(self, settings: DataSettings | None = None) -> None:
        """Without the `settings` of a training run, a row needs no answer."""
        self.trains = settings is not None
        self.settings = settings or DataSettings()
        self.report = ReadReport()
        ignored = frozenset(map(plain_name, self.settings.ignore_columns))
        self.turns = TurnReader(self.report, ignored, self.trains)
        named = map(plain_name, self.settings.named_columns)
        self.columns = frozenset([*MESSAGES, *PROMPT, *RESPONSE, *CONTEXT, *SYSTEM, "input_ids", *named])
        """A header, or an object that is a row, is recognised by these names."""

    def open(self, record: Record) -> Cells:
        """Begin a row, with its cells as they were before they were nested or printed, less the ignored ones."""
        self.turns.is_null_filled = record.format == "arrow"
        fields = dict(record.fields)
        for name in ("input", "body", "request"):  # OpenAI nests a request's `messages` and `tools`
            request = _parse_objects(fields[name], name) if name in fields else None
            if isinstance(request, dict) and any(is_turns(request.get(key)) for key in MESSAGES):
                del fields[name]
                for key, value in request.items():
                    is_free = is_blank(fields.get(plain_name(str(key))))
                    fields[plain_name(str(key)) if is_free else f"{name}.{key}"] = value
        for name, value in list(fields.items()):
            if name in self.turns.ignored:
                del fields[name]
                self.report.leave(COLUMNS, [name])
            elif name in _OPTIONAL and value in ("nan", "NaN", "<NA>"):
                fields[name] = None
                self.report.leave(f"the text {value}, taken for an empty cell, in", [name])
            elif name in CHOSEN or (record.format == "csv" and name in self.columns):
                # Elsewhere, and unless it holds turns or parts, an object in a cell is the user's text.
                parsed = _parse_objects(value, name)
                first = first_object(parsed)
                is_typed = isinstance(parsed, list) and first.get("type") in ("text", "thinking")
                fields[name] = parsed if is_typed or "parts" in first or has_chat_roles(parsed) else value
        return self.report.row(record, fields)

    def read(self, row: Cells) -> Conversation:
        """Read a chat, ShareGPT, Alpaca, Dolly, d2, a pair of prompt and response, or a preference."""
        column = row.filled(MESSAGES)
        if column and len(_HEEDED.intersection(row.left)) == 1 and not self.settings.named_columns:
            # A chat with nothing beside it is the usual row of a large corpus, and has nothing to reconcile.
            chat = Conversation(self.turns.read(row.take(column), column), row.fields[column])
        else:
            chat = self._reconcile(row)
        chat.turns = self._with_system_turn(markup.without_template(chat.turns, self.report), row)
        characters = sum(len(turn.content) + len(turn.trace) for turn in chat.turns)
        require(characters <= cells.MAX_ROW_CHARACTERS, cells.TOO_LARGE)
        require(len(chat.turns) <= MAX_MESSAGES, f"the chat is over the limit of {MAX_MESSAGES:,} messages")
        return chat

    def _reconcile(self, row: Cells) -> Conversation:
        is_preference = bool(row.find(REJECTED)) and not isinstance(row.fields.get("chosen"), bool)
        usual_responses = (*CHOSEN, *ANSWER) if is_preference else RESPONSE
        prompt_column = _named(row, self.settings.prompt_column, "prompt") or row.filled(PROMPT)
        response_column = _named(row, self.settings.response_column, "response") or row.find(usual_responses)
        verbatim = False
        if chat_column := self._chat_column(row, prompt_column):
            given = row.take(chat_column)
            turns = self._complete(self.turns.read(given, chat_column), row, prompt_column, response_column)
        elif not prompt_column and response_column and (turns := self._whole_exchange(row, response_column)):
            given = row.fields[response_column]
        else:
            prompt_column = prompt_column or row.find(PROMPT)
            if not prompt_column or (self.trains and not response_column):
                flags = "Name them with --prompt_column and --response_column, or --messages_column"
                fix = flags if self.trains else "A row needs prompt, messages or input_ids"
                missing = "response" if prompt_column else "prompt"
                raise UserError(f"there is no {missing} among the columns ({row.listing()}). {fix}")
            given = row.fields[prompt_column]
            verbatim = isinstance(given, str) and bool(markup.D2_HEADER.match(given.lstrip()))
            if verbatim:
                turns = markup.d2_turns(row.take(prompt_column), self.report)
            else:
                turns = self._question(row, prompt_column, response_column)
                given = turns[-1].content if turns and not is_turns(given) else given
            if not self.settings.prompt_column:
                self._warn_of_rivals(row, prompt_column, (*PROMPT, *CONTEXT), "prompt")
            if response_column:
                turns = self._with_answer(turns, row, response_column)
        if is_preference:  # any reasoning beside it may be the judge's
            self.report.leave(COLUMNS, [name for name in REJECTED if row.left.pop(name, None) is not None])
        elif row.left and (answers := [turn for turn in turns if turn.role == "assistant"]):
            self.turns.take_trace(row, answers[-1])
        return Conversation(turns, given, verbatim)

    def _chat_column(self, row: Cells, prompt_column: str | None) -> str | None:
        """Find the column of turns. A table that mixes shapes leaves the other shape's cells empty."""
        settings = self.settings
        if settings.messages_column or settings.prompt_column or (settings.response_column and prompt_column):
            return _named(row, settings.messages_column, "messages")
        if prompt_column:  # beside a prompt, `turns` may be a number and `contents` a text
            return row.filled(name for name in MESSAGES if _is_list(row.left.get(name)))
        if chat_column := row.filled(MESSAGES):
            return chat_column
        return None if row.find(PROMPT) or row.filled(CHOSEN) else row.find(MESSAGES)

    def _complete(
        self, chat: list[Turn], row: Cells, prompt_column: str | None, response_column: str | None
    ) -> list[Turn]:
        """Add the prompt and the answer that stand beside a chat, unless they only restate it."""
        if response_column not in row.left and not self.settings.response_column:
            response_column = None
        is_new_answer = response_column and not _restates(row.fields[response_column], chat[-1:])
        is_new_prompt = prompt_column and not _restates(row.left.get(prompt_column), chat)
        if prompt_column and is_new_prompt and not self.settings.messages_column:
            if all(turn.role != "user" for turn in chat):
                start = 1 if chat and chat[0].role == "system" else 0
                chat[start:start] = self._question(row, prompt_column, response_column)
            elif _ends_with_answer(chat) and is_new_answer and isinstance(row.left[prompt_column], str):
                chat += self._question(row, prompt_column, response_column)
                self.report.warn(f"{prompt_column} and {response_column} are read as the chat's next turns")
            else:
                self.report.warn(f"{prompt_column} is not used, since the row has a chat")
        if not response_column:
            return chat
        if not _ends_with_answer(chat):
            self.report.note(f"The answer to the chat is taken from {response_column}")
            return self._with_answer(chat, row, response_column)
        is_chosen = response_column in CHOSEN and row.find(REJECTED)
        if self.settings.response_column or is_chosen:
            replaced = self._with_answer(chat[:-1], row, response_column)
            if replaced and replaced[-1].content != chat[-1].content:
                self.report.note(f"The chat's last answer is replaced by {response_column}")
                return replaced
        elif is_new_answer and self.trains:
            rivals = f"The chat's last turn or {response_column} could be the response"
            self.report.warn(f"{rivals}. Using the turn; --response_column chooses")
        return chat

    def _question(self, row: Cells, column: str, response_column: str | None) -> list[Turn]:
        """Read a prompt: turns, or Alpaca's `history`, instruction and input."""
        if is_turns(row.fields[column]):
            return self.turns.read(row.take(column), column)
        context = [name for name in CONTEXT if name in row.left]
        if column == "instruction" and not self.settings.prompt_column:
            asked = row.filled(("question", "problem", "query"))
            if asked and not _overlap(row.fields[column], row.fields[asked]):
                self.report.note(f"The prompt is the instruction and then the {asked}")
                context.append(asked)
        beside = [name for name in context if name not in (column, response_column)]
        chats = [name for name in beside if has_chat_roles(row.left[name])]
        earlier = self._history(as_list(row.take("history"), "history"))
        texts = [self._turn("user", row, name).content for name in (column, *beside) if name not in chats]
        question = Turn("user", "\n\n".join(text for text in texts if text.strip()))
        for name in chats:
            self.report.warn(f"{name} holds turns, so it is read as the chat before {column}")
            earlier += self.turns.read(row.take(name), name)
        return earlier if chats and earlier[-1:] == [question] else [*earlier, question]

    def _history(self, history: list[Any]) -> list[Turn]:
        if is_turns(history):
            return self.turns.read(history, "history")
        turns = []
        for pair in history:
            is_pair = isinstance(pair, list | tuple) and len(pair) == 2
            require(is_pair, "history must hold turns, or [prompt, response] pairs")
            prompt, response = (as_text(text, "history") for text in pair)
            turns += [Turn("user", prompt), Turn("assistant", response)]
        return turns

    def _turn(self, role: str, row: Cells, column: str) -> Turn:
        value = row.fields[column]
        if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict):
            raise UserError(f"{column} must be one text, not several: {value!r:.60}")
        turn = self.turns.add_content(Turn(role), value, column)
        row.take(column)
        return turn

    def _with_answer(self, prompt: list[Turn], row: Cells, column: str) -> list[Turn]:
        value = row.fields[column]
        try:
            if is_turns(value):
                answer = self.turns.read(value, column)
            elif column in CHOSEN and markup.is_transcript(value):
                answer = markup.split_turns(value, markup.TRANSCRIPT_HEADER)
            else:
                answer = [self._turn("assistant", row, column)]
        except UserError:
            if self.trains:
                raise
            return prompt  # which is all that generating needs
        row.take(column)
        if self.trains and not self.settings.response_column:
            self._warn_of_rivals(row, column, RESPONSE, "response")
        if not _opens_with_user(answer):
            return prompt + answer
        # Preference data repeats the prompt at the start of its `chosen` chat.
        system = [turn for turn in prompt[:1] if turn.role == "system" and answer[0].role != "system"]
        is_restated = all(_restates(turn.content, system + answer) for turn in prompt)
        if not (is_restated or markup.is_transcript(value)):
            self.report.warn(f"{column} is a whole chat, so the other prompt in the row is not used")
        return system + answer

    def _whole_exchange(self, row: Cells, column: str) -> list[Turn]:
        """Read an answer that holds its prompt too, as a preference's may. Return no turns for any other."""
        value = row.fields[column]
        if is_turns(value) and not _opens_with_user(
            TurnReader(ReadReport(), trains=False).read(value, column)
        ):
            return []
        if is_turns(value) or (column in CHOSEN and markup.is_transcript(value)):
            return self._with_answer([], row, column)
        rejected = row.fields.get(row.filled(REJECTED) or "")
        if not (column in CHOSEN and isinstance(value, str) and isinstance(rejected, str)):
            return []
        shared = commonprefix([value, rejected])  # noqa: RUF071
        prompt = shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
        if not prompt:
            return []
        self.report.warn(f"There is no prompt, so the words that {column} shares with its rival serve as one")
        return [Turn("user", prompt.rstrip()), Turn("assistant", row.take(column).removeprefix(prompt))]

    def _with_system_turn(self, turns: list[Turn], row: Cells) -> list[Turn]:
        """Put a `system` column and the definitions in a `tools` column into the opening system turn."""
        has_system_turn = bool(turns) and turns[0].role == "system"
        if not (has_system_turn or row.filled((*SYSTEM, *TOOLS))):
            return turns
        system = turns.pop(0) if has_system_turn else Turn("system")
        parts = [system.content]
        for name in [name for name in SYSTEM if name in row.left]:
            if has_system_turn:
                if not _restates(row.left[name], [system]):
                    self.report.warn(f"{name} is not used, since the chat has a system turn of its own")
            elif is_turns(row.left[name]):  # Gemini's has a role, which means nothing
                parts += [turn.content for turn in self.turns.read(row.take(name), name)]
            else:
                parts.append(self._turn("system", row, name).content)
        if (tools := row.take(*TOOLS)) and not is_blank(tools) and as_json(tools).strip() != "[]":
            parts.append(self.turns.tool_text("tools", tools))
        system.content = "\n\n".join(filter(str.strip, parts))
        return [system, *turns] if system.content else turns

    def _warn_of_rivals(self, row: Cells, used: str, usual: tuple[str, ...], what: str) -> None:
        """Warn of other columns that could be the prompt, or the response."""
        names = [name for name in row.left if name in usual and row.left[name] != row.fields[used]]
        if rivals := [name for name in names if not isinstance(row.left[name], bool)]:
            fix = f"--{what}_column chooses" if self.trains else "join or rename them to ask something else"
            self.report.warn(f"{' or '.join([used, *rivals])} could be the {what}. Using {used}; {fix}")


def _parse_objects(value: Any, what: str) -> Any:
    """Return the objects that a cell spells, or else the cell."""
    if isinstance(value, str) and _PRINTED_OBJECT.match(value):
        with suppress(UserError):
            return cells.parse_cell(value, what)
    return value


def _named(row: Cells, name: str | None, flag: str) -> str | None:
    if name and plain_name(name) not in row.fields:
        raise UserError(f"--{flag}_column {name} is not one of the columns ({row.listing()})")
    return name and plain_name(name)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith("["))


def _restates(value: Any, turns: list[Turn]) -> bool:
    """Tell whether a cell's text is already in one of `turns`."""
    if isinstance(value, list):
        return all(_restates(item, turns) for item in value)
    if isinstance(value, dict):
        value = value.get("content", value.get("value", value))
    return any(as_json(value).strip() in turn.content for turn in turns)


def _overlap(first: Any, second: Any) -> bool:
    return as_json(first).strip() in as_json(second) or as_json(second).strip() in as_json(first)


def _opens_with_user(turns: list[Turn]) -> bool:
    return next((turn.role for turn in turns[:-1] if turn.role != "system"), None) == "user"


def _ends_with_answer(turns: list[Turn]) -> bool:
    return bool(turns) and turns[-1].role == "assistant"
