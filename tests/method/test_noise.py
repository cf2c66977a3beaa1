"""`--noise`: the examples keep the loss's expectation, and what they ask for reaches the model."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from helpers import LLADA, ROOT, load, read_jsonl, write_jsonl
from rainbow_padding import Padding, PaddingCollator, UserError
from rainbow_padding.flags import override
from rainbow_padding.method.noise import NOISES
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import denoising_loss, make_batch

ROWS = [{"input_ids": [*range(10 * i, 10 * i + 5 + 2 * i)], "prompt_length": 2 + i % 2} for i in range(4)]
EXAMPLES = ROOT / "docs/examples/noise.py"


@pytest.fixture(scope="module")
def model():
    return load(LLADA)


def batch_of(model, noise, step=0):
    collator = PaddingCollator(Padding(model.spec.tokens.eos, model.spec.tokens.free[:7]), 40, "fixed")
    settings = override(SFTSettings(), {"seed": 1, "noise": noise})
    return make_batch(ROWS, range(4), step, collator, model.spec.family, settings)


def log_probs(model, batch):
    """Of a batch that still has all its columns."""
    xt = batch.x0.masked_fill(batch.masked, model.spec.tokens.mask)
    return model(xt, xt >= 0, visible=batch.attention_mask).view(*xt.shape, -1).log_softmax(dim=-1)


@pytest.mark.parametrize("name", ["stratified", "mirrored", "thinned", "hidden_tail", "masked_suffix"])
def test_the_weights_still_add_up_to_1_on_average(model, name):
    totals = []
    for step in range(150):
        batch = batch_of(model, f"{EXAMPLES}:{name}", step)
        totals.append(batch.weight[batch.masked].sum())
    assert torch.stack(totals).mean() == pytest.approx(1, abs=0.05)


def test_a_word_behind_a_mask_can_count_less(model):
    usual = batch_of(model, None)
    lighter = batch_of(model, f"{EXAMPLES}:next_to_text")
    is_far = usual.masked[:, 1:] & usual.masked[:, :-1] & (usual.tail[:, 1:] < 0)
    assert is_far.any()
    torch.testing.assert_close(lighter.weight[:, 1:], usual.weight[:, 1:] * torch.where(is_far, 0.1, 1))


def test_slots_that_are_left_out_are_not_fed_and_the_rest_keep_their_positions(model, monkeypatch):
    monkeypatch.setitem(
        NOISES, "holes", lambda rows: replace(rows, visible=(rows.tail < 2) | (rows.tail % 3 == 0))
    )
    whole = batch_of(model, None)
    packed = batch_of(model, "holes")
    kept = (whole.tail < 2) | (whole.tail % 3 == 0)
    ce = -log_probs(model, replace(whole, attention_mask=kept)).gather(2, whole.x0[..., None])[..., 0]
    assert packed.x0.shape[1] == kept.sum(dim=1).max() < 25
    torch.testing.assert_close(denoising_loss(model, packed)[0], (whole.weight * kept * ce).sum())


def test_any_pad_scores_the_sum_of_the_pads_probabilities(model):
    batch = batch_of(model, f"{EXAMPLES}:any_pad")
    pads = model.spec.tokens.free[:7]
    p = log_probs(model, batch).exp()
    right = torch.where(batch.tail > 0, p[..., pads].sum(dim=2), p.gather(2, batch.x0[..., None])[..., 0])
    torch.testing.assert_close(denoising_loss(model, batch, pads)[0], -(batch.weight * right.log()).sum())


@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        (lambda rows: rows.masked, "must return its argument"),
        (lambda rows: replace(rows, p=torch.ones(3)), "`p` as a tensor that fits"),
        (lambda rows: replace(rows, p=0), "whose `p` is 0"),
        (lambda rows: replace(rows, visible=rows.row[:, None] > 0), "hides a whole row"),
    ],
)
def test_a_mistake_is_named(model, monkeypatch, noise, cause):
    monkeypatch.setitem(NOISES, "mine", noise)
    with pytest.raises(UserError, match=cause):
        batch_of(model, "mine")


def test_a_run_logs_what_it_feeds_and_does_not_depend_on_the_micro_batch(rainbow):
    write_jsonl(Path("rows.jsonl"), [{"prompt": f"Say {n}", "response": "so " * n} for n in (1, 2, 3)])
    flags = "--data=rows.jsonl", "--eval_steps=0", "--rows_per_step=3", "--canvas=fixed", "--max_length=48"
    for size in (1, 6):
        rainbow(
            *flags,
            f"--noise={EXAMPLES}:mirrored",
            f"--batch_size={size}",
            "--max_steps=2",
            f"--output_dir={size}",
        )
    single, six = (read_jsonl(f"{size}/metrics.jsonl") for size in (1, 6))
    assert [row["tokens"] for row in single + six] == [2 * 3 * 48] * 4
    assert single[1]["loss"] == pytest.approx(six[1]["loss"], rel=1e-4)


def test_validation_has_the_usual_noise(rainbow):
    write_jsonl(
        Path("rows.jsonl"), [{"prompt": f"Say {n}", "response": "so " * (n % 5 + 1)} for n in range(40)]
    )
    flags = "--data=rows.jsonl", "--max_steps=1", "--learning_rate=0", "--sample_length=0"
    rainbow(*flags, "--output_dir=usual")
    rainbow(*flags, "--output_dir=light", f"--noise={EXAMPLES}:light_pads")
    (usual,), (light,) = (read_jsonl(f"{run}/metrics.jsonl") for run in ("usual", "light"))
    assert light["loss"] < usual["loss"] and light["val_loss"] == usual["val_loss"]


@pytest.mark.parametrize("kind", ["roberta", "bert"])
def test_a_masked_lm_counts_positions_from_its_own_first(masked_lm, tmp_path, kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = AutoConfig.for_model(kind, vocab_size=107, pad_token_id=0, initializer_range=0.3, **sizes)
    shutil.copytree(masked_lm, tmp_path / "lm")
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "lm")
    model = load(tmp_path / "lm")
    tokens = torch.arange(20, 26)[None]
    torch.testing.assert_close(model(tokens, tokens > 0, positions=tokens - 20), model(tokens, tokens > 0))
