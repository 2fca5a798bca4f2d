"""A tiny request behind each kind of heavy one, through the server, with the small trained model on the CPU.

`steps` is the most that it waited: the step that was running when it came, and any later one that it had no part in.
`ms` is the median time of its answer, `worst_ms` the longest, and `health_ms` the longest of /health meanwhile.
"""

import select
import sys
import time
from contextlib import ExitStack, closing

import pytest

from strata import Config, Engine
from strata.cli.serve import SWITCH_SECONDS
from tests.serve.heavy import heavy_requests
from tests.serve.support import CHAT, TRAINED, asking, eventually, finish, serving

TINY = asking(CHAT, "Hi") | {"max_tokens": 2, "ignore_eos": True, "seed": 424242, "cache_prompt": False}
MOST_STEPS = 2
HEAVY = heavy_requests()


@pytest.fixture(scope="module")
def watched():
    """A client, and a list of how many steps each tiny request has waited."""
    waits, tiny, interval = [], set(), sys.getswitchinterval()
    with Engine(TRAINED, Config(device="cpu", threads=1, prefill=256)) as engine:
        submit_group, next_step = engine.submit_group, engine._scheduler.next_step

        def submitting(requests):
            busy, ids = engine.busy, submit_group(requests)
            if requests[0].sampling.seed == TINY["seed"]:
                tiny.update(ids)
                waits.append(int(busy))
            return ids

        def stepping():
            step = next_step()
            if tiny & {*engine._sequences} - {seq.id for seq in step}:
                waits[-1] += 1
            return step

        engine.submit_group, engine._scheduler.next_step = submitting, stepping
        sys.setswitchinterval(SWITCH_SECONDS)
        with serving(engine) as client:
            client.json(CHAT, TINY)
            yield client, waits
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", ["nothing", *HEAVY])
def test_a_tiny_request_behind(benchmark, report, watched, name):
    (client, waits), health = watched, []
    heavy, connections = HEAVY.get(name), []
    waits.clear()
    with ExitStack() as stack:

        def load():
            """Send the heavy request, again if it has been answered, and watch /health while it sets in."""
            if heavy and len(select.select([sent.sock for sent in connections], [], [], 0)[0]) == len(connections):
                assert all(finish(sent).status in heavy.statuses for sent in connections)
                connections[:] = [stack.enter_context(closing(sent)) for sent in heavy.send(client)]
            for _ in range(10):
                started = time.perf_counter()
                client.json("/health")
                health.append(time.perf_counter() - started)
                time.sleep(0.01)

        benchmark.pedantic(lambda: client.json(CHAT, TINY), setup=load, rounds=10)
    eventually(lambda: not any(client.status()[key] for key in ("running", "waiting")))
    assert waits and max(waits) <= MOST_STEPS
    report(
        steps=lambda _: max(waits),
        ms=lambda seconds: 1000 * seconds,
        worst_ms=lambda _: 1000 * benchmark.stats["max"],
        health_ms=lambda _: 1000 * max(health),
    )
