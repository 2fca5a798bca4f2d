"""A sleeping engine holds no device memory, and wakes with the same bytes and its prefix cache."""

import gc
from unittest import mock

import pytest
import torch

from strata import Config, Engine, RequestError
from strata.errors import OutOfMemoryError
from strata.gpu.weights import WeightLoader
from tests.spec.support import CONTEXT, SEEDED, TRAINED, ask, assert_plain, audit, code, plain, reused, said, together
from tests.test_engine import MODEL

FIRST, SECOND = ask(code(70), 3), ask(code(75), 3, SEEDED)


def opened(model=TRAINED, **settings):
    return Engine(model, Config(**{"max_context": CONTEXT, "threads": 1, "spec_fixed": True} | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu"},
        {"devices": "cpu,cpu"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "expert_cache": 5, "kv_resident": 64}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_request_wakes_it_and_finds_its_prefix(cluster, settings):
    with opened(**settings) as engine:
        assert_plain(engine, [FIRST])
        uses = engine.expert_uses()
        for _ in range(2):
            engine.sleep()
        assert engine.step() == [] and engine.expert_uses() == uses and not engine.expert_map().any()
        assert engine.asleep and not engine._allocator.cache.pages.kept
        assert reused(*assert_plain(engine, [SECOND])) == 69 and not engine.asleep
        assert sum(engine.expert_uses()) > sum(uses) or not any(uses)
        audit(engine)
        engine.sleep()


def test_it_does_not_sleep_on_a_request():
    with opened(device="cpu") as engine:
        engine.sleep()
        engine.submit(request := ask(code(5), 1))
        with pytest.raises(RequestError, match="cannot sleep while it has requests"):
            engine.sleep()
        assert engine.generate(request).choices == plain(request).choices and not engine.asleep


def test_a_stage_that_is_lost_in_its_sleep_is_started_again(cluster):
    with opened(devices="cpu,cpu") as engine:
        assert_plain(engine, [FIRST])
        engine.sleep()
        cluster.hosts[0].alive = False
        assert reused(*assert_plain(engine, [SECOND])) == 69


def find_no_memory(*arguments):
    raise torch.OutOfMemoryError


def live_tensors():
    return {id(value): value for value in gc.get_objects() if type(value) is torch.Tensor}


def test_only_what_is_in_ram_outlasts_a_sleep_or_a_failed_wake(gpu, tmp_path):
    """The interpreter's tensors stand for VRAM, unless they are views of the pinned buffers."""
    model, request = MODEL.write(tmp_path / "model.gguf"), ask([1, 2], 1)
    with opened(model, device="cuda", max_context=128, prefill=4, spec=0, expert_cache=2, kv_resident=64) as engine:
        before = live_tensors()
        engine.load()
        pinned, experts = [*engine._backend._host.allocator._pinned], engine._backend._host.experts

        def held():
            new = [tensor for key, tensor in live_tensors().items() if key not in before]
            in_ram = {buffer.tensor.untyped_storage().data_ptr() for buffer in pinned}
            in_ram.add(engine._backend._results.host.data_ptr())
            on_device = (tensor for tensor in new if tensor.device == gpu.device)
            return sum(tensor.nbytes for tensor in on_device if tensor.untyped_storage().data_ptr() not in in_ram)

        awake = held()
        engine.sleep()
        asleep = held()
        assert asleep == sum(experts[layer].sources.nbytes for layer in engine._network.inventory.experts) < awake
        with mock.patch("strata.gpu.state.GpuStore", find_no_memory):
            (failed,) = together(engine, [request])
        assert isinstance(failed.finish.error, OutOfMemoryError) and engine.asleep and held() == asleep

        with mock.patch.object(WeightLoader, "add", autospec=True, side_effect=WeightLoader.add) as add:
            answer = engine.generate(request)
        assert add.call_count == len(engine._backend._state.weights) and engine._backend._host.experts is experts
        assert said(answer) == said(plain(request, model))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"expert_cache": 5, "vram": "4GiB"}], ids=["resident", "cached"])
def test_a_gpu_gets_its_memory_back_and_compiles_nothing(monkeypatch, settings):
    gc.collect()
    before = torch.cuda.memory_allocated()
    with opened(device="cuda", **settings) as engine:
        assert_plain(engine, [FIRST])
        graphs, reserved = {*engine._backend._graphs._captured}, torch.cuda.memory_reserved()
        engine.sleep()
        assert torch.cuda.memory_allocated() - before < 1 << 16 and torch.cuda.memory_reserved() < reserved
        monkeypatch.setattr("triton.JITFunction._do_compile", lambda kernel, *_: pytest.fail(f"{kernel} compiles"))
        assert_plain(engine, [SECOND])
        assert engine._backend._graphs._captured.keys() == graphs
