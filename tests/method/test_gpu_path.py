"""The GPU path, on the pretend device. It raises wherever tensors of two devices meet."""

import json
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from adapter_tools import KINDS, all_logits, tuned
from trials.pretend import on_pretend_device, recording
from trials.small_runs import arguments, assert_same_run

from helpers import DREAM, LLADA, load, read_jsonl
from rainbow_padding import Padding, generate
from rainbow_padding.cli import main
from rainbow_padding.eval.bench.pretend.device import install
from rainbow_padding.method.likelihood import Likelihood, Pair
from rainbow_padding.method.losses import cross_entropy
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.train import tuning_run
from rainbow_padding.models.backbone import Backbone
from rainbow_padding.models.lora.tuning import tune
from rainbow_padding.models.settings import AdapterSettings

PROMPTS = [[5, 6, 7], [8, 9, 10, 11, 12]]
DECODERS = {
    LLADA: [
        {"cfg_scale": 1.0},
        {"temperature": 1.0, "top_p": 0.9, "alg": "random"},
        {"fast": True, "start_length": 2, "entropy_bound": 1.0},
        {"any_order": True},
    ],
    DREAM: [
        {"temperature": 0.5, "top_k": 5, "alg_temp": 0.5},
        {"cache": "dual", "block_length": 2},
        {"any_order": True},
    ],
}
SHORT = {
    "sft": {"train_pad_rows": "auto", "rows_per_step": 2, "eval_steps": 2, "sample_length": 2},
    "any-order-sft": {"rows_per_step": 2, "block_length": 4},
    "rl": {"method": "diffu-grpo", "steps": 2, "batch_size": 3},
}


def train(command, folder, output, **flags):
    main(arguments(command, folder, output, **SHORT[command] | {"max_steps": 2, "device": "auto"} | flags))


@on_pretend_device
def test_decoding_and_likelihoods_give_what_the_cpu_gives(tmp_path):
    def results(folder, device):
        model = load(folder, folder / "adapter", merge=True, device=device)
        model.spec = model.spec.with_padding(asdict(Padding(model.spec.tokens.eos)))
        answers = [generate(model, PROMPTS, gen_length=4, seed=0, **flags) for flags in DECODERS[folder]]
        pairs = [Pair(tuple(prompt), (20, 21)) for prompt in PROMPTS]
        scores = [score.log_likelihood for _, score in Likelihood(model, 2, cfg_scale=0.5).stream(pairs)]
        return [answer.canvas for batch in answers for answer in batch], scores

    for folder in DECODERS:
        with recording(like_apple=True) as trace:
            canvases, scores = results(folder, "auto")
        expected = results(folder, "cpu")
        assert trace.kernels and (canvases, scores) == (expected[0], pytest.approx(expected[1], abs=1e-3))


@on_pretend_device
def test_training_and_resuming_give_what_the_cpu_gives(tmp_path):
    for command in SHORT:
        train(command, tmp_path, f"{command}-cpu", device="cpu")
        with recording(like_apple=True):
            train(command, tmp_path, command, max_steps=1, eval_steps=0)  # of `rl`, half a round
            train(command, tmp_path, command, resume_dir=command)
        assert json.loads(Path(command, "run.json").read_text())["hardware"]["device"] == str(install())
        assert_same_run(tmp_path / f"{command}-cpu", tmp_path / command, 1e-4)


@on_pretend_device
def test_ratios_of_whole_completions_give_what_the_cpu_gives(tmp_path):
    for method in ("mask-aware", "espo"):
        flags = {"method": method, "clip_range": 0.2}
        train("rl", tmp_path, f"{method}-cpu", device="cpu", **flags)
        with recording(like_apple=True):
            train("rl", tmp_path, method, **flags)
        assert_same_run(tmp_path / f"{method}-cpu", tmp_path / method, 1e-4)


@on_pretend_device
def test_stepmerge_runs_in_bfloat16_on_a_parent(tmp_path):
    tuned(LLADA, Path("parent"), **KINDS["lora"])
    flags = {"method": "d2-stepmerge", "segments": 2, "dtype": "bfloat16", "lora_path": "parent"}
    with recording(like_apple=True):
        train("rl", tmp_path, "run", max_steps=1, gradient_checkpointing=True, **flags)
    (step,) = read_jsonl("run/metrics.jsonl")
    assert step["kl"] == 0 and step["grad_norm"] > 0


@on_pretend_device
def test_a_trial_pass_that_does_not_fit_turns_checkpointing_on(tmp_path):
    passes = []
    forward = Backbone.forward

    def tight(network, *inputs):
        passes.append(network.gradient_checkpointing)
        if not network.gradient_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(network, *inputs)

    flags = {"max_steps": 1, "eval_steps": 0, "lora_dropout": 0.5}
    with recording(), patch.object(tuning_run, "free_memory", return_value=10**9):
        train("sft", tmp_path, "roomy", **flags)
        assert "after all" not in Path("process.log").read_text()
        with patch.object(Backbone, "forward", tight):
            train("sft", tmp_path, "tight", **flags)
    assert passes == [False, True] and "is on after all" in Path("process.log").read_text()
    assert_same_run(tmp_path / "roomy", tmp_path / "tight")


def steps_of(model, prompts=PROMPTS, **flags):
    """The kernels and the count of syncs of each step."""
    ends = []
    with recording() as trace:
        sampler = Sampler(model, SamplerSettings(**flags))
        list(sampler.stream(prompts, watch=lambda _: ends.append(len(trace.events))))
    steps = [trace.events[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return [([event for event in step if event], step.count(None)) for step in steps]


@on_pretend_device
def test_a_decoding_step_has_few_kernels_syncs_and_attention_shapes(tmp_path):
    def planned_shapes(steps):
        attention = [kernel for kernels, _ in steps for kernel in kernels if kernel.is_attention]
        return {kernel.inputs for kernel in attention if kernel.allows_cudnn}

    for folder in (LLADA, DREAM):
        plain, adapted = (load(folder, path, True, dtype="bfloat16") for path in (None, folder / "adapter"))
        with recording():  # loaded on the CPU, and moved afterwards
            plain.to(install()), adapted.to(install())
        steps = steps_of(plain, gen_length=6, full_trace=True)
        assert len(steps) == 6 and len(planned_shapes(steps)) == 1
        (kernels, syncs) = steps[-1]
        layers = len(plain.blocks())
        assert len(kernels) <= 150 + 28 * layers and syncs <= 5
        assert len(steps_of(adapted, gen_length=2)[-1][0]) <= 1.1 * len(kernels)

        cached = steps_of(plain, gen_length=4, block_length=2, cache="dual")
        assert not planned_shapes(cached) and cached[-1][1] <= 6
    heads = {kernel.inputs[1].shape[1] for kernel in kernels if kernel.is_attention}
    assert heads == {plain.spec.architecture.kv_heads}, "Dream's keys were copied for each head"
    assert torch.backends.cuda.cudnn_sdp_enabled()


@on_pretend_device
def test_a_bfloat16_block_makes_no_float32_copy_of_its_activations(tmp_path):
    with recording():
        model = load(LLADA, dtype="bfloat16", device="auto")
        tune(model, AdapterSettings(lora_rank=2), seed=0)
        tokens = torch.arange(21, device=install()).view(3, 7)
    with recording() as trace:
        hidden = model.train().hidden(tokens, tokens >= 0)
        cross_entropy(model.head, hidden, tokens.flatten(), model.chunks(21)).sum().backward()
    copies = [kernel.outputs[0] for kernel in trace.kernels if kernel.name == "_to_copy"]
    assert not [x for x in copies if x.dtype == torch.float32 and x.shape[:2] == (3, 7) and len(x.shape) == 3]
    forward = [kernel for kernel in trace.kernels if kernel.is_attention and "backward" not in kernel.name]
    assert trace.syncs == 1 and forward and not any(kernel.allows_cudnn for kernel in forward)
    with recording():
        low = all_logits(model).cpu()
    exact = all_logits(load(LLADA))
    assert (low - exact).norm() / exact.norm() < 0.15
