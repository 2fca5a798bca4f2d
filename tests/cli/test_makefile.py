"""The Makefile's own logic, in a folder where scripts stand in for Python and for the installed command."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.support import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def script(path, body):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{body}\n")
    Path(path).chmod(0o755)


def make(*arguments):
    command = ["make", "--silent", "--file", ROOT / "Makefile", "PYTHON=./python", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env={"PATH": os.environ["PATH"]})


@pytest.fixture(autouse=True)
def project(isolated):
    Path("pyproject.toml").touch()
    script("python", "true")
    script(".venv/bin/python", "echo pip >> installs; test ! -e interrupt")
    script(".venv/bin/strata", "printf '%s\\n' \"$@\"")


def test_the_prompt_arrives_as_it_was_typed():
    prompt = """-It's "$5" or $(wildcard *), `pwd` \\ # 100% $("""
    assert make("run", f"PROMPT={prompt}", "ARGS=--seed 1").stdout == f"run\n--seed\n1\n--\n{prompt}\n"
    assert make("run", "PROMPT=").stdout == "run\n"


def test_an_install_repeats_only_after_an_interruption_or_a_change():
    def installs():
        make("run")
        return Path("installs").read_text().count("pip")

    Path("interrupt").touch()
    assert installs() == 1
    Path("interrupt").unlink()
    assert [installs(), installs()] == [2, 2]
    os.utime("pyproject.toml", (Path(".venv/installed").stat().st_mtime + 1,) * 2)
    assert installs() == 3


def test_an_old_python_is_named():
    script("python", 'test "$1" = -V && echo Python 3.9.2')
    done = make("run")
    assert done.returncode and "needs Python 3.11 or later, and ./python is Python 3.9.2" in done.stderr


def test_baselines_are_saved_and_checked_with_the_given_flags():
    script(".venv/bin/pytest", 'echo "$@"')
    assert make("bench-save", "ARGS=-k steps").stdout == "bench --baseline=save -k steps\n"
    assert make("bench-check").stdout == "bench --baseline=check\n"
