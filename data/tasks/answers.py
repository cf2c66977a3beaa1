"""d2's answer skeleton, and the pieces of an answer that several tasks look for. Every scan is linear."""

import re

REASONING_PREFILL = "<reasoning>"
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s{0,8}\{|\\.|[{}]", re.DOTALL)


def skeleton(reasoning: str = "...", answer: str = "...") -> str:
    return f"<reasoning>\n{reasoning}\n</reasoning>\n<answer>\n{answer}\n</answer>"


def answer_section(text: str) -> str | None:
    """The last answer section that is not blank. The end of the text also closes one."""
    sections = (part.partition("</answer>")[0].strip() for part in reversed(text.split("<answer>")[1:]))
    return next(filter(None, sections), None)


def last_box(text: str) -> str | None:
    """What the last closed \\boxed{} holds. One that is blank, or copies the prompt's dots, is passed over."""
    opened: list[int | None] = []
    last = None
    for match in _BOX_OR_BRACE.finditer(text):
        if match[0] == "}":
            if opened and (start := opened.pop()) is not None:
                is_blank = match.start() - start < 20 and not text[start : match.start()].strip(". \n")
                last = last if is_blank else slice(start, match.start())
        elif match[0] == "{":
            opened.append(None)
        elif len(match[0]) > 2:
            opened.append(match.end())
    return text[last].strip() if last else None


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
