"""Strata's side: a process that loads the engine once, and prints a line of JSON for each result as it comes."""

import itertools
import json
import shlex
import sys
import time
import traceback
from dataclasses import asdict, replace
from statistics import median

import psutil
import typer

from bench.flagship import LENGTHS, age, hashes, private_bytes
from bench.versus.idle import idle_share, timing_replays
from bench.versus.profile import charges, tracing
from bench.versus.rows import CAP, CAPPED_DRAFTS, DRAFTS, README_CONTEXT, README_STREAMS, RESIDENT, Probe
from bench.versus.script import scripted_drafts
from bench.versus.sweep import sweep
from strata import Config, Engine, Sampling
from strata.cli.flags import EngineFlags, ModelFlag, with_flag_groups
from strata.cli.speed import ROUNDS, Case, Run, Speed, measure, random_request
from strata.config import DEFAULT_CONTEXT
from strata.errors import ConfigError, StrataError
from strata.spec.speculator import Speculator

WINDOW = Config().spec
FORCED_IDS, FORCED_ANSWERS = 40, 3  # the head offers 32 of so many equally likely ids; answers are so many times longer
CONTEXT_UNIT = 1024  # Triton compiles other code for an odd stride


def command(args, model, load, alike):
    """The engine with drafts is sized like the resident one, for the probes `alike`, since sizes pick kernels."""
    whole = load.placement in (RESIDENT, DRAFTS)
    probes = [*load.probes, *alike] if whole else load.probes
    cases = [case(probe, args.max_new) for probe in probes]
    context, streams = (README_CONTEXT, README_STREAMS) if load.placement == CAPPED_DRAFTS else (DEFAULT_CONTEXT, 1)
    context = max(context // args.shrink, *(-(-own.pool_tokens // CONTEXT_UNIT) * CONTEXT_UNIT for own in cases))
    streams = max(streams, *(probe.streams for probe in probes))
    flags = {
        RESIDENT: ["--spec", 0],
        DRAFTS: ["--mtp", args.mtp],
        CAPPED_DRAFTS: ["--mtp", args.mtp, "--vram", CAP],
    }.get(load.placement, ["--spec", 0, "--vram", load.placement])
    flags += ["--device", args.device, "--max-context", context, "--parallel", streams]
    flags += ["--max-new", args.max_new, *["--resident"] * whole, *shlex.split(args.strata_flags)]
    return [sys.executable, "-m", __spec__.name, "-m", model, *flags, *load.probes]


def read(lines):
    for line in lines:
        if line.startswith("{"):
            yield from json.loads(line).items()


def case(probe, answer):
    """The longest requests that a probe makes. Rounds that follow one prompt have one more before them, to warm up."""
    return {
        "prompt": Case(probe.tokens),
        "decode": Case(probe.tokens, answer, probe.streams),
        "plain": Case(1, answer, probe.streams),
        "busy": Case(probe.tokens, answer, probe.streams),
        "policy": Case(1, answer),
        "forced": Case(1, FORCED_ANSWERS * answer, probe.streams),
        "scripted": Case(1, FORCED_ANSWERS * answer),
        "sweep": Case(probe.tokens + 1),
        "round": Case(1, answer + WINDOW),
        "hashes": Case(max(LENGTHS), WINDOW),
    }.get(probe.kind, Case(probe.tokens, (1 + ROUNDS) * answer))


def speeds(engine, probe, answer, seeds):
    if engine.plan.pinned and probe.kind == "decode":  # an expert cache gets two answers to warm up, in either engine
        Run(engine, case(probe, answer), seeds).decode()
    reading, decoding = measure(engine, case(probe, answer), seeds)
    if probe.streams == 1:
        yield probe._replace(kind="prompt"), asdict(reading)
    if decoding:
        yield probe, asdict(decoding)


def long_context(engine, probe, answer, seeds):
    """`seconds` is the time to each depth on the way. It is left out unless each step read a whole chunk."""
    chunk, times = engine.plan.capacity.step_rows, []

    def stepped():
        if engine.plan.on_gpu:
            import torch

            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)

    run, started = Run(engine, case(probe, answer), seeds), time.perf_counter()
    reading = run.prefill(stepped)
    depths = [*range(chunk, probe.tokens, chunk), probe.tokens]
    seconds = dict(zip(depths, times, strict=True)) if len(depths) == len(times) else {}
    _, *rounds = (run.decode(answer) for _ in range(1 + ROUNDS))
    run.decode()
    yield probe._replace(kind="long-prompt"), asdict(Speed.of([reading])) | {"seconds": seconds}
    yield probe._replace(kind="long-decode"), asdict(Speed.of(rounds))


def idleness(engine, probe, answer, seeds):
    """The speed shows how much the events disturbed."""
    with timing_replays(4 * (1 + ROUNDS) * answer) as replays:
        run, rounds, ends = Run(engine, case(probe, answer), seeds), [], []
        run.prefill()
        for _ in range(1 + ROUNDS):
            rounds.append(run.decode(answer))
            ends.append(len(replays))
        run.decode()
    least, most = zip(*(idle_share(replays[start:end]) for start, end in itertools.pairwise(ends)), strict=True)
    graphs = (ends[-1] - ends[0]) / (ROUNDS * answer)
    yield probe, asdict(Speed.of(rounds[1:])) | {"idle": median(least), "at_most": median(most), "graphs": graphs}


def kernel_times(engine, probe, answer, seeds):
    """It comes last, since the profiler slows later launches too."""
    run = Run(engine, case(probe, answer), seeds)
    run.prefill()
    run.decode(answer)
    with tracing() as kernels:
        steps = run.decode(answer).steps
    run.decode()
    yield probe, {"kernels": charges(kernels, steps)}


def drafted_rounds(engine, probe, answer, seeds):
    """Answers in whole windows take turns with answers that the head sits out. Their short last windows are untimed."""
    stages = {True: [], False: []}
    for _, head in itertools.product(range(1 + ROUNDS), (False, True)):
        restart_policy(engine, head=head, fixed=True, min_match=0)
        run = Run(engine, case(probe, answer), seeds)
        run.prefill()
        stages[head].append(timed := run.decode(answer))
        drafts = timed.drafts + run.decode().drafts
        if drafts < (WINDOW - 1) * timed.steps if head else drafts:
            raise ConfigError(f"{timed.steps} rounds had {drafts} drafts, with the head {'on' if head else 'off'}.")
    yield probe, asdict(Speed.of(stages[True][1:])) | {"plain_ms": Speed.of(stages[False][1:]).step_ms}


def restart_policy(engine, **changes):
    """The policy as it was just after the load, with these changes to the default flags' rules."""
    speculator = engine._runner.speculator
    usual = {"enabled": True, "head": True, "fixed": False, "min_match": engine.config.suffix_draft}
    engine._runner.speculator = Speculator(replace(speculator.rules, **usual | changes), speculator.policy.costs.table)


def without_drafts(engine, probe, answer, seeds):
    restart_policy(engine, enabled=False)
    *_, (_, figures) = speeds(engine, probe._replace(kind="decode"), answer, seeds)
    yield probe, figures


def busy_clients(engine, probe, answer, seeds):
    """Prompts of very different lengths arrive at once, so that long steps, short steps and drafts mix."""
    restart_policy(engine)
    for index in range(probe.streams):
        length = max(probe.tokens // 5**index, 1)
        engine.submit(random_request(engine, length, answer, next(seeds), cache_prompt=False))
    peak = 0
    while engine.busy:
        for update in engine.step():
            if update.finish and update.finish.error:
                raise update.finish.error
        if engine.plan.on_gpu:
            import torch

            free, total = torch.cuda.mem_get_info()
            peak = max(peak, total - free)
    yield probe, {"peak_gib": peak / 2**30}


def default_policy(engine, probe, answer, seeds):
    restart_policy(engine)
    yield probe, asdict(measure(engine, case(probe, answer), seeds)[1])


def forced_drafts(engine, probe, answer, seeds):
    """Each round is the policy's first request, and takes turns with one that has no drafts. Nothing warms up."""
    bias = dict.fromkeys(range(FORCED_IDS), 100.0)
    sampling, stages = Sampling(temperature=1e6, top_k=FORCED_IDS, logit_bias=bias), {True: [], False: []}
    for _, drafts in itertools.product(range(ROUNDS), (True, False)):
        restart_policy(engine, enabled=drafts)
        run = Run(engine, case(probe, answer), seeds, sampling)
        run.prefill()
        stages[drafts].append(run.decode())
    yield probe, asdict(Speed.of(stages[True])) | {"plain": asdict(Speed.of(stages[False]))}


def scripted(engine, probe, answer, seeds):
    """As `forced_drafts`, on uniformly random answers, since a few ids would flatter an expert cache.

    Each answer is given three times: to write the script, which also warms the cache, then with drafts and without.
    """
    own, stages = case(probe, answer), {True: [], False: []}
    for seed in itertools.islice(seeds, ROUNDS):
        restart_policy(engine, enabled=False)
        request = random_request(engine, own.prompt, own.answer + 1, seed, cache_prompt=False)
        tokens = [*request.prompt, *(choice.token for choice in engine.generate(request).choices)]
        for drafts in (True, False):
            restart_policy(engine, enabled=drafts)
            with scripted_drafts(engine, tokens, seed):
                run = Run(engine, own, iter([seed]))
                run.prefill()
                stages[drafts].append(run.decode())
    figures = asdict(Speed.of(stages[True])) | {"drafts": [stage.drafts for stage in stages[True]]}
    yield probe, figures | {"plain": asdict(Speed.of(stages[False]))}


def logit_hashes(engine, probe, answer, seeds):
    yield probe, {"hashes": hashes(engine, cache_prompt=False), "fingerprint": engine.fingerprint}


MEASURES = {
    "hashes": logit_hashes,
    "decode": speeds,
    "prompt": speeds,
    "plain": without_drafts,
    "round": drafted_rounds,
    "policy": default_policy,
    "forced": forced_drafts,
    "scripted": scripted,
    "busy": busy_clients,
    "sweep": sweep,
    "idle": idleness,
    "long-decode": long_context,
    "long-prompt": long_context,
    "profile": kernel_times,
}


def parse(text):
    kind, sizes = text.split()
    streams, tokens = map(int, sizes.split("x"))
    return Probe(kind, tokens, streams)


def serve(
    probes: list[str],
    model: ModelFlag,
    config: EngineFlags,
    max_new: int = 1,
    parallel: int = 1,
    resident: bool = False,
) -> None:
    """A prompt that is as long as a depth is timed on the way there."""
    engine, left = Engine(model, replace(config, parallel=parallel)), {*map(parse, probes)}
    if resident and engine.plan.pinned:
        raise ConfigError(
            f"Only {engine.plan.expert_slots} of {engine.plan.expert_count} experts fit in the free VRAM."
        )
    seeds = itertools.count(1)  # the hashes have seed 0
    engine.load()
    plan = {"ready_s": age(), "ram_gb": private_bytes(psutil.Process()) / 1e9, "slots": engine.plan.expert_slots}
    table = engine._runner.speculator.policy.costs.table
    if engine.plan.on_gpu and engine.config.mtp:
        plan |= {"step_ms": [1000 * seconds for seconds in table.steps[1:17]], "draft_ms": 1000 * table.drafts[1]}
    print(json.dumps({"load": plan | {"step_rows": engine.plan.capacity.step_rows}}), flush=True)
    for probe in sorted(map(parse, probes), key=lambda own: ([*MEASURES].index(own.kind), own)):
        try:
            for own, figures in MEASURES[probe.kind](engine, probe, max_new, seeds) if probe in left else ():
                if own in left:
                    left.remove(own)
                    print(json.dumps({str(own): figures}), flush=True)
        except Exception:  # the load was dear, and the other probes may still work
            traceback.print_exc()
            while engine.busy:
                engine.step()


if __name__ == "__main__":
    try:
        typer.run(with_flag_groups(serve))
    except StrataError as error:
        sys.exit(f"error: {error}")
