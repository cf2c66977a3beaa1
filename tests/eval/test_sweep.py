import json
import shutil
from dataclasses import replace

import pytest
from scipy import stats

import rainbow_padding
from helpers import LLADA, load, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.eval.commands import sweep
from rainbow_padding.eval.commands.repair import verdict
from rainbow_padding.eval.scoring import cells
from rainbow_padding.eval.scoring.arms import Arm, short_names
from rainbow_padding.eval.scoring.decoder import Decoder
from rainbow_padding.eval.scoring.intervals import paired_means, paired_shares, standard_error
from rainbow_padding.eval.scoring.questions import PromptList
from rainbow_padding.method.sampler import tail

TASK = ("--model_path", LLADA, "--task=running_sum", "--limit=4")


@pytest.fixture
def result(rainbow, tmp_path, monkeypatch):
    """Run a sweep without its report, which has its own tests, and return sweep.json."""
    monkeypatch.setattr(sweep, "publish", lambda *_: None)

    def run(*flags):
        rainbow("sweep", "--output_dir=out", *flags)
        return json.loads((tmp_path / "out" / "sweep.json").read_text())

    return run


@pytest.fixture
def scored(monkeypatch):
    """The canvas of each cell that was really decoded."""
    seen, answer = [], PromptList.answer

    def spy(self, decoder, settings, label):
        seen.append(settings.gen_length)
        return answer(self, decoder, settings, label)

    monkeypatch.setattr(PromptList, "answer", spy)
    return seen


def test_each_cell_is_what_generate_gives(result, tmp_path):
    prompts = ["one", "two and two", "three?"]
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    found = result(
        "--model_path", LLADA, "--lora_path", LLADA / "adapter", "--input=prompts.jsonl", "--gen_lengths", 16, 9,
        "--blocks", 1, 2, "--algs", "topk_margin", "margin", "entropy", "--tokens_per_step=2",
    )  # fmt: skip
    model = load(LLADA, LLADA / "adapter")
    grid = [
        (alg, *place)
        for alg in ("margin", "entropy")
        for place in [(9, 5, 9), (16, 8, 16), (9, 5, 5), (16, 8, 8)]
    ]
    for cell, (alg, length, steps, block) in zip(found["cells"], grid, strict=True):
        flags = {"alg": alg, "gen_length": length, "steps": steps, "block_length": block}
        answers = rainbow_padding.generate(model, prompts, **flags)
        items = json.loads((tmp_path / "out" / cell["items_file"]).read_text())["items"]
        assert [item["text"] for item in items] == [answer.text for answer in answers]
        assert cell["settings"].items() >= flags.items()
        assert cell["mean_length"] == pytest.approx(sum(one.length - one.pad_count for one in answers) / 3)
        assert (cell["accuracy"], cell["device"], cell["dtype"]) == (None, "cpu", "float32")
        assert cell["canvas_used"] == length and not cell["settings"]["fast"]


def test_the_embedded_task_is_graded_and_compared_item_by_item(result, monkeypatch):
    decode, right = Decoder.decode, {"a": [0, 1], "b": [1, 2, 3]}

    def scripted(self, settings, prompts, label):
        texts = running_sum.held_out_questions("test", len(prompts))
        assert prompts == PromptList.of_texts("", texts, self.arm.spec).ids
        assert all(running_sum.split_of(text) == "test" for text in texts)
        answers = decode(self, settings, prompts, label)
        return [
            replace(answer, text=f"answer {running_sum.solution(text) + (index not in right[label[0]])}")
            for index, (text, answer) in enumerate(zip(texts, answers, strict=True))
        ]

    monkeypatch.setattr(Decoder, "decode", scripted)
    found = result(*TASK, "--runs", LLADA, LLADA / "adapter", "--labels", "a", "b", "--gen_lengths=4")
    assert [cell["accuracy"] for cell in found["cells"]] == [0.5, 0.75]
    assert found["cells"][1]["accuracy_stderr"] == pytest.approx(0.25)
    (change,) = found["comparisons"]
    assert (change["baseline"], change["run"], change["gained"], change["lost"]) == ("a", "b", 2, 1)
    assert change["accuracy"]["mean"] == 0.25


def test_a_benchmark_is_graded_by_the_harness(result, tmp_path, monkeypatch):
    (tmp_path / "data" / "gsm8k").mkdir(parents=True)
    rows = [{"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in (3, 5, 7)]
    for split in ("train", "test"):
        write_jsonl(tmp_path / "data" / "gsm8k" / f"{split}.jsonl", rows)
    monkeypatch.setattr(ChatEncoder, "decode", lambda *_, **__: "It is 6.")
    flags = ("--task=gsm8k", "--data_dir=data", "--num_fewshot=0", "--gen_lengths=4")
    (cell,) = result("--model_path", LLADA, *flags)["cells"]
    items = json.loads((tmp_path / "out" / cell["items_file"]).read_text())["items"]
    assert [item["correct"] for item in items] == [False, True, False]
    assert "5 + 1" in items[1]["prompt"] and cell["canvas_used"] == 4


def test_a_summary_counts_what_it_names():
    names = ("text", "correct", "length", "ended", "forward_passes", "tokens_processed", "canvas_length")
    rows = [
        ("", False, 0, True, 2, 10, 8),
        (" \n", False, 1, True, 4, 20, 8),
        ("x", True, 14, False, 9, 60, 14),
    ]
    found = cells.summarise([dict(zip(names, row, strict=True)) for row in rows])
    expected = {"accuracy": 1 / 3, "mean_length": 5, "empty_share": 2 / 3, "out_of_canvas_share": 1 / 3}
    expected |= {"forward_passes": 5, "tokens_processed": 30, "canvas_used": 10}
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_pads_with_no_eos_before_them_add_no_length():
    about = {"run": "", "decoding": "", "gen_length": 64, "n": 3}
    costs = {"text": "x", "ended": True, "forward_passes": 64, "tokens_processed": 1, "canvas_length": 64}
    whole, padded = (
        [costs | {"length": length, "pad_count": pads}] * 3 for length, pads in ((20, 0), (64, 58))
    )
    good, short = ((about | cells.summarise(answers), answers) for answers in (whole, padded))
    assert (short[0]["mean_length"], cells.compare(good, short)["length"]["mean"]) == (6, -14)
    assert "answers have 6.0 tokens" in verdict.overflow(good, [short])


def test_fast_reports_the_canvas_really_used(result, monkeypatch):
    monkeypatch.setattr(tail, "needs_longer_canvas", lambda batch, *_: batch.size < 8)
    monkeypatch.setattr(tail, "is_full_without_end", lambda *_: False)
    (cell,) = result(*TASK, "--gen_lengths=32", "--fast", "--start_length=4")["cells"]
    assert (cell["settings"]["threshold"], cell["gen_length"], cell["canvas_used"]) == (0.9, 32, 8)


def test_a_killed_sweep_keeps_its_finished_cells(rainbow, result, scored, monkeypatch, tmp_path):
    flags, write = (*TASK, "--gen_lengths", 4, 6, 8), cells.write_cell

    def write_then_die(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(cells, "write_cell", write_then_die)
        rainbow("sweep", "--output_dir=out", *flags, status=130)
    resumed = result(*flags)
    assert scored == [8, 6, 4]
    with monkeypatch.context() as patch:
        patch.setattr(Arm, "load", lambda _: pytest.fail("weights were loaded"))
        assert result(*flags) == resumed
    (tmp_path / "out" / resumed["cells"][0]["items_file"]).write_text('{"format_')
    assert result(*flags) == resumed
    shutil.rmtree(tmp_path / "out")
    assert result(*flags) == resumed


def test_a_cell_is_reused_only_if_its_answers_would_be_the_same(result, scored, tmp_path):
    shutil.copytree(LLADA / "adapter", tmp_path / "run")
    flags = (*TASK, "--lora_path=run", "--gen_lengths=4")
    result(*flags)
    result(*flags, "--batch_size=1", "--alg=confidence", "--labels=other")
    assert len(scored) == 1
    for count, change in enumerate(["--limit=3", "--alg=margin", "--dtype=bfloat16", "--pad_num=2"], start=2):
        result(*flags, change)
        assert len(scored) == count
    shutil.copytree(LLADA / "adapter-llama-names", tmp_path / "run", dirs_exist_ok=True)
    result(*flags)
    assert len(scored) == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--task"),
        (["--input=missing.jsonl"], "missing.jsonl"),
        (["--task=running_sum", "--input=x.txt"], "not both"),
        (["--task=running_sum", "--gen_lengths", 4, 10**6], "Lower --gen_lengths"),
        (["--task=running_sum", "--gen_lengths", 0], "--gen_lengths must be"),
        (["--task=running_sum", "--gen_lengths=4", "--blocks=5"], "more than the 4 slots"),
        (["--task=running_sum", "--gen_lengths=4", "--output_dir", LLADA / "config.json"], "is a file"),
        (["--task=running_sum", "--runs", LLADA, "./missing"], "missing"),
        (["--task=running_sum", "--num_fewshot=2"], "--num_fewshot"),
        (["--blocks=2", "--block_length=4"], "not both"),
        (["--runs", "a", "b", "--labels", "x"], "one name for each run"),
        (["--tokens_per_step=0"], "--tokens_per_step"),
        (["--steps=4"], "--steps"),
    ],
)
def test_mistakes_are_named_before_any_weights_load(rainbow, monkeypatch, flags, message):
    monkeypatch.setattr(Arm, "load", lambda _: pytest.fail("weights were loaded"))
    assert message in rainbow("sweep", "--model_path", LLADA, *flags, status=2)


def test_a_benchmarks_prompts_are_measured_before_any_weights_load(rainbow, tmp_path, monkeypatch):
    context = load(LLADA).spec.context
    (tmp_path / "data/gsm8k").mkdir(parents=True)
    write_jsonl(tmp_path / "data/gsm8k/test.jsonl", [{"question": "What is 3 + 1?", "answer": "#### 4"}])
    monkeypatch.setattr(Arm, "load", lambda _: pytest.fail("weights were loaded"))
    flags = "--task=gsm8k", "--data_dir=data", "--num_fewshot=0", f"--gen_lengths={context - 2}"
    assert "The longest prompt of gsm8k" in rainbow("sweep", "--model_path", LLADA, *flags, status=2)


def test_runs_get_the_shortest_names_that_differ():
    assert short_names(["model/a/pad0", "model/a/pad7/"]) == ["pad0", "pad7"]
    assert short_names(["model/a/pad7", "model/b/pad7"]) == ["a/pad7", "b/pad7"]


def test_the_interval_of_lengths_is_students():
    before, after = [12, 15, 9, 20, 17], [3, 15, 1, 8, 18]
    found = paired_means(before, after)
    assert (found["low"], found["high"]) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )
    assert standard_error(before) == pytest.approx(stats.sem(before))
    assert paired_means([3], [5]) == {"mean": 2, "low": None, "high": None}


@pytest.mark.parametrize(("gain", "loss"), [(0.3, 0.05), (0.1, 0.1), (0.04, 0.01)])
def test_the_interval_of_accuracies_covers_the_truth(gain, loss):
    n, covered = 50, []
    for gained in range(n + 1):
        for lost in range(n + 1 - gained):
            found = paired_shares(gained, lost, n)
            if found["low"] <= gain - loss <= found["high"]:
                covered.append([gained, lost, n - gained - lost])
    assert 0.93 < stats.multinomial.pmf(covered, n, [gain, loss, 1 - gain - loss]).sum() < 0.995
