"""Child processes, the VRAM that they take, and a description of the machine."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from importlib import metadata

from strata.cpu.workers import available_cores

_LAST_LINES = 25


def output(*command):
    """All that a command prints."""
    command = [*map(str, command)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode:
        raise ChildProcessError(f"{shlex.join(command)} ended with code {done.returncode}:\n{_tail(done.stdout)}")
    return done.stdout.strip()


@contextmanager
def running(command, record):
    """Yield a command's lines, and end it with the block. `record` then gets the end of its log, and its peak VRAM.

    It has a cache folder of its own, or Strata would start with the experts that the same tokens used in another load.
    """
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+", errors="replace") as log, _vram(record):
        streams = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "errors": "replace"}
        with subprocess.Popen(command, env=os.environ | {"STRATA_CACHE": cache}, **streams) as child:
            try:
                yield child.stdout
            finally:
                with suppress(subprocess.TimeoutExpired):
                    record["code"] = child.wait(0.5)
                child.kill()
        log.seek(0)
        record["log"] = _tail(log.read())


def describe():
    about = {"python": platform.python_version(), "cores": available_cores()}
    for package in ("torch", "triton", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            about[package] = metadata.version(package)
    with suppress(OSError):
        about["card"] = output(*_query("name"))
        about |= {field: output(*_query(field)) for field in ("driver_version", "memory.total", "pcie.link.gen.max")}
    with suppress(OSError):
        about["strata"] = output("git", "describe", "--always", "--dirty")
    return about


@contextmanager
def _vram(record):
    """By the driver's count, four times a second."""
    if not shutil.which("nvidia-smi"):
        yield
        return
    before = int(output(*_query("memory.used")))
    with tempfile.TemporaryFile() as used:
        with subprocess.Popen([*_query("memory.used"), "--loop-ms=250"], stdout=used) as watcher:
            try:
                yield
            finally:
                watcher.terminate()
        used.seek(0)
        if counts := [int(word) for word in used.read().split() if word.isdigit()]:
            record["vram_gib"] = round((max(counts) - before) / 1024, 2)


def _query(field):
    return ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]


def _tail(text):
    return "\n".join(text.splitlines()[-_LAST_LINES:])
