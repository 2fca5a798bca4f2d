"""Replicas on Ray: `strata serve` on a head and two workers, and a batch job on a cluster of its own."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from strata import Cluster, Config, Engine, Request, Sampling
from tests.cluster.conftest import node
from tests.cluster.traffic import converse, numbered, outcome
from tests.serve.support import CHAT, PATIENCE_SECONDS, REAL, ROOT, TRAINED, eventually, process, serving, user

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


def test_conversations_reuse_as_much_as_on_one_replica(single, replicated):
    with ThreadPoolExecutor(6) as clients:
        reused = [sum(clients.map(converse, [client] * 6, range(6))) for client in (single, replicated)]
    print(f"Tokens reused by one replica, and by {REPLICAS}: {reused}")
    assert reused[1] >= 0.9 * reused[0] > 0


def test_killed_replicas_change_no_byte(single, replicated):
    calls = [numbered(number, TOKENS) for number in range(REQUESTS)]
    with ThreadPoolExecutor(CLIENTS) as clients:
        expected = [*clients.map(lambda call: outcome(single, *call), calls)]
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

    with ThreadPoolExecutor(CLIENTS) as clients:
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
        assert [*replies] == expected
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


class Slowly:
    """Allows every token, but takes its time, so that an answer lasts long and costs little."""

    def masks(self, drafts):
        time.sleep(0.2)
        return [None]

    def accept(self, token):
        pass


def test_an_answer_leaves_a_drained_node(nodes, tmp_path_factory):
    """Only the two nodes that it adds have the cores for its replica."""
    model, folder = TRAINED, tmp_path_factory.mktemp("n")
    config = Config(device="cpu", threads=8, spec=0, ray_address=nodes.address)
    request = Request(prompt=[5, 6], ignore_eos=True, sampling=Sampling(seed=1, presence_penalty=2), logprobs=2)

    def large_node(name, address):
        return node(folder / name, f"--address={nodes.address}", f"--node-ip-address={address}", "--num-cpus=8")

    with large_node("a", "127.0.0.5"), Cluster(model, config, replicas=1) as cluster:
        import ray

        cluster.load()
        (drained,) = (each["NodeID"] for each in ray.nodes() if each["NodeManagerAddress"] == "127.0.0.5")
        with large_node("b", "127.0.0.6"), closing(cluster.stream(replace(request, constraint=Slowly()))) as updates:
            choices = [next(updates).choice]
            drain = "drain-node", f"--node-id={drained}", "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=x"
            subprocess.run(
                [sys.executable, "-m", "ray.scripts.scripts", *drain, f"--address={nodes.address}"], check=True
            )
            while not cluster.failovers:
                choices.append(next(updates).choice)
            choices += [next(updates).choice for _ in range(3)]
            cluster.close()
    with Engine(model, Config(device="cpu")) as engine:
        assert choices == [*engine.generate(replace(request, max_new=len(choices))).choices]


JOB = """
import json, sys
import numpy as np, psutil, strata

class Even:
    def masks(self, drafts):
        return [np.full(32, 0x55555555, np.int32)]
    def accept(self, token):
        pass

def tokens(engine):
    requests = [
        strata.Request(prompt="def f(" * n, max_new=9 - n, sampling=strata.Sampling(seed=n), constraint=Even())
        for n in range(1, 9)
    ]
    return [completion.token_ids for completion in engine.generate_many(requests)]

config = strata.Config(device="cpu", threads=1)
with strata.Engine(sys.argv[1], config) as engine:
    alone = tokens(engine)
imported = "ray" in sys.modules
with strata.Cluster(sys.argv[1], config, replicas=2) as cluster:
    together = tokens(cluster)
    children = psutil.Process().children(recursive=True)
    sockets = [each for process in (psutil.Process(), *children) for each in process.net_connections()]
    listening = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
    commands = " ".join(word for child in children for word in child.cmdline())
print(json.dumps([alone, together, imported, listening, commands]))
"""


def test_a_batch_job_starts_a_private_cluster():
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", JOB, TRAINED], env=environment, cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    alone, together, imported, listening, commands = json.loads(done.stdout)
    assert together == alone and not any(token % 2 for tokens in alone for token in tokens)
    assert not imported
    assert listening and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert "raylet" in commands and "dashboard.py" not in commands
