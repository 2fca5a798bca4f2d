"""Time the numpy path on given numbers of cores, beside another checkout of Strata and llama.cpp's CPU kernels.

    mkdir /tmp/release && git archive 1581522 strata | tar -x -C /tmp/release
    python -m bench.cpu [MODEL.gguf] --cores 2 16 --other /tmp/release --llama-cpp build/bin

Without a file, the model has the shape of the default one at Q8_0, and random weights. Each line is one process, held
to the first so many cores. It fails if the checkouts differ in a token or a log-probability.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from bench.granite import GRANITE
from strata.quant.types import WeightType

HERE = Path(__file__).resolve().parent


def run(command, cores, **environment):
    """The lines of JSON that a command prints."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    done = subprocess.run(
        [*map(str, command)],
        env=os.environ | environment,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{command[0]} ended with code {done.returncode}:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def time_strata(checkout, model, cores, args):
    command = [sys.executable, "-P", HERE / "cpu_request.py", model, cores, args.prompt, args.answer]
    return run(command, cores, PYTHONPATH=str(checkout.resolve()))[0]


def time_llama_cpp(model, cores, args):
    """It can exit before its last line is written, so a spare run follows. It samples nothing."""
    sizes = ["-c", args.prompt + args.answer, "-npp", f"{args.prompt},1", "-ntg", args.answer, "-npl", 1]
    flags = ["-ngl", 0, "-t", cores, "-tb", cores, "--output-format", "jsonl"]
    command = [args.llama_cpp / "llama-batched-bench", "-m", model, *sizes, *flags]
    first, *_ = run(command, cores, CUDA_VISIBLE_DEVICES="")
    return {"prompt": first["speed_pp"], "decode": first["speed_tg"]}


def show(name, cores, figures):
    units = {"prompt": "tokens/s", "decode": "tokens/s", "decode_cpu": "ms a token", "load": "s", "ram": "GB"}
    listed = ", ".join(f"{key} {figures[key]:.1f} {unit}" for key, unit in units.items() if key in figures)
    print(f"{cores:2} cores, {name:9}: {listed}", flush=True)


def compare(model, cores, args):
    show("this tree", cores, ours := time_strata(HERE.parent, model, cores, args))
    if args.llama_cpp:
        show("llama.cpp", cores, time_llama_cpp(model, cores, args))
    if args.other:
        show("the other", cores, other := time_strata(args.other, model, cores, args))
        gains = ", ".join(f"{key} {ours[key] / other[key]:.2f}x" for key in ("prompt", "decode"))
        print(f"{cores:2} cores, this tree over the other: {gains}", flush=True)
        if ours["choices"] != other["choices"]:
            sys.exit("The checkouts gave different answers.")


def main():
    parser = argparse.ArgumentParser("python -m bench.cpu", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", nargs="?", type=Path, help="a GGUF file")
    parser.add_argument("--cores", type=int, nargs="+", default=[len(os.sched_getaffinity(0))])
    parser.add_argument("--other", type=Path, help="a folder that holds another version's package `strata`")
    parser.add_argument("--llama-cpp", type=Path, help="a folder that holds llama-batched-bench")
    parser.add_argument("--prompt", type=int, default=128, help="random tokens (default: 128)")
    parser.add_argument("--answer", type=int, default=24, help="tokens (default: 24)")
    args = parser.parse_args()
    if max(args.cores) > len(os.sched_getaffinity(0)):
        parser.error(f"only {len(os.sched_getaffinity(0))} cores are available")
    if args.other and not (args.other / "strata" / "__init__.py").exists():
        parser.error(f"{args.other} holds no package `strata`")
    with tempfile.TemporaryDirectory() as folder:
        twin = replace(GRANITE, types=(WeightType.Q8_0,), embedding=WeightType.Q8_0)
        model = args.model or twin.write(Path(folder) / "model.gguf")
        for cores in args.cores:
            compare(model, cores, args)


if __name__ == "__main__":
    main()
