"""`strata serve --replicas` on a Ray head and two workers."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from strata import Cluster, Config, ConfigError, Engine
from tests.cluster.traffic import converse, numbered, outcome
from tests.serve.support import CHAT, PATIENCE_SECONDS, REAL, TRAINED, eventually, process, serving, user

pytestmark = pytest.mark.ray

REPLICAS, CLIENTS, REQUESTS, KILLS, TOKENS = 3, 16, 300, 10, 8


@pytest.fixture(scope="module")
def single():
    with Engine(TRAINED, Config(device="cpu", threads=1, parallel=CLIENTS)) as engine, serving(engine) as client:
        yield client


@pytest.fixture(scope="module")
def replicated(nodes):
    flags = "--model", TRAINED, "--replicas", REPLICAS, "--ray-address", nodes.address, "--parallel", 8
    with process(*REAL, *flags, patience=3 * PATIENCE_SECONDS) as client:
        yield client
        client.process.send_signal(signal.SIGTERM)
        assert client.process.wait(PATIENCE_SECONDS) == 0
        assert "Traceback" not in client.log()


def ready(client):
    return [replica for replica in client.status()["replicas"] if replica["ready"]]


def test_a_replica_says_why_it_cannot_start(nodes):
    config = Config(device="cpu", threads=1, ram="1KiB", ray_address=nodes.address)
    with pytest.raises(ConfigError, match=r"^Replica 0 cannot start\. 1 KiB of RAM .* raise --ram\.$"):
        Cluster(TRAINED, config, replicas=1).load()


def test_conversations_reuse_as_much_as_on_one_replica(single, replicated):
    with ThreadPoolExecutor(6) as clients:
        reused = [sum(clients.map(converse, [client] * 6, range(6))) for client in (single, replicated)]
    print(f"Tokens reused by one replica, and by {REPLICAS}: {reused}")
    assert reused[1] >= 0.9 * reused[0] > 0


def test_killed_replicas_change_no_byte(single, replicated):
    calls = [numbered(number, TOKENS) for number in range(REQUESTS)]
    turns, killed = threading.Semaphore(0), []

    def call_in_turn(call):
        turns.acquire()
        return outcome(replicated, *call)

    def victim(tokens):
        """The busiest replica, once answers are under way and another replica can take them over."""
        status = replicated.status()
        alive = [replica for replica in status["replicas"] if replica["ready"] and replica["pid"] not in killed]
        if len(alive) > 1 and status["predicted_n"] > tokens:
            return max(alive, key=lambda replica: replica["running"])["pid"]
        return None

    with ThreadPoolExecutor(CLIENTS) as clients, ThreadPoolExecutor(CLIENTS) as undisturbed:
        expected = undisturbed.map(lambda call: outcome(single, *call), calls)  # while replicas restart
        replies = clients.map(call_in_turn, calls)
        try:
            for _ in range(KILLS):
                eventually(lambda: victim(-1), pause=0.2)
                tokens = replicated.status()["predicted_n"] + CLIENTS
                turns.release(REQUESTS // KILLS)
                killed.append(eventually(lambda tokens=tokens: victim(tokens), pause=0.05))
                os.kill(killed[-1], signal.SIGKILL)
        finally:
            turns.release(REQUESTS)
        assert [*replies] == [*expected]
    status = replicated.status()
    print(f"Answers that changed their replica: {status['failovers']}")
    assert status["failovers"] >= KILLS and not status["answers"]["error"]


def test_with_no_replica_left_clients_get_a_503(replicated):
    def refusal():
        for replica in ready(replicated):
            with suppress(ProcessLookupError):
                os.kill(replica["pid"], signal.SIGKILL)
        result = replicated.call(CHAT, {"messages": user("Hi"), "max_tokens": 1}) if not ready(replicated) else None
        return result if result and result.status != 200 else None

    assert eventually(refusal, pause=0.1).refused(503, "No replica is running")
