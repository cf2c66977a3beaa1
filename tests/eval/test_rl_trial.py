"""The RL trial, at a size that shows only that its parts fit together."""

import json

import pytest

from rainbow_padding.data.tasks import sudoku
from rainbow_padding.errors import UserError
from rainbow_padding.eval import rl_trial
from rainbow_padding.files import locked


def test_a_gain_is_paired_with_the_runs_own_start():
    results = [{"run": "weak", "solved": [0, 0, 0, 1]}, {"run": "strong", "solved": [0, 1, 1, 1]}]
    for name in rl_trial.METHODS:
        start, solved = ("strong", [1, 1, 1, 1]) if name == "espo" else ("weak", [0, 1, 1, 1])
        costs = {"forward_passes": 1200, "cpu_seconds": 3}
        results.append({"run": name, "method": name, "start": start, "solved": solved, **costs})
    entries = {name: [*rl_trial.table_row(name, results).values()][1:] for name in rl_trial.METHODS}
    rows = {name: [str(entry).split()[0] for entry in row if entry] for name, row in entries.items()}
    assert rows["espo"] == ["75.0", "100.0", "+25.0", "+25.0", "1,200", "3"]
    assert rows["d2-stepmerge"] == rows["d2-anyorder"] == ["25.0", "75.0", "+50.0", "1,200", "3"]


def test_a_second_trial_in_a_folder_is_refused(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another job"):
        rl_trial.run(rl_trial.TrialSettings(data_dir=tmp_path, output_dir=tmp_path))


@pytest.mark.slow
def test_the_trial_runs_every_method(tmp_path, monkeypatch):
    (tmp_path / "sudoku").mkdir()
    (tmp_path / "sudoku/4x4_test_sudoku.csv").write_text(
        "Puzzle,Solution\n0234341221434320,1234341221434321\n"
    )
    monkeypatch.setattr(sudoku, "GENERATED_SIZE", 40)
    monkeypatch.setattr(rl_trial, "SMOOTHING", 1)
    shorter = dict.fromkeys(("STANDARD", "ANY_ORDER"), "--max_steps=1")
    for name, flags in (shorter | {"RL": "--max_steps=2 --rows_per_step=4 --eval_steps=2"}).items():
        monkeypatch.setattr(rl_trial, name, f"{getattr(rl_trial, name)} {flags}")
    rl_trial.run(rl_trial.TrialSettings(data_dir=tmp_path, output_dir=tmp_path / "out", seeds=(1,)))
    result = json.loads((tmp_path / "out/results.json").read_text())
    assert [row.get("method") for row in result["runs"]] == [None, None, *rl_trial.METHODS]
    # With a segment for every step, StepMerge is the sampler's own likelihood.
    errors = result["likelihood_error"]
    assert errors[str(rl_trial.D2_STEPS)] == pytest.approx(0, abs=1e-5) and errors["1"] > 1e-4
    assert {path.name for path in (tmp_path / "out").glob("*.png")} == {
        "rl_reward.png",
        "stepmerge_error.png",
    }
