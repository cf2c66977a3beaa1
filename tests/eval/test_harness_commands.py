"""`eval`, and the authors' script for it."""

import json
import os
import re
import resource
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from benchmark_tools import read_output, write_benchmarks
from lm_eval.loggers import EvaluationTracker
from trials.forks import two_ranks

from helpers import DREAM, LLADA, ROOT, load
from rainbow_padding.cli import main
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.errors import UserError
from rainbow_padding.eval.core import answers, model
from rainbow_padding.eval.harness import output
from rainbow_padding.eval.harness.settings import AUTHORS_SWITCH
from rainbow_padding.eval.harness.tasks import TaskLoader
from rainbow_padding.files import locked


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_benchmarks(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def command(data):
    """Random shots, tokens and masks, on prompts of unequal length."""
    flags = "--tasks gsm8k,mmlu,hellaswag --limit 3 --gen_length 6 --temperature 1 --mc_num 3 --cfg_scale 0.5"
    flags += " --num_fewshot 1 --apply_chat_template --log_samples"
    (data / "hellaswag/train.jsonl").write_bytes((data / "hellaswag/validation.jsonl").read_bytes())
    return ["eval", "--model_path", str(LLADA), "--data_dir", str(data), *flags.split()]


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    main([*command, "--batch_size", "1", "--output_path", str(folder)])
    return folder


def assert_same(folder, other):
    scores, samples = read_output(folder)
    expected_scores, expected = read_output(other)
    assert samples.keys() == {"gsm8k", "mmlu_anatomy", "hellaswag"}
    for key in ("results", "statistics", "task_hashes"):
        assert scores[key] == expected_scores[key]
    assert samples["gsm8k"] == expected["gsm8k"]
    for task in ("mmlu_anatomy", "hellaswag"):
        actual, wanted = (
            [float(r[0][0]) for row in by_task[task] for r in row["resps"]] for by_task in (samples, expected)
        )
        assert actual == pytest.approx(wanted, abs=1e-3)


def test_the_batch_size_changes_nothing(rainbow, command, unbroken, tmp_path):
    rainbow(*command, "--batch_size", 8, "--output_path", tmp_path)
    assert_same(tmp_path, unbroken)


def run_with_tasks_in_the_first_process_only(arguments):
    if os.environ["RANK"] != "0":
        TaskLoader.load = None
    main(arguments)


@pytest.mark.slow
def test_two_processes_change_nothing(command, unbroken, tmp_path):
    fresh = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    for rank in two_ranks(
        tmp_path,
        run_with_tasks_in_the_first_process_only,
        [*map(str, command), "--device=cpu", "--output_path=out"],
        **fresh,
    ):
        rank.finish()
    assert read_output(tmp_path / "out")[0]["config"]["processes"] == 2
    assert_same(tmp_path / "out", unbroken)


@pytest.mark.parametrize("has_output", [True, False])
def test_an_interrupted_evaluation_resumes(
    rainbow, fresh_cache, command, unbroken, tmp_path, monkeypatch, has_output
):
    command = [*command, "--output_path=out"] if has_output else command[:-1]
    append = answers._append_answer
    added = []

    def append_until_killed(path, name, answer):
        append(path, name, answer)
        added.append(name)
        if len(added) == 9:
            raise KeyboardInterrupt

    monkeypatch.setattr(answers, "_append_answer", append_until_killed)
    rainbow(*command, status=130)
    for path in tmp_path.rglob("*.jsonl"):
        path.write_bytes(path.read_bytes()[:-9])
    assert "Reusing 2 of 3" in rainbow(*command, "--batch_size", 2)
    assert len(added) == 3 + 24 + 2  # only the two torn lines were computed again
    assert not list((tmp_path / "cache").rglob("*.jsonl"))
    if has_output:
        assert_same(tmp_path / "out", unbroken)


@pytest.mark.parametrize("line", ["eval --tasks=running_sum", "eval-paper --model_type=tiny_base"])
def test_a_larger_limit_decodes_only_the_new_prompts(rainbow, line):
    flags = f"{line} --gen_length=4 --output_path=out".split()
    assert "Reusing" not in rainbow(*flags, "--limit=2")
    assert "Reusing 2 of 3 answers from out/answers" in rainbow(*flags, "--limit=3")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], [True, False]),
        (["--lora_path", LLADA / "adapter"], [True, True]),
        (["--lora_path", LLADA / "adapter", "--apply_chat_template", "false"], [False, False]),
    ],
)
def test_a_second_task_takes_no_chat_template_away(rainbow, data, tmp_path, flags, expected):
    base = shutil.copytree(LLADA, tmp_path / "base")
    shutil.copytree(LLADA / "base-tokenizer", base, dirs_exist_ok=True)
    line = "eval --tasks running_sum,gsm8k --model_path base --num_fewshot 0 --limit 1 --gen_length 2 --log_samples"
    rainbow(*line.split(), "--data_dir", data, "--output_path=out", *flags)
    results, samples = read_output(tmp_path / "out")
    for name, is_chat in zip(("running_sum", "gsm8k"), expected, strict=True):
        prompt = samples[name][0]["arguments"]["gen_args_0"]["arg_0"]
        assert (">user<" in prompt) == results["protocol"][name]["chat_template"] == is_chat


@pytest.mark.parametrize(
    "line",
    ["eval --output_path", "eval-paper --model_type=tiny_base --output_path", "eval-tasks --output_dir"],
)
def test_a_folder_that_another_job_writes_to_is_refused(rainbow, tmp_path, line):
    with locked(tmp_path / "out"):
        assert "Another job" in rainbow(*line.split(), "out", "--limit=1", status=2)
    assert [path.name for path in (tmp_path / "out").glob("[!.]*")] == []


@pytest.mark.parametrize("switch", [[], ["--apply_chat_template", "false"]])
def test_the_authors_command(switch, data, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    log = output.log
    logged = []

    def log_and_look(logger, *arguments):
        log(logger, *arguments)
        logged.append(
            (logger.run.project, logger.run.entity, "humaneval_instruct/empty_share" in logger.wandb_results)
        )

    monkeypatch.setattr(output, "log", log_and_look)
    line = (
        "--tasks humaneval_instruct --model llada_dist --batch_size 1 --log_samples --confirm_run_unsafe_code"
    )
    model_args = (
        f"model_path='{LLADA}',steps=4,gen_length=4,block_length=4,lora_path='{LLADA / 'adapter'}',device='cpu',"
        f"wandb_log={not switch},wandb_project='p',wandb_entity='e',"
        "max_length=4096,mc_num=128,is_check_greedy=False,cfg=0,remasking=low_confidence"
    )
    extra = [
        "--output_path",
        str(tmp_path),
        "--data_dir",
        str(data),
        "--samples",
        '{"humaneval_instruct": [3, 1]}',
    ]
    monkeypatch.setattr(sys, "argv", ["script", *line.split(), "--model_args", model_args, *extra, *switch])
    monkeypatch.setattr(sys, "path", list(sys.path))
    runpy.run_path(str(ROOT / "eval/eval_llada_instruct.py"), run_name="__main__")
    scores, samples = read_output(tmp_path)
    sample = samples["humaneval_instruct"][1]
    prompt = sample["arguments"]["gen_args_0"]["arg_0"]
    assert (sample["doc_id"], sample["statistics"]["forward_passes"]) == (3, 4)
    assert prompt.endswith('"""Add 3."""\n\n')
    assert ("assistant<|end_header_id|>\n\nHere is the completed function" in prompt) == (not switch)
    assert (scores["config"]["device"], scores["config"]["dtype"]) == ("cpu", "float32")
    assert scores["settings"]["humaneval_instruct"]["gen_length"] == 4
    assert logged == ([] if switch else [("p", "e", True)])


@pytest.mark.parametrize(
    ("line", "turns"),
    [
        ("eval-paper --benchmarks gsm8k --apply_chat_template", 1),
        ("eval-paper --benchmarks gsm8k --apply_chat_template --fewshot_as_multiturn", 3),
        ("eval-paper --benchmarks gsm8k --apply_chat_template false", 0),
        ("eval --tasks gsm8k --log_samples --apply_chat_template", 3),
        (f"eval --tasks gsm8k --log_samples {AUTHORS_SWITCH}", 1),
        (f"eval --tasks gsm8k --log_samples {AUTHORS_SWITCH} --fewshot_as_multiturn true", 3),
        (f"eval --tasks gsm8k --log_samples {AUTHORS_SWITCH} --config many.yaml", 3),
    ],
)
def test_examples_share_the_question_s_turn_in_the_paper_s_protocol(rainbow, data, tmp_path, line, turns):
    (tmp_path / "many.yaml").write_text("fewshot_as_multiturn: true")
    flags = (
        f"--model_path {LLADA} --data_dir {data} --num_fewshot 2 --limit 1 --gen_length 2 --output_path out"
    )
    printed = rainbow(*line.split(), *flags.split())
    results, samples = read_output(tmp_path / "out")
    prompt = samples["gsm8k"][0]["arguments"]["gen_args_0"]["arg_0"]
    assert (prompt.count(">user<"), prompt.count("Question: ")) == (turns, 3)
    assert len(re.findall(r"\nAnswer: Add.\n#### \d+\n\nQuestion: ", prompt)) == (0 if turns == 3 else 2)
    assert (
        results["protocol"]["gsm8k"]
        == samples["gsm8k"][0]["protocol"]
        == {
            "prompt": "lm-eval gsm8k",
            "grader": "lm-eval 0.4.13 exact_match,strict-match and exact_match,flexible-extract",
            "shots": 2,
            "fewshot_as_multiturn": turns == 3,
            "chat_template": turns > 0,
        }
    )
    assert f"2-shot, {['no chat template', 'one user turn', '', 'a turn for each'][turns]}" in printed


@pytest.mark.parametrize(
    "line", ["eval --tasks gsm8k --log_samples", "eval-paper --benchmarks gsm8k"], ids=["eval", "paper"]
)
@pytest.mark.parametrize("cut", ["results", "samples"])
def test_a_full_disk_is_no_success_and_loses_no_answer(rainbow, data, tmp_path, monkeypatch, line, cut):
    name = {"results": "save_results_aggregated", "samples": "save_results_samples"}[cut]
    save = getattr(EvaluationTracker, name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def save_with_little_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
        try:
            save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    flags = f"{line} --model_path {LLADA} --data_dir {data} --num_fewshot 0 --gen_length 2 --output_path out"
    with monkeypatch.context() as patch:
        patch.setattr(EvaluationTracker, name, save_with_little_room)
        assert "The disk is full" in rainbow(*flags.split(), status=2)
    assert {path.name for path in (tmp_path / "out").iterdir()} - {".lock"} == {"answers"}
    assert "Reusing 5 of 5" in rainbow(*flags.split())
    assert len(read_output(tmp_path / "out")[1]["gsm8k"]) == 10


def test_a_failed_upload_is_an_error_after_the_files_are_saved(tmp_path):
    def refuse(**_):
        raise ConnectionError("no route")

    tracker = EvaluationTracker(output_path=str(tmp_path / "scores.json"))
    tracker.api = SimpleNamespace(create_repo=refuse)
    tracker.push_results_to_hub = True
    with pytest.raises(UserError, match=r"sent to the hub\. no route"):
        output.save(tracker, {"results": {}}, {})
    (path,) = tmp_path.iterdir()
    assert path.name.startswith("scores_")
    assert json.loads(path.read_text())["results"] == {}


def test_tables_and_uploads_have_no_local_path(rainbow, data, tmp_path, monkeypatch):
    uploads = []
    hub = SimpleNamespace(
        create_repo=lambda **_: None,
        upload_file=lambda path_or_fileobj, **_: uploads.append(Path(path_or_fileobj).read_text()),
    )
    monkeypatch.setattr(EvaluationTracker, "_api", lambda *_: hub)
    monkeypatch.setattr(EvaluationTracker, "recreate_metadata_card", lambda _: None)
    flags = f"--model_path {LLADA} --lora_path {LLADA / 'adapter'} --data_dir {data} --limit 1 --gen_length 2"
    for line in (
        "eval --tasks gsm8k --num_fewshot 0 --hf_hub_log_args push_results_to_hub=True hub_results_org=me",
        "eval-paper --benchmarks gsm8k --num_fewshot 0",
        "eval-tasks --task gsm8k --bare_prompt",
    ):
        rainbow(*line.split(), *flags.split())
    tables = [path.read_text() for pattern in ("*.csv", "*.tex") for path in tmp_path.rglob(pattern)]
    assert len(tables) == 6 and json.loads(*uploads)["config"]["adapter"] == "adapter"
    assert not any(str(folder) in text for text in tables + uploads for folder in (ROOT, data))


def test_the_work_is_stated_before_the_weights_load(rainbow, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(model, "load_model", interrupt)
    monkeypatch.setattr("rainbow_padding.cost.QUIET_BELOW_TOKENS", 0)
    flags = f"--model_path {LLADA} --data_dir {data} --num_fewshot 0 --limit 2 --gen_length 8 --steps 4"
    printed = rainbow("eval-paper", "--benchmarks", "gsm8k", "mmlu", *flags.split(), status=130)
    encoder = ChatEncoder(load(LLADA).spec)
    chats = [[{"role": "user", "content": f"Question: {q} and 2.\nAnswer:"}] for q in ("add 0", "Now add 1")]
    tokens = sum(4 * (len(encoder.prompt(chat)) + 8) for chat in chats)
    assert f"gsm8k, 2 items: 2 answers, in at most 8 forward passes over {tokens} tokens." in printed
    assert "mmlu, 2 items: 8 answers, in at most 2 forward passes" in printed
    assert "Work: 10 answers" in printed
    assert "with other results: --fast, --limit, a lower --gen_length" in printed
    assert "gsm8k, 2 items: 2 answers" in rainbow("eval", "--tasks=gsm8k", *flags.split(), status=130)


def test_sampler_flags_and_model_args_mix(rainbow, data, tmp_path):
    rainbow(
        *f"eval --tasks gsm8k --limit 1 --model_path {DREAM} --data_dir {data} --output_path out".split(),
        *["--fast", "--cache", "prefix", "--model_args", "threshold=0.5", "--gen_kwargs", "max_gen_toks=8"],
    )
    resolved = read_output(tmp_path / "out")[0]["settings"]["gsm8k"]
    assert [resolved[name] for name in ("fill_tail", "cache", "threshold", "gen_length")] == [
        True,
        "prefix",
        0.5,
        8,
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_args gen_lenght=8", "Did you mean gen_length"),
        ("--model_args steps=many", "steps cannot be 'many'"),
        ("--model_args steps=4 --steps 8", "steps is given twice"),
        ("--model_args mask_id=7", "mask_id is 7"),
        ("--model hf", "run lm-eval itself"),
        ("--tasks humaneval_instruct", "--confirm_run_unsafe_code"),
        ("--gen_length 1000", "gsm8k, document 4: the prompt"),
        ("--gen_length 8 --tasks hellaswag --max_length 9", "over max_length"),
        ("--num_fewshot 6", "too few for --num_fewshot 6"),
        ("--gen_length 8 --tasks minerva_math500 --num_fewshot 5", "has 4 examples"),
        ("--limit -1", "--limit cannot be"),
        ('--samples {"gsm8k":[5]}', "documents 0 to 4"),
        ("--log_samples", "--output_path"),
        (f"--gen_length 8 --output_path {ROOT / 'main.py'}", "is a file"),
    ],
)
def test_mistakes_are_named_before_the_weights_load(rainbow, data, monkeypatch, flags, message):
    monkeypatch.setattr(model, "load_model", None)
    usual = ["eval", "--model_path", LLADA, "--data_dir", data, "--tasks", "gsm8k", "--num_fewshot", 0]
    assert message in rainbow(*usual, *flags.split(), status=2)


def test_help_imports_nothing_heavy():
    code = "import sys, rainbow_padding.eval.harness.settings; print({'torch', 'datasets'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
