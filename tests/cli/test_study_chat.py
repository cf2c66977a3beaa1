"""`study-chat`, on tiny models and made-up chats."""

import json
import random
from collections import Counter
from itertools import chain
from pathlib import Path

import pytest
from stock_models import WORDS, write_causal

from helpers import FIXTURES, read_jsonl, write_jsonl
from rainbow_padding.commands import study_chat
from rainbow_padding.commands.settings import StudyChatSettings
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.errors import UserError

FILES = ("test", "validation", "train", "start")
BRIEFLY = "--sft_flags", "max_steps=2", "lora_rank=2", "rows_per_step=2"


@pytest.fixture(autouse=True)
def few_prompts(monkeypatch):
    monkeypatch.setattr(study_chat, "TEST_ROWS", 6)
    monkeypatch.setattr(study_chat, "VALIDATION_ROWS", 2)


@pytest.fixture
def chats(tmp_path):
    """Each chat has two exchanges, and an answer has 1 to 40 words."""
    rng = random.Random(0)
    rows = []
    for number in range(120):
        texts = [f"Say {number}", "a " * rng.randint(1, 12), "More", "b " * rng.randint(1, 40)]
        turns = zip(("user", "assistant") * 2, texts, strict=True)
        rows.append({"messages": [{"role": role, "content": text.strip()} for role, text in turns]})
    return write_jsonl(tmp_path / "chats.jsonl", rows)


@pytest.fixture
def commands(monkeypatch):
    """Record the commands that follow the preparation, and stop at the first `repair`."""
    ran = []
    run = study_chat._run

    def record(name, flags, **more):
        ran.append((name, flags | more))
        if name == "repair":
            raise KeyboardInterrupt
        run(name, flags, **more)

    monkeypatch.setattr(study_chat, "_run", record)
    return ran


def answer_length(row):
    return len(row["input_ids"]) - row["prompt_length"]


def test_an_answer_that_was_cut_is_in_no_arm(tmp_path):
    rows = [{"input_ids": [n, 1, 1], "prompt_length": 1, "truncated": n % 2 == 1} for n in range(40)]
    study_chat.split_chats(rows, tmp_path, StudyChatSettings())
    prompts = {
        name: [row["input_ids"][0] for row in read_jsonl(tmp_path / f"{name}.jsonl")] for name in FILES
    }
    assert sorted(prompts.pop("start")) == list(range(1, 40, 2))
    assert sorted(chain(*prompts.values())) == list(range(0, 40, 2))


@pytest.mark.parametrize("kept", FILES)
def test_the_split_of_another_study_is_not_replaced(tmp_path, kept):
    rows = [{"input_ids": [n, 1, 1], "prompt_length": 1, "truncated": n % 2 == 1} for n in range(80)]
    for _ in range(2):  # the same study resumes
        study_chat.split_chats(rows[:40], tmp_path, StudyChatSettings())
    for name in set(FILES) - {kept}:
        (tmp_path / f"{name}.jsonl").unlink()
    before = {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")}
    with pytest.raises(UserError, match=f"{kept}.jsonl holds other rows"):
        study_chat.split_chats(rows[40:], tmp_path, StudyChatSettings())
    assert {path: path.read_bytes() for path in tmp_path.glob("*.jsonl")} == before


@pytest.mark.slow
def test_both_arms_start_from_one_model_that_never_saw_padding_or_a_test_prompt(rainbow, chats, commands):
    causal = write_causal(Path("causal"), "llama", rows=WORDS)
    flags = f"--model_path={causal}", f"--perplexity_model={causal}", f"--data={chats}", "--output_dir=out"
    rainbow("study-chat", *flags, "--max_tokens=48", "--rows_per_doubling=10", *BRIEFLY, status=130)

    rows = {name: read_jsonl(Path(f"out/{name}.jsonl")) for name in FILES}
    taken = rows["test"] + rows["validation"] + rows["train"]
    assert max(Counter(answer_length(row).bit_length() for row in taken).values()) == 10
    assert not any(row["truncated"] for row in taken)
    for row in rows["test"] + rows["validation"]:
        prompt = row["input_ids"][: row["prompt_length"]]
        assert not any(other["input_ids"][: len(prompt)] == prompt for other in rows["train"] + rows["start"])
    for step in read_jsonl(Path("out/start_run/metrics.jsonl")):
        assert {name for name in step if name.endswith("_loss")} <= {
            "content_loss",
            "val_content_loss",
            "val_loss",
        }

    study = json.loads(Path("out/study/chat/study.json").read_text())
    assert [(run["arm"], run["seed"]) for run in study["runs"]] == [
        (arm, seed) for seed in (1, 2) for arm in ("<eos>", "Rainbow")
    ]
    assert Path(study["model"]) == Path("out/start").resolve()
    lengths = sorted(map(answer_length, rows["train"]))
    median = (lengths[len(lengths) // 2] + lengths[~(len(lengths) // 2)]) // 2
    assert {row["gen_length"] for row in study["tables"][0]["rows"]} == {median, 3 * median, 8 * median}
    assert commands[-1][1]["lora_path"] == study["runs"][0]["folder"]
    longer = "--max_tokens=48", "--rows_per_doubling=10", "--sft_flags", "max_steps=3", *BRIEFLY[2:]
    assert "(the start) was trained with --max_steps 2" in rainbow("study-chat", *flags, *longer, status=2)


@pytest.mark.slow
def test_a_base_model_is_its_own_start(rainbow, chats, commands):
    judge = write_causal(Path("causal"), "llama")
    model = "--model_type=llada_base", f"--model_path={FIXTURES / 'llada-tiny'}"
    flags = f"--perplexity_model={judge}", f"--data={chats}", "--rows_per_doubling=10", "--output_dir=out"
    rainbow("study-chat", *model, *flags, *BRIEFLY, status=130)
    assert [name for name, _ in commands] == ["study", "repair"]
    run = json.loads(Path(commands[-1][1]["lora_path"], "run.json").read_text())
    assert (run["settings"]["learning_rate"], run["start"]) == (5e-5, None)


@pytest.mark.slow
def test_it_goes_on_to_repair_score_and_diagnose_each_arm(rainbow, monkeypatch):
    monkeypatch.setattr(study_chat, "CANVASES_IN_MEDIANS", (1, 2, 4))
    monkeypatch.setattr(study_chat, "TEST_ROWS", 16)
    chats = write_jsonl(
        Path("chats.jsonl"), [{"messages": chat} for chat in running_sum.training_chats(80, seed=0)]
    )
    judge = write_causal(Path("causal"), "llama")
    model = "--model_type=tiny_base", f"--lora_path={FIXTURES / 'eos-tuned'}"
    command = "study-chat", *model, f"--perplexity_model={judge}", f"--data={chats}", "--output_dir=out"
    rainbow(*command, *BRIEFLY)
    labels = ["<eos>", "Rainbow", "<eos>, repaired", "Rainbow, repaired"]  # two steps cure nothing
    diagnoses = json.loads(Path("out/diagnose/diagnose.json").read_text())["runs"]
    assert [(run["run"], run["verdict"]) for run in diagnoses] == [(label, "overflow") for label in labels]
    sweep = json.loads(Path("out/study/sweep.json").read_text())
    assert list(sweep["training"]) == labels
    assert {cell["settings"]["threshold"] for cell in sweep["cells"]} == {0.9}
    assert [canvas["settings"]["threshold"] for canvas in diagnoses[0]["canvases"]] == [None, None]
    assert json.loads(Path("out/repair_eos/repair.json").read_text())["verdict"] != "NOT NEEDED"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max_tokens=16", "short chats, and the study needs 16"),
        ("--max_tokens=120 --rows_per_doubling=500", "No chat is left"),
        ("--max_tokens=0", "--max_tokens"),
        ("--perplexity_model=./absent", "--perplexity_model"),
        ("--sft_flags pad_num=20", "cannot set pad_num"),
        ("--lora_path=run", "needs --model_type"),
    ],
)
def test_a_mistake_shows_before_any_training(rainbow, chats, flags, cause):
    causal = write_causal(Path("causal"), "llama", rows=WORDS)
    usual = {"--model_path": causal, "--perplexity_model": causal, "--data": chats, "--output_dir": "out"}
    given = [f"{name}={value}" for name, value in usual.items() if name not in flags]
    assert cause in rainbow("study-chat", *given, *flags.split(), status=2)
    assert not Path("out/start_run").exists()
