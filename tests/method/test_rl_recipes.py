"""The recipes of `rl`, against the papers' and the releases' own settings."""

import pytest

from rainbow_padding.flags import flatten, parse
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.models.settings import D2_STAGE_2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--recipe gsm8k", ("gsm8k", 8, 12, 96, 0.9, 3e-6, 12_000, "llada_instruct")),
        (
            "--recipe math500 --method diffu-grpo",
            ("math500", 16, 12, 96, 0.9, 3e-6, 12_240, "llada_instruct"),
        ),
        ("--recipe sudoku-n32 --group_size 4", ("sudoku", 32, 8, 64, 0.3, 3e-6, 2_880, "llada_instruct")),
        ("--recipe any-order-gsm8k", ("gsm8k", 8, 2, 128, 0.9, 1e-6, 2_280, D2_STAGE_2)),
        ("--task gsm8k --model_path m --any_order", ("gsm8k", 8, 2, 128, 0.9, 1e-6, 2_280, "m")),
        (
            "--task countdown --model_type dream_base --epochs 1",
            ("countdown", 16, 8, 96, 0.9, 3e-6, None, "dream_base"),
        ),
    ],
)
def test_recipes_follow_the_papers_table(arguments, expected):
    got = flatten(parse(RLSettings, arguments.split(), "rainbow"))
    names = (
        "task",
        "segments",
        "inner_iterations",
        "rows_per_step",
        "temperature",
        "learning_rate",
        "max_steps",
    )
    assert (*(got[name] for name in names), got["model_type"] or got["model_path"]) == expected


@pytest.mark.parametrize(
    "arguments", ["--recipe any-order-gsm8k --model_path copy", f"--task gsm8k --model_path {D2_STAGE_2}"]
)
def test_d2s_any_order_model_needs_no_flag(arguments):
    got = parse(RLSettings, arguments.split(), "rainbow")
    assert got.rollouts.any_order and got.rollouts.group_size == 8


@pytest.mark.parametrize(
    ("recipe", "row", "last_steps"),
    [
        ("gsm8k", (8, 12, 6, 0.9, 3e-6), (12_000, 26_160)),
        ("math500", (16, 12, 6, 0.9, 3e-6), (5_160, 12_240)),
        ("countdown", (16, 8, 6, 0.9, 3e-6), (5_520, 23_760)),
        ("sudoku", (16, 8, 6, 0.3, 3e-6), (5_400, 23_040)),
        ("sudoku-n2", (2, 8, 6, 0.3, 3e-6), (18_720, 23_040)),
        ("sudoku-n64", (64, 8, 6, 0.3, 3e-6), (1_560, 23_040)),
        ("any-order-gsm8k", (None, 2, 8, 0.9, 1e-6), (2_280, 2_400)),
    ],
)
def test_recipes_are_the_rows_of_d2s_table(recipe, row, last_steps):
    flags, baseline = (
        flatten(parse(RLSettings, [f"--recipe={recipe}", *more], "rl"))
        for more in ([], ["--method=diffu-grpo"])
    )
    names = ("inner_iterations", "group_size", "temperature", "learning_rate")
    assert (None if flags["any_order"] else flags["segments"], *map(flags.get, names)) == row
    assert (flags["max_steps"], baseline["max_steps"]) == last_steps
    assert flags["task"] in recipe and flags["rows_per_step"] == 16 * flags["group_size"]
    shared = ("lora_rank", "lora_alpha", "kl_weight", "clip_range", "max_grad_norm", "adam_betas")
    assert [*map(flags.get, shared)] == [128, 64, 0.04, 0.5, 0.2, [0.9, 0.99]]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--recipe gsm8k --method mask-aware", (32, 12, 4, 64, 0.9, 3e-4, 0, 0.1)),
        ("--recipe sudoku-n4 --method mask-aware", (4, 12, 4, 64, 0.9, 3e-4, 0, 0.1)),
        ("--recipe gsm8k --method espo", (8, 8, 6, 96, 1, 0.2, 1e-3, 0.01)),
        ("--task math500 --model_type dream_instruct --method espo", (16, 8, 16, 256, 1, 0.2, 1e-3, 0.01)),
        ("--recipe countdown --method espo", (16, 8, 6, 96, 1, 0, 3e-3, 0.01)),
        ("--recipe sudoku --method espo", (16, 8, 6, 96, 1, 0.2, 1e-2, 0.01)),
        ("--task flags.py --model_path m --method espo --group_size 2", (8, 8, 2, 32, 1, 0.2, 1e-3, 0.01)),
        ("--recipe gsm8k --task math500 --method espo", (8, 8, 16, 256, 1, 0.2, 1e-3, 0.01)),
        ("--recipe justgrpo", (256, 1, 16, 1024, 1, 0.5, 0, 0.1)),
    ],
)
def test_later_methods_have_their_own_releases_settings(arguments, expected):
    got = flatten(parse(RLSettings, arguments.split(), "rl"))
    names = "segments inner_iterations group_size rows_per_step temperature clip_range kl_weight weight_decay"
    assert (*map(got.get, names.split()),) == expected
