"""The draft heads against torch, transformers and llama.cpp. An exact verifier would hide any fault of theirs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from strata import Config, Engine, numerics
from strata.cpu.ops import CpuOps
from strata.layers.mtp import MtpHead
from strata.ops import SamplingParams, Span
from tests.spec.support import (
    CONTEXT,
    GREEDY,
    LOOP,
    SEEDED,
    TRAINED,
    ask,
    assert_plain,
    chat,
    code,
    counts,
    noise,
    together,
    watch_drafts,
)
from tests.test_families import FIXTURES, HYBRIDS

REFERENCE = np.load(TRAINED.with_name("reference.npz"))


def draft_logits(patch, model, tokens, lengths, chain=3, **config):
    """[lengths, chain, vocabulary], for greedy chains after each tokens[:length]."""
    rows, score, tokens, read = [], CpuOps.score, tokens.tolist(), 0
    patch.setattr(CpuOps, "score", lambda *arguments: rows.append(score(*arguments)) or rows[-1])
    with Engine(model, Config(device="cpu", kv="int16", max_context=CONTEXT, threads=1, **config)) as engine:
        backend, pages = engine._loaded(), np.arange(engine.plan.capacity.pages, dtype=np.int32)
        for last in lengths - 1:
            if last:
                backend.launch([Span(tokens[read:last], read, pages, before=tokens[:read][-7:])])
            backend.draft([Span([tokens[last]], read := int(last), pages, [SamplingParams()])], chain)
    return np.reshape(rows, (len(lengths), chain, -1))


def trained_logits(patch, chain):
    return draft_logits(patch, TRAINED, REFERENCE["tokens"], REFERENCE["prefixes"], chain)


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_converted_head_matches_transformers(monkeypatch, family):
    folder, want = FIXTURES / family, np.load(FIXTURES / family / "drafts.npz")
    got = draft_logits(monkeypatch, folder / "model.gguf", want["tokens"], want["lengths"], mtp=folder / "mtp.gguf")
    assert want["logits"].std() > 1
    assert np.abs(got - want["logits"]).max() < 0.01
    assert (got.argmax(-1) == want["drafts"]).all()


def test_the_trained_head_matches_torch(monkeypatch):
    assert np.abs(trained_logits(monkeypatch, 3) - REFERENCE["drafts"]).max() < 0.01


def test_the_trained_head_matches_llama_cpp_but_for_its_norm(monkeypatch):
    def with_a_norm_for_each_stream(self, reader, read_block, streams, read=MtpHead.__init__):
        read(self, reader, read_block, streams)
        self.hidden_norm = partial(self.hidden_norm, parts=streams)

    monkeypatch.setattr(MtpHead, "__init__", with_a_norm_for_each_stream)
    got = trained_logits(monkeypatch, 1)[:, 0]
    assert np.abs(got - REFERENCE["llama_float_drafts"]).max() < 0.01 < np.abs(got - REFERENCE["drafts"][:, 0]).max()


def test_a_reduced_vocabulary_keeps_its_logits(monkeypatch):
    monkeypatch.setattr("strata.text.draft_vocabulary.COMMON", 256)
    got, scored = trained_logits(monkeypatch, 1)[:, 0], np.r_[:256, 768:1024]  # the last have the control tokens
    assert np.abs(got - REFERENCE["drafts"][:, 0])[:, scored].max() < 0.01
    assert (np.delete(got, scored, axis=1) == np.float32(numerics.UNSCORED)).all()


def test_a_reduced_vocabulary_limits_the_drafts_and_not_the_answer(engines, monkeypatch):
    monkeypatch.setattr("strata.text.draft_vocabulary.COMMON", 256)
    engine = engines(suffix_draft=0, prompt_cache="7MiB")  # settings that no other test shares
    rounds = watch_drafts(engine, monkeypatch)
    answer, _ = assert_plain(engine, [ask(LOOP), ask(chat(), sampling=SEEDED)])
    drafted = {draft[0] for request in rounds.values() for drafts in request for draft in drafts}
    assert drafted and drafted.isdisjoint(range(256, 768)) and not {*answer.token_ids}.isdisjoint(range(256, 768))


@pytest.mark.parametrize("sampling", [GREEDY, SEEDED], ids=["greedy", "seeded"])
def test_half_of_the_first_drafts_are_kept(engines, sampling):
    prompts = chat(), code(20), code(20, 50), code(20, 100)
    answers = together(engines(spec=2, suffix_draft=0), [ask(prompt, 32, sampling) for prompt in prompts])
    drafted, kept = np.sum([counts(answer) for answer in answers], axis=0)
    assert drafted > 60 and kept >= drafted / 2


@pytest.mark.parametrize("family", HYBRIDS)
def test_each_familys_drafts_are_numpys_and_leave_no_trace(engines, monkeypatch, family):
    model, head = FIXTURES / family / "model.gguf", FIXTURES / family / "mtp.gguf"
    requests = [ask(noise(61, 0), 6, ignore_eos=True), ask(noise(3, 1), 6, replace(SEEDED, top_k=0), ignore_eos=True)]
    engine = engines(model, mtp=head)
    got = watch_drafts(engine, monkeypatch)
    answers = assert_plain(engine, requests, model)
    with Engine(model, replace(engine.config, device="cpu", expert_cache="auto", prompt_cache=0)) as alone:
        want = watch_drafts(alone, monkeypatch)
        assert [counts(alone.generate(request)) for request in requests] == [counts(answer) for answer in answers]
    assert [got[key] for key in sorted(got)] == [*want.values()] and counts(answers[0])[0]
