"""POSIX semaphores in memory that processes share.

Posting and taking one are atomic and order the memory around them, and need no system call unless someone sleeps.
Unlike those of `multiprocessing` they have no names, so a killed process leaves nothing behind.
"""

import ctypes
import os
import time
from functools import cache, partial

SEMAPHORE_BYTES = 64  # a cache line each. A sem_t takes 32
_SPIN_SECONDS = 0.01  # longer than the gaps between a step's products, and between two steps
_POLLS = 32  # between two yields, which are system calls
_LOST_SECONDS = 0.001  # a yield that takes longer has let another program run
_BACK_OFF = 30  # for so many times the lost time there is then no spinning


@cache
def _libc(*, holding_gil: bool) -> ctypes.CDLL:
    return ctypes.PyDLL(None) if holding_gil else ctypes.CDLL(None)


class Semaphore:
    """The caller keeps the memory at `address` mapped."""

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_void_p(address)
        self.post = partial(_libc(holding_gil=True).sem_post, self._pointer)
        self._try = partial(_libc(holding_gil=True).sem_trywait, self._pointer)
        self._count = ctypes.c_int()
        self._read = partial(_libc(holding_gil=True).sem_getvalue, self._pointer, ctypes.byref(self._count))
        self._no_spinning_until = 0.0

    def reset(self) -> None:
        """To zero. Needed before the first use, and allowed only while no other process waits for it or posts it."""
        _libc(holding_gil=True).sem_init(self._pointer, 1, 0)

    def count(self) -> int:
        """Unlike taking, this need not order any memory."""
        self._read()
        return self._count.value

    def take(self) -> bool:
        """Without waiting."""
        return not self._try()

    def spin(self) -> bool:
        """Take it if it comes soon. Waking a sleeper would take as long as a task does.

        On a core that is in demand, sleeping is better: each yield would give away a whole time slice.
        """
        start = now = time.monotonic()
        while True:
            for _ in range(_POLLS):
                if not self._try():
                    return True
            if now < self._no_spinning_until or now - start > _SPIN_SECONDS:
                return False
            os.sched_yield()
            before, now = now, time.monotonic()
            if now - before > _LOST_SECONDS:
                self._no_spinning_until = now + _BACK_OFF * min(now - before, _SPIN_SECONDS)

    def wait(self, seconds: float) -> bool:
        """Sleep until it can be taken, or for so long, or until a signal comes."""
        deadline = (ctypes.c_long * 2)(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _libc(holding_gil=False).sem_timedwait(self._pointer, deadline)
