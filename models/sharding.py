"""Shard with FSDP2: each process keeps a part of the blocks' frozen weights, and all gather a block when it runs.

Trainable weights, the embedding and the head stay whole in every process. So gradients, checkpoints and the
head's chunks are just as without sharding, and only passes through the blocks need every process.

Processes differ in how many passes they have to run. One rule keeps them in step: before a pass, and before
waiting for the others, a process says which pass it wants, and all run the most urgent one. Those that wanted
something else run it on a single token, throw the result away, and ask again.
"""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rainbow_padding.errors import require
from rainbow_padding.models.denoiser import Denoiser

NOTHING = -1


@dataclass
class _Group:
    """This is the state of the one process group."""

    count: int = 1
    models: WeakValueDictionary[int, Denoiser] = field(default_factory=WeakValueDictionary)
    """Each sharded model has a number that is the same in every process."""
    numbers: Iterator[int] = field(default_factory=itertools.count)
    in_dummy_forward: bool = False


_group = _Group()


def configure(processes: int) -> None:
    """Follow Accelerate's configuration. Until this is called nothing is sharded, as another trainer expects."""
    if _is_on("ACCELERATE_USE_FSDP"):
        require(not _is_on("FSDP_OFFLOAD_PARAMS"), "fsdp_offload_params is not supported. Set it to false.")
        require(
            os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") in ("true", "full_shard"),
            "Set fsdp_reshard_after_forward to true. To keep the weights whole, launch with DDP.",
        )
        _group.count = processes


def shard_count() -> int:
    """Return how many processes share the weights."""
    return _group.count


def recomputes_activations() -> bool:
    return _is_on("FSDP_ACTIVATION_CHECKPOINTING")


def shard(model: Denoiser, device: torch.device) -> None:
    """Move a model from the CPU to `device` block by block, so that no device ever holds all of it.

    Call it once any adapter is in place. From then on, a pass with gradients must be followed by its backward
    pass, and processes must wait for each other through `join_pending_forwards`.
    """
    from torch.distributed.fsdp import fully_shard  # slow to import, and seldom needed

    network = model.network
    mesh = _mesh(device.type)
    number = next(_group.numbers)
    whole = set(network.parameters())
    for block in model.blocks():
        block.to(device)
        trained = {weight for weight in block.parameters() if weight.requires_grad}
        whole -= set(block.parameters()) - trained
        fully_shard(block, mesh=mesh, ignored_params=trained, reshard_after_forward=True)
    network.to(device)
    fully_shard(network, mesh=mesh, ignored_params=whole)

    def before_pass(*_: object) -> None:
        # A pass without gradients is the more urgent, since it can be run in any state of the adapter.
        if not _group.in_dummy_forward:
            _run_dummy_forwards_until(2 * number + (not torch.is_grad_enabled()))

    network.register_forward_pre_hook(before_pass, prepend=True)
    _group.models[number] = model
    model.allows_inference_mode = False


def join_pending_forwards() -> None:
    """Take part in the other processes' passes until none has any left."""
    if shard_count() > 1:
        _run_dummy_forwards_until(NOTHING)


def _run_dummy_forwards_until(wanted: int) -> None:
    while (agreed := _vote(wanted)) != wanted:
        number, without_gradients = divmod(agreed, 2)
        _dummy_forward(_group.models[number], with_gradients=not without_gradients)


def _vote(wanted: int) -> int:
    """Return the most urgent pass that any process wants."""
    vote = torch.tensor(wanted, device="cuda" if "nccl" in dist.get_backend() else "cpu")
    dist.all_reduce(vote, dist.ReduceOp.MAX)
    return int(vote)


def _dummy_forward(model: Denoiser, *, with_gradients: bool) -> None:
    tokens = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    _group.in_dummy_forward = True
    try:
        with torch.set_grad_enabled(with_gradients):
            states = model.hidden(tokens, tokens == 0)
            if states.requires_grad:
                states.backward(torch.zeros_like(states))
    finally:
        _group.in_dummy_forward = False


@cache
def _mesh(kind: str) -> DeviceMesh:
    return init_device_mesh(kind, (dist.get_world_size(),))


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"
