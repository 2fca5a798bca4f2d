"""Replicas on threads of this process, in place of Ray's, whose connections a test can cut between any two steps."""

import asyncio
import time
from contextlib import aclosing, contextmanager

import pytest

from strata import Cluster
from strata.cluster import engine, fleet, replica


class FragileReplica(replica.Replica):
    """While it has a set in `cuts`, it ends its session after each step that gets an answer further than before.

    A prompt's logits come again from the start, so they count only once.
    """

    cuts = None

    def _relay(self, updates):
        tasks = {update.request_id: self._running.get(update.request_id) for update in updates}
        super()._relay(updates)
        if self.cuts is None or any(update.finish for update in updates):
            return
        ids = {running.task.id for running in tasks.values() if running}
        if ids - self.cuts or (ids and any(update.choice for update in updates)):
            self.cuts |= ids
            session = self._served
            while session._reports and not session.ended:
                time.sleep(0.001)
            session.end()
            self._drop_unwanted()


class Endpoint:
    def __init__(self, spec):
        self.spec, self.replica = spec, FragileReplica(spec)
        self.away = self.silent = False

    async def reports(self):
        while self.away or self.silent:
            await asyncio.sleep(0.005)
        async with aclosing(self.replica.reports()) as reports:
            async for report in reports:
                if not self.silent:
                    yield report

    async def order(self, session_id, orders):
        while self.silent:
            await asyncio.sleep(0.005)
        return await self.replica.order(session_id, orders)

    def leave(self):
        self.away = True
        self.replica.end_session()


class Deployment:
    def __init__(self, spec, count):
        self.endpoints = [Endpoint(spec) for _ in range(count)]

    def check(self):
        pass

    def close(self):
        for endpoint in self.endpoints:
            endpoint.replica.close()


@contextmanager
def cluster_in_process(model, config, replicas=2, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_deploy", Deployment)
        patch.setattr(engine, "connect", lambda address: None)
        patch.setattr(engine, "require_ray", lambda flag: None)
        patch.setattr(fleet, "_RETRY_SECONDS", 0)
        with Cluster(model, config, replicas=replicas, **options) as cluster:
            yield cluster


def endpoints(cluster):
    cluster.load()
    return cluster._deployment.endpoints


@contextmanager
def fragile(cluster):
    """Every answer loses its replica after every step."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "MAX_LOSSES", 100)
        cuts = set()
        for endpoint in endpoints(cluster):
            patch.setattr(endpoint.replica, "cuts", cuts)
        yield
