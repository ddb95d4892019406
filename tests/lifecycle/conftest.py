from tests.policies import architecture, policy  # noqa: F401
