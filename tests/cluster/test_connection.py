"""A cluster that Strata starts is private, and one that it joins needs a token."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from strata import ConfigError
from strata.cluster import connection
from tests.serve.support import ROOT, TRAINED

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
    with ThreadPoolExecutor(4) as pool:
        right = pool.submit(join, "auto")
        missing = pool.submit(join, nodes.address, RAY_AUTH_TOKEN=None)
        wrong = pool.submit(join, nodes.address, RAY_AUTH_TOKEN="0" * 64)
        disabled = pool.submit(join, nodes.address, RAY_AUTH_MODE="disabled")
    assert right.result() == "['127.0.0.2', '127.0.0.3', '127.0.0.9']\n"
    assert "needs its token" in missing.result() and "needs its token" in wrong.result()
    assert "Set it to token" in disabled.result()


@pytest.mark.parametrize("address", ["head", "ray://127.0.0.1:10001", "127.0.0.1:port", ":6379", "127.0.0.1:99999"])
def test_an_address_has_a_host_and_a_port(address):
    with pytest.raises(ConfigError, match="write the head's HOST:PORT"):
        connection.connect(address)


@pytest.mark.ray
def test_a_head_that_is_gone_or_is_another_program_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "token")  # before Ray is imported
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as other:
        address = f"127.0.0.1:{other.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"No Ray head answers at {address}"):
            connection._find_head(address)
    monkeypatch.setenv("RAY_ADDRESS", address)  # which auto then stands for, as for the address of a crashed head
    with pytest.raises(ConfigError, match=f"No Ray head answers at {address}"):
        connection._find_head("auto")


def test_without_the_extra_nothing_imports_ray_and_the_flag_says_what_to_install():
    """None in `sys.modules` makes any import of Ray fail."""
    program = "import sys; sys.modules['ray'] = None; from strata.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "serve", "--model", TRAINED, "--port", "0", "--replicas", "2"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode and "--replicas needs Ray" in done.stderr and "pip install '.[cluster]'" in done.stderr
