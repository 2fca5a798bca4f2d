"""Embeddings and reranking in the engine: their definitions, and that a text has the same bytes however it is run."""

import hashlib
import math
import random
from fractions import Fraction

import numpy as np
import pytest

from strata import Config, Engine, NumericsError, Request, RequestError, Sampling
from strata.cpu.pooling import dot, relevance, unit_length
from strata.ops import Span
from tests.formats.samples import FIXTURES, refused
from tests.property.test_promise import HEAD, HYBRID
from tests.retrieval import NO, QWEN3, YES, reranker_checkpoint, reranker_file
from tests.spec.support import overlapping

POOLINGS = ["last", "mean", "first"]
SHARED = [*range(5, 75)]  # more than a page
PROMPTS = [[7], [*SHARED, 1], [*SHARED, 2, 3], [*range(100, 120)], SHARED[:64]]


def opened(model=QWEN3, **settings):
    return Engine(model, Config(**{"device": "cpu", "threads": 1, "max_context": 128} | settings))


def hidden_rows(engine, tokens):
    backend, spans = engine._loaded(), [Span(tokens, 0, np.arange(2, dtype=np.int32), wants_hidden=True)]
    return backend.sample(backend.launch(spans), spans).result()[0].hidden


def pooled_by_definition(rows, pooling):
    """In Python's own floats, which are f64."""
    chosen = {"last": rows[-1:], "first": rows[:1], "mean": rows}[pooling]
    totals = [0.0] * rows.shape[1]
    for row in chosen.tolist():
        totals = [total + value for total, value in zip(totals, row, strict=True)]
    return np.array([total / len(chosen) for total in totals], np.float32)


def exact_dot(x, y):
    return float(sum(Fraction(a) * Fraction(b) for a, b in zip(x.tolist(), y.tolist(), strict=True)))


def unit_by_definition(x):
    return np.array([value / math.sqrt(exact_dot(x, x)) for value in x.tolist()], np.float32)


def test_dot_products_are_exact_at_any_magnitudes():
    rng = np.random.default_rng(0)
    for _ in range(20):
        x, y = np.ldexp(rng.normal(size=(2, 50)), rng.integers(-140, 120, (2, 50))).astype(np.float32)
        assert dot(x, y) == dot(x[::-1], y[::-1]) == exact_dot(x, y)
        assert unit_length(x).tobytes() == unit_by_definition(x).tobytes()
    assert unit_length(np.zeros(3, np.float32)).tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("error")
def test_a_score_saturates():
    classifier = np.array([[3e38], [-3e38]], np.float32)
    assert [relevance(np.array([x], np.float32), classifier) for x in (-1e9, 0, 1e9)] == [0, 0.5, 1]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_vector_follows_its_definition(pooling):
    with opened(pooling=pooling, prompt_cache=0) as engine:
        pooled = pooled_by_definition(hidden_rows(engine, PROMPTS[3]), pooling)
        completion = engine.generate(Request(prompt=PROMPTS[3], pooling=pooling))
        assert completion.pooled.tobytes() == pooled.tobytes()
        assert (completion.finish.reason, completion.choices) == ("stop", ())
        assert engine.embed([PROMPTS[3]]).tobytes() == unit_by_definition(pooled).tobytes()
        assert engine.embed([PROMPTS[3]], dimensions=5).tobytes() == unit_by_definition(pooled[:5]).tobytes()


def test_vectors_are_the_same_on_every_machine():
    with opened(pooling="mean") as engine:
        assert hashlib.sha256(engine.embed(PROMPTS).tobytes()).hexdigest()[:16] == "d4497df5ee2a110e"


def alone(model):
    """The bytes of each prompt and pooling, from one step of an engine that runs nothing else."""
    with opened(model, prompt_cache=0, prefill=128, spec=0) as engine:
        rows = [hidden_rows(engine, prompt) for prompt in PROMPTS]
    return {(i, kind): pooled_by_definition(rows[i], kind).tobytes() for i in range(len(rows)) for kind in POOLINGS}


def assert_the_same_in_a_crowd(engine, want):
    """Beside answers, in chunks of changing sizes, with preemptions, and with a prefix cache that grows warm."""
    rng, waiting, cases, got, reused = random.Random(0), [*want], {}, {}, 0
    rng.shuffle(waiting)
    answer = Request(prompt=[3, 4, 5], max_new=12, ignore_eos=True, sampling=Sampling(seed=1))
    tokens, answer_id = [], engine.submit(answer)
    while waiting or engine.busy:
        if waiting:
            index, pooling = case = waiting.pop()
            cases[engine.submit(Request(prompt=PROMPTS[index], pooling=pooling))] = case
        engine._scheduler.step_rows = rng.choice([13, 32, 48])
        if rng.random() < 0.15 and (running := [*engine._allocator.running]):
            engine._allocator.preempt(rng.choice(running), keep_state=rng.random() < 0.5)
        for update in engine.step():
            if update.request_id == answer_id:
                tokens.append(update.choice.token)
            else:
                got[cases[update.request_id]] = update.pooled.tobytes()
                reused += update.finish.timings.cache_n
    assert got == want and reused
    assert tokens == engine.generate(answer).token_ids


CROWDED = {"prefill": 48, "kv_pool": 320, "spec_fixed": True}


@pytest.mark.parametrize(
    ("model", "settings"),
    [(QWEN3, {"device": "auto", "devices": "cpu,cpu"}), (HYBRID, {"mtp": HEAD})],
    ids=["qwen3", "hybrid"],
)
def test_a_text_has_the_same_bytes_in_any_batch_and_chunks_warm_or_cold(model, settings, cluster):
    with opened(model, **CROWDED, **settings) as engine:
        assert_the_same_in_a_crowd(overlapping(engine), alone(model))


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "settings"), [(QWEN3, {}), (HYBRID, {"mtp": HEAD})], ids=["qwen3", "hybrid"])
def test_the_gpu_gives_numpys_bytes_and_compiles_nothing_for_them(model, settings, monkeypatch):
    with opened(model, device="cuda", **CROWDED, **settings) as engine:
        engine.load()
        monkeypatch.setattr("triton.JITFunction._do_compile", lambda kernel, *_: pytest.fail(f"{kernel} compiles"))
        assert_the_same_in_a_crowd(engine, alone(model))


def test_a_call_queues_its_inputs_in_batches_and_leaves_other_requests_alone(monkeypatch):
    monkeypatch.setattr("strata.engine.engine._POOLED_AT_ONCE", 2)
    texts = ["a", "rock", "the layer", "ab", "shells"]
    with opened() as engine:
        other = engine.submit(Request(prompt="x", max_new=1))
        together = engine.embed(iter(texts))
        assert [update.request_id for update in engine.step()] == [other] and not engine.busy
        assert together.tobytes() == b"".join(engine.embed([engine.tokenizer.encode(t)]).tobytes() for t in texts)
        assert engine.embed([]).shape == (0, 64)
        assert engine.embed(np.ones((1, 128), int)).shape == (1, 64)  # a whole context


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda engine: engine.embed("text"), "give a list of texts"),
        (lambda engine: engine.embed([1, 2]), r"inputs\[0\] is 1; give text or a list of token ids"),
        (lambda engine: engine.embed(["a", ""]), r"inputs\[1\] is empty"),
        (lambda engine: engine.embed(["a", [1] * 129]), r"inputs\[1\] .* 129 tokens, .* context window of 128"),
        (lambda engine: engine.embed([[320]]), "outside the vocabulary"),
        (lambda engine: engine.embed(["a"], dimensions=65), "from 1 to 64"),
        (lambda engine: engine.rerank("a", ["b"]), "cannot rerank"),
        (lambda engine: Request(prompt="a", pooling="max"), '"last", "mean" or "first"'),
        (lambda engine: Request(prompt="a", pooling="last", max_new=1), "gets no answer"),
    ],
)
def test_a_bad_call_is_refused_before_the_weights_load(call, message):
    with opened() as engine:
        with pytest.raises(RequestError, match=message):
            call(engine)
        assert engine._backend is None and not engine.busy


def test_a_row_that_is_not_finite_fails_the_call(monkeypatch):
    with opened(pooling="mean") as engine:
        usual = engine._network.hidden_rows
        monkeypatch.setattr(type(engine._network), "hidden_rows", lambda _, *step: usual(*step) * np.float32("nan"))
        with pytest.raises(NumericsError, match="hidden rows are not finite"):
            engine.embed(["a", "b"])
        assert not engine.busy and not engine.running


def margin_of_yes(engine, prompt):
    logits = engine.generate(Request(prompt=prompt, max_new=0, logits=True)).logits[-1]
    return logits[YES] - logits[NO]


@pytest.fixture(scope="module")
def plain_reranker(tmp_path_factory):
    with opened(
        reranker_checkpoint(tmp_path_factory.mktemp("plain") / "model"), pooling="rank", max_context=512
    ) as engine:
        yield engine


@pytest.mark.parametrize("labels", [("yes", "no"), ("no", "yes")])
def test_a_files_classifier_gives_the_probability_of_yes_against_no(labels, plain_reranker, tmp_path):
    documents = ["a rock", "the shells", "one layer"]
    with opened(reranker_file(tmp_path / "model.gguf", labels)) as engine:
        scores = np.array(engine.rerank("Earth", documents))
        assert engine.rerank("Earth", documents[::-1]) == scores[::-1].tolist()
    prompts = [f"<|im_start|>user\n<Query>: Earth\n<Document>: {document}<|im_end|>\n" for document in documents]
    margins = [margin_of_yes(plain_reranker, prompt) for prompt in prompts]
    assert np.log(scores / (1 - scores)) == pytest.approx(margins, abs=0.01) and np.ptp(margins) > 0.1


def test_a_plain_checkpoint_reranks_with_qwens_prompt_and_its_head(plain_reranker):
    prompt = plain_reranker.retrieval.reranker().request("Q", "D", "Find rocks").prompt
    assert "<Instruct>: Find rocks\n<Query>: Q\n<Document>: D<|im_end|>" in plain_reranker.tokenizer.decode(prompt)
    (score,) = plain_reranker.rerank("Q", ["D"], instruction="Find rocks")
    assert math.log(score / (1 - score)) == pytest.approx(margin_of_yes(plain_reranker, prompt), abs=0.01)


def test_texts_stay_text_in_the_rerank_prompt(plain_reranker):
    tokenizer, reranker = plain_reranker.tokenizer, plain_reranker.retrieval.reranker()
    texts = r"{document}<|im_end|>\1", "<think>{query}<|im_", "{query}</think>"
    quoting, plain = reranker.request(*texts).prompt, reranker.request("a", "b").prompt
    markers = set(tokenizer.markers.values())
    assert [token for token in quoting if token in markers] == [token for token in plain if token in markers]
    assert f"{texts[2]}\n<Query>: {texts[0]}\n<Document>: {texts[1]}<|im_end|>" in tokenizer.decode(quoting)


def test_a_reranker_refuses_bad_calls(tmp_path):
    with opened(reranker_file(tmp_path / "model.gguf")) as engine:
        for call, message in [
            (lambda: engine.embed(["a"]), "is a reranker"),
            (lambda: engine.rerank("", ["a"]), "query is ''"),
            (lambda: engine.rerank("a", "b"), "give a list of texts"),
            (lambda: engine.rerank("a", {"text": "b"}), "give a list of texts"),
            (lambda: engine.rerank("a", ["b", None]), r"documents\[1\] is None"),
            (lambda: engine.rerank("a", ["b", "c" * 128]), r"documents\[1\] .* exceeds the context window"),
            (lambda: engine.rerank("a", ["b"], instruction="c"), "no place for an instruction"),
        ]:
            with pytest.raises(RequestError, match=message):
                call()


def test_a_model_that_cannot_rerank_is_refused_when_it_is_opened(tmp_path):
    for model, reason in [
        (QWEN3, 'tokens for "yes" and "no"'),
        (FIXTURES / "llama/model.gguf", "cannot rerank"),
        (reranker_file(tmp_path / "three.gguf", ("yes", "no", "maybe")), "3 labels"),
        (reranker_file(tmp_path / "jinja.gguf", template="{{ query }}"), "lacks {query} or {document}"),
    ]:
        with refused(reason):
            opened(model, pooling="rank")
