import json

from rainbow_padding.data.corpus import load as corpus
from rainbow_padding.eval import sweep
from rainbow_padding.method.settings import SFT_RECIPES
from rainbow_padding.method.train import loop
from rainbow_padding.models.record import read_run

SMALL = ("demo", "--output_dir=out", "--max_steps=2", "--limit=3", "--gen_lengths", 8, 12)


def test_the_demo_runs_resumes_and_overwrites_no_run(rainbow, tmp_path, monkeypatch):
    out, steps, take_step = tmp_path / "out", [], loop._take_step

    def counted(*arguments):
        steps.append(arguments[4].folder.name)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return take_step(*arguments)

    monkeypatch.setattr(loop, "_take_step", counted)
    monkeypatch.setattr(corpus, "EMBEDDED_ROWS", 60)
    monkeypatch.setitem(
        SFT_RECIPES, "tiny_base", SFT_RECIPES["tiny_base"] | {"rows_per_step": 6, "eval_steps": 0}
    )
    rainbow(*SMALL, status=130)
    assert "Accuracy" in rainbow(*SMALL)
    assert steps == ["pad0_maxsteps2"] * 2 + ["pad7_maxsteps2"] * 3

    results = json.loads((out / "results.json").read_text())
    assert [(row["pad_num"], row["gen_length"], row["n"]) for row in results] == [
        (0, 8, 3),
        (0, 12, 3),
        (7, 8, 3),
        (7, 12, 3),
    ]
    assert all(list(row) == ["pad_num", "gen_length", "accuracy", "mean_length", "n"] for row in results)
    assert (out / "sweep.png").exists() and "miniature" in (out / "report.html").read_text()
    eos, pads = read_run(out / "pad0_maxsteps2"), read_run(out / "pad7_maxsteps2")
    differing = {name for name, value in eos["settings"].items() if pads["settings"][name] != value}
    assert differing - {"resume_dir"} == {"scheme", "pad_num", "pad_ids", "output_dir"}
    assert (eos["base"], eos["data"]) == (pads["base"], pads["data"])

    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    assert "reused 2 of 2 cells" in rainbow(*SMALL)
    assert len(steps) == 5 and json.loads((out / "results.json").read_text()) == results

    weights = (out / "pad0_maxsteps2" / "adapter_model.safetensors").read_bytes()
    assert "will be replaced" in rainbow(*SMALL, "--seed=1")
    assert (out / "pad0_maxsteps2" / "adapter_model.safetensors").read_bytes() == weights
    assert read_run(out / "pad0_maxsteps2_seed1")["settings"]["seed"] == 1


def test_a_canvas_that_does_not_fit_shows_before_training(rainbow, tmp_path):
    assert "Lower --gen_lengths" in rainbow("demo", "--gen_lengths", 10**6, status=2)
    assert not (tmp_path / "results").exists()
