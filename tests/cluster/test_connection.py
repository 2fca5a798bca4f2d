"""A cluster that Strata starts is private, and one that it joins needs a token."""

import os
import subprocess
import sys

import pytest

from tests.serve.support import ROOT

JOIN = """
import sys
from strata import ConfigError
from strata.cluster.connection import connect
try:
    connect(sys.argv[1])
except ConfigError as error:
    print(error)
else:
    import ray
    print(sorted(node["NodeManagerAddress"] for node in ray.nodes()))
"""


def join(address, **changes):
    environment = {name: value for name, value in (os.environ | changes).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", JOIN, address], env=environment, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.mark.ray
def test_joining_needs_the_token(nodes):
    assert join("auto") == "['127.0.0.2', '127.0.0.3', '127.0.0.9']\n"
    assert "needs its token" in join(nodes.address, RAY_AUTH_TOKEN=None)
    assert "needs its token" in join(nodes.address, RAY_AUTH_TOKEN="0" * 64)
    assert "Set it to token" in join(nodes.address, RAY_AUTH_MODE="disabled")
