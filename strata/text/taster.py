"""The program that compiles each grammar before `strata.text.guide` does, in a process of its own.

llguidance recurses as deep as a grammar leads it, and a stack that overflows takes the whole process. So what does not
end this one, on an eighth of the usual stack, can be compiled there.

It is run by path and imports nothing of Strata. Its arguments are its limits, in seconds and MiB. It answers each line,
a string in JSON, with ["survived", ""]. When a grammar runs out of time, SIGALRM ends it without an answer.
"""

import contextlib
import json
import resource
import signal
import sys
import threading

from llguidance import LLMatcher

STACK_BYTES = 1 << 20


def taste(seconds: float) -> None:
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        LLMatcher.validate_grammar(json.loads(line))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(["survived", ""]), flush=True)


def main(seconds: float, mebibytes: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none to set
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=taste, args=[seconds]).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
