"""A prefix that cannot be brought back for lack of memory is read again."""

import pytest

from strata.errors import out_of_ram
from tests.faults.support import fail
from tests.spec.support import SEEDED, ask, assert_plain, audit, chat, noise


@pytest.mark.parametrize(("part", "method"), [("pages", "save"), ("pages", "load"), ("states", "load")])
def test_no_request_fails(engines, monkeypatch, part, method):
    engine, requests = engines(), [ask(noise(9, 1), 4), ask(chat(), 8, SEEDED)]
    engine.generate(ask(chat(), 0))
    failed = fail(monkeypatch, getattr(engine._backend, part), method, out_of_ram())
    assert_plain(engine, requests, between=lambda: audit(engine))
    assert failed
