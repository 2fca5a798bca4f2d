"""An engine's speed on uniformly random tokens. Greedy text loops, which would flatter the expert cache."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, Self

import numpy as np

from strata import Engine, Request, Sampling
from strata.numerics import PAGE_TOKENS

ROUNDS = 3
WARM_UP = 4096  # the longest prompt of a warm-up
UNIFORM = Sampling(temperature=1e6)  # so hot that all tokens are about equally likely


@dataclass(frozen=True, slots=True)
class Case:
    """`streams` requests at once, each with a prompt of `prompt` tokens, and decoding `answer` more."""

    prompt: int
    answer: int = 0
    streams: int = 1

    @property
    def length(self) -> int:
        """The context that one request needs. The prefill yields a token too."""
        return self.prompt + self.answer + 1

    @property
    def pool_tokens(self) -> int:
        """The KV pool that lets all streams run at once. They share no page."""
        return self.length + (self.streams - 1) * -(-self.length // PAGE_TOKENS) * PAGE_TOKENS


@dataclass(slots=True)
class Phase:
    """A run of steps. A step may leave work on the GPU for the next, so single ones are not timed."""

    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0
    hits: int = 0
    misses: int = 0
    drafts: int = 0  # of the requests that ended in it


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    """Medians of the rounds, the expert cache's hit rate over them all, and each one's tokens a second.

    The hit rate is None if no lookup was counted. A GPU counts none in a long step, or if it holds every expert.
    """

    tokens_per_second: float
    step_ms: float
    hit_rate: float | None
    rounds: Sequence[float] = ()

    @classmethod
    def of(cls, phases: Sequence[Phase]) -> Self:
        rounds = [phase.tokens / phase.seconds for phase in phases]
        hits, misses = sum(phase.hits for phase in phases), sum(phase.misses for phase in phases)
        return cls(
            tokens_per_second=median(rounds),
            step_ms=median(1000 * phase.seconds / phase.steps for phase in phases),
            hit_rate=hit_rate(hits, misses) if hits or misses else None,
            rounds=rounds,
        )


class Run:
    """A case's requests, timed in phases. Each phase starts when the last one ended, so no work escapes the clock."""

    def __init__(self, engine: Engine, case: Case, seeds: Iterator[int], sampling: Sampling = UNIFORM) -> None:
        self._engine, self._case = engine, case
        self._prefilling = {
            engine.submit(
                random_request(engine, case.prompt, case.answer + 1, next(seeds), sampling, cache_prompt=False)
            )
            for _ in range(case.streams)
        }
        self._uses, self._clock = engine.expert_uses(), time.perf_counter()

    def prefill(self, stepped: Callable[[], object] = lambda: None) -> Phase:
        """Step until every stream has its first token."""
        phase = Phase()
        while self._prefilling:
            self._step(phase)
            stepped()
        return self._ended(replace(phase, tokens=self._case.streams * self._case.prompt))

    def decode(self, tokens: int | None = None) -> Phase:
        """Step until the streams have `tokens` more tokens between them, or else to their end."""
        phase = Phase()
        while self._engine.busy and (tokens is None or phase.tokens < tokens):
            self._step(phase)
        return self._ended(phase)

    def _step(self, phase: Phase) -> None:
        phase.steps += 1
        for update in self._engine.step():
            if update.finish:
                if update.finish.error:
                    raise update.finish.error
                phase.drafts += update.finish.timings.draft_n
            self._prefilling.discard(update.request_id)
            if update.choice:
                phase.tokens += 1

    def _ended(self, phase: Phase) -> Phase:
        now, uses = time.perf_counter(), self._engine.expert_uses()
        phase.seconds, phase.hits, phase.misses = now - self._clock, uses[0] - self._uses[0], uses[1] - self._uses[1]
        self._clock, self._uses = now, uses
        return phase


def random_request(
    engine: Engine, length: int, answer: int, seed: int, sampling: Sampling = UNIFORM, **options: Any
) -> Request:
    """Random tokens, and by default an answer that is uniformly random too."""
    prompt = np.random.default_rng([length, seed]).integers(0, engine.vocabulary, length).tolist()
    return Request(prompt=prompt, max_new=answer, sampling=replace(sampling, seed=seed), ignore_eos=True, **options)


def hit_rate(hits: int, misses: int) -> float:
    """The hit rate of decoding. A GPU that holds every expert counts nothing, which is a rate of 1."""
    return hits / (hits + misses) if misses else 1


def measure(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[Speed, Speed | None]:
    """The speeds of prefill and decode, after a round to warm up. Every request takes a seed of its own."""
    _round(engine, replace(case, prompt=min(case.prompt, WARM_UP)), seeds)
    prefill, decode = zip(*(_round(engine, case, seeds) for _ in range(ROUNDS)), strict=True)
    return Speed.of(prefill), Speed.of(decode) if case.answer else None


def _round(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[Phase, Phase]:
    run = Run(engine, case, seeds)
    return run.prefill(), run.decode()
