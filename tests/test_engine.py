"""The Python API: how requests end, fail and share the engine, and the memory plan."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from strata import Completion, Config, ConfigError, Engine, NumericsError, Request, RequestError, Sampling, Update
from strata.cpu.ops import CpuOps
from strata.formats.gguf import ModelFile
from strata.memory.plan import make_plan
from strata.memory.workspace import cpu_workspace, helper_page_tables
from strata.models import read_network
from strata.ops import MIN_GRAPH_ROWS
from strata.quant.types import WeightType
from tests.synthetic import Model, float_tensor
from tests.test_families import FIXTURES

MODEL = Model(types=(WeightType.Q4_0, WeightType.Q8_0), width=64, hidden=32, heads=2, kv_heads=1)
EOS, GIB = MODEL.vocabulary - 1, 1 << 30
REQUEST = Request(prompt=[1, 2, 3], max_new=12, sampling=Sampling(seed=5, logit_bias={EOS: -100}))
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("engine") / "model.gguf")


@pytest.fixture
def engine(path):
    with Engine(path, Config(device="cpu", max_context=100, prefill=16, parallel=2)) as engine:
        yield engine


def ask(**changes):
    return dataclasses.replace(REQUEST, **changes)


def test_an_unseeded_answer_names_the_seed_that_repeats_it(engine):
    first, second = (engine.generate(ask(sampling=Sampling(), ignore_eos=True)) for _ in range(2))
    assert first.token_ids != second.token_ids
    assert engine.generate(ask(sampling=Sampling(seed=first.finish.seed), ignore_eos=True)).choices == first.choices


def test_the_end_token_stops_an_answer_even_at_the_cap(engine):
    eager = Sampling(logit_bias={EOS: 100})
    answer = engine.generate(ask(sampling=eager, max_new=1))
    assert (answer.token_ids, answer.text, answer.finish.reason) == ([EOS], "", "stop")
    assert engine.generate(ask(sampling=eager, max_new=3, ignore_eos=True)).token_ids == [EOS] * 3


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_token_ends_the_answer_and_is_left_out_of_its_text(engine, ignore_eos):
    whole = engine.generate(REQUEST).token_ids
    answer = engine.generate(ask(stop_ids=[whole[4]], ignore_eos=ignore_eos))
    assert (answer.token_ids, answer.finish.reason) == (whole[:5], "stop")
    assert answer.text == engine.generate(ask(max_new=4)).text


def test_a_stop_string_is_left_out(engine):
    sampling = Sampling(seed=1, logit_bias=dict.fromkeys(range(260, 290), 100))
    whole = engine.generate(ask(sampling=sampling)).text
    answer = engine.generate(ask(sampling=sampling, stop=[whole[18:25]]))
    assert (answer.text, answer.finish.reason) == (whole[: whole.index(whole[18:25])], "stop")


@pytest.mark.parametrize(("prompt", "max_new", "written"), [(90, None, 10), (90, 32000, 10), (99, 1, 1), (100, 0, 0)])
def test_the_cap_is_lowered_to_fit_the_context(engine, prompt, max_new, written):
    answer = engine.generate(ask(prompt=[7] * prompt, max_new=max_new))
    assert (len(answer.choices), answer.finish.reason) == (written, "length")
    assert (answer.finish.timings.prompt_n, answer.finish.timings.predicted_n) == (prompt, written)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1] * 100}, "100 tokens with its answer exceeds the context window of 100"),
        ({"prompt": [1] * 101, "max_new": 0}, "101 tokens exceeds the context window of 100"),
        ({"prompt": [1, 300]}, r"id 300 \(at index 1\)"),
        ({"prompt": [-1]}, "id -1"),
        ({"prompt": [1.0]}, "id 1.0"),
        ({"sampling": Sampling(logit_bias={300: 1})}, "logit bias has the token id 300"),
        ({"sampling": Sampling(logit_bias=dict.fromkeys(range(300), -100))}, "bans every token"),
        ({"stop": "abc"}, "list of strings"),
        ({"logprobs": 129}, "logprobs is 129"),
        ({"prompt": None}, "prompt is None; give text or a list of token ids"),
        ({"prompt": b"hi"}, "prompt is b'hi'; give text"),
        ({"prompt": iter([1])}, "give text or a list"),
        ({"prompt": np.ones((2, 2), int)}, r"prompt is array.*; give text"),
        ({"prompt": [{"role": "user", "content": "Hi"}]}, "engine.template.encode"),
        ({"sampling": {"temperature": 0}}, "give a strata.Sampling"),
        ({"stop": None}, "stop is None"),
        ({"stop_ids": 7}, "stop_ids is 7; give a list"),
        ({"stop_ids": [300]}, "stop tokens has the token id 300"),
        ({"allowed": "yes"}, "allowed is 'yes'"),
        ({"constraint": "root ::= [a-z]"}, "give a strata.Constraint"),
        ({"cache_salt": 7}, "cache_salt is 7; give a string"),
        ({"logits": "no"}, "logits is 'no'; give True or False"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(engine, changes, message):
    with pytest.raises(RequestError, match=message):
        engine.submit(ask(**changes))
    assert not engine.busy


def test_what_is_no_request_is_refused(engine):
    for call in (engine.generate, engine.submit, lambda given: engine.submit_group([REQUEST, given])):
        with pytest.raises(RequestError, match=r"The request is 'hi'; give a strata\.Request"):
            call("hi")
    with pytest.raises(RequestError, match="give a list of strata"):
        engine.submit_group(REQUEST)
    assert not engine.busy


def test_other_arguments_of_the_wrong_type_are_refused(engine, path):
    for arguments, message in (((None,), "model is a NoneType"), ((path, {"device": "cpu"}), "config is a dict")):
        with pytest.raises(ConfigError, match=message):
            Engine(*arguments)
    for call, given, message in (
        (engine.cancel, REQUEST, "that `submit` returned"),
        (engine.tokenizer.encode, ["hi"], "is a list; give a string"),
        (engine.tokenizer.decode, 7, "give a list of token ids"),
    ):
        with pytest.raises(RequestError, match=message):
            call(given)
    for masks, message in ((None, "a list of masks"), ([[1, 2]], "an int32 array")):
        with pytest.raises(RequestError, match=message):
            engine.generate(ask(constraint=mock.Mock(masks=lambda drafts, masks=masks: masks, accept=print)))


def test_ids_may_be_arrays(engine):
    want = engine.generate(ask(allowed=[5, 6], stop_ids=[9]))
    got = engine.generate(ask(prompt=np.array([1, 2, 3]), allowed=np.array([5, 6]), stop_ids=np.array([9])))
    assert got.choices == want.choices


def test_answers_flow_while_a_long_prompt_is_read(engine):
    answering = engine.submit(REQUEST)
    engine.step()
    engine.submit(ask(prompt=[9] * 60))
    assert [[update.request_id for update in engine.step()] for _ in range(3)] == [[answering]] * 3


def test_a_stream_keeps_the_updates_of_other_requests(engine):
    want, other = engine.generate(REQUEST), engine.submit(REQUEST)
    assert engine.generate(ask(max_new=20)).choices[:12] == want.choices
    updates = engine.step()
    assert {update.request_id for update in updates} == {other}
    assert Completion.gather(updates).choices == want.choices


def test_updates_that_wait_for_a_step_do_not_slow_a_stream(engine, monkeypatch):
    request, field, reads = ask(max_new=30, ignore_eos=True), Update.request_id, []
    counted = property(lambda update: reads.append(update) or field.__get__(update), field.__set__)
    monkeypatch.setattr(Update, "request_id", counted)
    engine.submit(request)
    engine.generate(request)
    assert len(engine.step()) == 30 and len(reads) <= 4 * 30


def test_a_step_leaves_an_open_streams_updates_alone(engine):
    stream = engine.stream(REQUEST)
    first = next(stream)
    assert (engine.step(), engine.step(), engine.busy) == ([], [], False)
    assert Completion.gather([first, *stream]).choices == engine.generate(REQUEST).choices


def test_ctrl_c_while_a_step_is_taken_in_cancels_its_requests(engine, monkeypatch):
    ids = [engine.submit(REQUEST) for _ in range(2)]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("strata.engine.sequence.Sequence._append", mock.Mock(side_effect=KeyboardInterrupt))
        engine.step()
    assert [(update.request_id, update.finish.reason) for update in engine.step()] == [(i, "cancelled") for i in ids]
    assert not engine.busy


def test_closing_a_stream_cancels_it(engine):
    stream = engine.stream(REQUEST)
    next(stream)
    stream.close()
    assert not engine.busy


def test_a_cancelled_request_ends_once(engine):
    ids = [engine.submit(REQUEST) for _ in range(3)]
    engine.step()
    for request_id in ids + ids:
        engine.cancel(request_id)
    assert [(update.request_id, update.finish.reason) for update in engine.step()] == [(i, "cancelled") for i in ids]
    assert engine.step() == []


@every_device
def test_overflow_fails_its_request_alone(tmp_path, device):
    """Only token 9's embedding is large enough to overflow."""

    def spoil(tensors):
        table = np.random.default_rng(0).standard_normal((MODEL.vocabulary, MODEL.width), np.float32) / 8
        head = float_tensor(WeightType.F32, table.copy(), "output.weight")
        table[9] = 1e38
        return [float_tensor(WeightType.F32, table, "token_embd.weight"), head, *tensors[1:]]

    path = MODEL.write(tmp_path / "model.gguf", spoil, **{"granitemoe.embedding_scale": 12.0})
    request = ask(sampling=Sampling(seed=0, logit_bias={9: -100, EOS: -100}))
    with Engine(path, Config(device=device)) as engine:
        want, mate = engine.generate(request), engine.submit(request)
        with pytest.raises(NumericsError, match="not finite"):
            engine.generate(ask(prompt=[1, 9, 3]))
        assert engine.generate(request).choices == want.choices  # on the pages that held NaN
        updates = engine.step()
        assert {update.request_id for update in updates} == {mate}
        assert Completion.gather(updates).choices == want.choices


@pytest.mark.gpu
def test_a_step_on_another_thread(path):
    with Engine(path, Config(device="cuda", expert_cache=3)) as engine, ThreadPoolExecutor(1) as thread:
        assert thread.submit(engine.generate, REQUEST).result().choices == engine.generate(REQUEST).choices


def test_a_failed_step_fails_its_requests_and_no_later_one(engine, monkeypatch):
    def fail(*args):
        raise ConfigError("out of memory")

    want = engine.generate(REQUEST)
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="out of memory"):
        patch.setattr(CpuOps, "moe", fail)
        engine.generate(REQUEST)
    assert engine.generate(REQUEST).choices == want.choices


def test_a_ram_budget_too_small_for_the_weights_changes_no_bit(path, engine):
    config = Config(device="cpu", max_context=100, prefill=16, parallel=2)
    ram = engine.plan.kv_cache + cpu_workspace(engine._network, engine.plan.capacity) + 9000
    with Engine(path, dataclasses.replace(config, ram=f"{ram}B")) as tight:
        kept = 9000 - helper_page_tables(tight.plan.capacity, 9000)
        assert (tight.plan.capacity.matrix_bytes, tight.plan.capacity.expert_bytes) == (kept, 0)
        assert tight.generate(REQUEST).choices == engine.generate(REQUEST).choices
        assert tight.expert_uses()[0] == 0 == engine.expert_uses()[1]


def plan(path, free_vram, free_ram=GIB, **config):
    return make_plan(read_network(ModelFile.open(path)), Config(**{"prefill": 512, **config}), free_ram, free_vram)


def snug(path, **config):
    """The plan with the least VRAM that gives up nothing but long graphs."""
    own = plan(path, GIB, **config)
    while own.capacity.graph_rows > MIN_GRAPH_ROWS:
        own = plan(path, own.total - 1, **config)
    return own


def test_long_graphs_take_only_what_no_expert_needs(path):
    roomy = plan(path, GIB)
    tighter = plan(path, roomy.total - 1)
    assert [(own.capacity.graph_rows, own.expert_slots) for own in (roomy, tighter)] == [(512, 8), (256, 8)]
    assert tighter.capacity.buckets == [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256]
    assert plan(path, GIB, expert_cache=7).capacity.graph_rows == MIN_GRAPH_ROWS


def test_the_expert_cache_takes_what_is_asked_or_what_is_left(path):
    roomy = snug(path)
    assert (roomy.expert_slots, roomy.pinned) == (8, 0)
    assert plan(path, GIB, expert_cache=3).expert_slots == 3
    assert plan(path, GIB, expert_cache="9KiB").capacity.expert_bytes == 9216
    tight = plan(path, roomy.total - 1)
    assert (tight.total, tight.pinned) == (roomy.total - 1, roomy.all_experts)
    assert tight.capacity.expert_bytes == roomy.all_experts - 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"free_vram": 1 << 20}, "1 MiB of free VRAM cannot hold .* Lower --max-context"),
        ({"free_vram": GIB, "vram": "9MiB"}, "9 MiB of VRAM cannot hold .* for the driver.* raise --vram"),
        ({"free_vram": GIB, "vram": "11"}, "--vram is '11', which is not a size"),
        ({"free_vram": GIB, "ple_io": "fast"}, "--ple-io is 'fast'; choose one of mmap, direct, ram"),
        ({"free_vram": None, "ram": "1MB"}, "of RAM cannot hold .* raise --ram"),
        ({"free_vram": GIB, "free_ram": 1000, "expert_cache": 1}, "experts need .* of RAM"),
        ({"free_vram": GIB, "max_context": 5000}, "trained for 4096"),
        ({"free_vram": GIB, "expert_cache": "lots"}, "auto, a number of experts, or a size"),
        ({"free_vram": GIB, "ram": "8"}, "not a size"),
        ({"free_vram": GIB, "pcie_frac": 1.5}, "--pcie-frac is 1.5"),
        ({"free_vram": GIB, "prefill": 0}, "--prefill is 0"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        plan(path, **arguments)


def test_vram_caps_the_whole_process(path):
    network, roomy = read_network(ModelFile.open(path)), snug(path)
    cap = roomy.total + 5000 - 1
    capped = make_plan(network, Config(prefill=512, vram=f"{cap}B"), GIB, GIB, 5000)
    assert (capped.total, capped.capacity.vram) == (cap, cap - capped.driver)
    uncapped = plan(path, roomy.total - 1, vram="1TiB")  # it takes no more than is free
    assert capped.capacity.expert_bytes == uncapped.capacity.expert_bytes == roomy.all_experts - 1


def test_steps_get_shorter_before_experts_are_crowded_out(path):
    roomy = snug(path, prefill=None)
    tight = plan(path, roomy.total - 1, prefill=None)
    assert (roomy.capacity.step_rows, tight.capacity.step_rows, tight.expert_slots) == (4096, 2048, 8)


def test_numpys_expert_cache_leaves_room_for_the_prefix_cache(path):
    roomy = plan(path, None)
    ram = f"{roomy.total}B"
    tight, asked, off = (plan(path, None, ram=ram, prompt_cache=size) for size in ("auto", "999B", 0))
    assert (tight.prompt_cache, asked.prompt_cache, off.prompt_cache) == (roomy.all_experts // 4, 999, None)
    assert tight.total + tight.prompt_cache == asked.total + 999 == off.total == roomy.total


def test_the_n_gram_table_in_ram_is_counted_and_changes_no_bit():
    model, answers = FIXTURES / "qwen4exp/model.gguf", set()
    for mode in ("mmap", "direct", "ram"):
        with Engine(model, Config(device="cpu", ple_io=mode, prefill=4)) as engine:
            answers.add(engine.generate(Request(prompt=[*range(10)], max_new=0, logits=True)).logits.tobytes())
    table = engine.plan.tables
    assert len(answers) == 1 and table == engine.file.tensor("per_layer_token_embd.weight").data.size
    with pytest.raises(ConfigError, match=r"--ple-io ram needs .* Use --ple-io mmap"):
        plan(model, GIB, free_ram=table, ple_io="ram")


def test_a_cache_larger_than_the_room_is_refused(path):
    with pytest.raises(ConfigError, match=r"--expert-cache 8 needs .* but only"):
        plan(path, snug(path).total - 1, expert_cache=8)
