"""Learning-rate schedules against their closed forms."""

import pytest

from rainbow_padding.method.train.optimizer import learning_rate
from rainbow_padding.method.train.settings import TrainingSettings


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 2, 1.5, 1, 0.5]),
        ("cosine", [1, 2, 2, 1.7071, 1, 0.2929]),
    ],
)
def test_schedules(schedule, rates):
    settings = TrainingSettings(learning_rate=2, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(settings, step, 6) for step in range(6)] == pytest.approx(rates, abs=1e-4)
