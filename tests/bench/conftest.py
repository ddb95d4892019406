from tests.commands import command  # noqa: F401
