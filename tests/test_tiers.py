"""Too little pinned memory, RAM or VRAM changes only the speed."""

import errno
import functools
import os
import re
from dataclasses import replace

import pytest

from strata import Config, Engine, Request, Sampling
from strata.cache.pages import Pages
from strata.errors import ConfigError, ModelError
from strata.gpu.pinned import HostBuffer
from strata.ops import Indexer
from strata.quant.types import WeightType
from tests.property import test_hybrid, test_promise
from tests.property.test_attention import layer
from tests.synthetic import Model, capacity
from tests.test_engine import GIB, plan
from tests.test_families import FIXTURES

SMALL = Model(types=(WeightType.Q8_0,), width=32, hidden=32, heads=1, kv_heads=1, vocabulary=260)
MIXED = Model(types=tuple(WeightType)[:7], layers=4, experts=32, top_k=3)

pytestmark = pytest.mark.filterwarnings("ignore:Of the experts")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return SMALL.write(tmp_path_factory.mktemp("tiers") / "small.gguf")


@pytest.fixture(scope="module", params=["mixed", "qwen4exp"])
def larger(request, tmp_path_factory):
    if request.param == "qwen4exp":
        return FIXTURES / "qwen4exp/model.gguf"
    return MIXED.write(tmp_path_factory.mktemp("tiers") / "mixed.gguf")


def answer(engine, length=2, max_new=1, seed=0, **options):
    prompt = [(i * i + seed) % 256 for i in range(length)]
    sampling, options = Sampling(temperature=2, seed=seed), {"logits": True} | options
    got = engine.generate(Request(prompt=prompt, max_new=max_new, sampling=sampling, ignore_eos=True, **options))
    return repr(got.choices), options["logits"] and got.logits.tobytes()


@functools.cache
def on_numpy(path, *args, **options):
    with Engine(path, Config(device="cpu")) as engine:
        return answer(engine, *args, **options)


def experts_bytes(path):
    return plan(path, GIB).all_experts


def refuse_pinning(monkeypatch, allowed):
    """As a system does that pins so many buffers for experts, beside the bounce buffer and the loader's."""
    pin = HostBuffer.pin
    turns = iter([True] * (allowed and allowed + 2))
    monkeypatch.setattr(HostBuffer, "pin", lambda self, gpu: pin(self, gpu) if next(turns, False) else 0)


@pytest.mark.parametrize("layers", [0, 1])
def test_a_system_that_refuses_to_pin(gpu, small, monkeypatch, layers):
    refuse_pinning(monkeypatch, layers)
    with Engine(small, Config(device="cuda", expert_cache=2, threads=1)) as engine:
        with pytest.warns(UserWarning, match="could be pinned"):
            engine.load()
        assert engine._backend._state.host_experts.tiers()["pinned"] == layers * experts_bytes(small) // 2
        assert answer(engine) == on_numpy(small)


def test_a_read_error_fails_one_request(gpu, small, monkeypatch):
    """On a GPU the one row is a graph, which the error cuts short between two pieces."""

    def fail(*arguments):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with Engine(small, Config(device="cuda", expert_cache=4, ram="1B")) as engine:
        engine.load()
        engine._backend._state.experts.clear()
        with monkeypatch.context() as patch, pytest.raises(ModelError, match=f"{re.escape(str(small))} cannot be read"):
            patch.setattr(os, "preadv", fail)
            answer(engine, 1)
        assert answer(engine, 1) == on_numpy(small, 1)


def test_uncounted_steps_do_not_decide_which_experts_ram_keeps(gpu, small):
    with Engine(small, Config(device="cuda", expert_cache=4, ram=f"{experts_bytes(small) // 2}B")) as engine:
        engine.load()
        backend = engine._backend
        layers = [backend._state.host_experts[layer] for layer in backend._network.inventory.experts]
        before = [(layer.rows.tolist(), layer.routes.tolist()) for layer in layers]
        with backend.uncounted():
            answer(engine, 1)
        assert [(layer.rows.tolist(), layer.routes.tolist()) for layer in layers] == before
        assert backend.expert_uses() == (0, 0)
        answer(engine, 1, seed=1)
        assert any(layer.routes.any() for layer in layers)


def test_half_the_experts_in_ram_and_a_page_on_the_host(gpu, small):
    config = Config(device="cuda", expert_cache=4, max_context=128, kv_resident=1, prompt_cache=0)
    ram = plan(small, GIB, max_context=128, kv_resident=1).host_kv + experts_bytes(small) // 2
    with Engine(small, replace(config, ram=f"{ram}B")) as engine:
        engine.load()
        engine.sleep()  # waking must keep every tier
        engine._allocator.cache.pages.free.reverse()
        assert answer(engine) == on_numpy(small)
        assert engine._backend._state.host_experts.tiers()["file"] == experts_bytes(small) // 2
        assert all(cache.host.memory.any() for cache in engine._backend._state.kv.values())


@pytest.mark.parametrize(
    ("shape", "blocks", "steps"),
    [
        ((1, 1, 32), 1, [(9, 8), (1, 1)]),
        pytest.param((2, 12, 256), 70, [(459, 3), (400, 90), (1, 1), (7, 2), (30, 1)], marks=pytest.mark.gpu),
    ],
    ids=["small", "flagship"],
)
def test_sparse_attention_with_half_its_pages_on_the_host(gpu, monkeypatch, shape, blocks, steps):
    def halved(pages, **others):
        return capacity(pages=pages, host_pages=pages // 2, **others)

    monkeypatch.setattr(test_hybrid, "capacity", halved)
    width = min(shape[2], 128)
    indexer = Indexer(heads=4, width=width, ratio=4, blocks=blocks, norm_weight=test_hybrid.random(0, 2, width))
    test_hybrid.check_indexer(gpu, layer(*shape, 8, False, True), indexer, steps, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "tier", ["no pinning", "capped pinning", "short RAM", "half the RAM", "no RAM", "KV on the host"]
)
def test_long_prompts_and_answers(larger, tier):
    """The third request pushes the first one's pages out to the prefix cache, and the fourth takes them back."""
    whole, count = experts_bytes(larger), plan(larger, GIB).expert_count
    limits = {
        "no pinning": {"pin": "0"},
        "capped pinning": {"pin": f"{whole * 3 // 4}B", "threads": 1},
        "short RAM": {"ram": f"{whole * 9 // 10}B", "prompt_cache": 0},
        "half the RAM": {"ram": f"{whole // 2}B", "prompt_cache": 0},
        "no RAM": {"ram": "1B"},
        "KV on the host": {"kv_resident": 128},
    }[tier]
    with Engine(larger, Config(device="cuda", max_context=384, expert_cache=count // 2, **limits)) as engine:
        for length, seed, logits in ((300, 0, False), (40, 1, True), (310, 2, False), (300, 0, False)):
            options = {"logits": logits, "logprobs": 8}
            assert answer(engine, length, 12, seed, **options) == on_numpy(larger, length, 12, seed, **options)
            if seed == 2:
                engine.sleep()


@pytest.mark.gpu
@pytest.mark.parametrize("limits", [{"pin": "0"}, {"ram": "1B"}], ids=["no pinning", "no RAM"])
def test_graphs_stop_for_the_host_to_send_experts(limits):
    path, head = FIXTURES / "qwen4exp/model.gguf", test_promise.HEAD
    count, options = plan(path, GIB).expert_count, {"logits": False, "logprobs": 8}
    config = Config(device="cuda", max_context=384, expert_cache=count // 2, mtp=head, spec_fixed=True, **limits)
    with Engine(path, config) as engine:
        for seed in range(2):
            assert answer(engine, 5, 30, seed, **options) == on_numpy(path, 5, 30, seed, **options)
        graphs = engine._backend._graphs._captured  # of steps and of chains
        assert len(graphs) > len(engine.plan.capacity.buckets)
        assert all(any(piece.host_work for piece in pieces) for pieces, _ in graphs.values())


@pytest.mark.gpu
def test_steps_with_drafts_overlap_though_their_first_layers_stop_for_the_host():
    path, options = FIXTURES / "qwen4exp/model.gguf", {"logits": False, "logprobs": 8}
    config = Config(device="cuda", max_context=384, mtp=test_promise.HEAD, spec_fixed=True, prompt_cache=0)
    whole = Engine(path, config).plan
    config = replace(config, expert_cache=whole.expert_count // 4, ram=f"{whole.all_experts * 9 // 10}B")
    with Engine(path, config) as engine:
        for length in (5, 70):
            assert answer(engine, length, 30, **options) == on_numpy(path, length, 30, **options)
        assert engine._backend.overlap_rows and engine._backend._state.host_experts.tiers()["file"]


def test_a_small_shortage_of_ram_leaves_steps_overlapping(gpu, small):
    ram = f"{experts_bytes(small) - 1}B"
    with Engine(small, Config(device="cuda", expert_cache=4, ram=ram, prompt_cache=0)) as engine:
        assert answer(engine, 1, 3, logits=False, logprobs=4) == on_numpy(small, 1, 3, logits=False, logprobs=4)
        store, layers = engine._backend._state.experts, engine.stages[0].network.inventory.experts
        assert [*map(store.stops_for_host, layers)] == [True, False] and engine._backend.overlap_rows


def test_the_plan_leaves_in_the_file_what_ram_cannot_hold(small):
    whole = experts_bytes(small)
    short = plan(small, GIB, expert_cache=4, ram=f"{whole // 2}B")
    assert (short.prompt_cache, short.pinned, short.on_file) == (whole // 8, whole * 3 // 8, whole * 5 // 8)
    assert plan(small, GIB, expert_cache=4, ram=f"{whole}B").on_file == 0
    assert plan(small, GIB, ram="1B").on_file == 0  # VRAM holds them all


def test_the_plan_moves_pages_to_the_host(small):
    whole, split = (plan(small, GIB, max_context=4096, kv_resident=tokens) for tokens in (0, 1000))
    assert (whole.host_kv, split.capacity.host_pages) == (0, 48)
    assert split.host_kv == 3 * split.kv_cache == whole.kv_cache * 3 // 4
    assert plan(small, None, max_context=4096, kv_resident=1000).host_kv == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pin": "0", "expert_cache": 3}, "--pin leaves them 0 B.* must hold one layer's"),
        ({"pin": "1KiB", "kv_resident": 64}, "--kv-resident 64 puts .* --pin leaves 1 KiB"),
        ({"ram": "1KiB", "kv_resident": 64}, "--kv-resident 64 puts .* the RAM budget leaves 1 KiB"),
        ({"pin": "1"}, "--pin is '1', which is not a size"),
        ({"kv_resident": -1}, "--kv-resident is -1"),
    ],
)
def test_what_no_tier_can_hold_is_refused(small, flags, message):
    with pytest.raises(ConfigError, match=message):
        plan(small, GIB, **flags)


def test_host_pages_that_cannot_be_pinned_are_refused(gpu, small, monkeypatch):
    refuse_pinning(monkeypatch, 0)
    with pytest.raises(ConfigError, match="beyond --kv-resident could not be pinned"):
        Engine(small, Config(device="cuda", kv_resident=64)).load()


def test_the_lowest_free_page_goes_first():
    pages = Pages(4)
    for page in [pages.hold(pages.free.pop()) for _ in range(3)]:
        pages.release(page)
    assert [pages.free.pop() for _ in range(4)] == [0, 1, 2, 3]
