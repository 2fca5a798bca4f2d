"""Memory that is refused in a step or a load fails the requests concerned, and in the prefix cache none."""

import errno
import mmap
import threading

import numpy as np
import pytest
import torch

from strata import Config, Engine
from strata.cpu import weights as cpu_weights
from strata.cpu.ops import CpuOps
from strata.errors import OutOfMemoryError, out_of_ram, ram_errors
from strata.gpu.ops import GpuOps
from strata.gpu.weights import WeightLoader
from strata.ops.state import ArrayStore
from tests.faults.support import begin, every_device, every_model, fail, failure
from tests.spec.support import CONTEXT, SEEDED, TRAINED, ask, assert_plain, audit, chat, noise, reused, together

NO_VRAM = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")


def test_refusals_of_the_system_are_told_from_other_errors():
    for refuse in (lambda: np.empty(1 << 60, np.uint8), lambda: mmap.mmap(-1, 1 << 60)):
        with pytest.raises(OutOfMemoryError, match="ran out of memory"), ram_errors():
            refuse()
    for other in (OSError(errno.EIO, "Input/output error"), RuntimeError("a bug")):
        with pytest.raises(type(other)), ram_errors():
            raise other


@pytest.mark.parametrize("call", [0, 1], ids=["first layer", "later layer"])
def test_in_a_step(engines, place, monkeypatch, call):
    """A long prompt joins an answer. A third request waits, and is not concerned."""
    engine = engines(parallel=2)
    requests = [ask(chat(), 8, SEEDED), ask(noise(40, 0), 4), ask(noise(9, 1), 4)]
    ids = [begin(engine, requests[0]), *map(engine.submit, requests[1:])]
    with monkeypatch.context() as patch:
        ops, error = (CpuOps, MemoryError()) if place == "numpy" else (GpuOps, NO_VRAM)
        fail(patch, ops, "delta_net", error, [call])
        if place != "numpy":
            patch.setattr(engine._backend._graphs, "_captured", {})  # a graph takes no memory as it runs
        ended = [update for update in engine.step() if update.finish]
    assert [update.request_id for update in ended] == ids[:2] and engine.waiting == 1
    assert all(failure(update, OutOfMemoryError, "out of memory") for update in ended)
    engine.cancel(ids[2])
    engine.step()
    assert_plain(engine, requests)


def test_in_the_draft_head(monkeypatch):
    request = ask(chat(), 8, SEEDED)
    with Engine(TRAINED, Config(device="cpu", max_context=CONTEXT, threads=1, spec_fixed=True)) as engine:
        fail(monkeypatch, CpuOps, "score", MemoryError(), [1])
        assert failure(*together(engine, [request]), OutOfMemoryError)
        assert_plain(engine, [request])


@every_device
def test_in_a_load(monkeypatch, device):
    threads, request = set(threading.enumerate()), ask(chat(), 8, SEEDED)
    with Engine(TRAINED, Config(device=device, max_context=CONTEXT, threads=2)) as engine:
        with monkeypatch.context() as patch:
            where = (cpu_weights, "decode", MemoryError()) if device == "cpu" else (WeightLoader, "flush", NO_VRAM)
            fail(patch, *where)
            with pytest.raises(OutOfMemoryError, match="out of memory"):
                engine.load()
            assert failure(*together(engine, [request]), OutOfMemoryError)
        assert set(threading.enumerate()) <= threads
        assert_plain(engine, [request])


def test_a_thread_that_cannot_be_started(monkeypatch):
    with Engine(TRAINED, Config(device="cpu", max_context=CONTEXT, threads=2)) as engine:
        with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError):
            fail(patch, threading.Thread, "start", RuntimeError("can't start new thread"), [1])
            engine.load()
        assert_plain(engine, [ask(chat(), 8, SEEDED)])


def test_a_copy_for_the_prefix_cache_is_refused_in_our_words():
    vast = np.broadcast_to(np.uint8(0), (1, 1 << 60))
    with pytest.raises(OutOfMemoryError):
        ArrayStore([[vast]]).save(0)


@every_model
def test_in_a_checkpoint(engines, monkeypatch, model):
    engine, tokens = engines(model), noise(70, 2)
    assert_plain(engine, [ask(tokens[:20], 0)], model)
    with monkeypatch.context() as patch:
        failed = fail(patch, engine._backend.states, "save", out_of_ram())
        assert_plain(engine, [ask(tokens, 3)], model, between=lambda: audit(engine))
    assert failed and 19 <= reused(*assert_plain(engine, [ask(tokens, 3)], model)) <= 64


@every_model
def test_in_moving_a_page_to_host_memory(engines, monkeypatch, model):
    """The second prompt pushes the first out of the pool. Bringing that back finds no room for the second."""
    engine, first, second = engines(model, max_context=192), noise(129, 3), noise(129, 4)
    assert_plain(engine, [ask(first, 1), ask(second, 1)], model)
    with monkeypatch.context() as patch:
        failed = fail(patch, engine._backend.pages, "save", out_of_ram())
        assert reused(*assert_plain(engine, [ask(first, 1)], model, between=lambda: audit(engine))) == 128
    assert failed and reused(*assert_plain(engine, [ask(second, 1)], model)) == 0


def test_in_making_room_for_the_very_sequence_that_is_lost(engines, monkeypatch):
    """Its first page is in host memory, and its last is the one that must leave the pool to let that in."""
    engine, tokens = engines(max_context=192), noise(70, 2)
    assert_plain(engine, [ask(tokens, 0), ask(noise(9, 1), 0)])
    cache = engine._allocator.cache
    first, last = cache.find("", tokens[:-1]).path
    cache._move(first, None, engine._backend.pages.save(first.page))
    assert_plain(engine, [ask(noise(9, 5), 0)])
    assert not cache.pages.free and next(iter(cache._pooled)) is last
    failed = fail(monkeypatch, engine._backend.pages, "save", out_of_ram(), [1])
    assert reused(*assert_plain(engine, [ask(tokens, 3)], between=lambda: audit(engine))) == 69 and failed
