"""Freeze a release: python tests/compat/freeze.py CHECKOUT

Runs the code in CHECKOUT, and writes what it promises and what it stores to a new folder here, named for its
version. The files are the release's own, but for these changes:

- Absolute paths are made relative, and the checkpoints' checksums follow.
- Locks, plots and HTML reports are left out.
- The export keeps only the files and tensors that differ from its base's.
"""

import hashlib
import json
import os
import pkgutil
import re
import shutil
import signal
import sys
import tempfile
import tomllib
from itertools import count, product
from pathlib import Path
from unittest import mock

if __name__ != "__main__" or len(sys.argv) != 2:
    sys.exit(__doc__)
CHECKOUT = Path(sys.argv[1]).resolve()
sys.path[:0] = [str(CHECKOUT), str(Path(__file__).resolve().parent.parent)]
sys.dont_write_bytecode = True
os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")

from safetensors.torch import load_file, save_file  # noqa: E402
from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

import rainbow_padding as rp  # noqa: E402
from compat import probes  # noqa: E402
from rainbow_padding.cli import COMMANDS  # noqa: E402

REQUIRED = {
    "generate": "--prompt=Hi",
    "export": "--lora_path=run --output_dir=out",
    "study": "--grid=schemes",
    "score": "--input=rows.jsonl",
    probes.RL_TRIAL: "--data_dir=data",
}
IMPORTS = [
    *(f"rainbow_padding:{name}" for name in rp.__all__),
    "rainbow_padding.data.tasks.task:Item",
    "rainbow_padding.data.tasks.task:Task",
    "rainbow_padding.data.tasks.registry:load_task",
    "rainbow_padding.data.tasks.settings:TaskSettings",
]
TASKS = ("gsm8k", "math500", "countdown", "sudoku", "running_sum")
RL_RECIPES = (*TASKS[:4], *(f"sudoku-n{2**n}" for n in range(1, 7)), "any-order-gsm8k")

SMALL = "--lora_rank=1 --lora_alpha=2 --lora_targets=q_proj --lora_dropout=0 --learning_rate=3e-3"
SMALL += " --warmup_steps=0 --eval_steps=0 --device=cpu"
RL = "--group_size=4 --rows_per_step=8 --inner_iterations=2"
OWN_TASK = "--task=vowels.py"
RUNS = {
    "sft-random": "sft --data=equal.jsonl --canvas=random --max_length=96 --rows_per_step=6 --fully_masked=0.2",
    "sft-grouped": "sft --data=prepared --canvas=grouped --rows_per_step=12 --scheme=random --train_pad_rows=on",
    "sft-dream": "sft --data=chats.jsonl --model_path=dream --rows_per_step=12",
    "sft-on-top": "sft --data=chats.jsonl --lora_path=sft-grouped --rows_per_step=4",
    "any-order": "any-order-sft --data=chats.jsonl --block_length=4 --rows_per_step=4 --pad_num=3",
    "rl-stepmerge": f"rl {RL} --gen_length=16 --segments=2",
    "rl-diffu-grpo": f"rl {RL} {OWN_TASK} --method=diffu-grpo",
    "rl-any-order": f"rl {RL} {OWN_TASK} --lora_path=any-order",
}
STORES = {
    "prepare": "prepare --data=chats.jsonl --max_length=64 --output_dir=prepared",
    "export": "export --lora_path=sft-random --output_dir=export",
    "sweep": "sweep --model_type=tiny_base --model_path=base --lora_path=sft-random --gen_lengths=16 --limit=2 "
    "--output_dir=sweep --device=cpu",
    "study": "study --grid=grid.toml --gen_lengths=16 --limit=2 --output_dir=study --device=cpu",
    "eval-tasks": "eval-tasks --model_type=tiny_base --model_path=base --lora_path=sft-random --gen_length=16 "
    "--limit=2 --output_dir=generations --device=cpu",
    "eval": "eval --tasks=running_sum --lora_path=sft-random --gen_length=16 --limit=2 --use_cache=answers "
    "--device=cpu",
}
LIKELIHOOD = "lora_path=sft-random,mc_num=2,use_cache=answers,device=cpu"
VOWELS = """from rainbow_padding.data.tasks.task import Item, Task


class Vowels(Task):
    gen_length = 8

    def read(self, split):
        return [Item(f"{split} {'!' * n}", None) for n in range(12)]

    def grade(self, item, text):
        return {"correct": "e" in text}

    def reward_parts(self, item, text):
        return {"vowels": sum(map(text.count, "aeiou")) / 8, "length": len(text) / 32}
"""
GRID = """format_version = 1
seeds = [1]

[sft]
lora_rank = 1
lora_targets = ["q_proj"]
train_pad_rows = "off"
rows_per_step = 2
max_steps = 1
eval_steps = 0

[rl]
lora_rank = 1
lora_targets = ["q_proj"]
group_size = 2
rows_per_step = 2
gen_length = 8
max_steps = 1
eval_steps = 0

[arms]
Rainbow = { pad_num = 3 }
RL = { command = "rl", start = "Rainbow" }
"""


def run(line, status=0):
    found, printed = probes.call(*line.split())
    assert found == status, f"{line}\n{printed}"
    return printed


def write(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_by_line(path, mapping):
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in mapping.items())
    path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")


def freeze_flags():
    found = {}
    for command in [*COMMANDS, probes.RL_TRIAL]:
        required = REQUIRED.get(command, "").split()
        values, choices = probes.parse(command, required)
        # A settings class may have fields that are no flags.
        listed = re.findall(r"^[│ ] (?:-\w(?: \S+)?, )?--(\w+)", probes.full_help(command), re.MULTILINE)
        found[command] = {
            "required": required,
            "defaults": {name: value for name, value in values.items() if name in listed},
            "without_default": sorted(set(listed) - {*values, "help"}),
            "choices": {name: some for name, some in choices.items() if name in listed},
        }
    return found


def freeze_recipes(commands):
    """Command line -> the values that differ from those of the bare command."""
    types, methods = (commands["rl"]["choices"][name] for name in ("model_type", "method"))
    lines = [f"sft --model_type={kind}{data}" for kind, data in product(types, ("", " --data=chats.jsonl"))]
    lines += [f"any-order-sft --model_type={kind}" for kind in types]
    lines += [f"any-order-sft --recipe={name}" for name in commands["any-order-sft"]["choices"]["recipe"]]
    lines += [f"rl --model_type={k} --task={t} --method={m}" for k, t, m in product(types, TASKS, methods)]
    lines += [f"rl --recipe={r}{m}" for r, m in product(RL_RECIPES, ("", " --method=diffu-grpo"))]
    lines += ["rl --model_type=llada_instruct --task=gsm8k --any_order", "rl --group_size=4", "rl --epochs=2"]
    lines += ["study --grid=schemes --model_type=llada_base"]
    found = {}
    for line in lines:
        command, *arguments = line.split()
        values = probes.parse(command, arguments)[0]
        found[line] = {
            k: values[k] for k, usual in commands[command]["defaults"].items() if values[k] != usual
        }
    return found


def freeze_names():
    """Command line -> its default folder."""

    def model(kind):
        return f"--model_type={kind} --model_path={kind.partition('_')[0]}-no-weights"

    llada, instruct = model("llada_base"), model("llada_instruct")
    planned = ["sft", "rl", "rl --method=diffu-grpo --seed=1", f"any-order-sft {llada}"]
    planned += [
        f"sft {model(kind)}" for kind in ("llada_base", "llada_instruct", "dream_base", "dream_instruct")
    ]
    changes = [
        "--pad_num=0",
        "--scheme=void",
        "--full_finetune",
        "--lora_targets=q_proj --seed=1 --max_steps=9",
    ]
    planned += [f"sft {llada} {change}" for change in changes]
    found = {f"{line} --dry_run": re.search(r"model/\S+\w", run(f"{line} --dry_run"))[0] for line in planned}
    # A plan of these would need the task's data. The real command claims its folder, then finds no data or weights.
    claimed = [f"rl {instruct} --task={task}" for task in TASKS[:4]]
    claimed += [f"rl {instruct} --task=gsm8k {change}" for change in ("--method=diffu-grpo", "--any_order")]
    for line in claimed:
        run(line, status=2)
        (folder,) = Path("model").glob("*/*")
        found[line] = folder.as_posix()
        shutil.rmtree("model")
    return found


def write_inputs():
    def chat(numbers):
        sums = " ".join(f"+{n} ={sum(numbers[: i + 1]) % 5}" for i, n in enumerate(numbers))
        question = " ".join(f"+{n}" for n in numbers)
        row = {"prompt": f"Sum mod 5: {question}", "response": f"So {sums} answer {sum(numbers) % 5}"}
        return json.dumps(row) + "\n"

    Path("equal.jsonl").write_text("".join(chat([1 + n % 9, 1 + n // 9]) for n in range(12)))
    chats = (chat([1 + (n + i * i) % 9 for i in range(1 + n % 7)]) for n in range(26))
    Path("chats.jsonl").write_text("".join(chats))
    Path("vowels.py").write_text(VOWELS)
    Path("grid.toml").write_text(GRID)


def freeze_run(name, line, finals):
    """Train once to the end, and once until SIGTERM. In `rl` that is mid-round, with a new round still to come."""
    stop, steps = (3, 6) if line.startswith("rl") else (2, 4)
    line = f"{line} {SMALL} --max_steps={steps}"
    run(f"{line} --output_dir=unbroken")
    shutil.copyfile("unbroken/adapter_model.safetensors", finals / f"{name}.safetensors")
    metrics = [json.loads(row) for row in Path("unbroken/metrics.jsonl").read_text().splitlines()]
    assert all(row["grad_norm"] > 1e-4 for row in metrics), (
        f"{name} has a step that learns nothing: {metrics}"
    )
    shutil.rmtree("unbroken")

    # The loop looks for a signal before each update, so one that follows an update ends the next step.
    updates = count(1)
    with register_optimizer_step_post_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if next(updates) == stop - 1 else None
    ):
        run(f"{line} --output_dir={name}", status=128 + signal.SIGTERM)
    return {
        "line": line,
        "resume_with": [OWN_TASK] if OWN_TASK in line else [],
        "stopped_at": stop,
        "losses": [row["loss"] for row in metrics],
        "behaviour": probes.behaviour(lora_path=name),
    }


def freeze_cells(line, base):
    """A cell's name holds its base's path, so keep the rest of its key, from which a test names it anew."""
    from rainbow_padding.eval import cells

    with mock.patch.object(cells, "cell_path", wraps=cells.cell_path) as spy:
        run(line)
    keys = {}
    for asked in spy.call_args_list:
        key = json.loads(json.dumps(asked.args))
        key[0][0][:2] = None, None
        keys[cells.cell_path(*asked.args).name] = key
    assert keys and all(probes.cell_name(key, base) == name for name, key in keys.items())
    return keys


def thin_export(folder):
    base, merged = (load_file(place / "model.safetensors") for place in (probes.TINY_BASE, folder))
    assert base.keys() == merged.keys()
    changed = {name: tensor for name, tensor in merged.items() if not tensor.equal(base[name])}
    save_file(changed, folder / "changed.safetensors")
    (folder / "model.safetensors").unlink()
    for path in folder.glob("tokenizer*"):
        assert path.read_bytes() == (probes.TINY_BASE / path.name).read_bytes()
        path.unlink()


def make_portable(folder, work):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix in (".png", ".html") or path.name.endswith(".lock"):
            path.unlink()
            continue
        if path.suffix in (".json", ".jsonl"):
            path.write_bytes(path.read_bytes().replace(f"{work}/".encode(), b""))
        for place in (work, CHECKOUT, probes.HERE, Path.home()):
            assert str(place).encode() not in path.read_bytes(), f"{path} names {place}"
    for path in folder.rglob("checkpoint.json"):
        manifest = probes.read(path)
        for name in manifest["sha256"]:
            manifest["sha256"][name] = hashlib.sha256(path.with_name(name).read_bytes()).hexdigest()
        write(path, manifest)


def freeze(out, work):
    (finals := out / "final-adapters").mkdir()
    probes.lay_out_models(work)
    models = [path.name for path in work.iterdir()]
    write_inputs()
    write(out / "flags.json", commands := freeze_flags())
    write_by_line(out / "recipes.json", freeze_recipes(commands))
    write_by_line(out / "run-names.json", freeze_names())
    members = {
        f"{name} {member}": parameters
        for name in IMPORTS
        for member, parameters in probes.interface(pkgutil.resolve_name(name)).items()
    }
    write_by_line(out / "imports.json", dict.fromkeys(IMPORTS) | members)

    run(STORES["prepare"])
    write_by_line(out / "runs.json", {name: freeze_run(name, line, finals) for name, line in RUNS.items()})
    probes.set_mtimes(work / "sft-random")
    stores = {name: {"line": line} for name, line in STORES.items()}
    stores["sweep"]["cells"] = freeze_cells(STORES["sweep"], work / "base")
    stores["study"]["cells"] = freeze_cells(STORES["study"], probes.TINY_BASE)
    for name in ("export", "eval-tasks", "eval"):
        run(STORES[name])
    probes.cached_likelihood(LIKELIHOOD)
    stores["eval"]["model_args"] = LIKELIHOOD
    stores["export"]["behaviour"] = probes.behaviour(model_path="export")
    stores["export"]["files"] = sorted(path.name for path in (work / "export").iterdir())
    thin_export(work / "export")
    write_by_line(out / "stores.json", stores)
    shutil.copytree(work, out / "files", ignore=lambda folder, _: models if Path(folder) == work else [])
    make_portable(out, work)


assert probes.CHECKOUT == CHECKOUT, f"rainbow_padding was imported from {probes.CHECKOUT}"
target = probes.HERE / tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]
if target.exists():
    sys.exit(f"{target} exists. A release is frozen once.")
with tempfile.TemporaryDirectory() as scratch:
    out, work, cache = (Path(scratch).resolve() / name for name in ("out", "work", "cache"))
    out.mkdir()
    work.mkdir()
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.chdir(work)
    freeze(out, work)
    shutil.copytree(out, target)
print(f"Wrote {target}.")
