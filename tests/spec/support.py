"""Requests for the trained model, what plain decoding on numpy makes of them, and ways to watch or script drafts."""

import functools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from strata import Completion, Config, Engine, Request, Sampling
from strata.cpu.backend import CpuBackend
from strata.ops import Proposal
from strata.spec.costs import CostTable
from strata.spec.policy import Policy
from strata.spec.speculator import Round
from tests.test_families import FIXTURES

TRAINED = FIXTURES / "trained/model.gguf"
STATELESS = FIXTURES / "qwen3moe/model.gguf"
CONTEXT = 320
END = 1023  # of the trained model's turn

GREEDY = Sampling(temperature=0, seed=0)
SEEDED = Sampling(temperature=0.8, top_k=20, top_p=0.95, min_p=0.02, seed=3)
PENALISED = replace(SEEDED, repeat_penalty=1.1, frequency_penalty=0.3, presence_penalty=0.2, penalty_last_n=5)
LOOP = "class Reader:\n    def __init__(self"  # greedy, it goes on with ", name, value, value, value"

_answers = {}


def ask(prompt, max_new=12, sampling=GREEDY, **others):
    return Request(prompt=prompt, max_new=max_new, sampling=sampling, logprobs=3, **others)


@functools.cache
def plain_engine(model):
    return Engine(model, Config(device="cpu", max_context=CONTEXT, threads=1, spec=0, prompt_cache=0))


def plain(request, model=TRAINED):
    """Alone, cold and without drafts."""
    if (key := (model, repr(request))) not in _answers:
        _answers[key] = plain_engine(model).generate(request)
    return _answers[key]


def chat():
    """Greedy, its answer ends by itself after 25 tokens."""
    return plain_engine(TRAINED).template.encode([{"role": "user", "content": "Return the name of the file."}])


def code(length, start=0):
    return np.load(TRAINED.with_name("reference.npz"))["tokens"][start : start + length].tolist()


def noise(length, seed):
    return np.random.default_rng(seed).integers(0, 300, length).tolist()


def said(answer):
    """All of an answer that neither drafts nor the cache may change. A float's repr tells all its bits."""
    timings = answer.finish.timings
    return (
        [repr((choice, choice.named)) for choice in answer.choices],
        answer.text,
        None if answer.logits is None else answer.logits.tobytes(),
        (answer.finish.reason, timings.cache_n + timings.prompt_n, timings.predicted_n),
    )


def counts(answer):
    return answer.finish.timings.draft_n, answer.finish.timings.draft_n_accepted


def reused(answer):
    return answer.finish.timings.cache_n


def together(engine, requests, between=lambda: None):
    """The answers to requests that are submitted at once. `between` is called after each step."""
    updates = {engine.submit(request): [] for request in requests}
    while engine.busy:
        for update in engine.step():
            updates[update.request_id].append(update)
        between()
    return [Completion.gather(received) for received in updates.values()]


def assert_plain(engine, requests, model=TRAINED, **options):
    answers = together(engine, requests, **options)
    assert [said(answer) for answer in answers] == [said(plain(request, model)) for request in requests]
    return answers


def preempt_all(engine):
    for seq in reversed([*engine._allocator.running]):
        engine._allocator.preempt(seq)


def overlapping(engine):
    """Loads the engine. numpy gains nothing by launching early, so it must be told to."""
    if isinstance(backend := engine._loaded(), CpuBackend):
        backend.overlap_rows = engine.plan.capacity.step_rows
    return engine


def with_free_drafts(engine):
    """Loads the engine. Its policy then always wants the head's whole window, without being fixed to it."""
    speculator = overlapping(engine)._runner.speculator
    speculator.policy, speculator.clock = Policy(CostTable([1.0] * 65, [0.0] * 65)), lambda: 0.0
    speculator._rate = lambda seq, source: 0.9 if source == "head" else 0.0
    return engine


def watch_steps(engine, patch):
    """Fills with the spans of each step."""
    backend, steps = engine._loaded(), []
    sample = backend.sample
    patch.setattr(backend, "sample", lambda forward, spans: steps.append(spans) or sample(forward, spans))
    return steps


def watch_drafts(engine, patch):
    """Fills with each request's rounds of drafts, distributions and all, in the order of their first rounds."""
    rounds, draft = defaultdict(list), engine._runner._draft

    def watched(backend, plan, **options):
        launched = draft(backend, plan, **options)
        for seq, drafts in plan.drafts.items():
            rounds[seq.id].append(
                [(x.token, x.confidence, x.tokens.tobytes(), x.probabilities.tobytes()) for x in drafts]
            )
        return launched

    patch.setattr(engine._runner, "_draft", watched)
    return rounds


def script_drafts(engine, patch, answer_to, spoil=lambda right: right):
    """Drafts become `spoil` of the tokens that `answer_to(request)` says will come."""

    def drafts(seq, most):
        right = (answer_to(seq.request)[len(seq._answer) :] + [0] * most)[:most]
        return [Proposal.sure(token) for token in spoil(right)[:most]]

    def plan(windows):
        return Round({seq: drafts(seq, most) for seq, most in windows.items()}, idle=False)

    patch.setattr(engine._runner.speculator, "plan", plan)


def audit(engine):
    """The books of the pages and of the prefix cache's tree agree with each other and with the running jobs."""
    allocator, cache = engine._allocator, engine._allocator.cache
    pages, every = cache.pages, range(engine.plan.capacity.pages)
    held = [page for seq in allocator.running for page in seq.pages.tolist()]
    assert pages.holders == [held.count(page) for page in every]
    assert engine.free_pages == len({*every} - {*held})
    assert sorted(pages.free) == sorted({*every} - {*held} - pages.kept)
    assert len({seq.slot for seq in allocator.running}) == len(allocator.running)
    for seq in allocator.running:  # nobody else writes where it will
        assert all(pages.holders[page] == 1 for page in seq.pages[seq.confirmed // 64 :])

    nodes, unseen = [], [(child, 0) for root in cache._roots.values() for child in root.children]
    while unseen:
        node, start = unseen.pop()
        nodes.append(node)
        unseen += [(child, start + 64) for child in node.children]
        assert (node.page is None) != (node.stored is None)
        assert len(node.tokens) == 64 if node.children else node.checkpoints
        assert all(start < position <= start + len(node.tokens) for position in node.checkpoints)
        assert [child for child in node.parent.children if child.tokens[: len(node.tokens)] == node.tokens] == [node]
    for node in [*cache._roots.values(), *nodes]:
        assert (node.parent or node.children) and node.children == sorted(node.children, key=lambda child: child.tokens)
        below = [
            (child.tokens[: (at - 1) % 64 + 1], child.checkpoints[at])
            for child in node.children
            for at in child.checkpoints
        ]
        assert node.below == dict(below) and len(node.below) == len(below)
    pooled = [node for node in nodes if node.page is not None]
    checkpoints = [checkpoint for node in nodes for checkpoint in node.checkpoints.values()]
    assert sorted(node.page for node in pooled) == sorted(pages.kept)
    assert {*pooled} == {*cache._pooled}
    assert cache._checkpoints == sorted(
        (checkpoint.priority, checkpoint.serial, checkpoint) for checkpoint in checkpoints
    )
    copies = [node.stored for node in nodes if node.stored is not None] + [
        checkpoint.state for checkpoint in checkpoints
    ]
    assert cache.bytes == sum(copy.nbytes for copy in copies) <= (engine.plan.prompt_cache or 0)
