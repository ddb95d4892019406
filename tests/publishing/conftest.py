from tests.hub.browser import browser  # noqa: F401
from tests.hub.loopback import hub  # noqa: F401
