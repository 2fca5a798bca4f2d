"""Each published template of a supported family has its own calls read back, and allowed by its grammar."""

import json
import os
import re
from itertools import product
from pathlib import Path

import pytest

from strata.text.dialect import Dialect
from strata.text.grammar import reply_grammar
from strata.text.guide import Guide, Restrictions
from strata.text.structured.backend import GrammarBackend
from strata.text.structured.lark import Signature
from strata.text.templating.render_worker import compile_template
from tests.text.reading import END, parse, pieces_of
from tests.text.speakers import Speaker

FOLDER = os.environ.get("STRATA_TEST_LLAMA_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="set STRATA_TEST_LLAMA_TEMPLATES to llama.cpp's models/templates")

# A part of each template's name, and the speaker that has its family's markers. Those of other architectures that write
# calls in one of our formats are here too, since fine-tunes borrow templates.
VOCABULARIES = {
    "Qwen3-Coder|Qwen3.5|chat_template-qwen3|Nemotron-3|StepFun|LFM3": "xml",
    "Qwen-Qwen|QwQ|Hermes|Bielik|MiMo|Reka|SmolLM3|granite-4": "json",
    "granite-3": "list",
    "meta-llama|functionary|firefunction": "llama3",
    "Mistral-Nemo": "nemo",
    "Devstral|Ministral|Mistral-Small": "devstral",
    "deepseek-r1|R1-Distill": "deepseek",
    "Apriel|Nemotron-Nano": "apriel",
    "MiniCPM5": "minicpm",
    "gpt-oss": "harmony",
    "google-gemma-4": "gemma4",
}
WRITES_NO_CALLS = "SmolLM3|granite-3"  # so the format is the one that their makers document
TEMPLATES = [
    pytest.param(path, style, id=path.stem)
    for path in (sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else ())
    for names, style in VOCABULARIES.items()
    if re.search(names, path.stem)
]

TYPES = {"zip": "string", "note": "string", "count": "integer", "rush": "boolean", "tags": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()}}
SCHEMA["properties"]["tags"]["items"] = {"type": "string"}
PLAIN = ("ship", {"zip": "02134", "note": 'Say "é".\n  <b> & c', "count": 5})
RICH = ("ship", {"zip": "90210", "rush": True, "tags": ["a", "b"]})


def assistants_turn(source, calls):
    """The text between the question and the end of the assistant's turn, or None if the template refuses the calls."""
    tools = [{"type": "function", "function": {"name": "ship", "description": "Ships", "parameters": SCHEMA}}]
    # Some templates want the arguments as text, or no content. One can show tools only in llama.cpp's own Jinja.
    for declared, spell, content in product((tools, []), (dict, json.dumps), ("", None)):
        written = [{"name": name, "arguments": spell(arguments)} for name, arguments in calls]
        written = [{"id": "abcdefghi", "type": "function", "function": call} for call in written]
        messages = [{"role": "user", "content": "QUESTION"}]
        messages += [{"role": "assistant", "content": content, "tool_calls": written}]
        variables = {"tools": declared, "functions": "[]", "datetime": "", "bos_token": "", "eos_token": "</s>"}
        try:
            turn = compile_template(source).render(variables, messages=messages).partition("QUESTION")[2]
        except (TypeError, ValueError):
            continue
        if "zip" in turn:
            return turn
    return None


def test_every_family_is_there():
    assert {case.values[1] for case in TEMPLATES} == {*VOCABULARIES.values()}


@pytest.mark.parametrize(("path", "style"), TEMPLATES)
def test_a_templates_own_calls_are_read_back_and_allowed(path, style):
    source, tokenizer = path.read_text(), Speaker(style).tokenizer
    dialect = Dialect.of(source, tokenizer)
    openings = "|".join(map(re.escape, dialect.calls.openings + dialect.calls.line_openings))
    ends = r"</s>|<\|(im_end|eo[tm]_id|end_of_text|end)\|>|<｜end▁of|<sep>|<SPECIAL_12>|<\|call\|>|<\|tool_response>"

    def reply(calls):
        if re.search(WRITES_NO_CALLS, path.stem):
            return Speaker("list" if style == "list" else "untrained").reply(calls)
        turn = assistants_turn(source, calls)
        turn = turn and turn.removeprefix("<|end|>")  # of the question
        turn = turn and re.split(ends, turn[re.search(openings, turn).start() :])[0].rstrip()
        return turn and turn.removeprefix(dialect.calls.prompt_ending)

    for calls in ([PLAIN], [RICH], [PLAIN, RICH]):
        if len(calls) > 1 and "meta-llama" in path.stem:
            assert reply(calls) is None
            continue
        if len(calls) > 1 and style == "harmony":  # its template writes only the first
            continue
        assert parse(pieces_of(reply(calls) + END, tokenizer), dialect, tools={"ship": SCHEMA}) == ("", "", calls)

    backend = GrammarBackend(tokenizer, tokenizer.size)
    matcher = backend.compile(reply_grammar(dialect, tools={"ship": Signature(SCHEMA)}))
    ids = tokenizer.encode(reply([PLAIN]) + END)
    assert len(Guide(backend, dialect, "never", Restrictions(matcher=matcher)).masks(ids)) == len(ids) + 1
