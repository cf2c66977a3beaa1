"""Any-order attention: the official outputs, the exact cache, and fine-tuning."""

import json

import pytest
import torch
from safetensors.torch import load_file

from helpers import LLADA, families, load, read_jsonl, reference_cases, write_jsonl
from rainbow_padding.data.padding import Padding
from rainbow_padding.eval.commands import sweep
from rainbow_padding.flags import parse
from rainbow_padding.method.any_order.attention import one_pass
from rainbow_padding.method.any_order.settings import AnyOrderSFTSettings
from rainbow_padding.method.any_order.sft import padded_answer, random_steps
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.predict import Predictor
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.trajectories import Trajectories
from rainbow_padding.models.settings import D2_STAGE_1

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [20, 21], [5, 6, 7, 8, 9, 10, 11], [30, 31, 32, 33], [40]]


@pytest.mark.parametrize(("folder", "case"), reference_cases("any_order"))
def test_one_pass_gives_the_official_log_probabilities(folder, case):
    model = load(folder)
    order = torch.tensor(case["order"])
    rank = order.argsort(dim=1)
    rows = Trajectories.of(case["prompt_ids"], case["output_ids"], (rank // 2).tolist())
    logits = model.head(one_pass(model, rows, rank >= 0, tie=rank))
    actual = logits.log_softmax(dim=-1).gather(1, rows.x.view(-1, 1)).view_as(order).gather(1, order)
    tensors = load_file(folder / "expected.safetensors")
    for kind in ("one_pass_logprobs", "sampler_logprobs"):
        torch.testing.assert_close(actual, tensors[f"{case['name']}.{kind}"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_official_left_first_decode(device):
    cases = json.loads((LLADA / "cases.json").read_text())["any_order"]
    (case,) = (case for case in cases if case["name"] == "any_order_left_first")
    settings = SamplerSettings(gen_length=12, block_length=4, steps=6, any_order=True, full_trace=True)
    (answer,) = Sampler(load(LLADA, device=device), settings)(case["prompt_ids"])
    assert [answer.canvas] == case["output_ids"]
    assert [sorted(range(12), key=answer.reveal_step.__getitem__)] == case["order"]


class Uncached(Predictor):
    """The attention table spelt out for one row at a time, on the bare network."""

    def predict(self, batch, block, active, slots):
        views = [[self.states(batch, row, slots, hide) for row in range(len(batch))] for hide in self.views]
        return [torch.cat(rows) for rows in views]

    def states(self, batch, row, slots, hide_prompt):
        mask = self.model.spec.tokens.mask
        P = int(batch.prompt_length[row])
        prompt = [mask] * P if hide_prompt else batch.prompt[row, :P].tolist()
        clean = [
            i for _, i in sorted((s, i) for i, s in enumerate(batch.reveal_step[row].tolist()) if s >= 0)
        ]
        masks = slots[row].nonzero()[:, 0].tolist()
        tokens = [*prompt, *batch.canvas[row, clean].tolist(), *[mask] * len(masks)]
        positions = [
            *range(P),
            *(P + i for i in clean),
            *(P + i - self.model.shifted for i in masks),
        ]
        known = P + len(clean)
        size = range(len(tokens))
        visible = [[key < P or key == query or key < min(query, known) for key in size] for query in size]
        return self.model.network(*(torch.tensor([x]) for x in (tokens, positions, visible)))[0, known:]


@families
@pytest.mark.parametrize(
    "flags",
    [
        {"steps": 7, "block_length": 4},
        {"steps": 5, "block_length": 6, "temperature": 1.5, "cfg_scale": 0.5},
        {"fast": True, "threshold": 0.2, "block_length": 5, "temperature": 1.0},
        {"steps": 20, "full_trace": True},
    ],
    ids=lambda flags: "-".join(flags),
)
def test_cached_ragged_batches_equal_uncached_single_rows(folder, flags, monkeypatch):
    sampler = Sampler(load(folder), SamplerSettings(gen_length=14, any_order=True, batch_size=3, **flags))
    cached = sampler(PROMPTS)
    monkeypatch.setattr(sampler, "_predictor", lambda: Uncached(sampler.model, sampler.settings))
    for actual, plain in zip(cached, sampler(PROMPTS), strict=True):
        assert (actual.canvas, actual.reveal_step) == (plain.canvas, plain.reveal_step)
        assert actual.log_probs == pytest.approx(plain.log_probs, abs=1e-3)


def test_the_cache_feeds_each_token_once_and_only_a_blocks_masks():
    settings = SamplerSettings(gen_length=8, block_length=4, steps=4, any_order=True, full_trace=True)
    (answer,) = Sampler(load(LLADA), settings)(PROMPTS[:1])
    assert answer.tokens_processed == 7 + (4 + 2 + 4 + 2) + 6  # the prompt, masks, and all but the last pair


@pytest.mark.parametrize(("a", "L"), [(1, 4), (2, 4), (3, 8), (4, 8), (7, 10)])
def test_answers_are_padded_to_whole_blocks_within_the_context(a, L):
    row = {"input_ids": [1, 1] + [2] * a, "prompt_length": 2, "truncated": False}
    assert padded_answer(row, Padding(0, (8, 9)), 4, 12) == ([2] * a + [0, 8, 9, 8, 9])[:L]
    assert padded_answer(row | {"truncated": True}, Padding(0), 4, 12) == [2] * a


def test_orders_are_uniform_inside_blocks_that_go_left_to_right():
    orders = torch.tensor([random_steps(7, 3, 0, visit) for visit in range(300)])
    assert (orders // 3 == torch.arange(7) // 3).all()
    counts = orders[:, :3].unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6 and counts.min() > 30


@pytest.fixture
def flags(tmp_path):
    markup = "<role>SYSTEM</role>off<|role_end|><role>HUMAN</role>{}<|role_end|><role>ASSISTANT</role>"
    rows = [
        {"prompt": markup.format("Go" + "!" * (n % 3)), "answer": "a b " * (1 + n % 3)} for n in range(20)
    ]
    data = write_jsonl(tmp_path / "d2.jsonl", rows)

    def make(output, folder=LLADA, **changes):
        values = {
            "model_path": folder,
            "data": data,
            "output_dir": output,
            "device": "cpu",
            "block_length": 4,
        }
        values |= {
            "rows_per_step": 4,
            "learning_rate": 1e-2,
            "lora_rank": 2,
            "lora_dropout": 0,
            "max_steps": 2,
        }
        return ["any-order-sft", *(f"--{name}={value}" for name, value in (values | changes).items())]

    return make


@families
def test_a_run_learns_and_remembers_that_it_is_any_order(rainbow, flags, tmp_path, folder):
    rainbow(*flags("run", folder, max_steps=8, eval_steps=4))
    first, last = (row["val_loss"] for row in read_jsonl(tmp_path / "run/metrics.jsonl") if "val_loss" in row)
    assert last < first

    def answer(*more):
        (tmp_path / "out.jsonl").unlink(missing_ok=True)
        rainbow("generate", "--lora_path=run", "--prompt=Go", "--gen_length=8", "--output=out.jsonl", *more)
        return read_jsonl(tmp_path / "out.jsonl")

    assert answer() == answer("--any_order", "--block_length=4") != answer("--any_order=false")


def test_batching_and_resuming_do_not_change_a_full_rank_run(rainbow, flags, tmp_path):
    options = {"recipe": "gsm8k", "lr_schedule": "constant", "learning_rate": 1e-3, "max_length": 64}
    rainbow(*flags("single", **options))
    rainbow(*flags("batched", batch_size=4, max_steps=1, **options))
    rainbow("any-order-sft", "--resume_dir=batched", "--max_steps=2")
    for name in ("loss", "grad_norm"):
        first, other = (
            [row[name] for row in read_jsonl(tmp_path / run / "metrics.jsonl")]
            for run in ("single", "batched")
        )
        assert first == pytest.approx(other, rel=1e-3)
    trained = load_file(tmp_path / "single/adapter_model.safetensors")
    assert {key.split(".")[-2] for key in trained} == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize("recipe", ["gsm8k", "math"])
def test_the_papers_recipes(rainbow, recipe):
    settings = parse(AnyOrderSFTSettings, ["--recipe", recipe], "rainbow")
    training = settings.training
    assert (settings.model.model_path, settings.adapter.full_finetune) == (D2_STAGE_1, True)
    assert (training.rows_per_step, training.epochs, training.learning_rate) == (8, 20, 1e-5)
    assert "needs --data" in rainbow("any-order-sft", "--recipe", recipe, status=2)


def test_a_masked_lm_is_refused(rainbow, flags, masked_lm):
    assert "does not work on a masked LM" in rainbow(*flags("run", masked_lm), status=2)
    arguments = "generate", f"--model_path={masked_lm}", "--prompt=a", "--gen_length=4", "--any_order"
    assert "does not work on a masked LM" in rainbow(*arguments, status=2)


def test_every_evaluation_decodes_a_run_in_any_order_and_in_its_blocks(rainbow, flags, tmp_path, monkeypatch):
    rainbow(*flags("run", max_steps=1))
    seen = []
    predictor = Sampler._predictor
    monkeypatch.setattr(Sampler, "_predictor", lambda self: seen.append(self.settings) or predictor(self))
    monkeypatch.setattr(sweep, "publish", lambda *_: None)
    (tmp_path / "data/gsm8k").mkdir(parents=True)
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"data/gsm8k/{split}.jsonl", [{"question": split, "answer": "#### 1"}])
    for command in (
        "eval --tasks gsm8k --data_dir data --num_fewshot 0 --gen_length 8",
        "eval-tasks --task running_sum --gen_length 8",
        "sweep --task running_sum --gen_lengths 8",
    ):
        seen.clear()
        rainbow(*command.split(), "--lora_path=run", "--limit=1")
        assert {(settings.any_order, settings.block_length) for settings in seen} == {(True, 4)}, command
