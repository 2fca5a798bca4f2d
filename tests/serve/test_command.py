"""`strata serve`'s own flags."""

import socket

from strata.cli import main
from tests.cli.support import CHECKPOINT, Result
from tests.serve.support import REAL, process


def test_bad_settings_are_refused_before_the_model_is_opened(capsys):
    def refused(*arguments, words, code=1):
        return Result(main([*arguments, "-m", "absent.gguf"]), *capsys.readouterr()).refused(words, code=code)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert refused("--serve", "--port", str(taken.getsockname()[1]), words="Address already in use")
    assert refused("serve", "--port", "70000", words="--port is 70000")
    assert refused("serve", "--api-key", "a1,", words="--api-key has a key that is empty")
    assert refused("serve", "--cors-origin", "app.invalid", words="--cors-origin is")
    for name in ("a.invalid,b.invalid", "*"):
        assert refused("serve", "--allowed-host", name, words="write one name")
    assert refused("serve", "--top-p", "2", words="top_p is 2.0")
    assert refused("serve", "--warp", words="--warp", code=2)
    for flag in ("-mg", "-hff", "-nkvo"):
        assert refused("serve", flag, "0", words=f"No such option: {flag}.", code=2)
    assert Result(main(["serve", "-ngl"]), *capsys.readouterr()).refused("-ngl needs a value", code=2)


def test_a_converted_model_is_named_without_the_caches_digests(tmp_path):
    with process(*REAL, "-m", CHECKPOINT, environment={"STRATA_CACHE": str(tmp_path)}) as client:
        assert client.json("/v1/models")["data"][0]["id"] == "checkpoint-Q8_0"
