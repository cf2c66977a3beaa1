"""The shapes that a row of chat data comes in, all read into one: a list of turns.

A row that cannot be understood raises a UserError. The caller adds the file and line.
"""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rainbow_padding.data.readers.cells import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    as_json,
    as_list,
    as_text,
    is_blank,
    plain_name,
)
from rainbow_padding.data.readers.columns import (
    ANSWER_COLUMNS,
    CHOSEN_COLUMNS,
    CONTEXT_COLUMNS,
    HEEDED_COLUMNS,
    MESSAGES_COLUMNS,
    PROMPT_COLUMNS,
    REJECTED_COLUMNS,
    RESPONSE_COLUMNS,
    SYSTEM_COLUMNS,
    TOOLS_COLUMNS,
    has_chat_roles,
    known_columns,
    tidy,
)
from rainbow_padding.data.readers.files import Record
from rainbow_padding.data.readers.report import COLUMNS, Cells, ReadReport
from rainbow_padding.data.readers.turns import (
    MAX_MESSAGES,
    ROLES,
    TOO_MANY_MESSAGES,
    Turn,
    TurnReader,
    is_turns,
    tagged,
)
from rainbow_padding.data.settings import DataSettings
from rainbow_padding.errors import UserError, require

D2_HEADER = re.compile(r"<role>(SYSTEM|HUMAN|ASSISTANT)</role>")
_D2_END = "<|role_end|>"
_TRANSCRIPT_HEADER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: list[Turn]
    given: Any = None
    """The prompt as the row has it: the user's text, or the cell that holds the turns."""
    marked_by: str | None = None
    """The column that says not to learn this row."""
    verbatim: bool = False
    """The answer keeps its white space whatever the template does, as in d2."""

    @property
    def messages(self) -> list[dict[str, str]]:
        """As a prompt has them: with no reasoning traces."""
        return [{"role": turn.role, "content": turn.content} for turn in self.turns]


class ChatReader:
    """Reads rows as chats, and enters in `report` all that it leaves out or has to choose."""

    def __init__(self, settings: DataSettings, report: ReadReport, *, trains: bool = True) -> None:
        self.settings, self.report, self.trains = settings, report, trains
        self.turns = TurnReader(report, frozenset(map(plain_name, settings.ignore_columns)), trains)
        self._known = known_columns(settings)

    def open(self, record: Record) -> Cells:
        return self.report.row(record, tidy(record, self._known, self.turns.ignored, self.report))

    def read(self, row: Cells) -> Conversation:
        """Read a chat, ShareGPT, Alpaca, Dolly, d2, a pair of prompt and response, or a preference."""
        heeded = HEEDED_COLUMNS.intersection(row.left)
        column = (
            row.filled(MESSAGES_COLUMNS) if len(heeded) == 1 and not self.settings.names_columns else None
        )
        if column:
            # A chat with nothing beside it is the usual row of a large corpus, and has nothing to reconcile.
            given = row.take(column)
            turns = self.turns.turns(given, column)
            has_system = bool(turns) and turns[0].role == "system"
            return Conversation(
                _within_limits(self._with_system_turn(turns, row) if has_system else turns), given
            )
        return self._reconcile(row)

    def _reconcile(self, row: Cells) -> Conversation:
        settings = self.settings
        asked = _named(row, settings.prompt_column, "prompt") or row.filled(PROMPT_COLUMNS)
        is_preference = bool(row.find(REJECTED_COLUMNS)) and not isinstance(row.fields.get("chosen"), bool)
        usual = (*CHOSEN_COLUMNS, *ANSWER_COLUMNS) if is_preference else RESPONSE_COLUMNS
        answered = _named(row, settings.response_column, "response") or row.find(usual)
        verbatim = False
        if column := self._chat_column(row, asked):
            given = row.take(column)
            turns = self._complete(self.turns.turns(given, column), row, asked, answered)
        elif not asked and answered in row.left and self._holds_prompt(row, str(answered)):
            given = row.fields[answered]
            turns = self._implicit_prompt(row, str(answered))
        else:
            asked = asked or row.find(PROMPT_COLUMNS)
            if not asked or (self.trains and not answered):
                raise UserError(self._no_such_column(row, "response" if asked else "prompt"))
            given = row.fields[asked]
            verbatim = isinstance(given, str) and bool(D2_HEADER.match(given.lstrip()))
            turns = self._d2_markup(row.take(asked)) if verbatim else self._question(row, asked, answered)
            if turns and not (verbatim or is_turns(given)):
                given = turns[-1].content
            if not settings.prompt_column:
                self._doubt_rivals(row, asked, (*PROMPT_COLUMNS, *CONTEXT_COLUMNS), "prompt")
            if answered:
                turns = self._with_answer(turns, row, answered)
                if verbatim and turns:
                    turns[-1].content = turns[-1].content.removesuffix(_D2_END)

        turns = self._with_system_turn(turns, row)
        last = next((turn for turn in reversed(turns) if turn.role == "assistant"), None)
        if last and row.left and not is_preference:  # beside a preference, the reasoning may be the judge's
            self.turns.take_trace(row, last)
        rejected = [name for name in REJECTED_COLUMNS if is_preference and name in row.left]
        self.report.leave(COLUMNS, [name for name in rejected if row.left.pop(name) is not None])
        marked_by = self.turns.take_marks(row) if self.trains else None
        return Conversation(_within_limits(turns), given, marked_by, verbatim)

    def _chat_column(self, row: Cells, asked: str | None) -> str | None:
        """A table that mixes shapes leaves the other shape's cells empty."""
        settings = self.settings
        if settings.messages_column or settings.prompt_column or (settings.response_column and asked):
            return _named(row, settings.messages_column, "messages")
        if asked:  # beside a prompt, `turns` may be a number and `contents` a text
            return row.filled(name for name in MESSAGES_COLUMNS if _is_listed(row.left.get(name)))
        is_other_shape = row.find(PROMPT_COLUMNS) or row.filled(CHOSEN_COLUMNS)
        return row.filled(MESSAGES_COLUMNS) if is_other_shape else row.find(MESSAGES_COLUMNS)

    def _complete(self, chat: list[Turn], row: Cells, asked: str | None, answered: str | None) -> list[Turn]:
        """Add the prompt and the answer that stand beside a chat, unless they only restate it."""
        if answered not in row.left and not self.settings.response_column:
            answered = None
        is_closed = bool(chat) and chat[-1].role == "assistant"
        is_new_answer = bool(answered) and not (is_closed and _restates(row.fields[str(answered)], chat[-1:]))
        if asked and not self.settings.messages_column and not _restates(row.left[asked], chat):
            if all(turn.role != "user" for turn in chat):
                start = int(bool(chat) and chat[0].role == "system")
                chat[start:start] = self._question(row, asked, answered)
                is_closed = chat[-1].role == "assistant"
            elif is_closed and is_new_answer and isinstance(row.left[asked], str):
                chat, is_closed = chat + self._question(row, asked, answered), False
                self.report.warn(f"{asked} and {answered} are read as the next turns of the chat beside them")
            else:
                self.report.warn(f"{asked} is not used, since the row has a chat")
        if not answered:
            return chat
        if not is_closed:
            self.report.note(f"The answer to the chat is taken from {answered}")
            return self._with_answer(chat, row, answered)
        is_chosen = answered in CHOSEN_COLUMNS and row.find(REJECTED_COLUMNS)
        if self.settings.response_column or is_chosen:
            replaced = self._with_answer(chat[:-1], row, answered)
            if replaced and replaced[-1].content != chat[-1].content:
                self.report.note(f"The chat's last answer is replaced by {answered}")
                return replaced
        elif is_new_answer and self.trains:
            self.report.warn(
                f"The chat's last turn or {answered} could be the response. Using the turn; "
                "--response_column chooses"
            )
        return chat

    def _question(self, row: Cells, asked: str, answered: str | None) -> list[Turn]:
        """Turns, or Alpaca's `history`, instruction and input."""
        if is_turns(row.fields[asked]):
            return self.turns.turns(row.take(asked), asked)
        beside = [name for name in CONTEXT_COLUMNS if name in row.left and name not in (asked, answered)]
        chats, earlier = [name for name in beside if has_chat_roles(row.left[name])], self._history(row)
        texts = [self._content("user", row, name).content for name in (asked, *beside) if name not in chats]
        question = Turn("user", "\n\n".join(text for text in texts if text.strip()))
        for name in chats:
            self.report.warn(f"{name} holds turns, so it is read as the chat before {asked}")
            earlier += self.turns.turns(row.take(name), name)
        return earlier if chats and earlier[-1:] == [question] else [*earlier, question]

    def _history(self, row: Cells) -> list[Turn]:
        history = as_list(row.take("history"), "history")
        if is_turns(history):
            return self.turns.turns(history, "history")
        require(
            all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history),
            "history must hold turns, or [prompt, response] pairs",
        )
        roles = ("user", "assistant")
        return [
            Turn(role, as_text(text, "history"))
            for pair in history
            for role, text in zip(roles, pair, strict=True)
        ]

    def _content(self, role: str, row: Cells, name: str) -> Turn:
        value = row.fields[name]
        if isinstance(value, list) and len(value) > 1 and not isinstance(value[0], dict):
            raise UserError(f"{name} must be one text, not several: {value!r:.60}")
        turn = self.turns.of_content(role, value, name)
        row.take(name)
        return turn

    def _with_answer(self, prompt: list[Turn], row: Cells, answered: str) -> list[Turn]:
        value = row.fields[answered]
        try:
            if is_turns(value):
                answer = self.turns.turns(value, answered)
            elif answered in CHOSEN_COLUMNS and _is_transcript(value):
                answer = _transcript(value)
            else:
                answer = [self._content("assistant", row, answered)]
        except UserError:
            if self.trains:
                raise
            return prompt  # which is all that generating needs
        row.take(answered)
        if self.trains and not self.settings.response_column:
            self._doubt_rivals(row, answered, RESPONSE_COLUMNS, "response")
        if not _opens_with_user(answer):
            return prompt + answer
        # Preference data repeats the prompt at the start of its `chosen` chat.
        system = [turn for turn in prompt[:1] if turn.role == "system" and answer[0].role != "system"]
        if not all(_restates(turn.content, system + answer) for turn in prompt) and not _is_transcript(value):
            self.report.warn(f"{answered} is a whole chat, so the other prompt in the row is not used")
        return system + answer

    def _holds_prompt(self, row: Cells, answered: str) -> bool:
        value = row.fields[answered]
        if is_turns(value):
            return _opens_with_user(
                TurnReader(ReadReport(), trains=False).turns(value, answered)
            )  # only a look
        return answered in CHOSEN_COLUMNS and (_is_transcript(value) or bool(_shared_opening(row, answered)))

    def _implicit_prompt(self, row: Cells, answered: str) -> list[Turn]:
        """A preference with no prompt of its own: `chosen` is the whole exchange."""
        if is_turns(row.fields[answered]) or _is_transcript(row.fields[answered]):
            return self._with_answer([], row, answered)
        prompt = _shared_opening(row, answered)
        self.report.warn(
            f"There is no prompt, so the words that {answered} shares with its rival serve as one"
        )
        return [Turn("user", prompt.rstrip()), Turn("assistant", row.take(answered).removeprefix(prompt))]

    def _d2_markup(self, prompt: str) -> list[Turn]:
        """d2's prompts come rendered for LLaDA 2.0."""
        pieces = D2_HEADER.split(prompt)[1:]
        texts = [text.partition(_D2_END)[0] for text in pieces[1::2]]
        turns = [Turn(ROLES[role.lower()], text) for role, text in zip(pieces[::2], texts, strict=True)]
        if "SYSTEM" in pieces[::2]:
            self.report.note("The system turn of d2's markup is left out, as in d2")
        return [turn for turn in turns if turn.role != "system" and turn.content.strip()]

    def _with_system_turn(self, turns: list[Turn], row: Cells) -> list[Turn]:
        """Put a `system` column and the definitions in a `tools` column into the opening system turn."""
        names = [name for name in SYSTEM_COLUMNS if name in row.left]
        if turns and turns[0].role == "system":
            for name in names:
                if not _restates(row.left[name], turns[:1]):
                    self.report.warn(f"{name} is not used, since the chat has a system turn of its own")
            opening, turns = turns[0], turns[1:]
            parts = [opening.content]
        else:
            opening = Turn("system")
            parts = [self._system_text(row, name) for name in names]
        if (tools := row.take(*TOOLS_COLUMNS)) and not is_blank(tools) and as_json(tools).strip() != "[]":
            parts.append(tagged("tools", tools))
        opening.content = "\n\n".join(part for part in parts if part.strip())
        return [opening, *turns] if opening.content else turns

    def _system_text(self, row: Cells, name: str) -> str:
        if is_turns(row.left[name]):  # Gemini's has a role, which means nothing
            return "\n\n".join(turn.content for turn in self.turns.turns(row.take(name), name))
        return self._content("system", row, name).content

    def _doubt_rivals(self, row: Cells, used: str, usual: tuple[str, ...], what: str) -> None:
        """Warn of other columns that could be the prompt, or the response."""
        names = [name for name in row.left if name in usual and row.left[name] != row.fields[used]]
        if rivals := [name for name in names if not isinstance(row.left[name], bool)]:
            fix = f"--{what}_column chooses" if self.trains else "join or rename them to ask something else"
            self.report.warn(f"{' or '.join([used, *rivals])} could be the {what}. Using {used}; {fix}")

    def _no_such_column(self, row: Cells, what: str) -> str:
        flags = "Name them with --prompt_column and --response_column, or --messages_column"
        fix = flags if self.trains else "A row needs prompt, messages or input_ids"
        return f"there is no {what} among the columns ({row.listing()}). {fix}"


def _named(row: Cells, name: str | None, flag: str) -> str | None:
    if name and plain_name(name) not in row.fields:
        raise UserError(f"--{flag}_column {name} is not one of the columns ({row.listing()})")
    return name and plain_name(name)


def _within_limits(turns: list[Turn]) -> list[Turn]:
    require(len(turns) <= MAX_MESSAGES, TOO_MANY_MESSAGES)
    require(sum(len(turn.content) + len(turn.trace) for turn in turns) <= MAX_ROW_CHARACTERS, TOO_LARGE)
    return turns


def _is_listed(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith("["))


def _restates(value: Any, turns: list[Turn]) -> bool:
    """Whether a cell's text is already in one of `turns`."""
    if isinstance(value, list):
        return all(_restates(item, turns) for item in value)
    if isinstance(value, dict):
        value = value.get("content", value.get("value", value))
    return any(as_json(value).strip() in turn.content for turn in turns)


def _opens_with_user(turns: list[Turn]) -> bool:
    return next((turn.role for turn in turns[:-1] if turn.role != "system"), None) == "user"


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def _transcript(text: str) -> list[Turn]:
    """Anthropic's preference data has `Human:` and `Assistant:` after blank lines."""
    pieces = _TRANSCRIPT_HEADER.split(text)[1:]
    return [Turn(ROLES[role.lower()], said) for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def _shared_opening(row: Cells, chosen: str) -> str:
    """The whole words with which the chosen and the rejected text both begin."""
    good, bad = row.fields[chosen], row.fields.get(row.filled(REJECTED_COLUMNS) or "")
    if not (isinstance(good, str) and isinstance(bad, str)):
        return ""
    shared = "".join(
        one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(good, bad, strict=False))
    )
    return shared[: max(shared.rfind(" "), shared.rfind("\n")) + 1]
