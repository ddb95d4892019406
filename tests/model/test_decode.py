"""The decoding step of a card, and how little memory may hold, change no reply."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kit.bench.operations import per_token
from kit.model import build, products
from kit.model.decode import Grid, Pace
from kit.types import Sampling
from tests import tiny
from tests.policies import load
from tests.replay import recorded

STOP = frozenset(range(0, 700, 25))


def requests_of(seed, shared=0):
    rng = random.Random(seed)
    start = tuple(rng.choices(range(400), k=shared))
    prompts = [start + tuple(rng.choices(range(400), k=rng.randint(1, 12))) for _ in range(7)]
    return [(rng.choice(prompts), number) for number in range(24)]


def assert_same(found, expected):
    assert [one.ids for one in found] == [one.ids for one in expected]
    for one, other in zip(found, expected, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-3)


@pytest.mark.parametrize("room", [300, 10_000])
def test_a_recorded_step_draws_the_same_replies_when_it_is_replayed(architecture, room):
    policy, requests, replays = load(architecture), requests_of(room), []
    sampling = Sampling(24, 0.9, top_p=0.98, top_k=200, min_p=0.001)
    expected = policy.sampler.draw(requests, sampling, STOP)

    def counted(step):
        replay = recorded(step)
        return lambda: replays.append(replay())

    policy.engine.pace, policy.budget.cached = Pace(8, counted), room
    assert_same(policy.sampler.draw(requests, sampling, STOP), expected)
    assert len(replays) > 10 and len({len(one.ids) for one in expected}) > 5


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"load_in_4bit": True}])
def test_a_step_in_half_precision_or_4_bits_waits_once_in_8_tokens(tiny_model, options):
    policy = load(tiny_model, **options)
    policy.engine.pace = Pace(8)
    assert per_token(policy, requests_of(0))["waits_per_token"] == 1 / 8


def test_a_step_in_half_precision_can_be_replayed(tiny_model):
    policy, requests = load(tiny_model, precision="fp16"), requests_of(0)
    policy.engine.pace = Pace(8)
    expected = policy.sampler.draw(requests, Sampling(24), STOP)
    policy.engine.pace = Pace(8, recorded)
    assert policy.sampler.draw(requests, Sampling(24), STOP) == expected


def refused(step):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("fault", [None, "can't be captured", "differs"])
def test_the_self_test_gives_up_a_replay_that_is_wrong(policy, fault):
    def wrong(step):
        replay, gain = recorded(step), policy.engine.decoder._final_gain
        return lambda: (gain.neg_(), replay(), gain.neg_())

    expected = policy.sampler.draw(requests_of(1), Sampling(12), STOP)
    policy.engine.pace, capture = Pace(8), {None: recorded, "differs": wrong}.get(fault, refused)
    build.capture_steps(policy.engine, policy.tokenizer.encode, capture)
    assert policy.engine.pace == Pace(8, None if fault else recorded)
    assert fault in policy.engine.fallback if fault else not policy.engine.fallback
    assert_same(policy.sampler.draw(requests_of(1), Sampling(12), STOP), expected)


@pytest.mark.parametrize("seed", range(8))
def test_replies_are_the_same_however_few_have_room_at_once(policy, seed):
    rng = random.Random(seed)
    requests = requests_of(seed, shared=rng.choice([0, 70]))
    sampling = Sampling(16, limits=[rng.randint(1, 16) for _ in requests])
    alone = [
        policy.sampler.draw([request], replace(sampling, limits=[limit]), STOP)[0]
        for request, limit in zip(requests, sampling.limits, strict=True)
    ]
    policy.budget.cached, policy.engine.pace = rng.randint(100, 900), Pace(rng.choice([1, 3, 8]))
    assert_same(policy.sampler.draw(requests, sampling, STOP), alone)


def test_a_start_that_all_prompts_share_is_held_once():
    requests = [((*range(1000), 2000 + i, 7), seed) for i in range(64) for seed in range(2)]
    assert Grid.of(requests, 10, 10**6).tokens == 1000 + 64 * (2 + 2 * 10)


@pytest.mark.skipif(not products._X86, reason="needs x86")
def test_weights_saved_in_bf16_are_read_at_half_their_size_with_no_loss(tiny_model, tmp_path):
    tiny.build(tmp_path, like=tiny_model)
    AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).save_pretrained(tmp_path)
    policy, requests = load(tmp_path), requests_of(0)
    assert policy.engine.layers(False)[0].qkv.compact and policy.engine.is_exact
    assert not load(tiny_model).engine.layers(False)[0].qkv.compact
    drawn = policy.sampler.draw(requests, Sampling(8), ())
    for (prompt, _), reply in zip(requests, drawn, strict=True):
        logits = policy.model(input_ids=torch.tensor([prompt + reply.ids[:-1]])).logits[0, -8:]
        expected = logits.log_softmax(-1)[range(8), reply.ids]
        assert reply.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
