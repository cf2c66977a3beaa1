"""Turn chats into tokens and back. Training, generation and evaluation all get their prompts here.

Only a chat template may write a special token. Message text that spells one is marked with an escape
character before the template sees it, and the mark is taken out again when the string is tokenized.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from rainbow_padding.console import warn
from rainbow_padding.errors import UserError, in_brief, require
from rainbow_padding.files import digest
from rainbow_padding.models.spec import ModelSpec
from rainbow_padding.models.tokenizer import PLAIN_TEMPLATE, trained_vocabulary

Messages = Sequence[Mapping[str, str]]

MAX_CHARACTERS_PER_TOKEN = 128
"""Text with more characters than this for each slot it may fill is too long, and is not tokenized."""
WRITTEN_TRACE = re.compile(r"\s*<(think|thinking)>(?P<trace>.*?)</\1>\s*", re.DOTALL)

_ESCAPE = "\ufdd0"  # a Unicode noncharacter, set aside for a program's internal use
_ESCAPED = re.compile(f"{_ESCAPE}(.)", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class ChatEncoder:
    """This applies one model's chat template and tokenizer. `enable_thinking` overrides the run's setting."""

    def __init__(self, spec: ModelSpec, enable_thinking: bool | None = None) -> None:
        self.spec = spec
        self._tokenizer: Any = spec.tokenizer
        self._template = self._tokenizer.chat_template or PLAIN_TEMPLATE
        self._options = dict(spec.family.template_options)
        if enable_thinking is not None or spec.run.get("enable_thinking"):
            self._options["enable_thinking"] = enable_thinking is not False
        added = self._tokenizer.added_tokens_decoder
        reserved = {spec.tokens.mask, *spec.tokens.stops, *spec.tokens.free}
        self.special_ids = frozenset(reserved | {index for index, token in added.items() if token.special})
        self._special = {token.content: index for index, token in added.items() if index in self.special_ids}
        self._plain = _plain_tokenizer(self._tokenizer, self.special_ids)
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True))) or "(?!)"
        self._needs_escape = re.compile(f"(?={_ESCAPE}|{spellings})")
        self._marker = re.compile(f"{_ESCAPE}.|{spellings}", re.DOTALL)

    def prompt(self, messages: Messages, prefill: str = "") -> list[int]:
        """Encode the chat so far, then the assistant's header, then `prefill`."""
        return self.encode_rendered(self.render(messages, prefill))

    def prompts(self, chats: Sequence[Messages]) -> list[list[int]]:
        """Encode the prompts of many chats at once."""
        return self._encode_rendered(self._render(chats)) if chats else []

    def text(self, text: str) -> list[int]:
        """Encode plain text. No special token is added or recognised."""
        return self.texts([text])[0]

    def texts(self, texts: Iterable[str]) -> list[list[int]]:
        """Encode many plain texts at once."""
        # JSON can hold half of a surrogate pair, which is no character and which tokenizers refuse.
        whole = [text if text.isascii() else _SURROGATE.sub("\ufffd", text) for text in texts]
        return [encoding.ids for encoding in self._plain.encode_batch_fast(whole, add_special_tokens=False)]

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        """Return the text of `ids`, without special tokens, pads or rows that have no token."""
        kept = [token for token in map(int, ids) if keep_special or token not in self.special_ids]
        return str(self._plain.decode(kept, skip_special_tokens=False))

    def render(self, messages: Messages, prefill: str = "") -> str:
        """Write the prompt as one string, for callers that must pass one around. See `encode_rendered`."""
        return self._render([messages])[0] + self.escape(prefill)

    def encode_rendered(self, rendered: str) -> list[int]:
        """Tokenize what `render` returned. Text to be joined to it goes through `escape` first."""
        return self._encode_rendered([rendered])[0]

    def escape(self, text: str) -> str:
        """Mark `text` so that `encode_rendered` reads all of it as ordinary text."""
        return self._needs_escape.sub(_ESCAPE, text)

    def after_prompt(self, answer: str) -> str:
        """Fit an answer to a thinking model's prompt, so that the two hold one <think> block between them."""
        written = WRITTEN_TRACE.match(answer)
        if "<think>" not in self.header:
            needs_block = self._options.get("enable_thinking") and not written
            return f"<think>\n\n</think>\n\n{answer}" if needs_block else answer
        trace = written["trace"].strip() if written else ""
        rest = answer[written.end() :] if written else answer
        return rest if "</think>" in self.header else f"{trace}\n</think>\n\n{rest}"

    @cached_property
    def header(self) -> str:
        """Return what the template writes between the user's last words and the answer."""
        return self.render([{"role": "user", "content": "QUESTION"}]).rpartition("QUESTION")[2]

    @cached_property
    def trims(self) -> bool:
        """Tell whether the template strips the white space around an answer."""
        return " ANSWER " not in self._finished_chat(" ANSWER ")

    @cached_property
    def closing(self) -> list[int]:
        """Return the markers that the template writes after a final answer. LLaDA's include a stray header."""
        closing = self._finished_chat("ANSWER").rpartition("ANSWER")[2]
        return self.encode_rendered(closing) if closing.strip() else []

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that is equal for two models that have the same vocabulary and write the same prompt."""
        chat = [{"role": role, "content": " Sample 12.\n"} for role in ("user", "assistant", "user")]
        vocabulary = sorted(trained_vocabulary(self._tokenizer).items())
        try:
            return digest([vocabulary, self.prompt(chat)])
        except UserError:  # it takes single turns only, or wants a system turn
            return digest([vocabulary, self._template])

    def _finished_chat(self, answer: str) -> str:
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
        return self._render([chat], add_generation_prompt=False)[0]

    def _render(self, chats: Sequence[Messages], add_generation_prompt: bool = True) -> list[str]:
        require(all(chats), "A chat needs at least one message.")
        if any(chat[0]["role"] == "system" for chat in chats) and not self._takes_system_turn:
            chats = [_without_system_turn(chat) for chat in chats]
        return self._apply_template(chats, add_generation_prompt)

    @cached_property
    def _takes_system_turn(self) -> bool:
        """Tell whether the template takes a system turn. --chat_template may, where the family's does not."""
        try:
            if self.spec.family.lacks_system_turn:
                self._apply_template([[{"role": role, "content": "?"} for role in ("system", "user")]], True)
        except UserError:
            warn(f"The chat template of {self.spec.name} has no system turn. Its text opens the user's.")
            return False
        return True

    def _apply_template(self, chats: Sequence[Messages], add_generation_prompt: bool) -> list[str]:
        escaped = [
            [{key: self.escape(turn[key]) for key in ("role", "content")} for turn in chat] for chat in chats
        ]
        try:
            rendered: list[str] = self._tokenizer.apply_chat_template(
                escaped,
                chat_template=self._template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(
                f"The chat template refuses a chat: {in_brief(error)}\n"
                f"It is that of {self.spec.tokenizer_source.template_origin}, and --chat_template gives another."
            ) from None
        return rendered

    def _encode_rendered(self, rendered: Sequence[str]) -> list[list[int]]:
        rows = [self._split(text) for text in rendered]
        distinct = list({part for row in rows for part in row if isinstance(part, str)})
        ids = dict(zip(distinct, self.texts(distinct), strict=True))
        return [
            [i for part in row for i in (ids[part] if isinstance(part, str) else (part,))] for row in rows
        ]

    def _split(self, rendered: str) -> list[str | int]:
        """Split a rendered chat into ordinary texts and the ids of the special tokens between them."""
        parts: list[str | int] = []
        start = 0
        for match in self._marker.finditer(rendered):
            if match[0] in self._special:
                parts += _unescape(rendered[start : match.start()]), self._special[match[0]]
                start = match.end()
        return [*parts, _unescape(rendered[start:])]


def _without_system_turn(chat: Messages) -> Messages:
    if [message["role"] for message in chat[:2]] != ["system", "user"]:
        return chat
    return [{"role": "user", "content": f"{chat[0]['content']}\n\n{chat[1]['content']}"}, *chat[2:]]


def _unescape(text: str) -> str:
    return _ESCAPED.sub(r"\1", text) if _ESCAPE in text else text


def _plain_tokenizer(tokenizer: Any, special_ids: frozenset[int]) -> Tokenizer:
    """Copy the tokenizer, so that it never matches a special token, flagged as one or not."""
    layout = json.loads(tokenizer.backend_tokenizer.to_str())
    for token in layout["added_tokens"]:
        token["special"] = token["id"] in special_ids
    if layout["model"]["type"] == "Unigram":  # its own vocabulary holds them too, at the best score
        for index, entry in enumerate(layout["model"]["vocab"]):
            entry[1] = -1e9 if index in special_ids else entry[1]
    plain = Tokenizer.from_str(json.dumps(layout | {"truncation": None, "padding": None}))
    plain.encode_special_tokens = True
    return plain
