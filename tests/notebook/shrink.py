"""A kernel's start-up file, which makes a notebook's runs short without touching the notebook.

It loads no ML library, so Unsloth is still imported first.
"""

import kit

LIMITS = {
    "warm_start_steps": 2,
    "warm_start_batch": 2,
    "steps": 3,
    "groups": 2,
    "group_size": 4,
    "eval_episodes": 4,
    "validation_episodes": 2,
}


def short_run(path, real=kit.Run, **settings):
    capped = {name: min(settings.get(name, most), most) for name, most in LIMITS.items()}
    return real(path, **settings | capped)


def noted_model(*arguments, real=kit.load_model, **options):
    policy = real(*arguments, **options)
    with open("policies.txt", "a") as notes:
        print(repr(policy), file=notes)
    return policy


kit.Run, kit.load_model = short_run, noted_model
