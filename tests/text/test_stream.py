import pytest

from strata.text.stream import TextStream
from strata.text.tokenizer import Tokenizer
from tests.text.vocabularies import byte_level

TOKENIZER = Tokenizer(byte_level())


def shown(stream, text):
    return [*map(stream.push, TOKENIZER.encode(text)), stream.flush()]


@pytest.mark.parametrize(
    ("text", "stops", "pieces", "stop"),
    [
        ("a🦩", [], ["a", "", "", "", "🦩", ""], None),
        ("<think>a<|im_end|>", [""], ["<think>", "a", "", ""], None),
        ("aENxE", ["END"], ["a", "", "", "ENx", "", "E"], None),
        ("aaabc", ["aab"], ["", "", "a", "", "", ""], "aab"),
        ("a</think>b", ["think"], ["a", "</", "", ""], "think"),
        ("</think>", ["</think>", "th"], ["</", ""], "th"),
    ],
)
def test_text_is_shown_as_soon_as_it_is_safe(text, stops, pieces, stop):
    stream = TextStream(TOKENIZER, stops)
    assert shown(stream, text) == pieces
    assert (stream.stop, stream.stopped) == (stop, stop is not None)


def test_a_cut_character_is_replaced_at_the_end():
    stream = TextStream(TOKENIZER)
    assert [*map(stream.push, "歪".encode()[:2]), stream.flush(), stream.flush()] == ["", "", "\ufffd", ""]
