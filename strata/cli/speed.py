"""An engine's speed on uniformly random tokens. Greedy text loops, which would flatter the expert cache."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from strata import Engine, Request, Sampling
from strata.numerics import SEGMENT

ROUNDS = 3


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
        return own + (self.streams - 1) * -(-own // SEGMENT) * SEGMENT


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    """Medians of the rounds, and the expert cache's hit rate over them all."""

    tokens_per_second: float
    step_ms: float
    hit_rate: float


@dataclass(slots=True)
class _Stage:
    tokens: int = 0
    steps: int = 0
    seconds: float = 0.0
    hits: int = 0
    misses: int = 0


def random_request(engine: Engine, length: int, answer: int, seed: int, **options: Any) -> Request:
    """Random tokens, and an answer drawn so hot that it is uniformly random too."""
    prompt = np.random.default_rng([length, seed]).integers(0, engine.vocabulary, length).tolist()
    sampling = Sampling(temperature=1e6, seed=seed)
    return Request(prompt=prompt, max_new=answer, sampling=sampling, ignore_eos=True, **options)


def hit_rate(hits: int, misses: int) -> float:
    """A GPU that holds every expert counts neither."""
    return hits / (hits + misses) if misses else 1


def measure(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[Speed, Speed | None]:
    """The speeds of reading and of decoding, after a round to warm up. Every request takes a seed of its own."""
    _, *rounds = (_round(engine, case, seeds) for _ in range(1 + ROUNDS))
    reading, decoding = zip(*rounds, strict=True)
    return _speed(reading), _speed(decoding) if case.answer else None


def _round(engine: Engine, case: Case, seeds: Iterator[int]) -> tuple[_Stage, _Stage]:
    """Reading lasts until every stream has its first token, and decoding from there until all have ended."""
    unread = {
        engine.submit(random_request(engine, case.prompt, case.answer + 1, next(seeds), cache_prompt=False))
        for _ in range(case.streams)
    }
    reading, decoding = _Stage(tokens=case.streams * case.prompt), _Stage()
    for stage in (reading, decoding):
        before, started = engine.expert_uses(), time.perf_counter()
        while unread if stage is reading else engine.busy:
            stage.steps += 1
            for update in engine.step():
                if update.finish and update.finish.error:
                    raise update.finish.error
                unread.discard(update.request_id)
                decoding.tokens += stage is decoding and update.choice is not None
        stage.seconds = time.perf_counter() - started
        stage.hits, stage.misses = (now - then for now, then in zip(engine.expert_uses(), before, strict=True))
    return reading, decoding


def _speed(stages: Sequence[_Stage]) -> Speed:
    return Speed(
        tokens_per_second=median(stage.tokens / stage.seconds for stage in stages),
        step_ms=median(1000 * stage.seconds / stage.steps for stage in stages),
        hit_rate=hit_rate(sum(stage.hits for stage in stages), sum(stage.misses for stage in stages)),
    )
