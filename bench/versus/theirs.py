"""llama.cpp's side: llama-batched-bench, which feeds random tokens and samples nothing.

It runs each of its prompt lengths with each of its answer lengths and numbers of streams, in order, and skips what
overflows the context.
"""

import re
import shlex
from collections import defaultdict
from statistics import median

from bench.versus.rows import RESIDENT, Probe
from strata.cli.speed import ROUNDS, WARM_UP

PROGRAM = "llama-batched-bench"
FLAGS = "-ngl 99 -fa on -t 16 -b 4096 -ub 4096 -fit off"
SMALL_FLAGS = "-lm none -cmoe"
PADDING = 256  # of each stream's context


def command(args, model, load):
    """A prompt row shares the runs of a depth of its length, and has no answer where the context can rule that out."""
    streams, answer = sorted({probe.streams for probe in load.probes}), args.max_new
    depths = {probe.tokens for probe in load.probes if probe.kind == "decode"}
    lengths = sorted({probe.tokens for probe in load.probes})
    context = -(-max(length + answer * (length in depths) for length in lengths) // PADDING) * PADDING
    answers = [0] * (not depths or lengths[-1] + answer > context) + [answer] * bool(depths)
    prompts = []
    for length in lengths:
        runs = 1 if length in depths else sum(length + own <= context for own in answers)
        prompts += [length] * -(-_rounds(length, load) // runs)
    prompts.append(lengths[0])  # it can exit before its last line is written, so a spare run keeps it alive
    sizes = ["-c", streams[-1] * context, "-npp", _commas(prompts), "-ntg", _commas(answers), "-npl", _commas(streams)]
    return [*program(args, load.placement), "-m", model, *sizes, "--output-format", "jsonl"]


def program(args, placement):
    small = [] if placement == RESIDENT else [*shlex.split(args.llama_small_flags), "--moe-cache-mib", placement]
    return [args.llama_cpp / PROGRAM, *shlex.split(args.llama_flags), *small]


def read(lines, load):
    """Each probe's figures, as soon as it has its rounds. A run with no answer prints nan, which is not JSON."""
    found = defaultdict(list)
    for line in lines:
        if not line.startswith('{"n_kv_max"'):
            continue
        run = {key: float(value) for key, value in re.findall(r'"(\w+)": ([^,}]+)', line)}
        for probe in load.probes:
            if (run["pp"], run["pl"]) == (probe.tokens, probe.streams) and (run["tg"] or probe.kind == "prompt"):
                found[probe].append(run["speed_pp" if probe.kind == "prompt" else "speed_tg"])
                if len(found[probe]) == _rounds(probe.tokens, load):
                    rounds = found[probe][-ROUNDS:]
                    yield str(probe), {"tokens_per_second": median(rounds), "rounds": rounds}


def _rounds(length, load):
    """With one to warm up, unless the runs of a shorter prompt have done that. An expert cache gets two answers."""
    if load.placement != RESIDENT and Probe("decode", length) in load.probes:
        return ROUNDS + 2
    return ROUNDS + (not any(WARM_UP <= probe.tokens < length for probe in load.probes))


def _commas(numbers):
    return ",".join(map(str, numbers))
