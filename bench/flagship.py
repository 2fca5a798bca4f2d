"""Measure a model of the flagship's size on a GPU: within 11 GiB, and with all experts resident.

    python -m bench.flagship twin-00001-of-00002.gguf

Each case is a process of its own, watched from here, on a GPU that nothing else uses. The first starts with an empty
kernel cache. `cpu` is for twins of a few layers.
Fails if any two answers to one prompt differ in a byte.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np
import psutil

from strata.cli.speed import ROUNDS, hit_rate
from strata.cli.speed import random_request as request

CASES = {
    "11GiB": {"vram": "11GiB"},
    "restart": {"vram": "11GiB"},
    "resident": {"spec": 0},
    "cpu": {"device": "cpu", "spec": 0},
}
LENGTHS = (28, 101, 1032, 3051)
CONTEXT, PROMPT, ANSWER = 32768, 4096, 128


def hashes(engine, **options):
    """Of 4 tokens with 128 log-probabilities each, which rest on every logit, and for short prompts of all logits."""
    found = []
    for length in LENGTHS:
        answer = engine.generate(request(engine, length, 4, 0, logprobs=128, logits=length < 128, **options))
        logits = b"" if answer.logits is None else answer.logits.tobytes()
        found.append(hashlib.sha256(repr(answer.choices).encode() + logits).hexdigest()[:12])
    return found


def timings(engine, length, answer, seed):
    return [engine.generate(request(engine, length, answer, seed + i)).finish.timings for i in range(ROUNDS)]


def decoding(engine, seed):
    """After a warm-up on other tokens."""
    engine.generate(request(engine, 1, 2 * ANSWER, seed))
    before, found = np.array(engine.expert_uses()), timings(engine, 1, ANSWER, seed + 1)
    hits, misses = (engine.expert_uses() - before).tolist()
    return {
        "tokens_per_s": round(median(own.predicted_per_second for own in found), 1),
        "hit_rate": round(hit_rate(hits, misses), 3),
    }


def serve(model, case):
    """The child: a line of JSON when it is ready, and one after each stage."""
    from strata import Config, Engine

    def say(**figures):
        print(json.dumps(figures), flush=True)

    settings = {"device": "cuda", "max_context": CONTEXT, "parallel": 1}
    with Engine(model, Config(**settings | CASES[case])) as engine:
        engine.load()
        say(ready_s=age(), slots=engine.plan.expert_slots, pinned_gb=round(engine.plan.pinned / 1e9, 2))
        say(first=hashes(engine))
        if case in ("restart", "cpu"):
            return
        say(decode=decoding(engine, 10))
        say(prompt_4k=round(median(own.prompt_per_second for own in timings(engine, PROMPT, 1, 30))))
        say(resumed=hashes(engine))
        whole = engine.generate(request(engine, CONTEXT - 8, 8, 40)).finish.timings
        say(prompt_32k=round(whole.prompt_per_second), again=hashes(engine, cache_prompt=False))


def age():
    """Of this process, in seconds."""
    return round(time.time() - psutil.Process().create_time(), 1)


def private_bytes(process):
    """Resident memory that is no file's, with that of its children."""
    total = 0
    for member in (process, *process.children(recursive=True)):
        try:
            memory = member.memory_info()
            total += memory.rss - memory.shared
        except psutil.Error:
            pass
    return total


def watch(case, environment):
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    idle, host = int(subprocess.check_output(query)), 0
    with tempfile.TemporaryFile() as used, tempfile.TemporaryFile() as said:
        driver = subprocess.Popen([*query, "--loop-ms=50"], stdout=used)
        child = psutil.Popen(
            [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--serve", case], stdout=said, env=environment
        )
        try:
            while child.poll() is None:
                host = max(host, private_bytes(child))
                time.sleep(0.25)
        finally:
            driver.terminate()
            driver.wait()
        used.seek(0)
        said.seek(0)
        figures = {key: value for line in said for key, value in json.loads(line).items()}
        peak = max(map(int, used.read().split())) - idle
    if child.returncode:
        sys.exit(f"{case} failed after {figures}")
    return figures | {"vram_gib": round(peak / 1024, 3), "host_gb": round(host / 1e9, 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--serve", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.model, args.serve)
    seen = set()
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            figures = watch(case, os.environ | {"STRATA_CACHE": folder, "TRITON_CACHE_DIR": folder})
            seen |= {tuple(figures[key]) for key in ("first", "resumed", "again") if key in figures}
            print(case, json.dumps(figures), flush=True)
    return sys.exit("The bytes differ." if len(seen) > 1 else None)


if __name__ == "__main__":
    main()
