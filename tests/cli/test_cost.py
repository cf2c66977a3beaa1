"""The work that is announced, and the time left, on a clock that the test moves."""

import re
from types import SimpleNamespace

import pytest

from helpers import LLADA, load, write_jsonl
from rainbow_padding import console, cost
from rainbow_padding.cost import Shortcuts, Work, metered, planned, skip
from rainbow_padding.method.sampler.cost import decoding_work
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings

SHORTCUTS = Shortcuts(["--one"], ["--other"])


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (console, cost):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_log_has_the_time_left_of_a_stage_and_of_the_whole_before_any_answer(clock, capsys):
    stage = Work(8, 8_192, 10**7)
    with planned(stage + stage + stage + stage, SHORTCUTS):
        skip(stage)
        for _ in range(2):
            with metered("Stage", 8, stage) as advance:
                clock.now += 60
                advance(0, under_way=0.8)
                clock.now += 540
    assert capsys.readouterr().err.splitlines() == [
        "Work: 32 answers, in at most 32,768 forward passes over 40.0 million tokens.",
        "  Sooner, with the same results: --one.",
        "  Sooner, with other results: --other.",
        "Stage 0/8 about 9.0 minutes left, all decoding ends in about 29 minutes",
        "Stage 0/8 about 9.0 minutes left, all decoding ends in about 19 minutes",
    ]


def test_steps_before_a_resume_do_not_count_as_speed(clock, capsys):
    with console.progress("Training", 1000, done=900) as advance:
        clock.now += 3600
        advance(10, "loss 1")
    assert capsys.readouterr().err == "Training 910/1000 about 9.0 hours left, loss 1\n"


def test_a_small_job_says_nothing(capsys):
    with planned(Work(1, 128, 20_000), SHORTCUTS), metered("Stage", 1, Work(1, 128, 20_000)) as advance:
        advance()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    "flags",
    [{}, {"steps": 5, "cfg_scale": 1}, {"steps": 2, "block_length": 3}, {"steps": 20, "block_length": 5}],
)
def test_the_work_is_that_of_a_full_trace(flags):
    sampler = Sampler(load(LLADA), SamplerSettings(gen_length=12, full_trace=True, **flags))
    answers = sampler([[5, 6, 7], [8]])
    passes, tokens = (
        sum(getattr(answer, n) for answer in answers) for n in ("forward_passes", "tokens_processed")
    )
    assert decoding_work(sampler.settings, [3, 1]) == Work(2, passes, tokens)


@pytest.mark.parametrize(
    ("line", "first_line"),
    [
        ("generate --prompt=Hi", "Generating 0/1 about 3.0 minutes left"),
        (
            "eval-tasks --limit=2 --steps=4",
            "tiny_base, running_sum test, canvas 4 0/2 about 3.0 minutes left",
        ),
    ],
)
def test_one_pass_of_four_tells_the_time_left(line, first_line, rainbow, clock, monkeypatch):
    step = Sampler._step

    def slow_step(*arguments):
        clock.now += 60
        return step(*arguments)

    monkeypatch.setattr(Sampler, "_step", slow_step)
    assert first_line in rainbow(*line.split(), "--gen_length=4")


@pytest.mark.parametrize("command", ["sft", "any-order-sft"])
def test_training_announces_the_steps_that_are_left(command, rainbow, monkeypatch, tmp_path):
    monkeypatch.setattr(cost, "QUIET_BELOW_TOKENS", 0)
    data = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "Hi", "response": "Hello"}])
    flags = f"--model_path={LLADA}", f"--data={data}", "--output_dir=run"
    tokens = int(
        re.search(r"Tokens, about\D+(\d+)", rainbow(command, *flags, "--max_steps=1", "--dry_run"))[1]
    )
    assert f"1 step of training on about {tokens} tokens" in rainbow(command, *flags, "--max_steps=1")
    printed = rainbow(command, "--resume_dir=run", "--max_steps=3")
    assert f"2 steps of training on about {2 * tokens} tokens" in printed


def test_rl_announces_its_rollouts_before_it_loads_weights(rainbow, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("rainbow_padding.method.train.tuning_run.load_base", interrupt)
    flags = (
        "--max_steps=1000 --inner_iterations=4 --rows_per_step=12 --group_size=6 --gen_length=32 --steps=16"
    )
    printed = rainbow("rl", *flags.split(), status=130)
    assert "1,000 steps" in printed and "3,000 answers, in at most 48,000 forward passes" in printed
