"""`--config`. Most tests compare how a file and a command line are parsed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from strata.cli.app import make_app
from strata.cli.config_file import CONFIG_FLAG, ConfigurableCommand
from tests.cli.support import MODEL, ROOT, TINY

DOCS = (ROOT / "docs/cli.md").read_text()
FILE = Path("strata.toml")


@pytest.fixture(scope="module")
def parsed():
    app = typer.main.get_command(make_app())
    parent = app.make_context("strata", ["run"])

    def parse(command, text, *flags):
        if text is not None:
            FILE.write_bytes(text.encode() if isinstance(text, str) else text)
            flags = ("--config", str(FILE), *flags)
        values = app.commands[command].make_context(command, [*flags], parent).params
        return {name: value for name, value in values.items() if name != CONFIG_FLAG.name}

    parse.commands = {name: each for name, each in app.commands.items() if isinstance(each, ConfigurableCommand)}
    return parse


def test_every_flag_of_every_command_comes_from_the_file(parsed):
    assert {"run", "serve", "pull"} < parsed.commands.keys()
    for name, command in parsed.commands.items():
        flags = [flag for flag in command.params if flag.opts[0].startswith("--") and flag.name != CONFIG_FLAG.name]
        text = "".join(f"{flag.opts[0][2:]} = {'true' if flag.is_flag else 7}\n" for flag in flags)
        typed = [flag.opts[0] + ("" if flag.is_flag else "=7") for flag in flags]
        assert parsed(name, text) == parsed(name, None, *typed) != parsed(name, None)


@pytest.mark.parametrize(
    ("command", "text", "flags", "meant"),
    [
        ("serve", "port = 1\nhost = 'a'", "--port 8080", "--host a"),
        ("serve", "cors-origin = ['a', 'b']", "", "--cors-origin a --cors-origin b"),
        ("serve", "cors-origin = ['a', 'b']", "--cors-origin c", "--cors-origin c"),
        ("serve", "seed = 1\n[serve]\nseed = 2\n[run]\nseed = 3", "", "--seed 2"),
        ("serve", "temp = 0.5\n[serve]\ngreedy = true", "", "--greedy"),
        ("serve", "alias = 3.10\nspec-fixed = false", "", "--alias 3.10"),
        ("run", "max_context = 1_024\n--top-k = '3'", "", "--max-context 1024 --top-k 3"),
        ("run", "seed = 18446744073709551615", "", "--seed 18446744073709551615"),
        ("run", "logit-bias = {17 = -2.5, 4 = 1}", "", "--logit-bias 17=-2.5 --logit-bias 4=1"),
        ("run", "devices = ['cpu', 'cpu']\nsplit = [3, 1]", "", "--devices cpu,cpu --split 3,1"),
        ("run", "devices = ['cpu', 'cpu']\nsplit = [3, 1]", "--device cpu", "--device cpu"),
        ("run", "temperature = 0.7", "--greedy", "--greedy"),
        ("run", "greedy = true", "--temp 0.7", "--temp 0.7"),
        ("run", "json = true\nvision = true\nraw = true", "--no-json --no-vision", "--raw"),
        ("run", "temp = 0.7", "--no-greedy", "--temp 0.7"),
        ("run", "temp = 0.7\nsystem = 'S'\n[run]\ngreedy = false\nraw = false", "", "--temp 0.7 --system S"),
        ("run", "system = 'S'\nprompt-file = 'a'", "Hello --raw", "Hello --raw"),
        ("run", "receipt = '~/r'\nsystem = '~/r'", "", "--receipt /home/a/r --system ~/r"),
        ("info", "model = 'a'", "b", "b"),
    ],
)
def test_a_file_and_a_command_line_mean(parsed, monkeypatch, command, text, flags, meant):
    monkeypatch.setenv("HOME", "/home/a")
    assert parsed(command, text, *flags.split()) == parsed(command, None, *meant.split())


def test_a_table_stands_for_json(parsed):
    text = "[serve.chat-template-kwargs]\nthink = false\nshare = 0.5"
    assert parsed("serve", text) == parsed("serve", None, "--chat-template-kwargs", '{"think": false, "share": 0.5}')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_the_same(parsed, encoding):
    text = "# note\nsystem = '''\né\nb'''\nseed = 1\n"
    assert parsed("run", text.replace("\n", "\r\n").encode(encoding)) == parsed("run", text)


@pytest.mark.parametrize(
    ("text", "phrases", "code"),
    [
        ("max-contxt = 1", ["'max-contxt'", "Did you mean max-context?"], 2),
        ("Port = 1", ["Did you mean port?"], 2),
        ("ctx-size = 1", ["another program's flag", "moving.md", "`strata serve --help`"], 2),
        ("[serve.chat-template-kwargs]\nthink = false\n\napi_key = 'a'", ["api_key within chat-template-kwargs"], 2),
        ("[run]\nport = 1", ["`strata run` has no such flag"], 2),
        ("[server]\nport = 1", ["[server]", "[serve]"], 2),
        ("config = 'other.toml'", ["no such flag"], 2),
        ("seed = 1\nvram = 11GiB", ["line 2", "quotes"], 2),
        ("temp = 1\ntemperature = 2", ["temp and temperature"], 2),
        ("greedy = 'no'", ["greedy is a switch"], 2),
        ("prompt-cache = false", ["prompt-cache takes SIZE"], 2),
        ("api-key = []", ["api-key is empty"], 2),
        ("port = 'many'", ["--port"], 2),
        ("port = 99999", ["99999", "sets port"], 1),
        ("top-p = 2", ["sets top-p"], 1),
        ("greedy = true\ntemperature = 1", ["sets greedy and temperature", "`strata serve --help`"], 2),
    ],
)
def test_a_mistake_is_named_with_its_file(strata, text, phrases, code):
    FILE.write_text(text)
    assert strata("serve", "--config", FILE, "-m", "absent").refused(FILE, *phrases, code=code)


def test_a_missing_or_second_file_is_refused(strata):
    assert strata("run", "--config", FILE).refused(FILE, "No such file")
    assert strata("run", "--config", FILE, "--config", FILE).refused("--config is given 2 times", code=2)


def test_one_file_serves_several_commands(strata):
    FILE.write_text(f"model = {json.dumps(str(MODEL))}\ndevice = 'cpu'\nport = 1\n[run]\nseed = 5\nmax-new = 3")
    result = strata("run", "Hello", "--json", f"--config={FILE}")
    assert "ignored in strata.toml: port." in result.err
    typed = strata("run", "Hello", "--json", *TINY, "--seed", 5, "--max-new", 3)
    assert result.record["logprobs"] == typed.record["logprobs"]


def test_the_example_in_the_docs_parses(parsed):
    example = re.search(r"```toml\n(.*?)```", DOCS, re.DOTALL)[1]
    assert parsed("serve", example)["max_context"] == parsed("run", example)["max_context"] == 32768


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_unit_in_the_docs_is_valid():
    unit = re.search(r"```ini\n(.*?)```", DOCS, re.DOTALL)[1]
    Path("strata.service").write_text(unit.replace("/opt/strata/.venv/bin/strata", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", "./strata.service"], capture_output=True, text=True)
    assert done.returncode == 0 and "strata.service" not in done.stderr, done.stderr
