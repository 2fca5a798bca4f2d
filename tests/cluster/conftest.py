"""A real Ray cluster for the tests that are marked `ray`. `make test-cluster` runs those."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.cluster.isolated import skip_unless_isolated
from tests.serve.support import ROOT, eventually

# Ray would replace 127.0.0.1 by the address of the host.
HEAD, WORKERS, WORKER_CPUS = "127.0.0.9", ("127.0.0.2", "127.0.0.3"), 4


class Nodes(NamedTuple):
    address: str
    workers: tuple[str, ...]  # their addresses


def pytest_runtest_setup(item):
    if item.get_closest_marker("ray"):
        skip_unless_isolated()


@contextmanager
def node(log, *flags):
    """`ray start`, as the docs give it, but with ports and a folder that no other node of this machine has."""
    ports = "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--object-store-memory=100000000"]
    command.append(f"--temp-dir={log.with_suffix('') / 'ray'}")
    with (
        log.open("w") as file,
        subprocess.Popen(
            [*command, *ports, "--include-log-monitor=false", *flags], stdout=file, stderr=file, cwd=ROOT
        ) as process,
    ):
        try:
            yield lambda: process.poll() is not None or "Ray runtime started" in log.read_text()
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()


@pytest.fixture(scope="session")
def nodes():
    """A head that runs no work, and two workers. The token is in this process's environment."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head asks the clouds' metadata addresses
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in {
            "HOME": str(home),
            "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]).rstrip(os.pathsep),
            "RAY_TMPDIR": str(home / "head"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # These only save CPU time, or keep a busy machine from failing a test.
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
        }.items():
            patch.setenv(name, value)
        head = "--head", f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false", "--no-monitor"
        eventually(stack.enter_context(node(home / "head.log", *head)))
        worker = f"--address={HEAD}:6379", f"--num-cpus={WORKER_CPUS}", "--num-gpus=0"
        starts = [stack.enter_context(node(home / f"{ip}.log", *worker, f"--node-ip-address={ip}")) for ip in WORKERS]
        eventually(lambda: all(started() for started in starts))
        for log in home.glob("*.log"):
            assert "Ray runtime started" in log.read_text(), log.read_text()
        yield Nodes(f"{HEAD}:6379", WORKERS)
        if ray := sys.modules.get("ray"):
            ray.shutdown()
