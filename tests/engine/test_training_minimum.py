"""The minimum that a training run must achieve to count as finished."""

import pytest

from timbrel.training.news import Checked
from timbrel.training.trainer import MIN_STEPS, has_learned


@pytest.mark.parametrize(
    ("steps", "loss", "expected"),
    [
        (MIN_STEPS, 0.45, True),
        (MIN_STEPS - 1, 0.45, False),
        (1000, 0.499, False),
        (1000, 0.6, False),
        (1000, float("nan"), False),
    ],
)
def test_learning_requires_steps_and_lower_loss(steps, loss, expected):
    evaluations = [Checked("AR", 0, 0, None, 3.0), Checked("flow", 1, 0, None, 0.5), Checked("flow", 9, steps, 1, loss)]
    assert has_learned(evaluations) is expected


def test_run_without_evaluations_has_not_learned():
    assert not has_learned([])
