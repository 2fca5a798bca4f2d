"""Streamed text equals the whole text, wherever tokens cut characters and stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from strata.text.stream import TextStream
from strata.text.tokenizer import Tokenizer
from tests.text.vocabularies import byte_level

WORDS = [b"ab", b"aba", b"bab", b"a\xd1", b"\x89b", b"\xf0\x9f", b"\xa6\xa9a"]  # with parts of щ and 🦩
TOKENIZER = Tokenizer(byte_level(words=WORDS))

single_tokens = st.sampled_from([*"abщ🦩".encode(), 0xFF, *range(256, TOKENIZER.size)]).map(lambda token: [token])
whole_characters = st.sampled_from("abщ🦩").map(TOKENIZER.encode)
replies = st.lists(single_tokens | whole_characters, max_size=20).map(lambda runs: [i for run in runs for i in run])
stop_lists = st.lists(st.text("abщ🦩<\ufffd", min_size=1, max_size=4), max_size=3)


def until_stop(text, stops):
    """Read a character at a time, until the text so far ends in a stop string."""
    for end in range(len(text) + 1):
        for stop in sorted(stops, key=len, reverse=True):
            if text[:end].endswith(stop):
                return text[: end - len(stop)], stop
    return text, None


@given(replies, stop_lists)
def test_pieces_join_to_the_whole_text(ids, stops):
    stream = TextStream(TOKENIZER, stops)
    text = "".join(map(stream.push, ids)) + stream.flush()
    assert (text, stream.stop) == until_stop(TOKENIZER.decode(ids, special=False), stops)


@given(st.text("abщ🦩", max_size=20), stop_lists)
def test_only_the_start_of_a_stop_string_is_held_back(text, stops):
    stream = TextStream(TOKENIZER, stops)
    shown = "".join(map(stream.push, TOKENIZER.encode(text)))
    held = stream.flush()
    assert shown + held == until_stop(text, stops)[0]
    assert not held or any(stop.startswith(held) for stop in stops)
