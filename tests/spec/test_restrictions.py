"""Allowed tokens and constraints, with drafts."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from strata import RequestError, Sampling
from strata.cpu.sampling import log_softmax
from tests.spec.support import (
    END,
    LOOP,
    SEEDED,
    TRAINED,
    ask,
    assert_plain,
    chat,
    counts,
    plain,
    plain_engine,
    said,
    script_drafts,
    together,
    watch_steps,
)


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(1024), tokens), bitorder="little").view(np.int32)


@dataclass
class Rule:
    """A constraint. `after` gives the tokens that may follow an answer, or None for all."""

    after: object
    taken: list = field(default_factory=list)

    def masks(self, drafts):
        masks = []
        for count in range(len(drafts) + 1):
            allowed = self.after([*self.taken, *drafts[:count]])
            masks.append(None if allowed is None else mask_of(allowed))
            if count < len(drafts) and allowed is not None and drafts[count] not in allowed:
                break
        return masks

    def accept(self, token):
        self.taken.append(token)


def test_allowed_tokens_are_named_with_the_logprobs_of_the_whole_vocabulary(engines):
    allowed = [470, 11, 3, END]
    (answer,) = assert_plain(engines(), [ask(LOOP, 8, SEEDED, allowed=allowed, logits=True)])
    assert {*answer.token_ids} <= {*allowed} and counts(answer)[1]
    for choice, logits in zip(answer.choices, answer.logits[-8:], strict=True):
        assert choice.named == tuple((token, log_softmax(logits)[token]) for token in allowed)


@pytest.mark.parametrize("allowed", [(), range(0, 1024, 2)], ids=["alone", "with-allowed"])
def test_a_constraint_sees_the_answer_and_no_draft(engines, allowed):
    def after(answer):
        return None if len(answer) % 3 else [token for token in range(END) if token not in answer]

    ours, theirs = Rule(after), Rule(after)
    got = engines().generate(ask(LOOP, 12, constraint=ours, allowed=allowed))
    assert said(got) == said(plain_engine(TRAINED).generate(ask(LOOP, 12, constraint=theirs, allowed=allowed)))
    assert ours.taken == got.token_ids != plain(ask(LOOP, 12)).token_ids
    assert 0 < counts(got)[1] < counts(got)[0]


def test_a_dead_end_fails_its_request_where_plain_decoding_would(engines, monkeypatch):
    engine, mate = engines(), ask(LOOP, 12)
    script_drafts(engine, monkeypatch, lambda _: plain(mate).token_ids)
    rule = Rule(lambda answer: None if len(answer) < 3 else [])
    failed, spared = together(engine, [replace(mate, constraint=rule), mate])
    assert (failed.finish.reason, failed.choices) == ("error", plain(mate).choices[:3])
    assert "leave no token" in str(failed.finish.error) and said(spared) == said(plain(mate))


@pytest.mark.parametrize(("drafts", "verified"), [([5, END, 5], [5, END]), ([5, 6, 5], [5, 6]), ([5, 5, 5], [5, 5, 5])])
def test_whether_a_draft_is_verified_does_not_depend_on_it(engines, monkeypatch, drafts, verified):
    """Nothing may follow the end token, and 6 is forbidden. Leaving either out would bias rejection sampling."""
    engine = engines(spec_accept="reject", spec_fixed=False, spec_min_p=0.0)
    script_drafts(engine, monkeypatch, lambda _: [5, *drafts])
    steps = watch_steps(engine, monkeypatch)
    rule = Rule(lambda answer: [] if END in answer else [5, END] if answer else [5])
    answer = engine.generate(ask(LOOP, 5, SEEDED, constraint=rule))
    assert [row.draft for row in next(span for (span,) in steps if span.drafts).sampling[:-1]] == verified
    assert {*answer.token_ids} <= {5, END}


def refuse(*_):
    raise RequestError("The grammar is too deep.")


@pytest.mark.parametrize(
    ("method", "fault", "message"),
    [
        ("masks", refuse, "too deep"),
        ("accept", refuse, "too deep"),
        ("masks", lambda _: [np.ones(3, np.int32)], "a mask of 3 int32, not 32 int32"),
        ("masks", lambda _: [np.ones(32, np.int64)], "a mask of 32 int64, not 32 int32"),
        ("masks", lambda _: [mask_of([5])], "leave no token"),  # which the bias bans
        ("masks", lambda _: [], "leave no token"),
    ],
)
def test_a_constraints_fault_fails_its_request_alone(engines, method, fault, message):
    rule, mate = Rule(lambda _: None), ask(chat(), 2)
    setattr(rule, method, fault)
    failed, spared = together(engines(), [ask(LOOP, 2, Sampling(logit_bias={5: -100}), constraint=rule), mate])
    assert isinstance(failed.finish.error, RequestError) and message in str(failed.finish.error)
    assert said(spared) == said(plain(mate))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"allowed": [1, 1024]}, r"allowed tokens has the token id 1024 \(at index 1\)"),
        ({"allowed": ["a"]}, "allowed tokens has the token id 'a'"),
        ({"allowed": [5], "sampling": Sampling(logit_bias={5: -100})}, "bans every allowed token"),
    ],
)
def test_a_bad_list_of_allowed_tokens(changes, message):
    with pytest.raises(RequestError, match=message):
        plain_engine(TRAINED).submit(ask(LOOP, **changes))
