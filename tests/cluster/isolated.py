"""Runs Python in namespaces of its own: `python -m tests.cluster.isolated -m pytest -m ray tests/cluster`.

Ray may probe outside addresses when it starts, and leaves processes behind. In here there is no route out, and every
process ends with the first. Where namespaces cannot be made, Python runs without them, and Ray's tests are skipped.
"""

import fcntl
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

MARK = "STRATA_TEST_ISOLATED"
# The host's name and its one address besides loopback, from the range for documentation. Left alone, Ray listens there.
LAN_ADDRESS = "192.0.2.1"
UNSHARE = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1  # from sockios.h and if.h


def skip_unless_isolated():
    import pytest

    if MARK not in os.environ:
        pytest.skip("Ray runs only in a network namespace, which `make test-cluster` makes where the system allows")
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "the table has more than its heading"
    if not find_spec("ray"):
        pytest.skip("needs strata[cluster]")


def inside(arguments):
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(LAN_ADDRESS))
        fcntl.ioctl(control, SIOCSIFADDR, address)
    socket.sethostname(LAN_ADDRESS)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the child
    child = os.spawnve(os.P_NOWAIT, sys.executable, [sys.executable, *arguments], os.environ | {MARK: "1"})
    while True:  # as the first process, this one inherits the orphans
        pid, status = os.wait()
        if pid == child:
            sys.exit(os.waitstatus_to_exitcode(status))


def outside(arguments):
    command = [sys.executable, *arguments]
    if unshare := working_unshare():
        command = [*unshare, sys.executable, __file__, "--inside", *arguments]
    os.execvp(command[0], command)


def working_unshare():
    """Root needs no user namespace, and could not mount /proc in one where a GPU's driver has covered parts of it."""
    for unshare in (UNSHARE, [*UNSHARE, "--map-root-user"]):
        if shutil.which("unshare") and subprocess.run([*unshare, "true"], stderr=subprocess.DEVNULL).returncode == 0:
            return unshare
    return None


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        inside(sys.argv[2:])
    else:
        outside(sys.argv[1:])
