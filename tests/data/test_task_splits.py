"""Splits, sources and users' own tasks."""

import datasets
import pandas
import pytest

from helpers import read_jsonl, real_data, write_jsonl
from rainbow_padding.data.tasks import countdown, running_sum, sudoku
from rainbow_padding.data.tasks.registry import load_task
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.data.tasks.task import Item, Task
from rainbow_padding.errors import UserError

SPLITS = ("train", "validation", "test")
TASK_CODE = """
from rainbow_padding.data.tasks.task import Item, Task

class Reverse(Task):
    def read(self, split):
        return [Item(str(n), str(n)[::-1]) for n in range(100, 110 if split == "test" else 200)]

    def grade(self, item, text):
        return {"correct": text == item.ground_truth}

def short(item, text): return -len(text)
def nan(item, text): return float("nan")
def nothing(item, text): pass
def raises(item, text): return 1 / 0
def one_argument(text): return 0
"""


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(sudoku, "GENERATED_SIZE", 3000)
    monkeypatch.setattr(countdown, "GENERATED_SIZE", 3000)
    monkeypatch.setattr(running_sum, "TRAINING_SIZE", 3000)


@pytest.fixture
def task_file(tmp_path):
    (tmp_path / "mine.py").write_text(TASK_CODE)
    return str(tmp_path / "mine.py")


def task_of(name, **flags):
    return load_task(TaskSettings(task=name, **flags))


def assert_disjoint(sets):
    assert all(sets)
    assert len(set().union(*sets)) == sum(map(len, sets))


@pytest.mark.parametrize("name", ["sudoku", "countdown", "running_sum"])
def test_generated_splits_are_fixed_and_disjoint(name, capsys):
    task = task_of(name)
    assert_disjoint([{task.key(item) for item in task.items(split)} for split in SPLITS])
    assert task.items("validation") == task_of(name).items("validation")
    assert ("not d2's" in capsys.readouterr().err) == (name != "running_sum")


def test_test_puzzles_leave_generated_data_in_any_order_of_numbers(tmp_path):
    planted = countdown.generate(3000, "train")[:500]
    (tmp_path / "countdown").mkdir()
    rows = [{"nums": item.ground_truth[0][::-1], "target": item.ground_truth[1]} for item in planted]
    write_jsonl(tmp_path / "countdown" / "test.jsonl", rows)
    task = task_of("countdown", data_dir=tmp_path)
    kept = task.items("train") + task.items("validation")
    generated_test = {task.key(item) for item in countdown.generate(256, "test")}
    rest = countdown.generate(3000, "train")[500:]
    assert len(kept) == sum(task.key(item) not in generated_test for item in rest) > 2490
    assert not {item.question for item in kept} & {item.question for item in planted}


def test_sudoku_keeps_out_the_test_rows_that_d2_leaves_unused(tmp_path):
    planted = sudoku.generate(3000, "train")[:500]
    (tmp_path / "sudoku").mkdir()
    rows = "".join(f"{int(sudoku.puzzle_of(item))};{item.ground_truth}\n" for item in planted)
    (tmp_path / "sudoku" / "4x4_test.csv").write_text("Puzzle;Solution\n" + rows)
    task = task_of("sudoku", data_dir=tmp_path)
    assert len(task.items("test")) == 256
    assert not set(task.items("train") + task.items("validation")) & set(planted)


def test_split_by_grid_shares_no_solution():
    def grids(task, split):
        return {grid for item in task.items(split) for grid in sudoku.solutions(sudoku.puzzle_of(item))}

    usual = task_of("sudoku")
    by_grid = task_of("sudoku", split_by_grid=True)
    assert grids(usual, "test") <= grids(usual, "train")
    assert_disjoint([grids(by_grid, split) for split in SPLITS])
    assert by_grid.items("test") == usual.items("test")


def test_the_sudoku_test_set_is_d2s():
    task = task_of("sudoku", data_dir=real_data("sudoku").parent)
    rows = read_jsonl(real_data("generations/llada_sudoku.jsonl"))
    assert {task.item(row["question"], row["ground_truth"]) for row in rows} <= set(task.items("test"))


@pytest.mark.parametrize(("name", "rows"), [("gsm8k", 7473), ("math500", 1500)])
def test_real_training_sets(name, rows):
    task = task_of(name, data_dir=real_data(name).parent)
    assert_disjoint([{task.key(item) for item in task.items(split)} for split in SPLITS])
    assert rows - 2 <= len(task.items("train")) + len(task.items("validation")) <= rows


def test_the_hub(monkeypatch):
    requests = []

    def load_dataset(name, config, split):
        requests.append((name, config, split))
        numbers = range(5) if split == "test" else range(40)
        if "Countdown" in name:
            return datasets.Dataset.from_list([{"nums": [1] * (3 + n % 2), "target": n} for n in numbers])
        row = {"answer": "So.\n#### 1,000"} if "gsm" in name else {"solution": r"So $\boxed 2$."}
        return datasets.Dataset.from_list([{"question": f"Q{n}"} | row for n in numbers])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for name, truth in (("gsm8k", 1000), ("math500", "2")):
        assert {item.ground_truth for item in task_of(name).items("train")} == {truth}
    assert requests == [
        ("openai/gsm8k", "main", "train"),
        ("openai/gsm8k", "main", "test"),
        ("ankner/math-500", None, "train"),
        ("HuggingFaceH4/MATH-500", None, "test"),
    ]
    items = task_of("countdown", train_data="Jiayi-Pan/Countdown-Tasks-3to4").items("train")
    assert {len(item.ground_truth[0]) for item in items} == {3}


def test_bad_data_names_the_place(tmp_path):
    with pytest.raises(UserError, match=r"sudoku/test\.jsonl"):
        task_of("sudoku", data_dir=tmp_path).items("test")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"puzzle": "1" * 16, "solution": "1" * 16}])
    with pytest.raises(UserError, match=r"line 1: .* does not solve"):
        task_of("sudoku", train_data=str(rows)).items("train")
    with pytest.raises(UserError, match="needs a value for nums"):
        task_of("countdown", train_data=str(rows)).items("train")


@pytest.mark.parametrize(
    ("name", "table", "question", "truth"),
    [
        (
            "countdown",
            'nums,target\n"[30, 100.0, 93]",2.3E+01',
            "Numbers: [30, 100, 93]\nTarget: 23",
            [[30, 100, 93], 23],
        ),
        (
            "sudoku",
            "Puzzle,Solution\n234341221434320.0,1234341221434321.0",
            "Sudoku puzzle: 0234341221434320",
            "1234341221434321",
        ),
        ("math500", "problem,answer,solution\nHalf of 4?, ,So \\boxed{2}.", "Half of 4?", "2"),
    ],
)
def test_cells_as_a_spreadsheet_writes_them(tmp_path, name, table, question, truth):
    (tmp_path / "rows.csv").write_text(table)
    (item,) = task_of(name, train_data=str(tmp_path / "rows.csv")).read("train")
    assert (item.question, item.ground_truth) == (question, truth)


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("gsm8k", {"prompt": [{"role": "system", "content": "1 + 1?"}], "answer": 2}, "a user's turn"),
        ("gsm8k", {"prompt": "1 + 1?", "reward_model": {"style": "rule"}}, "needs a value for ground_truth"),
        ("gsm8k", {"question": " ", "answer": 2}, "needs a value for question"),
        ("math500", {"problem": "1 + 1?", "answer": float("nan")}, "needs a value for answer or solution"),
        ("math500", {"problem": "1 + 1?", "answer": ["2"]}, "must be text"),
        ("running_sum", {"prompt": [{"role": "user", "content": "Hello"}]}, "not a running sum"),
        ("countdown", {"nums": [1, 2], "target": 1.5}, "not whole numbers"),
        ("sudoku", {"puzzle": "2.34341E+14", "solution": "1234341221434321"}, "16 digits"),
    ],
)
def test_a_cell_that_would_be_misread_is_refused(tmp_path, name, row, cause):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row])
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        list(task_of(name, train_data=str(rows)).read("train"))


def test_own_task_and_rewards(task_file):
    task = task_of(task_file, extra_rewards=(f"{task_file}:short", "correct"))
    assert task.name == "mine"
    assert_disjoint([set(task.items(split)) for split in SPLITS])
    assert task.rewards(Item("12", "21"), "21") == {"correct": 1, "short": -2, "extra_correct": 1}


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("nan", "nan returned nan"),
        ("nothing", "nothing returned None"),
        ("raises", "raises raised ZeroDivisionError"),
        ("one_argument", "two arguments"),
        ("absent", "no function absent"),
        ("", "FILE.py:function"),
    ],
)
def test_bad_rewards(task_file, reward, message):
    with pytest.raises(UserError, match=message):
        task_of(task_file, extra_rewards=(f"{task_file}:{reward}",)).rewards(Item("1", "1"), "1")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1", "no subclass"),
        ("\nimport absent_module", "line 2 failed to load"),
        ("def (", "SyntaxError"),
        (TASK_CODE + "class Other(Reverse): pass", "Choose one"),
        (TASK_CODE.replace("def grade", "def judge"), "must define grade"),
    ],
    ids=range(5),
)
def test_bad_task_files(tmp_path, code, message):
    (tmp_path / "bad.py").write_text(code)
    with pytest.raises(UserError, match=message):
        task_of(str(tmp_path / "bad.py"))


def test_the_columns_that_a_task_leaves_are_named(tmp_path, capsys):
    (tmp_path / "mine.csv").write_text("problem,question,solution,level\n1 + 1?,Why?,\\boxed{2},easy\n")
    (item,) = task_of("math500", train_data=str(tmp_path / "mine.csv")).read("train")
    assert (item.question, item.ground_truth) == ("1 + 1?", "2")
    assert "columns question, level." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gsm8k", "math500"])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("layout", ["verl", "trl"])
def test_prompts_that_are_lists_of_turns(tmp_path, capsys, name, suffix, layout):
    rows = []
    for n in range(3):
        prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"{n} + 5?"}]
        gold = {"reward_model": {"style": "rule", "ground_truth": str(n + 5)}}
        rows.append({"prompt": prompt} | (gold if layout == "verl" else {"answer": str(n + 5)}))
    path = tmp_path / f"rows.{suffix}"
    table = pandas.DataFrame(rows)
    if suffix == "jsonl":
        write_jsonl(path, rows)
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    items = task_of(name, train_data=str(path)).read("train")
    assert [(item.question, float(item.ground_truth)) for item in items] == [
        (f"{n} + 5?", n + 5) for n in range(3)
    ]
    assert "last user turn" in capsys.readouterr().err


def test_a_test_question_inside_instructions_is_left_out_and_counted(tmp_path, capsys):
    (tmp_path / "gsm8k").mkdir()
    write_jsonl(tmp_path / "gsm8k" / "test.jsonl", [{"question": "What is 1 + 1?", "answer": 2}])
    rows = [{"prompt": f"Solve. What is 1 + {n}? End with ####.", "answer": n + 1} for n in range(20)]
    task = task_of("gsm8k", data_dir=tmp_path, train_data=str(write_jsonl(tmp_path / "rows.jsonl", rows)))
    golds = {item.ground_truth for item in task.items("train") + task.items("validation")}
    assert golds == set(range(1, 21)) - {2}
    assert "1 test item out" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["sudoku", "countdown"])
def test_no_scored_puzzle_was_trained_on_with_or_without_data_dir(tmp_path, name):
    def save(split, items):
        (tmp_path / name).mkdir(exist_ok=True)
        if name == "sudoku":
            rows = [{"puzzle": sudoku.puzzle_of(item), "solution": item.ground_truth} for item in items]
        else:
            rows = [{"nums": item.ground_truth[0], "target": item.ground_truth[1]} for item in items]
        write_jsonl(tmp_path / name / f"{split}.jsonl", rows)

    generated = task_of(name)
    seen = generated.items("train")[:5] + generated.items("validation")[:2]
    unseen = generated.items("test")[:3]
    save("test", seen + unseen)
    save("train", generated.items("test") + generated.items("train")[:100])
    from_files = task_of(name, data_dir=tmp_path)
    assert len(from_files.items("train") + from_files.items("validation")) == 95
    assert from_files.leave_out_of_test(generated) == 7
    assert from_files.items("test") == unseen


class PartialCredit(Task):
    def read(self, split):
        return []

    def grade(self, item, text):
        return {"correct": float(text)}


def test_a_fraction_counts_as_that_share_of_an_answer():
    task = PartialCredit(TaskSettings())
    grades = [task.checked_grade(Item("q", 0), text) for text in ("0.25", "0.25", "1", "0")]
    assert task.summarize(grades) == {"accuracy": 0.375}


@pytest.mark.parametrize("text", ["-0.1", "1.5", "nan"])
def test_a_grade_outside_0_to_1_is_refused(text):
    with pytest.raises(UserError, match="from 0 to 1"):
        PartialCredit(TaskSettings()).checked_grade(Item("q", 0), text)
