"""Standard input beside a command's other input."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from strata.cli import main, stdin, terminal
from tests.cli.support import TINY, Result, tiny_engine

RUN = ("run", *TINY, "--max-new", "1", "--json")


def prompt_of(result):
    return tiny_engine().tokenizer.decode(result.record["prompt_token_ids"])


def as_chat(content):
    return tiny_engine().template.render([{"role": "user", "content": content}])


@pytest.mark.parametrize("given", [("What is the password?",), ("--prompt-file", "question.txt")])
def test_a_pipe_and_a_prompt_both_reach_the_model(strata, given):
    Path("question.txt").write_text("What is the password?\n")
    result = strata(*RUN, *given, stdin=b"The password is PELICAN.\n")
    assert prompt_of(result) == as_chat("The password is PELICAN.\n\nWhat is the password?")


def test_raw_text_is_joined_as_it_is(strata):
    assert prompt_of(strata(*RUN, "--raw", " two", stdin=b"\none")) == "\none two"


@pytest.mark.parametrize(("given", "piped"), [("Hi", b""), ("Hi", b"\xef\xbb\xbf \r\n"), ("", b"Hi"), ("-", b"Hi")])
def test_an_empty_part_adds_nothing(strata, given, piped):
    assert prompt_of(strata(*RUN, given, stdin=piped)) == as_chat("Hi")


def test_a_dash_is_standard_input(strata):
    assert prompt_of(strata(*RUN, "--prompt-file", "-", stdin=b"Hi")) == as_chat("Hi")
    assert strata(*RUN, "--tokens-file", "-", stdin=b"1 2").record["prompt_token_ids"] == [1, 2]
    assert strata("score", *TINY, "--tokens-file", "-", "--json", stdin=b"1 2 3").record["tokens"] == 3


def test_what_cannot_be_used_is_refused(strata):
    Path("ids.txt").write_text("1 2")
    assert strata(*RUN, "--tokens-file", "ids.txt", stdin=b"Hi").refused("standard input", code=2)
    assert strata(*RUN, "Hi", stdin=b"\x89PNG").refused("Standard input, line 1")
    assert strata(*RUN, stdin=b"\xef\xbb\xbf\r\n").refused("Standard input is empty")


@pytest.fixture
def run_on(capsys, monkeypatch):
    """Run with a real file or pipe as standard input."""

    def call(stream, *arguments):
        monkeypatch.setattr(sys, "stdin", stream)
        return Result(main([*RUN, *arguments]), *capsys.readouterr())

    return call


def test_a_file_that_is_standard_input_too_is_read_once(run_on):
    Path("prompt.txt").write_text("Hi")
    with Path("prompt.txt").open() as file:
        assert prompt_of(run_on(file, "--prompt-file", "prompt.txt")) == as_chat("Hi")


def test_a_standard_input_that_cannot_be_read_is_empty(run_on):
    assert prompt_of(run_on(None, "Hi")) == as_chat("Hi")
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as like_nohups:
        assert prompt_of(run_on(like_nohups, "Hi")) == as_chat("Hi")


@pytest.mark.parametrize(
    ("given", "script", "content"),
    [
        (("Hi",), "read go; echo Late", "Late\n\nHi"),
        (("Hi",), "echo Early; read go; echo Late", "Early\nLate\n\nHi"),
        ((), "read go; echo Late", "Late"),
    ],
)
def test_a_slow_program_is_waited_for_aloud(run_on, monkeypatch, given, script, content):
    """It goes on only when the command says that it waits."""
    note = terminal.note
    monkeypatch.setattr(stdin, "NOTE_SECONDS", 0.3)
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as slow:
        monkeypatch.setattr(terminal, "note", lambda text: note(text) or slow.stdin.close())
        os.set_blocking(slow.stdout.fileno(), False)  # as some parents leave it
        result = run_on(slow.stdout, *given)
    assert prompt_of(result) == as_chat(content) and "Waiting for standard input" in result.err
