"""Monte-Carlo likelihood, against LLaDA's own outputs and against closed forms."""

from itertools import product
from math import comb

import pytest
import torch

from helpers import DREAM, LLADA, load, reference_cases
from rainbow_padding.method.likelihood import (
    Likelihood,
    Pair,
    dream_masks,
    llada_masks,
    stratified_mask_counts,
)
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.models import denoiser

PROMPT = (20, 321, 31, 4, 138)
FAMILIES = pytest.mark.parametrize("folder", [LLADA, DREAM], ids=lambda folder: folder.name)


def estimates(likelihood, pairs):
    results = dict(likelihood.stream(pairs))
    return [results[index] for index in range(len(pairs))]


@pytest.mark.parametrize(("folder", "case"), reference_cases("likelihood"))
def test_llada_reference(folder, case, monkeypatch):
    masks = torch.tensor(case["masks"]).bool()
    length = masks.shape[1]
    copies = case["settings"]["batch_size"]
    for counts in masks.sum(dim=1).split(copies):
        assert stratified_mask_counts(int(counts[0]), length, copies).tolist() == counts.tolist()
    monkeypatch.setattr(Likelihood, "masks", lambda *_: (masks, length / masks.sum(dim=1)))
    pair = Pair(tuple(case["prompt_ids"]), tuple(case["answer_ids"]))
    (estimate,) = estimates(Likelihood(load(folder), **case["settings"]), [pair])
    assert estimate.log_likelihood == pytest.approx(case["log_likelihood"], abs=1e-3)


@FAMILIES
def test_the_estimate_approaches_the_sum_over_all_masks(folder):
    model = load(folder)
    answer = (127, 257, 334)
    exact = 0.0
    ending = [model.spec.tokens.eos] * (folder == DREAM)
    for hidden in list(product([False, True], repeat=3))[1:]:
        x0 = torch.tensor([[*PROMPT, *answer, *ending]])
        slots = torch.tensor([[False] * len(PROMPT) + list(hidden) + [False] * len(ending)])
        log_probs = model(x0.masked_fill(slots, model.spec.tokens.mask), slots).log_softmax(dim=-1)
        # Under both rules, a set of x slots has probability times weight 1 / (x C(L, x)).
        exact += float(log_probs.gather(1, x0[slots][:, None]).sum()) / (sum(hidden) * comb(3, sum(hidden)))
    (estimate,) = estimates(Likelihood(model, mc_num=30_000), [Pair(PROMPT, answer)])
    assert estimate.log_likelihood == pytest.approx(exact, rel=0.03)
    assert estimate.forward_passes == 7


def test_the_masks_follow_each_family_s_rule():
    masks, weights = llada_masks(8, 8, 0, 1)
    assert sorted(masks.sum(dim=1).tolist()) == list(range(1, 9))
    assert (masks.sum(dim=1) * weights).tolist() == pytest.approx([8] * 8)
    masks, weights = dream_masks(4000, 4, 0, 1)
    assert masks.double().mean(dim=1).tolist() == pytest.approx((1 / weights).tolist(), abs=0.03)
    assert (1 / weights).sort().values.diff().tolist() == pytest.approx([0.999 / 4] * 3)


@FAMILIES
def test_batches_chunks_and_neighbours_change_nothing(folder, monkeypatch):
    model = load(folder)
    pairs = [Pair(PROMPT[: 1 + key % 3], (127, 257, 334, 100)[key % 5 :], key) for key in range(7)]
    alone = [estimates(Likelihood(model, 4, 0.5, batch_size=1), [pair])[0] for pair in pairs]
    monkeypatch.setattr(denoiser, "LOGITS_PER_CHUNK", 3 * model.spec.rows)
    together = estimates(Likelihood(model, 4, 0.5, batch_size=8), pairs)
    torch.testing.assert_close(torch.tensor(together), torch.tensor(alone), atol=1e-3, rtol=0)
    assert alone[4] == (0.0, 0)
    assert estimates(Likelihood(model, 4, 0.5, seed=1), pairs)[0][0] != pytest.approx(alone[0][0])


def test_one_pass_scores_every_one_token_choice():
    model = load(LLADA)
    rows = []
    tokens = torch.tensor([[*PROMPT, model.spec.tokens.mask]])
    expected = model(tokens, tokens == model.spec.tokens.mask).log_softmax(dim=-1)[0, 32:36]
    model.network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    results = estimates(Likelihood(model), [Pair(PROMPT, (token,), token) for token in range(32, 36)])
    assert [estimate.log_likelihood for estimate in results] == pytest.approx(expected.tolist(), abs=1e-4)
    assert rows == [1]


def test_the_greedy_check_agrees_with_the_sampler():
    model = load(LLADA)
    (written,) = Sampler(model, SamplerSettings(gen_length=4, full_trace=True))([PROMPT])
    assert Likelihood(model).is_greedy(Pair(PROMPT, tuple(written.canvas))) == (True, 4)
    other = [token + (step == 1) for token, step in zip(written.canvas, written.reveal_step, strict=True)]
    assert Likelihood(model).is_greedy(Pair(PROMPT, tuple(other))) == (False, 2)
