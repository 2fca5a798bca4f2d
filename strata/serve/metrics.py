"""What the server counts, as a line of the log, as JSON for the page and as text for Prometheus."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from strata.cluster.engine import Cluster, ReplicaStatus
from strata.engine.engine import Engine
from strata.engine.requests import Finish, FinishReason
from strata.serve.encoding import Json

_SUMMED = "cache_n", "prompt_n", "prompt_ms", "predicted_ms", "draft_n", "draft_n_accepted", "draft_rounds"
_REPLICA_GAUGES = {
    "ready": "1 if the replica takes requests",
    "running": "Answers that are running on the replica",
    "waiting": "Answers that are waiting on the replica",
}


@dataclass(slots=True)
class Totals:
    """Since the start. `predicted` grows with each token, and the others as answers end."""

    predicted: int = 0
    timings: Counter[str] = field(default_factory=Counter)  # the sum of each field in _SUMMED
    accepted_by_position: Counter[str] = field(default_factory=Counter)
    endings: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(FinishReason), 0))

    def add(self, finish: Finish) -> None:
        self.timings.update({name: getattr(finish.timings, name) for name in _SUMMED})
        for position, count in enumerate(finish.timings.accepted_by_position):
            self.accepted_by_position[str(position)] += count
        self.endings[finish.reason] += 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Gauges:
    """The engine between two steps. `experts` is [layers, experts], true where cached, or empty if it is withheld."""

    running: int = 0
    waiting: int = 0
    pages: int
    free_pages: int
    hits: int = 0
    misses: int = 0
    cached_experts: int = 0
    experts: NDArray[np.bool_] = field(default_factory=lambda: np.zeros((0, 0), np.bool_))
    replicas: Sequence[ReplicaStatus] = ()
    failovers: int = 0

    @classmethod
    def read(cls, engine: Engine, *, with_map: bool) -> "Gauges":
        (hits, misses), experts = engine.expert_uses(), engine.expert_map()
        replicas, failovers = (engine.replicas, engine.failovers) if isinstance(engine, Cluster) else ([], 0)
        return cls(
            running=engine.running,
            waiting=engine.waiting,
            pages=engine.plan.capacity.pages,
            free_pages=engine.free_pages,
            hits=hits,
            misses=misses,
            cached_experts=int(experts.sum()),
            experts=experts if with_map else experts[:0, :0],
            replicas=replicas,
            failovers=failovers,
        )

    def recounted(self, engine: Engine) -> "Gauges":
        """This reading with the present counts of requests and pages, which any thread may read during a step."""
        return replace(self, running=engine.running, waiting=engine.waiting, free_pages=engine.free_pages)


def summary(finish: Finish) -> str:
    timings = finish.timings
    parts = [
        f"prompt {timings.cache_n} reused + {timings.prompt_n} read{_rate(timings.prompt_per_second)}",
        f"answer {timings.predicted_n}{_rate(timings.predicted_per_second)}",
        *([f"drafts {timings.draft_n_accepted} of {timings.draft_n} accepted"] if timings.draft_n else []),
        f"seed {finish.seed}",
        f"error: {finish.error}" if finish.error else finish.reason,
    ]
    return " | ".join(parts)


def _rate(per_second: float | None) -> str:
    return f", {per_second:.1f}/s" if per_second else ""


def status(totals: Totals, gauges: Gauges) -> Json:
    layers, experts = gauges.experts.shape
    return {
        "running": gauges.running,
        "waiting": gauges.waiting,
        "pages": gauges.pages,
        "free_pages": gauges.free_pages,
        "answers": totals.endings,
        "predicted_n": totals.predicted,
        **{name: totals.timings[name] for name in ("cache_n", "prompt_n", "draft_n", "draft_n_accepted")},
        "experts": {
            "layers": layers,
            "per_layer": experts,
            "cached": base64.b64encode(np.packbits(gauges.experts).tobytes()).decode(),
            "hits": gauges.hits,
            "misses": gauges.misses,
        },
        "replicas": [replica._asdict() for replica in gauges.replicas],
        "failovers": gauges.failovers,
    }


def prometheus(totals: Totals, gauges: Gauges) -> str:
    """Under llama-server's names where it has the same figure, so that its dashboards work."""
    sums = totals.timings
    figures: dict[str, tuple[str, float | dict[str, int]]] = {
        "llamacpp:prompt_tokens_total": ("Prompt tokens computed", sums["prompt_n"]),
        "llamacpp:prompt_seconds_total": ("Time spent on prompts", sums["prompt_ms"] / 1000),
        "llamacpp:tokens_predicted_total": ("Tokens generated", totals.predicted),
        "llamacpp:tokens_predicted_seconds_total": ("Time spent on answers", sums["predicted_ms"] / 1000),
        "llamacpp:requests_processing": ("Answers that are running", gauges.running),
        "llamacpp:requests_deferred": ("Answers that are waiting", gauges.waiting),
        "llamacpp:kv_cache_usage_ratio": ("Share of the KV pool in use", 1 - gauges.free_pages / gauges.pages),
        "llamacpp:spec_decode_num_draft_tokens_total": ("Drafts verified", sums["draft_n"]),
        "llamacpp:spec_decode_num_accepted_tokens_total": ("Drafts accepted", sums["draft_n_accepted"]),
        "llamacpp:spec_decode_num_drafts_total": ("Rounds that verified drafts", sums["draft_rounds"]),
        "llamacpp:spec_decode_num_accepted_tokens_per_pos_total": (
            "Drafts accepted, by their place in the window",
            _labelled("position", totals.accepted_by_position),
        ),
        "strata:answers_total": ("Answers by how they ended", _labelled("reason", totals.endings)),
        "strata:prompt_tokens_cached_total": ("Prompt tokens reused", sums["cache_n"]),
        "strata:expert_hits_total": ("Uses of a cached expert", gauges.hits),
        "strata:expert_misses_total": ("Uses of an expert that was not cached", gauges.misses),
        "strata:experts_cached": ("Experts in the cache", gauges.cached_experts),
    }
    if gauges.replicas:
        figures["strata:failovers_total"] = "Times that an unfinished answer lost its replica", gauges.failovers
        for key, meaning in _REPLICA_GAUGES.items():
            values = {str(number): int(getattr(replica, key)) for number, replica in enumerate(gauges.replicas)}
            figures[f"strata:replica_{key}"] = meaning, _labelled("replica", values)
    lines = []
    for name, (meaning, value) in figures.items():
        lines += [f"# HELP {name} {meaning}.", f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}"]
        if isinstance(value, dict):
            lines += [f"{name}{{{label}}} {count}" for label, count in value.items()]
        else:
            lines.append(f"{name} {value}")
    return "\n".join(lines) + "\n"


def _labelled(label: str, counts: dict[str, int]) -> dict[str, int]:
    counts = dict(counts)  # the engine's thread may add a key meanwhile
    return {f'{label}="{key}"': count for key, count in counts.items()}
