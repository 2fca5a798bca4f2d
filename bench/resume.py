"""Measure resuming a long prompt from the prefix cache on disk, and sleeping and waking, in one load of a model.

    python -m bench.resume twin-00001-of-00002.gguf

The GPU must have no other user. Before each resume the cache in RAM is emptied, as by a restart. The files are in the
page cache. Times are to the first token. Fails if an answer differs in a byte, or if waking compiles a kernel.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

from strata import Config, Engine
from strata.cli.speed import random_request as request

ROUNDS, ANSWER, SHORT_PROMPT = 3, 4, 28


def vram_gib(device):
    """All that is in use on the card."""
    if device == "cpu":
        return 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) / 1024


def say(label, **figures):
    print(label, json.dumps({name: round(figure, 3) for name, figure in figures.items()}), flush=True)


def answer(engine, length, seed, **options):
    """The seconds to the first token, the tokens that were reused, and choices that rest on every logit."""
    started, updates = time.perf_counter(), []
    for update in engine.stream(request(engine, length, ANSWER, seed, logprobs=128, **options)):
        updates.append((time.perf_counter() - started, update))
    return updates[0][0], updates[-1][1].finish.timings.cache_n, repr([update.choice for _, update in updates])


def require(same, what):
    if not same:
        sys.exit(f"The bytes differ {what}.")


def measure_disk(engine, folder, length):
    read_s, _, wanted = answer(engine, length, 1, cache_prompt=False)
    started = time.perf_counter()
    writing_s, _, found = answer(engine, length, 1)
    written_s = time.perf_counter() - started - writing_s
    require(found == wanted, "while the cache is written")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    say("prompt", read_s=read_s, read_with_disk_s=writing_s, all_written_after_s=written_s, folder_gb=size / 1e9)
    times = []
    for _ in range(ROUNDS):
        engine._allocator.reset()
        seconds, reused, found = answer(engine, length, 1)
        require(found == wanted, "after a resume")
        times.append(seconds)
    say("resume", reused=reused, first_s=times[0], median_s=median(times), share_of_reading=median(times) / read_s)
    return wanted


def measure_sleep(engine, length, wanted, in_use):
    def decoding():
        answers = [engine.generate(request(engine, 1, min(128, length), seed, cache_prompt=False)) for seed in (2, 3)]
        return answers[-1].finish.timings.predicted_per_second

    speed, (awake_s, _, short) = decoding(), answer(engine, SHORT_PROMPT, 4, cache_prompt=False)
    say("awake", vram_gib=in_use(), first_token_s=awake_s, tokens_per_s=speed)
    with mock.patch("triton.JITFunction._do_compile", lambda kernel, *_: sys.exit(f"{kernel} compiles.")):
        for _ in range(2):
            started = time.perf_counter()
            engine.sleep()
            sleep_s, held = time.perf_counter() - started, in_use()
            waking_s, _, found = answer(engine, SHORT_PROMPT, 4, cache_prompt=False)
            require(found == short, "after waking")
            say("sleep", sleep_s=sleep_s, vram_gib=held, first_token_s=waking_s, vram_after_gib=in_use())
        seconds, reused, found = answer(engine, length, 1)
        require(found == wanted, "for a prefix from before the sleep")
        say("woken", reused=reused, first_token_s=seconds, tokens_per_s=decoding(), vram_gib=in_use())


def measure(engine, idle_gib=0):
    """On a loaded engine with an empty `prompt_cache_dir`. `idle_gib` was in use on the card before this process."""
    length = engine.plan.max_context - 2 * ANSWER
    answer(engine, min(length, engine.plan.capacity.step_rows), 0, cache_prompt=False)
    wanted = measure_disk(engine, Path(engine.config.prompt_cache_dir), length)
    measure_sleep(engine, length, wanted, lambda: vram_gib(engine.device) - idle_gib)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--vram", default="11GiB")
    parser.add_argument("--max-context", type=int, default=32768)
    parser.add_argument("--mtp")
    args = parser.parse_args()
    idle = vram_gib(args.device)
    settings = {"device": args.device, "max_context": args.max_context, "mtp": args.mtp, "parallel": 1}
    settings |= {"vram": args.vram} if args.device == "cuda" else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(args.model, Config(**settings, prompt_cache_dir=folder)) as engine,
    ):
        started = time.perf_counter()
        engine.load()
        say("start", load_and_hash_s=time.perf_counter() - started)
        measure(engine, idle)


if __name__ == "__main__":
    main()
