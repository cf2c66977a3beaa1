"""How a release is measured. freeze.py applies these to the release, and the tests to today's code."""

import contextlib
import dataclasses
import hashlib
import inspect
import io
import json
import os
import pkgutil
import runpy
import shutil
import sys
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints
from unittest import mock

import rainbow_padding as rp
from rainbow_padding import flags
from rainbow_padding.cli import COMMANDS, main

HERE = Path(__file__).resolve().parent
RELEASES = sorted(path.parent for path in HERE.glob("*/flags.json"))
CHECKOUT = Path(rp.__file__).resolve().parent.parent
TINY_BASE = CHECKOUT / "models" / "tiny_base"
RL_TRIAL = "rainbow_padding.eval.rl_trial"
MTIME_NS = 1_700_000_000 * 10**9
PROMPT = "Sum mod 5: +3 +9 +4"


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def parse(command, arguments):
    """Each flag's value once `arguments` are read, and the choices of the flags that have some.

    This alone knows how commands keep their flags. If that changes, change this and not the frozen data.
    """

    def kind_of(name):
        return pkgutil.resolve_name(f"rainbow_padding.{COMMANDS[name].settings}")

    kind, values = runpy.run_module(command)["TrialSettings"] if command == RL_TRIAL else kind_of(command), {}
    if command == "eval":  # lm-eval's flags, then those of the model, which `eval-paper` has too
        own = kind.from_arguments(arguments, command)
        values = vars(own.lm_eval) | {"data_dir": own.data_dir}
        kind = get_type_hints(kind_of("eval-paper"))["harness"]
    values = flags.flatten(flags.parse(kind, arguments, command)) | values
    choices = {name: found for name, hint in flags.flag_types(kind).items() if (found := _literals(hint))}
    return json.loads(json.dumps(values, default=str)), choices


def _literals(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [value for part in get_args(hint) for value in _literals(part)]


def call(command, *arguments):
    """Run a command in this process. Returns its exit status and what it printed."""
    printed, status = io.StringIO(), 0
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        try:
            if command == RL_TRIAL:
                with mock.patch.object(sys, "argv", [command, *arguments]):
                    runpy.run_module(command, run_name="__main__")
            else:
                main([command, *arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return status, printed.getvalue()


def full_help(command):
    with mock.patch.dict(os.environ, COLUMNS="100"):  # wider help has two columns
        for flag in ("--help-all", "--help"):
            status, printed = call(command, flag)
            if status == 0:
                return printed
    raise AssertionError(printed)


def signature(function):
    """A [name, kind, default] for each parameter. The default is a repr, or None if there is none."""
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def interface(value):
    """The signatures of a function, or of a class and its methods. Any other attribute has None."""
    if not inspect.isclass(value):
        return {"()": signature(value)}
    if issubclass(value, Exception):
        return {}
    found = {"()": signature(value)}
    if dataclasses.is_dataclass(value):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(value))
    for name, member in inspect.getmembers(value):
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        if not name.startswith("_") or (name == "__call__" and is_method):
            found[name] = signature(member) if is_method else None
    return found


def lay_out_models(folder):
    """The bases that the examples name by a relative path. `base` has the mtimes that their stamps hold."""
    for path in shutil.copytree(TINY_BASE, folder / "base").iterdir():
        os.utime(path, ns=(MTIME_NS, MTIME_NS))
    fixtures, others = (
        CHECKOUT / "tests" / "fixtures",
        ("adapter*", "base-tokenizer", "cases.json", "expected.*"),
    )
    shutil.copytree(fixtures / "dream-tiny", folder / "dream", ignore=shutil.ignore_patterns(*others))
    for family in ("llada", "dream"):
        skipped = shutil.ignore_patterns(*others, "*.safetensors*")
        shutil.copytree(fixtures / f"{family}-tiny", folder / f"{family}-no-weights", ignore=skipped)


def set_mtimes(folder):
    for path in folder.glob("*.safetensors"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS))


def cell_name(key, base):
    """What 0.1.0 names a cell whose base is in the folder `base`. Its key starts with that path and its mtimes."""
    ((_, _, *rest_of_arm), *rest_of_identity), sampler = key
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(base.iterdir())]
    inputs = [[[str(base.resolve()), stamps, *rest_of_arm], *rest_of_identity], sampler]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16] + ".json"


def behaviour(**model_flags):
    """A model's padding, and its log-probabilities of a fixed answer, all masked, in one pass."""
    import torch

    model = rp.load(device="cpu", **model_flags)
    padding = rp.padding_for(model)
    batch = rp.PaddingCollator(padding, max_length=64)([rp.encode(model, PROMPT, "So +3 =3")])
    x0, slots = batch["input_ids"], batch["labels"] != -100
    with torch.no_grad():
        logits = model(x0.masked_fill(slots, model.spec.tokens.mask), slots, visible=batch["attention_mask"])
    forced = logits.log_softmax(-1).gather(1, x0[slots][:, None])[:, 0]
    answer = rp.generate(model, PROMPT, gen_length=4, alg="left_to_right")
    return {
        "exact": {"scheme": padding.scheme, "input_ids": x0[0].tolist(), "canvas": answer.canvas},
        "log_probs": [*forced.tolist(), *answer.log_probs],
    }


def cached_likelihood(model_args):
    """Ask lm-eval's registry for our model, as docs/evaluation.md does, and that for one likelihood."""
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model

    import rainbow_padding.eval.harness.model  # noqa: F401

    request = Instance("loglikelihood", {}, (PROMPT, " So +3 =3"), 0)
    return get_model("diffusion_lm").create_from_arg_string(model_args).loglikelihood([request])[0][0]
