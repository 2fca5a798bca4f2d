"""Measure a model of the flagship's size on a GPU with little pinned memory, little RAM, or a long context in RAM.

    python -m bench.tiers twin-00001-of-00002.gguf --cases resident cached pinned short ram kv

Each case is a process of its own, and prints a line of JSON. Fails unless every case's digests equal those of
`resident`. With --log, the lines are added to a file and compared with those already there, so cases can run apart.
`cached` pins every expert and `pinned` only 1 GiB. `short` has RAM for nine tenths of them, and `ram` for half.
Those two read the file through the page cache: with RAM to spare they show the engine's cost, and not a disk's.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import psutil

from bench.flagship import age, hashes, private_bytes
from strata import Config, Engine
from strata.cli.speed import ROUNDS, hit_rate
from strata.cli.speed import random_request as request

CONTEXT, LONG_PROMPT, PROMPT, ANSWER = 131072, 131000, 4096, 32
CASES = ("resident", "cached", "pinned", "short", "ram", "kv")


def settings(model, case):
    common = {"device": "cuda", "parallel": 1, "spec": 0, "prompt_cache": 0}
    if case == "resident":
        return Config(**common, max_context=CONTEXT)
    if case == "kv":
        return Config(**common, max_context=CONTEXT, vram="11GiB", kv_resident=32768)
    if case == "pinned":
        return Config(**common, vram="11GiB", pin="1GiB")
    if case == "cached":
        return Config(**common, vram="11GiB")
    experts = Engine(model, Config(**common)).plan.all_experts
    return Config(**common, vram="11GiB", ram=f"{experts * 9 // 10 if case == 'short' else experts // 2}B")


def tiers(engine):
    """In GB."""
    plan, host_experts = engine.plan, engine._backend._state.host_experts
    sizes = {"experts_vram": plan.capacity.expert_bytes + plan.capacity.lent_bytes}
    sizes |= {"kv_vram": plan.kv_cache, "kv_pinned": plan.host_kv}
    sizes |= {f"experts_{tier}": size for tier, size in (host_experts.tiers() if host_experts else {}).items()}
    return {name: round(size / 1e9, 2) for name, size in sizes.items()}


def measure(model, case, long_prompt):
    """Decoding is the median of three short answers, and any other speed is of one request.

    The digests come first, and warm the cache on other tokens.
    """
    with Engine(model, settings(model, case)) as engine:
        engine.load()
        figures = {"case": case, "ready_s": age(), "gb": tiers(engine)}
        figures["digests"] = hashes(engine)
        figures["prompt_4k"] = round(engine.generate(request(engine, PROMPT, 1, 30)).finish.timings.prompt_per_second)
        engine.generate(request(engine, 1, ANSWER, 10))
        before, answers = engine.expert_uses(), (request(engine, 1, ANSWER, 11 + index) for index in range(ROUNDS))
        rounds = [round(engine.generate(answer).finish.timings.predicted_per_second, 1) for answer in answers]
        figures |= {"decode": median(rounds), "rounds": rounds}
        figures["hit_rate"] = round(hit_rate(*(b - a for a, b in zip(before, engine.expert_uses(), strict=True))), 3)
        if case in ("resident", "kv"):
            answer = engine.generate(request(engine, long_prompt, 2 * ANSWER, 40, logprobs=20))
            figures["long_digest"] = hashlib.sha256(repr(answer.choices).encode()).hexdigest()[:12]
            figures["long_prompt"] = round(answer.finish.timings.prompt_per_second)
            figures["long_decode"] = round(answer.finish.timings.predicted_per_second, 1)
        return figures | {"ram_gb": round(private_bytes(psutil.Process()) / 1e9, 1)}


def complaint(results):
    """None if all is well."""
    resident = next((result for result in reversed(results) if result["case"] == "resident"), None)
    if not resident:
        return "Nothing was compared: run the case `resident` too, now or with the same --log."
    keys = ("digests", "long_digest")
    differing = [
        result["case"] for result in results if any(key in result and result[key] != resident[key] for key in keys)
    ]
    return f"The bytes differ from `resident` in: {', '.join(differing)}." if differing else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--log", type=Path, help="a file of earlier cases' lines, to which these are added")
    parser.add_argument("--long-prompt", type=int, default=LONG_PROMPT, help="tokens (default: %(default)s)")
    parser.add_argument("--serve", choices=CASES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return print(json.dumps(measure(args.model, args.serve, args.long_prompt)))
    lines, failed = args.log.read_text().splitlines() if args.log and args.log.exists() else [], []
    for case in args.cases:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--serve", case]
        with tempfile.TemporaryDirectory() as cache:  # or it would start with the experts that these tokens need
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"STRATA_CACHE": cache})
        if done.returncode:
            failed.append(case)
            continue
        lines.append(done.stdout.splitlines()[-1])
        print(lines[-1], flush=True)
        if args.log:
            with args.log.open("a") as log:
                print(lines[-1], file=log)
    return sys.exit(f"Failed to run: {', '.join(failed)}." if failed else complaint([*map(json.loads, lines)]))


if __name__ == "__main__":
    main()
