import json
import random
import re

import numpy as np
import pytest

from strata.errors import RequestError
from strata.text.grammar import from_gbnf, reply_grammar
from strata.text.guide import Guide, Lexicon
from strata.text.tokenizer import Tokenizer
from tests.text.speakers import SHIP, SPEAKERS, xml_call
from tests.text.test_reply import CALLS, SPEAKER, read
from tests.text.vocabularies import metadata

LEXICON = {style: Lexicon(speaker.tokenizer, speaker.tokenizer.size + 40) for style, speaker in SPEAKER.items()}
TOKENIZER = SPEAKER["xml"].tokenizer
PARCEL = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "pattern": r"^\d{5}$"},
        "speed": {"enum": ["air", "sea", ""]},
        "size": {"$ref": "#/$defs/size"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
    },
    "required": ["zip", "speed", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "maxItems": 2}},
}


def guide(style="xml", thinking="closed", schema=None, tools=None, many=False, **options):
    dialect, matcher = SPEAKER[style].dialect, None
    if schema or tools:
        grammar = reply_grammar(dialect, schema, tools or {}, many_calls=many, after_thought=thinking != "closed")
        matcher = LEXICON[style].compile(grammar)
    return Guide(LEXICON[style], dialect, thinking, matcher=matcher, **options)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def wander(guide, tokenizer, seed):
    """A reply of random allowed tokens."""
    draw, ids = random.Random(seed), []
    while (token := draw.choice(allowed(guide.masks([])[0]))) not in tokenizer.stop_ids:
        guide.accept(token)
        ids.append(token)
    return ids


def admits(guide, text, tokenizer=TOKENIZER):
    ids = [*tokenizer.encode(text), tokenizer.eos_id]
    return len(guide.masks(ids)) == len(ids) + 1


def check_parcel(parcel):
    assert re.fullmatch(r"[0-9]{5}", parcel.pop("zip")) and parcel.pop("speed") in ("air", "sea", "")
    assert len(size := parcel.pop("size")) <= 2 and all(type(side) is int and 1 <= side <= 9 for side in size)
    assert len(parcel.pop("note", None) or "") <= 3 and not parcel


@pytest.mark.parametrize("style", SPEAKERS)
def test_random_tokens_make_a_valid_call_or_valid_json(style):
    tokenizer = SPEAKER[style].tokenizer
    for seed in range(12):
        ids = wander(guide(style, tools={"send": PARCEL}), tokenizer, seed)
        _, content, [(name, parcel)] = read(ids, style, tools={"send": PARCEL})
        assert (content, name) == ("", "send")
        check_parcel(parcel)
        check_parcel(json.loads(tokenizer.decode(wander(guide(style, schema=PARCEL), tokenizer, seed))))


@pytest.mark.parametrize("style", SPEAKERS)
def test_a_models_own_way_to_call_is_allowed(style):
    tokenizer, call = SPEAKER[style].tokenizer, CALLS[style]
    assert admits(guide(style, tools={"ship": SHIP, "ping": {}}), call, tokenizer)
    for wrong in (call.replace("ship", "sink"), call.replace("5", "x"), call[:-1], "Hello", ""):
        assert not admits(guide(style, tools={"ship": SHIP}), wrong, tokenizer)


def test_several_calls_only_where_they_are_wanted():
    two = xml_call("ship", zip="a\n<b>", count=1) + "\n" + xml_call("ping")
    assert admits(guide(tools={"ship": SHIP, "ping": {}}, many=True), two)
    assert not admits(guide(tools={"ship": SHIP, "ping": {}}), two)
    assert admits(guide(one_call=True), "Now.\n" + CALLS["xml"]) and not admits(guide(one_call=True), two)


def test_the_grammar_starts_after_the_reasoning_which_cannot_end_the_turn():
    assert admits(guide(thinking="open", schema={"type": "integer"}), "Any {text.\n</think>\n\n12")
    assert not admits(guide(thinking="open", schema={"type": "integer"}), "Any text.")
    assert admits(guide("json", "possible", {"type": "integer"}), "<think>Hm</think>12")
    assert admits(guide("json", "possible", {"type": "integer"}), "12")
    assert max(allowed(guide(thinking="open", schema=SHIP).masks([])[0])) == LEXICON["xml"].vocabulary - 1


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_closes_the_reasoning(budget):
    limited, ids = guide(thinking="open", budget=budget), []
    while ids[-1:] != [TOKENIZER.markers["</think>"]]:
        (mask,) = limited.masks([])
        (token,) = b"a" if mask is None else allowed(mask)
        limited.accept(token)
        ids.append(token)
    assert re.fullmatch(r"a{5}\n\nI .*\n</think>" if budget else r"\n</think>", TOKENIZER.decode(ids))
    assert limited.masks([1, 2]) == [None] * 3


@pytest.mark.parametrize("seed", range(4))
def test_masks_for_drafts_are_those_of_one_token_at_a_time(seed):
    def fresh():
        return guide(thinking="open", tools={"send": PARCEL}, budget=2, one_call=True)

    ids, plain, expected = [*wander(fresh(), TOKENIZER, seed), TOKENIZER.eos_id], fresh(), []
    for token in ids:
        expected.append(allowed(plain.masks([])[0]))
        plain.accept(token)
    drafting = fresh()
    for position, token in enumerate(ids):
        drafts = ids[position : min(position + 5, len(ids) - 1)]
        assert [allowed(mask) for mask in drafting.masks(drafts)] == expected[position : position + len(drafts) + 1]
        wrong = min({*range(999)} - {*expected[position + len(drafts)]})
        assert len(drafting.masks([*drafts, wrong, 0, 0])) == len(drafts) + 1
        drafting.accept(token)


@pytest.mark.parametrize("schema", [{"type": "thing"}, {"$ref": "http://localhost/x"}, {"not": {"type": "null"}}])
def test_a_schema_that_cannot_be_enforced_is_refused(schema):
    with pytest.raises(RequestError, match=r"^The schema or grammar cannot be used: .+$"):
        guide(schema=schema)


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"type": "null"}}}


@pytest.mark.parametrize("schema", [{"const": -(2**63)}, chain(20_000)], ids=["least integer", "long chain"])
def test_a_schema_that_overflows_the_compilers_stack_is_refused(schema):
    with pytest.raises(RequestError, match="cannot be used"):
        guide(schema=schema)
    assert guide(schema=chain(50)).masks([])[0].any()


def test_a_refusal_quotes_no_control_character():
    for refuse in (lambda: guide(schema={"type": "a\x1b[2Jb"}), lambda: from_gbnf("root ::= \x1b[2J")):
        with pytest.raises(RequestError) as caught:
            refuse()
        assert "[2J" in str(caught.value) and str(caught.value).isprintable()


def test_gbnf_with_a_vocabulary_that_puts_a_space_before_text():
    tokens = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "y", "e", "s", "ye", "\u2581y"]
    types = [2, 3, *[6] * 256, *[1] * 6]
    tokenizer = Tokenizer(metadata(model="llama", tokens=tokens, token_type=types, scores=[0.0] * 264, eos_token_id=1))
    lexicon = Lexicon(tokenizer, tokenizer.size)
    matcher = lexicon.compile(from_gbnf('root ::= "yes " [0-9]'))
    ids = wander(Guide(lexicon, SPEAKER["untrained"].dialect, "never", matcher=matcher), tokenizer, 0)
    assert re.fullmatch(r"yes \d", tokenizer.decode(ids)) and ids[0] == tokens.index("ye")
    with pytest.raises(RequestError, match="not valid GBNF"):
        from_gbnf("root ::= (")
