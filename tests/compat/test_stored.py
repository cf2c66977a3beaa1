"""Files that a release wrote still open, resume and are reused.

To tell reuse from decoding again, a test changes a stored answer in its copy and looks for it in the result.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from compat import probes
from helpers import read_jsonl, write_jsonl

RUNS = [
    pytest.param(release, name, then, id=f"{release.name} {name}")
    for release in probes.RELEASES
    for name, then in probes.read(release / "runs.json").items()
]
each_run = pytest.mark.parametrize(("release", "name", "then"), RUNS)
each_release = pytest.mark.parametrize("release", probes.RELEASES, ids=lambda release: release.name)
PLANTED = 777


@pytest.fixture(autouse=True)
def stores(rainbow, tmp_path, release):
    """Work in a copy of the release's files. Returns what it recorded about all but the runs."""
    shutil.copytree(release / "files", tmp_path, dirs_exist_ok=True)
    probes.lay_out_models(tmp_path)
    return probes.read(release / "stores.json")


def assert_behaves(then, **model_flags):
    now = probes.behaviour(**model_flags)
    assert now["exact"] == then["exact"]
    assert now["log_probs"] == pytest.approx(then["log_probs"], abs=2e-4)


def plant_cells(folder, keys, base):
    """Name the cells as the release would have on this machine, with a length that no answer has."""
    for name, key in keys.items():
        cell = probes.read(path := Path(folder, "cells", name))
        cell["items"] = [item | {"length": PLANTED} for item in cell["items"]]
        path.unlink()
        path.with_name(probes.cell_name(key, base)).write_text(json.dumps(cell))


def plant_answers():
    for path in Path("answers").rglob("*.jsonl"):
        rows = read_jsonl(path)
        for answer in (row["answer"] for row in rows):
            if "generation" in answer:
                answer["generation"]["text"] = "planted"
            else:
                answer["log_likelihood"] = -PLANTED
        write_jsonl(path, rows)


@each_run
def test_a_run_opens(capsys, name, then):
    assert_behaves(then["behaviour"], lora_path=name)
    assert "other base weights" not in capsys.readouterr().err


@each_run
def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(rainbow, release, name, then):
    if parent := probes.read(f"{name}/run.json")["settings"]["lora_path"]:
        shutil.rmtree(parent)  # a run has its own copy
    printed = rainbow(then["line"].split()[0], f"--resume_dir={name}", "--device=cpu", *then["resume_with"])
    assert f"from step {then['stopped_at']}" in printed
    losses = [row["loss"] for row in read_jsonl(f"{name}/metrics.jsonl")]
    assert losses == pytest.approx(then["losses"], rel=1e-3, abs=1e-5)
    final = load_file(release / "final-adapters" / f"{name}.safetensors")
    # A step moves a weight by about 1e-3.
    torch.testing.assert_close(load_file(f"{name}/adapter_model.safetensors"), final, atol=2e-5, rtol=0)


@each_release
@pytest.mark.parametrize("name", ["sft-random", "sft-grouped", "sft-dream"])
def test_a_run_keeps_its_canvas_rule_through_a_second_resume(rainbow, release, name):
    """The first resume rewrites run.json, which must not make it a run of today's rules."""
    rainbow(f"--resume_dir={name}", "--save_steps=1", "--keep_checkpoints=0", "--device=cpu")
    rainbow(f"--resume_dir={name}/checkpoints/step-000003", "--output_dir=again", "--device=cpu")
    final = load_file(release / "final-adapters" / f"{name}.safetensors")
    torch.testing.assert_close(load_file("again/adapter_model.safetensors"), final, atol=2e-5, rtol=0)


@each_run
def test_the_same_command_resolves_to_the_same_settings(rainbow, tmp_path, name, then):
    """Some defaults depend on the model or the task, and show only in run.json."""
    line = [word for word in then["line"].split() if not word.startswith("--max_steps")]
    rainbow(*line, "--max_steps=1", "--output_dir=new")
    old = probes.read(f"{name}/run.json")["settings"] | {"max_steps": 1, "output_dir": "new"}
    new = json.loads(Path("new/run.json").read_text().replace(f"{tmp_path.resolve()}/", ""))["settings"]
    assert {flag: new.get(flag, "<gone>") for flag in old} == old


@each_release
def test_prepared_data_is_what_prepare_writes_today(rainbow, stores):
    """Resuming `sft-grouped` reads the stored folder. Its fingerprint is compared when the data is made again."""
    from datasets import load_from_disk

    Path("prepared").rename("old")
    rainbow(*stores["prepare"]["line"].split())
    old, new = (load_from_disk(folder) for folder in ("old", "prepared"))
    assert new.select_columns(old.column_names).to_list() == old.to_list()
    assert "from step" in rainbow("--resume_dir=sft-grouped", "--device=cpu")


@each_release
def test_an_export_opens_and_is_what_export_writes_today(rainbow, stores):
    old = Path("export").rename("old")
    weights = load_file("base/model.safetensors") | load_file(old / "changed.safetensors")
    (old / "changed.safetensors").unlink()
    save_file(weights, old / "model.safetensors", metadata={"format": "pt"})
    for path in Path("base").glob("tokenizer*"):
        shutil.copy(path, old)
    assert_behaves(stores["export"]["behaviour"], model_path=old)

    rainbow(*stores["export"]["line"].split())
    assert set(stores["export"]["files"]) <= {path.name for path in Path("export").iterdir()}
    torch.testing.assert_close(load_file("export/model.safetensors"), weights, atol=1e-6, rtol=0)


@each_release
def test_a_sweep_reuses_its_cells(rainbow, stores):
    plant_cells("sweep", stores["sweep"]["cells"], Path("base"))
    rainbow(*stores["sweep"]["line"].split())
    assert [cell["mean_length"] for cell in probes.read("sweep/sweep.json")["cells"]] == [PLANTED]


@each_release
def test_a_study_reuses_its_runs_and_cells(rainbow, stores):
    def logs():  # they hold each step's seconds, so training again would change them
        return {path: read_jsonl(path) for path in Path("study/runs").glob("*/metrics.jsonl")}

    before = logs()
    plant_cells("study", stores["study"]["cells"], probes.TINY_BASE)
    rainbow(*stores["study"]["line"].split())
    assert logs() == before
    (table,) = probes.read("study/grid/study.json")["tables"]
    assert [row["length"]["by_seed"] for row in table["rows"]] == [[PLANTED]] * len(before)


@each_release
def test_eval_tasks_reuses_its_generations_and_score_reads_them(rainbow, stores):
    probes.set_mtimes(Path("sft-random"))
    (path,), (results,) = (Path("generations").glob(f"*_{kind}.json") for kind in ("generations", "results"))
    stored, then = probes.read(path), probes.read(results)["test"]
    stored["generations"] = [row | {"length": PLANTED} for row in stored["generations"]]
    path.write_text(json.dumps(stored))
    results.unlink()
    rainbow(*stores["eval-tasks"]["line"].split())
    now = probes.read(results)["test"]
    assert now["mean_length"] == PLANTED
    assert then["scores"].items() <= now["scores"].items()

    rainbow("score", "--task=running_sum", f"--input={path}", "--output=graded.jsonl")
    grades = [row["correct"] for row in read_jsonl("graded.jsonl")]
    assert (len(grades), sum(grades) / len(grades)) == (then["n"], then["scores"]["accuracy"])


@each_release
def test_eval_reuses_its_cached_generations(rainbow, stores):
    plant_answers()
    rainbow(*stores["eval"]["line"].split(), "--output_path=out", "--log_samples")
    (samples,) = Path("out").rglob("samples_*.jsonl")
    assert [row["filtered_resps"] for row in read_jsonl(samples)] == [["planted"]] * 2


@each_release
def test_the_lm_eval_model_reuses_its_cached_likelihoods(stores):
    plant_answers()
    assert probes.cached_likelihood(stores["eval"]["model_args"]) == -PLANTED
