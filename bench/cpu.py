"""Time the numpy path on given numbers of cores, beside another checkout of Strata and llama.cpp's CPU kernels.

    mkdir /tmp/release && git archive 1581522 strata | tar -x -C /tmp/release
    python -m bench.cpu [MODEL.gguf] --cores 2 16 --other /tmp/release --llama-cpp build/bin

Without a file, the model has the shape of the default one at Q8_0, and random weights. Each engine is held to the
first so many cores. The checkouts take turns of a few tokens, so that a drift in the machine's speed meets both alike.
It fails if they differ in a token or a log-probability.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.granite import GRANITE
from strata.quant.types import WeightType

HERE = Path(__file__).resolve().parent
TURN = 4  # tokens


def start(command, cores, **environment):
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    return subprocess.Popen(
        [*map(str, command)],
        env=os.environ | environment,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def next_json(process):
    for line in process.stdout:
        if line.startswith("{"):
            return json.loads(line)
    sys.exit(f"{' '.join(process.args)} ended early, with code {process.wait()}.")


def take_turn(process, tokens):
    print(tokens, file=process.stdin, flush=True)
    return next_json(process)


def time_strata(checkouts, model, cores, args):
    """The figures of each checkout."""
    command = [sys.executable, "-P", HERE / "cpu_request.py", model, cores, args.prompt]
    with ExitStack() as stack:
        engines, loads = [], []
        for checkout in checkouts:
            path = os.pathsep.join(filter(None, [str(checkout.resolve()), os.environ.get("PYTHONPATH")]))
            engines.append(stack.enter_context(start(command, cores, PYTHONPATH=path)))
            loads.append(next_json(engines[-1]))
        counts = [1, *(min(TURN, args.answer - done) for done in range(0, args.answer, TURN))]
        rounds = [[take_turn(engine, count) for engine in engines] for count in counts]
        for engine, load, (prefill, *turns) in zip(engines, loads, zip(*rounds, strict=True), strict=True):
            engine.stdin.close()
            yield {
                "prompt": args.prompt / prefill["seconds"],
                "decode": args.answer / sum(turn["seconds"] for turn in turns),
                "CPU time": sum(turn["cpu"] for turn in turns) / args.answer * 1e3,
                "load": load["seconds"],
                "RAM": next_json(engine)["bytes"] / 1e9,
                "choices": [turn["choices"] for turn in (prefill, *turns)],
            }


def time_llama_cpp(model, cores, args):
    """It can exit before its last line is written, so a spare run follows. It samples nothing."""
    sizes = ["-c", args.prompt + args.answer, "-npp", f"{args.prompt},1", "-ntg", args.answer, "-npl", 1]
    flags = ["-ngl", 0, "-lv", 1, "-t", cores, "-tb", cores, "--output-format", "jsonl"]
    command = [args.llama_cpp / "llama-batched-bench", "-m", model, *sizes, *flags]
    with start(command, cores, CUDA_VISIBLE_DEVICES="") as process:
        first = next_json(process)
        process.kill()
    return {"prompt": first["speed_pp"], "decode": first["speed_tg"]}


def show(name, cores, figures):
    units = {"prompt": "tokens/s", "decode": "tokens/s", "CPU time": "ms a token", "load": "s", "RAM": "GB"}
    listed = ", ".join(f"{key} {figures[key]:.1f} {unit}" for key, unit in units.items() if key in figures)
    print(f"{cores:2} cores, {name:9}: {listed}", flush=True)


def compare(model, cores, args):
    ours, *others = time_strata([HERE.parent, *filter(None, [args.other])], model, cores, args)
    show("this tree", cores, ours)
    for other in others:
        show("the other", cores, other)
        gains = ", ".join(f"{key} {ours[key] / other[key]:.2f}x" for key in ("prompt", "decode"))
        print(f"{cores:2} cores, this tree over the other: {gains}", flush=True)
        if ours["choices"] != other["choices"]:
            sys.exit("The checkouts gave different answers.")
    if args.llama_cpp:
        show("llama.cpp", cores, time_llama_cpp(model, cores, args))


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
