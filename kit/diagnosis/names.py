"""What different trainers call the same quantity."""

from __future__ import annotations

import re
from functools import lru_cache

# Each quantity's known names, best first. `clip_ratio/*` is absent on purpose: it counts tokens
# that the PPO objective clipped, and says nothing about truncation.
_NAMES = {
    "step": "global_step global_step/max_steps training/global_step trainer/global_step step steps"
    " iteration iter round update batch progress/batch _step",
    "reward": "reward mean_reward reward_mean avg_reward average_reward reward/mean rewards/mean"
    " reward/total total_reward critic/score/mean critic/rewards/mean env/all/reward/total"
    " objective/scores rewards episode_reward mean_score solve_rate success_rate pass_rate",
    "reward_std": "reward_std std_reward reward/std rewards/std",
    "accuracy": "success solve_rate success_rate pass_rate accuracy acc",
    "loss": "loss loss_total total_loss actor/pg_loss policy_loss pg_loss",
    "grad_norm": "grad_norm actor/grad_norm",
    "kl": "kl actor/kl_loss objective/kl actor/reward_kl_penalty critic/kl kl_divergence kl_div"
    " mean_kl kl_loss",
    "entropy": "entropy actor/entropy actor/entropy_loss entropy/mean policy/entropy_avg"
    " mean_entropy policy_entropy",
    "length": "completions/mean_length completion_length response_length/mean response_length"
    " mean_completion_length mean_response_length mean_length avg_length",
    "truncated": "completions/clipped_ratio response_length/clip_ratio response_clip_ratio"
    " truncated_ratio truncation_rate frac_truncated",
    "tied": "frac_reward_zero_std",
    "used": "groups/used n_groups_used groups_used",
    "solved": "groups/solved n_groups_sat n_groups_solved groups_solved",
    "dead": "groups/dead n_groups_dead groups_dead",
    "unrated": "groups/tied",  # tied, where the kit doesn't know what success is
    "replies": "n_rollouts num_rollouts",
    "replies_truncated": "n_truncated num_truncated",
    "reply_tokens": "gen_tok",
    "level": "level",
    "teacher": "teacher/term",
    "validation": "validation eval_reward eval/reward val_reward val/reward",
}
NAMES = {quantity: names.split() for quantity, names in _NAMES.items()}
KNOWN = {name for names in NAMES.values() for name in names}

VERL_VALIDATION = re.compile(r"val-core/.+/mean@\d+|val/test_score.*")
ACCURACY = re.compile(r"accura|(?<![a-z])acc(?![a-z])|(?<!in)correct|exact|solve|success|answer")
FORM = re.compile(r"format|tag|xml|length")
PENALTY = re.compile(r"penal|cost|invalid|repeat|repetition|overlong|refus|unreadable")
_COMPONENT = re.compile(r"rewards?/(.+?)(?:/mean)?", re.IGNORECASE)
_STATISTIC = re.compile(r"(.*/)?(std|min|max|mean|total)|chosen|rejected|margins|accuracies")


def split_run(key: str) -> tuple[str, str]:
    """Split a W&B chart export's `RUN - METRIC`. Other keys have no run."""
    run, _, metric = key.strip().rpartition(" - ")
    metric = re.sub(r"\s*/\s*", "/", metric)  # a notebook's table puts spaces around each slash
    return run, re.sub(r"^train/", "", metric, flags=re.IGNORECASE)


@lru_cache(maxsize=4096)
def plain(key: str) -> str:
    """Return a key as NAMES spells it."""
    return re.sub(r"[\s-]+", "_", split_run(key)[1].lower())


@lru_cache(maxsize=4096)
def component(key: str) -> str | None:
    """Return the reward function whose mean a key holds, if any. DPO's `rewards/*` are none."""
    match = _COMPONENT.fullmatch(split_run(key)[1])
    if not match or _STATISTIC.fullmatch(match[1].lower()):
        return None
    return match[1]
