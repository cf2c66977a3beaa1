"""Real processes that start at once: they are forked from a server that has already imported torch."""

import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from rainbow_padding.cli import main

PATH = os.pathsep.join(map(str, Path(__file__).resolve().parents[1:3]))
PATIENCE = 300
START_METHOD = "spawn" if torch.cuda.is_available() else "forkserver"
"""On a GPU machine, importing bitsandbytes starts CUDA, which no forked process can then use."""


class Fork:
    """Runs `function(*arguments)` in `folder`."""

    def __init__(self, folder, function, *arguments, environment=None, name="process"):
        multiprocessing.set_forkserver_preload(["trials.preload"])
        self.log = folder / f"{name}.log"
        self.log.write_text("")
        environment = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(folder / "cache"))} | (
            environment or {}
        )
        self.process = multiprocessing.get_context(START_METHOD).Process(
            target=_enter, args=(self.log, environment, function, arguments), daemon=True
        )
        with patch.dict(os.environ, PYTHONPATH=PATH, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"):
            self.process.start()  # the first start also starts the server, with this environment

    def finish(self, status=0, patience=PATIENCE):
        """Wait for the end, and return what was printed. A process that hangs is killed, and so fails."""
        self.process.join(patience)
        self.kill()
        printed = self.log.read_text()
        code = self.process.exitcode
        # Once all workers have ended, torchrun's first node may close its store while another still waits on it.
        before_exit = printed.partition("Error waiting on exit barrier")[0]
        assert code == status and "Traceback" not in before_exit, f"Status {code}:\n{printed}"
        return printed

    def kill(self):
        self.process.kill()
        self.process.join()


def command(folder, *arguments, **options):
    return Fork(folder, main, [str(word) for word in arguments], **options)


def two_ranks(folder, function, *arguments, **environment):
    """Two processes with the environment that a launcher would give them."""
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    return [
        Fork(
            folder,
            function,
            *arguments,
            environment=environment | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"},
            name=f"rank{rank}",
        )
        for rank in "01"
    ]


@contextmanager
def on_two_ranks(folder, *arguments):
    """Run a command on two ranks while the block runs, and wait for them after it."""
    ranks = two_ranks(folder, main, [str(word) for word in arguments])
    try:
        yield ranks
        for rank in ranks:
            rank.finish()
    finally:
        for rank in ranks:
            rank.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _enter(log, environment, function, arguments):
    os.environ.update(environment)
    os.chdir(log.parent)
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(*arguments)
