"""A search for cliffs: step sizes at which one more row costs much more time."""

from statistics import median

from strata.cli.speed import ROUNDS, Case, Run
from strata.ops import ADMISSION_ROWS

STEPS = 4  # in each timed round of decoding
MOST_GROWTH = 0.25


def sizes(engine, most):
    """Both sides of every threshold up to `most` rows. A choice of kernels changes at a bucket or a power of two."""
    edges = {ADMISSION_ROWS, *engine.plan.capacity.buckets, *(1 << power for power in range(most.bit_length()))}
    return sorted({size for edge in edges for size in (edge, edge + 1) if size <= most})


def sweep(engine, probe, answer, seeds):
    """Milliseconds a step, by the number of streams and by the prompt's length."""
    streams, prompts = {}, {}
    for count in sizes(engine, probe.streams):
        run = Run(engine, Case(1, (2 + ROUNDS) * STEPS, count), seeds)
        run.prefill()
        _, *rounds = (run.decode(STEPS * count) for _ in range(1 + ROUNDS))
        run.decode()
        streams[count] = median(1000 * stage.seconds / stage.steps for stage in rounds)
    for length in sizes(engine, probe.tokens):
        prompts[length] = median(1000 * Run(engine, Case(length), seeds).prefill().seconds for _ in range(ROUNDS))
    yield probe, {"streams": streams, "prompts": prompts}


def cliffs(figures):
    """(kind, rows, ms, ms with one more row) wherever that row costs over 25% and over one plain step."""
    times = {kind: {int(size): ms for size, ms in figures[kind].items()} for kind in ("streams", "prompts")}
    plain = times["streams"][1]
    return [
        (kind, size, ms, by_size[size + 1])
        for kind, by_size in times.items()
        for size, ms in by_size.items()
        if by_size.get(size + 1, 0) - ms > max(MOST_GROWTH * ms, plain)
    ]
