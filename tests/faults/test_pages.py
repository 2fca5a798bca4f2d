"""When the KV cache runs out, requests are pre-empted, and resume as if nothing had happened."""

from unittest import mock

import pytest

from tests.faults.support import every_model
from tests.spec.support import PENALISED, SEEDED, ask, assert_plain, audit, counts, noise


@every_model
@pytest.mark.parametrize("spec", [0, 4])
@pytest.mark.parametrize("prompt_cache", ["auto", 0])
def test_requests_outgrow_the_pages(engines, monkeypatch, model, spec, prompt_cache):
    """Each of three fits one of the three pages at first, and needs a second in the middle of its answer."""
    engine = engines(model, max_context=192, spec=spec, prompt_cache=prompt_cache, suffix_draft=1)
    requests = [
        ask(noise(length, length), 10, sampling, ignore_eos=True, allowed=range(20))
        for length, sampling in ((58, SEEDED), (59, PENALISED), (57, SEEDED))
    ]
    monkeypatch.setattr(engine._allocator, "preempt", preempt := mock.Mock(wraps=engine._allocator.preempt))
    answers = assert_plain(engine, requests, model, between=lambda: audit(engine))
    assert preempt.call_count >= 2 and any(counts(answer)[0] for answer in answers) == bool(spec)
