"""What only a process of its own shows: imports, signals, pipes and locales."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.support import COMMAND, PATIENCE_SECONDS, TINY, always, on_terminal

RUN = (*COMMAND, "run", *TINY, "Hello", "--max-new", "3")


@pytest.mark.parametrize(
    "line",
    ["", "--version", "run --help", "serve --help", "score --help", "verify --help", "info --help", "convert -h"],
)
def test_help_imports_nothing_heavy(line):
    command = [sys.executable, "-X", "importtime", "-m", "strata", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "strata" in done.stdout and "typer" in packages
    assert not packages & {"torch", "triton", "numpy", "tokenizers", "huggingface_hub", "gguf", "jinja2"}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*RUN, *always("a")], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_line():
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run([*RUN, *always("a")], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1 and re.fullmatch(r"error: No space left on device\. .*\n", done.stderr)


def test_ctrl_c_is_quiet():
    with on_terminal("run", *TINY, "Hello", *always("z")) as terminal:
        terminal.until("zzz")
        terminal.type("\x03")
        assert terminal.process.wait(PATIENCE_SECONDS) == 130
        assert set(terminal.until("\n")) <= set("z^C\r") and not terminal.unread.strip()


def test_an_ascii_locale_gets_escapes():
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    half_a_character = ("--greedy", "--logit-bias", "105=100")
    done = subprocess.run([*RUN, *half_a_character], capture_output=True, env=environment)
    assert (done.returncode, done.stdout) == (0, rb"\ufffd" * 3 + b"\n")
