import pytest

from strata import Config, Engine
from tests.serve.scripted import ScriptedEngine
from tests.serve.support import TRAINED, serving


@pytest.fixture(scope="session")
def scripted():
    """One server for the tests that leave it as they found it. It may log no traceback."""
    with serving(ScriptedEngine()) as client:
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]


@pytest.fixture(scope="session")
def seeing():
    """The same with a model that takes images of up to 64 tokens, and fills in the middle."""
    with serving(ScriptedEngine("seeing", Config(max_context=4096))) as client:
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]


@pytest.fixture(scope="session")
def trained():
    """The same with the real engine, on the small trained model with its drafts."""
    with Engine(TRAINED, Config(device="cpu", threads=1, spec_fixed=True)) as engine, serving(engine) as client:
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]
