"""Strata as a user gets it: from a wheel or a git URL, in an environment that knows nothing of the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.serve.support import LLAMA, ROOT, TRAINED, process

OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
ON_CPU = ("--model", "model.gguf", "--device", "cpu", "--threads", "1")


def call(*command, cwd=None):
    done = subprocess.run([*map(str, command)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy to build from, since a build writes beside its sources."""
    for name in [name for name in os.environ if name == "PYTHONPATH" or name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    shutil.copytree(ROOT / "strata", tmp_path / "source/strata", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "source")
    return tmp_path / "source"


def wheel(source):
    files = {path.relative_to(source).as_posix() for path in (source / "strata").rglob("*") if path.is_file()}
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", source.parent, source)
    (path,) = source.parent.glob("strata-*-py3-none-any.whl")
    with zipfile.ZipFile(path) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files >= {"strata/py.typed"}
        (about,) = (entry for entry in zipfile.Path(archive).iterdir() if entry.name.endswith(".dist-info"))
        assert "License-Expression: MIT\n" in (about / "METADATA").read_text("utf-8")
        assert "The Strata authors" in (about / "licenses/LICENSE").read_text("utf-8")
    return path


def git_url(source):
    if not shutil.which("git"):
        pytest.skip("needs git")
    author = "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "All"]):
        call("git", *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("packaged", [wheel, git_url])
def test_installed(packaged, source, tmp_path, monkeypatch):
    """The dependencies are borrowed as plain folders, which leaves out the hook of an editable install."""
    home, work = tmp_path / "venv", tmp_path / "work"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    call(home / "bin/python", "-m", "pip", "install", *OFFLINE, "--no-compile", "--ignore-installed", packaged(source))
    shutil.rmtree(source)
    work.mkdir()
    shutil.copy(TRAINED, work / "model.gguf")
    monkeypatch.setattr("tests.serve.support.ROOT", work)  # where `process` starts

    found = call(
        home / "bin/python", "-c", "import strata, sys; print(strata.__file__, *sys.path, sep='\\n')", cwd=work
    )
    assert found.startswith(str(packages)) and str(ROOT) not in found.splitlines()
    flags = "--raw", "--greedy", "--max-new", 4, "--json"
    ran = json.loads(call(home / "bin/strata", "run", "def add(", *ON_CPU, *flags, cwd=work))
    with process(home / "bin/strata", "serve", *ON_CPU) as client:
        served = client.json(LLAMA, {"prompt": "def add(", "n_predict": 4, "temperature": 0})
        for file in (ROOT / "strata/serve/page").iterdir():
            assert client.call("/" if file.suffix == ".html" else f"/page/{file.name}").data == file.read_bytes()
    assert served["content"] == ran["text"] != ""
