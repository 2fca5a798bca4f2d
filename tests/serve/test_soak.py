"""Minutes of load on a server with 4 GB of address space and 1,024 files."""

import os

import psutil
import pytest

from tests.serve import traffic
from tests.serve.heavy import heavy_requests
from tests.serve.support import REAL, TRAINED, eventually, limited, process

LIMITS = (*limited("-v", 4_000_000_000 // 1024), *limited("-n", 1024))


@pytest.mark.skipif(not os.environ.get("STRATA_TEST_SOAK"), reason="set STRATA_TEST_SOAK to 1, for minutes of load")
def test_mixed_requests_leave_nothing_behind_and_heavy_ones_fail_no_other():
    with process(*LIMITS, *REAL, "--model", TRAINED, "--prompt-cache", "2MiB") as client:  # a cache that is soon full
        server, mebibytes = psutil.Process(client.process.pid), []
        for start in range(0, 2500, 500):
            heavy = heavy_requests().values() if start == 2000 else ()
            kinds = traffic.mix(client, range(start, start + 500), clients=32, heavy=heavy)
            eventually(lambda: len(server.net_connections()) == 1)  # the one that listens
            memory = server.memory_info()
            mebibytes.append(memory.rss / 2**20)
            print(dict(kinds), client.status()["answers"], f"{server.num_fds()} open files", end=", ")
            print(f"{mebibytes[-1]:.1f} MiB resident of {memory.vms >> 20} MiB")
        assert "Traceback" not in client.log() and server.num_fds() < 20
    assert mebibytes[3] <= mebibytes[1] + 4
