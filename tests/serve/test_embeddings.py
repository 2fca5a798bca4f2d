"""The routes that embed and rerank, on the real engine."""

import base64
import os
import threading

import numpy as np
import openai
import pytest

from strata import Config, Engine
from strata.cli import main, pasted
from tests.retrieval import QWEN3, reranker_file, sentence_transformer
from tests.serve.support import CHAT, LLAMA, eventually, finish, serving

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
CONFIG = Config(device="cpu", threads=1, max_context=128)
TEXTS = ["the rock", "shells of the Earth", "é"]


def served(model):
    """A client whose `alone` is a second engine, since the server's belongs to its thread."""
    with Engine(model, CONFIG) as engine, Engine(model, CONFIG) as alone, serving(engine) as client:
        client.alone = alone
        yield client
    assert not client.errors and not [line for line in client.log if "Traceback" in line]


@pytest.fixture(scope="module")
def embedder():
    yield from served(QWEN3)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    yield from served(reranker_file(tmp_path_factory.mktemp("reranker") / "model.gguf"))


def sdk_vectors(client, inputs, **fields):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="any", max_retries=0) as sdk:
        reply = sdk.embeddings.create(model="any", input=inputs, **fields)
    assert [item.index for item in reply.data] == [*range(len(reply.data))]
    if fields.get("encoding_format") == "base64":
        return np.array([np.frombuffer(base64.b64decode(item.embedding), "<f4") for item in reply.data]), reply.usage
    return np.array([item.embedding for item in reply.data], np.float32), reply.usage


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}, {"encoding_format": "base64", "dimensions": 7}])
def test_openais_sdk_gets_the_engines_bytes(embedder, fields):
    ids = [*map(embedder.alone.tokenizer.encode, TEXTS)]
    want = embedder.alone.embed(TEXTS, dimensions=fields.get("dimensions"))
    for inputs, count in ((TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1)):
        got, usage = sdk_vectors(embedder, inputs, **fields)
        assert got.tobytes() == want[:count].tobytes()
        assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids[:count]))


def test_llama_servers_routes_reply_with_a_list(embedder):
    want = [{"index": index, "embedding": [row]} for index, row in enumerate(embedder.alone.embed(TEXTS).tolist())]
    assert embedder.json("/embeddings", {"input": TEXTS}) == want
    assert embedder.json("/embedding", {"content": TEXTS[0]}) == want[:1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input is missing"),
        ({"input": ""}, "input is empty"),
        ({"input": []}, "input has 0 entries"),
        ({"input": ["a", []]}, "input[1] is empty"),
        ({"input": ["a"] * 2049}, "give 1 to 2,048"),
        ({"input": ["a", 1]}, "give text, a list of token ids"),
        ({"input": [1, True]}, "give text, a list of token ids"),
        ({"input": [[1], [320]]}, "input[1] has the token id 320"),
        ({"input": ["a", [1] * 129]}, "exceeds the context window of 128"),
        ({"input": "a" * 2**21}, "exceeds the context window"),
        ({"input": "a", "dimensions": 65}, "dimensions is 65; choose a whole number from 1 to 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "embd_normalize": -1}, "embd_normalize"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "never truncated"),
    ],
)
def test_a_bad_body_is_refused_before_any_input_is_computed(embedder, body, message):
    before = embedder.status()["answers"]
    assert embedder.call(EMBED, body).refused(400, message)
    assert embedder.status()["answers"] == before


def test_each_model_refuses_the_others_route(embedder, reranker):
    assert embedder.call(RERANK, {"query": "a", "documents": ["b"]}).refused(400, "cannot rerank", "--pooling rank")
    assert reranker.call(EMBED, {"input": "a"}).refused(400, "is a reranker")


def test_rerank_has_each_apis_shape(reranker):
    scores = reranker.alone.rerank("Earth", documents := [*TEXTS, TEXTS[0]])
    order = sorted(range(4), key=lambda index: (-scores[index], index))
    bare = [{"index": index, "relevance_score": scores[index]} for index in order]
    body = {"model": "any", "query": "Earth", "documents": documents}
    for route in (RERANK, "/v2/rerank", "/rerank", "/reranking", "/v1/reranking"):
        reply = reranker.json(route, body)
        assert reply["results"] == [result | {"document": {"text": documents[result["index"]]}} for result in bare]
    prompts = [reranker.alone.retrieval.reranker().request("Earth", document).prompt for document in documents]
    assert reply["usage"]["total_tokens"] == sum(map(len, prompts))
    objects = {"documents": [{"text": text} for text in documents], "top_n": 2, "return_documents": False}
    assert reranker.json(RERANK, body | objects)["results"] == bare[:2]
    tei = reranker.json("/rerank", {"query": "Earth", "texts": documents, "return_text": True})
    assert tei == [{"index": index, "score": scores[index], "text": documents[index]} for index in order]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"query": None}, "query is missing"),
        ({"query": ""}, "not empty"),
        ({"documents": []}, "documents has 0 entries"),
        ({"documents": ["a", ""]}, "documents[1]"),
        ({"documents": [{"text": "a", "image": "b"}]}, 'only "text"'),
        ({"documents": ["a"] * 2049}, "give 1 to 2,048"),
        ({"documents": ["a" * 128]}, "exceeds the context window"),
        ({"texts": ["a"]}, "Keep one"),
        ({"top_n": -1}, "top_n"),
    ],
)
def test_a_bad_rerank_body_is_refused(reranker, fields, message):
    assert reranker.call(RERANK, {"query": "a", "documents": ["b"]} | fields).refused(400, message)


def test_the_query_counts_towards_the_limit_once_for_each_document(reranker, monkeypatch):
    monkeypatch.setattr("strata.serve.pooling.MAX_INPUT_TOKENS", 1000)
    assert reranker.call(RERANK, {"query": "q" * 90, "documents": ["d"] * 20}).refused(400, "beyond 1,000 tokens")


def test_keys_share_no_prefix_and_the_metrics_count_inputs():
    with Engine(QWEN3, CONFIG) as engine, serving(engine, api_keys=["a", "b"]) as client:
        body, reused = {"input": [*range(100)]}, []
        assert client.call(EMBED, body).refused(401)
        for key in "aba":
            assert client.call(EMBED, body, headers={"x-api-key": key}).status == 200
            status = client.call("/status", headers={"x-api-key": key}).json
            reused.append(status["cache_n"])
    assert reused[:2] == [0, 0] and reused[2] > 0
    assert status["answers"]["stop"] == 3 and status["prompt_n"] == 300 - reused[2]


def test_a_long_list_leaves_room_for_others_and_ends_with_its_client(monkeypatch):
    monkeypatch.setattr("strata.serve.pooling.QUEUED_INPUTS", 8)
    with Engine(QWEN3, CONFIG) as engine, serving(engine, max_queue=8) as client:
        steps, usual = threading.Semaphore(0), engine.step
        monkeypatch.setattr(engine, "step", lambda: usual() if steps.acquire(timeout=0.01) else [])
        long = client.open(EMBED, {"input": [[1, 2]] * 2048})
        eventually(lambda: client.status()["waiting"] == 8)
        assert client.call(EMBED, {"input": ["a"] * 5}).refused(429, "queue is full")
        short = client.open(LLAMA, {"prompt": "a", "n_predict": 1})
        eventually(lambda: client.status()["waiting"] == 9)
        steps.release(1)
        assert finish(short).status == 200
        long.close()
        eventually(lambda: client.status()["waiting"] + client.status()["running"] == 0)
        steps.release(1000)
        eventually(lambda: client.status()["answers"]["cancelled"])
        assert client.status()["answers"]["stop"] == 1  # in the one step, which had a page for each client
        texts = [str(number) for number in range(20)]
        got = sdk_vectors(client, texts)[0]  # more inputs than the queue holds
    with Engine(QWEN3, CONFIG) as alone:
        assert got.tobytes() == alone.embed(texts).tobytes()


@pytest.mark.parametrize(
    ("line", "variables", "pooling"),
    [
        ("--embeddings --pooling cls", {}, "first"),
        ("--embedding --pooling=mean --embd-normalize 2", {}, "mean"),
        ("--reranking", {}, "rank"),
        ("", {"LLAMA_ARG_RERANKING": "1"}, "rank"),
        ("", {"LLAMA_ARG_RERANKING": "0", "LLAMA_ARG_EMBEDDINGS": "1", "LLAMA_ARG_POOLING": "last"}, "last"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_llama_servers_flags(line, variables, pooling):
    assert pasted.translate(line.split(), variables)[0] == ["--pooling", pooling]


@pytest.mark.skipif(not os.environ.get("STRATA_TEST_EMBEDDINGS"), reason="set STRATA_TEST_EMBEDDINGS=1; it downloads")
@pytest.mark.parametrize("pooling", ["auto", "mean"])
def test_smollm2_matches_transformers(pooling):
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = [
        "Rivers carry sediment to the sea.",
        "What is the capital of France?",
        "def add(a, b):\n    return a + b\n",
        "Les élèves lisent 12 livres par an.",
        "Sedimentary rock forms in layers, as sand, mud and shells settle and are pressed together. " * 4,
    ]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        rows = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in texts]
    want = np.array([one.mean(axis=0) if pooling == "mean" else one[-1] for one in rows])
    with Engine(name, Config(max_context=256, pooling=pooling)) as engine, serving(engine) as client:
        floats, packed = (sdk_vectors(client, texts, encoding_format=form)[0] for form in ("float", "base64"))
    cosines = (floats * want).sum(axis=1) / np.linalg.norm(want, axis=1)
    print(pooling, cosines)
    assert floats.tobytes() == packed.tobytes() and cosines.min() >= 0.999


def test_a_model_without_an_output_head_writes_no_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    reranker, embedder = reranker_file(tmp_path / "a.gguf"), sentence_transformer(tmp_path / "b", pooling_mode="mean")
    for model, use in ((reranker, "reranking"), (embedder, "embeddings")):
        cause = f"made for {use}, and has no output head"
        with Engine(model, CONFIG) as engine, serving(engine) as client:
            assert client.call(CHAT, {"messages": [{"role": "user", "content": "Hi"}]}).refused(400, cause)
            assert client.call(LLAMA, {"prompt": "Hi", "stream": True}).refused(400, cause)
        assert main(["run", "-m", str(model), "--device", "cpu", "Hi"]) and cause in capsys.readouterr().err
