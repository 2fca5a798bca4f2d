"""The replicas of one machine keep to different cores."""

import os
import secrets

import pytest

from strata.cluster import cores


@pytest.fixture
def affinities(monkeypatch, tmp_path):
    """By thread, on a machine of four cores with two hardware threads each."""
    for cpu in range(8):
        (tmp_path / str(cpu)).write_text(f"{cpu % 4},{cpu % 4 + 4}")
    monkeypatch.setattr(cores, "_SIBLINGS", str(tmp_path / "{}"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    given = {}
    monkeypatch.setattr(os, "sched_setaffinity", given.__setitem__)
    return given


def test_replicas_get_whole_cores_and_a_lost_one_leaves_its_own_to_the_next(affinities):
    name = secrets.token_hex(8)
    with cores.claim_cores(name, 2, threads=2) as first:
        assert affinities[os.getpid()] == [0, 4, 1, 5]
        with cores.claim_cores(name, 2, threads=2):
            assert affinities[os.getpid()] == [2, 6, 3, 7]
            assert cores.claim_cores(name, 2, threads=2) is None
            first.close()
            with cores.claim_cores(name, 2, threads=2):
                assert affinities[os.getpid()] == [0, 4, 1, 5]


def test_replicas_with_more_threads_than_their_part_share_all_cores(affinities):
    assert cores.claim_cores(secrets.token_hex(8), 2, threads=5) is None
    assert not affinities
