"""The maze: what its description promises, its grader, and the model that ships for it."""

import json
import random
from itertools import islice, pairwise
from pathlib import Path
from statistics import correlation

import pytest

import rainbow_padding as rp
from helpers import read_jsonl
from rainbow_padding.data.tasks import maze
from rainbow_padding.data.tasks.settings import TaskSettings
from rainbow_padding.files import digest

TASK = maze.Maze(TaskSettings(task="maze"))
FORK = TASK.item("From a to d: a-b b-c b-d")


@pytest.mark.parametrize(
    ("text", "correct"),
    [
        ("a b d", True),
        (" a b c b d\n", True),
        ("a " + "b c " * 10 + "b d", True),
        ("a " + "b c " * 11 + "b d", False),
        ("a b c d", False),
        ("a b b d", False),
        ("b d", False),
        ("a b", False),
        ("a b d then", False),
        ("", False),
    ],
)
def test_a_walk_goes_through_doors_from_the_start_to_the_goal(text, correct):
    assert TASK.grade(FORK, text)["correct"] == correct


@pytest.mark.parametrize("question", ["From a to z: a-b", "Sum mod 5: +3", None])
def test_what_is_no_maze_is_refused(question):
    with pytest.raises(ValueError, match=r"no way|not a maze"):
        TASK.item(question)


def test_answers_vary_fourfold_and_the_prompt_does_not_show_it():
    items = TASK.items("test")
    lengths = [len(item.ground_truth.split()) for item in items]
    assert {*lengths} == {*range(3, 14)} and len({len(item.question) for item in items}) == 1
    assert len(rp.encode(rp.load("tiny_maze"), items[0].question, "")["input_ids"]) == 25
    assert all(TASK.grade(item, TASK.solution(item))["correct"] for item in items)
    assert all(
        len({*item.ground_truth.split()}) == length for item, length in zip(items, lengths, strict=True)
    )
    dead_ends = [[*map(len, maze.Map.of(item.question).neighbours().values())].count(1) for item in items]
    assert abs(correlation(dead_ends, lengths)) < 0.1


def test_the_test_prompts_are_fixed():
    assert digest([item.question for item in TASK.items("test")], 8) == "271e88f0"


def test_the_embedded_model_goes_through_doors():
    mazes = [*islice(maze.mazes(random.Random(0)), 16)]
    answers = rp.generate(
        rp.load("tiny_maze"), [puzzle.question for puzzle in mazes], gen_length=6, alg="left_to_right"
    )
    steps = [
        b in puzzle.neighbours()[a]
        for puzzle, answer in zip(mazes, answers, strict=True)
        for a, b in pairwise(answer.text.split())
    ]
    assert len(steps) > 50 and sum(steps) > 0.95 * len(steps)


def test_its_commands_take_the_maze_by_default(rainbow, monkeypatch):
    monkeypatch.setattr(maze, "TRAINING_SIZE", 100)
    assert "the maze task" in rainbow(
        "--model_type=tiny_maze", "--max_steps=1", "--eval_steps=0", "--output_dir=run"
    )
    rainbow("rl", "--lora_path=run", "--max_steps=1", "--group_size=2", "--eval_steps=0", "--output_dir=rl")
    assert read_jsonl("rl/metrics.jsonl")[0]["sample"]["question"].startswith("From ")
    rollouts = json.loads(Path("rl/run.json").read_text())["settings"]
    assert rollouts["steps"] == rollouts["gen_length"] == 32
    rainbow("sweep", "--lora_path=rl", "--limit=2", "--gen_lengths=4")
    assert json.loads(Path("results/sweep/sweep.json").read_text())["task"] == "maze"


def test_its_pretraining_writes_the_shipped_tokenizer(rainbow):
    rainbow("pretrain", "--task=maze", "--max_steps=2", "--output_dir=base")
    shipped = rp.load("tiny_maze").spec
    assert rp.load(model_path="base").spec.tokenizer.get_vocab() == shipped.tokenizer.get_vocab()


@pytest.mark.parametrize("command", ["sweep", "diagnose"])
def test_answers_to_different_tasks_are_not_compared(rainbow, command):
    assert "made for maze and running_sum" in rainbow(command, "--runs", "tiny_base", "tiny_maze", status=2)
