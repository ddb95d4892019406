import numpy as np
import pytest
from scipy import stats

import kit
from kit.evaluation.intervals import interval, paired_interval, verdict
from kit.evaluation.results import Evaluation


def covers(found, truth):
    return found["low"] <= truth <= found["high"]


def paired(wins, losses, n):
    ties = [0] * (n - wins - losses)
    return paired_interval([1] * wins + [0] * losses + ties, [0] * wins + [1] * losses + ties)


@pytest.mark.parametrize("n", [1, 5, 12, 64])
def test_an_accuracy_is_covered_95_times_in_100_whatever_the_true_rate(n):
    found = [interval([1] * k + [0] * (n - k)) for k in range(n + 1)]
    assert all(one["low"] < one["high"] for one in found)
    for rate in np.linspace(0.01, 0.99, 50):
        assert stats.binom.pmf(range(n + 1), n, rate) @ [covers(f, rate) for f in found] >= 0.95


def test_no_success_in_twelve_leaves_room_for_a_quarter():
    assert interval([0] * 12) == {"mean": 0, "low": 0, "high": pytest.approx(1 - 0.025 ** (1 / 12))}


def test_a_paired_gain_in_accuracy_is_covered_and_agrees_with_the_sign_test():
    n = 12
    outcomes = [(wins, losses) for wins in range(n + 1) for losses in range(n + 1 - wins)]
    found = [paired(wins, losses, n) for wins, losses in outcomes]
    for (wins, losses), one in zip(outcomes, found, strict=True):
        proven = stats.binom.sf(wins - 1, wins + losses, 0.5) < 0.025
        assert (verdict(one) == "better") == proven
    counts = [(*outcome, n - sum(outcome)) for outcome in outcomes]
    for shares in np.random.default_rng(0).dirichlet([0.5] * 3, 100):
        chances = stats.multinomial.pmf(counts, n, shares)
        assert chances @ [covers(one, shares[0] - shares[1]) for one in found] >= 0.95


SCORES = {
    "normal": (lambda rng, n: rng.normal(0.3, 0.1, n), 0.3),
    "skewed": (lambda rng, n: rng.exponential(1, n), 1),
    "mostly zero": (lambda rng, n: (rng.random(n) < 0.15) * rng.random(n), 0.075),
    "part marks": (lambda rng, n: rng.choice([0.1, 1.1], n, p=[0.9, 0.1]), 0.2),
}


@pytest.mark.parametrize("n", [4, 12])
@pytest.mark.parametrize("kind", SCORES)
def test_other_scores_and_their_gains_are_covered_in_simulation(kind, n, monkeypatch):
    monkeypatch.setattr("kit.evaluation.intervals._DRAWS", 500)
    (draw, truth), rng = SCORES[kind], np.random.default_rng(1)
    samples = [draw(rng, n) for _ in range(200)]
    assert np.mean([covers(interval(list(x)), truth) for x in samples]) >= 0.85
    gains = [paired_interval(list(x), list(draw(rng, n))) for x in samples]
    assert np.mean([covers(gain, 0) for gain in gains]) >= 0.95


def test_a_large_sample_gets_students_interval():
    scores = list(np.random.default_rng(2).normal(0, 1, 1000))
    found, expected = interval(scores), stats.ttest_1samp(scores, 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("gain", [1, 0.01])
def test_a_gain_needs_six_problems(gain):
    shown = [verdict(paired_interval([gain] * n, [0] * n)) for n in range(1, 8)]
    assert [word == "better" for word in shown] == [False] * 5 + [True] * 2


def test_one_score_of_unknown_range_has_no_interval_and_equal_scores_show_nothing():
    shown = repr(kit.compare(base=Evaluation([3.0]), grpo=Evaluation([7.0])))
    assert "grpo - base: +4.000, too few problems to tell" in shown
    same = paired_interval([0.2, 0.7, 0.4], [0.2, 0.7, 0.4])
    assert same["low"] < 0 < same["high"]


def test_grpo_is_set_against_the_best_baseline():
    scores = {"grpo": 0.3, "idle": 0.0, "search": 0.4}
    found = kit.compare(**{name: Evaluation([score] * 8) for name, score in scores.items()})
    assert [verdict(gain) for gain in found.differences.values()] == ["better", "worse"]
    assert "grpo reaches 75% of the score of search" in repr(found)
    beaten = kit.compare(grpo=Evaluation([0.8] * 8), commonest=Evaluation([0.1] * 8))
    assert "better" in repr(beaten) and "reaches" not in repr(beaten)
