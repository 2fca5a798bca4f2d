import io
import os
import sys

import pytest

from strata.cli import main
from tests.cli.support import ROOT, Result


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test, and each process that it starts, works in an empty folder with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


@pytest.fixture
def strata(capsys, monkeypatch):
    """Run a command line in this process, with `stdin` on a pipe."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return Result(main([*map(str, arguments)]), *capsys.readouterr())

    return call
