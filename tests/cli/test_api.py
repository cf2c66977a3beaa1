"""The whole job from Python, which must give what the command line gives."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import rainbow_padding as rp
from helpers import LLADA, ROOT, read_jsonl, write_jsonl
from rainbow_padding.models.record import read_run
from rainbow_padding.objects import reference_to

pytestmark = pytest.mark.usefixtures("rainbow")

ROWS = [{"prompt": f"Say {n}", "response": "so " * n} for n in (1, 2, 3)]
CHATS = [
    [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["response"]}]
    for row in ROWS
]
QUICK = {"eval_steps": 0, "rows_per_step": 2, "lora_rank": 2, "warmup_steps": 0}
QUICK_FLAGS = [f"--{name}={value}" for name, value in QUICK.items()]


def weights(run):
    return Path(run, "adapter_model.safetensors").read_bytes()


def defined(source, name="f"):
    """Return what a notebook's cell defines."""
    cell = {"__name__": "__main__", "rp": rp}
    exec(source, cell)
    return cell[name]


def test_dir_lists_the_api():
    assert {"train", "evaluate", "load", "generate", "Task", "Item"} <= {*dir(rp)}
    assert all(getattr(rp, name).__name__ == name for name in rp.__all__)


def test_train_makes_the_run_of_the_command_line(rainbow):
    data = write_jsonl(Path("rows.jsonl"), ROWS)
    Path("flags.toml").write_text("pad_num = 3")
    run = rp.train(data=data, config=Path("flags.toml"), max_steps=np.int64(2), **QUICK)
    shutil.move(run, "from_python")
    rainbow("sft", "--data=rows.jsonl", "--pad_num=3", "--max_steps=2", *QUICK_FLAGS)
    assert read_run(run)["settings"] == read_run(Path("from_python"))["settings"]
    assert weights(run) == weights("from_python")
    assert rp.train(resume_dir="latest", max_steps=3).resolve() == run.resolve()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", {"pad_numb": 3}),
        ("sft", {"pad_num": "many"}),
        ("sft", {"pad_num": -1}),
        ("sft", {"data": "absent.jsonl"}),
        ("sft", {"lora_path": "latest"}),
        ("sweep", {"gen_length": 8}),
        ("sweep", {"input": "absent.jsonl"}),
    ],
)
def test_errors_are_those_of_the_command_line(rainbow, command, flags):
    printed = rainbow(command, *(f"--{name}={value}" for name, value in flags.items()), status=2)
    with pytest.raises(rp.UserError) as error:
        {"sft": rp.train, "sweep": rp.evaluate}[command](**flags)
    assert f"Error: {error.value}\n" in printed


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda: ROWS,
        lambda: CHATS,
        lambda: datasets.Dataset.from_dict({"messages": CHATS}),
        lambda: datasets.Dataset.from_dict({"n": [0, 1, 2]}).with_transform(
            lambda batch: {"messages": [CHATS[n] for n in batch["n"]]}
        ),
    ],
)
def test_rows_in_memory_train_and_resume_as_a_file_does(make_rows):
    flags = QUICK | {"lr_schedule": "constant"}
    rp.train(data=write_jsonl(Path("rows.jsonl"), ROWS), max_steps=3, output_dir="file", **flags)
    run = rp.train(data=make_rows(), max_steps=1, **flags)
    rp.train(resume_dir=run, max_steps=2)
    rp.train(resume_dir=run, max_steps=3, data=make_rows())
    assert weights(run) == weights("file")
    with pytest.raises(rp.UserError, match="--data"):
        rp.train(resume_dir=run, max_steps=4, data=ROWS[:2])


@pytest.mark.parametrize("data", [[], CHATS[0], {"train": ROWS}, [3.5]])
def test_what_is_no_list_of_chats_is_refused(data):
    with pytest.raises(rp.UserError, match="list"):
        rp.train(data=data)


def test_evaluate_gives_the_rows_of_the_command_line(rainbow):
    rainbow("sweep", "--limit=2", "--gen_lengths", 8, 32, "--algs=left_to_right", "--output_dir=shell")
    table = rp.evaluate(limit=2, gen_lengths=range(8, 33, 24), algs="left_to_right").to_pandas()
    cells = json.loads(Path("shell/sweep.json").read_text())["cells"]
    items = [
        item for cell in cells for item in json.loads(Path("shell", cell["items_file"]).read_text())["items"]
    ]
    assert [*table["gen_length"]] == [8, 8, 32, 32]
    for column in ("prompt", "text", "length", "correct"):
        assert [*table[column]] == [item[column] for item in items]


def test_prompts_may_be_a_list_or_a_dataset(rainbow):
    prompts = ["Hi", "[1, 2]", "None", " a\n"]
    write_jsonl(Path("in.jsonl"), [{"prompt": prompt} for prompt in prompts])
    rainbow("generate", f"--model_path={LLADA}", "--input=in.jsonl", "--output=out.jsonl", "--gen_length=4")
    expected = [row["text"] for row in read_jsonl("out.jsonl")]
    model = rp.load(model_path=LLADA)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    for given in (prompts, chats, datasets.Dataset.from_dict({"prompt": prompts})):
        assert [answer.text for answer in rp.generate(model, given, gen_length=4)] == expected
        assert [*rp.evaluate(model_path=LLADA, input=given, gen_lengths=4).to_pandas()["text"]] == expected
    assert rp.generate(model, []) == []


def test_a_chats_gold_answer_is_left_out_of_its_prompt():
    model = rp.load(model_path=LLADA)
    expected = rp.generate(model, [CHATS[2][:1]], gen_length=6)
    assert rp.generate(model, [CHATS[2]], gen_length=6) == expected
    assert rp.generate(model, [{"messages": CHATS[2]}], gen_length=6) == expected


@pytest.mark.parametrize("flags", [{"temperature": 3.0}, {"alg": "random"}, {"alg_temp": 3.0}])
def test_draws_are_new_unless_they_are_seeded(flags):
    model = rp.load(model_path=LLADA)

    def draw(**seed):
        answers = [
            rp.generate(model, "Hi", gen_length=12, full_trace=True, **flags, **seed) for _ in range(3)
        ]
        return [(*answer.canvas, *answer.reveal_step) for answer in answers]

    torch.manual_seed(1)
    draws = draw()
    assert len({*draws}) == 3 and len({*draw(seed=0)}) == 1
    torch.manual_seed(1)
    rp.generate(model, "Hi", gen_length=2)  # a greedy answer leaves the generator alone
    assert draw() == draws


def test_a_bare_adapter_is_given_its_padding():
    run = rp.train(data=ROWS, max_steps=1, pad_num=3, **QUICK)
    shutil.copytree(run, "bare", ignore=shutil.ignore_patterns("run.json", "checkpoints"))
    recorded = rp.load(lora_path=run)
    pad_ids = rp.padding_for(recorded).pad_ids
    question = "Sum mod 5: +3 +9 +4 +2"
    flags = {"gen_length": 24, "fill_tail": True, "alg": "left_to_right"}
    expected = rp.generate(recorded, question, **flags).canvas
    assert {*pad_ids} <= {*expected}
    for padding in ({"pad_num": 3}, {"pad_ids": pad_ids}, {"pad_num": 3, "scheme": rp.SchemeRule()}):
        model = rp.load("tiny_base", lora_path="bare", **padding)
        assert rp.generate(model, question, **flags).canvas == expected
    assert model.tokenizer.decode(model.tokenizer.encode("Hi")) == "Hi"


def test_objects_train_as_their_files_do_and_decode_in_a_new_process(rainbow):
    examples = ROOT / "docs/examples"
    names = {"scheme": "zigzag", "loss_weights": "even", "noise": "mirrored"}
    files = {flag: f"{examples / flag}.py:{name}" for flag, name in names.items()}
    objects = {flag: defined((examples / f"{flag}.py").read_text(), name) for flag, name in names.items()}
    flags = QUICK | {"data": ROWS, "pad_num": 4, "lr_schedule": "constant"}
    rp.train(**files, **flags, max_steps=2, output_dir="files")
    run = rp.train(**objects, **flags, max_steps=1)
    rp.train(**objects, resume_dir=run, max_steps=2)
    assert weights(run) == weights("files")
    script = f"""
import rainbow_padding as rp
model = rp.load(lora_path="{run}")
rp.generate(model, "Hi", gen_length=4, fast=True)
padding = rp.padding_for(model)
assert [padding.pad_ids.index(pad) for pad in padding.tail(9)[1:]] == [0, 1, 2, 3, 2, 1, 0, 1]
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_a_redefined_order_is_decoded_again(capsys):
    def is_reused(sign):
        order = defined(f"SIGN = {sign}\nf = lambda slots: SIGN * slots.place.float()")
        rp.evaluate(alg=order, limit=2, gen_lengths=4)
        return "Reusing" in capsys.readouterr().err

    assert [is_reused(sign) for sign in (1, 1, -1)] == [False, True, False]


def test_a_task_may_be_a_class_or_an_instance():
    class Echo(rp.Task):
        def __init__(self, settings=None, score=0.25):
            super().__init__(settings)
            self.score = score

        def read(self, split):
            return [rp.Item(f"Say {split} {n}", n) for n in range(2)]

        def grade(self, item, text):
            return {"correct": self.score}

    instance = Echo(score=1.0)
    state = dict(vars(instance))
    for task, score in ((Echo, 0.25), (instance, 1.0)):
        table = rp.evaluate(task=task, gen_lengths=4).to_pandas()
        assert [*table["correct"]] == [score, score] and [*table["gold"]] == [0, 1]
    assert vars(instance) == state


DEFINITIONS = [
    "def f(x): return x + 1",
    "def f(x, y=1): return x + y",
    "def f(x): return x in {'a', 'b', 'c', 1}",
    "K = 1\ndef f(x): return [K for _ in x]",
    "def g(): return f() + 1\ndef f(): return g()",
    "f = (lambda k: lambda x: k)(1)",
    "import functools\nf = functools.partial(max, 1)",
    "import functools\n@functools.cache\ndef g(): return 1\ndef f(): return g()",
    "import torch\nW = torch.full((2,), 1).half()\ndef f(): return W",
    "import torch\n@torch.no_grad()\ndef f(): return 1",
    "import numpy\nW = {'w': numpy.array([1])}\ndef f(): return W",
    "import re\nR = re.compile('1')\ndef f(): return R",
    "f = rp.SchemeRule(period=lambda ids: ids[1:])",
    "class B(rp.Task):\n @staticmethod\n def g(): return 1\nclass f(B): pass",
    "import functools\nclass f:\n @functools.cached_property\n def g(self): return 1",
    "import dataclasses\n@dataclasses.dataclass\nclass C:\n k: int\n def __call__(self): pass\nf = C(1)",
]


@pytest.mark.parametrize("source", DEFINITIONS)
def test_a_reference_follows_an_objects_content_alone(source):
    reference = reference_to(defined(source))
    assert reference_to(defined(f"\n\nplace = x = 5\n{source}")) == reference
    assert reference_to(defined(source.replace("1", "2"))) != reference


def test_a_reference_is_the_same_in_another_process():
    script = f"""
import rainbow_padding as rp
from rainbow_padding.objects import reference_to
for source in {DEFINITIONS}:
    exec(source)
    print(reference_to(f))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.split() == [reference_to(defined(source)) for source in DEFINITIONS]
