"""The estimators against the sampler, and the GRPO objective against closed forms."""

import math
from collections import Counter
from functools import partial
from itertools import combinations, pairwise, permutations

import pytest
import torch

from helpers import DREAM, LLADA, load
from rainbow_padding.method.randomness import uniform
from rainbow_padding.method.rl import grpo
from rainbow_padding.method.rl.estimators import ESPO, AnyOrder, AnyOrderDiffuGRPO, MaskAware, StepMerge
from rainbow_padding.method.sampler.loop import Sampler
from rainbow_padding.method.sampler.settings import SamplerSettings
from rainbow_padding.method.trajectories import Trajectories

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [20, 21], [20, 21], [30, 31, 32, 33]]
L = 12
T = 6


@pytest.fixture(scope="module", params=[LLADA, DREAM], ids=lambda folder: folder.name)
def model(request):
    """With a likelier <eos>, so that rows stop early and at different steps."""
    model = load(request.param)
    boost = 4.0 * (torch.arange(model.spec.rows) == model.spec.tokens.eos)
    model.network.get_submodule(model.head_path).register_forward_hook(lambda _, __, logits: logits + boost)
    return model


def roll_out(model, temperature, any_order=False):
    settings = SamplerSettings(
        gen_length=L, steps=T, block_length=4, temperature=temperature, any_order=any_order
    )
    answers = Sampler(model, settings)(PROMPTS)
    rows = Trajectories.of(PROMPTS, [a.canvas for a in answers], [a.reveal_step for a in answers])
    c = grpo.completion_mask(rows.x, model.spec.tokens.stops, ())
    return rows, c, torch.tensor([answer.log_probs for answer in answers]) * c


def estimate(estimator, model, rows, c):
    where, values = estimator.log_probs(model, rows, c, estimator.passes(rows, c))
    assert len(values) == c.sum()
    return torch.zeros(c.shape).index_put(where, values)


def log_prob_of(tokens, logits, model):
    logits[:, model.spec.tokens.mask] = -torch.inf
    return logits.log_softmax(dim=-1).gather(1, tokens[:, None])[:, 0]


@pytest.mark.parametrize("temperature", [1.0, 0.3, 1.7])
def test_d2_anyorder_equals_the_samplers_own_values(model, temperature):
    rows, c, sampled = roll_out(model, temperature, any_order=True)
    torch.testing.assert_close(estimate(AnyOrder(temperature), model, rows, c), sampled, atol=1e-3, rtol=0)


@pytest.mark.parametrize("temperature", [1.0, 0.3, 1.7])
@pytest.mark.parametrize("N", [T, 2 * T + 1])
def test_stepmerge_with_a_segment_a_step_equals_the_samplers_own_values(model, temperature, N):
    rows, c, sampled = roll_out(model, temperature)
    torch.testing.assert_close(
        estimate(StepMerge(temperature, T, N), model, rows, c), sampled, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("bounds", [[0, 6], [0, 1, 3, 4, 6]], ids=["one-step", "uneven"])
def test_stepmerge_reads_each_segment_at_its_start_and_is_diffu_grpo_at_one(model, bounds):
    rows, c, sampled = roll_out(model, 1.0)
    expected = torch.zeros(c.shape)
    for row, prompt in enumerate(PROMPTS):
        x = rows.x[row]
        s = rows.step[row]
        for start, stop in pairwise(bounds):
            state = torch.where((s >= 0) & (s < start), x, model.spec.tokens.mask)
            tokens = torch.tensor([prompt + state.tolist()])
            values = log_prob_of(x, model(tokens, tokens >= 0)[len(prompt) :], model)
            expected[row] += torch.where(c[row] & (start <= s) & (s < stop), values, 0)
    estimated = estimate(StepMerge(1.0, T, len(bounds) - 1), model, rows, c)
    torch.testing.assert_close(estimated, expected, atol=1e-3, rtol=0)
    assert (estimated - sampled).abs().max() > 0.1


def test_diffu_grpo_on_an_any_order_model_scores_the_drawn_tokens(model):
    rows, c, _ = roll_out(model, 1.0, any_order=True)
    estimated = estimate(AnyOrderDiffuGRPO(1.0), model, rows, c)
    for row, prompt in enumerate(PROMPTS):
        order = [i for _, i in sorted((s, i) for i, s in enumerate(rows.step[row].tolist()) if s >= 0)]
        P = len(prompt)
        size = range(len(prompt) + len(order))
        tokens = prompt + [model.spec.tokens.mask] * len(order)
        positions = [*range(P), *(P + i - model.shifted for i in order)]
        visible = [[key < P or key <= query for key in size] for query in size]
        states = model.network(*(torch.tensor([x]) for x in (tokens, positions, visible)))[0, P:]
        expected = log_prob_of(rows.x[row, order], model.head(states), model) * c[row, order]
        torch.testing.assert_close(estimated[row, order], expected, atol=1e-3, rtol=0)


def test_segments_after_the_end_are_not_run():
    rows = Trajectories.of([[1], [1]], [[7] * 4] * 2, [[0, 1, 2, 3], [3, 0, 1, 2]])
    c = torch.tensor([[1, 1, 0, 0], [1, 1, 0, 0]]).bool()
    assert StepMerge(1.0, 4, 2).passes(rows, c).tolist() == [[0, 0], [1, 0], [1, 1]]


def test_espos_mean_over_all_masks_is_the_mean_log_likelihood_over_all_orders(model):
    """Three scored slots, the last of them <eos>. What the rollout wrote after it stays hidden."""
    mask = model.spec.tokens.mask
    prompt = PROMPTS[0]
    x = torch.tensor([40, 41, model.spec.tokens.eos, 42, 43])
    by_order = []
    for order in permutations(range(3)):
        canvas = torch.full_like(x, mask)
        total = 0.0
        for slot in order:
            tokens = torch.tensor([prompt + canvas.tolist()])
            total += log_prob_of(x, model(tokens, tokens >= 0)[len(prompt) :], model)[slot].item()
            canvas[slot] = x[slot]
        by_order.append(total)
    rows = Trajectories.of([prompt], [x.tolist()], [range(5)])
    c = torch.arange(5)[None] < 3
    mean = 0.0
    for k in (1, 2, 3):  # k = 0 is as likely as each of them, and gives 0
        for S in combinations(range(3), k):
            slots = torch.isin(torch.arange(5), torch.tensor(S))[None]
            e = ESPO.PASSES * ESPO(1.0).sums(model, rows, c, torch.zeros(1), slots).item()
            mean += e / math.comb(3, k) / 4
    assert max(by_order) - min(by_order) > 0.1
    assert mean == pytest.approx(sum(by_order) / 6, abs=1e-3)


def test_espo_draws_a_size_evenly_then_a_set_and_its_complement():
    c = torch.tensor([[True, False, True, True, False]] * 200)
    counts = Counter()
    for key in range(200):
        scored = ESPO(1.0).scored(None, c, 1, 3, partial(uniform, key))
        assert not scored[:, :4].any() and not scored[:, 8:].any()
        for S, rest in (scored[:, 4:6].unbind(dim=1), scored[:, 6:8].unbind(dim=1)):
            assert torch.equal(S ^ rest, c) and sorted(S.sum(dim=1).tolist()) == sorted([0, 1, 2, 3] * 50)
            counts.update(map(tuple, S.tolist()))
    assert len(counts) == 8
    for S, count in counts.items():
        assert count == pytest.approx(80_000 / 4 / math.comb(3, sum(S)), rel=0.04)


@pytest.mark.parametrize("chunk", [3, 1000])
def test_mask_awares_terms_against_a_direct_computation(model, monkeypatch, chunk):
    monkeypatch.setattr("rainbow_padding.models.denoiser.LOGITS_PER_CHUNK", chunk * model.spec.rows)
    (rows, c, _) = roll_out(model, 0.7)
    mask = model.spec.tokens.mask
    estimator = MaskAware(0.7, T, 3)
    rows.step[0, 8:] = -1
    c[0, 8:] = False
    scored = estimator.scored(rows, c, 0, 1, partial(uniform, 0))
    assert torch.equal(scored.sum(dim=1), c.long())
    row, n = scored.any(dim=2).nonzero(as_tuple=True)
    expected = []
    for index, segment in zip(row.tolist(), n.tolist(), strict=True):
        x = rows.x[index].tolist()
        s = rows.step[index].tolist()
        tokens = torch.tensor(
            [PROMPTS[index] + [x[i] if 0 <= s[i] < 2 * segment else mask for i in range(L)]]
        )
        z = model(tokens, tokens >= 0)[len(PROMPTS[index]) :].double()
        z[:, mask] = -torch.inf
        rivals = sum(z[j].max().exp() for j in range(L) if s[j] < 0 or s[j] >= 2 * segment + 2)
        owned = [i for i in range(L) if c[index, i] and s[i] // 2 == segment]
        a = sum((z[i] / 0.7).log_softmax(dim=0)[x[i]] for i in owned)
        b = sum(z[i, x[i]] - (z[i, x[i]].exp() + rivals).log() for i in owned)
        expected.append([a.item(), b.item()])
    sums = estimator.sums(model, rows[row], c[row], n, scored[row, n])
    torch.testing.assert_close(sums, torch.tensor(expected), atol=2e-3, rtol=0)


def test_mask_awares_position_term_is_0_when_no_slot_is_left(model):
    rows = Trajectories.of([[5, 6]], [[40, 41]], [[0, 1]])
    c = torch.ones(1, 2, dtype=torch.bool)
    ((a, b),) = MaskAware(1.0, 2, 1).sums(model, rows, c, torch.zeros(1, dtype=torch.long), c)
    assert a < 0 == b


def test_mask_aware_draws_twelve_of_the_segments_that_own_a_token():
    rows = Trajectories.of([[1]] * 2, [[7] * 32] * 2, [range(32)] * 2)
    c = torch.arange(32) < torch.tensor([[20], [5]])
    draws = torch.stack(
        [MaskAware(1.0, 32, 32).scored(rows, c, 0, 1, partial(uniform, k)) for k in range(200)]
    )
    assert draws.sum(dim=(2, 3)).unique(dim=0).tolist() == [[12, 5]]
    torch.testing.assert_close(draws.sum(dim=2).float().mean(dim=0)[0], c[0] * 0.6, atol=0.12, rtol=0)


def test_advantages():
    R = torch.tensor([[0.0, 1.0, 2.0], [0.1, 0.1, 0.1], [0.0, 0.0, 3.0]], dtype=torch.float64)
    assert grpo.advantages(R, scale=False).tolist() == [[-1, 0, 1], [0, 0, 0], [-1, -1, 2]]
    scaled = grpo.advantages(R, scale=True)
    assert scaled[1].tolist() == [0, 0, 0]
    assert scaled[2].tolist() == pytest.approx([x / math.sqrt(3) for x in (-1, -1, 2)], abs=1e-5)


def test_the_loss_covers_the_first_stop_and_no_pad_and_weighs_groups_alike():
    x = torch.tensor([[5, 0, 8, 0], [5, 9, 5, 1], [5, 5, 5, 5], [0, 5, 5, 5]])
    c = grpo.completion_mask(x, stops=(0, 1), pads={8, 9})
    assert c.int().tolist() == [[1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0]]
    c[3, 0] = False
    torch.testing.assert_close(grpo.token_weights(c, 2), c / torch.tensor([[10], [10], [8], [8]]))


@pytest.mark.parametrize(
    ("rho", "A", "loss", "slope"),
    [(1, 2, -2, -2), (2, 1, -1.5, 0), (2, -1, 2, 2), (0.25, -1, 0.5, 0), (0.25, 1, -0.25, -0.25)],
)
def test_token_loss(rho, A, loss, slope):
    new = torch.tensor([-3 + math.log(rho)], requires_grad=True)
    terms = grpo.token_loss(new, torch.tensor([-3.0]), new.detach() + 1, torch.tensor([A]), 0.5, 0.1)
    terms.loss.backward()
    assert terms.loss.item() == pytest.approx(loss + 0.1 * (math.e - 2), abs=1e-5)
    assert new.grad.item() == pytest.approx(slope + 0.1 * (1 - math.e), abs=1e-5)
    assert terms.clipped.item() == (slope == 0)


def test_a_vanishing_probability_keeps_the_loss_finite():
    far = torch.tensor([-200.0, 0.0])
    near = torch.tensor([0.0, -200.0])
    assert grpo.token_loss(far, near, near, -torch.ones(2), 0.5, 0.04).loss.isfinite().all()


def test_rows_that_start_alike_share_one_pass(model):
    rows, c, _ = roll_out(model, 1.0)
    fed = []
    with model.network.register_forward_pre_hook(lambda _, inputs: fed.append(len(inputs[0]))):
        together = estimate(StepMerge(1.0, T, 1), model, rows, c)
    alone = [estimate(StepMerge(1.0, T, 1), model, rows[[row]], c[[row]]) for row in range(len(PROMPTS))]
    assert fed == [3] and not torch.equal(rows.x[1], rows.x[2])
    torch.testing.assert_close(together, torch.cat(alone), atol=1e-4, rtol=0)
