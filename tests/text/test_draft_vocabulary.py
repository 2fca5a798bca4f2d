from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.formats.gguf import ModelFile
from strata.text.draft_vocabulary import COMMON, draft_ranges
from strata.text.tokenizer import Tokenizer
from tests.formats.samples import FIXTURES


class Vocabulary:
    """What `draft_ranges` reads of a tokenizer: Latin tokens, except in the given stretches."""

    def __init__(self, size, stretches=(), markers=()):
        self.size, self.stretches = size, stretches
        self.markers, self.stop_ids = {f"<{token_id}>": token_id for token_id in markers}, frozenset()

    def token_bytes(self, token_id):
        assert 0 <= token_id < self.size
        return next((text for ids, text in self.stretches if token_id in ids), " word").encode()


def test_a_small_vocabulary_is_scored_whole():
    assert draft_ranges(Tokenizer(ModelFile.open(FIXTURES / "qwen4exp" / "model.gguf").metadata), 320) == (range(320),)


@pytest.mark.parametrize("size", [1, 256, 49_152, COMMON, COMMON + 1])
def test_the_common_ids_are_always_scored(size):
    assert draft_ranges(Vocabulary(size), size) == (range(min(size, COMMON)),)


def test_chinese_and_markers_are_kept_and_other_scripts_left_out():
    stretches = [
        (range(110_000, 150_000), "中文"),
        (range(160_000, 170_000), "食べる"),
        (range(170_000, 180_000), "한국"),
        (range(180_000, 190_000), " слово"),
        (range(190_000, 248_000, 50), "漢"),
    ]
    ranges = draft_ranges(Vocabulary(248_077, stretches, range(248_044, 248_077)), 248_320)
    assert ranges == (range(COMMON), range(109_824, 150_016), range(247_808, 248_320))


def test_the_narrowest_gaps_are_closed():
    markers = [256 * step for step in (400, 500, 502, 600, 700)]
    ranges = draft_ranges(Vocabulary(180_000, markers=markers), 180_000)
    assert [(ids.start / 256, ids.stop / 256) for ids in ranges] == [(0, 401), (500, 503), (600, 601), (700, 701)]


@settings(max_examples=10)
@given(st.lists(st.integers(COMMON - 300, COMMON + 6000), max_size=9), st.integers(-1000, 1000))
def test_the_ranges_are_few_aligned_and_hold_every_marker(markers, padding):
    vocabulary = COMMON + 6001 + padding
    ranges = draft_ranges(Vocabulary(COMMON + 6001, markers=markers), vocabulary)
    bounds = [bound for ids in ranges for bound in (ids.start, ids.stop)]
    assert len(ranges) <= 4 and bounds[-1] <= vocabulary and all(low < high for low, high in pairwise(bounds))
    assert all(bound % 256 == 0 or bound == vocabulary for bound in bounds)
    assert all(any(marker in ids for ids in ranges) for marker in markers if marker < vocabulary)
