"""What lm-eval's flags, other harnesses' arguments and a task's files say is used or named."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest
from benchmark_tools import load_tasks, read_output

from helpers import FIXTURES, LLADA
from rainbow_padding.errors import UserError
from rainbow_padding.eval.core import model
from rainbow_padding.eval.harness import tasks
from rainbow_padding.eval.harness.config import combine
from rainbow_padding.eval.harness.model import HarnessModel


@pytest.fixture
def evaluate(rainbow, tmp_path, monkeypatch):
    """Run `eval` on a task of the user's own, without indexing lm-eval's thousands."""
    shutil.copytree(FIXTURES / "faults/lm_eval", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(tasks, "STOCK", tasks.STOCK / "ifeval")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")

    def run(flags, status=0):
        task = [] if "--tasks" in flags else ["--tasks=plain.yaml"]
        return rainbow(
            "eval", f"--model_path={LLADA}", "--gen_length=4", *task, *shlex.split(flags), status=status
        )

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 4294967296", "--seed must be from 0 to 2**32 - 1"),
        ("--verbosity loud", "--verbosity cannot be"),
        ("--gen_kwargs until=5", "until takes a string"),
        ("--gen_kwargs stop=[0]", "until takes a string"),
        ("--gen_kwargs do_sample=maybe", "do_sample takes true or false"),
        ("--gen_kwargs do_sample=False,temperature=1", "Keep one"),
        ("--gen_kwargs {bad", "--gen_kwargs cannot be"),
        ("""--model_args '{"steps": 2}' top_k=x""", "top_k cannot be 'x'"),
        ("--model_args mc_num=1000000000000", "--mc_num must be at most"),
        ("--model_args dual_cache=True", "needs use_cache=True"),
        ("--model_args classifier_free_guidance=2", "set cfg_scale"),
        ("--model_args factor=1.0", "Use threshold"),
        ("--limit 1e30", "--limit cannot be"),
        ("""--samples '{"plain": 5}'""", "--samples takes JSON"),
        ("""--samples '{"plain": []}'""", "--samples takes JSON"),
        ("--fewshot_as_multiturn banana", "--fewshot_as_multiturn cannot be 'banana'"),
        ("--use_cache rows.jsonl", "is a file"),
        ("--output_path ~no_such_user/out", "no user's"),
        ("--wandb_args step=last", "--wandb_args"),
        ("--hf_hub_log_args output_path=x", "--hf_hub_log_args"),
        ("--hf_hub_log_args push_samples_to_hub=True", "needs --log_samples"),
        ("--tasks helper.py", "helper.py cannot run"),
        ("--tasks needs_package.yaml", "pip install a_scorer_not_installed"),
    ],
)
def test_a_bad_value_is_named_before_the_weights_load(evaluate, monkeypatch, flags, message):
    monkeypatch.setattr(model, "load_model", None)
    assert message in evaluate(flags, status=2)


@pytest.mark.parametrize("line", ["limit: many", "model_args: [1]", "verbosity: 5", "seed: {a: 1}"])
def test_a_bad_value_in_a_config_file_is_named(evaluate, line):
    Path("config.yaml").write_text(line)
    assert line.partition(":")[0] in evaluate("--config config.yaml", status=2)


def test_what_has_no_effect_is_named(evaluate):
    with Path("plain.yaml").open("a") as file:
        file.write("generation_kwargs: {until: [], num_beams: 4}\n")
    printed = evaluate(
        "--check_integrity --data_dir . --wandb_config_args a=1 --live_length 4 "
        "--model_args steps=2,threshold=0.9,show_speed=True,cache=live"
    )
    warnings = "\n".join(line for line in printed.splitlines() if line.startswith("Warning"))
    for name in ("num_beams", "check_integrity", "data_dir", "wandb_config", "steps", "show_speed"):
        assert name in warnings
    assert "live_length" not in warnings


def test_model_args_on_the_command_line_join_those_of_a_config_file(evaluate):
    Path("config.yaml").write_text(f"model_args: lora_path={LLADA / 'adapter'},steps=4")
    evaluate("--config config.yaml --model_args steps=2 --output_path out")
    results, _ = read_output(Path("out"))
    assert (results["config"]["adapter"], results["settings"]["plain"]["steps"]) == (
        str(LLADA / "adapter"),
        2,
    )


def test_a_task_that_shuffles_gets_the_same_prompts_beside_another(evaluate):
    Path("shuffled.py").write_text(
        "import random, datasets\n"
        "def load(**_): return {'test': datasets.Dataset.from_dict({'q': [str(random.random())]})}\n"
        "def text(doc): return f'{doc} {random.random()}'\n"
    )
    for name in "ab":
        Path(f"{name}.yaml").write_text(
            f"task: {name}\ncustom_dataset: !function shuffled.load\ndoc_to_text: !function shuffled.text\n"
            "test_split: test\ndoc_to_target: q"
        )
    evaluate("--tasks b.yaml --log_samples --output_path alone")
    evaluate("--tasks a.yaml b.yaml --log_samples --output_path both")
    assert read_output(Path("alone"))[1]["b"] == read_output(Path("both"))[1]["b"]


def test_fast_dllm_s_switch_is_a_cache_and_no_folder(evaluate):
    evaluate("--model_args use_cache=True,block_length=2 --output_path out")
    assert read_output(Path("out"))[0]["settings"]["plain"]["cache"] == "prefix"
    assert not Path("True").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"use_cache": True, "dual_cache": True}, {"cache": "dual"}),
        ({"use_cache": False, "dual_cache": False, "save_dir": None}, {"cache": "none"}),
        ({"use_cache": "./True"}, {"use_cache": "./True"}),
        (
            {"diffusion_steps": 8, "alg": "confidence_threshold", "use_cache": "true"},
            {
                "steps": 8,
                "alg": "confidence_threshold",
                "cache": "prefix",
                "threshold": 0.9,
                "block_length": 32,
            },
        ),
        ({"nll_type": "mc", "log_type": "ftb", "classifier_free_guidance": 1.0, "sampling_eps": 1e-3}, {}),
    ],
)
def test_other_harnesses_arguments_keep_their_meaning(arguments, expected):
    assert combine(arguments) == expected


def test_lists_choices_and_none_are_model_args():
    arguments = "void_limits=[0.5,0.25],decoder=void,cache=live,batch_size=None,top_p=none"
    sampler = HarnessModel.create_from_arg_string(f"model_path={LLADA},{arguments}").settings.sampler
    assert (sampler.void_limits, sampler.decoder, sampler.cache) == ((0.5, 0.25), "void", "live")
    assert sampler.batch_size is sampler.top_p is None


def test_a_package_that_only_the_grader_imports_is_named_and_the_answers_stay(evaluate):
    Path("helper.py").write_text("def go(doc, answers):\n    import a_scorer_not_installed\n")
    assert "pip install a_scorer_not_installed" in evaluate("--tasks needs_package.yaml", status=2)
    Path("helper.py").write_text("def go(doc, answers):\n    return {'exact_match': 1}\n")
    assert "Reusing 1 of 1" in evaluate("--tasks needs_package.yaml")


def too_many_requests():
    error = OSError("429 Too Many Requests")
    error.response = SimpleNamespace(status_code=429)
    return error


@pytest.mark.parametrize(
    ("task", "error", "advice"),
    [
        ("ifeval", ModuleNotFoundError(name="langdetect"), r"pip install 'lm-eval\[ifeval\]'"),
        (
            "ifeval",
            FileNotFoundError("Module 'code_eval' doesn't exist on the Hub"),
            "--confirm_run_unsafe_code",
        ),
        ("ifeval", ConnectionError(), r"`hf auth login`\.$"),
        ("gsm8k", too_many_requests(), "limits requests.*--data_dir"),
    ],
)
def test_a_task_that_cannot_load_says_what_it_lacks(monkeypatch, task, error, advice):
    def fail(*_):
        raise error

    monkeypatch.setattr(tasks.TaskManager, "_load_spec", fail)
    with pytest.raises(UserError, match=advice):
        load_tasks([task])
