import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kit.config import Config
from kit.curriculum import Curriculum, shuffled
from kit.types import KitError, Task


class Rows(Task):
    def __init__(self, rows=None, levels=1):
        self.rows, self.levels = rows, levels

    def size(self, split):
        return self.rows


class Edits(Rows):
    credit = "state"
    max_turns = 4

    def lead_in(self, problem, rng):
        return [f"edit {rng.randrange(1000)}" for _ in range(rng.randrange(3))]


def adaptive(task, **settings):
    return Curriculum(task, Config(curriculum="adaptive", levels=0, **settings))


def train(curriculum, steps, success, mistake=None):
    drawn = []
    for _ in range(steps):
        for problem, lead_in in curriculum.draw(4):
            share = success(problem)
            outcome = {0: "dead", 1: "solved"}.get(share, "used")
            curriculum.record(problem, lead_in, outcome, share, mistake)
            drawn.append((problem.level, problem.index, lead_in))
    return drawn


def mixed(problem):
    return random.Random(problem.seed).choice([0, 0.25, 0.75, 1, 1])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(0, 2**32))
def test_a_shuffle_holds_each_item_once(size, seed):
    assert sorted(shuffled(place, size, seed) for place in range(size)) == list(range(size))


def test_uniform_deals_every_row_once_an_epoch_in_a_new_order():
    rows = [index for _, index, _ in train(Curriculum(Rows(40), Config()), 20, mixed)]
    assert sorted(rows[:40]) == sorted(rows[40:]) == list(range(40))
    assert rows[:40] != rows[40:]


def test_uniform_gives_each_chosen_level_an_equal_share():
    drawn = train(Curriculum(Rows(levels=5), Config(levels=3)), 30, mixed)
    assert Counter(level for level, _, _ in drawn) == {0: 40, 1: 40, 2: 40}


def test_draws_are_training_problems_that_depend_on_the_seed():
    first, again, other = (Curriculum(Rows(), Config(seed=s)).draw(8) for s in (0, 0, 1))
    assert first == again
    assert {p.split for p, _ in first} == {"train"}
    assert not {p.index for p, _ in first} & {p.index for p, _ in other}


@pytest.mark.parametrize("rows", [None, 1000])
def test_a_pool_holds_exactly_that_many_states(rows):
    curriculum = Curriculum(Edits(rows, levels=3), Config(levels=0, states=20))
    assert len(set(train(curriculum, 50, mixed))) == 20


def test_adaptive_climbs_to_the_last_level_that_is_sometimes_solved():
    curriculum = adaptive(Rows(levels=5))
    drawn = train(curriculum, 100, lambda problem: [1, 0.75, 0.25, 0, 0][problem.level])
    late = Counter(level for level, _, _ in drawn[200:])
    assert curriculum.metrics()["level"] == late.most_common(1)[0][0] == 2
    assert set(late) == {0, 1, 2, 3}
    assert curriculum.metrics()["levels/2/success"] == 0.25


def test_adaptive_moves_down_when_success_is_lost():
    curriculum = adaptive(Rows(levels=3))
    train(curriculum, 40, lambda problem: 1)
    assert curriculum.metrics()["level"] == 2
    train(curriculum, 40, lambda problem: 0)
    assert curriculum.metrics()["level"] == 0


def test_adaptive_favours_problems_with_signal_and_still_revisits_the_rest():
    drawn = train(adaptive(Rows(60)), 300, lambda problem: [0.5, 0, 1][problem.index % 3])
    kinds = Counter(index % 3 for _, index, _ in drawn[400:])
    assert kinds[0] > 0.6 * 800
    assert min(kinds[1], kinds[2]) > 0.02 * 800


def test_a_tied_problem_returns_even_when_problems_never_run_out():
    drawn = train(adaptive(Rows()), 200, lambda problem: 0)
    assert 10 < len(drawn) - len(set(drawn)) < 80


def test_the_policys_mistakes_come_back_with_a_turn_left_to_mend_them():
    drawn = train(Curriculum(Edits(), Config()), 200, mixed, mistake="oops")
    after = [(level, i, lead_in) for level, i, lead_in in drawn if "oops" in lead_in]
    assert 0.08 < len(after) / len(drawn) < 0.25
    assert all((level, i, lead_in[:-1]) in drawn for level, i, lead_in in after)
    assert max(len(lead_in) for _, _, lead_in in drawn) == Edits.max_turns - 1


def test_whole_episodes_always_start_at_the_beginning():
    assert {lead_in for *_, lead_in in train(adaptive(Rows()), 30, mixed, "oops")} == {()}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.sampled_from(["uniform", "adaptive"]),
    st.sampled_from([None, 1, 7]),
    st.sampled_from([0, 5]),
    st.integers(0, 30),
)
def test_a_restored_curriculum_draws_the_same(kind, rows, states, steps):
    config = Config(curriculum=kind, levels=0, states=states)
    first, second = Curriculum(Edits(rows, 3), config), Curriculum(Edits(rows, 3), config)
    train(first, steps, mixed, "oops")
    snapshot = first.state()
    expected = train(first, 10, mixed, "oops")
    second.restore(json.loads(json.dumps(snapshot)))
    assert train(second, 10, mixed, "oops") == expected
    assert second.state() == first.state()


def test_the_state_stays_small_over_a_long_run_on_many_rows():
    curriculum = adaptive(Edits(100_000, levels=3))
    train(curriculum, 2000, mixed, "oops")
    assert len(json.dumps(curriculum.state())) < 30_000


@pytest.mark.parametrize(
    ("task", "states", "cause"),
    [(Rows(0), 0, "no training problems"), (Rows(levels=3), 2, "can't cover 3 levels")],
)
def test_an_empty_pool_is_refused(task, states, cause):
    with pytest.raises(KitError, match=cause):
        adaptive(task, states=states)


@pytest.mark.parametrize("levels", [1, 2, 4])
def test_hard_draws_double_with_each_level_in_every_stretch_and_repeat_no_problem(levels):
    cycle = 2**levels - 1
    drawn = Curriculum(Rows(levels=levels), Config(levels=0)).draw_hard(5 * cycle)
    for start in range(4 * cycle):
        counts = Counter(problem.level for problem, _ in drawn[start : start + cycle])
        assert counts == {level: 2**level for level in range(levels)}
    assert len({(problem.level, problem.index) for problem, _ in drawn}) == len(drawn)


@pytest.mark.parametrize("kind", ["uniform", "adaptive"])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 2)])
def test_a_snapshot_is_restored_with_another_number_of_levels(kind, before, after):
    old, new = (
        Curriculum(Edits(levels=4), Config(curriculum=kind, levels=n)) for n in (before, after)
    )
    train(old, 40, lambda problem: 0.75, "oops")
    new.restore(json.loads(json.dumps(old.state())))
    drawn = train(new, 40, lambda problem: 0.75, "oops")
    assert {level for level, _, _ in drawn} == set(range(after))
