"""One tag dropped, doubled or moved gives the intended calls or the whole text, never anything between."""

import itertools
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata import Choice, Request
from strata.serve.answer import Answer
from strata.text.reply import ReplyParser
from tests.text.reading import END, SPEAKER, parse, pieces_of, shown
from tests.text.speakers import FAMILIES

PROPERTIES = {"path": "string", "text": "string", "count": "integer", "tags": "array"}
TOOLS = {"edit": {"properties": {key: {"type": kind} for key, kind in PROPERTIES.items()}}, "ping": {}}
# Gemma's <|"|> is a quote and no tag: like JSON's, it can move so as to leave a valid call with another value.
TAG = re.compile(r"(</?(?:tool|func|param|[|｜](?!\"))[^<>]*>|<!\[CDATA\[|\]\]>|\[[A-Z_]+\]|>>>|functools)")

# A tag that moves past a line break at its value's edge leaves a valid call with a blank line, so no value has one.
SHORT = st.text('ab5 \n"`{}<é', max_size=6).map(lambda text: text.strip("\n"))
TEXTS = SHORT | st.just("x" * 520)
VALUES = {
    "path": SHORT,
    "text": TEXTS,
    "count": st.integers(0, 99),
    "tags": st.lists(st.sampled_from("ab"), max_size=2),
}
CALL = st.tuples(st.just("edit"), st.fixed_dictionaries({}, optional=VALUES)) | st.just(("ping", {}))


def damaged(reply, change, index, place):
    parts = TAG.split(reply)
    index = 1 + 2 * (index % (len(parts) // 2))
    tag, parts[index] = parts[index], parts[index] * 2 if change == "double" else ""
    if change != "move":
        return "".join(parts)
    atoms = [atom for i, part in enumerate(parts) for atom in ([part] if i % 2 else re.findall(r"(?s)x{99}|.", part))]
    atoms.insert(place % (len(atoms) + 1), tag)
    return "".join(atoms)


def answered(reply, speaker, thinking, at_once):
    """The parts of the server's answer, and of the steps that it streams, if tokens arrive `at_once` at a time."""
    ids = speaker.tokenizer.encode(reply)
    parser = ReplyParser(speaker.dialect, thinking, TOOLS)
    answer, steps = Answer(0, [0], Request(prompt=[0]), speaker.tokenizer, parser), []
    updates = [SimpleNamespace(choice=Choice(token, 0.0, ()), finish=None) for token in ids]
    updates[-1].finish = SimpleNamespace(reason="stop")
    for start in range(0, len(updates), at_once):
        steps += answer.take(updates[start : start + at_once])
    streamed = ["".join(step.text for step in steps if step.part is part) for part in answer.parts]
    assert streamed == [part.text for part in answer.parts]
    return [(part.kind, part.name, part.text) for part in answer.parts]


@pytest.mark.parametrize("style", FAMILIES)
@settings(max_examples=settings().max_examples // 4)
@given(
    calls=st.lists(CALL, min_size=1, max_size=3),
    text=st.sampled_from(["", "Let me see.\n"]),
    thinking=st.sampled_from(["closed", "closed", "open"]),
    change=st.sampled_from(["drop", "double", "move", "move"]),
    index=st.integers(0, 99),
    place=st.integers(0, 999),
    random=st.randoms(use_true_random=True),
)
def test_one_damaged_tag_gives_the_intended_calls_or_the_whole_text(
    style, calls, text, thinking, change, index, place, random
):
    speaker = SPEAKER[style]
    if speaker.dialect.reasoning is None:
        thinking = "never"
    elif speaker.dialect.calls.prompt_ending:  # a header's start is in the prompt, so no call follows open reasoning
        thinking = "possible"

    def read(reply):
        pieces = pieces_of(reply + END, speaker.tokenizer, lambda position: random.random() < 0.6)
        reasoning, content, found = parse(pieces, speaker.dialect, thinking, TOOLS)
        return reasoning + content, found

    valid = speaker.reply(calls, text)
    if style == "llama3":
        valid = valid.replace("{", "<|python_tag|>{", 1)
    assert read(valid) == (text.strip(), calls)
    if TAG.search(valid):
        reply = damaged(valid, change, index, place)
        content, found = read(reply)
        assert found == calls or (content, found) == (shown(reply, style), []), reply
        assert read(reply) == (content, found)
        assert answered(reply + END, speaker, thinking, 1) == answered(reply + END, speaker, thinking, 10_000)


@pytest.mark.parametrize("style", ["xml", "minicpm"])
@pytest.mark.parametrize("value", [" a ", " \na\n ", " "])
def test_a_tag_that_moves_past_a_space_costs_no_value_its_indentation(style, value):
    speaker, calls = SPEAKER[style], [("edit", {"text": value})]
    valid = speaker.reply(calls)
    for index, place in itertools.product(range(len(TAG.findall(valid))), range(len(TAG.sub("x", valid)))):
        reply = damaged(valid, "move", index, place)
        _, content, found = parse(pieces_of(reply + END, speaker.tokenizer), speaker.dialect, "closed", TOOLS)
        assert found == calls or (content, found) == (shown(reply, style), []), reply
