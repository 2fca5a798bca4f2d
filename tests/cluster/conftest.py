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
def node(folder, *flags):
    """`ray start`, as the docs give it, but with ports and a folder that no other node of this machine has.

    Ray gives its agents a fixed time to start, which a busy machine may miss. So it gets three tries.
    """
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", f"--temp-dir={folder / 'ray'}", *flags]
    command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    command += ["--object-store-memory=100000000", "--include-log-monitor=false"]
    log = folder.with_suffix(".log")

    def started():
        return "Ray runtime started" in log.read_text()

    for _ in range(3):
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT) as process:
            try:
                eventually(lambda: started() or process.poll() is not None, pause=0.1)
                if started():
                    yield
                    return
            finally:
                kill_tree(process)
    pytest.fail(log.read_text())


def kill_tree(process):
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
        stack.enter_context(node(home / "head", *head))
        worker = f"--address={HEAD}:6379", f"--num-cpus={WORKER_CPUS}", "--num-gpus=0"
        for number, address in enumerate(WORKERS):
            stack.enter_context(node(home / f"worker{number}", *worker, f"--node-ip-address={address}"))
        yield Nodes(f"{HEAD}:6379", WORKERS)
        if ray := sys.modules.get("ray"):
            ray.shutdown()
