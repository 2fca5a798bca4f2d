"""The published templates of gpt-oss, Gemma 4 and Qwen3-Next's generation, beside transformers and in a tool loop."""

import itertools
import os
from pathlib import Path

import pytest
import tokenizers

from strata.formats import splits
from strata.formats.metadata import Metadata
from strata.text.template import ChatTemplate
from strata.text.tokenizer import Tokenizer
from tests.serve.scripted import ScriptedEngine, saying
from tests.serve.support import CHAT, TOOLS, asking, serving
from tests.serve.test_call_formats import with_result
from tests.text.reading import CALLS, SHIPPED, THOUGHTS
from tests.text.speakers import CALLS as QWEN_CALLS
from tests.text.speakers import HARMONY, THOUGHT, Speaker
from tests.text.test_coverage import DECLARED, TURNS, lost
from tests.text.vocabularies import llama_cpp_vocabulary

FOLDER = os.environ.get("STRATA_TEST_LLAMA_TEMPLATES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="set STRATA_TEST_LLAMA_TEMPLATES to llama.cpp's models/templates")

# Qwen3-Next has the vocabulary of Qwen3, whose template writes calls as it does. Coder-Next writes them as Qwen3-Coder.
TEMPLATES = {
    "harmony": "openai-gpt-oss-120b",
    "gemma4": "google-gemma-4-31B-it",
    "json": "Qwen-Qwen3-0.6B",
    "xml": "Qwen3-Coder",
}
BOX = {"type": "object", "properties": {"sides": {"type": "array", "items": {"type": "number"}}}}
PROPERTIES = {"zip": {"type": "string", "description": "Where <é>"}, "box": BOX, "rush": {"type": "boolean"}}
FUNCTION = {"name": "ship", "description": "Ships", "parameters": {"type": "object", "properties": PROPERTIES}}
ARGUMENTS = {"zip": 'Say "é".\n  <b>', "box": {"sides": [1, 2.5]}, "rush": True}
CALL = {"id": "1", "type": "function", "function": {"name": "ship", "arguments": ARGUMENTS}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Ship  12345 🦩\n\n  if a < b[0]."},
    {"role": "assistant", "content": "", "reasoning_content": "Hm, 是.", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"sent": true}', "tool_call_id": "1"},
    {"role": "assistant", "content": "It's done."},
    {"role": "user", "content": "Thanks"},
]


def source_of(style):
    return (Path(FOLDER) / f"{TEMPLATES[style]}.jinja").read_text()


def vocabulary_of(style):
    """llama.cpp has no vocabulary of gpt-oss, so Qwen2's stands in for it, with gpt-oss's splits and markers."""
    if style == "gemma4":
        return dict(llama_cpp_vocabulary("gemma-4"))
    keys = dict(llama_cpp_vocabulary("qwen2"))
    markers = HARMONY if style == "harmony" else THOUGHT + QWEN_CALLS
    keys["tokenizer.ggml.tokens"][-len(markers) :] = markers  # in place of padding
    return keys | {"tokenizer.ggml.pre": "gpt-4o"} if style == "harmony" else keys


def in_transformers(style, keys):
    transformers = pytest.importorskip("transformers")
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    if style == "harmony":
        model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(splits.GPT4O), "isolated")
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        model.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, as_bytes])
        theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=model)
    else:
        kind = transformers.GemmaTokenizer if style == "gemma4" else transformers.Qwen2Tokenizer
        theirs = kind(vocab=vocabulary, merges=merges)
    theirs.add_tokens([token for token, kind in zip(tokens, types, strict=True) if kind in (3, 4)], special_tokens=True)
    theirs.chat_template = source_of(style)
    return theirs


@pytest.mark.parametrize("style", TEMPLATES)
def test_a_template_gives_the_ids_that_transformers_gives(style):
    keys = vocabulary_of(style)
    metadata = Metadata(keys | {"tokenizer.chat_template": source_of(style)}, style)
    ours, theirs = ChatTemplate(metadata, Tokenizer(metadata)), in_transformers(style, keys)
    settings = [{}, {"enable_thinking": True, "reasoning_effort": "high"}]
    settings += [{"enable_thinking": False}] * (style != "harmony")  # its template has no such switch
    tools = [{"type": "function", "function": FUNCTION}]
    for start, end, declared, variables in itertools.product((0, 1), (2, 4, 6), (tools, None), settings):
        messages, options = CONVERSATION[start:end], {"tools": declared, "add_generation_prompt": True, **variables}
        renamed = [
            turn | {"thinking": turn["reasoning_content"]} if "tool_calls" in turn else turn for turn in messages
        ]
        assert ours.encode(messages, **options) == theirs.apply_chat_template(renamed, **options)["input_ids"]

    typed = "".join(marker for marker in ours._tokenizer.markers if "PAD" not in marker)
    hostile = [turn | {"content": turn["content"] and typed} for turn in CONVERSATION]
    markers = {*ours._tokenizer.markers.values()}
    plain, attacked = ([token for token in ours.encode(turns) if token in markers] for turns in (CONVERSATION, hostile))
    assert attacked == plain


@pytest.mark.parametrize(
    ("style", "said", "ending"),
    [
        ("harmony", THOUGHTS["harmony"] + CALLS["harmony"] + "<|call|>", "<|end|><|start|>assistant"),
        ("gemma4", THOUGHTS["gemma4"] + CALLS["gemma4"] + "<|tool_response>", "<tool_response|>"),
        ("json", "<think>\nHm.\n</think>\n\n" + CALLS["json"], "<|im_start|>assistant\n"),
        ("xml", CALLS["xml"], "<|im_start|>assistant\n"),
    ],
)
def test_a_tool_round_trip_on_every_api(style, said, ending):
    reasoning = "Hm." if "Hm." in said else ""
    with serving(ScriptedEngine(style, template=source_of(style))) as client:
        for route, tools in TOOLS.items():
            strict = [tool | {"strict": True} for tool in tools]
            body = asking(route, saying(said)) | {"tools": strict, "reasoning_effort": "high"}
            assert client.both(route, body)[:3] == ("", reasoning, [SHIPPED])
            opening = client.engine.prompts[-1]
            client.json(route, with_result(route, body, client.json(route, body)))
            prompt = client.engine.prompts[-1]
            assert prompt.startswith(opening + said.partition("Hm.")[0] * bool(reasoning) + reasoning)
            assert "02134" in prompt[len(opening) :] and "OK" in prompt[len(opening) :] and prompt.endswith(ending)


@pytest.mark.parametrize("style", THOUGHTS)
def test_no_part_of_a_long_tool_loop_is_lost(style):
    template = Speaker(style, source_of(style)).template
    assert not [words for messages in TURNS if (words := lost(template, messages, DECLARED))]


def prompt_of(style, messages, **fields):
    with serving(ScriptedEngine(style, template=source_of(style))) as client:
        client.json(CHAT, {"messages": messages, "max_tokens": 1} | fields)
        return client.engine.prompts[-1]


def test_gpt_oss_takes_an_effort_and_can_skip_its_reasoning():
    assert "Reasoning: high" in prompt_of("harmony", CONVERSATION[:2], reasoning_effort="high")
    prompt = prompt_of("harmony", CONVERSATION[:2], reasoning_effort="none")
    assert "Reasoning: low" in prompt and prompt.endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")


def test_gpt_oss_declares_a_tool_whose_default_is_a_number():
    function = {"name": "f", "parameters": {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 2}}}}
    prompt = prompt_of("harmony", CONVERSATION[:2], tools=[{"type": "function", "function": function}])
    assert "n?: number, // default: 2" in prompt


def test_gemma_declares_a_parameter_that_is_named_like_a_keyword():
    function = {"name": "f", "parameters": {"properties": {"description": {"type": "string"}}}}
    prompt = prompt_of("gemma4", CONVERSATION[:2], tools=[{"type": "function", "function": function}])
    assert 'properties:{description:{type:<|"|>STRING<|"|>}}' in prompt


@pytest.mark.parametrize(
    ("style", "ending"), [("harmony", "<|start|>assistant"), ("gemma4", "<turn|>\n<|turn>model\n")]
)
def test_text_and_reasoning_beside_a_call_are_kept_and_the_model_has_the_turn(style, ending):
    prompt = prompt_of(style, [CONVERSATION[1], CONVERSATION[2] | {"content": "Now."}, CONVERSATION[3]])
    assert "Now." in prompt and "Hm, 是." in prompt and prompt.endswith(ending)
