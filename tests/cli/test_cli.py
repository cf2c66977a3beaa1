"""The command line and the Python API, on the embedded model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rainbow_padding as rp
from helpers import LLADA, ROOT, read_jsonl, write_jsonl
from rainbow_padding.cli import COMMANDS, main
from rainbow_padding.commands.settings import GenerateSettings
from rainbow_padding.data.tasks import running_sum
from rainbow_padding.eval.commands.task_settings import EvalTasksSettings
from rainbow_padding.files import replacing
from rainbow_padding.flags import parse
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.models.settings import D2_STAGE_2


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from rainbow_padding.cli import main
for arguments in [["--help"], *([name, flag] for name in {list(COMMANDS)} for flag in ("--help", "--help-all"))]:
    with contextlib.suppress(SystemExit):
        main(arguments)
assert not sys.modules.keys() & {{"torch", "transformers", "datasets", "numpy", "matplotlib"}}
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--pad_num" in result.stdout and "--gen_length" in result.stdout


@pytest.mark.parametrize(
    ("words", "fast"),
    [("--fast", True), ("--fast=true", True), ("--fast 0", False), ("--fast=False", False), ("", False)],
)
def test_switches_and_values_in_each_spelling(words, fast):
    settings = parse(
        GenerateSettings, [*words.split(), "--prompt", "None", "--gen-length=5", "--top_k", "3"], "x"
    )
    assert (settings.sampler.fast, settings.prompt, settings.sampler.gen_length, settings.sampler.top_k) == (
        fast,
        "None",
        5,
        3,
    )


@pytest.mark.parametrize(
    ("kind", "words", "idle"),
    [
        (RLSettings, "--recipe gsm8k --method diffu-grpo", []),
        (RLSettings, "--recipe gsm8k --method diffu-grpo --segments 8", ["segments"]),
        (RLSettings, "--recipe gsm8k --segments 2 --epochs 1 --cache dual", []),
        (RLSettings, f"--model_path {D2_STAGE_2} --segments 2 --cache dual", ["cache", "segments"]),
        (RLSettings, "--data_dir data", ["data_dir"]),
        (SFTSettings, "--full_finetune --max_steps 5 --gradient_accumulation_steps 2", []),
        (SFTSettings, "--full_finetune --lora_rank 4 --max_steps 5 --epochs 2", ["epochs", "lora_rank"]),
        (SFTSettings, "--gradient_accumulation_steps 2 --rows_per_step 6", ["rows_per_step"]),
        (SFTSettings, "--wandb_entity team", ["wandb_entity"]),
        (EvalTasksSettings, "--train_data rows.csv", ["train_data"]),
        (EvalTasksSettings, "--train_data rows.csv --checkpoints run", []),
    ],
)
def test_only_a_flag_that_is_given_in_vain_is_warned_of(capsys, kind, words, idle):
    parse(kind, words.split(), "rainbow")
    assert sorted(re.findall(r"--(\w+) has no effect", capsys.readouterr().err)) == idle


def test_the_default_command_trains_the_embedded_model(rainbow, tmp_path):
    first_line = rainbow("--pad_num=7", "--max_steps=1", "--eval_steps=0").splitlines()[0]
    assert "tiny_base" in first_line and "--model_type=llada_base" in first_line
    (run,) = (tmp_path / "model/tiny_base").iterdir()
    assert rp.padding_for(rp.load(lora_path=run)).min_tail_length == 8
    assert "llada_base" not in rainbow("generate", "--lora_path", run, "--prompt=Hi", "--gen_length=2")


def test_generate_writes_a_row_per_prompt_in_order(rainbow, tmp_path):
    model = rp.load(model_path=LLADA)
    chat = [{"role": "user", "content": "A much longer prompt, 雨 🌈"}]
    rows = [{"prompt": "Hi"}, {"messages": chat}, {"input_ids": [3, 4, 5]}]
    rainbow(
        "generate",
        "--model_path",
        LLADA,
        "--input",
        write_jsonl(tmp_path / "in.jsonl", rows),
        "--output=out/a.jsonl",
        "--gen_length=6",
    )
    expected = [rp.generate(model, [prompt], gen_length=6)[0] for prompt in ("Hi", chat, [3, 4, 5])]
    for row, answer in zip(read_jsonl(tmp_path / "out/a.jsonl"), expected, strict=True):
        for name in ("text", "output_ids", "length", "forward_passes"):
            assert row[name] == getattr(answer, name)
    assert expected[0].text.split()[0] in rainbow(
        "generate", "--model_path", LLADA, "--prompt=Hi", "--gen_length=6", "--show"
    )


def test_generate_replaces_its_own_output_and_nothing_else(rainbow, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Ho"}])
    output = tmp_path / "out.jsonl"
    command = "generate", "--input=in.jsonl", "--gen_length=4", "--output=out.jsonl"

    def assert_refused(*flags):
        before = output.read_bytes()
        assert "--output out.jsonl holds something other" in rainbow(*command, *flags, status=2)
        assert output.read_bytes() == before and not (tmp_path / ".unfinished").exists()

    output.touch()
    rainbow(*command)
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi"}, {"prompt": "Ha"}])
    rainbow(*command, "--batch_size=1", f"--input={tmp_path}/in.jsonl", f"--output={output}")
    assert len(read_jsonl(output)) == 2
    for flag in ("--input=other.jsonl", "--gen_length=5", f"--model_path={LLADA}"):
        assert_refused(flag)
    rows = read_jsonl(output)
    write_jsonl(output, [row | {"my_grade": 1} for row in rows])
    assert_refused()
    (tmp_path / ".out.jsonl.receipt").unlink()
    write_jsonl(output, rows)
    assert_refused()
    output.write_bytes((LLADA / "adapter/adapter_model.safetensors").read_bytes())
    assert_refused()
    rainbow(*command, "--output=/dev/null")


def test_an_output_that_appears_during_the_work_is_kept(tmp_path):
    output = tmp_path / "out.txt"
    with pytest.raises(rp.UserError, match="--output"), replacing(output, "job") as scratch:
        scratch.write_text("late")
        output.write_text("early")
    assert output.read_text() == "early"


def test_the_canvas_ends_its_line_in_a_log(capsys):
    main(["generate", "--prompt=Hi", "--gen_length=2", "--show", "--logits_eos_inf"])
    canvas, _, _ = capsys.readouterr().err.partition("Warning")
    assert canvas.strip() and canvas.endswith("\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train", "no command 'train'"),
        ("--pad_numb=7", "--pad_numb"),
        ("--pad_num", "--pad_num needs a value"),
        ("--pad_num 3 4", "--pad_num takes one value"),
        ("--pad_num=many", "--pad_num cannot be 'many'"),
        ("--canvas=wide", "'paper'"),
        ("--adam_betas 0.5", "--adam_betas cannot be"),
        ("sft rows.jsonl", "rows.jsonl follows no flag"),
        ("export --output_dir=out", "--lora_path is required"),
        ("sweep --gen_length=8", "Did you mean --gen_lengths"),
        ("--data=absent.jsonl", "absent.jsonl"),
        ("--model_type=llada_base", "hub did not supply it"),
        ("--model_path=/no/such/model", "no such folder"),
        ("--pad_num=99", "more pad ids"),
        ("--max_length=9999", "over the context"),
        ("--learning_rate=nan", "--learning_rate"),
        ("--lora_targets=o_proj", "no linear module o_proj"),
        ("--resume_dir=absent", "no such folder"),
        ("--device=cuda:99", "GPUs"),
        ("generate", "--prompt TEXT or --input FILE"),
        ("generate --input=absent.jsonl", "absent.jsonl"),
        ("generate --prompt=Hi --gen_length=9999", "over the context"),
        (f"generate --prompt=Hi --model_type=tiny_base --lora_path={LLADA}/adapter", "does not fit"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(rainbow, tmp_path, arguments, cause):
    assert cause in rainbow(*arguments.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_the_collator_serves_another_trainer():
    model = rp.load().requires_grad_()
    batch = rp.PaddingCollator(rp.padding_for(model, 3))(
        [rp.encode(model, "Sum mod 5: +1 +2", "So answer 3")]
    )
    masked = batch["labels"] != -100
    assert batch["labels"][masked][3:].tolist() == [model.spec.tokens.eos, *model.spec.tokens.free[:3]]
    logits = model(
        batch["input_ids"].masked_fill(masked, model.spec.tokens.mask),
        masked,
        visible=batch["attention_mask"],
    )
    torch.nn.functional.cross_entropy(logits, batch["labels"][masked]).backward()
    assert all(weight.grad.any() for weight in model.parameters())
    with pytest.raises(rp.UserError, match="Unknown setting gen_lenght"):
        rp.generate(model, "Hi", gen_lenght=4)


def test_the_embedded_model_is_small_encodes_any_text_and_knows_its_task():
    model = rp.load()
    assert sum(path.stat().st_size for path in model.spec.folder.iterdir()) <= 3e6
    text = "Any  text:\n\tcafé 雨 🌈"
    assert model.spec.tokenizer.decode(model.spec.tokenizer.encode(text)) == text
    questions = running_sum.held_out_questions("test", 20)
    assert not {chat[0]["content"] for chat in running_sum.training_chats(2000, seed=0)} & set(questions)
    answers = rp.generate(model, questions, gen_length=32, alg="left_to_right")
    assert (
        sum(running_sum.is_correct(q, answer.text) for q, answer in zip(questions, answers, strict=True))
        >= 18
    )


def test_pretraining_writes_a_model_that_loads(rainbow, tmp_path):
    rainbow("pretrain", "--max_steps=2", "--output_dir=base")
    assert rp.load(model_path=tmp_path / "base").spec.architecture == rp.load().spec.architecture


def python_block(holding):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    return next(block for block in blocks if holding in block)


def test_the_python_page_runs_as_written():
    names = {}
    exec(python_block("rp.load()  #").replace("rp.load()", "rp.load(device='cpu')"), names)
    assert names["answer"].text.endswith("answer 3")


def test_home_folders_and_lists_with_commas():
    flags = ["--output_dir=~/run", "--adam_betas", "0.5,0.25", "--data", "a,b.csv", "c.csv"]
    settings = parse(SFTSettings, flags, "rainbow")
    assert (settings.training.output_dir, settings.training.adam_betas) == (Path.home() / "run", (0.5, 0.25))
    assert settings.corpus.data == ("a,b.csv", "c.csv")


def test_encode_trims_an_answer_as_sft_does():
    model = rp.load()
    assert rp.encode(model, "Hi", " So +1 =1\n") == rp.encode(model, "Hi", "So +1 =1")
    assert rp.encode(model, "Hi", "So +1 =1<|im_end|>\n") == rp.encode(model, "Hi", "So +1 =1")
