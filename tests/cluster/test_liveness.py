"""/health's look-up of machines, with a stand-in for Ray's head."""

import asyncio
import threading

from strata.cluster import nodes


def test_a_silent_head_is_asked_once_and_counts_as_lost_until_it_answers(monkeypatch):
    back, asked = threading.Event(), []
    monkeypatch.setattr(nodes, "_all_alive", lambda addresses: asked.append(addresses) or back.wait())
    liveness = nodes.Liveness()

    monkeypatch.setattr(nodes, "_HEAD_SECONDS", 0.01)
    assert [asyncio.run(liveness.all_alive(["a"])) for _ in range(3)] == [False] * 3

    monkeypatch.setattr(nodes, "_HEAD_SECONDS", 60)
    back.set()
    assert asyncio.run(liveness.all_alive(["a"])) and len(asked) <= 2


def test_a_failing_head_counts_as_lost(monkeypatch):
    monkeypatch.setattr(nodes, "_all_alive", lambda addresses: 1 / 0)
    assert asyncio.run(nodes.Liveness().all_alive(["a"])) is False
