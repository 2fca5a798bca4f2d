"""What a `Cluster` and its replicas send each other. Both run the same version of Strata, so it travels as pickles."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.cache.disk import Identity
from strata.config import Config
from strata.engine.requests import Request, Update
from strata.errors import StrataError
from strata.ops import Choice
from strata.text.guide import GuideRecipe


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplicaSpec:
    """How to start a replica. Relative paths start from `folder`, if its machine has that."""

    model: str | Path
    config: Config
    folder: Path
    version: str | None  # of Strata
    identity: Identity
    report_seconds: float  # between two reports, unless one has a first or a last token
    scores_prompts: bool  # whether it sends a `ScoredUpdate` in place of logits


class Task(NamedTuple):
    """A request for a replica. Its constraint travels apart, as a recipe or a pickle of its first state."""

    id: int
    request: Request
    constraint: GuideRecipe | bytes | None


class Submit(NamedTuple):
    group: int
    tasks: Sequence[Task]


class Cancel(NamedTuple):
    id: int


class Sleep:
    """Give the VRAM back until the next request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredUpdate(Update):
    """In place of rows of logits, of up to a megabyte each, it has the log-probabilities of the prompt's tokens."""

    scores: Sequence[Choice]


class Hello(NamedTuple):
    """A session's first message, unless the replica failed to start: then that is a `StrataError`."""

    session: str
    process: str  # an id that no other start of a replica has
    host: str
    pid: int
    device: str


class Experts(NamedTuple):
    hits: int
    misses: int
    cached: NDArray[np.bool_]


class Report(NamedTuple):
    """Every later message: the updates of whole steps, and the engine's state after them."""

    updates: Sequence[Update]
    running: int
    free_pages: int
    experts: Experts | None  # now and then, since reading them waits for the GPU
    warnings: Sequence[str]  # since the last report


Greeting = Hello | StrataError
