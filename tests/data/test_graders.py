"""Graders and rewards."""

import itertools
import os
import random
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from helpers import real_data
from rainbow_padding.data.tasks import countdown, equivalence, sudoku, verifier
from rainbow_padding.data.tasks.answers import last_box, skeleton
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings

EXAMPLES = {
    "gsm8k": ("How many?", "Add <<1+1=2>>2.\nThen go on.\n#### 43,500"),
    "math500": ("How much?", r"So it is $\boxed{\frac{1}{2}}$."),
    "countdown": ("", [[30, 100, 93], 23]),
    "sudoku": ("0234301221034320", "1234341221434321"),
    "running_sum": ("Sum mod 5: +3 +9 +4 +1", None),
}


def example(name, **flags):
    task = load_task(TaskSettings(task=name, **flags))
    return task, task.item(*EXAMPLES[name])


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize(
    ("name", "max_reward"),
    [("gsm8k", 4), ("math500", 3), ("countdown", 1), ("sudoku", 1), ("running_sum", 1)],
)
def test_the_worked_solution_is_right_and_earns_every_reward(name, max_reward, bare):
    task, item = example(name, bare_prompt=bare)
    prompt, answer = (turn["content"] for turn in task.solved_chat(item))
    assert task.grade(item, answer)["correct"]
    assert task.rewards(item, answer).keys() == task.rewards(item, "").keys()
    assert task.messages(item, training=False) == task.messages(item, training=True)
    assert task.prefill(training=True) == ""
    if bare:
        assert len(prompt) < 30
        assert task.prefill(training=False) == ""
    else:
        assert sum(task.rewards(item, answer).values()) == pytest.approx(max_reward)
        assert task.grade(item, answer.removeprefix(task.prefill(training=False)))["correct"]


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{43,500}", 43500),
        (r"\boxed{\$43{,}500.00}", 43500),
        (r"\boxed{1} or rather \boxed{2}", 2),
        ("\\boxed{\n7\n} \\boxed{...} \\boxed{}", 7),
        (r"\boxed{-\$10}", -10),
        (r"\boxed{3 + 4 = 7}", 7),
        (r"\boxed{\text{12 eggs in 3 days}}", 12),
        (r"\boxed{\frac{3}{4}}", 0.75),
        (r"\boxed{1/0}", None),
        ("<answer>From 2 to 10-3</answer>", 3),
        ("<answer>1</answer><answer>It is 5.", 5),
        ("So 3.\n#### 18", 18),
        ("18", 18),
        ("**$18**", 18),
        (r"So $\boxed 18$", 18),
        ("\\boxed{1}<answer>\\boxed{18\n</answer>", 18),
        (r"\boxed{-\mathbf{5}}", -5),
        (r"\boxed{\frac{\textbf{-1}}2}", -0.5),
        (r"\boxed{2\frac12}", 2.5),
        (r"\boxed{7\times10^{-20}}", 7e-20),
        ("<answer>25 cm^2</answer>", 25),
        (r"\boxed{\$5/hour}", 5),
        (r"\boxed{5^2}", None),
        (r"\boxed{\sqrt{5}}", None),
        (r"\boxed{5 + 2}", None),
        (r"\boxed{5 \text{ or } 6}", None),
        ("The canvas ran out at 18", None),
        ("So there are 13 jars. #### 13\n", 13),
        ("5+8=13 #### $1,300", 1300),
        ("#### 13\n\n#### Check\nIt holds.", 13),
        ("#### 13\n#### Step 2: 5 + 9 = 14", 13),
        ("#### 13 jars, since 5 and 8 were added", 13),
        ("#### 13. That settles it.", 13),
        ("#### **Final answer:** -13", -13),
        ("#### The answer is 2.5", 2.5),
        ("#### 5 + 8 = 13", 13),
        ("####13####", 13),
        ("#### 5 or 6", None),
        ("#### Step 1\nAdd.\n#### Step 2\nWe get 13.", None),
        ("#### 1. Add the jars\nSo.\n#### **2) Check**\nIt holds.", None),
        ("##### 2\nText", None),
        ("It is 5 + 8.\nA: 13", 13),
    ],
)
def test_gsm8k_answers(text, answer):
    task, item = example("gsm8k")
    assert task.grade(item, text)["extracted"] == answer


@pytest.mark.parametrize(
    ("gold", "close"),
    [
        ("18", "18.00000000000000000001"),
        ("9007199254740993", "9007199254740992"),
        ("0.1", "0.10000000000000001"),
    ],
)
def test_gsm8k_compares_exactly(gold, close):
    task, _ = example("gsm8k")
    assert [task.grade(task.item("?", gold), text)["correct"] for text in (gold, close)] == [True, False]


def test_gsm8k_rewards():
    task, item = example("gsm8k")
    perfect = {"correct": 2, "integer": 0.5, "strict_format": 0.5, "soft_format": 0.5, "tags": 0.5}
    text = skeleton("One line.\nAnother.", "43500")
    assert task.rewards(item, text) == task.rewards(item, text + "\n") == perfect
    assert task.rewards(item, text.replace("43500", "4.5")) == perfect | {"correct": 0, "integer": 0}
    assert task.rewards(item, text + "\n" + "x" * 50) == perfect | {"strict_format": 0, "tags": 0.4}
    assert task.rewards(item, text.replace("\n", "")) == perfect | {"strict_format": 0, "tags": 0}
    assert item.reasoning == "Add 2.\nThen go on."


def test_gsm8k_gold_is_read_whole_or_refused():
    task, _ = example("gsm8k")
    assert [task.item("?", gold).ground_truth for gold in ("#### -3", "$1,200", "1.2E+03")] == [
        -3,
        1200,
        1200,
    ]
    for gold in ("(3)", "3-", "#DIV/0!", "2,5", "NaN"):
        with pytest.raises(ValueError, match="not a number"):
            task.item("?", gold)


@pytest.mark.parametrize(
    ("answer", "gold", "equal"),
    [
        (r"\dfrac12", "1/2", True),
        ("0.75", r"\frac{3}{4}", True),
        ("x = 5", "5", True),
        ("90", r"90^\circ", True),
        ("10,080", r"10,\!080", True),
        ("58500", "58,500", True),
        ("5.4", r"5.4 \text{ cents}", True),
        (r"\left( 3, \frac\pi 2 \right)", r"(3,\frac{\pi}{2})", True),
        (r"\frac{1}{\sqrt2}", r"\frac{\sqrt{2}}{2}", True),
        ("1 + x^2", "x^{2}+1", True),
        (r"\frac{9}{5}", r"1\frac{4}{5}", True),
        ("Evelyn", r"\text{Evelyn}", True),
        (r"5\,\mathrm{m/s}", "5", True),
        ("5 cm", r"5\text{ centimeters}", True),
        (r"\text{12 apples}", "12", True),
        ("x + 2 m", "2m+x", True),
        (r"\angle ABC = 30^{\circ}", r"30\text{ degrees}", True),
        ("(x,y) = (1,2)", "(1,2)", True),
        (r"x=1 \text{ or } x=-2", "1,-2", True),
        (r"\{1,-2\}", "-2,1", True),
        (r"\text{East}", r"\text{east}", True),
        (r"2^\mathbf{10}", "1024", True),
        ("1 1/2", r"\frac32", True),
        ("2(0.5)", "1", True),
        ("1,234.50", "1234.5", True),
        ("3e-20", r"3\times10^{-20}", True),
        ("0.00000000000000000003", r"3\cdot 10^{-20}", True),
        (r"\frac{10^{40}}{\sqrt2}", r"5\sqrt{2}\cdot 10^{39}", True),
        (r"\cot(x)", r"\cot x", True),
        (r"x\geq 3", r"x\ge 3", True),
        ("1+2^n", "2^n+1", True),
        (r"\frac{\ln 3}{2}", r"\frac{1}{2}\ln 3", True),
        ("[-2,7]", r"-2\le x\le 7", True),
        (r"\csc^2(t)", r"\cot^2(t)+1", True),
        (r"y=-\frac{1}{3}x+\frac{5}{6}", "2x+6y-5=0", True),
        (r"\log_2 8", "3", True),
        (r"\binom{5}{2}", "10", True),
        (r"7! \times 2!", r"10,\!080", True),
        (r"x<1 \text{ or } x>2", r"x>2 \text{ or } x<1", True),
        (r"\emptyset", r"\{\}", True),
        (r"\tan x", r"\cot x", False),
        ("x>3", r"x\ge 3", False),
        ("y=2x+4", "2x-y+3=0", False),
        ("2^{5000}+1", "2^{5000}", False),
        (r"5 \text{ million}", "5", False),
        (r"5\text{ km}", r"5\text{ cm}", False),
        (r"5 \text{ or more}", "5", False),
        ("3 or 500", "3500", False),
        (r"2\mathrm{i}", "2", False),
        ("2ab", "2", False),
        (r"x \not= 5", "5", False),
        (r"x \notin [1,4]", "[1,4]", False),
        ("x = 2", "y = 2", False),
        ("0", "x(x+1)=0", False),
        ("1 1/2", r"\frac{11}{2}", False),
        (r"\boxed{1}\boxed{2}", "12", False),
        (r"\{1,2\}", "(1,2)", False),
        ("0.0", "10^{-20}", False),
        ("0.0000000000001", "0.0000000000002", False),
        ("0.3333333333333333", r"\frac13", False),
        ("1.4142135623730951", r"\sqrt2", False),
        ("(1,10^{-20})", "(1,10^{-21})", False),
        (r"\frac{x}{10^{20}}", r"\frac{x}{10^{21}}", False),
        (r"\frac{1}{99999999999999^{99}}", r"\frac{1}{99999999999998^{99}}", False),
        ("2e-1", "0.2", False),
        ("0.333333", r"\frac{1}{3}", False),
        ("(2,1)", "(1,2)", False),
        ("[1,2)", "(1,2)", False),
        ("3", "3, 5", False),
        ("52", "52_8", False),
        ("seat", r"\text{east}", False),
        ("-5", "5", False),
        ("2", r"2\pi", False),
    ],
)
def test_math_equivalence(answer, gold, equal):
    assert equivalence.is_equivalent(answer, gold) == equal


WRAPPERS = [
    r"\boxed{\boxed{@}}",
    "<answer>\n\\boxed{@\n</answer>",
    r"\boxed{\displaystyle \mathbf{@}}",
    r"\boxed{\text{$@$}}",
    r"\boxed{\textcolor{red}{\boldsymbol{@}}\quad}",
    r"\boxed{{\bf @}}",
    "<answer>**@**</answer>",
    r"<answer>The answer is \(@\).</answer>",
]


@pytest.mark.parametrize("wrapper", [*WRAPPERS, r"\boxed{\mathbf{v}_{1} = @}", r"\boxed{f(x) = @}"])
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("gsm8k", "43{,}500", "-43{,}500"),
        ("math500", r"\frac{1}{2}", r"\frac{1}{3}"),
        ("countdown", r"[30 + 93] - 100", "30 + 100 - 93"),
        ("sudoku", "1234341221434321", "1234341221434312"),
    ],
)
def test_a_wrapper_changes_no_verdict(name, right, wrong, wrapper):
    task, item = example(name)
    assert [task.grade(item, wrapper.replace("@", value))["correct"] for value in (right, wrong)] == [
        True,
        False,
    ]


def test_every_real_math_answer_is_itself_in_a_wrapper_and_not_with_another_digit():
    task = load_task(TaskSettings(task="math500", data_dir=real_data("math500").parent))
    for item, wrapper in zip(task.items("test"), itertools.cycle(WRAPPERS)):
        gold = item.ground_truth
        other = re.sub(r"\d", lambda digit: str(int(digit[0]) + 1), gold, count=1)
        assert task.grade(item, wrapper.replace("@", gold))["correct"], gold
        assert task.grade(item, wrapper.replace("@", other))["correct"] == (other == gold), gold


def test_math_boxes_and_format_reward():
    task, item = example("math500")
    assert last_box(r"\boxed{1} \boxed{\{a, \frac{1}{2}\}} \boxed{3") == r"\{a, \frac{1}{2}\}"
    texts = ["no", "<answer>1/2</answer>", r"<answer>\boxed{3}</answer>"]
    assert [list(task.rewards(item, text).values()) for text in texts] == [[0, 0.25], [2, 0.75], [0, 1]]


@pytest.mark.parametrize(
    ("text", "reward"),
    [
        ("<answer>\n30 + 93 - 100\n</answer>", 1),
        (r"\boxed{30 - \left(100 - 93\right) = 23}", 1),
        (r"\boxed{23 = -100 + 30 + 93}", 1),
        ("93+30-100", 1),
        (r"\boxed{\frac{30}{100} \times 93}", 0.1),
        (r"\boxed{x = 30 + 93 - 100}", 1),
        (r"\boxed{\frac{\frac{30}{100}}{93}}", 0.1),
        (r"\boxed{23}", 0.1),
        (r"\boxed{30 + 93 - 100 + 30 - 30}", 0.1),
        (r"\boxed{30 ** 93 - 100}", 0),
        (r"\boxed{30 // 93 - 100}", 0),
        (r"\boxed{30 (93 - 100)}", 0),
        (r"\boxed{30 / (93 - 93)}", 0),
        (r"\boxed{30.93 - 100}", 0),
        (r"\boxed{()}", 0),
        ("", 0),
    ],
)
def test_countdown_rewards(text, reward):
    task, item = example("countdown")
    assert sum(task.rewards(item, text).values()) == reward


def test_countdown_is_exact_and_every_generated_puzzle_has_a_solution():
    assert countdown.value_of("8 / (3 - 8 / 3)") == 24
    assert countdown.value_of("1 - 2 - 3 * 4 / 5 / 6") == Fraction(-7, 5)
    task, _ = example("countdown")
    for item in [*countdown.generate(50, "any"), task.item("", [[3, 3, 8, 8], 24])]:
        assert task.grade(item, task.solution(item))["correct"]


def test_sudoku_grids_against_the_rules():
    rows = [range(i, i + 4) for i in range(0, 16, 4)]
    boxes = [(i, i + 1, i + 4, i + 5) for i in (0, 2, 8, 10)]
    groups = [*rows, *zip(*rows, strict=True), *boxes]
    assert len(set(sudoku.all_grids())) == 288
    for grid, group in itertools.product(sudoku.all_grids(), groups):
        assert {grid[i] for i in group} == set("1234")


def test_sudoku_credits_every_solution_but_no_changed_given():
    task, _ = example("sudoku")
    item = task.item("0034341200434321", "1234341221434321")
    other = "2134341212434321"
    assert task.grade(item, other) == {
        "correct": True,
        "extracted": other,
        "correct_cells": 0,
        "empty_cells": 4,
    }
    assert task.rewards(item, other) == {"cells": 1}
    changed = task.grade(item, "<answer>\n1234\n3412\n2143\n4322\n</answer>")
    assert (changed["correct"], changed["correct_cells"]) == (False, 4)
    assert task.rewards(item, "<answer>12</answer>") == {"cells": 0.5}
    assert task.summarize([changed, task.grade(item, "")]) == {
        "accuracy": 0,
        "parsed": 0.5,
        "cell_accuracy": 0.5,
    }


def test_sudoku_reads_cells_and_not_labels():
    rows = ["1234", "3412", "2143", "4321"]
    labelled = "\n".join(f"Row {number}: {row}" for number, row in enumerate(rows, 1))
    table = r" \\ ".join(" & ".join(row) for row in rows)
    for text in (
        f"<answer>The 4x4 grid:\n{labelled}</answer>",
        rf"\boxed{{\begin{{matrix}}{table}\end{{matrix}}}}",
    ):
        assert sudoku.parse(text) == "".join(rows)


HOSTILE = {
    "tower": "9**9**9**9**9",
    "latex tower": "9^{9^{9^{9^{9}}}}",
    "chained powers": "9^9^9^9",
    "powers of powers": "((9^{99})^{99})^{99}",
    "exponent": "9e999999999",
    "factorial": "99999999!",
    "brackets": "(" * 100_000 + "7" + ")" * 100_000,
    "some brackets": "(" * 45 + "7x" + ")" * 45,
    "boxes": "\\boxed{" * 20_000,
    "fonts": "\\mathbf{" * 20_000,
    "names": "a(b)" * 70 + "!",
    "digits": "9" * 1_000_000,
    "spaces": " " * 300_000 + "x!",
    "expansion": "(a+b+c+d)^{99}",
    "root": "\\sqrt[999999999]{2}",
    "code": "print(23)",
    "hashes": "#### " * 100_000,
    "traces": "<think>" * 100_000,
}


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_text_is_wrong(kind, monkeypatch):
    monkeypatch.setattr(verifier, "CPU_SECONDS", 1)
    for name in EXAMPLES:
        task, item = example(name)
        for text in (HOSTILE[kind], f"<answer>\\boxed{{{HOSTILE[kind]}}}</answer>"):
            assert not task.grade(item, text)["correct"]
    task, item = example("countdown")
    assert sum(task.rewards(item, f"\\boxed{{{HOSTILE[kind]}}}").values()) == 0


def test_an_answer_past_the_time_limit_is_wrong_in_any_thread_and_the_next_is_graded(monkeypatch):
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as threads:
        patch.setattr(verifier, "CPU_SECONDS", 0.5)
        assert not threads.submit(verifier.verify, "9^{9^{9}}", "2").result(timeout=60)
    assert verifier.verify("1+17^n", "17^n+1")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")
def test_math_verify_runs_with_limited_memory():
    assert verifier.verify("1+19^n", "19^n+1")
    (worker,) = verifier._idle_workers[os.getpid()]
    assert resource.prlimit(worker.pid, resource.RLIMIT_AS) == (2**31, 2**31)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_thinking_trace_is_not_the_answer(name):
    task, item = example(name)
    right = task.solution(item)
    for text in (f"<think>{right}</think>I give up.", f"{right}</think>I give up.", f"<think>{right}"):
        assert not task.checked_grade(item, text)["correct"]
        assert task.rewards(item, text) == task.rewards(item, "I give up.")
    text = f"<think>\\boxed{{0}} answer 0 <answer>0</answer></think>\n\n{right}"
    assert task.checked_grade(item, text)["correct"]
    assert task.rewards(item, text) == task.rewards(item, right)


def test_a_users_reward_sees_the_thinking_trace():
    task, item = example("gsm8k")
    task.extra_rewards["length"] = lambda item, text: len(text)
    assert task.rewards(item, "<think>ab</think>7<|eot_id|>rest")["length"] == 18


def test_a_heading_earns_no_reward():
    task, _ = example("gsm8k")
    assert task.rewards(task.item("?", 2), "#### Step 1\nAdd.\n#### Step 2\nWe get 13.")["correct"] == 0


def test_no_text_makes_a_reward_raise():
    pieces = [*"0129 \n+-*/=(){}.,$^\0²٣", "\\boxed{", "\\frac", "<answer>", "</answer>", "answer ", "\\"]
    rng = random.Random(0)
    for name in ("gsm8k", "countdown", "sudoku", "running_sum"):
        task, item = example(name)
        for _ in range(500):
            text = "".join(rng.choices(pieces, k=rng.randint(0, 8)))
            assert min(task.rewards(item, rng.choice([text, f"\\boxed{{{text}}}"])).values()) >= 0


@pytest.mark.parametrize(
    ("name", "size"), [("gsm8k", 1319), ("math500", 500), ("countdown", 256), ("sudoku", 256)]
)
def test_real_test_sets_accept_their_own_solutions(name, size):
    task = load_task(TaskSettings(task=name, data_dir=real_data(name).parent))
    items = task.items("test")
    assert len(items) == size
    assert all(task.grade(item, task.solution(item))["correct"] for item in items)
