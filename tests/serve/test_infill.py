"""Filling in the middle, by /infill and by `suffix`."""

import pytest

from strata.text.infill import Gap, InfillFormat
from tests.serve.scripted import saying
from tests.serve.support import INFILL, TEXT
from tests.text.speakers import Speaker


def test_a_suffix_makes_a_completion_fill_in_the_middle(seeing):
    body = {"prompt": saying("1 + 1<|file_sep|>more"), "suffix": "<|fim_middle|>\n"}
    assert seeing.both(TEXT, body) == ("1 + 1", "", [], "stop")
    assert seeing.engine.prompts[-1] == f"<|fim_prefix|>{body['prompt']}<|fim_suffix|><|fim_middle|>\n<|fim_middle|>"
    assert seeing.engine.requests[-1].prompt.count(seeing.engine.tokenizer.markers["<|fim_middle|>"]) == 1


def test_an_editors_request(seeing):
    body = {
        **{"input_prefix": "def f():\n", "prompt": saying("a\n\n    b\n  c\n"), "input_suffix": "\nf()"},
        **{"input_extra": [{"filename": "g.py", "text": "g = 1", "time": 5}], "n_indent": 4, "n_predict": 128},
        **{"samplers": ["top_k", "top_p", "infill"], "t_max_prompt_ms": 500, "t_max_predict_ms": 1000, "id_slot": 0},
    }
    assert seeing.json(INFILL, body)["content"] == "a\n\n    b"
    assert seeing.engine.prompts[-1] == (
        "<|repo_name|>project\n<|file_sep|>g.py\ng = 1\n<|file_sep|>current\n"
        f"<|fim_prefix|>def f():\n{body['prompt']}<|fim_suffix|>\nf()<|fim_middle|>"
    )
    assert "".join(event["content"] for event in seeing.stream(INFILL, body | {"n_indent": 0})) == "a\n\n    b\n  c\n"
    assert seeing.json(INFILL, {"input_prefix": "", "input_suffix": "", "n_predict": 0})["tokens_evaluated"] == 3


def test_an_indent_cuts_before_both_characters_of_a_windows_line_end(seeing):
    body = {"input_prefix": saying("a\r\n  b\r\nc"), "input_suffix": "", "n_indent": 2}
    assert seeing.json(INFILL, body)["content"] == "a\r\n  b"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        (INFILL, {"input_prefix": "a"}, "input_suffix is missing"),
        (INFILL, {"input_prefix": "a", "input_suffix": "", "n_indent": 2, "stream": True}, "n_indent"),
        (INFILL, {"input_prefix": "a" * 5000, "input_suffix": ""}, "exceeds the context window"),
        (TEXT, {"prompt": [5], "suffix": "b"}, "token ids"),
        (TEXT, {"prompt": "a", "suffix": "b", "echo": True}, "echo"),
    ],
)
def test_refusals(seeing, route, body, words):
    assert seeing.call(route, body).refused(400, words)


def test_a_model_without_the_tokens_says_so(scripted):
    assert scripted.call(TEXT, {"prompt": "a", "suffix": "b"}).refused(400, "no fill-in-the-middle tokens")


def test_a_files_keys_name_the_tokens():
    speaker = Speaker()
    keys = {
        "tokenizer.ggml.fim_pre_token_id": 1,
        "tokenizer.ggml.suffix_token_id": 2,
        "tokenizer.ggml.fim_mid_token_id": 3,
    }
    metadata = type(speaker.metadata)({**speaker.metadata, **keys}, "toy.gguf")
    assert InfillFormat(metadata, speaker.tokenizer).encode(Gap(prefix="a", suffix="b")) == [1, 97, 2, 98, 3]
