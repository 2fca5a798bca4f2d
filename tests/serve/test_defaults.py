"""The flags that set a chat's template and reasoning, and the one that lets the model sleep."""

import json

import pytest

from strata import Config, Engine
from strata.cli import main
from strata.serve.apis.chat import ChatBody
from tests.cli.support import Result
from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, LLAMA, MESSAGES, TRAINED, asking, eventually, serving, user
from tests.serve.test_apis import prompt_of

TEMPLATE = "{{ style }}é\n{% for m in messages %}\n[{{ m.content }}]{% endfor %}\n"
THOUGHTFUL = asking(CHAT, saying("One two three four five six seven.\n</think>\n\nHi"))


@pytest.fixture
def start(monkeypatch, capsys, tmp_path):
    """Runs `strata serve` until it would load the weights. Gives the prompt for "Hi", or the refusal."""
    monkeypatch.chdir(tmp_path)
    prompts = []

    def run(server):
        body = ChatBody.read(json.dumps(asking(CHAT, "Hi")).encode())
        prompts.append(server._model.render(body.conversation()))

    monkeypatch.setattr("strata.serve.server.Server.run", run)

    def started(*flags):
        result = Result(
            main(["serve", "-m", str(TRAINED), "--device", "cpu", "--port", "0", *flags]), *capsys.readouterr()
        )
        return prompts.pop() if prompts else result

    return started


def test_a_template_from_a_file_however_it_was_saved(start, tmp_path):
    for data in (
        TEMPLATE.encode(),
        TEMPLATE.encode() + b"\n \n\n",
        TEMPLATE.replace("\n", "\r\n").encode("utf-16"),
        json.dumps({"chat_template": TEMPLATE, "eos_token": "x"}, indent=2).encode("utf-8-sig"),
    ):
        (tmp_path / "template").write_bytes(data)
        variables = ("--chat-template-kwargs", '{"style": "a"}', "--chat-template-kwargs", '{"style": "b"}')
        assert start("--chat-template-file", "template", *variables) == "bé\n[Hi]"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\n", "does not hold one chat template"),
        ('{"eos_token": "x"}', "does not hold one chat template"),
        ("{{ .Prompt }}", "--chat-template-file has a syntax error on line 1"),
        ("<html>Not found</html>", "leaves out messages[0]"),
    ],
)
def test_a_file_that_is_no_template_stops_the_start(start, tmp_path, text, words):
    (tmp_path / "template").write_text(text)
    assert start("--chat-template-file", "template").refused(words)


def test_damaged_json_is_not_taken_for_a_template(start, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": TEMPLATE})[:-1] + ",}")
    assert start("--chat-template-file", "config.json").refused("config.json is not valid JSON", "line 1")


@pytest.mark.parametrize("given", ["{enable_thinking: false}", "[]", '{"messages": []}', '{"enable_thinking": "no"}'])
def test_bad_variables_stop_the_start(start, given):
    assert start("--chat-template-kwargs", given).refused("--chat-template-kwargs")


def test_a_model_without_a_template_refuses_chats_and_names_the_remedy(tmp_path):
    (path := tmp_path / "base.gguf").write_bytes(TRAINED.read_bytes().replace(b"chat_template", b"chat_templatx"))
    with Engine(path, Config(device="cpu", threads=1)) as engine, serving(engine) as client:
        for route in (CHAT, "/v1/messages", "/api/chat", "/apply-template"):
            assert client.call(route, {"messages": user("Hi"), "max_tokens": 1}).refused(400, "--chat-template-file")
        assert client.json(LLAMA, {"prompt": "def", "n_predict": 1})["tokens_predicted"] == 1


def test_a_request_overrides_the_servers_variables():
    with serving(ScriptedEngine(), template_variables={"enable_thinking": False}) as client:
        assert prompt_of(client, CHAT, THOUGHTFUL).endswith("</think>\n\n")
        assert prompt_of(client, CHAT, THOUGHTFUL | {"reasoning_effort": "low"}).endswith("(low)<think>\n")
    with serving(ScriptedEngine(), template_variables={"reasoning_effort": "medium"}) as client:
        assert prompt_of(client, CHAT, THOUGHTFUL).endswith("(medium)<think>\n")
        assert prompt_of(client, CHAT, THOUGHTFUL | {"reasoning_effort": "none"}).endswith("</think>\n\n")


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
@pytest.mark.parametrize("kind", ["enabled", "adaptive"])
def test_thinking_without_a_budget_turns_reasoning_on(route, kind):
    body = asking(route, "Hi") | {"thinking": {"type": kind}}
    with serving(ScriptedEngine(), template_variables={"enable_thinking": False}) as client:
        assert prompt_of(client, route, body).endswith("<think>\n")
        assert prompt_of(client, route, body | {"reasoning_effort": "none"}).endswith("</think>\n\n")
        assert prompt_of(client, route, body | {"enable_thinking": False}).endswith("</think>\n\n")


def test_the_reasoning_budget_applies_where_a_request_sets_none(scripted):
    with serving(ScriptedEngine(), reasoning_budget=3) as client:
        assert client.both(CHAT, THOUGHTFUL) == scripted.both(CHAT, THOUGHTFUL | {"thinking_budget": 3})
        assert "two" not in client.both(CHAT, THOUGHTFUL).reasoning
        assert "seven" in client.both(CHAT, THOUGHTFUL | {"thinking_budget": 99}).reasoning
    with serving(ScriptedEngine(), reasoning_budget=0) as client:
        assert client.both(CHAT, THOUGHTFUL)[:2] == ("Hi", "")


def test_a_server_sleeps_while_it_is_watched_and_wakes_for_a_request():
    body = {"prompt": "def add(", "n_predict": 4, "seed": 0, "n_probs": 2}
    with Engine(TRAINED, Config(device="cpu", threads=1, spec=1)) as engine, serving(engine, sleep_idle=0.05) as client:

        def sleeps():
            assert all(client.call(path).status == 200 for path in ("/health", "/metrics", "/status", "/v1/models"))
            assert client.json("/tokenize", {"messages": user("Hi")})
            return sum(line.startswith("Asleep") for line in client.log)

        first = client.json(LLAMA, body)
        eventually(lambda: sleeps() and client.json("/props")["is_sleeping"])
        before = eventually(sleeps)
        assert sleeps() and engine.asleep and client.json("/api/ps") == {"models": []}
        again = client.json(LLAMA, body)
        assert again["completion_probabilities"] == first["completion_probabilities"] and again["tokens_cached"]
        eventually(lambda: sleeps() > before)
