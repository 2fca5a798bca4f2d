"""Run Strata and llama.cpp on the flagship's twin, one after the other, and print their speeds as a table.

    python -m bench.versus path/to/twin.py --llama-cpp build/bin
    python -m bench.versus twin-00001-of-00002.gguf --llama-cpp build/bin --rows decode small-decode

Each engine is loaded once for each placement of the experts, in a process of its own. A figure is the median of three
rounds on random tokens, after one to warm up. Strata's include sampling; llama-batched-bench does not sample.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from strata.cli.speed import ROUNDS


class Row(NamedTuple):
    """`tokens` is a prompt's length or a decoding's depth, and `required` the least ratio to llama.cpp."""

    title: str
    placement: str
    kind: str
    tokens: int
    required: float | None
    streams: int = 1

    @property
    def key(self):
        return self.kind, self.tokens, self.streams


ROWS = {
    "decode": Row("Decode, experts resident, no drafts", "resident", "decode", 1, 2.0),
    "decode-32k": Row("Decode at depth {tokens:,}, resident", "resident", "decode", 32768, 2.0),
    "small-decode": Row("Decode in {vram}", "small", "decode", 1, 2.0),
    "streams": Row("{streams} streams, resident, in all", "resident", "decode", 1, 2.0, streams=8),
    "prompt-4k": Row("Prompt of {tokens:,}, resident", "resident", "prompt", 4096, 1.1),
    "prompt-32k": Row("Prompt of {tokens:,}, resident", "resident", "prompt", 32768, 1.1),
    "small-prompt-4k": Row("Prompt of {tokens:,} in {vram}", "small", "prompt", 4096, 1.6),
    "small-prompt-512": Row("Prompt of {tokens:,} in {vram}", "small", "prompt", 512, 1.6),
    "round": Row("A four-row round with drafts, in plain steps", "drafts", "decode", 1, None),
}
ANSWER, LONGEST_ROUND = 128, 1.8
LLAMA_FLAGS = "-ngl 99 -fa on -t 16 -b 4096 -ub 4096 -fit off"
LLAMA_SMALL_FLAGS = "-lm none -cmoe --moe-cache-mib 5000"


def output(*command):
    """A command's stdout. Its stderr is shown only if it fails."""
    command = [*map(str, command)]
    print(shlex.join(command), file=sys.stderr, flush=True)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ChildProcessError("\n".join([f"that ended with code {done.returncode}:", *done.stderr.splitlines()[-8:]]))
    return done.stdout


def commas(numbers):
    return ",".join(map(str, numbers))


def run_strata(args, model, placement, rows):
    """`strata bench`'s results, by `Row.key`."""
    flags = {
        "resident": ["--spec", 0],
        "small": ["--spec", 0, "--vram", args.vram],
        "drafts": ["--spec", 4, "--spec-fixed", "--suffix-draft", 0, "--mtp", args.mtp],
    }[placement]
    for flag, numbers in {
        "--prompts": [row.tokens for row in rows if row.kind == "prompt"],
        "--depths": [row.tokens for row in rows if row.kind == "decode" and row.streams == 1],
        "--streams": [row.streams for row in rows if row.streams > 1],
    }.items():
        flags += [flag, commas(numbers)] if numbers else []
    flags += ["--device", args.device, "--max-new", args.max_new, *shlex.split(args.strata_flags)]
    results = json.loads(output(sys.executable, "-m", "strata", "bench", "--json", "-m", model, *flags))["results"]
    return {(own["kind"], own["tokens"], own["streams"]): own for own in results}


def run_llama(args, model, placement, rows):
    """Tokens a second, by `Row.key`.

    The program runs every length with every number of streams, except what overflows the context. So the context is
    no longer than the rows need, and is one pool (-kvu): otherwise each stream would get an equal part of it.
    It can exit before its last line is written, so a spare round comes last.
    """
    lengths, streams = sorted({row.tokens for row in rows}), sorted({row.streams for row in rows})
    answer = args.max_new if any(row.kind == "decode" for row in rows) else 1
    flags = shlex.split(args.llama_flags) + shlex.split(args.llama_small_flags if placement == "small" else "")
    flags += ["-c", max(row.streams * (row.tokens + answer) for row in rows), *["-kvu"] * (len(streams) > 1)]
    flags += ["-npp", commas([*sorted(lengths * (1 + ROUNDS)), lengths[0]]), "-ntg", answer, "-npl", commas(streams)]
    lines = output(args.llama_cpp / "llama-batched-bench", "-m", model, *flags, "--output-format", "jsonl")
    runs, speeds = [json.loads(line) for line in lines.splitlines() if line.startswith('{"n_kv_max"')], {}
    for row in rows:
        field = "speed_pp" if row.kind == "prompt" else "speed_tg"
        found = [run[field] for run in runs if (run["pp"], run["pl"]) == (row.tokens, row.streams)]
        if len(found) < 1 + ROUNDS:
            raise ChildProcessError(f"that reported {len(found)} rounds of {row.key}, not {1 + ROUNDS}.")
        speeds[row.key] = median(found[1 : 1 + ROUNDS])
    return speeds


def cells(row, ours, theirs):
    """llama.cpp, Strata, ratio, required and expert hits. What failed is a dash."""
    own, other = ours.get(row.placement, {}).get(row.key), theirs.get(row.placement, {}).get(row.key)
    hits = f"{own['hit_rate']:.1%}" if own else "-"
    if row.placement == "drafts":
        plain = ours.get("resident", {}).get(row.key)
        steps = f"{own['step_ms'] / plain['step_ms']:.2f}" if own and plain else "-"
        return "-", f"{own['step_ms']:.2f} ms" if own else "-", steps, f"at most {LONGEST_ROUND}", hits
    speed = own and own["tokens_per_second"]
    ratio = f"{speed / other:.2f}x" if speed and other else "-"
    return *(f"{figure:,.1f}" if figure else "-" for figure in (other, speed)), ratio, f"{row.required}x", hits


def compare(args, model, rows):
    """Print the table, and return whether it is whole. A run that fails costs only its own cells."""
    ours, theirs, whole = {}, {}, True
    for placement in dict.fromkeys(row.placement for row in rows):
        placed = [row for row in rows if row.placement == placement]
        for run, results in [(run_strata, ours), (run_llama, theirs)][: 1 if placement == "drafts" else 2]:
            try:
                results[placement] = run(args, model, placement, placed)
                print(results[placement], file=sys.stderr, flush=True)
            except ChildProcessError as error:
                print(f"error: {error}", file=sys.stderr, flush=True)
                whole = False
    print("| Case | llama.cpp, tokens/s | Strata | Ratio | Required | Strata's expert hits |\n" + "|---" * 6 + "|")
    for row in rows:
        print("|", " | ".join([row.title.format(vram=args.vram, **row._asdict()), *cells(row, ours, theirs)]), "|")
    return whole


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("twin", type=Path, help="a GGUF file, or a script that writes one into a folder and prints its path")
    add("--llama-cpp", type=Path, required=True, metavar="FOLDER", help="where llama-batched-bench is")
    add("--rows", nargs="+", choices=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    add("--mtp", type=Path, help="a head, such as bench.twin_head writes; without one there is no row `round`")
    add("--keep", type=Path, metavar="FOLDER", help="write the twin here, and keep it")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="Strata's (default: %(default)s)")
    add("--vram", default="14.3GiB", help="Strata's cap in the small rows (default: %(default)s)")
    add("--max-new", type=int, default=ANSWER, metavar="N", help="tokens to decode (default: %(default)s)")
    add("--shrink", type=int, default=1, metavar="N", help="divide lengths and depths by this, for a trial")
    add("--strata-flags", default="", metavar="FLAGS", help="more flags for `strata bench`")
    add("--llama-flags", default=LLAMA_FLAGS, metavar="FLAGS", help="for every row (default: %(default)s)")
    add("--llama-small-flags", default=LLAMA_SMALL_FLAGS, metavar="FLAGS", help="for small rows (default: %(default)s)")
    args = parser.parse_args()
    args.llama_cpp = args.llama_cpp.absolute()
    for path in (args.twin, args.llama_cpp / "llama-batched-bench", args.mtp):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    if min(args.max_new, args.shrink) < 1:
        parser.error("--max-new and --shrink must be 1 or more")
    args.rows = set(args.rows or (name for name in ROWS if name != "round" or args.mtp))
    if "round" in args.rows:
        if not args.mtp:
            parser.error("the row `round` needs --mtp")
        args.rows.add("decode")  # its plain step
    return args


def main():
    args = parse()
    rows = [row._replace(tokens=-(-row.tokens // args.shrink)) for name, row in ROWS.items() if name in args.rows]
    with tempfile.TemporaryDirectory() as scratch:
        model = args.twin
        if model.suffix == ".py":
            try:
                model = output(sys.executable, model, args.keep or scratch).strip().rpartition("\n")[2]
            except ChildProcessError as error:
                sys.exit(f"error: {error}")
        sys.exit(0 if compare(args, model, rows) else 1)


if __name__ == "__main__":
    main()
