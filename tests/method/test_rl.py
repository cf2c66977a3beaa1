"""`rl` from the command line: its gradient, what must not change a run, and what must never harm one."""

import json
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from trials.forks import on_two_ranks

from helpers import DREAM, LLADA, load, read_jsonl, write_jsonl
from rainbow_padding.flags import flatten, parse
from rainbow_padding.method.rl import objective
from rainbow_padding.method.rl.estimators import ESTIMATORS, Method, StepMerge
from rainbow_padding.method.rl.objective import GRPO
from rainbow_padding.method.rl.sequence import SequenceGRPO
from rainbow_padding.method.rl.settings import RLSettings
from rainbow_padding.method.train import run_folder
from rainbow_padding.method.train.optimizer import Optimizer

TASK = """
from pathlib import Path
from rainbow_padding.data.tasks.task import Item, Task

class Vowels(Task):
    gen_length = 8

    def read(self, split):
        return [Item(f"{split} {'!' * n}", None) for n in range(12)]

    def grade(self, item, text):
        return {"correct": "e" in text}

    def reward_parts(self, item, text):
        return {"vowels": sum(map(text.count, "aeiou")) / 8, "spaces": text.count(" ") / 100}

class Flat(Vowels):
    def reward_parts(self, item, text):
        return {"flat": 0.1}

class Raises(Vowels):
    def grade(self, item, text):
        return 1 / 0

class Bare(Vowels):
    def grade(self, item, text):
        return True

def array(item, text):
    return __import__("numpy").ones(2)

def fragile(item, text):
    return float(Path("reward.txt").read_text())
"""
METHODS = {
    "diffu-grpo": {"method": "diffu-grpo"},
    "stepmerge": {"method": "d2-stepmerge", "segments": 2},
    "anyorder": {"any_order": True, "folder": DREAM},
    "any-order-diffu-grpo": {"method": "diffu-grpo", "any_order": True},
    "mask-aware": {
        "method": "mask-aware",
        "segments": 3,
        "clip_range": 0.5,
        "kl_weight": 0.04,
        "folder": DREAM,
    },
    "espo": {"method": "espo"},
}


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "own.py").write_text(TASK)

    def make(output="run", folder=LLADA, **changes):
        values = {"model_path": folder, "task": "own.py:Vowels", "output_dir": output, "device": "cpu"}
        values |= {
            "group_size": 3,
            "rows_per_step": 9,
            "inner_iterations": 2,
            "max_steps": 3,
            "eval_steps": 0,
        }
        values |= {"lora_rank": 2, "lora_alpha": 2, "learning_rate": 3e-3, "gradient_checkpointing": False}
        return [
            "rl",
            *(f"--{name}={value}" for name, value in (values | changes).items() if value is not None),
        ]

    return make


def column(run, name):
    return [row[name] for row in read_jsonl(Path(run, "metrics.jsonl")) if name in row]


def assert_same_run(first, other, tolerance=0.0):
    for name in ("step", "reward", "sample", "forward_passes"):
        assert column(first, name) == column(other, name)
    for name in ("loss", "grad_norm", "kl", "ratio", "val_accuracy"):
        assert column(first, name) == pytest.approx(column(other, name), rel=tolerance, abs=tolerance / 100)
    weights = [load_file(Path(run, "adapter_model.safetensors")) for run in (first, other)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


@pytest.fixture
def gradients(monkeypatch):
    """The gradient of every step, before clipping."""
    seen = []
    clip = Optimizer.clip

    def record(self, max_norm):
        seen.append(torch.cat([gradient.flatten() for gradient in self.gradients()]))
        return clip(self, max_norm)

    monkeypatch.setattr(Optimizer, "clip", record)
    return seen


@pytest.mark.parametrize("method", METHODS)
def test_the_gradient_does_not_depend_on_batch_sizes(rainbow, flags, gradients, method):
    rainbow(*flags("large", batch_size=99, **METHODS[method]))
    rainbow(
        *flags("small", batch_size=4, decode_batch_size=4, gradient_checkpointing=True, **METHODS[method])
    )
    assert all(gradient.norm() > 1e-3 for gradient in gradients)
    torch.testing.assert_close(gradients[:3], gradients[3:], atol=2e-5, rtol=1e-3)
    assert column("large", "kl")[0] == pytest.approx(0, abs=1e-8) and column("large", "kl")[1] > 1e-6


@pytest.mark.parametrize("method", METHODS)
def test_the_ratio_stays_1_while_the_weights_stand_still(rainbow, flags, method):
    """The second iteration recomputes what was stored, under diffu-GRPO and ESPO with other masks."""
    rainbow(*flags(learning_rate=0, max_steps=2, **METHODS[method]))
    assert column("run", "ratio") == pytest.approx([1, 1], abs=1e-5)
    assert column("run", "kl") == pytest.approx([0, 0], abs=1e-8)
    first, second = column("run", "grad_norm")
    assert (first != pytest.approx(second)) == (method in ("diffu-grpo", "espo"))


def test_a_round_equals_an_independent_recomputation_from_saved_adapters(rainbow, flags):
    """The second round, on top of a parent, so that the new, old and reference policies all differ."""
    options = {"lora_path": LLADA / "adapter", "segments": 4, "clip_range": 0.02, "kl_weight": 0.5}
    rainbow(*flags(max_steps=4, save_steps=1, **options))
    saved = run_folder.list_checkpoints(Path("run"))
    state = {key.removeprefix("objective/"): value for key, value in run_folder.read_state(saved[3]).items()}
    x = state["x"]
    s = state["step"]

    def log_probs(adapter):
        model = load(LLADA, adapter)
        values = torch.zeros(x.shape)
        mask = model.spec.tokens.mask
        for row, length in enumerate(state["prompt_length"]):
            for step in s[row][s[row] >= 0].unique():
                canvas = x[row].masked_fill(s[row] >= step, mask)
                tokens = torch.cat([state["prompt"][row, :length], canvas])[None]
                logits = model(tokens, tokens >= 0)[length:].detach() / 0.9
                logits[:, mask] = -torch.inf
                here = s[row] == step
                values[row, here] = logits.log_softmax(dim=-1)[here, x[row, here]]
        return values

    ref, old, new = map(log_probs, (LLADA / "adapter", saved[1], saved[2]))
    tokens = load(LLADA).spec.tokens
    c = torch.tensor(
        [
            [token not in tokens.free and not {*row[:i]} & {*tokens.stops} for i, token in enumerate(row)]
            for row in x.tolist()
        ]
    )
    R = (state["reward/vowels"] + state["reward/spaces"]).view(3, 3)
    A = (R - R.mean(dim=1, keepdim=True)).view(9, 1)
    assert A.any(dim=1).sum() > 3
    torch.testing.assert_close((state["old"][0] - old).exp()[c], torch.ones(c.sum()), atol=1e-3, rtol=0)
    for step, theta in ((2, old), (3, new)):
        rho = (theta - old).exp()
        delta = ref - theta
        loss = -torch.minimum(rho * A, rho.clamp(0.98, 1.02) * A) + 0.5 * (delta.exp() - delta - 1)
        expected = ((c * loss).view(3, -1).sum(dim=1) / c.view(3, -1).sum(dim=1)).mean()
        assert column("run", "loss")[step] == pytest.approx(expected.item(), abs=2e-5)
    assert column("run", "clip_share")[2] == 0 < column("run", "clip_share")[3]


@pytest.mark.parametrize(("method", "folder"), [("mask-aware", LLADA), ("espo", DREAM)])
def test_a_ratio_of_whole_completions_resumes_exactly_inside_a_round(rainbow, flags, method, folder):
    rainbow(*flags("unbroken", folder, method=method))
    rainbow(*flags("run", folder, method=method, max_steps=1))
    rainbow("rl", "--resume_dir=run", "--task=own.py:Vowels", "--max_steps=3")
    assert_same_run("run", "unbroken")
    assert column("run", "ratio")[0] == 1 != column("run", "ratio")[1]
    assert column("run", "position_ratio")[:1] == [1] * (method == "mask-aware")


@pytest.mark.parametrize(
    ("method", "low", "high", "beta"), [("mask-aware", 0.15, 0.2, 0), ("espo", 0.01, 0.01, 0.5)]
)
def test_weighing_passes_by_the_slope_gives_the_gradient_of_the_loss(
    rainbow, flags, monkeypatch, method, low, high, beta
):
    """Against the published formulae in one graph, in the second round, where the three policies all differ."""
    losses = SequenceGRPO.losses
    checked = []

    def spy(self, step):
        yield from losses(self, step)
        if step == 3:
            scored = self._scored(1, 1)
            c = self._completion_mask()
            rows = self.round.rows
            R = self.round.reward.view(3, 3)
            total = 0
            A = (R - (R.sum(dim=1, keepdim=True) - R) / 2).flatten()
            for row in range(9):
                (n,) = scored[row].any(dim=1).nonzero(as_tuple=True)
                if not len(n):
                    continue
                same = torch.full_like(n, row)
                new = self.estimator.sums(self.model, rows[same], c[same], n, scored[row, n]).sum(dim=0)
                old = self.round.old[row, n].sum(dim=0)
                ref = self.round.ref[row, n].sum(dim=0)
                L = (c if method == "espo" else scored)[row].sum()
                r = ((new - old) / L).exp()
                total -= torch.minimum(r * A[row], r.clamp(1 - low, 1 + high) * A[row]).sum() / 9
                total += beta * (new[0] - ref[0]) ** 2 / (2 * L) / 9
            weights = [weight for weight in self.model.parameters() if weight.requires_grad]
            expected = torch.autograd.grad(total, weights)
            torch.testing.assert_close([weight.grad for weight in weights], [*expected], atol=1e-5, rtol=1e-3)
            checked.append(total.item())

    monkeypatch.setattr(SequenceGRPO, "losses", spy)
    rainbow(*flags(method=method, max_steps=4, clip_range=low, kl_weight=beta, batch_size=2))
    assert checked == pytest.approx(column("run", "loss")[3:], abs=1e-5)
    assert 0 < column("run", "clip_share")[3] < 1 and column("run", "grad_norm")[3] > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{"segments": 2, "prompt_mask_rate": 0.15}, METHODS["mask-aware"]])
def test_two_processes_match_one_and_resume_inside_a_round_on_one(rainbow, flags, overrides):
    options = {"folder": DREAM, "eval_steps": 3} | overrides
    with on_two_ranks(Path.cwd(), *flags("two", **options)):
        rainbow(*flags("one", max_steps=6, **options))
    assert json.loads(Path("two/run.json").read_text())["hardware"]["processes"] == 2
    rainbow("rl", "--resume_dir=two", "--task=own.py:Vowels", "--max_steps=6", "--decode_batch_size=2")
    assert_same_run("one", "two", 1e-3)


@pytest.mark.parametrize(("content", "cause"), [("nan", "returned nan"), ("oops", "raised ValueError")])
def test_a_failing_reward_stops_the_run_and_it_resumes_exactly(rainbow, flags, content, cause):
    options = {"extra_rewards": "own.py:fragile", "save_steps": 1, **METHODS["anyorder"]}
    Path("reward.txt").write_text("1")
    rainbow(*flags("unbroken", **options))
    rainbow(*flags(max_steps=1, **options))
    Path("reward.txt").write_text(content)
    resume = "rl", "--resume_dir=run", "--task=own.py:Vowels", "--extra_rewards=own.py:fragile"
    assert f"The reward fragile {cause}" in rainbow(*resume, "--max_steps=3", status=2)
    last = run_folder.list_checkpoints(Path("run"))[-1]
    assert (run_folder.step_of(last), run_folder.find_damage(last)) == (2, None)
    Path("reward.txt").write_text("1")
    rainbow(*resume)
    assert_same_run("run", "unbroken")
    assert column("run", "reward_fragile") == [1, 1, 1]
    assert json.loads(Path("run/run.json").read_text())["any_order"] == {"block_length": 8}


@pytest.mark.parametrize("kl_weight", [0, 0.04])
def test_groups_with_equal_rewards_teach_nothing(rainbow, flags, kl_weight):
    rainbow(*flags(task="own.py:Flat", scale_advantages=True, kl_weight=kl_weight, max_steps=2))
    assert column("run", "equal_groups") == [1, 1]
    assert column("run", "grad_norm")[0] < 1e-6
    first, second = column("run", "forward_passes")
    assert (first == second) == (kl_weight == 0)


def test_a_rainbow_run_is_the_reference_and_its_pads_earn_nothing(rainbow, flags, monkeypatch):
    """The cycle is made of ordinary words here, which the model does write before its <eos>."""
    model = load(LLADA)
    seen = []
    losses = GRPO.losses
    pads = [i for i in range(model.spec.rows - 64) if set("aeiou") & set(model.spec.tokenizer.decode([i]))]
    write_jsonl(Path("chats.jsonl"), [{"prompt": "Hi", "response": "Ho"}])
    sft = f"--model_path={LLADA} --data=chats.jsonl --max_steps=1 --eval_steps=0 --learning_rate=0.01 --lora_rank=2"
    rainbow(*sft.split(), "--output_dir=rainbow", "--train_pad_rows=on", "--pad_ids", *pads)
    monkeypatch.setattr(GRPO, "losses", lambda self, step: seen.append(self) or losses(self, step))
    rainbow(*flags(folder=None, lora_path="rainbow", max_steps=1))
    rollouts = seen[0].round
    is_pad = torch.isin(rollouts.rows.x, torch.tensor(pads))
    assert is_pad[:, 0].any() and not rollouts.old[0][is_pad].any() and rollouts.old[0][~is_pad].any()
    assert column("run", "reward_vowels") == [0]
    assert column("run", "kl") == pytest.approx([0], abs=1e-8)
    assert json.loads(Path("run/run.json").read_text())["padding"]["pad_ids"] == pads


@pytest.mark.parametrize("method", ["diffu-grpo", "stepmerge", "anyorder", "mask-aware", "espo"])
def test_the_reward_rises(rainbow, flags, method):
    options = METHODS[method] | {"rows_per_step": 32, "group_size": 8, "batch_size": 64, "gen_length": 4}
    rainbow(*flags(max_steps=6, inner_iterations=1, learning_rate=0.02, lora_rank=8, lora_alpha=8, **options))
    rewards = column("run", "reward")
    assert min(rewards[-2:]) > 2 * rewards[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"method": "d2-anyorder"}, "needs an any-order model"),
        ({"method": "d2-stepmerge", "any_order": True}, "is for standard models"),
        ({"prompt_mask_rate": 0.1, "any_order": True}, "is for standard models"),
        ({"method": "espo", "any_order": True}, "is for standard models"),
        ({"method": "mask-aware", "prompt_mask_rate": 0.1}, "scores with a clean prompt"),
        ({"rows_per_step": 10}, "not whole groups"),
        ({"group_size": 1}, "--group_size must be at least 2"),
        ({"temperature": 0}, "--temperature must be above 0"),
        ({"lora_dropout": 0.05}, "no dropout"),
        ({"gen_length": 10**5}, "over the context"),
        ({"recipe": "chess"}, "There is no recipe"),
        ({"resume_dir": LLADA / "adapter"}, "give it as --lora_path"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_work(rainbow, flags, changes, cause):
    assert cause in rainbow(*flags(**changes), status=2)
    assert not list(Path().glob("run/[!.]*"))


@pytest.mark.parametrize(
    ("task", "cause"), [("Raises", "raised ZeroDivisionError"), ("Bare", "returned True")]
)
def test_a_failing_grader_is_explained_and_costs_no_training(rainbow, flags, task, cause):
    task = f"own.py:{task}"
    message = f"`grade` of own {cause}"
    assert message in rainbow(*flags(task=task, eval_steps=1, save_steps=1), status=2)
    assert column("run", "step") == [1]
    assert [*map(run_folder.step_of, run_folder.list_checkpoints(Path("run")))] == [1]
    assert message in rainbow("eval-tasks", "--lora_path=run", f"--task={task}", "--limit=1", status=2)
    write_jsonl(Path("rows.jsonl"), [{"question": "Q", "generations": "A", "ground_truth": "A"}])
    assert message in rainbow("score", "--input=rows.jsonl", f"--task={task}", status=2)


def test_a_reward_that_is_an_array_is_explained(rainbow, flags):
    assert "It must be finite" in rainbow(*flags(extra_rewards="own.py:array"), status=2)


def test_resuming_runs_only_the_files_that_are_given_and_they_may_have_moved(rainbow, flags):
    Path("reward.txt").write_text("1")
    rainbow(*flags(max_steps=1, extra_rewards="own.py:fragile"))
    original = Path("own.py").resolve()
    resume = ("rl", "--resume_dir=run", "--max_steps=2")
    original.write_text("open('ran', 'w')")
    Path("moved").mkdir()
    Path("moved/own.py").write_text(TASK)
    task = "--task=moved/own.py:Vowels"
    reward = "--extra_rewards=moved/own.py:fragile"
    assert f"--task {original}:Vowels --extra_rewards {original}:fragile" in rainbow(
        *resume, "--dry_run", status=2
    )
    assert f"--extra_rewards {original}:fragile" in rainbow(*resume, task, status=2)
    assert "--task was" in rainbow(*resume, "--task=moved/own.py:Flat", reward, status=2)
    assert "--extra_rewards was" in rainbow(*resume, task, "--extra_rewards=moved/own.py:array", status=2)
    rainbow(*resume, task, reward, "--validation_rows=1", "--eval_steps=1")
    assert column("run", "step") == [1, 2] and len(column("run", "val_accuracy")) == 1
    assert not Path("ran").exists()


def test_justgrpo_scores_each_token_as_it_was_drawn(rainbow, flags, monkeypatch):
    recipe = flatten(parse(RLSettings, ["--recipe=justgrpo"], "rl"))
    assert recipe["gen_length"] == recipe["steps"] == recipe["segments"]
    drawn = []
    decode = objective.decode
    monkeypatch.setattr(objective, "decode", lambda *arguments: drawn.extend(decode(*arguments)) or drawn)
    small = {"gen_length": 8, "steps": 8, "segments": 8, "max_steps": 1, "inner_iterations": None}
    rainbow(*flags(recipe="justgrpo", **small))
    old = run_folder.read_state(run_folder.list_checkpoints(Path("run"))[0])["objective/old"][0]
    assert (
        all(answer.reveal_step[: answer.length] == [*range(answer.length)] for answer in drawn) and old.any()
    )
    expected = torch.tensor([answer.log_probs for answer in drawn])
    torch.testing.assert_close(old[old != 0], expected[old != 0], atol=1e-3, rtol=0)


def test_the_embedded_model_needs_no_flags(rainbow):
    printed = rainbow("rl", "--max_steps=1", "--group_size=2", "--gen_length=16", "--validation_rows=2")
    assert "d2-stepmerge on" in printed and "val_accuracy" in printed
    assert len(list(Path("model/tiny_base").glob("d2-stepmerge_running_sum_*/adapter_config.json"))) == 1


def test_an_estimator_is_one_entry_in_the_table(rainbow, monkeypatch):
    calls = []

    class Counted(StepMerge):
        def states(self, *arguments):
            calls.append(self.num_segments)
            return super().states(*arguments)

    line = "rl --method=counted --segments=3 --max_steps=1 --group_size=2 --rows_per_step=2 --gen_length=8"
    assert "is not one of diffu-grpo" in rainbow(*line.split(), status=2)
    monkeypatch.setitem(ESTIMATORS, "counted", Method(standard=Counted, is_segmented=True))
    rainbow(*line.split(), "--eval_steps=0")
    assert set(calls) == {3}


def test_rollouts_with_a_live_cache_and_one_block_are_the_uncached_ones(rainbow):
    line = "rl --max_steps=1 --group_size=2 --rows_per_step=4 --gen_length=16 --eval_steps=0"
    for cache in ("none", "live"):
        rainbow(*line.split(), f"--cache={cache}", f"--output_dir={cache}")
    assert column("live", "sample") == column("none", "sample")
    assert column("live", "loss") == pytest.approx(column("none", "loss"), abs=1e-5)


def test_by_default_the_newest_checkpoints_and_the_best_are_kept(rainbow, flags, monkeypatch):
    accuracies = iter([0.1, 0.9, 0.2, 0.2, 0.3, 0.2, 0.1, 0.2])
    monkeypatch.setattr(GRPO, "validate", lambda _: {"val_accuracy": next(accuracies)})
    rainbow(*flags(max_steps=8, save_steps=1, eval_steps=1, rows_per_step=3))
    assert [run_folder.step_of(path) for path in run_folder.list_checkpoints(Path("run"))] == [
        2,
        4,
        5,
        6,
        7,
        8,
    ]


def test_the_disk_must_hold_the_newest_checkpoints_the_best_and_the_next(rainbow, flags, monkeypatch):
    options = {"save_steps": 1, "rows_per_step": 3, "lora_rank": 64}
    rainbow(*flags("single", max_steps=1, **options))
    size = sum(path.stat().st_size for path in Path().glob("single/checkpoints/*/*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6.6 * size))
    assert "--keep_checkpoints" in rainbow(*flags(max_steps=100, **options), status=2)
    assert not list(Path().glob("run/[!.]*"))
    rainbow(*flags(max_steps=7, keep_checkpoints=4, **options))


def test_a_signal_in_the_rollouts_saves_the_round_before(rainbow, flags, monkeypatch):
    rainbow(*flags("unbroken"))
    decode = objective.decode
    rounds = iter([decode, lambda *_: signal.raise_signal(signal.SIGTERM)])
    with monkeypatch.context() as patch:
        patch.setattr(objective, "decode", lambda *arguments: next(rounds)(*arguments))
        assert "Stopped after step 2" in rainbow(*flags(), status=128 + signal.SIGTERM)
    rainbow("rl", "--resume_dir=run", "--task=own.py:Vowels")
    assert_same_run("run", "unbroken")
