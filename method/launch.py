"""Start a command once for each GPU, as a launcher would."""

import os
import sys
from collections.abc import Callable, Sequence

import torch
from accelerate.utils.other import get_free_port
from torch.multiprocessing.spawn import ProcessExitedException, spawn

_SET_BY_A_LAUNCHER = {"RANK", "ACCELERATE_MIXED_PRECISION"}
Main = Callable[[Sequence[str]], None]


def processes_to_start(device: str) -> int:
    """Return the number of visible GPUs, unless the user has chosen a device or a launcher."""
    is_chosen = device not in ("auto", "cuda") or _SET_BY_A_LAUNCHER & os.environ.keys()
    return 1 if is_chosen or not torch.cuda.is_available() else torch.cuda.device_count()


def launch(main: Main, arguments: Sequence[str], count: int) -> None:
    """Call `main` in `count` new processes. If one fails, the others are ended, and its exit status is ours."""
    try:
        spawn(_run, (main, arguments, count, get_free_port()), count)
    except ProcessExitedException as failure:
        sys.exit(failure.exit_code if failure.exit_code > 0 else str(failure))


def _run(rank: int, main: Main, arguments: Sequence[str], count: int, port: int) -> None:
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    main(arguments)
