"""One request on numpy, for bench/cpu.py. It uses only the public API, so that it runs on any checkout.

It prints a line of JSON once it has loaded. Then, for each count that it reads, it times so many more tokens.
"""

import json
import resource
import sys
import time
from dataclasses import replace

import numpy as np
import psutil

from strata import Config, Engine, Request


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in family())


def peak_bytes():
    """What all the processes hold now, with shared pages counted once, and what this one has held beyond that."""
    freed = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - psutil.Process().memory_info().rss
    return sum(process.memory_full_info().pss for process in family()) + max(freed, 0)


def main(model, threads, prompt):
    ids = np.random.default_rng(0).integers(20, 300, prompt).tolist()
    with Engine(model, Config(device="cpu", threads=threads, spec=0)) as engine:
        start = time.perf_counter()
        engine.load()
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)
        updates = engine.stream(Request(prompt=ids, sampling=replace(engine.sampling, seed=0), ignore_eos=True))
        for line in sys.stdin:
            cpu, start = cpu_seconds(), time.perf_counter()
            choices = [next(updates).choice for _ in range(int(line))]
            turn = {"seconds": time.perf_counter() - start, "cpu": cpu_seconds() - cpu}
            print(json.dumps(turn | {"choices": [(each.token, each.logprob) for each in choices]}), flush=True)
        print(json.dumps({"bytes": peak_bytes()}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
