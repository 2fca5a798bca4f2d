"""After an error that no later request can escape, the open ones are told and the program ends with a failure."""

import errno
import os
import subprocess
import sys

import pytest
import torch

from strata import Config, ConfigError, Engine, Finish, Timings, Update
from strata.errors import FatalError, OutOfMemoryError
from strata.gpu.device import vram_errors
from tests.faults.lost_card import CAUSE
from tests.faults.support import every_device, old_copy
from tests.serve.scripted import FOR_EVER, ScriptedEngine
from tests.serve.support import CHAT, PATIENCE_SECONDS, ROOT, TEXT, asking, eventually, finish, process, serving
from tests.spec.support import STATELESS

LOST_CARD = (sys.executable, "-m", "tests.faults.lost_card")
LOST = FatalError("The GPU failed. Start again.")


@pytest.mark.parametrize(
    ("error", "kind", "phrase"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate"), OutOfMemoryError, "GPU ran out"),
        (torch.AcceleratorError("CUDA error: out of memory\nSearch for"), OutOfMemoryError, "GPU ran out"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), OutOfMemoryError, "GPU ran out"),
        (MemoryError(), OutOfMemoryError, "system ran out"),
        (torch.AcceleratorError(f"CUDA error: {CAUSE}\nSearch for"), FatalError, CAUSE),
        (RuntimeError("Triton Error [CUDA]: unspecified launch failure"), FatalError, "launch failure"),
        (RuntimeError("CUDA driver error: unknown error"), FatalError, "unknown error"),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), ConfigError, "TRITON_CACHE_DIR"),
        (RuntimeError("shape mismatch"), RuntimeError, "shape mismatch"),
    ],
)
def test_the_errors_of_torch_and_triton_become_ours(error, kind, phrase):
    with pytest.raises(kind, match=phrase) as caught, vram_errors():
        raise error
    assert type(caught.value) is kind and str(caught.value).isprintable()


def test_torch_is_refused_host_memory():
    with pytest.raises(OutOfMemoryError, match="system ran out"), vram_errors():
        torch.empty(1 << 60, dtype=torch.uint8, device="cpu")


def last_words(log):
    return "Traceback" not in log and any(line.startswith("error: ") and CAUSE in line for line in log.splitlines())


@every_device
def test_run_fails_with_one_line(device):
    command = [*LOST_CARD, "run", "--model", STATELESS, "--device", device, "--greedy", "--ignore-eos", "Hello"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    assert done.returncode == 1 and last_words(done.stderr), done.stderr


@every_device
def test_serve_tells_the_request_and_fails_with_one_line(device):
    with process(*LOST_CARD, "serve", "--model", STATELESS, "--device", device) as client:
        assert client.call(TEXT, {"prompt": "Hello", "temperature": 0, "ignore_eos": True}).refused(500, CAUSE)
        assert client.process.wait(PATIENCE_SECONDS) == 1 and last_words(client.log()), client.log()


@pytest.mark.parametrize("how", ["raised", "reported"])
def test_running_waiting_and_later_requests_are_told_and_health_is_not_ok(monkeypatch, how):
    """The server is kept from closing its socket, so that what it says meanwhile can be heard."""
    with serving(ScriptedEngine(config=Config(parallel=1))) as client, monkeypatch.context() as patch:
        patch.setattr(client.server, "drain", lambda: None)
        stream = client.open(CHAT, asking(CHAT, FOR_EVER) | {"stream": True})
        eventually(lambda: client.status()["running"])
        waiting = client.open(TEXT, {"prompt": FOR_EVER})
        eventually(lambda: client.status()["waiting"])
        assert client.json("/health")["status"] == "ok"
        if how == "raised":
            client.engine.failures.append(LOST)
        else:
            timings = Timings(prompt_n=0, prompt_ms=0, predicted_n=0, predicted_ms=0)
            update = Update(request_id=0, finish=Finish(reason="error", seed=0, timings=timings, error=LOST))
            patch.setattr(client.engine, "step", lambda: [update])
        assert finish(stream).events[-1]["error"]["message"] == str(LOST)
        assert finish(waiting).refused(500, LOST) and client.call(TEXT, {"prompt": "Hi"}).refused(500, LOST)
        health = client.call("/health")
        assert health.refused(503, LOST) and health.json["status"] == "error"
    assert client.errors == [LOST] and not any("Traceback" in line for line in client.log)


def test_a_model_that_is_cut_short_ends_the_server(tmp_path):
    path, body = old_copy(STATELESS, tmp_path), {"prompt": "Hello", "max_tokens": 2}
    with Engine(path, Config(device="cpu", threads=1)) as engine, serving(engine) as client:
        client.json(TEXT, body)
        os.truncate(path, 0)
        assert client.call(TEXT, body).refused(500, path, "cut short")
        client.thread.join(PATIENCE_SECONDS)
        assert "cut short" in str(client.errors[0])
