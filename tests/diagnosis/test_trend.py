import numpy as np
import pytest

from kit.diagnosis.trend import trend
from tests.diagnosis.simulated import noise


@pytest.mark.parametrize("n", [25, 60, 250])
@pytest.mark.parametrize("memory", [0.0, 0.5, 0.7])
def test_flat_noisy_runs_are_seldom_called_rising(n, memory):
    rng = np.random.default_rng(1)
    assert sum(trend(noise(rng, n, memory)) == "rising" for _ in range(400)) < 0.05 * 400


@pytest.mark.parametrize("shape", [lambda t: t, lambda t: 1 - np.exp(-20 * t), lambda t: t > 0.7])
@pytest.mark.parametrize("spread", [0.0, 0.2])
def test_rises_and_falls_of_any_shape_are_seen(shape, spread):
    rng = np.random.default_rng(2)
    for _ in range(20):
        values = shape(np.linspace(0, 1, 200)) + spread * noise(rng, 200, 0.3)
        assert (trend(values), trend(-values)) == ("rising", "falling")


@pytest.mark.parametrize("n", [20, 40, 200])
def test_a_jump_is_seen_wherever_it_comes(n):
    for share in (0.25, 0.55, 0.75, 0.85):
        values = (np.arange(n) >= share * n) + 0.03 * noise(np.random.default_rng(4), n)
        assert (trend(values), trend(-values)) == ("rising", "falling")


def test_the_two_ends_alone_decide_nothing():
    rng = np.random.default_rng(3)
    assert sum(trend(np.r_[-50, noise(rng, 98), 50]) == "rising" for _ in range(200)) < 10


def test_a_gain_that_was_lost_again_is_not_rising():
    assert trend(np.r_[np.zeros(20), np.linspace(0, 1, 70), np.zeros(10)]) == "flat"


def test_constant_and_short_series():
    assert trend(np.full(50, 0.1)) == trend(np.zeros(50)) == "flat"
    assert trend(np.arange(19.0)) == "too_short"
