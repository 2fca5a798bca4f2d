"""Where requests and replicas go."""

import pytest

from strata import Config, ConfigError
from strata.cluster.placement import Node, Share, share_out
from strata.cluster.routing import Usage, block_hashes, choose

SYSTEM = [*range(100)]


def send(replicas, tokens, *, ends=False, salt=""):
    blocks = block_hashes(salt, tokens)
    chosen = choose(replicas, blocks, parallel=2)
    replicas[chosen].start(0, blocks)
    if ends:
        replicas[chosen].end(0, blocks)
    return chosen


@pytest.fixture
def replicas():
    return {name: Usage() for name in "abc"}


def test_a_conversation_stays_with_its_replica_until_that_is_overloaded(replicas):
    chat = SYSTEM + [7] * 40
    assert send(replicas, chat, ends=True) == send(replicas, [1] * 50) == "a"
    assert send(replicas, chat + [8] * 40, ends=True) == "a"
    assert send(replicas, chat + [8] * 40, ends=True, salt="another key") == "b"
    replicas["a"].start(0, [])
    assert send(replicas, chat + [8] * 80) != "a"


def test_a_short_system_prompt_is_computed_again_and_a_long_one_is_shared(replicas):
    assert [send(replicas, SYSTEM + [user] * 20) for user in range(3)] == ["a", "b", "c"]
    assert [send(replicas, [5] * 2000 + [user] * 20) for user in range(3)] == ["a", "a", "b"]


def test_the_oldest_prefix_is_forgotten_from_its_end(monkeypatch):
    monkeypatch.setattr("strata.cluster.routing._REMEMBERED_BLOCKS", 10)
    usage, old, new = Usage(), block_hashes("", SYSTEM), block_hashes("x", SYSTEM)
    usage.remember(old)
    usage.remember(new)
    assert (usage.match(old), usage.match(new)) == (4, 6)


@pytest.mark.parametrize(
    ("settings", "count", "nodes", "share", "threads"),
    [
        ({}, 4, [(16, 0)], (4, 0), 4),
        ({}, 3, [(0, 0), (4, 0), (4, 0)], (2, 0), 2),
        ({}, 3, [(2, 0)], (0, 0), 1),
        ({"threads": 2}, 2, [(16, 0)], (2, 0), 2),
        ({"device": "cpu"}, 2, [(16, 1)], (8, 0), 8),
        ({}, 3, [(16, 2), (6, 1)], (6, 1), None),
        ({"devices": "cuda:0,cuda:1"}, 2, [(16, 4)], (8, 2), None),
    ],
)
def test_shares(settings, count, nodes, share, threads):
    given, config = share_out(Config(**settings), count, [Node(*node, ram=1) for node in nodes])
    assert (given, config.threads) == (Share(*share), threads)


@pytest.mark.parametrize(("settings", "gpus"), [({}, 1), ({"device": "cuda"}, 0), ({"devices": "cuda:0,cuda:1"}, 3)])
def test_too_few_gpus_are_refused(settings, gpus):
    with pytest.raises(ConfigError, match="--replicas is 2, but the cluster's GPUs suffice for"):
        share_out(Config(**settings), 2, [Node(8, gpus, 1)])
