"""Files that a release stored still open, and a command that is given again in its old folder loses nothing."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import rainbow_padding as rp
from helpers import DREAM, ROOT, read_jsonl

FIRST = Path(__file__).parent / "0.1.0"
SECOND = Path(__file__).parent / "c64fa0d"
PROMPT = "Sum mod 5: +3 +9 +4"
CORRECTED = {
    "sft-random": "drawn anew",
    "sft-on-top": "drawn anew",
    "sft-grouped": "drawn anew",
    "sft-dream": "Groups of 4",
}
"""These runs of the first release go on under a corrected rule, and their resume says so in these words."""


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda release: release.name)
each_run = pytest.mark.parametrize(
    ("release", "name", "expected"),
    [
        pytest.param(release, name, expected, id=f"{release.name} {name}")
        for release in (FIRST, SECOND)
        for name, expected in read(release / "runs.json").items()
    ],
)


@pytest.fixture(autouse=True)
def stores(rainbow, tmp_path, release):
    """Work in a copy of the release's files, beside the bases that they name. Return its stores.json."""
    shutil.copytree(release / "files", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "models/tiny_base", tmp_path / "base")
    shutil.copytree(DREAM, tmp_path / "dream")
    return read(release / "stores.json")


def assert_behaves(expected, **model_flags):
    """Compare the padding, the log-probabilities of a fixed answer, and a short decode."""
    model = rp.load(device="cpu", **model_flags)
    padding = rp.padding_for(model)
    batch = rp.PaddingCollator(padding, max_length=64)([rp.encode(model, PROMPT, "So +3 =3")])
    x0 = batch["input_ids"]
    slots = batch["labels"] != -100
    logits = model(x0.masked_fill(slots, model.spec.tokens.mask), slots, visible=batch["attention_mask"])
    forced = logits.log_softmax(-1).gather(1, x0[slots][:, None])[:, 0]
    answer = rp.generate(model, PROMPT, gen_length=4, alg="left_to_right")
    assert {"scheme": padding.scheme, "input_ids": x0[0].tolist(), "canvas": answer.canvas} == expected[
        "exact"
    ]
    assert [*forced.tolist(), *answer.log_probs] == pytest.approx(expected["log_probs"], abs=2e-4)


def contents(*patterns):
    files = {path: path.read_bytes() for pattern in patterns for path in Path().glob(pattern)}
    assert files
    return files


def assert_unchanged(files):
    assert [path for path, stored in files.items() if not path.exists() or path.read_bytes() != stored] == []


@each_run
def test_a_run_and_its_checkpoint_open(capsys, name, expected):
    for folder in (name, *Path(name).glob("checkpoints/step-*")):
        assert_behaves(expected["behaviour"], lora_path=folder)
    assert "Warning" not in capsys.readouterr().err


@each_run
def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(rainbow, release, name, expected):
    if parent := read(f"{name}/run.json")["settings"]["lora_path"]:
        shutil.rmtree(parent)  # a run has its own copy
    command = expected["line"].split()[0]
    printed = rainbow(command, f"--resume_dir={name}", "--device=cpu", *expected["resume_with"])
    step = expected["stopped_at"]
    assert f"from step {step}" in printed
    record = read(f"{name}/run.json")
    assert record["format_version"] == 2 and not record.keys() & {"rules", "corrections"}
    losses = [row["loss"] for row in read_jsonl(f"{name}/metrics.jsonl")]
    if release == FIRST and name in CORRECTED:
        assert printed.count(CORRECTED[name]) == 1
        assert losses[:step] == pytest.approx(expected["losses"][:step])
        assert len(losses) == len(expected["losses"])
        assert CORRECTED[name] not in rainbow(f"--resume_dir={name}", "--device=cpu", "--max_steps=5")
        return
    assert losses == pytest.approx(expected["losses"], rel=1e-3, abs=1e-5)
    final = load_file(release / "final-adapters" / f"{name}.safetensors")
    # A step moves a weight by about 1e-3.
    torch.testing.assert_close(load_file(f"{name}/adapter_model.safetensors"), final, atol=2e-5, rtol=0)


@each_release
def test_a_run_is_not_resumed_on_other_base_weights(rainbow):
    weights = load_file("base/model.safetensors")
    save_file({name: tensor.flip(0) for name, tensor in weights.items()}, "base/model.safetensors")
    assert "--model_path" in rainbow("--resume_dir=sft-random", "--model_path=base", status=2)


@each_release
def test_prepared_data_trains_and_is_what_prepare_writes_today(rainbow, stores):
    from datasets import load_from_disk

    Path("prepared").rename("old")
    rainbow(*stores["prepare"]["line"].split())
    old, new = (load_from_disk(folder) for folder in ("old", "prepared"))
    assert new.select_columns(old.column_names).to_list() == old.to_list()
    for data in ("old", "prepared"):
        rainbow(
            f"--data={data}",
            "--max_steps=1",
            "--rows_per_step=2",
            "--eval_steps=0",
            f"--output_dir={data}-run",
        )
    assert (
        read_jsonl("old-run/metrics.jsonl")[0]["loss"] == read_jsonl("prepared-run/metrics.jsonl")[0]["loss"]
    )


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
    assert {path.name for path in old.iterdir()} <= {path.name for path in Path("export").iterdir()}
    torch.testing.assert_close(load_file("export/model.safetensors"), weights, atol=1e-6, rtol=0)


@each_release
def test_a_sweep_gives_the_same_scores_in_its_old_folder(rainbow, stores):
    def scores():
        return [(cell["accuracy"], cell["mean_length"]) for cell in read("sweep/sweep.json")["cells"]]

    answers = contents("sweep/cells/*")
    before = scores()
    rainbow(*stores["sweep"]["line"].split())
    assert scores() == before
    assert_unchanged(answers)


@each_release
def test_a_study_reuses_its_runs(rainbow, stores):
    def lengths():
        return [row["length"]["by_seed"] for row in read("study/grid/study.json")["tables"][0]["rows"]]

    # The metrics hold each step's seconds, so training again would change them.
    stored = contents("study/cells/*", "study/runs/*/metrics.jsonl", "study/runs/*/*.safetensors")
    runs = contents("study/runs/*/run.json").keys()
    before = lengths()
    rainbow(*stores["study"]["line"].split())
    assert lengths() == before
    assert contents("study/runs/*/run.json").keys() == runs
    assert_unchanged(stored)


@pytest.mark.parametrize("release", [SECOND], ids=lambda release: release.name)
def test_a_repair_reuses_its_run(rainbow, stores):
    def lengths():
        return [
            (cell["run"], cell["gen_length"], cell["mean_length"])
            for cell in read("repair/repair.json")["cells"]
        ]

    stored = contents(
        "repair/cells/*", "repair/rows/*", "repair/run/metrics.jsonl", "repair/run/*.safetensors"
    )
    before = lengths()
    rainbow(*stores["repair"]["line"].split())
    assert set(before) <= set(lengths())
    assert_unchanged(stored)


@each_release
def test_score_reads_old_generations_and_eval_tasks_gives_them_again(rainbow, stores):
    (generations,) = Path("generations").glob("*_generations.json")
    (results,) = Path("generations").glob("*_results.json")
    before = read(results)["test"]
    texts = [row["generations"] for row in read(generations)["generations"]]
    rainbow("score", "--task=running_sum", f"--input={generations}", "--output=graded.jsonl")
    grades = [row["correct"] for row in read_jsonl("graded.jsonl")]
    assert (len(grades), sum(grades) / len(grades)) == (before["n"], before["scores"]["accuracy"])

    rainbow(*stores["eval-tasks"]["line"].split())
    assert before["scores"].items() <= read(results)["test"]["scores"].items()
    assert [row["generations"] for row in read(generations)["generations"]] == texts


@each_release
def test_eval_gives_the_same_answers_beside_its_old_cache(rainbow, stores):
    cached = contents("answers/*/*.jsonl")
    answers = [row["answer"] for path in cached for row in read_jsonl(path)]
    texts = {answer["generation"]["text"] for answer in answers if "generation" in answer}
    rainbow(*stores["eval"]["line"].split(), "--output_path=out", "--log_samples")
    (samples,) = Path("out").rglob("samples_*.jsonl")
    assert {row["filtered_resps"][0] for row in read_jsonl(samples)} == texts
    assert_unchanged(cached)
