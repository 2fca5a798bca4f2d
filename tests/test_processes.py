"""The numpy path's products and attention: in any blocks, and in helper processes, which must fail and end cleanly."""

import copy
import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from strata import Config, Engine, Request, Sampling
from strata.cpu import attention, matmul, processes, products, shared_file, weights, workers
from strata.cpu.activations import Deferred, quantize_activations
from strata.cpu.decode import decode
from strata.cpu.semaphores import Semaphore
from strata.errors import OutOfMemoryError
from strata.ops import Attention, Matrix, Span
from strata.quant.types import WeightType
from tests.synthetic import Model, capacity, random_tensor

KINDS = [WeightType[name] for name in ("Q8_0", "Q4_K", "Q2_K", "Q6_K", "IQ3_S", "BF16")]
REQUEST = Request(prompt=range(20, 40), max_new=3, sampling=Sampling(seed=0), logits=True, cache_prompt=False)

needs_helpers = pytest.mark.skipif(sys.platform != "linux", reason="helper processes need Linux")


def by_definition(x, tensor):
    """docs/arithmetic.md's formula, with integers for all sums."""
    decoded = decode(tensor)
    if decoded.scales is None:
        totals = (256 * x.wide[:, 0].astype(int) + x.wide[:, 1]) @ decoded.codes.T.astype(int)
        return totals.astype(np.float32) * decoded.units * x.units[:, 1:]
    codes = 32 * x.codes.astype(int) + x.rests * (tensor.type is WeightType.Q8_0)
    sums = [(np.einsum("rgk,gko->gro", codes.reshape(*x.scales.shape, 32), decoded.codes) / 32, decoded.scales)]
    if decoded.offset_scales is not None:
        steps = np.ones((1, 2, 1), int) if decoded.offset_steps is None else decoded.offset_steps
        sums.append((np.einsum("rgk,gko->gro", x.sums.astype(int), steps), decoded.offset_scales))
    terms = [np.rint(s.astype(np.float32) * (dw[:, None] * x.scales.T[..., None])).astype(int) for s, dw in sums]
    return np.sum(terms, axis=(0, 1)).astype(np.float32) * decoded.units * x.units[:, :1]


@pytest.mark.parametrize(
    ("floats", "terms"), [(1, 1), (3 * 32 * 40, 7 * 40), (3 * 32 * 40, 2 * 40), (1 << 20, 1 << 20)]
)
@pytest.mark.parametrize("sources", [[2], [4, 0, 0, 3, 1]])
def test_no_blocking_changes_a_bit(monkeypatch, floats, terms, sources):
    monkeypatch.setattr(products, "_BLOCK_WEIGHTS", floats)
    monkeypatch.setattr(products, "_BLOCK_TERMS", terms)
    rows = np.random.default_rng(0).standard_normal((5, 512), np.float32)
    rows[4] = np.arange(512) % 32 * 131 / 64  # rounding ties, once each group's peak is 127
    rows[4, ::32] = 127
    x = quantize_activations(rows)
    matrix = Matrix(tuple(random_tensor(kind, (40, 512), 0) for kind in KINDS))
    blocks, uncached = [(range(len(sources)), weights.slabs(matrix))], weights.DecodedSlabs(0, evict=False)
    wanted = np.hstack([by_definition(x, part) for part in matrix.parts])[sources]
    for inputs in (x, Deferred(rows)):
        got = matmul.multiply(inputs, blocks, matrix.outputs, uncached, workers.Workers(1), sources)
        assert got.tobytes() == wanted.tobytes()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its path, and the request's logits on one thread."""
    path = Model(types=tuple(KINDS), layers=1).write(tmp_path_factory.mktemp("processes") / "model.gguf")
    with Engine(path, Config(device="cpu", threads=1)) as engine:
        return path, engine.generate(REQUEST).logits.tobytes()


@pytest.fixture
def start(model, monkeypatch):
    """Loads an engine that treats the tiny model as a large one, on a machine of three cores."""
    monkeypatch.setattr(workers, "available_cores", lambda: 3)
    monkeypatch.setattr(workers, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(matmul, "_LEAST_SHARED", 1)
    monkeypatch.setattr(weights, "LEAST_WEIGHTS", 1)
    monkeypatch.setattr(attention, "_SHARED_BYTES", range(1 << 30))
    engines = []

    def load(**settings):
        engines.append(Engine(model[0], Config(device="cpu", threads=3, **settings)))
        engines[-1].load()
        return engines[-1]

    yield load
    for engine in engines:
        engine.close()


def team_of(engine):
    return engine._backend._ops._dense.processes


def answers_as_one_thread(engine, model):
    return engine.generate(REQUEST).logits.tobytes() == model[1]


@needs_helpers
@pytest.mark.parametrize("settings", [{}, {"expert_cache": 2}], ids=["all shared", "experts on threads"])
def test_helpers_give_the_same_bits_and_end_with_the_engine(start, model, monkeypatch, settings):
    maps = Path("/proc/self/maps")
    earlier = maps.read_text().count("strata-weights")
    engine = start(**settings)
    started = [psutil.Process(helper.pid) for helper in team_of(engine)._helpers]
    monkeypatch.setattr(Semaphore, "take", lambda self: False)  # in this process only, so helpers do the other shares
    assert len(started) == 2 and answers_as_one_thread(engine, model)
    engine.close()
    assert not any(helper.is_running() for helper in started)
    assert maps.read_text().count("strata-weights") <= earlier


@needs_helpers
@pytest.mark.parametrize("window", [None, 70])
def test_attention_on_a_copy_of_the_pages_gives_the_same_bits(monkeypatch, window):
    monkeypatch.setattr(attention, "_SHARED_BYTES", range(1 << 30))
    rng, alone, team = np.random.default_rng(0), workers.Workers(1), workers.Workers(1)
    team.processes = processes.Processes(1, 1)
    team.processes.count = 8  # cuts the blocks as for so many
    shape = {"heads": 6, "kv_heads": 3, "width": 16, "rates": rng.integers(0, 1 << 60, 8), "window": window}
    layer = Attention(**shape, scale=0.5, interleaved=True, norm_weight=None, epsilon=1e-6)
    room = capacity()
    state = {
        name: rng.uniform(-100, 100, (array.entries(room), *array.shape)).astype(array.dtype)
        for name, array in layer.state(room).items()
    }
    state["scales"] /= 1e4
    pages = rng.permutation(16).astype(np.int32)
    spans = [Span([0], 400, pages[:8], slot=0), Span([0] * 9, 60, pages[8:], slot=1)]
    qkv = rng.standard_normal((10, 12 * 16), np.float32)
    got, wanted = (attention.attend(qkv, layer, copy.deepcopy(state), spans, each) for each in (team, alone))
    assert got.tobytes() == wanted.tobytes()


@needs_helpers
def test_a_forked_copy_computes_alone(start, model, monkeypatch):
    engine = start()
    monkeypatch.setattr(os, "getpid", lambda: 1)
    monkeypatch.setattr(Semaphore, "take", None)
    assert answers_as_one_thread(engine, model)


@needs_helpers
def test_a_helper_that_dies_with_a_share_fails_nobody(start, model, monkeypatch):
    engine, take = start(), Semaphore.take
    victims = team_of(engine)._helpers[:]
    for victim in victims:
        victim.send_signal(signal.SIGSTOP)

    def lose_a_share(semaphore):
        if victims and take(semaphore):
            victims[0].kill()
            victims.clear()
        return take(semaphore)

    monkeypatch.setattr(Semaphore, "take", lose_a_share)
    assert answers_as_one_thread(engine, model)
    assert not victims and len(team_of(engine)._helpers) == 1


@needs_helpers
def test_an_error_in_the_middle_of_a_product_leaves_no_trace(start, model, monkeypatch):
    engine = start()

    def fail(self):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError, match="ran out of memory"):
        patch.setattr(Semaphore, "take", fail)
        engine.generate(REQUEST)
    monkeypatch.setattr(Semaphore, "take", lambda self: False)
    assert answers_as_one_thread(engine, model) and len(team_of(engine)._helpers) == 2


@needs_helpers
@pytest.mark.parametrize(
    "refused", [(shared_file, "_anonymous_file"), (subprocess, "Popen")], ids=["memory", "processes"]
)
def test_a_system_that_refuses_them_still_answers(start, model, monkeypatch, refused):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(*refused, refuse)
    assert answers_as_one_thread(start(), model)


@needs_helpers
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_helpers_end_quietly_with_their_parent(ending):
    script = (
        "import contextlib, signal, time\n"
        "from strata.cpu.processes import Processes\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "team = Processes(2, 1)\n"
        "with contextlib.suppress(KeyboardInterrupt):\n"
        "    print(team._helpers[0].pid, flush=True)\n"
        "    time.sleep(600)\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], process_group=0, **pipes) as parent:
        assert psutil.pid_exists(int(parent.stdout.readline()))
        os.killpg(parent.pid, ending)  # as a terminal does
        assert parent.communicate(timeout=120) == (b"", b"")  # the helper holds stderr open until it ends


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 3), ("9900000 100000", 8)])
def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path, quota, cores):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert workers.available_cores() == cores
