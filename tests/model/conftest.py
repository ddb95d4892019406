from tests.hub.loopback import hub  # noqa: F401
from tests.policies import architecture, policy  # noqa: F401
