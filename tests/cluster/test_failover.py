"""A cluster gives one engine's results, wherever its answers are cut. test_replicas.py does the same with Ray."""

import pickle
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from strata import Completion, Config, Engine, FatalError, ModelError, Request, RequestError, Sampling, UnavailableError
from strata.serve.constraints import ReplyRules
from strata.serve.request import Conversation, GenerationRequest, Tool
from strata.text.dialect import Dialect
from strata.text.guide import Guide
from strata.text.structured.backend import GrammarBackend
from tests.cluster.in_process import FragileReplica, cluster_in_process, endpoints, fragile
from tests.cluster.traffic import KINDS, numbered, outcome
from tests.serve.support import CHAT, ROOT, TEXT, TRAINED, eventually, serving, user
from tests.text.speakers import SHIP, Speaker
from tests.vision import support as vision

TINY = ROOT / "tests/fixtures/qwen3moe/model.gguf"
CONFIG = Config(device="cpu", threads=1, parallel=2, prefill=16, max_context=256)
ENDLESS = Request(prompt=[5, 6, 7], ignore_eos=True, sampling=Sampling(seed=1))


@pytest.fixture(scope="module")
def alone():
    with Engine(TINY, CONFIG) as engine:
        yield engine


@pytest.fixture
def cluster():
    lines = []
    with cluster_in_process(TINY, CONFIG, log=lines.append) as cluster:
        cluster.lines = lines
        yield cluster


def whole(completion):
    arrays = [None if array is None else array.tobytes() for array in (completion.logits, completion.pooled)]
    timings = completion.finish.timings
    counts = timings.cache_n + timings.prompt_n, timings.predicted_n
    return completion.text, completion.choices, arrays, completion.finish.reason, completion.finish.seed, counts


def holder(cluster):
    return next(end for end, status in zip(endpoints(cluster), cluster.replicas, strict=True) if any(status[-2:]))


def test_a_server_s_replies_are_the_same_though_every_step_loses_its_replica():
    config = Config(device="cpu", threads=1)
    calls = [numbered(number + 3 * len(KINDS) * (number % 2), 6) for number in range(len(KINDS))]
    with Engine(TINY, config) as engine, serving(engine) as client:
        expected = [outcome(client, *call) for call in calls]
    assert b'[["go", {"to": ' in expected[1]
    with cluster_in_process(TINY, config, scores_prompts=True) as cluster, serving(cluster) as client:
        eventually(lambda: client.call("/health").status == 200)
        with fragile(cluster):
            assert [outcome(client, *call) for call in calls] == expected
        assert cluster.failovers >= 2 * len(calls)
        assert f"strata:failovers_total {cluster.failovers}\n".encode() in client.call("/metrics").data
        assert client.json("/props")["total_slots"] == 2 * config.parallel


def test_a_guide_from_its_recipe_holds_an_optional_call_to_its_schema():
    speaker = Speaker("xml")
    tokenizer, template = speaker.tokenizer, speaker.template
    dialect, backend = Dialect.of(template.source, tokenizer), GrammarBackend(tokenizer, tokenizer.size)
    chat = Conversation(turns=[], tools=[Tool(name="ship", parameters=SHIP, strict=True)], thinking_budget=3)
    request = GenerationRequest(prompts=[chat], prompt_field="messages", bad_words=["zip code"])
    guide, _ = ReplyRules(request, dialect, backend, None).for_answer(chat, "open")
    recipe = pickle.loads(pickle.dumps(guide.recipe))
    copy = Guide(backend, recipe.dialect, recipe.thinking, recipe.restrictions(backend))
    for token in tokenizer.encode("Hm</think>A zip.\n<tool_call>\n<function=ship>\n<parameter=zip>"):
        assert guide.masks([])[0].tobytes() == copy.masks([])[0].tobytes()
        guide.accept(token)
        copy.accept(token)
    assert guide.held_to_grammar and copy.held_to_grammar


def test_rejection_sampling_goes_on_from_a_whole_round():
    config = Config(device="cpu", threads=1, spec_accept="reject")
    request = Request(prompt="def add(self, a):\n", max_new=16, sampling=Sampling(seed=3, temperature=0.8, top_k=20))
    with Engine(TRAINED, config) as engine:
        expected = engine.generate(request)
    with cluster_in_process(TRAINED, config) as cluster, fragile(cluster):
        assert whole(cluster.generate(request)) == whole(expected) and cluster.failovers > 3
    assert expected.finish.timings.draft_n_accepted


def test_a_batch_has_its_results_in_order(cluster, alone):
    prompt, seeded = [*range(5, 45)], Sampling(seed=7, repeat_penalty=1.5)
    requests = [
        Request(prompt=prompt, max_new=3, sampling=seeded, logits=True),
        Request(prompt=prompt, pooling="mean", sampling=seeded),
        Request(prompt="Hello", max_new=5, sampling=seeded, answered=[9, 10]),
        *(Request(prompt=prompt[:size], max_new=2, sampling=replace(seeded, seed=size)) for size in range(1, 9)),
    ]
    with fragile(cluster):
        assert [*map(whole, cluster.generate_many(requests))] == [*map(whole, alone.generate_many(requests))]
    assert cluster.failovers and not cluster.busy
    with pytest.raises(RequestError, match=r"requests\[1\]: The prompt is empty"):
        cluster.generate_many([requests[0], Request(prompt=[])])


class Counting:
    """Allows one token: 10 at first, and the next after each that it has accepted."""

    token = 10

    def masks(self, drafts):
        return [np.array([1 << self.token] + [0] * 9, np.int32)]

    def accept(self, token):
        self.token += 1


def test_a_constraint_takes_in_the_given_answer_once(cluster):
    pytest.importorskip("ray")  # for its pickler
    with fragile(cluster):
        completion = cluster.generate(replace(ENDLESS, answered=[10, 11], max_new=5, constraint=Counting()))
    assert completion.token_ids == [12, 13, 14]


def test_the_caller_may_change_its_prompt_while_the_answer_comes(cluster, alone):
    def history(engine):
        tokens = [5, 6, 7]
        tokens.extend(update.choice.token for update in engine.stream(replace(ENDLESS, prompt=tokens, max_new=5)))
        return tokens

    with fragile(cluster):
        assert history(cluster) == history(alone)


def test_the_caller_may_reuse_a_submitted_request_s_other_lists(cluster, alone):
    lists = {"allowed": [7], "stop_ids": [], "stop": []}
    request = replace(ENDLESS, max_new=3, **lists)
    expected = whole(alone.generate(request))
    cluster.submit(request)
    lists["allowed"][0] = 8
    lists["stop_ids"].append(7)
    lists["stop"].append(alone.tokenizer.decode([7]))
    updates = []
    while cluster.busy:
        updates += cluster.step()
    assert whole(Completion.gather(updates)) == expected


def test_an_answer_about_an_image_goes_on():
    model = vision.FIXTURES / "qwen4exp/model.gguf"
    config = replace(CONFIG, vision=True, image_min_tokens=4, image_max_tokens=256)
    with Engine(model, config) as engine, cluster_in_process(model, config) as cluster, fragile(cluster):
        prompt, image = [5, cluster.image_processor.placeholder, 6], cluster.read_image(vision.noise(16, 24, 0))
        request = replace(ENDLESS, prompt=prompt, images=[image], max_new=3, logprobs=2)
        assert whole(cluster.generate(request)) == whole(engine.generate(request)) and cluster.failovers


def test_a_drawn_seed_and_the_progress_survive(cluster, alone):
    request = Request(prompt=[*range(5, 60)], max_new=4, ignore_eos=True, progress=True)
    with fragile(cluster):
        updates = [*cluster.stream(request)]
    seed = updates[-1].finish.seed
    again = alone.generate(replace(request, sampling=replace(alone.sampling, seed=seed)))
    assert [update.choice for update in updates if update.choice] == [*again.choices]
    assert [update.progress.processed for update in updates if update.progress] == [16, 32, 48, 55]


def test_a_cancelled_request_frees_its_replica(cluster):
    with closing(cluster.stream(ENDLESS)) as updates:
        next(updates)
        engine = holder(cluster).replica._engine
    eventually(lambda: not engine.busy and cluster.free_pages == cluster.plan.capacity.pages)
    assert (cluster.running, cluster.waiting, cluster.busy) == (0, 0, False)


def test_replicas_sleep_and_wake_one_by_one(cluster):
    request, engines = replace(ENDLESS, max_new=2), [endpoint.replica._engine for endpoint in endpoints(cluster)]
    before = cluster.generate(request)
    cluster.sleep()
    eventually(lambda: cluster.asleep and all(engine.asleep for engine in engines))
    assert whole(cluster.generate(request)) == whole(before)
    assert not cluster.asleep and sorted(engine.asleep for engine in engines) == [False, True]


def test_a_replica_that_starts_while_the_others_sleep_sleeps_too(cluster):
    endpoint = endpoints(cluster)[0]
    endpoint.leave()
    eventually(lambda: not cluster.replicas[0].ready)
    cluster.sleep()
    endpoint.away = False
    eventually(lambda: endpoint.replica._engine.asleep)
    assert cluster.generate(replace(ENDLESS, max_new=1)).finish.reason == "length"


@pytest.mark.parametrize("fault", ["silence", "a CUDA error"])
def test_a_replica_is_given_up_after(fault, cluster, alone, monkeypatch):
    request = replace(ENDLESS, max_new=6)
    broken, other = endpoints(cluster)
    other.leave()
    eventually(lambda: not cluster.replicas[1].ready)
    step = broken.replica._engine.step

    def fail_after_one_step():
        monkeypatch.setattr(broken.replica._engine, "step", fail)
        return step()

    def fail():
        other.away = False
        if fault != "silence":
            raise FatalError("The GPU fell off the bus.")
        broken.silent = True
        return step()

    monkeypatch.setattr("strata.cluster.fleet.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("strata.cluster.fleet.SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(broken.replica._engine, "step", fail_after_one_step)
    assert whole(cluster.generate(request)) == whole(alone.generate(request))
    assert f"Replica 0 is lost. {'It has not answered' if broken.silent else 'The GPU fell'}" in "".join(cluster.lines)


def test_a_bug_fails_the_requests_of_one_step_and_no_later_one(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        for endpoint in endpoints(cluster):
            patch.setattr(endpoint.replica._engine._runner, "run", lambda *_: 1 / 0)
        (failed,) = cluster.generate_many([ENDLESS])
    assert "ZeroDivisionError" in str(failed.finish.error) and not cluster.failovers
    assert cluster.generate(replace(ENDLESS, max_new=1)).finish.reason == "length"


def test_a_request_that_kills_every_replica_is_refused_in_the_end(cluster, monkeypatch):
    monkeypatch.setattr(FragileReplica, "_submit", lambda self, session, *_: session.end())
    with pytest.raises(UnavailableError, match="5 replicas in a row"):
        cluster.generate(ENDLESS)


def test_without_a_replica_clients_get_a_503(monkeypatch):
    monkeypatch.setattr("strata.cluster.engine.OUTAGE_SECONDS", 0.05)
    monkeypatch.setattr(FragileReplica, "_submit", lambda *_: None)  # so that the request is still there
    with cluster_in_process(TINY, CONFIG, replicas=1) as cluster, serving(cluster) as client:
        eventually(lambda: client.call("/health").status == 200)
        assert client.json("/health") == {"status": "ok", "loaded": True, "replicas": 1, "replicas_ready": 1}
        with closing(client.open(TEXT, {"prompt": [5]})) as open_request:
            eventually(lambda: client.status()["replicas"][0]["waiting"])
            endpoints(cluster)[0].leave()
            assert open_request.getresponse().status == 503
        assert client.call(CHAT, {"messages": user("Hi"), "stream": True}).refused(503, "No replica")
        assert client.call("/health").refused(503, "No replica")
        assert b'strata:replica_ready{replica="0"} 0\n' in client.call("/metrics").data
        endpoints(cluster)[0].away = False
        eventually(lambda: client.call("/health").status == 200)


def test_a_replica_with_other_weights_is_refused(tmp_path):
    path = shutil.copy(TINY, tmp_path / "model.gguf")
    with cluster_in_process(path, CONFIG) as cluster:
        data = bytearray(TINY.read_bytes())
        data[-100] ^= 1
        (tmp_path / "other.gguf").write_bytes(data)
        (tmp_path / "other.gguf").rename(path)
        with pytest.raises(ModelError, match=r"Replica \d cannot start. .* has other weights"):
            cluster.load()
