import json
import signal

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rainbow_padding.data.corpus import load as corpus
from rainbow_padding.eval.commands import sweep
from rainbow_padding.files import locked
from rainbow_padding.method.settings import SFT_RECIPES
from rainbow_padding.models.record import read_run

SMALL = ("demo", "--output_dir=out", "--max_steps=3", "--limit=3", "--gen_lengths", 8, 12)


@pytest.mark.slow
def test_the_demo_runs_resumes_and_overwrites_no_run(rainbow, tmp_path, monkeypatch, request):
    out = tmp_path / "out"
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == 4:  # the second run's first
            signal.raise_signal(signal.SIGINT)

    request.addfinalizer(register_optimizer_step_post_hook(count).remove)
    monkeypatch.setattr(corpus, "EMBEDDED_ROWS", 60)
    monkeypatch.setitem(
        SFT_RECIPES, "tiny_base", SFT_RECIPES["tiny_base"] | {"rows_per_step": 6, "eval_steps": 0}
    )
    assert "Stopped after step 1" in rainbow(*SMALL, status=130)
    assert "Accuracy" in rainbow(*SMALL)
    assert len(steps) == 6

    results = json.loads((out / "results.json").read_text())
    assert [(row["pad_num"], row["gen_length"], row["n"]) for row in results] == [
        (0, 8, 3),
        (0, 12, 3),
        (7, 8, 3),
        (7, 12, 3),
    ]
    assert all(list(row) == ["pad_num", "gen_length", "accuracy", "mean_length", "n"] for row in results)
    assert (out / "sweep.png").exists() and "miniature" in (out / "report.html").read_text()
    eos, pads = read_run(out / "pad0_maxsteps3"), read_run(out / "pad7_maxsteps3")
    differing = {name for name, value in eos["settings"].items() if pads["settings"][name] != value}
    assert differing - {"resume_dir"} == {"scheme", "pad_num", "pad_ids", "output_dir"}
    assert (eos["base"], eos["data"]) == (pads["base"], pads["data"])

    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    assert "Reusing 3 of 3 answers" in rainbow(*SMALL)
    assert len(steps) == 6 and json.loads((out / "results.json").read_text()) == results

    weights = (out / "pad0_maxsteps3" / "adapter_model.safetensors").read_bytes()
    assert "will be replaced" in rainbow(*SMALL, "--seed=1")
    assert (out / "pad0_maxsteps3" / "adapter_model.safetensors").read_bytes() == weights
    assert read_run(out / "pad0_maxsteps3_seed1")["settings"]["seed"] == 1


@pytest.mark.parametrize("line", ["demo", "diagnose", "repair --input=prompts.txt"])
def test_a_folder_that_another_job_writes_to_is_refused(rainbow, tmp_path, line):
    (tmp_path / "prompts.txt").write_text("".join(f"say {n}\n" for n in range(20)))
    with locked(tmp_path / "out"):
        assert "Another job" in rainbow(*line.split(), "--output_dir=out", status=2)
    assert not list((tmp_path / "out").glob("[!.]*"))


def test_a_canvas_that_does_not_fit_shows_before_training(rainbow, tmp_path):
    assert "Lower --gen_lengths" in rainbow("demo", "--gen_lengths", 10**6, status=2)
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_with_two_threads_the_second_run_is_tuned_and_scored_in_another_process(
    rainbow, monkeypatch, request
):
    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    printed = rainbow(*SMALL)
    assert printed.count("Training 13") == 1 and "pad7_maxsteps3 has finished, at step 3" in printed
    assert printed.count("Reusing 3 of 3") == 6 and torch.get_num_threads() == 2
