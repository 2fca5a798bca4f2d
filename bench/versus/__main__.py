"""Run Strata and llama.cpp on the flagship's twin, one after the other, and print their speeds as tables.

    python -m bench.versus path/to/twin.py --llama-cpp build/bin --json versus.json
    python -m bench.versus twin-00001-of-00002.gguf --llama-cpp build/bin --rows decode small-decode

Each engine is loaded once for each placement of the experts, in a process of its own.
The method is in docs/development.md.
"""

import argparse
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

from bench.versus import machine, ours, theirs
from bench.versus.report import distinct_hashes, tables
from bench.versus.rows import CAPPED_DRAFTS, DRAFTS, PLOTTED, RESIDENT, ROWS, loads, results, shrunk
from strata import Config
from strata.errors import StrataError
from strata.formats.atomic import replacing, unwinding_on_signals

ANSWER = 128
CAPS = ("11GiB", "24GiB")
SETTINGS = "device vram llama_cache max_new shrink strata_flags llama_flags llama_small_flags".split()  # noqa: SIM905


class Comparison:
    """Every result is printed and saved as it comes, and a load that fails costs only its own."""

    def __init__(self, args):
        self.args, self.started = args, time.monotonic()
        settings = {name: getattr(args, name) for name in SETTINGS}
        self.saved = {"settings": settings, "runs": [], "loads": []}
        if args.resume:
            self.saved = json.loads(args.json.read_text())
            if differing := [name for name in SETTINGS if self.saved["settings"][name] != settings[name]]:
                raise ValueError(
                    f"{args.json} was made with another --{differing[0].replace('_', '-')}. Give the same."
                )
        rows = shrunk(args.shrink)
        chosen, plotted = (
            [rows[name] for name in rows if name in args.rows],
            tuple(rows[name].probe for name in PLOTTED),
        )
        planned = loads(chosen, plotted, [args.vram, *args.caps], [args.llama_cache, *args.llama_caches])
        self.loads = [load for load in planned if load.engine == "strata" or args.llama_cpp]
        self.alike = tuple(row.probe for row in chosen if row.placement in (RESIDENT, DRAFTS))

    def lacking(self):
        """The loads, with the probes that have no result yet."""
        for load in self.loads:
            done = results(self.saved, load.engine, load.placement)
            if probes := tuple(probe for probe in load.probes if str(probe) not in done):
                yield load._replace(probes=probes)

    def run(self, scratch):
        about = machine.describe() | {"date": time.strftime("%Y-%m-%d"), "arguments": sys.argv[1:]}
        if self.args.llama_cpp:  # this also tries its libraries and its flags, before anything dear
            about["llama.cpp"] = machine.output(*theirs.program(self.args, self.args.llama_cache), "--version")
        self.say(json.dumps(about))
        self.saved["runs"].append(about)
        self.save()
        if lacking := [*self.lacking()]:
            model = self.model(self.args.keep or scratch)
        for load in lacking:
            if self.args.minutes is None or time.monotonic() - self.started < 60 * self.args.minutes:
                self.measure(model, load)

    def model(self, folder):
        """Write the twin and its head, unless they are given or a comparison that is resumed has kept them."""
        args, model = self.args, self.args.twin
        if model.suffix == ".py":
            model = Path(self.saved.get("twin", folder))
            if not model.is_file():
                self.say(f"Writing the twin in {folder}")
                model = Path(machine.output(sys.executable, args.twin, folder).rpartition("\n")[2]).absolute()
                self.saved["twin"] = str(model)
                self.save()
        if not args.mtp and any(load.placement in (DRAFTS, CAPPED_DRAFTS) for load in self.lacking()):
            args.mtp = folder / "twin-mtp.gguf"
            self.say(f"Writing {args.mtp}")
            machine.output(sys.executable, "-m", "bench.twin_head", model, args.mtp)
        return model

    def measure(self, model, load):
        own, left, started = load.engine == "strata", {*map(str, load.probes)}, time.monotonic()
        command = ours.command(self.args, model, load, self.alike) if own else theirs.command(self.args, model, load)
        command = [*map(str, command)]
        record = {"engine": load.engine, "placement": load.placement, "run": len(self.saved["runs"]) - 1}
        self.saved["loads"].append(record := record | {"command": shlex.join(command), "results": {}})
        self.say(record["command"])
        with machine.running(command, record) as lines:
            for probe, figures in ours.read(lines) if own else theirs.read(lines, load):
                record["results"][probe] = figures
                self.save()
                self.say(f"{load.engine}, {load.placement}, {probe}: {_brief(figures)}")
                left.discard(probe)
                if not left:
                    break
        record["seconds"], log, code = round(time.monotonic() - started, 1), record.pop("log"), record.pop("code", None)
        if left:
            record["error"] = log
            self.say(f"error: That ended with code {code}, and without {', '.join(sorted(left))}:\n{log}")
        self.save()

    def save(self):
        if self.args.json:
            with replacing(self.args.json) as scratch:
                scratch.write_text(json.dumps(self.saved, indent=1) + "\n")

    def say(self, text):
        print(f"[{time.monotonic() - self.started:4.0f} s] {text}", file=sys.stderr, flush=True)


def _brief(figures):
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    return " ".join(f"{name}={value}" for name, value in rounded.items() if not isinstance(value, dict))


def parse(words):
    parser = argparse.ArgumentParser("python -m bench.versus", description=__doc__)
    parser.formatter_class, add = argparse.RawDescriptionHelpFormatter, parser.add_argument
    add("twin", type=Path, help="a GGUF file, or a script that writes one into a folder and prints its path")
    add("--llama-cpp", type=Path, metavar="FOLDER", help=f"where {theirs.PROGRAM} is; without it Strata runs alone")
    add("--rows", nargs="+", choices=ROWS, metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    add("--json", type=Path, metavar="FILE", help="save the results, with the card, the versions and the flags")
    add("--resume", action="store_true", help="measure only what that file lacks")
    add("--minutes", type=float, metavar="N", help="start no load after so long")
    add("--mtp", type=Path, help="a head for the rows with drafts (default: write one with random weights)")
    add("--keep", type=Path, metavar="FOLDER", help="write the twin and its head here, and keep them")
    add("--vram", default="14.3GiB", help="Strata's cap in the small rows (default: %(default)s)")
    add(
        "--caps",
        nargs="*",
        metavar="SIZE",
        help=f"more caps, for the plot (default: {' '.join(CAPS)}; none with --rows)",
    )
    add("--llama-cache", default="5000", metavar="MIB", help="llama.cpp's in the small rows (default: %(default)s)")
    add("--llama-caches", nargs="*", default=[], metavar="MIB", help="more expert caches, for the plot")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="Strata's (default: %(default)s)")
    add("--max-new", type=int, default=ANSWER, metavar="N", help="tokens to decode (default: %(default)s)")
    add("--shrink", type=int, default=1, metavar="N", help="divide lengths and depths by this, for a trial")
    add("--strata-flags", default="", metavar="FLAGS", help="more of Strata's engine flags")
    add("--llama-flags", default=theirs.FLAGS, metavar="FLAGS", help="for every row (default: %(default)s)")
    add("--llama-small-flags", default=theirs.SMALL_FLAGS, metavar="FLAGS", help="with a cache (default: %(default)s)")
    args = parser.parse_args(words)
    args.llama_cpp = args.llama_cpp and args.llama_cpp.absolute()
    for path in (args.twin, args.llama_cpp and args.llama_cpp / theirs.PROGRAM, args.mtp):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    if min(args.max_new, args.shrink) < 1:
        parser.error("--max-new and --shrink must be 1 or more")
    if args.resume and not (args.json and args.json.is_file()):
        parser.error("--resume needs the --json file of an earlier run")
    if args.json and args.json.exists() and not args.resume:
        parser.error(f"{args.json} exists; add --resume to complete it, or name another file")
    args.caps = (() if args.rows else CAPS) if args.caps is None else args.caps
    args.rows = {own for name in args.rows or ROWS for own in (name, *ROWS[name].needs)}
    return args


def main(words=None):
    args = parse(words)
    try:
        for cap in (args.vram, *args.caps):
            Config(vram=cap)
        comparison = Comparison(args)
        with unwinding_on_signals(), tempfile.TemporaryDirectory() as scratch:
            try:
                comparison.run(Path(scratch))
            finally:
                print(tables(comparison.saved), flush=True)
    except (OSError, ValueError, StrataError) as error:
        sys.exit(f"error: {error}")
    if len(distinct_hashes(comparison.saved)) > 1:
        sys.exit("error: The logits differ between Strata's loads.")
    if lacking := [f"{load.engine} ({load.placement})" for load in comparison.lacking()]:
        sys.exit(f"error: Results are missing for {', '.join(lacking)}. With --json, --resume measures only those.")


if __name__ == "__main__":
    main()
