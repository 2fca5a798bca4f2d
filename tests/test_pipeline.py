"""Stages work at once, and survive each other's faults. Time is counted in rows (tests/hosts.py), not measured."""

import shutil
import subprocess
import sys
import warnings
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from strata import Config, ConfigError, Engine, ModelError
from strata.engine.stage import StageServer, load_backend
from strata.errors import OutOfMemoryError, StageLostError, out_of_ram
from strata.formats.gguf import ModelFile
from strata.mapping import origin
from tests.spec.support import (
    CONTEXT,
    LOOP,
    PENALISED,
    SEEDED,
    STATELESS,
    TRAINED,
    ask,
    assert_plain,
    audit,
    code,
    counts,
    noise,
    plain,
    reused,
    said,
    together,
)
from tests.test_families import FIXTURES
from tests.vision.support import noise as pixels
from tests.vision.support import seeing

BOTH_KINDS = pytest.mark.parametrize("model", [STATELESS, TRAINED], ids=["pages only", "recurrent state"])


def opened(model=TRAINED, stages=2, **settings):
    usual = {"devices": ",".join(["cpu"] * stages), "max_context": CONTEXT, "prefill": 16, "threads": 1}
    return Engine(model, Config(**usual | {"spec_fixed": True} | settings))


def overlap(cluster, engine, requests, model=TRAINED, **options):
    """How many stages work at once, on average, until the requests have their plain answers."""
    engine.load()
    start, before = cluster.now, sum(host.busy for host in cluster.hosts)
    assert_plain(engine, requests, model, **options)
    audit(engine)
    return (sum(host.busy for host in cluster.hosts) - before) / (cluster.now - start)


@BOTH_KINDS
def test_a_prompts_chunks_are_in_both_stages_at_once(cluster, model):
    """Also when the pool is full of another prompt's pages, and while the experts' counts are being watched."""
    with opened(model, max_context=192) as engine:
        assert overlap(cluster, engine, [ask(noise(190, 0), 1)], model) > 1.8
        assert overlap(cluster, engine, [ask(noise(190, 1), 1)], model, between=engine.expert_uses) > 1.8


def test_three_stages_read_a_prompt_whose_logits_are_wanted(cluster):
    with opened(stages=3, prefill=4) as engine:
        assert overlap(cluster, engine, [ask(code(60), 0, logits=True)]) > 2.6


def test_checkpoints_are_taken_where_one_device_takes_them(cluster):
    def reuse(engine):
        edited = [ask(noise(140, 0)[:kept] + noise(2, 1), 1) for kept in (140, 135, 70)]
        with engine:
            return [
                (said(answer := engine.generate(request)), reused(answer))
                for request in (ask(noise(140, 0), 1), *edited)
            ]

    assert (got := reuse(opened())) == reuse(opened(stages=1))
    assert [tokens for _, tokens in got] == [0, 139, 128, 64]


@pytest.mark.parametrize(("settings", "least"), [({"spec": 0}, 1.7), ({"suffix_draft": 0}, 1.5)], ids=["plain", "head"])
def test_streams_are_in_different_stages_at_once(cluster, settings, least):
    """The first stage waits for each draft chain."""
    requests = [ask(code(1, 9), 16, sampling, ignore_eos=True) for sampling in (SEEDED, PENALISED)]
    with opened(**settings) as engine:
        assert overlap(cluster, engine, requests) > least


def test_streams_that_start_apart_gather_into_one_group_for_each_stage(cluster):
    with opened(spec=0, parallel=5, kv_pool=1024) as engine:
        for index in range(5):
            engine.submit(ask(code(3, index), 20, ignore_eos=True))
            engine.step()
        for _ in range(16):
            engine.step()
        shapes = set()
        for _ in range(8):
            engine.step()
            shapes.add(tuple(sorted(len(flight.spans) for flight in engine._backend.flights)))
        assert (2, 3) in shapes and all(len(shape) <= 2 for shape in shapes)


def test_rejection_sampling_draws_the_drafts_of_one_device_through_preemptions(cluster):
    requests = [ask(code(56, 70 * index), 14, replace(SEEDED, seed=index), ignore_eos=True) for index in range(3)]

    def answers(**settings):
        with opened(spec_accept="reject", max_context=128, **settings) as engine:
            with mock.patch.object(engine._allocator, "preempt", wraps=engine._allocator.preempt) as preempt:
                got = together(engine, requests)
            return [(said(answer), counts(answer)) for answer in got], preempt.call_count > len(requests)

    assert answers(kv_pool=192) == (answers(stages=1, kv_pool=512)[0], True)


def test_a_long_prompt_leaves_a_stream_its_quick_steps(cluster, monkeypatch):
    monkeypatch.setattr("strata.engine.scheduler._LONG_ROWS", 16)
    monkeypatch.setattr("strata.engine.scheduler._TINY_ROWS", 0)
    with opened(STATELESS, spec=0, prefill=32) as engine:
        engine.submit(ask([5], 40, ignore_eos=True))
        engine.step(), engine.step()
        steps, start = [], engine._backend.start

        def watched(spans, saved):
            steps.append("L" if any(len(span.tokens) > 1 for span in spans) else "q")
            start(spans, saved)

        monkeypatch.setattr(engine._backend, "start", watched)
        engine.generate(ask(noise(120, 0), 1))
    assert "".join(steps).startswith("LL" + "q" * 16 + "LL")


def test_an_image_is_encoded_on_the_first_stage_while_chunks_are_in_flight(cluster):
    def answer(**settings):
        with seeing("qwen4exp", prefill=5, mtp=FIXTURES / "qwen4exp/mtp.gguf", spec_fixed=True, **settings) as engine:
            parts = [{"type": "text", "text": "What is"}, {"type": "image"}]
            prompt = engine.template.encode([{"role": "user", "content": parts}])
            got = engine.generate(ask(prompt, 3, images=[engine.read_image(pixels(16, 24))]))
            return said(got), counts(got)

    assert answer(device="auto", devices="cpu,cpu") == answer()
    assert [host.calls.count("encode") for host in cluster.hosts] == [1, 0]


def fail_at(patch, owner, method, call, error):
    usual, calls = getattr(owner, method), []

    def failing(*args, **others):
        calls.append(None)
        if len(calls) == call:
            raise error
        return usual(*args, **others)

    patch.setattr(owner, method, failing)


@pytest.mark.parametrize(("model", "stage", "method"), [(STATELESS, 0, "carry"), (TRAINED, 1, "launch")])
def test_a_fault_fails_its_own_step_and_leaves_nothing_in_the_cache(cluster, monkeypatch, model, stage, method):
    request = ask(noise(100, 0), 2)
    with opened(model) as engine:
        engine.load()
        fail_at(monkeypatch, cluster.hosts[stage].backend, method, 5, out_of_ram())
        with pytest.raises(OutOfMemoryError):
            engine.generate(request)
        assert_plain(engine, [request], model)
        audit(engine)


@BOTH_KINDS
def test_a_fault_in_a_cancelled_requests_step_reaches_no_other(cluster, monkeypatch, model):
    request = ask(noise(100, 0), 2)
    with opened(model, prefill=32) as engine:
        engine.load()
        fail_at(monkeypatch, cluster.hosts[0].backend, "carry", 2, out_of_ram())
        first = engine.submit(request)
        engine.step(), engine.step()
        engine.cancel(first)
        assert said(engine.generate(request)) == said(plain(request, model))


def test_a_state_that_cannot_be_saved_or_restored_costs_only_time(cluster, monkeypatch):
    request = ask(noise(100, 0), 2)
    with opened() as engine:
        engine.load()
        fail_at(monkeypatch, cluster.hosts[1].backend.states, "save", 1, out_of_ram())
        fail_at(monkeypatch, cluster.hosts[0].backend.states, "load", 1, out_of_ram())
        for _ in range(3):
            (answer,) = assert_plain(engine, [request])
        assert reused(answer) == 99


def test_ctrl_c_between_two_stages(cluster, monkeypatch):
    requests = [ask(code(20), 8, SEEDED, ignore_eos=True), ask(LOOP, 8)]
    with opened() as engine:
        engine.load()
        fail_at(monkeypatch, cluster.hosts[1], "submit", 4, KeyboardInterrupt())
        step, interrupts = engine.step, []

        def stubborn():
            try:
                return step()
            except KeyboardInterrupt as error:
                interrupts.append(error)
                return []

        monkeypatch.setattr(engine, "step", stubborn)
        assert_plain(engine, requests)
        assert len(interrupts) == 1


@pytest.mark.parametrize("stage", [0, 1])
def test_requests_resume_after_a_lost_stage_which_alone_is_loaded_again(cluster, stage):
    with opened() as engine:
        engine.load()
        steps, kept = iter(range(1000)), cluster.hosts[1 - stage]

        def kill():
            if next(steps) in (3, 14):
                next(host for host in cluster.hosts if host.alive and host is not kept).alive = False
                engine.expert_uses()

        assert_plain(engine, [ask(code(20), 8, SEEDED, ignore_eos=True), ask(LOOP, 8)], between=kill)
        assert next(steps) > 15 and kept.alive and kept.calls.count("start_loading") == 1
        audit(engine)


def test_a_request_that_kills_its_stage_every_time_fails(cluster, monkeypatch):
    def deadly(server, spans, residual):
        cluster.hosts[-1].alive = False
        raise StageLostError("It was killed.")

    with opened() as engine:
        with (
            monkeypatch.context() as patch,
            pytest.raises(StageLostError, match=r"stage for layer 2 on cpu was lost"),
        ):
            patch.setattr(StageServer, "finish", deadly)
            engine.generate(ask(code(40)))
        assert_plain(engine, [ask(LOOP, 3)])


def test_a_stage_that_fails_to_load_ends_the_others_and_the_next_request_tries_again(cluster, monkeypatch):
    with opened() as engine:
        fail_at(monkeypatch, sys.modules["strata.engine.stage"], "load_backend", 2, out_of_ram())
        with pytest.raises(OutOfMemoryError, match="For layer 2 on cpu: The system ran out"):
            engine.load()
        assert not any(host.alive for host in cluster.hosts)
        assert_plain(engine, [ask(LOOP, 3)])


def test_a_stage_reports_its_progress_and_warnings(cluster, monkeypatch):
    def warning(*args):
        warnings.warn("Slower.", stacklevel=1)
        return load_backend(*args)

    def repeated_warning(file):
        warnings.warn("The engine has said this already.", stacklevel=1)
        return file

    monkeypatch.setattr("strata.engine.stage.load_backend", warning)
    monkeypatch.setattr("strata.engine.stage.canonical", repeated_warning)
    progress = mock.Mock()
    with Engine(TRAINED, opened().config, progress=progress) as engine, pytest.warns(UserWarning) as caught:
        engine.load()
    assert {str(each.message) for each in caught} == {"Slower."}
    assert [(label, done == total) for (label, done, total), _ in progress.call_args_list] == [("Loading", True)] * 2


def test_a_stage_reads_only_its_own_layers_and_refuses_other_weights(cluster, tmp_path, monkeypatch):
    """The engine opens one file, and the stages another under the same name."""
    path, request = shutil.copy(STATELESS, tmp_path), ask(noise(20, 0), 3)

    def spoil(layer):
        data = bytearray(STATELESS.read_bytes())
        for name, tensor in ModelFile.open(STATELESS).tensors.items():
            if name.startswith(f"blk.{layer}.") and len(tensor.shape) > 1:
                start = origin(tensor.data)[1]
                data[start : start + tensor.data.nbytes] = bytes(tensor.data.nbytes)
        (spoiled := tmp_path / f"{layer}.gguf").write_bytes(data)
        return spoiled

    def give(files):
        usual, left = StageServer.start_loading, iter(files)
        monkeypatch.setattr(
            StageServer, "start_loading", lambda self, spec: usual(self, replace(spec, model=next(left)))
        )

    with opened(path) as engine:
        last = engine.stages[-1].network.layers[-1]
        give([spoil(last), spoil(0), spoil(last), spoil(last)])
        assert_plain(engine, [request], STATELESS)
        engine.close()
        with pytest.raises(ModelError, match=r"on cpu: .* is not the model that the engine opened"):
            engine.load()


def test_another_machine_finds_the_model_in_its_own_home(cluster, tmp_path, monkeypatch):
    for home in ("ours", "theirs"):
        (tmp_path / home).mkdir()
        shutil.copy(STATELESS, tmp_path / home)
    with opened(tmp_path / "ours/model.gguf") as engine:
        (tmp_path / "ours/model.gguf").unlink()
        monkeypatch.setattr(
            "pathlib.Path.home", mock.Mock(side_effect=[tmp_path / "ours"] * 2 + [tmp_path / "theirs"] * 2)
        )
        assert_plain(engine, [ask(noise(20, 0), 3)], STATELESS)


def test_a_program_may_change_its_folder_before_the_stages_load(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "qwen35")
    with opened("model.gguf", mtp="mtp.gguf") as engine:
        monkeypatch.chdir(tmp_path)
        engine.load()
        assert engine._backend.processes.all_running


def test_real_processes_are_started_again_and_end_with_the_engine():
    with opened() as engine:
        engine.load()
        steps, first = iter(range(1000)), [host.process for host in engine._backend.processes.hosts()]
        requests = [ask(code(20), 8, SEEDED, ignore_eos=True), ask(LOOP, 8)]
        assert_plain(engine, requests, between=lambda: next(steps) == 6 and first[1].kill())
        later = [host.process for host in engine._backend.processes.hosts()]
        assert later[0] is first[0] and later[1] is not first[1]
        with pytest.raises(TypeError) as raised:
            engine._backend.processes.hosts()[0].submit(StageServer.carry).result()
        assert "In the stage's process" in raised.value.__notes__[0]
    assert all(process.returncode is not None for process in first + later)


def test_a_script_needs_no_main_guard_and_its_stages_end_when_it_is_killed(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import strata, sys\n"
        f"engine = strata.Engine({str(STATELESS)!r}, strata.Config(devices='cpu,cpu', threads=1))\n"
        "engine.load()\n"
        "print('ray' in sys.modules, flush=True)\n"
        "input()\n"
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"False\n"
        stages = psutil.Process(process.pid).children()
        process.kill()
    assert len(stages) == 2
    while stages := [stage for stage in stages if stage.is_running() and stage.status() != psutil.STATUS_ZOMBIE]:
        psutil.wait_procs(stages, 0.1)


def test_a_script_exits_though_a_stage_is_in_the_middle_of_a_call():
    program = (
        "import signal, strata.engine.hosts as hosts\n"
        "host = hosts.ProcessHost()\n"
        "host.process.send_signal(signal.SIGSTOP)\n"
        "host.submit(hosts.StageServer.ping)\n"
        "print(host.process.pid)\n"
    )
    done = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True, timeout=120)
    assert not psutil.pid_exists(int(done.stdout))


def test_without_the_extra_the_flag_says_what_to_install(monkeypatch):
    monkeypatch.setattr("strata.cluster.connection.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"--devices with @ needs Ray.*strata\[cluster\]"):
        Engine(STATELESS, Config(devices="cpu,cpu@10.0.0.2"))
