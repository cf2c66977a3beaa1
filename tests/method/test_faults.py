"""The short form of trials/faults.py, and what a run folder must never hold."""

import pytest
from trials.faults import Trials
from trials.small_runs import arguments


@pytest.mark.parametrize(
    ("command", "faults"),
    [("sft", ["one_of_two_ranks_killed", "second_run"]), ("rl", ["full_disk", "truncated_checkpoint"])],
)
@pytest.mark.slow
def test_faults(tmp_path, command, faults):
    trials = Trials(command, tmp_path)
    trials.kills(2)
    for fault in faults:
        getattr(trials, fault)()


@pytest.mark.parametrize("command", ["sft", "rl"])
def test_a_run_folder_holds_no_key_and_no_pickle(rainbow, tmp_path, monkeypatch, command):
    key = "0123456789abcdef" * 2 + "01234567"
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.setenv(name, key)
    rainbow(*arguments(command, tmp_path, "run", max_steps=1))
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and path.name != ".lock"]
    assert {path.suffix for path in files} == {".json", ".jsonl", ".md", ".safetensors"}
    assert not any(key.encode() in path.read_bytes() for path in files)
