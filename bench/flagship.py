"""Measure a model of the flagship's size on a GPU: with all experts resident, and within 11 GiB.

    python bench/flagship.py twin-00001-of-00002.gguf

Each case is a process of its own, watched from here, on a GPU that nothing else uses. The first starts with an empty
kernel cache. Fails if any two answers to one prompt differ in a byte.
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

CASES = {"11GiB-cold": "11GiB", "11GiB": "11GiB", "resident": "auto"}
LENGTHS = (28, 101, 1032, 3051)
CONTEXT, PROMPT, ANSWER, ROUNDS = 32768, 4096, 128, 3
GIB = 1 << 30


def request(engine, length, answer, seed, **options):
    """Random tokens, and an answer drawn so hot that it is uniformly random too."""
    from strata import Request, Sampling

    prompt = np.random.default_rng([length, seed]).integers(0, engine.vocabulary, length).tolist()
    sampling = Sampling(temperature=1e6, seed=seed)
    return Request(prompt=prompt, max_new=answer, sampling=sampling, ignore_eos=True, **options)


def hashes(engine):
    """Of 4 tokens with 128 log-probabilities each, which rest on every logit, and for short prompts of all logits."""
    found = []
    for length in LENGTHS:
        answer = engine.generate(request(engine, length, 4, 0, logprobs=128, logits=length < 128))
        logits = b"" if answer.logits is None else answer.logits.tobytes()
        found.append(hashlib.sha256(repr(answer.choices).encode() + logits).hexdigest()[:12])
    return found


def speeds(engine):
    def timings(length, answer, first):
        return [engine.generate(request(engine, length, answer, first + i)).finish.timings for i in range(ROUNDS)]

    engine.generate(request(engine, 1, 2 * ANSWER, 1))
    before, decodes = np.array(engine.expert_uses()), timings(1, ANSWER, 10)
    hits, misses = (engine.expert_uses() - before).tolist()
    return {
        "decode": round(median(own.predicted_per_second for own in decodes), 1),
        "hit_rate": round(hits / (hits + misses), 3) if misses else 1,
        "prompt_4k": round(median(own.prompt_per_second for own in timings(PROMPT, 1, 20))),
    }


def serve(model, case):
    """The child: a line of JSON when it is ready, and one after each stage."""
    from strata import Config, Engine

    def say(**figures):
        print(json.dumps(figures), flush=True)

    with Engine(model, Config(device="cuda", vram=CASES[case], max_context=CONTEXT, parallel=1)) as engine:
        engine.load()
        ready = time.time() - psutil.Process().create_time()
        say(ready_s=round(ready, 1), slots=engine.plan.expert_slots, experts_gb=round(engine.plan.pinned / 1e9, 2))
        say(first=hashes(engine))
        if not case.endswith("cold"):
            say(**speeds(engine))
            whole = engine.generate(request(engine, CONTEXT - 8, 8, 30)).finish.timings
            say(prompt_32k=round(whole.prompt_per_second), again=hashes(engine))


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


def watch(model, case, environment):
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    idle, host = int(subprocess.check_output(query)), 0
    with tempfile.TemporaryFile() as used, tempfile.TemporaryFile() as said:
        driver = subprocess.Popen([*query, "--loop-ms=50"], stdout=used)
        child = psutil.Popen([sys.executable, __file__, model, "--serve", case], stdout=said, env=environment)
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
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--serve", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.model, args.serve)
    seen = set()
    with tempfile.TemporaryDirectory() as folder:
        empty = {"TRITON_CACHE_DIR": folder} if "11GiB-cold" in args.cases else {}
        for case in args.cases:
            figures = watch(args.model, case, os.environ | {"STRATA_CACHE": folder} | empty)
            seen |= {tuple(figures[key]) for key in ("first", "again") if key in figures}
            print(case, json.dumps(figures), flush=True)
    return sys.exit("The bytes differ." if len(seen) > 1 else None)


if __name__ == "__main__":
    main()
