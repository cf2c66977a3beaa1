"""Run a test's body on the pretend device, which needs a process of its own."""

import os
import sys
from functools import wraps
from pathlib import Path
from runpy import run_path

import torch

from rainbow_padding.eval.bench.pretend import device as pretend
from rainbow_padding.eval.bench.pretend.device import COPIES, INDEXING, install
from rainbow_padding.eval.bench.pretend.tensors import is_on_device
from rainbow_padding.models import loading
from trials.forks import Fork

_TAKE_CPU_SCALARS = ("masked_fill", "fill_", "index_fill", "where", "_foreach")
_NOT_ON_APPLE = {"_pdist_forward"}


def recording(*, like_apple=False):
    """Switch the device on, and refuse what CUDA would. With `like_apple`, also what Apple's GPU lacks."""

    def check(op, args, inputs, outputs):
        check_devices(op, args, inputs)
        if like_apple:
            check_apple(op.overloadpacket.__name__, outputs)

    return pretend.recording(check)


def check_devices(op, args, tensors):
    """Raise where CUDA would. A CPU tensor may be copied, be an index, or be a scalar that is only read."""
    name = op.overloadpacket.__name__
    on_cpu = [x for x in tensors if x.is_cpu]
    if name in COPIES or len(on_cpu) in (0, len(tensors)):
        return
    if name in INDEXING:
        is_legal = is_on_device(args[0]) and all(is_on_device(x) or not x.ndim for x in args[2:3])
    else:
        takes_scalars = torch.Tag.pointwise in op.tags or name.startswith(_TAKE_CPU_SCALARS)
        writes_to_cpu = op._schema.is_mutable and tensors[0].is_cpu
        is_legal = takes_scalars and not writes_to_cpu and not any(x.ndim for x in on_cpu)
    if not is_legal:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got some on the CPU.")


def check_apple(name, tensors):
    """Raise where Apple's GPU would, as far as is known without one."""
    if name in _NOT_ON_APPLE:
        raise NotImplementedError(f"Apple's GPU has no kernel for {name}.")
    if any(x.dtype == torch.float64 and is_on_device(x) for x in tensors):
        raise TypeError(f"Apple's GPU has no float64, which {name} uses.")


def on_pretend_device(test):
    """The test takes `tmp_path`, and runs in that folder. There, `--device auto` is the pretend device."""

    @wraps(test)
    def forked(**arguments):
        if "RAINBOW_ON_PRETEND_DEVICE" in os.environ:
            return test(**arguments)
        file, flag = Path(test.__code__.co_filename), {"RAINBOW_ON_PRETEND_DEVICE": "1"}
        Fork(arguments["tmp_path"], _enter, file, test.__name__, arguments, environment=flag).finish()
        return None

    return forked


def _enter(file, name, arguments):
    device, choose = install(), loading.choose_device
    for module in [module for path, module in sys.modules.items() if path.startswith("rainbow_padding.")]:
        if vars(module).get("choose_device") is choose:
            module.choose_device = lambda name: device if name == "auto" else choose(name)
    run_path(str(file))[name](**arguments)
