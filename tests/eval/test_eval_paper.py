"""`eval-paper` and eval.sh."""

import json
import os
import subprocess
from types import SimpleNamespace

import pytest
from benchmark_tools import write_benchmarks

from helpers import LLADA, ROOT
from rainbow_padding.data.padding import PaddingSettings
from rainbow_padding.eval.harness import paper
from rainbow_padding.method import launch
from rainbow_padding.models import settings


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("data"))


def test_the_paper_s_table(rainbow, data, tmp_path, monkeypatch):
    monkeypatch.setitem(settings.MODEL_SOURCES, "llada_base", str(LLADA))
    flags = [
        "--model_type",
        "llada_base",
        "--lora_path",
        LLADA / "adapter",
        "--pad_num",
        7,
        "--data_dir",
        data,
    ]
    printed = rainbow("eval-paper", *flags, "--limit", 1, "--gen_length", 4, "--num_fewshot", 0)
    lines = reversed(printed.splitlines())  # so that each benchmark's first row counts
    rows = {cells[1].strip(): cells for line in lines if len(cells := line.split("│")) > 1}
    figures = [rows[name][6].strip() for name in ("MATH-500", "GSM8K", "HumanEval", "MMLU", "HellaSwag")]
    assert figures == ["32.6", "75.5", "40.2", "", ""]
    (second_grader,) = (line.split("│") for line in printed.splitlines() if "math_verify_0.4.9.1 │" in line)
    assert second_grader[6].strip() == "32.6"
    assert rows["HumanEval"][5].strip() == "not run"
    (table,) = tmp_path.glob("results/eval/*/paper_scores.csv")
    assert table.read_text().count('\n"MATH-500",') > 1 and any(table.parent.glob("results_*.json"))
    for note in (
        "hellaswag: mc_num=128, cfg_scale=0.5",
        "Assumed",
        "lacks 56",
        "gen_length, limit, num_fewshot",
    ):
        assert note in printed
    assert len(list(tmp_path.glob("results/eval/llada_base__adapter/results_*.json"))) == 4


@pytest.mark.slow
def test_eval_paper_scores_the_same_on_the_processes_that_it_starts(rainbow, data, tmp_path, monkeypatch):
    line = f"eval-paper --model_path {LLADA} --data_dir {data} --limit 3 --gen_length 6 --num_fewshot 1"
    arguments = [*line.split(), "--benchmarks", "gsm8k", "mmlu", "--device=cpu"]
    rainbow(*arguments, "--output_path=alone")
    monkeypatch.setattr(launch, "processes_to_start", lambda _: 2)
    rainbow(*arguments, "--output_path=shared")

    def read(folder):
        files = [json.loads(path.read_text()) for path in sorted((tmp_path / folder).rglob("results_*.json"))]
        (answers,) = (tmp_path / folder).rglob("samples_gsm8k*")
        texts = [json.loads(row)["resps"] for row in answers.read_text().splitlines()]
        return {file["config"]["processes"] for file in files}, [file["results"] for file in files], texts

    assert read("shared") == ({2}, *read("alone")[1:])
    rainbow(*arguments, "--output_path=shared", "--max_length=8", status=2)


@pytest.mark.parametrize(
    ("device", "environment", "count"),
    [
        ("auto", {}, 4),
        ("cuda", {}, 4),
        ("cuda:1", {}, 1),
        ("cpu", {}, 1),
        ("auto", {"RANK": "0"}, 1),
        ("auto", {"ACCELERATE_MIXED_PRECISION": "no"}, 1),
    ],
)
def test_every_gpu_is_used_unless_the_user_chose(monkeypatch, device, environment, count):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(os, "environ", environment)
    assert launch.processes_to_start(device) == count


def test_the_embedded_model_is_scored_on_its_own_task(rainbow, tmp_path):
    assert "Running sum" in rainbow("eval-paper", "--model_type", "tiny_base", "--limit", 2, "--steps", 2)
    assert json.loads(next(tmp_path.rglob("results_*.json")).read_text())["config"]["apply_chat_template"]


def test_the_newest_run_is_chosen_or_else_the_published_adapter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paper, "_REPOSITORY", tmp_path)
    assert paper.choose_model({})["lora_path"] == "quasar529/rainbow-padding-llada"
    for age, name in enumerate(["a/old/checkpoints/step_9", "b/new", "a/old"]):
        (folder := tmp_path / "model" / name).mkdir(parents=True, exist_ok=True)
        for file in ("run.json", "adapter_model.safetensors"):
            (folder / file).touch()
            os.utime(folder / file, (100 - age, 100 - age))
    assert paper.choose_model({}) == {"lora_path": "model/b/new"}
    untuned = SimpleNamespace(model_type="llada_base", adapter=None)
    assert not paper.paper_figures(SimpleNamespace(spec=untuned, model=SimpleNamespace(padding=None)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], []),
        (["my run", "--fast"], ["--lora_path", "my run", "--fast"]),
        (["--limit", "2"], ["--limit", "2"]),
    ],
)
def test_eval_sh_works_from_any_folder(arguments, expected, tmp_path):
    python = tmp_path / "my python"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHON": str(python)}, "text": True}
    printed = subprocess.check_output(["sh", ROOT / "eval/eval.sh", *arguments], **options)
    assert printed.splitlines() == [str(ROOT / "main.py"), "eval-paper", *expected]


@pytest.mark.parametrize(("pad_num", "has_figures"), [(None, False), (0, True)])
def test_a_bare_adapter_gets_the_papers_figures_only_when_its_padding_is_given(pad_num, has_figures):
    spec = SimpleNamespace(model_type="llada_base", adapter="authors_code", run={})
    settings = SimpleNamespace(padding=PaddingSettings(pad_num=pad_num))
    padded = SimpleNamespace(padding=SimpleNamespace(pad_ids=()))
    model = SimpleNamespace(spec=spec, model=padded, settings=settings)
    assert bool(paper.paper_figures(model)) == has_figures
