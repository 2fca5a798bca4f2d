"""A full disk or a kill in the middle of a write to a cache leaves nothing that a later start would trust."""

import errno
import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.faults import writers
from tests.serve.support import PATIENCE_SECONDS, ROOT

MODEL = (writers.FIXTURES / "qwen3/model.gguf").read_bytes()
COMMIT, NO_ROOM = "c0ffee00" * 5, os.strerror(errno.EFBIG)


class Hub(BaseHTTPRequestHandler):
    """A repository of one file, for the Hub's real client."""

    def do_HEAD(self):
        listing = {"id": "owner/repo", "sha": COMMIT, "siblings": [{"rfilename": "m-Q8_0.gguf", "size": len(MODEL)}]}
        body = json.dumps(listing).encode() if self.path.startswith("/api/") else MODEL
        self.send_response(200)
        for name, value in {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        with suppress(ConnectionError):
            self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha256(data).hexdigest()


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def cut_at(folder, size):
    return [path for path in files(folder) if path.stat().st_size == size]


@pytest.fixture
def start(tmp_path):
    """Runs a writer in a process of its own, with all its caches in one folder."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:

        def run(writer, fault="none", size=0, folder=tmp_path):
            inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "TRITON_"))}
            environment = dict.fromkeys(("STRATA_CACHE", "HF_HOME", "TRITON_CACHE_DIR"), str(folder)) | {
                "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "no_proxy": "127.0.0.1",
            }
            command = [sys.executable, "-m", writers.__name__, writer, fault, str(size)]
            return subprocess.run(
                command, cwd=ROOT, env=inherited | environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
            )

        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield run
        hub.shutdown()


@pytest.mark.parametrize("writer", ["conversion", "head", "download"])
def test_a_model_file(start, tmp_path, monkeypatch, writer):
    size, want = 50_000, MODEL if writer == "download" else getattr(writers, writer)()
    full = start(writer, "full", size)
    assert full.returncode == 1 and full.stderr.startswith("error: ") and full.stderr.count("\n") == 1, full.stderr
    assert NO_ROOM in full.stderr and str(tmp_path) in full.stderr and not cut_at(tmp_path, size)
    assert start(writer, "kill", size).returncode == -signal.SIGKILL and cut_at(tmp_path, size)
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    later = start(writer).stdout.strip() if writer == "download" else digest(getattr(writers, writer)())
    assert later == digest(want) and not cut_at(tmp_path, size)


def test_the_usage_of_experts(start, tmp_path, monkeypatch):
    """It is only a hint, so a full disk is no error."""
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    nothing = writers.usage()
    (record,) = files(tmp_path)
    record.write_bytes(old := b"\0\0\0\x40" * (len(nothing) // 4))
    assert start("usage", "full", 16).stdout.strip() == digest(old) and files(tmp_path) == [record]
    assert start("usage", "kill", 16).returncode == -signal.SIGKILL and cut_at(tmp_path, 16)
    assert writers.usage() == old and files(tmp_path) == [record] and record.read_bytes() != old


def test_the_hash_of_a_model(start, tmp_path, monkeypatch):
    want = writers.model_hash()
    assert start("model_hash", "full", 40).stdout.strip() == digest(want) and not files(tmp_path)
    assert start("model_hash", "kill", 40).returncode == -signal.SIGKILL and cut_at(tmp_path, 40)
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    assert writers.model_hash() == writers.model_hash() == want and not cut_at(tmp_path, 40)


def test_tritons_kernels(start, tmp_path):
    """Triton writes these itself. This shows that its way is safe, in the version that is installed."""
    pytest.importorskip("triton")
    size, folder = 500, tmp_path / "disturbed"
    assert NO_ROOM in start("kernel", "full", size, folder).stderr
    assert start("kernel", "kill", size, folder).returncode == -signal.SIGKILL and len(cut_at(folder, size)) == 2
    assert start("kernel", folder=folder).stdout.strip() == start("kernel").stdout.strip() != ""
