"""This Sudoku is 4x4. A grid is 16 digits, row by row, with 0 for a blank.

Departures from d2: a quarter of its test puzzles have several solutions, so the reward counts cells against
the nearest one, and `correct` accepts any. `cell_accuracy` is d2's own score, against the stored solution.
"""

import random
import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import combinations, permutations
from typing import Any, Literal

import numpy as np

from rainbow_padding.data.tasks.answers import ReasoningTask, answer_section, last_box, skeleton
from rainbow_padding.data.tasks.reading import read_items
from rainbow_padding.data.tasks.task import VALIDATION_SIZE, Grade, Item, stable_hash, without_thinking

CELLS = 16
BLANKS = 8
TEST_SIZE = 256
GENERATED_SIZE = 100_000
COLUMNS = [("puzzle", "question"), ("solution", "ground_truth", "answer")]
_GRID = re.compile(r"(?<![0-9])[0-9]{16}(?![0-9])")
_LABEL = re.compile(
    r"row ?[1-4](?![0-9])|^ ?[1-4][.:)] (?=[0-9]{4})|4 ?(?:x|\\times|\N{MULTIPLICATION SIGN}) ?4|16[- ]digit",
    re.I | re.M,
)


class Sudoku(ReasoningTask):
    name = "sudoku"
    gen_length = 128
    rules = (
        "Complete a 4x4 Sudoku. The grid is written as 16 digits, row after row, and 0 marks a blank. "
        "Keep the given digits, and fill the blanks so that every row, every column and every 2x2 box "
        "holds each of 1, 2, 3 and 4 once.\n\nWork step by step, and reply in this form:\n"
        + skeleton(answer="the 16 digits of the finished grid")
    )

    def read(self, split: Literal["train", "test"]) -> Iterable[Item]:
        if split == "train":
            items = read_items(self.settings, split, COLUMNS, self.item, "sudoku")
            return items or generate(GENERATED_SIZE, split)
        rows = self._test_rows
        if len(rows) <= TEST_SIZE:
            return rows
        # This is d2's choice of 256 among its 500 rows.
        return [rows[i] for i in np.random.RandomState(42).choice(len(rows), TEST_SIZE, replace=False)]

    def item(self, question: str, ground_truth: Any) -> Item:
        # A table may hold a grid as a number, without its leading zeros. With an exponent it may be rounded.
        puzzles = _GRID.findall(str(question).strip().removesuffix(".0").zfill(CELLS))
        solution = str(ground_truth).strip().removesuffix(".0")
        if not puzzles or solution not in solutions(puzzles[-1]):
            raise ValueError(
                f"{solution!r:.40} does not solve {question!r:.80} as a 4x4 Sudoku. "
                "Both are 16 digits, with 0 for a blank. In a spreadsheet, save them as text, which is not rounded"
            )
        return _item(puzzles[-1], solution)

    def bare_question(self, item: Item) -> str:
        return puzzle_of(item)

    def placeholders(self, item: Item) -> dict[str, str]:
        return super().placeholders(item) | {"puzzle": puzzle_of(item)}

    def key(self, item: Item) -> str:
        return puzzle_of(item)

    def solution(self, item: Item) -> str:
        grid: str = item.ground_truth
        if self.settings.bare_prompt:
            return grid
        puzzle = puzzle_of(item)
        rows = [f"Row {i // 4 + 1}: {puzzle[i : i + 4]} becomes {grid[i : i + 4]}." for i in (0, 4, 8, 12)]
        return skeleton("\n".join(rows), grid)

    def grade(self, item: Item, text: str) -> Grade:
        puzzle = puzzle_of(item)
        answer = parse(text)
        return {
            "correct": answer in solutions(puzzle),
            "extracted": answer,
            "correct_cells": _right_blanks(puzzle, answer, item.ground_truth),
            "empty_cells": puzzle.count("0"),
        }

    def reward_parts(self, item: Item, text: str) -> dict[str, float]:
        puzzle = puzzle_of(item)
        answer = parse(without_thinking(text))
        right = max(_right_blanks(puzzle, answer, grid) for grid in solutions(puzzle))
        return {"cells": right / max(puzzle.count("0"), 1)}

    def summarize(self, grades: Sequence[Grade]) -> dict[str, float]:
        right = sum(grade["correct_cells"] for grade in grades)
        blanks = sum(grade["empty_cells"] for grade in grades)
        return super().summarize(grades) | {"cell_accuracy": right / max(blanks, 1)}

    def test_keys(self) -> set[str]:
        """The generated test set stays out of training too, since a run may be scored without --data_dir."""
        return {puzzle_of(item) for item in (*self._test_rows, *generate(TEST_SIZE, "test"))}

    def hold_out(self, pool: list[Item]) -> tuple[list[Item], list[Item]]:
        if not self.settings.split_by_grid:
            return super().hold_out(pool)
        # The test set stays d2's. The grids that solve none of its puzzles are shared out five to one.
        tested = {grid for item in self.items("test") for grid in solutions(puzzle_of(item))}
        free = sorted(set(all_grids()) - tested, key=stable_hash)
        test = self.test_keys()

        def within(grids: set[str]) -> list[Item]:
            untested = (item for item in pool if item.ground_truth in grids and puzzle_of(item) not in test)
            return [item for item in untested if grids.issuperset(solutions(puzzle_of(item)))]

        cut = len(free) // 6
        return within(set(free[cut:])), within(set(free[:cut]))[:VALIDATION_SIZE]

    @cached_property
    def _test_rows(self) -> list[Item]:
        return read_items(self.settings, "test", COLUMNS, self.item, "sudoku") or generate(TEST_SIZE, "test")


def parse(text: str) -> str | None:
    """Return the digits in or after the answer section, cut or zero-filled to 16; else a boxed or the last grid."""
    for place in (answer_section(text) or "", *text.rsplit("</answer>", 1)[1:]):
        if grids := _GRID.findall(place):
            return str(grids[-1])
        if digits := _digits(place):
            return digits[:CELLS].ljust(CELLS, "0")
    places = [_digits(last_box(text) or ""), text, "".join(text.split())]
    return next((grids[-1] for grids in map(_GRID.findall, places) if grids), None)


def _digits(text: str) -> str:
    """Return the digits of cells, and not those of `Row 1` or `4x4`."""
    return re.sub("[^0-9]", "", _LABEL.sub("", text))


def puzzle_of(item: Item) -> str:
    return item.question[-CELLS:]


@cache
def all_grids() -> tuple[str, ...]:
    """Return the 288 finished grids."""
    rows = ["".join(row) for row in permutations("1234")]
    bands = [a + b for a in rows for b in rows if set(a[:2]) == set(b[2:])]
    grids = (top + bottom for top in bands for bottom in bands)
    return tuple(grid for grid in grids if all(len(set(grid[column::4])) == 4 for column in range(4)))


def solutions(puzzle: str) -> frozenset[str]:
    givens = [_grids_with(index, digit) for index, digit in enumerate(puzzle) if digit != "0"]
    return frozenset.intersection(*givens) if givens else frozenset(all_grids())


def generate(count: int, seed: str) -> list[Item]:
    """Draw distinct puzzles like d2's: a random grid with eight random blanks."""
    rng = random.Random(f"sudoku {seed}")
    # Read as a hexadecimal number, a grid has a cell in every four bits.
    masks = [sum(0xF << 4 * cell for cell in kept) for kept in combinations(range(CELLS), CELLS - BLANKS)]
    puzzles: dict[str, str] = {}
    while len(puzzles) < count:
        grid = rng.choice(all_grids())
        puzzles[f"{int(grid, 16) & rng.choice(masks):016x}"] = grid
    return [_item(puzzle, grid) for puzzle, grid in puzzles.items()]


@cache
def _grids_with(index: int, digit: str) -> frozenset[str]:
    return frozenset(grid for grid in all_grids() if grid[index] == digit)


def _item(puzzle: str, solution: str) -> Item:
    return Item(f"Sudoku puzzle: {puzzle}", solution)  # d2's scorer looks for these words


def _right_blanks(puzzle: str, answer: str | None, solution: str) -> int:
    return sum(given == "0" and a == b for given, a, b in zip(puzzle, answer or "", solution, strict=False))
