import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.diagnosis.guards import check
from kit.diagnosis.report import doctor
from kit.runs import record
from tests.diagnosis.simulated import broken, healthy, noise

LENGTH = "completions/mean_length"
FAILING = {"reward": 0.1, "rewards/correct/mean": 0.0}
DEAD = {"groups/used": 0, "groups/solved": 0, "groups/dead": 8}
ONE_VERB = {"verbs/move": 1.0, "verbs/align": None, "verbs/anchor": None}
TROUBLE = {
    "truncated": {"completions/clipped_ratio": 0.7},
    "tied_groups": DEAD,
    "non_finite": {"loss": "nan"},
    "kl_blowup": {"kl": 20.0},
    "entropy_collapse": {"entropy": 0.01, **FAILING},
    "entropy_blowup": {"entropy": 4.0},
    "length_collapse": {LENGTH: 3.0, **FAILING},
    "length_growth": {LENGTH: 600.0, **FAILING},
    "reward_collapse": FAILING,
    "action_collapse": ONE_VERB,
}


def found(rows):
    return {finding.code: finding for finding in check(rows)}


def rewards(values, **others):
    return [{"step": step, "reward": value, **others} for step, value in enumerate(values, 1)]


@pytest.mark.parametrize("n", [30, 60, 200, 1000])
def test_a_healthy_run_whose_replies_get_shorter_raises_no_alarm(n):
    for seed in range(5):
        diagnosis = doctor(healthy(n, seed))
        assert (diagnosis.trend, diagnosis.findings) == ("rising", ())


@pytest.mark.parametrize("code", TROUBLE)
@pytest.mark.parametrize("n, first, last", [(200, 90, 125), (200, 165, 200), (2000, 900, 950)])
def test_trouble_is_found_where_it_happens(code, n, first, last):
    finding = found(broken(healthy(n), first, last, TROUBLE[code]))[code]
    assert abs(finding.steps[0][0] - first) <= 12 and abs(finding.steps[-1][1] - last) <= 12
    assert str(finding.steps[0][0]) in finding.message and finding.advice in finding.message
    assert finding.fatal == (last == n and code in {"reward_collapse", "kl_blowup", "tied_groups"})


@pytest.mark.parametrize("code", ["reward_collapse", "kl_blowup", "tied_groups", "action_collapse"])
def test_brief_trouble_warns_but_never_stops_training(code):
    rows = broken(healthy(130), 80, 87, TROUBLE[code])
    findings = [finding for step in range(75, 131) for finding in check(rows[:step])]
    assert code in {finding.code for finding in findings}
    assert not any(finding.fatal for finding in findings)


@pytest.mark.parametrize("centre", [-0.3, 0.0, 0.02, 5.0])
@pytest.mark.parametrize("memory", [0.0, 0.6])
def test_noise_around_any_level_never_stops_training(centre, memory):
    for seed in range(5):
        rows = rewards(centre + 0.05 * noise(np.random.default_rng(seed), 300, memory))
        assert not any(f.fatal for step in range(30, 301, 10) for f in check(rows[:step]))


@pytest.mark.parametrize("start, top", [(-0.9, -0.3), (-0.07, 0.15), (1.8, 2.4)])
def test_losing_what_was_gained_is_a_collapse_wherever_zero_lies(start, top):
    shape = np.r_[np.linspace(start, top, 60), np.full(30, top), np.full(40, start)]
    values = shape + (top - start) / 7 * noise(np.random.default_rng(0), 130)
    assert found(rewards(values))["reward_collapse"].fatal


@pytest.mark.parametrize("n", [20, 40, 100, 400])
@pytest.mark.parametrize("start", [0.9, 0.1])
@pytest.mark.parametrize("spread", [0, 0.05])
def test_a_run_that_ends_in_a_collapse_is_falling(n, start, spread):
    shape = np.r_[np.linspace(start, 0.9, n // 4), np.full(n // 2, 0.9), np.zeros(n // 4)]
    assert doctor(rewards(shape + spread * noise(np.random.default_rng(0), n))).trend == "falling"


@pytest.mark.parametrize("plateau", [1.2, 3])
@pytest.mark.parametrize(("first", "climb"), [(2, 1), (2, 12), (20, 1), (20, 15), (120, 1)])
def test_a_jump_in_kl_is_reported_for_as_long_as_it_lasts(first, climb, plateau):
    def kl(row):
        return 0.002 + plateau * np.clip((row["step"] - first + 1) / climb, 0, 1)

    finding = found(broken(healthy(), 1, 200, {"kl": kl}))["kl_blowup"]
    assert finding.steps[-1][1] == 200 and "passed" not in finding.evidence
    assert (finding.figures["before"], finding.figures["peak"]) == (0.002, plateau + 0.002)


@pytest.mark.parametrize(
    ("change", "collapse"),
    [("reward `correct` had weight 1 and now has 0.1", False), ("learning_rate was 1e-05", True)],
)
def test_a_recorded_change_of_reward_is_no_collapse(tmp_path, change, collapse):
    rows = broken(healthy(), 141, 200, {"reward": lambda row: row["reward"] / 10})
    saved = record.RunRecord(changes=[record.Change(step=140, changes=[change])])
    record.write(tmp_path, saved)
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    diagnosis = doctor(tmp_path)
    for findings in (diagnosis.findings, check(rows, saved)):
        assert [f.code for f in findings if f.fatal] == ["reward_collapse"] * collapse
    assert (diagnosis.trend == "falling") == collapse
    assert ("changed at step 141" in str(diagnosis)) != collapse


def test_a_reward_that_is_swapped_for_another_in_any_log_is_no_collapse():
    swapped = {"reward": 0.1, "rewards/correct/mean": None, "rewards/judge/mean": 0.01}
    assert "reward_collapse" not in found(broken(healthy(), 141, 200, swapped))


def test_a_step_that_the_loss_scaler_skipped_is_only_mentioned():
    rows = broken(healthy(), 1, 3, {"skipped": True, "grad_norm": None, "loss": "inf"})
    diagnosis = doctor(rows)
    assert diagnosis.findings == () and "skipped 3 of the steps" in diagnosis.notes[0]


def test_a_small_slip_from_a_peak_near_zero_is_no_collapse():
    shape = np.r_[np.linspace(-0.1, 0, 30), np.zeros(40), np.full(40, -0.015)]
    assert not check(rewards(shape + 0.002 * noise(np.random.default_rng(0), 110)))


def test_a_harder_level_that_pays_less_is_no_collapse():
    rows = broken(healthy(), 150, 200, FAILING | {"level": 1})
    assert "reward_collapse" not in found(rows)


@pytest.mark.parametrize("kind, reward", [("solved", 0.98), ("dead", 0.02), ("mixed", 0.5)])
def test_tied_groups_are_told_apart_by_reward_when_they_are_not_counted(kind, reward):
    rows = rewards([reward] * 40, frac_reward_zero_std=0.9)
    assert found(rows)["tied_groups"].figures["kind"] == kind


def test_counted_groups_tell_solved_from_dead():
    solved = DEAD | {"groups/solved": 8, "groups/dead": 0}
    for kind, counts in (("solved", solved), ("dead", DEAD)):
        finding = found(broken(healthy(), 170, 200, counts))["tied_groups"]
        assert finding.figures["kind"] == kind and finding.figures[kind] == 1


def test_a_steady_quarter_of_dead_groups_is_reported():
    rows = broken(healthy(), 1, 200, {"groups/used": 6, "groups/solved": 0, "groups/dead": 2})
    assert found(rows)["tied_groups"].steps == ((1, 200),)


def test_old_trl_shows_ties_as_zero_deviation_and_truncation_as_a_pinned_length():
    rows = rewards([0.0] * 40, reward_std=0.0, completion_length=256.0)
    assert set(found(rows)) == {"tied_groups", "truncated"}


def test_ppo_clipping_is_not_truncation():
    assert not check(broken(healthy(), 1, 200, {"clip_ratio/region_mean": 0.9, "clip_ratio": 0.9}))


def test_truncation_that_the_model_soon_outgrows_is_not_reported():
    assert not check(broken(healthy(), 1, 25, TROUBLE["truncated"]))


def test_a_reward_that_is_never_earned_is_named_but_an_unused_penalty_is_not():
    rows = broken(healthy(), 1, 200, {"rewards/strict/mean": 0, "rewards/length_penalty/mean": 0})
    assert found(rows)["dead_reward"].figures["components"] == ["strict"]


def test_a_total_that_rises_on_one_component_while_accuracy_stands_still_is_reported():
    rng = np.random.default_rng(0)
    rows = [
        {"reward": right + judge, "rewards/accuracy": right, "rewards/judge": judge}
        for right, judge in zip(rng.normal(0.4, 0.05, 100), np.linspace(0, 1, 100), strict=True)
    ]
    assert found(rows)["one_component_gain"].figures["component"] == "judge"


def test_longer_replies_that_get_better_are_welcome():
    assert not check(broken(healthy(), 1, 200, {LENGTH: lambda row: 100.5 + 3 * row["step"]}))


def test_kl_that_grows_steadily_or_starts_high_is_no_blowup():
    assert not check(broken(healthy(), 1, 200, {"kl": lambda row: row["step"] / 150}))
    assert not check(broken(healthy(), 1, 200, {"kl": lambda row: 6 + row["step"] / 100}))


def test_no_rows_give_no_findings():
    assert check([]) == []


CELLS = st.none() | st.floats() | st.sampled_from([0, 1, 0.5, 300, "nan", "-inf", "0.25", ""])
STRETCHES = st.tuples(
    st.integers(1, 60), st.integers(0, 60), st.sampled_from([*healthy(20)[-1]][1:])
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.lists(st.tuples(STRETCHES, CELLS), max_size=8))
def test_any_numbers_and_gaps_give_strict_json_without_a_warning(n, damage):
    rows = healthy(n)
    for (first, length, key), cell in damage:
        rows[first - 1 : first + length] = [
            r | {key: cell} for r in rows[first - 1 : first + length]
        ]
    rows[0]["reward"] = 0.5
    with warnings.catch_warnings(action="error"):
        diagnosis = doctor(rows)
    assert json.loads(json.dumps(diagnosis.as_json(), allow_nan=False))["rows"] >= 1


def test_a_run_that_swings_wildly_and_then_earns_nothing_has_collapsed():
    swings = [0.2, 0.5, 0.8, 0.9, 0.7, 0.9, 0.3, 0.25, 0.5, 0.85, 0.95, 0.9, 0.35, 0.8, 0.9] * 2
    rows = [{"step": n, "reward": r} for n, r in enumerate([*swings, *[0.02, 0, 0] * 3], 1)]
    assert "reward_collapse" in [finding.code for finding in doctor(rows).findings]
    assert "reward_collapse" not in [finding.code for finding in doctor(rows[:30]).findings]


def test_spaces_around_the_slashes_of_a_heading_change_nothing():
    def codes(key):
        rows = [{"step": n, "reward": n / 60, key: 0.9} for n in range(60)]
        return [finding.code for finding in doctor(rows).findings]

    assert codes("completions / clipped_ratio") == codes("completions/clipped_ratio") != []
