"""Countdown asks to reach a target with + - * / and every given number once.

Departures from d2: an answer is parsed and computed in exact fractions, never run; powers and floor division
are not allowed; it may stand in a box or in the answer section; and the 0.1 for an attempt needs an expression.
"""

import ast
import json
import operator
import random
import re
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import permutations
from typing import Any, Literal

from rainbow_padding.console import say
from rainbow_padding.data.tasks.answers import ReasoningTask, final_answer, rewrite, skeleton, unwrap
from rainbow_padding.data.tasks.reading import read_items
from rainbow_padding.data.tasks.task import Grade, Item
from rainbow_padding.errors import UserError

Term = tuple[Fraction, str]
LARGEST = 100
TEST_SIZE = 256
GENERATED_SIZE = 50_000
MAX_EXPRESSION_LENGTH = 120
COLUMNS = [("nums", "numbers", "input"), ("target", "output")]
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_NAME_OR_VALUE = re.compile(r"\\?[a-zA-Z ]*(?:_\w|_?\(\w\))?|-?[0-9]+")
_SPELLINGS = (
    (r"\\times|\\cdot|\\ast|(?<=[0-9)]) ?x(?= ?[0-9(])", "*"),
    (r"\\div|\N{DIVISION SIGN}", "/"),
    (r"\\frac ?\{((?:[^{}]|\{[^{}]*\})*)\} ?\{((?:[^{}]|\{[^{}]*\})*)\}", r"((\1)/(\2))"),
    (r"\\frac ?\{([^{}]*)\} ?\{([^{}]*)\}", r"((\1)/(\2))"),  # those inside the others
    (r"\\?\{|\[", "("),
    (r"\\?\}|\]", ")"),
    (r"\s+", " "),
)


class Countdown(ReasoningTask):
    name = "countdown"
    gen_length = 128
    rules = (
        "Write an arithmetic expression that equals the target. Use each of the numbers exactly once, and only "
        "+, -, *, / and brackets. Give the expression alone, with no equals sign: for the numbers [2, 7, 3] and "
        "the target 15, it would be \\boxed{(7 - 2) * 3}.\n\nWork step by step, and reply in this form:\n"
        + skeleton(answer="\\boxed{...}")
    )

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        items = read_items(self.settings, split, COLUMNS, lambda *cells: self.item("", cells), "countdown")
        if split == "test":
            return items or generate(TEST_SIZE, split)
        sizes = {len(item.ground_truth[0]) for item in self.items("test")}
        kept = [item for item in items if len(item.ground_truth[0]) in sizes] or items
        if len(kept) < len(items):
            say(f"Keeping the {len(kept):,} of {len(items):,} puzzles that are as long as the test set's.")
        return kept or generate(GENERATED_SIZE, split)

    def item(self, question: str, ground_truth: Any) -> Item:
        try:
            numbers, target = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
            listed = re.findall(r"[^\s,;\[\]()]+", numbers) if isinstance(numbers, str) else numbers
            if len(listed) < 2:
                raise ValueError
            return _item([_whole(number) for number in listed], _whole(target))
        except (TypeError, ValueError):
            example = "such as [[30, 100, 93], 23]"
            raise ValueError(f"{ground_truth!r:.60} is not whole numbers and a target, {example}") from None

    def bare_question(self, item: Item) -> str:
        numbers, target = item.ground_truth
        return f"{' '.join(map(str, numbers))} = {target}"

    def placeholders(self, item: Item) -> dict[str, str]:
        numbers, target = item.ground_truth
        return super().placeholders(item) | {"numbers": str(numbers), "target": str(target)}

    def key(self, item: Item) -> str:
        numbers, target = item.ground_truth
        return f"{sorted(numbers)} {target}"

    def test_keys(self) -> set[str]:
        """The generated test set stays out of training too, since a run may be scored without --data_dir."""
        return super().test_keys() | {self.key(item) for item in generate(TEST_SIZE, "test")}

    def solution(self, item: Item) -> str:
        numbers, target = item.ground_truth
        terms = [(Fraction(number), str(number)) for number in numbers]
        for expression, steps in _solutions(terms, target, []):
            box = f"\\boxed{{{expression}}}"
            return expression if self.settings.bare_prompt else skeleton("\n".join(steps), box)
        raise UserError(f"The numbers {numbers} cannot make {target}. Take this puzzle out of the data.")

    def grade(self, item: Item, text: str) -> Grade:
        numbers, target = item.ground_truth
        expression = parse(text)
        if expression is None:
            return {"correct": False, "extracted": None}
        used = sorted(map(int, re.findall("[0-9]+", expression)))
        is_correct = used == sorted(numbers) and value_of(expression) == target
        return {"correct": is_correct, "extracted": expression}

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        grade = self.checked_grade(item, text)
        return {"correct": 0.9 * grade["correct"], "expression": 0.1 * (grade["extracted"] is not None)}


def parse(text: str) -> str | None:
    """Return the answer if it is an expression with a value. Of `name = expression = value`, keep the middle."""
    answer = final_answer(text) or text.strip()
    if len(answer) > 4 * MAX_EXPRESSION_LENGTH:  # room for its wrappers
        return None
    sides = [side.strip() for side in rewrite(unwrap(answer), _SPELLINGS).split("=")]
    expression = next((side for side in sides if not _NAME_OR_VALUE.fullmatch(side)), sides[-1])
    return expression if value_of(expression) is not None else None


def value_of(expression: str) -> Fraction | None:
    """Compute whole numbers with + - * / and brackets. Return None for anything else, or a division by zero."""
    if len(expression) > MAX_EXPRESSION_LENGTH or not re.fullmatch(r"[-+*/() 0-9]+", expression):
        return None
    try:
        return _compute(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        return None


def generate(count: int, seed: str) -> list[Item]:
    """Draw distinct puzzles like d2's: three numbers and a target, all from 1 to 100."""
    rng = random.Random(f"countdown {seed}")
    puzzles: dict[tuple[int, ...], Item] = {}
    while len(puzzles) < count:
        a, b, c = rng.choices(range(1, LARGEST + 1), k=3)
        results: set[int] = set()
        for x, y, z in ((a, b, c), (a, c, b), (b, c, a)):
            results.update(*(_whole_results(first, z) for first in _whole_results(x, y)))
        if targets := sorted(result for result in results if 1 <= result <= LARGEST):
            target = rng.choice(targets)
            puzzles[(*sorted([a, b, c]), target)] = _item([a, b, c], target)
    return list(puzzles.values())


def _whole_results(a: int, b: int) -> tuple[int, ...]:
    small, large = (a, b) if a < b else (b, a)
    results = (a + b, large - small, a * b)
    return (*results, large // small) if small and large % small == 0 else results


def _solutions(terms: list[Term], target: int, steps: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each expression of all the `terms` that equals the target, with its steps."""
    if len(terms) == 1 and terms[0][0] == target:
        yield terms[0][1][1:-1], steps
    for sign, apply in zip("+-*/", _OPERATORS.values(), strict=True):
        for (i, (a, left)), (j, (b, right)) in permutations(enumerate(terms), 2):
            is_needless = (sign in "+*" and i > j) or (sign == "-" and a < b and target >= 0)
            if not is_needless and (b or sign != "/"):
                rest = [term for k, term in enumerate(terms) if k not in (i, j)]
                result = apply(a, b)
                step = f"{left} {sign} {right}"
                yield from _solutions([(result, f"({step})"), *rest], target, [*steps, f"{step} = {result}"])


def _compute(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.UnaryOp(op=sign, operand=operand):
            return -_compute(operand) if isinstance(sign, ast.USub) else _compute(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_compute(left), _compute(right))
    raise SyntaxError


def _whole(number: Any) -> int:
    """Read a whole number, also from a spreadsheet's 23.0 or 2.3E+01."""
    text = str(number)
    return int(float(text)) if re.search("[.eE]", text) and float(text).is_integer() else int(text)


def _item(numbers: list[int], target: int) -> Item:
    return Item(f"Numbers: {numbers}\nTarget: {target}", [numbers, target])
