"""The pretend device and the cost model are checked themselves, since other tests rely on them."""

import pytest
import torch
import torch.nn.functional as F
from trials.pretend import on_pretend_device, recording

from rainbow_padding.eval.bench import cost_model
from rainbow_padding.eval.bench.pretend.device import Kernel, Layout, Trace, install


@on_pretend_device
def test_it_has_the_rules_of_a_gpu(tmp_path):
    with recording():
        there = torch.ones(3, device=install())
        here = torch.ones(3)
        index = torch.tensor([0])
        for mix in (
            lambda: there + here,
            lambda: torch.cat([there, here]),
            lambda: torch.stack([there[0], here[0]]),
            lambda: here[index.to(there.device)],
            lambda: there.gather(0, index),
            lambda: there.index_put((index,), here[:1]),
            lambda: torch.tensor(1.0).add_(there[0]),
            lambda: torch.isin(there, here),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mix()
        assert (there.double() * torch.tensor(2.0))[index].tolist() == [2.0]

    for wait in (
        there.tolist,
        there.nonzero,
        lambda: there[0].item(),
        lambda: there[there > 0],
        lambda: there[index],
    ):
        with recording() as trace:
            wait()
        assert trace.syncs == 1
    with recording() as trace:
        (there.view(1, 3) + torch.tensor([1.0, 2.0, 3.0], device=there.device)).sum()
    assert (trace.syncs, [kernel.name for kernel in trace.kernels][-2:]) == (1, ["add", "sum"])

    with recording(), torch.autocast(there.device.type, torch.bfloat16):
        assert F.linear(there, there[None]).dtype == torch.bfloat16
        assert F.rms_norm(there.bfloat16(), [3], eps=1e-5).dtype == torch.float32  # unlike a CPU's autocast
    with recording(like_apple=True):
        with pytest.raises(TypeError, match="float64"):
            there.cumsum(0, dtype=torch.float64)
        with pytest.raises(NotImplementedError, match="pdist"):
            torch.pdist(there[:, None])


def test_prices_are_those_of_a_roofline():
    def kernel(name, *shapes):
        *inputs, output = (
            Layout.of(torch.empty(shape, dtype=torch.bfloat16, device="meta")) for shape in shapes
        )
        return Kernel(name, tuple(inputs), (output,), allows_cudnn=False)

    def ms(*events):
        return cost_model.price(Trace([*events]))["estimated_ms"]

    product = kernel("mm", (5000, 7500), (7500, 10_000), (5000, 10_000))
    heads = (1, 11, 10_000, 125)
    assert ms(product) == pytest.approx(0.009 + 1)  # 750 GFLOP
    assert ms(kernel("add", *[(500_000_000,)] * 3)) == pytest.approx(0.009 + 1)  # 3 GB
    assert ms(kernel("scaled_dot_product", *[heads] * 4)) == pytest.approx(0.009 + 1)  # 550 GFLOP
    assert ms(product, product) == pytest.approx(0.009 + 2)  # the second is launched while the first runs
    assert ms(product, None, product) == pytest.approx(2 * 1.009 + 0.01)
    assert ms(*[kernel("add", (1,), (1,))] * 100) == pytest.approx(0.9 + 0.002)  # the host is the limit


@on_pretend_device
def test_an_8b_model_stays_within_its_estimated_costs(tmp_path):
    """Blocks cost alike, so two and three of them tell what all cost."""
    for name, most_ms in {"sft": 440, "rl": 190, "gsm8k": 480}.items():
        two, three = (cost_model.price(cost_model.WORK[name][1](layers)) for layers in (2, 3))
        whole = {key: two[key] + (cost_model.LAYERS - 2) * (three[key] - two[key]) for key in two}
        assert 0.6 * most_ms < whole["estimated_ms"] <= most_ms and 16 < whole["gigabytes"] <= 72, (
            name,
            whole,
        )
