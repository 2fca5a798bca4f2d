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
    """`streams` requests at once, each reading `prompt` tokens and then decoding `answer` more."""

    prompt: int
    answer: int = 0
    streams: int = 1

    @property
    def context(self) -> int:
        """What it needs to run with no request waiting. Streams share no page."""
        own = self.prompt + self.answer + 1  # reading the prompt yields a token too
        return own + (self.streams - 1) * -(-own // PAGE_TOKENS) * PAGE_TOKENS


@dataclass(slots=True)
class Stage:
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
    def of(cls, stages: Sequence[Stage]) -> Self:
        rounds = [stage.tokens / stage.seconds for stage in stages]
        hits, misses = sum(stage.hits for stage in stages), sum(stage.misses for stage in stages)
        return cls(
            tokens_per_second=median(rounds),
            step_ms=median(1000 * stage.seconds / stage.steps for stage in stages),
            hit_rate=hit_rate(hits, misses) if hits or misses else None,
            rounds=rounds,
        )


class Run:
    """A case's requests, timed in stages. Each stage starts when the last one ended, so no work escapes the clock."""

    def __init__(self, engine: Engine, case: Case, seeds: Iterator[int], sampling: Sampling = UNIFORM) -> None:
        self._engine, self._case = engine, case
        self._unread = {
            engine.submit(
                random_request(engine, case.prompt, case.answer + 1, next(seeds), sampling, cache_prompt=False)
            )
            for _ in range(case.streams)
        }
        self._uses, self._clock = engine.expert_uses(), time.perf_counter()

    def read(self, stepped: Callable[[], object] = lambda: None) -> Stage:
        """Until every stream has its first token."""
        stage = Stage()
        while self._unread:
            self._step(stage)
            stepped()
        return self._ended(replace(stage, tokens=self._case.streams * self._case.prompt))

    def decode(self, tokens: int | None = None) -> Stage:
        """So many more tokens in all, or the rest of the answers."""
        stage = Stage()
        while self._engine.busy and (tokens is None or stage.tokens < tokens):
            self._step(stage)
        return self._ended(stage)

    def _step(self, stage: Stage) -> None:
        stage.steps += 1
        for update in self._engine.step():
            if update.finish:
                if update.finish.error:
                    raise update.finish.error
                stage.drafts += update.finish.timings.draft_n
            self._unread.discard(update.request_id)
            stage.tokens += update.choice is not None

    def _ended(self, stage: Stage) -> Stage:
        now, uses = time.perf_counter(), self._engine.expert_uses()
        stage.seconds, stage.hits, stage.misses = now - self._clock, uses[0] - self._uses[0], uses[1] - self._uses[1]
        self._clock, self._uses = now, uses
        return stage


def random_request(
    engine: Engine, length: int, answer: int, seed: int, sampling: Sampling = UNIFORM, **options: Any
) -> Request:
    """Random tokens, and by default an answer that is uniformly random too."""
    prompt = np.random.default_rng([length, seed]).integers(0, engine.vocabulary, length).tolist()
    return Request(prompt=prompt, max_new=answer, sampling=replace(sampling, seed=seed), ignore_eos=True, **options)


def hit_rate(hits: int, misses: int) -> float:
    """For decoding, where only a GPU that holds every expert counts neither."""
    return hits / (hits + misses) if misses else 1


def measure(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[Speed, Speed | None]:
    """The speeds of reading and of decoding, after a round to warm up. Every request takes a seed of its own."""
    _round(engine, replace(case, prompt=min(case.prompt, WARM_UP)), seeds)
    reading, decoding = zip(*(_round(engine, case, seeds) for _ in range(ROUNDS)), strict=True)
    return Speed.of(reading), Speed.of(decoding) if case.answer else None


def _round(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[Stage, Stage]:
    run = Run(engine, case, seeds)
    return run.read(), run.decode()
