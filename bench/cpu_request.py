"""One timed request on numpy, for bench/cpu.py. It uses only the public API, so that it runs on any checkout."""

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


def main(model, threads, prompt, answer):
    ids = np.random.default_rng(0).integers(20, 300, prompt).tolist()
    with Engine(model, Config(device="cpu", threads=threads, spec=0)) as engine:
        request = Request(prompt=ids, max_new=answer + 1, sampling=replace(engine.sampling, seed=0), ignore_eos=True)
        start = time.perf_counter()
        engine.load()
        loaded = time.perf_counter()
        updates = engine.stream(request)
        choices = [next(updates).choice]
        prefilled = time.perf_counter()
        cpu, decoding = cpu_seconds(), time.perf_counter()
        choices += [update.choice for update in updates if update.choice]
        figures = {
            "decode": answer / (time.perf_counter() - decoding),
            "decode_cpu": (cpu_seconds() - cpu) / answer * 1e3,
            "prompt": prompt / (prefilled - loaded),
            "load": loaded - start,
            "ram": peak_bytes() / 1e9,
            "choices": [(choice.token, choice.logprob) for choice in choices],
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
