"""Read chats that are written as one text: transcripts, and prompts that already carry a chat template."""

import re
from typing import Any

from rainbow_padding.data.readers.report import ReadReport
from rainbow_padding.data.readers.turns import Turn, role_of

D2_HEADER = re.compile(r"<role>(SYSTEM|HUMAN|ASSISTANT)</role>")
TRANSCRIPT_HEADER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_HEADER = re.compile(  # ChatML, Llama 3 and LLaDA, Gemma, Phi and DeepSeek (with full-width bars), Mistral
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<[|\uff5c]|\[(?=/?INST\]))"
    r"((?i:system|user|assistant|model)|/?INST)(?:\n|\Z|<\|end_header_id\|>\n*|[|\uff5c]>\n?|\] ?)"
)
_FIRST_HEADER = re.compile(rf"\s*(?:<[^<>\s]+>\s*)??{_HEADER.pattern}")  # a start token may come before it
_END = (
    r"<\|(?:im_end|eo[tm]_id|endoftext|end_of_text|end|role_end)\|>|<\uff5cend▁of▁sentence\uff5c>"
    r"|<end_of_turn>|<eos>|</s>|\[SEP\]"
)
_ENDING = re.compile(rf"(?:(?:{_END})\s*)+(?:{_HEADER.pattern}\s*)?\Z")  # LLaDA adds a stray header
_LONGEST_ENDING = 200


def is_transcript(value: Any) -> bool:
    """Recognise Anthropic's preference data, which has `Human:` and `Assistant:` after blank lines."""
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def split_turns(text: str, header: re.Pattern[str]) -> list[Turn]:
    """Split a text into turns, without their end markers. The one group of `header` is a role."""
    pieces = header.split(text)[1:]
    roles = (role_of(name) or ("user" if name == "INST" else "assistant") for name in pieces[::2])
    return [Turn(role, without_ending(piece)) for role, piece in zip(roles, pieces[1::2], strict=True)]


def d2_turns(prompt: str, report: ReadReport) -> list[Turn]:
    """Read one of d2's prompts, which come rendered for LLaDA 2.0."""
    turns = split_turns(prompt, D2_HEADER)
    if any(turn.role == "system" for turn in turns):
        report.note("The system turn of d2's markup is left out, as in d2")
    return [turn for turn in turns if turn.role != "system" and turn.content.strip()]


def without_template(turns: list[Turn], report: ReadReport) -> list[Turn]:
    """Take a template off the user's turns, and end markers off the answers. A marker in mid-text stays text."""
    plain: list[Turn] = []
    is_open = False  # a rendered prompt has begun the assistant's turn
    for turn in turns:
        text = turn.content
        is_rendered = turn.role == "user" and _FIRST_HEADER.match(text)
        if is_rendered and (without_ending(text) != text or len(_HEADER.findall(text)) > 1):
            report.note("A chat template that the prompt already carries is taken off")
            plain += split_turns(text, _HEADER)
            is_open = plain[-1].role == "assistant"
            continue
        if turn.role == "assistant":
            if (answer := without_ending(text)) != text:
                report.note("An end marker after the answer is taken off")
            turn.content = plain.pop().content + answer if is_open else answer
        is_open = False
        plain.append(turn)
    return plain


def without_ending(text: str) -> str:
    if not text.rstrip().endswith((">", "]")):
        return text
    ending = _ENDING.search(text, max(0, len(text) - _LONGEST_ENDING))
    is_html = ending and ending[0].startswith("</s>") and "<s>" in text[: ending.start()]
    return text[: ending.start()] if ending and not is_html else text
