"""Ask for d2's answer skeleton, and find the parts of an answer that several tasks read. Every scan is linear."""

import re
from collections.abc import Iterable
from functools import cached_property

from rainbow_padding.data.tasks.task import Item, Task

_BOX_OR_BRACE = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s{0,8}\{)|\\boxed (?P<bare>-?[0-9.]+)(?= ?(?:[$\n]|\\[)\]]|\Z))"
    r"|(?P<tag></?(?:answer|reasoning)>)|\\.|[{}]",
    re.DOTALL,
)
_STYLES = (
    r"boxed|fbox|framebox|[mh]box|text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|emph"
    r"|underline|operatorname|(?:textcolor|colorbox)\{[^{}]{0,20}\}"
)
_STYLE_OR_BRACE = re.compile(
    rf"(?P<style>\\(?:{_STYLES})\s{{0,8}}\{{|(?<![\w}}\]])\{{(?=\\(?:bf|it|rm|color)\b))|\\.|[{{}}]",
    re.DOTALL,
)
_TYPOGRAPHY = (
    (r"\\\\", "\0"),  # a matrix's row break, set aside so that it is not read as the start of a command
    (r"\\(?:left|right|[bB]igg?[lr]?|(?:display|text)style|[lL]arge|bf|it|rm|boxed)(?![a-zA-Z])", ""),
    (r"\\color\{[^{}]{0,20}\}|\\(?:begin|end)\{(?:equation|align)(?:\*|ed)?\}|</?(?:b|strong|code)>", ""),
    (r"(?<=[0-9])(?:,\\!\s?|\{,\}|\\,)(?=[0-9]{3}(?![0-9]))", ""),  # thousands
    (r"\\[!()\[\]]|\\?\$|```[a-z]*\n|`", ""),
    (r"\\[,;: ]|\\q?quad(?![a-z])|~", " "),
    (r"\s+", " "),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?([0-9a-zA-Z]|\\pi)", r"\\frac{\1}"),
    (r"(\\frac ?\{[^{}]*\}) ?(\w)", r"\1{\2}"),
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    ("[\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}]", r"\\times "),
    ("\0", r"\\\\"),
)
_LEAD_IN = re.compile(
    r"(?i)^[ *]*(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?answer(?: is)?:?(?:\*\*:?)?"
)
_EMPHASIS = re.compile(r"^(\*{1,3})([^*].*?)\1\.?$")


def skeleton(reasoning: str = "...", answer: str = "...") -> str:
    return f"<reasoning>\n{reasoning}\n</reasoning>\n<answer>\n{answer}\n</answer>"


class ReasoningTask(Task):
    """A task of d2's: the prompt is `rules` and then the question, and the answer has the skeleton's form."""

    evaluation_prefill = "<reasoning>"
    rules: str

    def instruction(self, item: Item, *, training: bool) -> str:
        return f"{self.rules}\n\n{item.question}"


class MathsTask(ReasoningTask):
    """A word problem's result goes in a box."""

    rules = (
        "You are an expert in mathematics. Solve the problem below step by step, and put the final result in "
        "\\boxed{}. Reply in this form:\n" + skeleton(answer="\\boxed{...}")
    )

    def solution(self, item: Item) -> str:
        box = f"\\boxed{{{str(item.ground_truth).removesuffix('.0')}}}"
        if self.settings.bare_prompt:
            return f"{item.reasoning}\n{box}".strip()
        return skeleton(item.reasoning, box)

    def key(self, item: Item) -> str:
        """A test question is the same problem inside the instructions that files such as verl's add to it."""
        key = super().key(item)
        wrapped = (test_key for test_key in self._wrappable_keys if f" {test_key} " in f" {key} ")
        return max(wrapped, key=len, default=key)

    @cached_property
    def _wrappable_keys(self) -> list[str]:
        return [Task.key(self, item) for item in self._test] if self.settings.train_data else []


def rewrite(text: str, rules: Iterable[tuple[str, str]]) -> str:
    """Apply each (pattern, replacement) in turn."""
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def answer_section(text: str) -> str | None:
    """Return the last answer section that is not blank. The end of the text also closes one."""
    sections = (part.partition("</answer>")[0].strip() for part in reversed(text.split("<answer>")[1:]))
    return next(filter(None, sections), None)


def last_box(text: str) -> str | None:
    """Return what the last \\boxed{} holds. A box that is blank, or copies the prompt's dots, is passed over.

    `</answer>` closes a box that lacks its brace. The end of the text does not, since it may have cut a number.
    """
    opened: list[int | None] = []
    last = None
    for match in _BOX_OR_BRACE.finditer(text):
        start = None
        if match["box"] or match[0] == "{":
            opened.append(match.end() if match["box"] else None)
        elif match["bare"]:
            last = slice(*match.span("bare"))
        elif match["tag"]:
            start = next(filter(None, reversed(opened)), None) if match[0] == "</answer>" else None
            opened.clear()
        elif match[0] == "}" and opened:
            start = opened.pop()
        if start and (match.start() - start >= 20 or text[start : match.start()].strip(". \n")):
            last = slice(start, match.start())
    return text[last].strip() if last else None


def unwrap(answer: str) -> str:
    """Remove what only changes an answer's look: boxes, fonts, spacing, $...$, Markdown, "The answer is"."""
    answer = rewrite(_without_styles(answer.replace("\0", "?")), _TYPOGRAPHY)
    answer = _LEAD_IN.sub("", _EMPHASIS.sub(r"\2", answer.strip()))
    return _EMPHASIS.sub(r"\2", answer.strip()).removesuffix(".").strip()


def _without_styles(latex: str) -> str:
    """`\\mathbf{x}` becomes `x`, at any depth. A brace that closes nothing goes too."""
    is_kept: list[bool] = []  # for each open brace

    def replace(match: re.Match[str]) -> str:
        before = latex[match.start() - 1 : match.start()]
        after = latex[match.end() : match.end() + 1]
        if match[0] == "}":
            if is_kept and is_kept.pop():
                return "}"
            return " " if after.isalpha() or after == "\\" else ""  # so that neighbours do not run together
        if match[0] == "{" or match["style"]:
            is_kept.append(not match["style"] or before in ("^", "_"))
            return "{" if is_kept[-1] else " " if before.isalpha() else ""
        return match[0]

    return _STYLE_OR_BRACE.sub(replace, latex)


def final_answer(text: str) -> str | None:
    """Return the last box, or else the answer section."""
    return last_box(text) or answer_section(text)
