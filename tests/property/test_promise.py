"""The promise: whatever else happens in the engine, a request gets the bytes that it gets alone, token by token."""

import functools
import signal
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from strata import Completion, Config, Engine, Request, Sampling
from strata.quant.types import WeightType
from tests.conftest import COMPILED
from tests.property.support import examples
from tests.spec.support import audit, overlapping, with_free_drafts
from tests.synthetic import Model
from tests.test_families import FIXTURES

CONTEXT = 192  # three pages, so that requests preempt each other
MODEL = Model(
    types=(WeightType.Q4_1, WeightType.IQ4_NL, WeightType.IQ4_NL, WeightType.BF16, WeightType.Q8_0),
    width=32,
    hidden=32,
    heads=2,
    kv_heads=1,
    vocabulary=260,
)
HYBRID = FIXTURES / "qwen4exp/model.gguf"
HEAD = HYBRID.with_name("mtp.gguf")
LENGTHS = [63, 1, 5, 20, 64, 127, 189]
SAMPLINGS = (
    Sampling(temperature=0, seed=0),
    Sampling(seed=1),
    Sampling(top_k=20, top_p=0.9, min_p=0.02, temperature=0.7, repeat_penalty=1.3, logit_bias={7: 3.0}, seed=2),
    Sampling(temperature=3, frequency_penalty=0.2, logit_bias={7: 60.0, 8: 60.0}, seed=17),  # lookups often hit
    Sampling(temperature=2, top_k=2, logit_bias={7: 100.0, 8: 100.0}, seed=4),  # so does a random head
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return MODEL.write(tmp_path_factory.mktemp("promise") / "model.gguf")


def make_request(length, max_new, sampling, logits, fork=0):
    """All prompts share their first `fork` tokens."""
    shared, private = (
        np.random.default_rng(seed).integers(0, MODEL.vocabulary, length).tolist() for seed in (0, length)
    )
    prompt = shared[:fork] + private[fork:]
    return Request(
        prompt=prompt, max_new=max_new, sampling=SAMPLINGS[sampling], ignore_eos=True, logprobs=2, logits=logits
    )


def plainly(model, kv, prefill, request):
    limits = {"max_context": CONTEXT, "prefill": prefill, "parallel": 1, "threads": 1}
    with Engine(model, Config(device="cpu", kv=kv, spec=0, prompt_cache=0, **limits)) as engine:
        return engine.generate(request)


@functools.cache
def token_by_token(model, kv, length, fork):
    return plainly(model, kv, 1, make_request(length, 0, 0, True, fork)).logits


@functools.cache
def alone(model, kv, length, max_new, sampling, fork=0):
    answer = plainly(model, kv, CONTEXT, make_request(length, max_new, sampling, True, fork))
    assert answer.logits[:length].tobytes() == token_by_token(model, kv, length, fork).tobytes()
    return answer


class Traffic(RuleBasedStateMachine):
    def __init__(self, model, device, lengths, windows, seen):
        super().__init__()
        self.model, self.device, self.lengths, self.windows = model, device, lengths, windows
        self.engine, self.pending, self.seen = None, {}, seen

    @initialize(
        kv=st.sampled_from(["int8", "int16"]),
        prefill=st.sampled_from([CONTEXT, 37, 70]),
        parallel=st.sampled_from([3, 2, 5]),
        cache=st.sampled_from([3, "auto", 0, 1, 7]),
        pcie_frac=st.sampled_from([1.0, 0.5, 0.0]),
        threads=st.integers(1, 3),
        prompt_cache=st.sampled_from(["auto", "20KiB", "300KiB", 0]),
        fixed=st.sampled_from([True, True, False]),
        head=st.booleans(),
        overlap=st.booleans(),
        data=st.data(),
    )
    def start(self, kv, prefill, parallel, cache, pcie_frac, threads, prompt_cache, fixed, head, overlap, data):
        limits = {"max_context": CONTEXT, "prefill": prefill, "parallel": parallel, "threads": threads}
        limits |= {"spec": data.draw(st.sampled_from(self.windows)), "spec_fixed": fixed, "suffix_draft": 1}
        limits |= {"prompt_cache": prompt_cache, "mtp": HEAD if self.model == HYBRID and head else None}
        limits |= {"devices" if "," in self.device else "device": self.device}
        self.engine = Engine(self.model, Config(kv=kv, expert_cache=cache, pcie_frac=pcie_frac, **limits))
        self.scheduler, self.allocator = self.engine._scheduler, self.engine._allocator
        if overlap:
            overlapping(self.engine)
        self.submit_one(self.lengths[0], 5, 3, True, CONTEXT)
        self.step()
        self.submit_one(self.lengths[0], 1, 1, False, CONTEXT)  # so that even the shortest run can reuse a prefix

    @rule(
        data=st.data(),
        max_new=st.sampled_from([5, 0, 1]),
        sampling=st.sampled_from([3, 0, 1, 2]),
        logits=st.booleans(),
        forks=st.booleans(),
        copies=st.sampled_from([1, 1, 3]),
    )
    def submit(self, data, max_new, sampling, logits, forks, copies):
        length = data.draw(st.sampled_from(self.lengths))
        self.submit_one(length, max_new, sampling, logits, length * 2 // 3 if forks else CONTEXT, copies)

    def submit_one(self, length, max_new, sampling, logits, fork, copies=1):
        want = alone(self.model, self.engine.config.kv, length, max_new, sampling, fork)
        for request_id in self.engine.submit_group([make_request(length, max_new, sampling, logits, fork)] * copies):
            self.pending[request_id] = want, logits, []

    @precondition(lambda self: self.pending)
    @rule(data=st.data())
    def cancel(self, data):
        self.engine.cancel(data.draw(st.sampled_from(sorted(self.pending))))

    @precondition(lambda self: self.allocator.running)
    @rule(data=st.data())
    def preempt(self, data):
        self.allocator.preempt([*self.allocator.running][data.draw(st.integers(0, len(self.allocator.running) - 1))])

    @precondition(lambda self: self.engine.busy)
    @rule(rows=st.integers(1, CONTEXT))
    def step_in_another_chunk(self, rows):
        usual, self.scheduler.step_rows = self.scheduler.step_rows, min(rows, self.scheduler.step_rows)
        self.step()
        self.scheduler.step_rows = usual

    @precondition(lambda self: self.engine.busy)
    @rule()
    def step(self):
        for update in self.engine.step():
            want, logits, updates = self.pending[update.request_id]
            updates.append(update)
            if update.finish:
                del self.pending[update.request_id]
                self.compare(Completion.gather(updates), want, logits)

    def compare(self, got, want, logits):
        timings = got.finish.timings
        self.seen.update(reused=timings.cache_n, drafted=timings.draft_n, accepted=timings.draft_n_accepted)
        got_logits = b"" if got.logits is None else got.logits.tobytes()
        if got.finish.reason == "cancelled":
            assert repr(got.choices) == repr(want.choices[: len(got.choices)])
            assert want.logits.tobytes().startswith(got_logits)
        else:
            assert (repr(got.choices), got.text, got.finish.reason) == (repr(want.choices), want.text, "length")
            assert got_logits == (want.logits.tobytes() if logits else b"")

    @invariant()
    def the_books_agree(self):
        audit(self.engine)

    def teardown(self):
        if self.engine:
            with self.engine:
                while self.engine.busy:
                    self.step()
                audit(self.engine)
                assert not self.pending
                assert self.engine.free_pages == self.engine.plan.capacity.pages


def run(model, device, lengths, runs, steps, windows=(4, 2, 8, 0)):
    run_each([model], device, lengths, runs, steps, windows)


def run_each(models, device, lengths, runs, steps, windows):
    """Prefixes must really have been reused, and drafts both accepted and rejected."""
    seen = Counter()
    for model in models:
        machine = functools.partial(Traffic, model, device, lengths, windows, seen)
        run_state_machine_as_test(machine, settings=settings(examples(runs), stateful_step_count=steps))
    assert seen["reused"] and 0 < seen["accepted"] < seen["drafted"], seen


def test_on_numpy(model):
    run(model, "cpu", LENGTHS, 30, 25)


def test_recurrent_state_on_numpy():
    run(HYBRID, "cpu", [37, 1, 2, 5, 64], 10, 25)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_verifications_launched_early(device, monkeypatch):
    """Answers are long enough for a head's rounds to follow each other."""
    monkeypatch.setattr("strata.spec.speculator._SETTLED_ROUNDS", 0)
    seen = Counter()

    class Drafting(Traffic):
        @initialize(window=st.sampled_from([2, 4]), cache=st.sampled_from(["auto", 7]))
        def start(self, window, cache):
            config = Config(device=device, mtp=HEAD, spec=window, expert_cache=cache, max_context=CONTEXT, threads=1)
            self.engine = with_free_drafts(Engine(HYBRID, config))
            self.scheduler, self.allocator = self.engine._scheduler, self.engine._allocator
            self.submit_one(self.lengths[0], 24, 4, True, CONTEXT)

        @rule(length=st.sampled_from([2, 55]), logits=st.booleans())
        def submit(self, length, logits):
            self.submit_one(length, 24, 4, logits, CONTEXT)

        @rule()
        def step_thrice(self):
            for _ in range(3):
                self.step()
                seen.update(early=any(seq.in_flight and seq.replay for seq in self.allocator.running))

    machine = functools.partial(Drafting, HYBRID, device, [55], None, seen)
    run_state_machine_as_test(machine, settings=settings(examples(4), stateful_step_count=20))
    assert seen["early"] and 0 < seen["accepted"] < seen["drafted"], seen


def test_with_several_steps_in_a_pipeline(model, cluster):
    run(model, "cpu,cpu", [63, 1], 3, 14)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_other_families(device):
    """Their sliding windows are 24 tokens."""
    models = [FIXTURES / family / "model.gguf" for family in ("gemma4", "gpt-oss", "qwen3next")]
    run_each(models, device, [27, 2, 66], 3, 16, (4, 8))


def test_on_kernels(model, gpu):
    """The interpreter takes seconds for a step, so it gets less traffic."""
    run(model, "cuda", *((LENGTHS, 60, 30, [4, 0]) if COMPILED else ([3, 1, 18], 1, 5, [3])))


def test_across_a_page_on_kernels(model, gpu):
    with Engine(model, Config(device="cuda", prefill=40, expert_cache=7)) as engine:
        got, want = engine.generate(make_request(64, 2, 2, logits=True)), alone(model, "int8", 64, 2, 2)
    assert (got.logits.tobytes(), got.choices) == (want.logits.tobytes(), want.choices)


@pytest.mark.gpu
def test_recurrent_state_on_kernels():
    run(HYBRID, "cuda", LENGTHS, 25, 30, [4])


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", 9])
def test_no_request_compiles_a_kernel_or_captures_a_graph(monkeypatch, cache):
    config = Config(device="cuda", expert_cache=cache, parallel=20, prefill=300, mtp=HEAD, spec_fixed=True)
    with Engine(HYBRID, config) as engine:
        engine.load()
        monkeypatch.setattr("triton.JITFunction._do_compile", lambda kernel, *_: pytest.fail(f"{kernel} compiles"))
        monkeypatch.setattr("strata.gpu.graphs.Graphs.capture", lambda _, shape, work: pytest.fail(f"{shape} is new"))
        for length in (*range(1, 70), 129, 257, 301, 500):
            engine.generate(make_request(length, 2, length % 3, logits=length % 2 == 0))
            engine.embed([[1] * length])
        for length in range(1, 21):
            engine.submit(make_request(length, length, 1, logits=False))
        while engine.busy:
            engine.step()


@pytest.mark.gpu
def test_ctrl_c_while_a_graph_is_captured(monkeypatch):
    from strata.gpu import moe

    def route(*args, usual=moe.route, **options):
        if moe.torch.cuda.is_current_stream_capturing():
            signal.raise_signal(signal.SIGINT)
        return usual(*args, **options)

    request, usual = make_request(5, 3, 1, logits=True), signal.signal(signal.SIGINT, signal.default_int_handler)
    with Engine(HYBRID, Config(device="cuda", expert_cache=9, prompt_cache=0)) as engine:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(moe, "route", route)
            engine.load()
        signal.signal(signal.SIGINT, usual)
        for _ in range(2):
            assert engine.generate(request).logits.tobytes() == alone(HYBRID, "int8", 5, 3, 1).logits.tobytes()


def test_an_interrupted_step_leaves_no_trace_in_recurrent_state(monkeypatch):
    with Engine(HYBRID, Config(device="cpu")) as engine:
        engine.submit(make_request(5, 3, 1, logits=True))
        updates = engine.step() + engine.step()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("strata.cpu.ops.CpuOps.attend", mock.Mock(side_effect=KeyboardInterrupt))
            engine.step()
        while engine.busy:
            updates += engine.step()
    assert Completion.gather(updates).logits.tobytes() == alone(HYBRID, "int8", 5, 3, 1).logits.tobytes()
