import errno
import itertools
import json
import re
import termios
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest

from strata import Engine, Sampling
from strata.cli.chat.editor import LineEditor, _open_history
from strata.text.template import ChatTemplate
from tests.cli.support import PATIENCE_SECONDS, ROOT, SEEING, TINY, always, on_terminal, screen_of, tiny_engine
from tests.vision.support import noise, saved

CTRL_C, CTRL_D, UP, LEFT, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b[D", "\x1b\r"
PROMPT = ">\b\x1b[2C"  # as the editor draws it while the line is empty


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


def test_a_chat_remembers_until_it_is_told_to_forget(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with on_terminal("run", *TINY, *always("z"), "--max-new", 3, "--max-context", 128, "--system", "S") as terminal:
        assert "Ctrl-D" in terminal.until(PROMPT)
        assert "zzz" in say(terminal, "one")
        assert prompt_tokens(second := say(terminal, "two")) == length("S", "one", "zzz", "two")
        assert f"{length('S', 'one') + 2} reused" in second  # all that the first turn read
        say(terminal, "/undo")

        assert "exceeds the context window of 128" in say(terminal, "q" * 200)
        assert prompt_tokens(say(terminal, "three")) == length("S", "one", "zzz", "three")

        say(terminal, "/clear")
        assert prompt_tokens(say(terminal, UP * 2)) == length("S", "three")
        terminal.type(CTRL_D)
        assert terminal.process.wait(PATIENCE_SECONDS) == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"three" in path.read_bytes()]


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


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


def questions(path):
    return [exchange["question"] for exchange in json.loads(Path(path).read_bytes())["exchanges"]]


def test_lines_are_edited_pasted_and_recalled_in_a_later_chat():
    flags = ("run", *TINY, *always("z"), "--max-new", 3, "--history", "state/typed")
    with on_terminal(*flags) as terminal:
        terminal.until(PROMPT)
        for keys in (f"ac{LEFT}b", f"é{ALT_ENTER}日本", pasted("/clear\r\tif x:\r"), "/save one.json"):
            say(terminal, keys)
        assert questions("one.json") == ["abc", "é\n日本", "/clear\n\tif x:"]
        assert screen_of(terminal.output)[2:4] == ["> abc", "zzz"]
        terminal.process.terminate()
        assert terminal.process.wait(PATIENCE_SECONDS) == 143
        assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO
    assert Path("state/typed").stat().st_mode & 0o077 == 0

    with on_terminal(*flags, stdout="answers") as terminal:
        terminal.until(PROMPT)
        say(terminal, UP * 2)
        say(terminal, "/save two.json")
        assert questions("two.json") == ["/clear\n\tif x:"]
    assert Path("answers").read_text() == "zzz\n"


@pytest.fixture
def chat(strata, monkeypatch):
    """Type lines into a chat in this process. Returns the result, and the last conversation that was sent.

    A question of the chat's takes the next line as its reply. A function among the lines is called in its turn.
    """

    def call(lines, *flags):
        sent, encode, unread = [], ChatTemplate.encode, iter(lines)

        def read(_):
            while callable(line := next(unread, "/exit")):
                line()
            return line

        monkeypatch.setattr("strata.cli.stdin.is_terminal", lambda: True)
        monkeypatch.setattr(LineEditor, "__init__", lambda *_: None)
        monkeypatch.setattr(LineEditor, "holding_input", nullcontext)
        monkeypatch.setattr(LineEditor, "read", read)
        monkeypatch.setattr(LineEditor, "confirm", lambda *_: {"y": True, "n": False}[next(unread)])
        with monkeypatch.context() as patch:
            patch.setattr(
                ChatTemplate, "encode", lambda self, messages: sent.append(messages) or encode(self, messages)
            )
            return strata("run", *TINY, *flags), sent[-1]

    return call


@pytest.fixture(scope="module")
def brief():
    return *always("z"), "--max-new", 1


def contents(messages):
    return [message["content"] for message in messages]


def test_a_loaded_chat_goes_on_as_the_saved_one_would(chat, brief):
    _, expected = chat(["één\u2028<|im_end|>", "two", "/save my chat", "three"], *brief, "--system", "S")
    assert chat(["/load 'my chat'", "three", "/save"], *brief)[1] == expected
    assert len(questions("my chat")) == 3
    result, sent = chat(["/load my\\ chat", "/clear", "four", "/save"], *brief, "--system", "T")
    assert contents(sent) == ["T", "four"] and "now the saved one" in result.err and "/save needs a file" in result.err


def test_version_1_of_a_saved_chat_opens(chat, brief):
    text = """{"format": "strata-chat", "version": 1, "system": "S",
        "exchanges": [{"question": "Q", "reasoning": "R", "answer": "\\u001b[2JA"}]}"""
    Path("old").write_text(text.replace("\n", "\r\n"), "utf-16")
    _, sent = chat(["/load old", "more"], *brief)
    assert contents(sent) == ["S", "Q", "\x1b[2JA", "more"] and sent[2]["reasoning_content"] == "R"


def test_nothing_is_lost_without_a_question(chat, brief):
    def holds(*expected):
        return lambda: seen.append(questions("a") == [*expected])

    seen = []
    lines = ["one", "/save a", "two", "/save", holds("one", "two"), "/undo", "/save", "n", holds("one", "two")]
    lines += ["/clear", "new", "/load a", "n", "/save a", "y", holds("new"), "more", "/load a", "y", "/load a", "last"]
    _, sent = chat(lines, *brief)
    assert seen == [True] * 3 and contents(sent) == ["new", "z", "last"]


def test_other_files_are_neither_loaded_nor_replaced(chat, brief):
    head = '{"format": "strata-chat", "version": '
    files = {
        "notes": ("Mine.", "is not a chat that /save wrote"),
        "cut": (head + '1, "exchanges": [', "damaged.*EOF"),
        "comma": (head + '1,\n"exchanges": [],}', "trailing comma at line 2"),
        "newer": (head + "2}", "version 2"),
        "edited": (head + '1, "exchanges": [{"question": "Q", "anser": "A"}]}', "exchanges.0.ans"),
    }
    for name, (text, _) in files.items():
        Path(name).write_text(text)
    lines = [f"{command} {name}" for name in (*files, ".", "/dev/null", "x" * 300) for command in ("/save", "/load")]
    result, sent = chat(["/save empty", "one", *lines, "/load absent", "two"], *brief)
    assert result.code == 0 and contents(sent) == ["one", "z", "two"] and result.err.count("error: ") == len(lines) + 2
    for name, (text, cause) in files.items():
        assert Path(name).read_text() == text and len(re.findall(f"error: {name} .*{cause}", result.err)) == 2


def test_a_save_keeps_links_and_permissions_and_fails_whole(chat, brief, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("link").symlink_to("real")
    lines = ["one", "/save link", lambda: Path("real").chmod(0o600), "two", "/save", "three"]
    result, _ = chat([*lines, lambda: monkeypatch.setattr("os.fsync", full), "/save"], *brief)
    assert "No space left" in result.err and result.code == 0 and questions("real") == ["one", "two"]
    assert Path("link").is_symlink() and Path("real").stat().st_mode & 0o777 == 0o600 and not [*Path().glob(".*")]


def test_a_save_to_a_link_that_leads_nowhere_keeps_the_chat(chat, brief):
    Path("loop").symlink_to("loop")
    result, sent = chat(["one", "/save loop", "two"], *brief)
    assert result.code == 0 and len(sent) == 3


def test_a_chat_outlasts_a_receipt_that_cannot_be_written(chat, brief):
    def block():
        Path("folder").rmdir()
        Path("folder").touch()

    result, _ = chat([block, "one", Path("folder").unlink, "two", "/save chat"], *brief, "--receipt", "folder/receipt")
    assert "folder/receipt cannot be written" in result.err and questions("chat") == ["one", "two"]
    assert len(json.loads(Path("folder/receipt").read_bytes())["exchanges"]) == 2


@pytest.mark.parametrize("text", ['{"format": "strata-chat"}', "# Notes\n"])
def test_the_history_is_not_added_to_another_file(text, tmp_path):
    (path := tmp_path / "mine").write_text(text)
    with pytest.warns(UserWarning, match="holds something else"):
        _open_history(path).append_string("one")
    assert path.read_text() == text


def test_images_stay_with_their_messages_also_in_a_saved_chat(chat, monkeypatch):
    def stream(engine, request):
        asked.append((request.prompt, [image.digest for image in request.images]))
        return plain_stream(engine, request)

    asked, plain_stream = [], Engine.stream
    monkeypatch.setattr(Engine, "stream", stream)
    for seed, name in enumerate("abc"):
        Path(name).write_bytes(saved(noise(16, 16, seed), "PNG"))
    flags = (*SEEING, "--greedy", "--max-new", 1)
    lines = ["one", "/image c", "/undo", "/image absent", "/image b", "two", "/save s", "three"]
    result, _ = chat(lines, *flags, "--image", "a")
    (_, first), (_, second), third = asked
    assert result.err.count("error: ") == 1 and len(set(second)) == 2 and first == second[:1] and third[1] == second
    Path("a").unlink()
    chat(["/load s", "three"], *flags, "--vision")
    assert asked[3:] == [third]
    result, sent = chat(["/load s", "/image b", "text"], *flags)
    assert result.err.count("--vision") == 2 and contents(sent) == ["text"]


def test_help_lists_what_the_docs_do(chat):
    listed = set(re.findall(r"^/\w+", chat(["/help"])[0].err, re.M))
    table = (ROOT / "docs/cli.md").read_text().split("### Chat")[1].split("\n###")[0]
    assert {"/save", "/load", "/image"} < listed <= set(re.findall(r"`(/\w+)", table))


@pytest.mark.parametrize("leave", ["/bye", "/exit", "/Quit "])
def test_commands_stay_out_of_the_conversation_and_other_lines_go_in_whole(chat, leave):
    messages = ["/etc/hosts?", "/think", "/no_think", " /tmp is full", "// x", "  if a:\n    b", "/a\nb"]
    result, sent = chat(["/reset", "/set notes", "/clear all", *messages, leave], *always("z"), "--max-new", 1)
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
