"""Stages in the test's own process, which start at once and keep time by counting rows."""

import pickle
from dataclasses import dataclass

from strata.engine.stage import StageServer
from strata.errors import StageLostError


@dataclass
class Reply:
    cluster: "Cluster"
    ready: float
    value: object = None
    error: Exception | None = None

    def wait(self, seconds):
        return self.ready <= self.cluster.now

    def result(self):
        self.cluster.now = max(self.cluster.now, self.ready)
        if self.error:
            raise self.error
        return self.value


class Host:
    """Does a call when it is submitted, and works out when a process of its own would have finished it."""

    def __init__(self, cluster):
        self.cluster, self.server, self.alive = cluster, StageServer(), True
        self.free_at = self.busy = 0
        self.calls = []

    @property
    def backend(self):
        return self.server._backend

    def submit(self, method, *args):
        inputs = [arg for arg in args if isinstance(arg, Reply)]
        cost = self.cluster.cost(method, args)
        self.free_at = max(self.free_at, self.cluster.now, *(reply.ready for reply in inputs)) + cost
        self.busy += cost
        self.calls.append(method.__name__)
        reply = Reply(self.cluster, self.free_at, error=next((reply.error for reply in inputs if reply.error), None))
        if not self.alive:
            reply.error = StageLostError("It was killed.")
        if not reply.error:
            given = pickle.loads(pickle.dumps([arg.value if isinstance(arg, Reply) else arg for arg in args]))
            try:
                reply.value = pickle.loads(pickle.dumps(method(self.server, *given)))
            except Exception as error:
                reply.error = error
            if method is StageServer.start_loading:
                self.server._load.exception()  # one at a time, since each catches the whole process's warnings
        return reply

    def close(self):
        self.alive = False
        self.server._thread.shutdown()


class Cluster:
    """Stands in for ProcessHost. A step costs each stage one tick for itself and one for each row."""

    def __init__(self, patch):
        self.now, self.hosts = 0, []
        patch.setattr("strata.engine.hosts.ProcessHost", self.start)

    def start(self):
        self.hosts = [host for host in self.hosts if host.alive] + [Host(self)]
        return self.hosts[-1]

    def cost(self, method, args):
        if method in (StageServer.carry, StageServer.finish):
            return 1 + sum(len(span.tokens) for span in args[0])
        return args[1] / 8 if method is StageServer.draft else 0
