"""However the layers are shared among devices, the bytes are those of one."""

import functools
import itertools
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from strata import Config, Engine, Sampling
from strata.cli import main, pasted
from strata.errors import ConfigError
from strata.formats.gguf import ModelFile
from strata.gpu.device import GpuDevice
from strata.gpu.experts.usage import load_usage, save_usage
from strata.memory.machine import DeviceInfo, Machine
from strata.memory.partition import plan_stages, stream_groups
from strata.memory.plan import make_plan
from strata.models import FAMILIES, read_network
from strata.quant.types import WeightType
from tests.spec.support import LOOP, TRAINED, ask, counts, noise, reused, said, together
from tests.synthetic import Model
from tests.test_families import FIXTURES
from tests.test_tiers import SMALL, answer, on_numpy

MIB, GIB = 1 << 20, 1 << 30
TINY = FIXTURES / "qwen4exp/model.gguf"
DEEP = Model(types=(WeightType.Q8_0,), layers=12, experts=32, top_k=2)
SAMPLING = Sampling(temperature=0.7, seed=5)

pytestmark = pytest.mark.filterwarnings("ignore:Of the experts")


def engine_for(family, **settings):
    head = FIXTURES / family / "mtp.gguf"
    common = {"max_context": 192, "prefill": 48, "parallel": 2, "threads": 1, "spec_fixed": True}
    common |= {"mtp": head if head.exists() else None, "suffix_draft": 0 if head.exists() else 1}
    return Engine(FIXTURES / family / "model.gguf", Config(**common | settings))


def converse(engine, max_new=4):
    """Two requests together, one that pushes their pages out of the pool, and one that takes the first one's back."""
    prompt = [7 + token for token in noise(70, 0)]  # Gemma's first ids end a turn, which would move the checkpoint
    first = ask(prompt, max_new, SAMPLING, ignore_eos=True)
    answers = together(engine, [first, ask(noise(5, 1), max_new, logits=True, ignore_eos=True)])
    answers += [engine.generate(request) for request in (ask(noise(130, 2), 1), first)]
    assert reused(answers[-1]) >= 64
    return [(said(answer), counts(answer)) for answer in answers]


@functools.cache
def on_one_device(family, max_new=4, **settings):
    with engine_for(family, device="cpu", **settings) as engine:
        return converse(engine, max_new)


def network_of(path):
    return read_network(ModelFile.open(path), drafting=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_cut_of_every_family(family, cluster):
    depth = len(network_of(FIXTURES / family / "model.gguf").layers)
    for split in sorted({(cut, depth - cut) for cut in range(1, depth)} | {(1,) * depth}):
        with engine_for(family, devices=",".join(["cpu"] * len(split)), split=",".join(map(str, split))) as engine:
            assert tuple(len(stage.network.layers) for stage in engine.stages) == split
            assert converse(engine) == on_one_device(family)


def test_drafts_that_are_kept_and_the_experts_in_use(cluster):
    def watch(**settings):
        with Engine(TRAINED, Config(max_context=128, threads=1, spec_fixed=True, **settings)) as engine:
            got = engine.generate(ask(LOOP))
            return said(got), counts(got), engine.expert_uses(), engine.expert_map().tolist()

    whole = watch(device="cpu")
    assert watch(devices="cpu,cpu,cpu") == whole and whole[1][1] > 0


@pytest.mark.parametrize("path", [TRAINED, FIXTURES / "granitemoe/model.gguf"], ids=["with a head", "tied"])
def test_each_part_is_on_one_stage_and_the_embedding_where_it_is_read(path):
    network = network_of(path)
    first, last = (network.stage(layers).inventory for layers in (network.layers[:1], network.layers[1:]))
    for kind in ("matrices", "experts", "stateful", "ngrams"):
        assert sorted(getattr(first, kind) + getattr(last, kind), key=id) == sorted(
            getattr(network.inventory, kind), key=id
        )
    assert network.head in last.matrices
    assert (first.tables, last.tables) == ([network.embedding], [network.embedding] * bool(network.drafter))


def test_stages_share_the_models_record_of_usage(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    layers = network_of(TINY).inventory.experts
    usage = np.random.default_rng(0).random((len(layers), layers[0].count), np.float32)
    for part in (slice(3, 4), slice(0, 1), slice(1, 3)):
        save_usage(layers[part], usage[part])
    assert np.array_equal(load_usage(layers), usage) and np.array_equal(load_usage(layers[2:]), usage[2:])


class Planner:
    """Plans for cards that have so many bytes beyond what any stage takes. None is the CPU."""

    def __init__(self, network):
        one, two = (make_plan(network.stage(range(stop)), Config(prefill=64), GIB, GIB) for stop in (1, 2))
        self.network, self.experts, self.layer = network, 12 * one.all_experts, two.total - one.total
        self.base = one.total - self.layer

    def __call__(self, *spare, names=None, free_ram=8 * GIB, machines=None, **settings):
        names = names or ["cpu" if size is None else f"cuda:{index}" for index, size in enumerate(spare)]
        sites = [
            DeviceInfo(name) if size is None else DeviceInfo(name, mock.Mock(), self.base + size)
            for name, size in zip(names, spare, strict=True)
        ]
        if machines:
            sites = [replace(site, machine=machine) for site, machine in zip(sites, machines, strict=True)]
        config = Config(**{"devices": ",".join(names), "prefill": 64, "threads": 1} | settings)
        plan, stages = plan_stages(self.network, config, sites, free_ram)
        assert [*itertools.chain(*(stage.network.layers for stage in stages))] == [*self.network.layers]
        assert all(stage.plan.total <= stage.plan.budget for stage in stages)
        return plan, [stage.plan for stage in stages], [len(stage.network.layers) for stage in stages]


@pytest.fixture(scope="module")
def planner(tmp_path_factory):
    return Planner(network_of(DEEP.write(tmp_path_factory.mktemp("devices") / "deep.gguf")))


def test_layers_go_by_free_memory(planner):
    for held in ([6, 6], [9, 3], [2, 10], [3, 7, 2]):
        plan, _, layers = planner(*(count * planner.layer + planner.layer // 2 for count in held))
        assert (layers, plan.pinned) == (held, 0)
    assert planner(GIB, GIB, split="1,2")[2] == [4, 8]


def test_the_cpu_gets_only_what_no_card_can_hold(planner):
    assert (planner(GIB, None)[2], planner(None, GIB)[2], planner(None, None)[2]) == ([11, 1], [1, 11], [6, 6])
    each = planner.experts // 12  # the cache must hold one layer's
    assert planner(5 * (planner.layer - each) + each + 4096, None)[2] == [5, 7]


def test_a_card_named_twice_shares_its_memory_and_its_cap(planner):
    _, parts, _ = planner(GIB, GIB, names=["cuda:0"] * 2)
    assert [part.budget for part in parts] == [(planner.base + GIB) // 2] * 2
    _, parts, _ = planner(2 * GIB, 2 * GIB, names=["cuda:0"] * 2, vram="1GiB")
    assert [part.capacity.vram for part in parts] == [GIB // 2 - part.driver for part in parts]
    _, parts, _ = planner(2 * GIB, 2 * GIB, vram="1GiB")
    assert all(part.capacity.vram == GIB - part.driver for part in parts)


def test_stages_share_the_expert_cache_the_ram_and_the_pins(planner):
    whole = planner.experts
    plan, parts, _ = planner(GIB, GIB, split="1,2", expert_cache=120, ram=f"{whole // 2}B", pin=f"{whole // 4}B")
    assert [part.expert_slots for part in parts] == [40, 80] and plan.expert_slots == 120
    assert (plan.prompt_cache, plan.pinned, plan.on_file) == (whole // 8, whole * 3 // 8, whole * 5 // 8)
    assert [part.capacity.pin_bytes for part in parts] == [whole // 12, whole // 6]
    plan, parts, _ = planner(GIB, GIB, split="1,1", expert_cache="auto,50", ram=f"{whole // 2}B")
    assert ([part.expert_slots for part in parts], plan.pinned, plan.on_file) == ([192, 50], whole // 2, 0)
    plan, (gpu, cpu), _ = planner(GIB, None, expert_cache=120, ram="400MiB", kv_resident=64)
    assert gpu.host_kv and gpu.pinned + gpu.host_kv + cpu.total + plan.prompt_cache <= 400 * MIB


def test_each_machine_has_its_own_ram_and_cores_and_this_one_the_prefix_cache(planner):
    whole, other = planner.experts, Machine("10.0.0.2", 8 * GIB, 3)
    settings = {"split": "1,1", "expert_cache": 120, "ram": f"{whole // 2}B", "prompt_cache": 0, "threads": None}
    assert planner(GIB, GIB, **settings)[0].on_file == whole // 2
    plan, (_, there), _ = planner(GIB, GIB, machines=[None, other], **settings)
    assert (plan.on_file, plan.pinned, there.capacity.threads) == (0, whole, 3)
    plan, parts, _ = planner(GIB, GIB, machines=[other, replace(other, address="10.0.0.3")], free_ram=GIB)
    assert plan.prompt_cache == GIB * 9 // 10 and not any(part.prompt_cache for part in parts)
    with pytest.raises(ConfigError, match=r"For the machine 10\.0\.0\.2: The stages need"):
        planner(GIB, None, machines=[None, replace(other, free_ram=1024)])


def test_the_numpy_stages_of_a_machine_divide_its_cores(planner, monkeypatch):
    monkeypatch.setattr("strata.memory.partition.available_cores", lambda: 16)
    machines = [None, None, None, Machine("10.0.0.2", 8 * GIB, 6)]
    _, parts, _ = planner(GIB, None, None, None, machines=machines, threads=None)
    assert [part.capacity.threads for part in parts] == [16, 8, 8, 6]


def test_a_machine_with_less_ram_gets_fewer_layers(planner):
    card = 10 * planner.layer - planner.experts * 9 // 12  # ten layers, and a cache for the experts of one
    roomy, small = (Machine("10.0.0.2", ram, 4) for ram in (8 * GIB, planner.experts * 4 // 10))
    assert planner(card, card, machines=[None, roomy])[2] == [6, 6]
    plan, _, layers = planner(card, card, machines=[None, small])
    assert layers[1] < 6 and not plan.on_file


@pytest.mark.parametrize(
    ("stages", "groups"),
    [("G48", 1), ("G24 G24", 2), ("G30 G18", 2), ("G36 G12", 1), ("G16 G16 G16", 3), ("G24 C24", 1), ("G8 C2 C2", 2)],
)
def test_streams_are_split_only_as_far_as_the_slowest_stage_has_time(stages, groups):
    def stage(text):
        return mock.Mock(site=mock.Mock(gpu=text[0] == "G"), network=mock.Mock(layers=range(int(text[1:]))))

    assert stream_groups([*map(stage, stages.split())]) == groups


def test_all_stages_take_the_steps_of_the_most_cramped(planner):
    roomy, cramped = (planner(GIB, spare, prefill=None)[1] for spare in (GIB, 8 * MIB))
    assert len({part.capacity.step_rows for part in cramped}) == 1
    assert cramped[0].capacity.step_rows < roomy[0].capacity.step_rows


@pytest.mark.parametrize(
    ("spare", "settings", "message"),
    [
        ((GIB, -8 * MIB), {}, "For layer 11 on cuda:1: .* of free VRAM cannot hold"),
        ((GIB,) * 13, {}, "--devices names 13 devices, but the model has only 12 layers"),
        ((GIB, None), {"ram": "1MiB"}, "The stages need .* of RAM .* the budget is 1 MiB"),
        ((GIB, GIB), {"prompt_cache": "9GiB"}, "--prompt-cache 9GiB needs 9 GiB"),
        ((GIB, GIB), {"kv_resident": 64, "pin": "1KiB"}, "--kv-resident 64 puts .* --pin leaves 1 KiB"),
    ],
)
def test_what_does_not_fit_is_refused(planner, spare, settings, message):
    with pytest.raises(ConfigError, match=message):
        planner(*spare, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"devices": f"cuda:0,{name}"}, f"--devices names '{name}'")
            for name in ("", "1", "cuda:-1", "cuda:01", "cpu@", "@pc")
        ),
        ({"devices": "auto"}, "--devices names 'auto'"),
        ({"devices": "cpu,cpu", "device": "cuda"}, "--device cuda and --devices cannot be used together"),
        ({"split": "1,1"}, "--split lists 2, but --devices names none"),
        ({"devices": "cpu,cpu", "split": "1"}, "--split lists 1, but --devices names 2"),
        *(({"devices": "cpu,cpu", "split": f"1,{share}"}, "list numbers above 0") for share in ("0", "nan", "-1", "")),
        ({"devices": "cpu,cpu", "expert_cache": "1,2,3"}, "--expert-cache lists 3, but --devices names 2"),
        ({"devices": "cpu,cpu", "expert_cache": "1,some"}, "--expert-cache is 'some'"),
    ],
)
def test_bad_lists_are_refused(settings, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        Config(**settings)


def test_a_card_that_is_not_there_is_refused(monkeypatch, cluster):
    monkeypatch.setattr("strata.gpu.device.INTERPRETED", False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match=r"--devices names cuda:1, but torch finds only cuda:0\."):
        Engine(TINY, Config(devices="cpu,cuda:1"))


@pytest.mark.parametrize(
    ("line", "devices", "more"),
    [
        ("--expert-cache-device1 auto", "cuda:0,cuda:1", "--expert-cache auto,auto"),
        ("--expert-cache-device1=30 --expert-cache=40", "cuda:0,cuda:1", "--expert-cache=40 --expert-cache 40,30"),
        ("--expert-cache-device1 0 -dev CUDA1,CUDA0 -ts 3,1", "cuda:1,cuda:0", "--split 3,1"),
    ],
)
def test_pasted_flags(line, devices, more):
    assert pasted.translate(line.split(), {})[0] == ["--devices", devices, *more.split()]


def test_info_shows_each_stage_and_verify_passes(capsys, cluster):
    flags = ["-m", str(TINY), "--devices", "cpu,cpu", "--split", "3,1", "--threads", "1"]
    assert main(["info", *flags]) == 0
    shown = capsys.readouterr().out
    assert re.findall(r"Memory plan +cpu +(layers? \S+)", shown) == ["layers 0-2", "layer 3"]
    assert shown.count("prefix cache") == 1
    assert main(["verify", *flags, "--length", "2", "--max-new", "1"]) == 0
    assert "No bit differs" in capsys.readouterr().out


def test_kernels_send_and_receive(gpu, tmp_path, cluster):
    path = replace(SMALL, layers=3).write(tmp_path / "small.gguf")
    with Engine(path, Config(devices="cpu,cuda:0,cpu", threads=1)) as engine:
        assert engine.device == f"cpu (layer 0) + {gpu.name} (layer 1) + cpu (layer 2)"
        assert answer(engine) == on_numpy(path)


def refuse_torchs_pins(monkeypatch):
    def refusing(make, *args, pin_memory=False, **others):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return make(*args, **others)

    for name in ("empty", "zeros"):
        monkeypatch.setattr(torch, name, functools.partial(refusing, getattr(torch, name)))


def test_a_steps_buffers_need_not_be_pinned(monkeypatch):
    refuse_torchs_pins(monkeypatch)
    assert GpuDevice("any", torch.device("cuda", 0)).host_words(3).tolist() == [0, 0, 0]


def count_graphs(server):
    return len(server._backend._graphs._captured)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("devices", "split", "settings"),
    [
        ("cuda:0,cuda:0", None, {}),
        ("cuda:0,cuda:0", None, {"spec": 0}),  # a single card would begin steps early
        ("cuda:0,cuda:0", "1,3", {"expert_cache": "4,12", "vram": "16GiB", "kv_resident": 64}),
        ("cuda:0,cuda:0", "3,1", {}),
        ("cuda:0,cpu", "2,2", {}),
        ("cpu,cuda:0", "2,2", {}),
    ],
    ids=["resident", "no drafts", "cached", "last layer", "card first", "card last"],
)
def test_on_a_card(devices, split, settings):
    with engine_for("qwen4exp", devices=devices, split=split, **settings) as engine:
        assert converse(engine, 12) == on_one_device("qwen4exp", 12, spec=engine.config.spec)
        hosts = zip(engine._backend.processes.hosts(), engine.stages, strict=True)
        assert all(host.submit(count_graphs).result() for host, stage in hosts if stage.site.gpu)
        if "vram" in settings:
            assert engine.expert_uses()[1] > 0 and 0 < engine.expert_map().sum() <= 16


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"spec": 0}, {"expert_cache": 16}], ids=["drafts", "plain", "cached"])
def test_a_system_that_pins_nothing_at_all(monkeypatch, settings):
    refuse_torchs_pins(monkeypatch)
    monkeypatch.setattr("strata.gpu.pinned.HostBuffer.pin", lambda self, gpu: 0)
    with engine_for("qwen4exp", device="cuda", **settings) as engine:
        with pytest.warns(UserWarning, match="not run as graphs"):
            engine.load()
        assert converse(engine, 12) == on_one_device("qwen4exp", 12, spec=engine.config.spec)
