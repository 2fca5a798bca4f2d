import pytest

from tests.serve.scripted import ScriptedEngine
from tests.serve.support import serving


@pytest.fixture(scope="session")
def scripted():
    """One server for the tests that leave it as they found it. It may log no traceback."""
    with serving(ScriptedEngine()) as client:
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]
