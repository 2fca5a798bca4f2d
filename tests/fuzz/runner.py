"""Runs seeded cases in a child process with limits on memory and time. As a program, it is that child.

A target is a module with a context manager `target`. It gives a function that makes one case from a `Random`, tries it,
and returns a word for how it ended. Whatever that raises is a finding, and so is a crash or a hang.
"""

import faulthandler
import json
import os
import resource
import subprocess
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path
from random import Random

TARGETS = {"gguf": "tests.fuzz.models", "requests": "tests.fuzz.requests", "calls": "tests.fuzz.calls"}
MEMORY_BYTES = 3 << 30
CASE_SECONDS = 60

# Threads and their arenas take address space by the number of cores.
_FEW_THREADS = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS", "MALLOC_ARENA_MAX"), "1")


def fuzz(target, seed, cases, seconds=CASE_SECONDS):
    """Yields each case with its outcome and its finding, if any. A child that dies is followed by another."""
    while cases:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            arguments = map(str, (TARGETS.get(target, target), seed, cases.start, cases.stop, seconds, folder))
            with subprocess.Popen(
                [sys.executable, "-m", __spec__.name, *arguments],
                cwd=Path(__file__).parents[2],
                env=os.environ | _FEW_THREADS | {"STRATA_CACHE": folder},
                stdout=subprocess.PIPE,
                stderr=log,
            ) as child:
                ready = child.stdout.readline()
                for line in child.stdout:
                    yield cases[0], *json.loads(line)
                    cases = cases[1:]
            log.seek(0)
            last_words = (
                f"The process ended with code {child.returncode}.\n{log.read()[-4000:].decode(errors='replace')}"
            )
        assert ready, last_words
        if cases:
            yield cases[0], "died", last_words
            cases = cases[1:]


def _work(module, seed, first, stop, seconds, folder):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    warnings.simplefilter("error", RuntimeWarning)  # numpy's, which a user would see
    with import_module(module).target(Path(folder)) as attempt:
        print("ready", flush=True)
        for case in range(int(first), int(stop)):
            faulthandler.dump_traceback_later(float(seconds), exit=True)  # needs no lock that a hung call could hold
            try:
                result = attempt(Random(f"{seed}/{case}")), None
            except BaseException:  # a panic in Rust is no Exception
                result = "failed", traceback.format_exc()[-4000:]
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
