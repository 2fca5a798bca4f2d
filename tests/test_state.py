"""State is declared once: the plan is what gets allocated, and saved bytes are the same on every device."""

import numpy as np
import pytest
import torch

from strata import Config, Engine
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.gpu.state import DeviceState, _small_weights
from strata.gpu.store import GpuStore
from strata.models import FAMILIES
from strata.ops import SamplingParams, Span
from tests.spec.support import SEEDED, ask, noise, said, together, watch_steps
from tests.test_families import FIXTURES

PAGES, OTHER_PAGES = np.array([0, 1], np.int32), np.array([3, 2], np.int32)
# Each step's start, tokens, drafts, and accepted drafts to replay. The second page begins among the drafts.
STEPS = [(0, 60, 0, 0), (60, 4, 3, 0), (63, 3, 2, 2), (66, 1, 0, 2)]
on_a_gpu = pytest.mark.gpu


def engine_for(family, **settings):
    head = FIXTURES / family / "mtp.gguf"
    common = {"max_context": 128, "kv_pool": 256, "parallel": 2, "threads": 1, "mtp": head if head.exists() else None}
    return Engine(FIXTURES / family / "model.gguf", Config(**common | settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_allocates_what_is_planned(family):
    with engine_for(family, device="cpu", kv="int16") as engine:
        plan, ops = engine.plan, engine._loaded()._ops
        assert sum(array.nbytes for arrays in ops.state.values() for array in arrays.values()) == plan.kv_cache
        assert ops.states.entry_bytes == plan.state
        for slabs, planned in ((ops._dense, plan.all_weights), (ops.experts._decoded, plan.all_experts)):
            assert sum(groups.nbytes for groups in slabs._kept.values()) == planned


@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_allocate_what_is_planned(gpu, family):

    engine = engine_for(family, device="cuda", kv_resident=64)
    plan, inventory = engine.plan, engine.stages[0].network.inventory
    state = DeviceState(inventory, plan.capacity, gpu, Workers(1), silent)
    held = sum(tensor.nbytes for tensors in state.tensors.values() for tensor in tensors.values())
    small = sum(values.nbytes for part in inventory.stateful for _, values in _small_weights(part))
    assert sum(cache.host.memory.nbytes for cache in state.kv.values() if cache.host) == plan.host_kv > 0
    assert (held - small - plan.host_kv, state.states.entry_bytes) == (plan.kv_cache, plan.state)
    assert sum(weights.nbytes for weights in state.weights.values()) == plan.capacity.matrix_bytes
    assert state.experts._memory.nbytes == plan.capacity.expert_bytes
    state.host.close()


def test_a_saved_entry_crosses_in_pieces(gpu, monkeypatch):
    monkeypatch.setattr("strata.gpu.store.STORE_BYTES", 10)
    data = np.arange(27, dtype=np.uint8)
    arrays = [torch.zeros((2, size), dtype=torch.uint8, device=gpu.device) for size in (4, 8, 12, 3)]
    store = GpuStore([[array] for array in arrays], gpu, Workers(1))
    store.load(1, data)
    assert torch.cat(arrays, 1).tolist() == [[0] * 27, data.tolist()]
    assert store.save(1).tolist() == data.tolist()


def logits_of(backend, step, pages=PAGES, slot=0):
    start, count, drafts, replay = step
    tokens = noise(70, 0)
    where = {"slot": slot, "drafts": drafts, "replay": replay, "before": tokens[max(start - 7, 0) : start]}
    span = Span(tokens[start : start + count], start, pages, wants_logits=True, **where)
    return backend.sample(backend.launch([span]), [span]).result()[0].logits.tobytes()


def drafts_of(backend):
    """A draft head has pages and state of its own, which no logit depends on."""
    span = Span([5], 67, PAGES, [SamplingParams()])
    return [(draft.token, draft.confidence) for draft in backend.draft([span], 2).result()[0]]


def copy(source, target, *, back=False):
    """The other back end holds the sequence in other pages and in another slot."""
    for kind, here, there in [("states", 0, 1), *(("pages", *pair) for pair in zip(PAGES, OTHER_PAGES, strict=True))]:
        first, second = (there, here) if back else (here, there)
        getattr(target, kind).load(int(second), getattr(source, kind).save(int(first)))


def check_moving(kv, **other):
    """numpy hands over with drafts to replay, and takes the sequence back with other drafts to replay."""
    with engine_for("qwen4exp", device="cpu", kv=kv) as engine, engine_for("qwen4exp", kv=kv, **other) as elsewhere:
        here, there = engine._loaded(), elsewhere._loaded()
        want = [logits_of(here, step) for step in STEPS], drafts_of(here)
        got = [logits_of(here, step) for step in STEPS[:2]]
        copy(here, there)
        engine.close()
        got.append(logits_of(there, STEPS[2], OTHER_PAGES, 1))
        copy(there, here := engine._loaded(), back=True)
        got.append(logits_of(here, STEPS[3]))
        assert (got, drafts_of(here)) == want


@pytest.mark.parametrize(
    ("kv", "other"),
    [
        pytest.param("int8", {"device": "cuda"}, marks=on_a_gpu),
        pytest.param("int16", {"device": "cuda", "kv_resident": 192}, marks=on_a_gpu),
        pytest.param("int16", {"devices": "cuda:0,cpu,cuda:0"}, marks=on_a_gpu),
    ],
    ids=["int8", "int16 with a host page", "stages"],
)
def test_a_sequence_moves_between_numpy_and_the_kernels(gpu, kv, other):
    """property/test_hybrid.py does the same for each kind of state, in the interpreter too."""
    check_moving(kv, **other)


@pytest.mark.parametrize(("kv", "split"), [("int8", "1,3"), ("int16", "2,1,1")])
def test_a_sequence_moves_between_one_device_and_a_pipeline(kv, split, cluster):
    check_moving(kv, devices=",".join("cpu" for _ in split.split(",")), split=split)


def test_the_declaration_is_enough_to_load_a_state_under_another_spec():
    """Only the rings change, and a ring's rows go by position. The new window must hold the drafts to replay."""
    with engine_for("qwen4exp", device="cpu") as engine, engine_for("qwen4exp", device="cpu", spec=8) as wider:
        here, there, inventory = engine._loaded(), wider._loaded(), engine.stages[0].network.inventory
        for step in STEPS[:2]:
            logits_of(here, step)
        data, pieces, stop = here.states.save(0), [], STEPS[2][0]
        declared = (inventory.state("sequence", each.plan.capacity) for each in (engine, wider))
        for (_, _, old), (_, _, new) in zip(*declared, strict=True):
            rows, data = data[: old.entry_bytes].reshape(old.shape[0], -1), data[old.entry_bytes :]
            if old.ring:
                positions, saved = np.arange(stop - len(rows), stop), rows
                rows = np.zeros((new.shape[0], saved.shape[1]), np.uint8)
                rows[positions % len(rows)] = saved[positions % len(saved)]
            pieces.append(rows.ravel())
        there.states.load(0, np.concatenate(pieces))
        there.pages.load(0, here.pages.save(0))
        assert logits_of(there, STEPS[2]) == logits_of(here, STEPS[2])


@pytest.mark.parametrize(
    ("family", "device"),
    [("llama", "cpu"), pytest.param("llama", "cuda", marks=on_a_gpu), pytest.param("qwen4exp", "cuda", marks=on_a_gpu)],
)
def test_a_context_of_256_decodes_100_streams_in_one_step(monkeypatch, family, device):
    requests = [ask(noise(1 + seed % 4, seed), 2, SEEDED, ignore_eos=True) for seed in range(100)]
    with engine_for(family, device="cpu", max_context=256, kv_pool=None, spec=0, prompt_cache=0) as engine:
        alone = [said(engine.generate(request)) for request in requests]
    with engine_for(family, device=device, max_context=256, kv_pool=6400, parallel=100, spec=0) as engine:
        steps = watch_steps(engine, monkeypatch)
        assert [said(answer) for answer in together(engine, requests)] == alone
    assert max(sum(len(span.tokens) == 1 and span.start > 0 for span in spans) for spans in steps) == 100
