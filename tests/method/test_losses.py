"""The losses against closed forms and plain loops, and the keyed randomness against its distribution."""

import math

import pytest
import torch
import torch.nn.functional as F

from helpers import DREAM, LLADA, load
from rainbow_padding import Padding, PaddingCollator
from rainbow_padding.flags import override
from rainbow_padding.method.losses import add_noise
from rainbow_padding.method.randomness import keyed_bits, uniform
from rainbow_padding.method.settings import SFTSettings
from rainbow_padding.method.sft import denoising_loss, make_batch
from rainbow_padding.models import denoiser

ROWS = [
    {"input_ids": list(range(10 * i, 10 * i + 6 + 3 * (i % 5))), "prompt_length": 2 + i % 3} for i in range(8)
]


def seeded(seed):
    return override(SFTSettings(), {"seed": seed})


def test_the_mixer_is_splitmix64():
    assert int(keyed_bits(0)) == 0xE220A8397B1DCDAF >> 11  # the generator's first output from seed 0


def test_draws_are_uniform_and_independent_across_keys():
    u = uniform(3, torch.arange(200)[:, None], torch.arange(200))
    assert torch.histc(u, 10, 0, 1).sub(4000).abs().max() < 250
    for a, b in ((u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), (u, u.T)):
        assert abs(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1]) < 0.03


def test_noise_follows_the_row_and_spares_the_prompt():
    answer = (torch.arange(400) >= 100).expand(500, -1)
    masked, p = add_noise(answer, 0, 7, torch.arange(500))
    assert not masked[:, :100].any()
    assert (masked[:, 100:].float().mean(dim=1) - p[:, 0]).abs().max() < 0.12
    assert p.mean() == pytest.approx(0.5, abs=0.04)
    assert torch.equal(add_noise(answer[:1, :200], 0, 7, torch.tensor([42]))[0][0], masked[42, :200])


def test_a_share_of_rows_is_fully_masked_and_the_rest_stay_uniform():
    masked, p = add_noise(torch.ones(4000, 300, dtype=torch.bool), 0, 0, torch.arange(4000), fully_masked=0.2)
    assert masked.all(dim=1).float().mean() == pytest.approx(0.2, abs=0.02)
    assert p[p < 1].mean() == pytest.approx(0.5, abs=0.02)


def test_a_uniform_model_has_loss_log_v():
    model = load(LLADA)
    model.network.part("head").weight.zero_()
    rows = [{"input_ids": [7] * 12, "prompt_length": 1}] * 400
    batch = make_batch(rows, range(400), 0, PaddingCollator(Padding(449)), model.spec.family, seeded(0))
    assert float(denoising_loss(model, batch)[0]) == pytest.approx(math.log(512), rel=0.08)


@pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)
def test_each_familys_loss_against_a_row_by_row_loop(folder):
    model = load(folder)
    tokens = model.spec.tokens
    keys = range(len(ROWS))
    collator = PaddingCollator(Padding(tokens.eos, tokens.free[:3]))
    batch = make_batch(ROWS, keys, 2, collator, model.spec.family, seeded(1))
    p = add_noise(batch.attention_mask, 1, 2, torch.tensor(keys))[1][:, 0]
    sums = []
    lengths = []
    counts = []
    by_kind = {"content_loss": 0, "eos_loss": 0, "pad_loss": 0}
    for i, row in enumerate(ROWS):
        x0 = batch.x0[i][batch.attention_mask[i]]
        masked = batch.masked[i][batch.attention_mask[i]]
        raw = model.head(model.network(x0.masked_fill(masked, tokens.mask)[None]))[0]
        ce = F.cross_entropy(raw.roll(1, 0) if folder == DREAM else raw, x0, reduction="none") * masked
        end = len(row["input_ids"])
        for name, part in zip(by_kind, (ce[:end], ce[end], ce[end + 1 :]), strict=True):
            by_kind[name] += part.sum()
        sums.append(ce.sum() / p[i])
        lengths.append(len(x0) - row["prompt_length"])
        counts.append(masked.sum())
    if folder == DREAM:  # groups of six and two
        expected = 6 / 8 * sum(sums[:6]) / sum(counts[:6]) + 2 / 8 * sum(sums[6:]) / sum(counts[6:])
    else:
        expected = sum(total / length for total, length in zip(sums, lengths, strict=True)) / 8
    loss, tally = denoising_loss(model, batch)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(
        {name: total for name, (total, _) in tally.items()}, by_kind, rtol=1e-4, atol=0
    )


def test_chunks_and_gradient_checkpointing_leave_the_gradient_alone(monkeypatch):
    def gradient(model):
        batch = make_batch(ROWS, range(8), 0, PaddingCollator(Padding(449)), model.spec.family, seeded(0))
        return torch.autograd.grad(denoising_loss(model, batch)[0], list(model.parameters()))

    model = load(LLADA).requires_grad_()
    plain = gradient(model)
    widest = []
    model.enable_gradient_checkpointing()
    monkeypatch.setattr(denoiser, "LOGITS_PER_CHUNK", 5 * 512)
    model.network.part("head").register_forward_hook(lambda _, __, logits: widest.append(len(logits)))
    torch.testing.assert_close(gradient(model), plain, rtol=1e-3, atol=1e-4)
    assert max(widest) == 5
