"""The expert cache: whatever it decides, every needed expert's address holds that expert's bytes."""

import ctypes
import functools
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from strata import Config, Engine, Request, Sampling
from strata.cpu.workers import Workers
from strata.formats.progress import silent
from strata.gpu.experts.cache import CachedExperts
from strata.gpu.experts.host import BounceBuffer, HostExperts, expert_size, kept_in_ram
from strata.gpu.experts.usage import save_usage
from strata.gpu.pinned import PinnedAllocator
from strata.gpu.state import DeviceState
from strata.gpu.weights import WeightLoader
from strata.kernels.matmul.panels import Routes
from strata.ops import ADMISSION_ROWS, Experts, Matrix
from strata.quant.types import WeightType
from tests.conftest import COMPILED
from tests.property.support import examples, pack, seeds, to_gpu
from tests.synthetic import Model, capacity, random_tensor
from tests.test_engine import GIB, plan, snug
from tests.test_families import FIXTURES

COUNT, TOP_K = 6, 2
UNTIED = FIXTURES / "qwen4exp/model.gguf"  # its output head is not its embedding
REQUEST = Request(prompt=[5, 6, 7], max_new=2, sampling=Sampling(seed=0), ignore_eos=True, logits=True)


def layer(kind, seed):
    return Experts(*(Matrix((random_tensor(kind, (COUNT, rows, 32), seed + rows),)) for rows in (64, 32)), TOP_K, None)


LAYERS = [layer(WeightType.Q4_0, 0), layer(WeightType.Q8_0, 1), layer(WeightType.Q4_0, 2)]
WHOLE = sum(COUNT * expert_size(experts) for experts in LAYERS)


def make_cache(gpu, layers, budget, pcie_frac=1.0, idle=0, **limits):
    """Steps of up to 32 rows leave `idle` bytes of scratch memory to the cache, and longer ones need it all."""
    scratch = {"scratch_bytes": idle, "idle_scratch": (idle,) * 6, "lent_bytes": idle}
    limits, workers = capacity(expert_bytes=budget, pcie_frac=pcie_frac, **scratch | limits), Workers(2)
    allocator, loader = (
        PinnedAllocator(gpu, workers, limits.pin_bytes),
        WeightLoader(gpu.device, workers, lambda size: None),
    )
    gpu.free_bytes()  # pinning needs CUDA to have started
    homes = HostExperts(layers, limits, allocator, BounceBuffer(layers, limits.bounce_bytes, allocator), loader)
    with warnings.catch_warnings(action="ignore"):
        cache = CachedExperts(layers, homes, gpu, limits)
    cache.open()
    return cache


def routes_to(gpu, choices, count=COUNT):
    counts = np.bincount(np.ravel(choices), minlength=count).astype(np.int32)
    lists = np.array([np.resize(np.flatnonzero(np.ravel(choices) == e), len(choices)) for e in range(count)], np.int32)
    return Routes(choices=torch.tensor(choices), gates=None, counts=to_gpu(gpu, counts), lists=to_gpu(gpu, lists))


def read(gpu, address, size):
    out = ctypes.create_string_buffer(size)
    if gpu.is_cuda:
        assert ctypes.CDLL("libcuda.so.1").cuMemcpy(out, ctypes.c_uint64(address), ctypes.c_size_t(size)) == 0
    else:
        ctypes.memmove(out, address, size)
    return out.raw


@examples(60 if COMPILED else 10)
@given(
    seed=seeds,
    budget=st.integers(0, WHOLE - 1),
    idle=st.integers(0, WHOLE),
    pcie_frac=st.sampled_from([1.0, 0.5, 0.0]),
    steps=st.lists(st.sampled_from([1, 2, 9, 33, 48]), min_size=4, max_size=7),
)
@example(seed=0, budget=WHOLE * 3 // 4, idle=0, pcie_frac=1.0, steps=[9, 48, 1, 33, 2, 48, 9])
@example(seed=0, budget=WHOLE // 3, idle=WHOLE // 4, pcie_frac=1.0, steps=[33, 1, 48, 2])
def test_addresses_hold_their_experts(gpu, seed, budget, idle, pcie_frac, steps):
    """Steps of 33 rows are staged, and steps of 48 are dense."""
    cache = make_cache(gpu, LAYERS, budget, pcie_frac, idle)
    left = check_addresses(gpu, cache, seed, steps)
    assert abs(left - (1 - pcie_frac) * cache.uses()[1]) <= (pcie_frac == 0.5)  # each of two pools rounds


def check_addresses(gpu, cache, seed, steps):
    """Returns how many experts were left to the CPU, in the steps that count towards the hit rate."""
    rng, left = np.random.default_rng(seed), 0
    packed = [pack(gpu, experts.gate_up.parts + experts.down.parts)[0].cpu().numpy() for experts in LAYERS]
    for rows in steps:
        cache.make_room(rows)
        for experts, want in zip(LAYERS, packed, strict=True):
            choices = np.argsort(rng.random((rows, COUNT)), axis=1)[:, :TOP_K]
            guess = rng.integers(0, rng.integers(1, COUNT + 1), (rows, TOP_K))
            predicted = cache.following(experts, rows) and routes_to(gpu, guess)
            addresses, some_on_cpu = cache.place(experts, routes_to(gpu, choices), predicted)
            addresses = addresses.tolist()
            if predicted:  # a guess must not evict what is in use
                prefetch(gpu, cache, experts, guess)
            for expert in np.unique(choices):
                if addresses[expert] or not some_on_cpu:
                    assert addresses[expert] == cache._host[experts].sources[expert] != 0 or any(
                        0 <= addresses[expert] - block.data_ptr() <= len(block) - want.shape[1]
                        for block in (*cache._slots.blocks, cache._staging)
                    )
                    assert read(gpu, addresses[expert], want.shape[1]) == want[expert].tobytes()
                else:
                    left += rows < 48
    return left


def prefetch(gpu, cache, experts, guess):
    """Make the copies now, which a long step would overlap with the products of `experts`."""
    routes = routes_to(gpu, guess)
    if gpu.is_cuda:
        torch.cuda.synchronize()
    cache.prefetch(following := cache.following(experts, len(guess)), routes, None)
    if len(guess) > ADMISSION_ROWS:
        cache._send_predicted(following)
    if gpu.is_cuda:
        torch.cuda.synchronize()


BOUNCE = 2 * expert_size(LAYERS[1])
SIZES = [COUNT * expert_size(experts) for experts in LAYERS]


@pytest.mark.parametrize(
    ("pin", "ram", "tiers"),
    [
        (0, None, (0, WHOLE, 0)),
        (2 * BOUNCE, None, (0, WHOLE, 0)),
        (2 * BOUNCE + SIZES[0], None, (SIZES[0], WHOLE - SIZES[0], 0)),
        (None, WHOLE - 1, (WHOLE - SIZES[0] // COUNT, 0, SIZES[0] // COUNT)),
        (None, WHOLE // 2, (WHOLE // 2, 0, WHOLE // 2)),
        (2 * BOUNCE, WHOLE // 2, (0, WHOLE // 2, WHOLE // 2)),
        (0, 1, (0, 0, WHOLE)),
    ],
    ids=[
        "no pinning",
        "only the bounce buffer",
        "one layer",
        "short RAM",
        "half the RAM",
        "half the RAM, unpinned",
        "no RAM",
    ],
)
@examples(10 if COMPILED else 1)
@given(seed=seeds, budget=st.integers(0, WHOLE - 1), idle=st.integers(0, WHOLE))
@example(seed=1, budget=WHOLE * 3 // 4, idle=WHOLE // 4)
def test_every_tier_leaves_nothing_to_the_cpu(gpu, tmp_path_factory, pin, ram, tiers, seed, budget, idle):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STRATA_CACHE", str(tmp_path_factory.mktemp("usage")))
        save_usage(LAYERS, usage := np.random.default_rng(seed).random((len(LAYERS), COUNT)))
        cache = make_cache(gpu, LAYERS, budget, idle=idle, pin_bytes=pin, ram_bytes=ram, bounce_bytes=BOUNCE)
    assert tuple(cache._host.tiers().values()) == tiers
    for experts, uses in zip(LAYERS, usage, strict=True):
        kept = cache._host[experts].rows >= 0
        assert uses[kept].min(initial=1) > uses[~kept].max(initial=0)
    assert check_addresses(gpu, cache, seed, [1, 33, 2, 48, 1, 9]) == 0


def misses_of(gpu, cache, choices):
    before = cache.uses()[1]
    cache.place(LAYERS[0], routes_to(gpu, choices))
    return cache.uses()[1] - before


def test_a_small_shortage_of_ram_falls_on_the_first_layers_and_a_large_one_on_all():
    layers = [Experts(*(Matrix((random_tensor(WeightType.Q4_0, (8, 16, 32), 0),)),) * 2, 4, None) for _ in range(4)]
    size = expert_size(layers[0])
    kept = [kept_in_ram(layers, experts * size + 1) for experts in (40, 29, 16, 0)]
    assert kept == [[8, 8, 8, 8], [6, 7, 8, 8], [4, 4, 4, 4], [0, 0, 0, 0]]


@pytest.mark.parametrize("pin", [None, 0])
def test_ram_keeps_the_experts_that_are_used_and_the_host_sends_only_what_is_not_pinned(gpu, monkeypatch, pin):
    """The cache is cleared, so every use is a miss. Experts 4 and 5 start in the file."""
    cache, sent = make_cache(gpu, LAYERS[:1], 0, ram_bytes=4 * expert_size(LAYERS[0]), pin_bytes=pin), []
    want, send = pack(gpu, LAYERS[0].gate_up.parts + LAYERS[0].down.parts)[0].cpu().numpy(), cache._host.send
    monkeypatch.setattr(cache._host, "send", lambda layer, misses: (sent.extend(dict(misses)), send(layer, misses)))
    steps = [0, 5], [0, 5], [3, 4], [4, 5], [0, 3]
    for chosen in steps:
        cache.make_room(1)
        cache.clear()
        addresses = cache.place(LAYERS[0], routes_to(gpu, [chosen])).addresses.tolist()
        assert all(read(gpu, addresses[expert], want.shape[1]) == want[expert].tobytes() for expert in chosen)
    assert np.flatnonzero(cache._host[LAYERS[0]].rows >= 0).tolist() == [0, 3, 4, 5]
    assert sent == ([5, 4] if pin is None else np.ravel(steps).tolist())


def test_a_guess_fetches_only_what_is_pinned(gpu):
    layers = [LAYERS[0], LAYERS[2]]
    cache = make_cache(gpu, layers, 8 * expert_size(LAYERS[0]), ram_bytes=SIZES[0])
    cache.clear()
    cache.place(layers[0], routes_to(gpu, [[0, 1]]))
    prefetch(gpu, cache, layers[0], [[2, 5]])
    assert np.flatnonzero(cache.held()).tolist() == [0, 1, COUNT + 2]


def test_the_host_prefetches_from_ram_that_is_not_pinned(gpu):
    """Of the guesses, 4 is right. 5 is wrong, and its slot goes to a real miss while its copy is still due."""
    layers = [LAYERS[0], LAYERS[2]]
    cache = make_cache(gpu, layers, 6 * expert_size(LAYERS[0]), pin_bytes=0)
    cache.clear()
    assert cache.following(layers[0]) is layers[1] and cache._slots.size == 4 * expert_size(LAYERS[0])
    cache.place(layers[0], routes_to(gpu, [[0, 1]]), routes_to(gpu, [[4, 5]]))
    assert [expert for expert, _ in cache._unsent] == [4, 5]
    addresses = cache.place(layers[1], routes_to(gpu, [[4, 3]])).addresses.tolist()
    want = pack(gpu, layers[1].gate_up.parts + layers[1].down.parts)[0].cpu().numpy()
    assert all(read(gpu, addresses[expert], want.shape[1]) == want[expert].tobytes() for expert in (3, 4))
    assert np.flatnonzero(cache.held()).tolist() == [0, 1, COUNT + 3, COUNT + 4] and not cache._unsent


def test_favourites_outlive_a_run_of_strangers(gpu):
    """LRU would lose expert 0 to the four that come after its last use."""
    cache = make_cache(gpu, LAYERS[:1], 3 * expert_size(LAYERS[0]))
    cache.clear()
    misses = [misses_of(gpu, cache, [[expert]]) for expert in (*[0] * 8, 1, 2, 3, 4, 0, 4, 1)]
    assert misses == [1, *[0] * 7, 1, 1, 1, 1, 0, 0, 1]


def assert_all_hit(gpu, cache, experts):
    before, want = cache.uses(), pack(gpu, LAYERS[0].gate_up.parts + LAYERS[0].down.parts)[0].cpu().numpy()
    addresses = cache.place(LAYERS[0], routes_to(gpu, [experts])).addresses.tolist()
    assert cache.uses() == (before[0] + len(experts), before[1])
    assert all(read(gpu, addresses[expert], want.shape[1]) == want[expert].tobytes() for expert in experts)


def test_a_longer_step_takes_only_its_share_and_the_least_used_experts_go(gpu):
    """The favourites lie in the last slots, so they have to move."""
    size = expert_size(LAYERS[0])
    idle = (3 * size, 3 * size, 2 * size, size)
    cache = make_cache(gpu, LAYERS[:1], 2 * size, idle=3 * size, idle_scratch=idle)
    assert np.flatnonzero(cache.held()).tolist() == [0, 1, 2, 3, 4]
    for choices in ([1, 2, 3, 4], [2, 3, 4], [3, 4]):
        misses_of(gpu, cache, [choices])
    for rows, held in ((2, [0, 1, 2, 3, 4]), (4, [1, 2, 3, 4]), (8, [2, 3, 4]), (16, [3, 4])):
        cache.make_room(rows)
        assert np.flatnonzero(cache.held()).tolist() == held and cache._slots.size == len(held) * size
    assert_all_hit(gpu, cache, [3, 4])


def test_the_cache_grows_back_soon_after_a_long_step_and_late_after_a_short_one(gpu):
    size = expert_size(LAYERS[0])
    cache = make_cache(gpu, LAYERS[:1], 3 * size, idle=2 * size, idle_scratch=(2 * size, size))

    def slots(*steps):
        return [cache.make_room(rows) or cache._slots.size // size for rows in steps]

    assert slots(1, 48, 1, 1) == [5, 0, 0, 5]
    assert slots(2, *[1] * 64) == [4] * 64 + [5]
    assert misses_of(gpu, cache, [[0, 1, 2, 3, 4]]) == 5
    assert_all_hit(gpu, cache, [0, 1, 2, 3, 4])


def test_the_cache_makes_up_for_memory_that_a_step_cannot_get(gpu, monkeypatch):
    size = expert_size(LAYERS[0])
    cache = make_cache(gpu, LAYERS[:1], 3 * size, idle=2 * size, idle_scratch=(2 * size, size))
    new_empty = torch.Tensor.new_empty

    def scarce(tensor, length, **options):
        if length and cache._slots.size > 3 * size:
            raise torch.OutOfMemoryError
        return new_empty(tensor, length, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", scarce)
    monkeypatch.setattr(cache._slots, "grow", lambda size: None)  # as if it found no memory either
    cache.make_room(2)
    assert_all_hit(gpu, cache, [0, 1, 2])
    assert cache.held().sum() == 3


def test_a_long_step_fills_free_slots_with_its_busiest_misses(gpu):
    size = expert_size(LAYERS[0])
    cache = make_cache(gpu, LAYERS[:1], 2 * size, idle=COUNT * size, idle_scratch=(COUNT * size,) * 7, step_rows=33)
    cache.make_room(33)
    cache.clear()
    assert misses_of(gpu, cache, [[2, 4]] * 16 + [[3, 5]] * 16 + [[0, 1]]) == 6
    assert np.flatnonzero(cache.held()).tolist() == [2, 3]
    assert_all_hit(gpu, cache, [2, 3])


def test_layers_get_slots_by_their_use(gpu, tmp_path, monkeypatch):
    """The first and the last share a pool. The second, of another size, keeps a quarter of an equal share."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    assert make_cache(gpu, LAYERS, WHOLE * 2 // 3).held().sum(1).tolist() == [4, 4, 4]
    save_usage(LAYERS, np.array([[9] * COUNT, [0] * COUNT, [1] * COUNT]))
    assert make_cache(gpu, LAYERS, WHOLE * 2 // 3).held().sum(1).tolist() == [6, 1, 5]


@pytest.mark.parametrize("drift", [0.5, 1.0])
def test_the_policy_misses_no_more_than_lru(gpu, drift):
    """Each expert has a lasting appeal, and one that follows the topic, which drifts or is new at each step."""
    count, slots, rng = 64, 12, np.random.default_rng(0)
    experts = Experts(*(Matrix((random_tensor(WeightType.Q4_0, (count, 16, 32), 0),)),) * 2, 4, None)
    cache, recent, lru_misses = make_cache(gpu, [experts], slots * expert_size(experts)), [*range(slots)], 0
    appeal, topic = rng.standard_normal((2, count))
    for _ in range(2000 if COMPILED else 100):
        topic = np.sqrt(1 - drift**2) * topic + drift * rng.standard_normal(count)
        choices = np.argsort(appeal + topic + 0.6 * rng.standard_normal(count))[-4:].tolist()
        cache.place(experts, routes_to(gpu, [choices], count))
        lru_misses += len({*choices} - {*recent})
        recent = [*choices, *(expert for expert in recent if expert not in choices)][:slots]
    assert 0 < cache.uses()[1] <= lru_misses


def test_a_guess_fetches_early_and_counts_as_a_miss(gpu):
    layers = [LAYERS[0], LAYERS[2]]
    cache = make_cache(gpu, layers, 4 * expert_size(LAYERS[0]))
    cache.place(layers[0], routes_to(gpu, [[0, 1]]))
    cache.prefetch(cache.following(layers[0]), routes_to(gpu, [[4, 5]]), None)
    cache.place(layers[1], routes_to(gpu, [[4, 5]]))
    assert (cache.uses(), np.flatnonzero(cache.held()).tolist()) == ((2, 2), [0, 1, COUNT + 4, COUNT + 5])


@pytest.mark.parametrize(("guess", "fetched"), [([[5, 2]], 5), ([[0, 4]], 4), ([[5, 3], [2, 3]], 3)])
def test_a_guess_of_large_experts_fetches_only_its_likeliest_miss(gpu, monkeypatch, guess, fetched):
    monkeypatch.setattr("strata.kernels.moe.placement._SPECULATIVE_BYTES", 1)
    layers = [LAYERS[0], LAYERS[2]]
    cache = make_cache(gpu, layers, 6 * expert_size(LAYERS[0]))
    cache.clear()
    cache.place(layers[1], routes_to(gpu, [[0, 1]]))
    prefetch(gpu, cache, layers[0], guess)
    assert np.flatnonzero(cache.held()[1]).tolist() == [0, 1, fetched]


def test_a_long_step_stages_early_what_its_guess_is_sure_of(gpu):
    layers = [LAYERS[0], LAYERS[2], layer(WeightType.Q4_0, 3)]
    size = expert_size(LAYERS[0])
    cache = make_cache(gpu, layers, 3 * COUNT * size - 1, step_rows=33)
    cache.make_room(33)
    cache.clear()

    def moved(experts):
        count, *moves = cache._caches[experts].moves.tolist()
        return moves[:count]

    for experts, choices, guess, late, early in (
        (layers[0], [[0, 1]] * 33, [[2, 3]] * 32 + [[2, 4]], [0, 1], [2, 3]),
        (layers[1], [[2, 4]] * 32 + [[2, 5]], [[0, 1], [2, 3], [4, 5]] * 11, [4, 5], [0, 1]),  # four of six are in use
    ):
        addresses = cache.place(experts, routes_to(gpu, choices)).addresses.tolist()
        prefetch(gpu, cache, experts, guess)
        assert (moved(experts), moved(cache.following(experts, 33))) == (late, early)
        want = pack(gpu, experts.gate_up.parts + experts.down.parts)[0].cpu().numpy()
        assert all(read(gpu, addresses[expert], size) == want[expert].tobytes() for expert in np.unique(choices))
    assert cache.uses() == (0, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("slow", ["routes", "products"])
def test_copies_keep_their_turn_behind_a_slow_gpu(gpu, slow):
    """A step as the model makes it: nothing waits for the GPU until the end, and a kernel reads each layer."""
    layers, size, rng = (
        [layer(WeightType.Q4_0, seed) for seed in range(6)],
        expert_size(LAYERS[0]),
        np.random.default_rng(0),
    )
    cache, seen = make_cache(gpu, layers, 0, idle=COUNT * size, idle_scratch=(COUNT * size,) * 7), []
    choices = [np.tile(rng.permutation(COUNT)[:TOP_K], (33, 1)) for _ in layers]
    routes, guesses = ([routes_to(gpu, chosen) for chosen in choices] for _ in range(2))
    counts, places = [route.counts.clone() for route in routes], torch.arange(size, device=gpu.device)
    for guess in guesses:
        guess.counts.zero_()
    cache.make_room(33)
    for index, experts in enumerate(layers):
        torch.cuda._sleep(10**7 * (slow == "routes"))
        if following := cache.following(experts, 33):
            guesses[index + 1].counts.copy_(counts[index + 1])
        addresses = cache.place(experts, routes[index]).addresses
        if following:
            cache.prefetch(following, guesses[index + 1], None)
        torch.cuda._sleep(10**7 * (slow == "products"))
        seen.append(cache._staging[addresses[int(choices[index][0, 0])] - cache._staging.data_ptr() + places])
    for experts, chosen, got in zip(layers, choices, seen, strict=True):
        assert torch.equal(got, pack(gpu, experts.gate_up.parts + experts.down.parts)[0][chosen[0, 0]])
    assert [int(cache._caches[experts].moves[0]) for experts in layers] == [
        TOP_K,
        0,
        0,
        0,
        0,
        0,
    ]  # the rest came early


def test_a_restart_begins_with_the_last_favourites(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    start = functools.partial(make_cache, gpu, LAYERS[:1], 2 * expert_size(LAYERS[0]))
    cache = start()
    for choices in ([[3, 5]], [[3, 5]], [[1, 2]]):
        misses_of(gpu, cache, choices)
    cache.close()
    cache, want = start(), pack(gpu, LAYERS[0].gate_up.parts + LAYERS[0].down.parts)[0].cpu().numpy()
    assert np.flatnonzero(cache.held()).tolist() == [3, 5]
    addresses = cache.place(LAYERS[0], routes_to(gpu, [[3, 5]])).addresses.tolist()
    assert cache.uses() == (2, 0) and read(gpu, addresses[5], want.shape[1]) == want[5].tobytes()

    (record,) = tmp_path.glob("*/*/*")
    for damaged in (b"", b"\xff" * 7, b"\xff" * 24):
        record.write_bytes(damaged)
        assert np.flatnonzero(start().held()).tolist() == [0, 1]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = Model(types=(WeightType.Q8_0,), width=32, hidden=32, heads=1, kv_heads=1, vocabulary=260)
    return model.write(tmp_path_factory.mktemp("cache") / "model.gguf")


def assert_answers_as_numpy(engine, path, request=REQUEST):
    with Engine(path, Config(device="cpu")) as oracle:
        got, want = engine.generate(request), oracle.generate(request)
    assert (got.logits.tobytes(), got.choices) == (want.logits.tobytes(), want.choices)


def test_torchs_default_type_does_not_reach_the_logits(gpu, path):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with Engine(path, Config(device="cuda", expert_cache=5)) as engine:
            assert_answers_as_numpy(engine, path)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_prompt_that_leaves_scratch_idle_keeps_the_cache(gpu, path):
    with Engine(path, Config(device="cuda", expert_cache=7, prefill=512)) as engine:
        engine.load()
        before = engine.expert_map()
        engine._backend._state.experts.make_room(33)
        assert 0 < before.mean() < 1 and (engine.expert_map() == before).all()


def test_idle_scratch_is_what_a_plan_for_shorter_steps_would_save(path):
    whole = plan(path, GIB, prefill=512).capacity
    needs = [plan(path, GIB, prefill=rows).capacity.scratch_bytes for rows in (64, 128, 256, 512)]
    assert [whole.scratch_bytes - idle for idle in whole.idle_scratch[6:]] == needs and needs[0] < needs[-1]


def tight_plan(path, **config):
    """With room for a quarter of the experts beside the longest step and the embedding."""
    whole = snug(path, **config)
    return plan(path, whole.total - whole.all_experts * 3 // 4, **config)


def test_an_automatic_cache_gets_all_that_one_row_leaves_idle(path):
    tight = tight_plan(path, prefill=1024)
    lent, one_row = tight.capacity.lent_bytes, plan(path, GIB, prefill=1).capacity.scratch_bytes
    assert lent == tight.capacity.scratch_bytes - one_row > tight.capacity.decoded_bytes > 0
    assert tight.expert_slots == tight.expert_count and tight.total <= tight.budget
    assert plan(path, tight.budget, prefill=1024, expert_cache=1).expert_slots == 1


def test_the_embedding_leaves_vram_only_if_ram_can_pin_it():
    tight = tight_plan(UNTIED)
    size = tight.host_embedding
    assert size > 0 and tight.total == tight.budget
    for flags in ({"pin": f"{size}B"}, {"ram": f"{tight.all_experts + size - 1}B"}, {"expert_cache": 0}):
        kept = plan(UNTIED, tight.budget + tight.all_experts // 2, **flags)
        assert (kept.host_embedding, kept.all_weights) == (0, tight.all_weights + size)


@pytest.mark.filterwarnings("ignore:Of the experts")
@pytest.mark.parametrize("refused", [False, True])
def test_an_embedding_that_cannot_be_pinned_takes_its_vram_back(gpu, monkeypatch, refused):
    if refused:
        monkeypatch.setattr("strata.gpu.pinned.HostBuffer.pin", lambda self, gpu: 0)
    tight, inventory = tight_plan(UNTIED), Engine(UNTIED, Config(device="cpu")).stages[0].network.inventory
    state, (table,) = DeviceState(inventory, tight.capacity, gpu, Workers(1), silent), inventory.lookup_tables
    assert torch.equal(state.weights[table].cpu(), pack(gpu, table.parts)[0].cpu().ravel())
    assert state.weights[table].is_cuda == (refused and gpu.is_cuda)
    budget = sum(state.experts._divisions[0]) - tight.capacity.scratch_bytes
    assert budget == tight.capacity.expert_bytes - (tight.host_embedding if refused else 0)
    woken = DeviceState(inventory, tight.capacity, gpu, Workers(1), silent, state.host)
    assert torch.equal(woken.weights[table], state.weights[table])
    assert (woken.weights[table] is state.weights[table]) != refused
    assert woken.experts._divisions == state.experts._divisions
    state.host.close()


def tight_engine(gpu, path, **config):
    """Planned for too little VRAM, but with no cap, since other tests' tensors share the GPU."""
    engine = Engine(path, Config(device="cuda", **{"prefill": 512} | config))
    engine.stages = [replace(engine.stages[0], plan=tight_plan(path, **config))]
    return engine


def test_a_prompt_takes_back_its_memory_and_decoding_fills_it_again(gpu, path):
    request = replace(REQUEST, prompt=list(range(33)), max_new=3)
    with tight_engine(gpu, path, prefill=64) as engine:
        engine.load()
        slots, sizes = engine._backend._state.experts._slots, []
        shrink, full = slots.shrink, slots.size
        slots.shrink = lambda size: (shrink(size), sizes.append(slots.size))
        assert_answers_as_numpy(engine, path, request)
        assert sizes[0] < slots.size == full > engine.stages[0].plan.capacity.expert_bytes


@pytest.mark.gpu
def test_graphs_find_slots_that_have_moved(gpu):
    path = UNTIED
    with tight_engine(gpu, path, max_context=384, prefill=256) as engine:
        for length in (1, 300, 40, 5, 256):
            prompt = [(length + i * i) % 256 for i in range(length)]
            assert_answers_as_numpy(engine, path, replace(REQUEST, prompt=prompt, max_new=12))
        assert engine.expert_uses()[1] > 0 and engine.stages[0].plan.host_embedding


def test_ctrl_c_between_choosing_slots_and_filling_them(gpu, path, monkeypatch):
    def interrupt(cache):
        raise KeyboardInterrupt

    with Engine(path, Config(device="cuda", expert_cache=7)) as engine:
        engine.load()
        engine._backend._state.experts.clear()
        engine._backend._graphs._captured.clear()  # a graph chooses and fills in one replay
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("strata.gpu.experts.cache.fetch", interrupt)
            engine.generate(REQUEST)
        assert_answers_as_numpy(engine, path)
