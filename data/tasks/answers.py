"""d2's answer skeleton, and the pieces of an answer that several tasks look for. Every scan is linear."""

import re

REASONING_PREFILL = "<reasoning>"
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
_TYPOGRAPHY = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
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
]
_LEAD_IN = re.compile(
    r"^[ *]*(?:(?:so|thus|therefore),? )?(?:the )?(?:final )?answer(?: is)?:?(?:\*\*:?)?", re.I
)
_EMPHASIS = re.compile(r"(\*{1,3})([^*].*?)\1\.?")


def skeleton(reasoning: str = "...", answer: str = "...") -> str:
    return f"<reasoning>\n{reasoning}\n</reasoning>\n<answer>\n{answer}\n</answer>"


def answer_section(text: str) -> str | None:
    """The last answer section that is not blank. The end of the text also closes one."""
    sections = (part.partition("</answer>")[0].strip() for part in reversed(text.split("<answer>")[1:]))
    return next(filter(None, sections), None)


def last_box(text: str) -> str | None:
    """What the last \\boxed{} holds. One that is blank, or copies the prompt's dots, is passed over.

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
    """An answer without what only changes its look: boxes, fonts, spacing, $...$, Markdown, "The answer is"."""
    answer = _without_styles(answer.replace("\0", "?"))
    for pattern, replacement in _TYPOGRAPHY:
        answer = pattern.sub(replacement, answer)
    answer = _LEAD_IN.sub("", _without_emphasis(answer.strip()))
    return _without_emphasis(answer.strip()).removesuffix(".").strip()


def _without_emphasis(answer: str) -> str:
    match = _EMPHASIS.fullmatch(answer)
    return match[2] if match else answer


def _without_styles(latex: str) -> str:
    """`\\mathbf{x}` becomes `x`, at any depth. A brace that closes nothing goes too."""
    is_kept: list[bool] = []  # for each open brace

    def replace(match: re.Match[str]) -> str:
        before, after = latex[match.start() - 1 : match.start()], latex[match.end() : match.end() + 1]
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
    """The last box, or else the answer section."""
    return last_box(text) or answer_section(text)


def maths_instruction(question: str) -> str:
    form = skeleton(answer="\\boxed{...}")
    return (
        "You are an expert in mathematics. Solve the problem below step by step, "
        f"and put the final result in \\boxed{{}}. Reply in this form:\n{form}\n\n{question}"
    )


def boxed_solution(reasoning: str, result: str, *, bare: bool) -> str:
    """A worked answer, in the form that `maths_instruction` asks for unless the prompt is `bare`."""
    box = f"\\boxed{{{result}}}"
    return f"{reasoning}\n{box}".strip() if bare else skeleton(reasoning, box)
