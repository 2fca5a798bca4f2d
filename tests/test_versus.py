"""The comparison with llama.cpp, against a program that loops as llama-batched-bench does and has known speeds."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from bench.versus import ours, plot, sweep, theirs
from bench.versus.__main__ import Comparison, main, parse
from bench.versus.idle import Replay, idle_share
from bench.versus.profile import charges
from bench.versus.report import tables
from bench.versus.rows import Probe
from bench.versus.script import scripted_drafts
from strata import Config, Engine, Sampling
from tests.cli.support import tiny_engine
from tests.spec.support import ask, overlapping, plain, said

FIXTURES = Path(__file__).with_name("fixtures")
MODEL = FIXTURES / "trained/model.gguf"
PEER = """
import itertools, json, os, sys
flags = dict(zip(sys.argv, sys.argv[1:]))
if "--version" in sys.argv:
    sys.exit(print("version: 7"))
if "--moe-cache-mib" in flags and os.environ.get("NO_CACHE"):
    sys.exit("no room for the cache")
lists = [map(int, flags[name].split(",")) for name in ("-npp", "-ntg", "-npl")]
runs = [run for run in itertools.product(*lists) if run[2] * (run[0] + run[1]) <= int(flags["-c"])]
for index, (pp, tg, pl) in enumerate(runs[:-1]):
    run = {"n_kv_max": 0, "pp": pp, "tg": tg, "pl": pl, "speed_pp": 1000 + index, "speed_tg": index if tg else "?"}
    print(json.dumps(run).replace('"?"', "-nan"))
"""


@pytest.fixture
def peer(tmp_path):
    (program := tmp_path / theirs.PROGRAM).write_text(f"#!{sys.executable} -IS{PEER}")
    program.chmod(0o755)
    return ["--llama-cpp", str(tmp_path)]


def saved_with(*loads):
    settings = {"shrink": 1, "vram": "14.3GiB", "llama_cache": "5000"}
    keys = ("engine", "placement", "vram_gib", "results")
    return {"settings": settings, "loads": [dict(zip(keys, load, strict=True)) for load in loads]}


def speed(value, **more):
    return {"tokens_per_second": value, "hit_rate": 1, **more}


def test_llama_cpp_runs_no_more_than_its_rows_need_and_warm_ups_are_left_out(peer):
    args, found = parse([str(MODEL), *peer]), []
    for load in Comparison(args).loads:
        if load.engine == "llama.cpp":
            lines = subprocess.check_output([*map(str, theirs.command(args, MODEL, load))], text=True).splitlines()
            found.append({probe: figures["rounds"] for probe, figures in theirs.read(lines, load)})
    assert found == [
        {
            "decode 1x1": [1, 2, 3],
            **{
                f"prompt 1x{length}": [1005 + 4 * i, 1006 + 4 * i, 1007 + 4 * i]
                for i, length in enumerate((28, 101, 256, 512, 1024, 4096))
            },
            "decode 1x32768": [28, 29, 30],
            "prompt 1x32768": [1028, 1029, 1030],
        },
        {"decode 1x1": [5, 7, 9], "prompt 1x512": [1011, 1012, 1013], "prompt 1x4096": [1015, 1016, 1017]},
        {f"decode {streams}x1": [6 + i, 12 + i, 18 + i] for i, streams in enumerate((4, 8, 16, 17, 32, 64))},
    ]


def test_a_failed_load_costs_only_its_own_results_and_can_be_resumed(peer, tmp_path, monkeypatch, capsys):
    (twin := tmp_path / "twin.py").write_text(f"print({str(FIXTURES / 'qwen4exp/model.gguf')!r})")
    flags = "--device cpu --shrink 4096 --max-new 2 --rows small-decode round policy drafts-4 decode-128k prompt-128k"
    words = [str(twin), *peer, "--json", str(file := tmp_path / "saved.json"), *flags.split()]
    words += ["--strata-flags", "--max-context 256 --prefill 16 --threads 1"]
    monkeypatch.setenv("NO_CACHE", "1")
    monkeypatch.chdir(FIXTURES.parents[1])
    with pytest.raises(SystemExit, match=r"missing for llama.cpp \(5000\)\. "):
        main(words)
    out, err = capsys.readouterr()
    assert "no room for the cache" in err and "| Decode in 14.3GiB | - |" in out
    assert (
        "| Decode, experts resident, no drafts | 2.0 |" in out and "; 16 in " in out and "with the head loaded" in out
    )
    assert "| Drafts forced right 80% of the time, against none: 4 at once |" in out

    monkeypatch.delenv("NO_CACHE")
    with pytest.raises(SystemExit):
        main(words)
    assert "add --resume" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="another --max-new"):
        main([*words, "--resume", "--max-new", "3"])
    with pytest.raises(SystemExit, match="missing"):
        main([*words, "--resume", "--minutes", "0"])
    main([*words, "--resume"])
    assert "| Decode in 14.3GiB | 3.0 |" in capsys.readouterr().out
    saved = json.loads(file.read_text())
    assert [load["run"] for load in saved["loads"]] == [0] * 5 + [2] and saved["runs"][0]["llama.cpp"] == "version: 7"


def test_scripted_drafts_are_right_four_times_in_five_and_change_no_token():
    request = ask([5], 60, Sampling(temperature=1e6, seed=1), ignore_eos=True)
    answer = plain(request)
    config = Config(device="cpu", max_context=128, threads=1, spec_fixed=True, suffix_draft=0)
    tokens = [5, *(choice.token for choice in answer.choices)]
    with overlapping(Engine(MODEL, config)) as engine, scripted_drafts(engine, tokens, seed=0):
        drafted = engine.generate(request)
    timings = drafted.finish.timings
    assert said(drafted) == said(answer)
    assert 0.65 < timings.accepted_by_position[0] / timings.draft_rounds < 0.95


def test_the_tables_ratios():
    resident = {
        "hashes 1x1": {"hashes": ["a"]},
        "decode 1x1": speed(250),
        "prompt 1x4096": speed(6000),
        "long-decode 1x131072": speed(200),
        "long-prompt 1x131072": speed(5000, seconds={"4096": 0.7, "12288": 2}),
    }
    drafts = {
        "hashes 1x1": {"hashes": ["b"]},
        "round 1x1": speed(0, step_ms=6, plain_ms=5),
        "policy 1x1": speed(242.45),
    }
    loads = ("strata", "resident", 55, resident), ("strata", "drafts", 56, drafts)
    text = tables(saved_with(*loads, ("llama.cpp", "resident", 58, {"decode 1x1": speed(100)})))
    for cells in ("100.0 | 250.0 | 2.50x", "DIFFERENT", "1.50 | at most 1.8", "80.0% | at least", "1.20 | about 1"):
        assert f"| {cells}" in text
    assert "4,096 in 0.70 s |" in text and "| 96.9% | at least 97% |" in text
    assert "| 1.99x |" in tables(saved_with(*loads, ("llama.cpp", "resident", 58, {"decode 1x1": speed(125.1)})))


def test_a_launch_that_finds_the_gpu_waiting_may_be_idle_time_too():
    assert idle_share([Replay(0, 5, 0), Replay(6, 10, 2)]) == (0.1, 0.3)


def test_a_kernel_is_charged_for_no_time_that_it_shares_with_an_earlier_one():
    kernels = [("_a", 0, 4), ("_b", 1, 6), ("Memcpy", 8, 10), ("_a", 9, 14)]
    assert charges(kernels, 2) == {"a": [4, 1], "b": [1, 0.5], "torch": [1, 0.5]}


@pytest.mark.parametrize(("host", "idle"), [(8, 0), (15, 7 / 23)])
def test_work_between_graphs_is_idle_time_unless_it_was_queued_ahead(monkeypatch, host, idle):
    """A step queues a graph of 8 ms and 2 ms of other work, and takes the host `host` ms."""
    clock, step = SimpleNamespace(host=0, queue=0), Engine.step

    def queue(milliseconds):
        clock.queue = max(clock.queue, clock.host) + milliseconds
        return clock.queue

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream=None):
            self.time = queue(0)

        def query(self):
            return self.time < clock.host

        def elapsed_time(self, other):
            return other.time - self.time

    class Graph:
        def replay(self):
            queue(8)

    def replaying(engine):
        Graph().replay()
        queue(2)
        clock.host += host
        return step(engine)

    for name, stand_in in {"Event": Event, "CUDAGraph": Graph, "synchronize": int, "current_stream": int}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(Engine, "step", replaying)
    ((_, figures),) = ours.idleness(tiny_engine(), Probe("idle"), 2, itertools.count())
    assert (figures["idle"], figures["graphs"]) == (idle, 1)


def test_the_plot_has_both_engines_and_no_background(tmp_path):
    figures = {"decode 1x1": speed(123), "decode 4x1": speed(300), "decode 1x32768": speed(9)}
    saved = saved_with(("strata", "resident", 55, figures), ("llama.cpp", "resident", 58, {"decode 1x1": speed(50)}))
    assert plot.panels(saved) == [("Decode", "Streams", {"strata": [(1, 123), (4, 300)], "llama.cpp": [(1, 50)]})]
    pytest.importorskip("matplotlib")
    plot.draw(saved, out := tmp_path / "a.svg")
    assert ElementTree.parse(out).getroot().tag.endswith("svg") and "#ffffff" not in (text := out.read_text())
    assert "<!-- Strata -->" in text and "<!-- llama.cpp -->" in text


def test_a_cliff_is_a_row_that_costs_over_a_quarter_and_over_a_plain_step():
    figures = {"streams": {"1": 4, "2": 7, "16": 14, "17": 19}, "prompts": {"512": 100, "513": 120}}
    assert sweep.cliffs(figures) == [("streams", 16, 14, 19)]
