import itertools
import re
from dataclasses import replace

import pytest

from strata import Sampling
from strata.text.template import ChatTemplate
from tests.cli.support import PATIENCE_SECONDS, TINY, always, on_terminal, tiny_engine

PROMPT, CTRL_C, CTRL_D = "> ", "\x03", "\x04"


def say(terminal, line):
    terminal.type(line + "\r")
    return terminal.until(PROMPT)


def prompt_tokens(screen):
    """Those that were read, and those that were reused."""
    read, reused = re.search(r"prompt (\d+) tokens[^|]*?(?:(\d+) reused )?\|", screen).groups(0)
    return int(read) + int(reused)


def length(*contents):
    """Tokens in a conversation of a system message and then alternating turns."""
    roles = ["system", *["user", "assistant"] * len(contents)]
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return len(tiny_engine().template.encode(messages))


def test_a_chat_remembers_until_it_is_told_to_forget():
    with on_terminal("run", *TINY, *always("z"), "--max-new", 3, "--max-context", 128, "--system", "S") as terminal:
        assert "Ctrl-D" in terminal.until(PROMPT)
        assert "zzz" in say(terminal, "one")
        assert prompt_tokens(second := say(terminal, "two")) == length("S", "one", "zzz", "two")
        assert f"{length('S', 'one') + 2} reused" in second  # all that the first turn read
        say(terminal, "/undo")

        assert "exceeds the context window of 128" in say(terminal, "q" * 200)
        assert prompt_tokens(say(terminal, "three")) == length("S", "one", "zzz", "three")

        say(terminal, "/clear")
        assert prompt_tokens(say(terminal, "four")) == length("S", "four")
        terminal.type(CTRL_D)
        assert terminal.process.wait(PATIENCE_SECONDS) == 0


def test_ctrl_c_stops_an_answer_and_keeps_the_chat():
    with on_terminal("run", *TINY, *always("z"), "--system", "S") as terminal:
        terminal.until(PROMPT)
        terminal.type("one\r")
        terminal.until("zzz")
        terminal.type(CTRL_C)
        rest = terminal.until(PROMPT)
        assert "tokens" not in rest and "Traceback" not in rest

        # The refusal of a long message tells how much of the conversation there is.
        tokens = int(re.search(r"prompt of (\d+) tokens", say(terminal, "q" * 600))[1])
        assert length("S", "one", "zzz", "q" * 600) <= tokens < length("S", "one", "z" * 400, "q" * 600)


@pytest.fixture
def chat(strata, monkeypatch):
    """Type lines into a chat in this process. Returns the result, and the last conversation that was sent."""

    def call(lines, *flags):
        sent, encode, unread = [], ChatTemplate.encode, iter(lines)
        monkeypatch.setattr("strata.cli.stdin.is_terminal", lambda: True)
        monkeypatch.setattr("builtins.input", lambda _: next(unread))
        monkeypatch.setattr(
            ChatTemplate, "encode", lambda self, messages: sent.append(messages) or encode(self, messages)
        )
        return strata("run", *TINY, *flags), sent[-1]

    return call


@pytest.mark.parametrize("leave", ["/bye", "/exit", " /Quit "])
def test_commands_stay_out_of_the_conversation_and_other_lines_go_in_whole(chat, leave):
    messages = ["/etc/hosts?", "/think", "/no_think", " /tmp is full", "// x", "  if a:\n    b", "/a\nb"]
    result, sent = chat(["/reset", "/save notes", "/clear all", *messages, leave], *always("z"), "--max-new", 1)
    assert result.code == 0 and result.err.count("not a command") == 3
    assert [message["content"] for message in sent[::2]] == messages


@pytest.mark.parametrize(
    ("opened", "written"), [("", "<think>\nHm.\n</think>\n\nNo."), ("<think>\n", "Hm.</think>No.")]
)
def test_reasoning_returns_to_the_template_as_reasoning(chat, monkeypatch, opened, written):
    tokenizer, encode = tiny_engine().tokenizer, ChatTemplate.encode
    ids = tokenizer.encode(written + "<|im_end|>")
    monkeypatch.setattr(
        ChatTemplate, "encode", lambda self, messages: encode(self, messages) + tokenizer.encode(opened)
    )
    draw = Sampling.params

    def scripted(sampling, seed, answer, *rest):
        return draw(replace(sampling, logit_bias={next(script): 100.0}), seed, answer, *rest)

    script = itertools.cycle(ids)
    monkeypatch.setattr(Sampling, "params", scripted)
    _, sent = chat(["one", "two", "/bye"], "--greedy", "--spec", 0)
    assert sent[1] == {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}


def test_json_is_not_for_a_chat():
    with on_terminal("run", *TINY, "--json") as terminal:
        terminal.until("error: --json is not for a chat")
        assert terminal.process.wait(PATIENCE_SECONDS) == 2
