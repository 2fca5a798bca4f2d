"""Where API keys come from, and that none learns of another's prompts."""

import pytest

from strata import Config, Engine
from strata.cli import main
from tests.cli.support import Result
from tests.serve.support import LLAMA, TRAINED, serving

VARIABLES = ("STRATA_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")


@pytest.fixture
def start(monkeypatch, capsys, tmp_path):
    """Runs `strata serve` as far as its socket. Gives the keys, or the result of a start that was refused."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.txt").write_text("# the team\r\nk1  # Ann\r\n\r\n k,#2 \r\n", encoding="utf-16")
    (tmp_path / "pasted.txt").write_text("# Zoë's\nk1\u200b\n", encoding="utf-8")
    (tmp_path / "none.txt").write_text("# nobody yet\n")

    def run(flags, environment):
        keys = []

        def bind(settings):
            keys.append(settings.api_keys)
            raise KeyboardInterrupt

        monkeypatch.setattr("strata.serve.listener.bind", bind)
        for name in VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        result = Result(main(["serve", *flags]), *capsys.readouterr())
        return keys[0] if keys else result

    return run


@pytest.mark.parametrize(
    ("flags", "environment", "keys"),
    [
        ([], {}, []),
        ([], {"LLAMA_API_KEY": "secret"}, ["secret"]),
        ([], {"STRATA_API_KEY": "a1, b2\n", "LLAMA_API_KEY": "secret"}, ["a1", "b2"]),
        (["--api-key", "a1", "--api-key", "b2"], {"STRATA_API_KEY": ""}, ["a1", "b2"]),
        (["--api-key", "a1", "--api-key-file", "keys.txt"], {}, ["a1", "k1", "k,#2"]),
        ([], {"LLAMA_ARG_API_KEY_FILE": "keys.txt"}, ["k1", "k,#2"]),
    ],
)
def test_the_sources_of_keys(start, flags, environment, keys):
    assert start(flags, environment) == keys


@pytest.mark.parametrize(
    ("flags", "environment", "words"),
    [
        ([], {"STRATA_API_KEY": ""}, "STRATA_API_KEY has a key that is empty"),
        ([], {"LLAMA_API_KEY": " "}, "LLAMA_API_KEY has a key that is empty"),
        (["--api-key", ""], {}, "--api-key has a key that is empty"),
        (["--api-key-file", "none.txt"], {}, "none.txt holds no API key"),
        (["--api-key-file", "pasted.txt"], {}, r"pasted.txt, line 2: the key has the character '\u200b'"),
        (["--api-key-file", "absent.txt"], {}, "Cannot read absent.txt"),
        ([], {"LLAMA_ARG_API_KEY_FILE": ""}, "Cannot read"),
    ],
)
def test_a_source_without_a_key_refuses_the_start(start, flags, environment, words):
    assert start(flags, environment).refused(words)


def test_keys_share_no_cached_prefix_and_see_no_map_of_experts():
    config = Config(device="cpu", threads=1, spec=0)
    with Engine(TRAINED, config) as engine, serving(engine, api_keys=["a1", "b2"]) as client:

        def cached(headers):
            return client.call(LLAMA, {"prompt": [5] * 20, "n_predict": 1}, headers=headers).json["tokens_cached"]

        first, second = {"x-api-key": "a1"}, {"x-api-key": "b2"}
        assert [*map(cached, (first, second, {"Authorization": "Bearer a1"}, second))] == [0, 0, 19, 19]
        assert engine.expert_map().any() and not client.call("/status", headers=first).json["experts"]["cached"]
