"""Small benchmark files, and a model that writes what it is told to."""

import json
from dataclasses import replace
from unittest import mock

import torch
from lm_eval.config.evaluate_config import EvaluatorConfig
from torch import nn

from helpers import LLADA, load, read_jsonl, write_jsonl
from rainbow_padding.data.chat import ChatEncoder
from rainbow_padding.data.padding import Padding
from rainbow_padding.eval.core.model import Model
from rainbow_padding.eval.harness.model import HarnessModel
from rainbow_padding.eval.harness.run import Evaluation
from rainbow_padding.eval.harness.tasks import TaskLoader
from rainbow_padding.models.denoiser import Denoiser
from rainbow_padding.models.settings import ModelSettings


def write_benchmarks(folder):
    """Write five items of each benchmark, of unequal length, in the layout of --data_dir."""

    def sums(start):
        return [(f"{'Now ' * (n % 5)}add {n} and 2.", n + 2) for n in range(start, start + 5)]

    def choice(question, total):
        return {"question": question, "choices": [str(total + k) for k in (1, 0, 2, 3)], "answer": 1}

    files = {
        "gsm8k/test": [{"question": q, "answer": f"Add.\n#### {a}"} for q, a in sums(0)],
        "gsm8k/train": [{"question": q, "answer": f"Add.\n#### {a}"} for q, a in sums(10)],
        "math500/test": [{"problem": q, "solution": f"It is $\\boxed{{{a}}}$."} for q, a in sums(0)],
        "humaneval/test": [
            {
                "prompt": f'import math\n\n\ndef add(x):\n    """Add {n}."""\n',
                "entry_point": "add",
                "canonical_solution": f"    return math.floor(x) + {n}\n",
                "test": f"def check(f):\n    assert f(1) == {n + 1}\n",
            }
            for n in range(5)
        ],
        "mmlu/anatomy/test": [choice(*item) for item in sums(0)],
        "mmlu/anatomy/dev": [choice(*item) for item in sums(10)],
        "hellaswag/validation": [
            {"activity_label": "Sums", "ctx_a": q, "ctx_b": "it", "label": "0"}
            | {"endings": [f"is {a}.", "is not known.", "rains.", "ends"]}
            for q, a in sums(0)
        ],
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / f"{name}.jsonl", rows)
    return folder


def read_output(folder):
    """Return the results of the only evaluation under `folder`, and its samples by task."""
    (path,) = folder.rglob("results_*.json")
    results = json.loads(path.read_text())
    return results, {
        name: read_jsonl(*folder.rglob(f"samples_{name}_2*"))
        for name in results["configs"]
        if any(folder.rglob(f"samples_{name}_2*"))
    }


class Scripted(Denoiser):
    """It answers each prompt in `script` with its tokens, and then <eos>."""

    def __init__(self):
        super().__init__(replace(load(LLADA).spec, context=2**14), nn.Linear(1, 1))
        self.script = {}

    def encode(self, tokens, positions, visible, cache, at):
        wanted = torch.full_like(tokens, self.spec.tokens.eos)
        for row, ids in zip(wanted, tokens.tolist(), strict=True):
            start = ids.index(self.spec.tokens.mask)
            answer = self.script[tuple(ids[:start])][: len(ids) - start]
            row[start : start + len(answer)] = torch.tensor(answer, dtype=torch.long)
        return wanted[at][:, None]

    def head(self, hidden):
        return torch.zeros(len(hidden), self.spec.rows).scatter_(1, hidden, 20.0)

    def enable_gradient_checkpointing(self):
        raise NotImplementedError


def load_tasks(names, data_dir=None, **flags):
    return TaskLoader(EvaluatorConfig(tasks=names, **flags), data_dir).load()


def loaded_model(denoiser):
    return Model(ModelSettings(), denoiser.spec, Padding.for_decoding(denoiser.spec), denoiser=denoiser)


def harness_model(denoiser, **model_args):
    """Return the lm-eval model, on weights that are already loaded."""
    with mock.patch.object(Model, "read", return_value=loaded_model(denoiser)):
        return HarnessModel(device="cpu", **model_args)


def scripted(task, data_dir, write, *, canvas=128, **flags):
    """Run `task` through the harness and the sampler, with `write(doc)` as the model's answer."""
    denoiser = Scripted()
    config = EvaluatorConfig(tasks=[task], apply_chat_template=True, confirm_run_unsafe_code=True, **flags)
    evaluation = Evaluation(harness_model(denoiser, gen_length=canvas, steps=1), config, data_dir)
    encoder = ChatEncoder(denoiser.spec)
    for request in evaluation.tasks[task].instances:
        denoiser.script[tuple(encoder.encode_rendered(request.args[0]))] = encoder.text(write(request.doc))
    return evaluation.run(), denoiser


HUMANEVAL_STYLES = {
    "body": lambda doc: doc["canonical_solution"],
    "body, closing the prefilled fence": lambda doc: f"{doc['canonical_solution']}```\nThis works.",
    "fenced body": lambda doc: f"```python\n{doc['canonical_solution']}```",
    "function": lambda doc: f"{doc['prompt']}{doc['canonical_solution']}\nprint(undefined)",
    "fenced function": lambda doc: f"Sure:\n```python\n{doc['prompt']}{doc['canonical_solution']}```\nDone.",
}
