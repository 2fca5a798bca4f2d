"""The real engine on a modelled GPU and clock. The times are the flagship's on an H100, in milliseconds."""

import contextlib
import functools
import random
from dataclasses import dataclass, replace

import numpy as np

from strata import Config, Engine, Request, Sampling
from strata.ops import Choice, Forward, Outcome, Pending, Proposal
from strata.spec.costs import CostTable
from strata.spec.speculator import Speculator
from tests.spec.support import TRAINED

STREAMS_MS = {1: 4.3, 2: 5.1, 4: 6.7, 8: 9.8, 12: 12.0, 16: 14.0, 24: 18.0, 32: 21.6, 48: 27.3, 64: 32.6}  # by bucket
PADDING_MS, WINDOW_MS = 0.1, 0.13  # what a row saves by being padding, or a draft
LAUNCH_MS, SAMPLE_MS, DRAFT_MS, BETWEEN_MS, PER_DRAFT_MS = 0.2, 0.2, 0.3, 0.2, 0.13  # the host: 0.6 a step, 1.3 a round


@dataclass(frozen=True)
class Machine:
    """`miss_ms` is what a row's expert misses add. They take `cold` times as long while the model loads."""

    miss_ms: float = 0.0
    shared_misses: float = 0.0  # the share of a draft's misses that the rows before it have too
    cold: float = 1.0
    noise: float = 0.03
    graph_rows: int = 64


RESIDENT = Machine()
CAPPED = Machine(miss_ms=7.0, cold=2.0, noise=0.15, graph_rows=32)  # with `CAPPED_STEP` of the resident time beside
CAPPED_STEP = 0.5


class ModelledGpu:
    """Work queues up, and the host's clock moves on to its end only when the host waits for it."""

    def __init__(self, machine, seed):
        self.machine, self.overlap_rows, self.rng = machine, machine.graph_rows, random.Random(seed)
        self.now = self.busy_until = 0.0
        self.loading, self.acceptance, self.seed = True, 0.0, seed
        self.text = self.random_text
        self.longest_step = 0

    def random_text(self, slot, position):
        return hash((self.seed, slot, position, 0.5)) // 7 % 997

    def guess(self, slot, position):
        """Every policy meets the same luck at the same position."""
        right = random.Random(hash((self.seed, slot, position))).random() < self.acceptance
        return self.text(slot, position) if right else 998

    def clock(self):
        return self.now / 1000

    def queue(self, host_ms, gpu_ms):
        self.now += host_ms
        hiccup = 20 if self.rng.random() < 0.002 else 0
        self.busy_until = max(self.busy_until, self.now) + gpu_ms * self.rng.lognormvariate(0, self.machine.noise)
        self.now += hiccup * self.loading
        return self.busy_until

    def pending(self, done, result, tokens):
        def after_waiting(value):
            self.now = max(self.now, done)
            return value

        waited = Pending(lambda: after_waiting(result), lambda: after_waiting(tokens))
        return replace(waited, on_device=tokens)

    def launch(self, spans, source=None):
        rows, drafts = sum(len(span.tokens) for span in spans), sum(span.drafts for span in spans)
        bucket = min(bucket for bucket in STREAMS_MS if bucket >= rows)
        ms = STREAMS_MS[bucket] - PADDING_MS * (bucket - rows) - WINDOW_MS * drafts * min(1, 16 / rows)
        if self.machine.miss_ms:
            missing = rows * self.machine.cold if self.loading else rows - self.machine.shared_misses * drafts
            ms = CAPPED_STEP * ms + self.machine.miss_ms * missing**0.95
        self.longest_step = max(self.longest_step, rows)
        self.queue(LAUNCH_MS, ms)
        return Forward(spans, None)

    def sample(self, forward, spans):
        outcomes = []
        for span in spans:
            choices = []
            for position, params in span.samples:
                choices.append(Choice(self.text(span.slot, position), 0.0, ()))
                if choices[-1].token != params.draft:
                    break
            outcomes.append(Outcome(choices))
        done = self.queue(SAMPLE_MS + PER_DRAFT_MS * max(span.drafts for span in spans), 0)
        return self.pending(done, outcomes, [[choice.token for choice in outcome.choices] for outcome in outcomes])

    def draft(self, spans, length, after=None):
        accepted = [len(tokens) - 1 for tokens in after.on_device] if after else [0] * len(spans)
        tokens = [
            [self.guess(span.slot, span.stop + moved + depth) for depth in range(length)]
            for span, moved in zip(spans, accepted, strict=True)
        ]
        done = self.queue(DRAFT_MS, length * (0.33 + 0.02 * len(spans)))
        return self.pending(done, [[_proposal(token) for token in chain] for chain in tokens], tokens)

    @contextlib.contextmanager
    def uncounted(self):
        yield
        self.loading = False


_proposal = functools.cache(Proposal.sure)


@functools.cache
def _engine(window):
    return Engine(TRAINED, Config(device="cpu", spec=window, parallel=16, kv_pool=1 << 15, prompt_cache=0))


class Simulation:
    """An engine that has just loaded. `rules` replace those of the default flags."""

    def __init__(self, machine=RESIDENT, *, seed=0, window=4, **rules):
        self.engine, self.gpu = _engine(window), ModelledGpu(machine, seed)
        engine, stage = self.engine, self.engine.stages[0]
        engine._backend = self.gpu
        engine._runner.forget()
        usual = {"enabled": True, "head": True, "min_match": 3, "fixed": False}
        rules = replace(engine._runner.speculator.rules, **usual | rules)
        engine._runner.speculator = Speculator(rules, CostTable.guess(0), self.gpu.clock)
        engine.stages = [replace(stage, plan=stage.plan.with_capacity(graph_rows=machine.graph_rows))]
        engine._time_costs(self.gpu)
        self.load_seconds, self.gpu.loading = self.gpu.clock(), False

    def run(self, acceptance, streams=1, tokens=384):
        """The tokens a second of the next requests, from their first tokens on."""
        engine, gpu = self.engine, self.gpu
        gpu.acceptance, gpu.seed = acceptance, gpu.seed + 1000
        for _ in range(streams):
            engine.submit(Request(prompt=[1], max_new=1 + tokens, sampling=Sampling(seed=0), ignore_eos=True))
        engine.step()
        started, self.drafts = gpu.clock(), 0
        while engine.busy:
            self.drafts += sum(update.finish.timings.draft_n for update in engine.step() if update.finish)
            gpu.now += BETWEEN_MS
        return streams * tokens / (gpu.clock() - started)


def mean_speed(acceptance, streams=1, machine=RESIDENT, seeds=range(3), **settings):
    return np.mean([Simulation(machine, seed=seed, **settings).run(acceptance, streams) for seed in seeds])
