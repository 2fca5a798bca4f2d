"""A real Ray cluster for the tests that are marked `ray`. `make test-cluster` runs those."""

import itertools
import os
import secrets
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.isolated import skip_unless_isolated
from tests.serve.support import ROOT, eventually

# Ray would replace 127.0.0.1 by the address of the host.
HEAD, WORKERS, WORKER_CPUS = "127.0.0.9", ("127.0.0.2", "127.0.0.3"), 4


class Nodes:
    """The head's address, and the workers. A test that stops one of those starts it again."""

    address, workers = f"{HEAD}:6379", WORKERS

    def __init__(self, home):
        self._home = home
        self._running = {}
        self._starts = itertools.count()

    def start_workers(self):
        """Those that are not running, side by side."""
        with ThreadPoolExecutor() as pool:
            [*pool.map(self._start, [worker for worker in self.workers if worker not in self._running])]

    def stop(self, worker):
        if stack := self._running.pop(worker, None):
            stack.close()

    def _start(self, worker):
        flags = f"--address={self.address}", f"--num-cpus={WORKER_CPUS}", "--num-gpus=0", f"--node-ip-address={worker}"
        self._running[worker] = stack = ExitStack()
        stack.enter_context(node(self._home / f"worker{next(self._starts)}", *flags))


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
            # A killed node is missed sooner. A busy one still has ten seconds for each answer.
            "RAY_health_check_period_ms": "500",
            "RAY_health_check_failure_threshold": "3",
        }.items():
            patch.setenv(name, value)
        head = "--head", f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false", "--no-monitor"
        stack.enter_context(node(home / "head", *head))
        cluster = Nodes(home)
        for worker in WORKERS:
            stack.callback(cluster.stop, worker)
        cluster.start_workers()
        yield cluster
        if ray := sys.modules.get("ray"):
            ray.shutdown()
