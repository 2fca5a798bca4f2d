"""A target whose cases of seed 0 go wrong in every way, to test the runner."""

import os
import signal
import time
from contextlib import contextmanager
from random import Random

from tests.fuzz.runner import MEMORY_BYTES

CASES = [
    lambda: "sound",
    lambda: 1 / 0,
    lambda: len(bytes(MEMORY_BYTES)),
    lambda: time.sleep(600),
    lambda: os.kill(os.getpid(), signal.SIGKILL),
]


@contextmanager
def target(folder):
    cases = {Random(f"0/{number}").random(): case for number, case in enumerate(CASES)}
    yield lambda random: cases[random.random()]()
