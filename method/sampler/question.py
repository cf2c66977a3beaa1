"""Find a prompt's question in its tokens, so that the live cache freezes only what comes before it."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import UserError

_ANSWER_CUE = re.compile(r"\n[A-Z][\w ]{0,20}:.{0,60}\Z")
"""A few-shot prompt ends with a line such as `Answer:`, which also starts each example's answer."""
_QUESTION_LABEL = re.compile(r"\n\n([A-Z][\w ]{0,20}:)")
"""Its question starts a paragraph with a label such as `Question:`, which the examples have too."""


class QuestionFinder:
    """Wherever the question's start is in doubt, the earlier place is taken."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self.encoder = encoder
        self.user_header: list[int] = []
        self.assistant_header = ""
        turns = [("user", "?"), ("assistant", "ANSWER"), ("user", "QUESTION")]
        with suppress(UserError):  # the template may take single turns only
            chat = encoder.render([{"role": role, "content": content} for role, content in turns])
            header, _, self.assistant_header = chat.rpartition("ANSWER")[2].partition("QUESTION")
            self.user_header = encoder.encode_rendered(header)
        if encoder.special_ids.isdisjoint(self.user_header):  # a question could quote a header of plain text
            self.user_header = []

    def question_length(self, prompt: Sequence[int]) -> int:
        """Count the tokens from the last user turn's start, or from the end of the last solved example in it."""
        header = self.user_header
        starts = [i for i in range(len(prompt)) if header and list(prompt[i : i + len(header)]) == header]
        turn = prompt[max(starts, default=0) :]
        text = self.encoder.decode(turn, keep_special=True)
        content = text.partition(self.assistant_header)[0] if self.assistant_header else text
        cue = _ANSWER_CUE.search(content.rstrip())
        if cue is None:
            return len(turn)
        last_answer = max(0, content.rfind(cue[0], 0, cue.start()))
        labels = _QUESTION_LABEL.finditer(content, last_answer, cue.start())
        start = next((label.start() for label in labels if label[1] in content[:last_answer]), None)
        if start is None:
            return len(turn)

        def characters(count: int) -> int:
            return len(self.encoder.decode(turn[len(turn) - count :], keep_special=True))

        return bisect_left(range(len(turn)), len(text) - start, key=characters)
