"""Run a test's body on the pretend device, which needs a process of its own."""

import os
import sys
from functools import wraps
from pathlib import Path
from runpy import run_path

from rainbow_padding.eval.bench.pretend.device import install, recording  # noqa: F401
from rainbow_padding.models import loading
from trials.forks import Fork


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
