"""Fuzz one target: `python -m tests.fuzz gguf --seed 7 --count 10000`. Exits with 1 if it finds anything."""

import argparse
import sys
from collections import Counter
from contextlib import suppress

from tests.fuzz.runner import TARGETS, fuzz

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--first", type=int, default=0, help="the case to start from; with --count 1, a replay")
given = parser.parse_args()

outcomes, findings = Counter(), 0
with suppress(KeyboardInterrupt):  # ends a long run early, with its counts
    for case, outcome, finding in fuzz(given.target, given.seed, range(given.first, given.first + given.count)):
        outcomes[outcome] += 1
        if finding:
            findings += 1
            replay = f"{parser.prog} {given.target} --seed {given.seed} --first {case} --count 1"
            print(f"--- {replay}\n{finding}", flush=True)
counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
print(f"{outcomes.total()} cases ({counts}), {findings} findings")
sys.exit(bool(findings))
