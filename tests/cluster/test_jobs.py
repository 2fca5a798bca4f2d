"""`strata.Cluster` from Python: on a Ray head and two workers, and on a cluster of its own."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from strata import Cluster, Config, Engine, Request, Sampling
from tests.serve.support import ROOT, TRAINED, eventually

pytestmark = pytest.mark.ray


class Slowly:
    """Allows every token, but takes its time, so that an answer lasts long and costs little."""

    def masks(self, drafts):
        time.sleep(0.2)
        return [None]

    def accept(self, token):
        pass


def test_an_answer_leaves_a_drained_node(nodes):
    config = Config(device="cpu", threads=1, spec=0, ray_address=nodes.address)
    request = Request(prompt=[5, 6], ignore_eos=True, sampling=Sampling(seed=1, presence_penalty=2), logprobs=2)
    with Cluster(TRAINED, config, replicas=1) as cluster:
        import ray

        with closing(cluster.stream(replace(request, constraint=Slowly()))) as updates:
            choices = [next(updates).choice]
            worker = worker_of(nodes, cluster.replicas[0].pid)
            (drained,) = (each["NodeID"] for each in alive_nodes(ray) if each["NodeManagerAddress"] == worker)
            drain = "drain-node", f"--node-id={drained}", "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=x"
            try:
                subprocess.run(
                    [sys.executable, "-m", "ray.scripts.scripts", *drain, f"--address={nodes.address}"], check=True
                )
                while not cluster.failovers:
                    choices.append(next(updates).choice)
                choices += [next(updates).choice for _ in range(3)]
            finally:
                nodes.stop(worker)
                nodes.start_workers()
    with Engine(TRAINED, Config(device="cpu")) as engine:
        assert choices == [*engine.generate(replace(request, max_new=len(choices))).choices]
    eventually(lambda: drained not in [each["NodeID"] for each in alive_nodes(ray)], pause=0.1)


def worker_of(nodes, pid):
    flags = {flag for parent in psutil.Process(pid).parents() for flag in parent.cmdline()}
    return next(worker for worker in nodes.workers if f"--node-ip-address={worker}" in flags)


def alive_nodes(ray):
    return [each for each in ray.nodes() if each["Alive"]]


JOB = """
import json, os, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil, strata
from strata.cpu.workers import available_cores
from tests.serve.support import eventually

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

with strata.Engine(sys.argv[1], strata.Config(device="cpu", threads=1)) as engine:
    alone = tokens(engine)
imported = "ray" in sys.modules
config = strata.Config(device="cpu", threads=1, prompt_cache_dir=sys.argv[2], prompt_cache_disk=1)
log = []
with ThreadPoolExecutor() as threads:  # Ray has to outlive the thread that starts it
    made = threads.submit(strata.Cluster, sys.argv[1], config, replicas=2, log=log.append)
with made.result() as cluster:
    together = tokens(cluster)
    eventually(lambda: "The prefix cache cannot be written" in "".join(log))
    first, second = (os.sched_getaffinity(replica.pid) for replica in cluster.replicas)
    assert first.isdisjoint(second) or available_cores() == 1
    children = psutil.Process().children(recursive=True)
    assert os.getpgrp() not in [os.getpgid(child.pid) for child in children]  # or `kill %1` would end Ray first
    sockets = [each for process in (psutil.Process(), *children) for each in process.net_connections()]
    listening = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
    commands = " ".join(word for child in children for word in child.cmdline())
    assert os.environ["RAY_AUTH_TOKEN"] not in commands  # which every user can read
    os.kill(cluster.replicas[0].pid, 15)  # Ray would report this on the standard output
    eventually(lambda: not cluster.replicas[0].ready)
    assert "Replica 0 is lost. Its process has ended, or cannot be reached." in log, log
    assert tokens(cluster) == together
print(json.dumps([alone, together, imported, listening, commands, [child.pid for child in children]]))
"""


def test_a_batch_job_starts_a_private_cluster(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", JOB, TRAINED, tmp_path], env=environment, cwd=ROOT, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    alone, together, imported, listening, commands, children = json.loads(done.stdout)
    assert together == alone and not any(token % 2 for tokens in alone for token in tokens)
    assert not imported
    assert listening and set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert "raylet" in commands and "dashboard.py" not in commands and "monitor.py" not in commands
    assert "--runtime_env_agent_port=0" not in commands  # the node would wait for it, and only so long
    eventually(lambda: alive_processes().isdisjoint(children))


def alive_processes():
    """An orphan that has ended stays a zombie in a container with no init."""
    return {each.pid for each in psutil.process_iter(["status"]) if each.info["status"] != psutil.STATUS_ZOMBIE}
