"""The part of a large vocabulary that drafts score. A draft head's cost is mostly its rows of the output matrix."""

import re
from itertools import groupby, pairwise

from strata.text.tokenizer import Tokenizer

COMMON = 98_304
"""BPE numbers tokens by falling frequency, so the ids below this cover nearly all English and code."""
STEP = 256  # ids are kept or dropped in blocks of this many
MAX_RANGES = 4

_HAN = re.compile(rb"\xe4[\xb8-\xbf]|[\xe5-\xe9][\x80-\xbf]")  # how U+4E00 to U+9FFF begin in UTF-8
_KANA = re.compile(rb"\xe3[\x81-\x83]")  # U+3040 to U+30FF
_CHINESE_TOKENS = STEP // 4  # a block with this many Chinese tokens is kept


def draft_ranges(tokenizer: Tokenizer, vocabulary: int) -> tuple[range, ...]:
    """The ids to score among the model's `vocabulary`: the common ones, the blocks of Chinese, and every marker.

    There are at most MAX_RANGES ranges, sorted and disjoint, whose bounds are multiples of STEP or `vocabulary`.
    """
    marked = {token_id // STEP for token_id in (*tokenizer.markers.values(), *tokenizer.stop_ids)}

    def is_kept(start: int) -> bool:
        if start < COMMON or start // STEP in marked:
            return True
        tokens = map(tokenizer.token_bytes, range(start, min(start + STEP, tokenizer.size)))
        return sum(1 for token in tokens if _HAN.search(token) and not _KANA.search(token)) >= _CHINESE_TOKENS

    runs = [list(starts) for kept, starts in groupby(range(0, vocabulary, STEP), is_kept) if kept]
    gaps = [(before[-1] + STEP, after[0]) for before, after in pairwise(runs)]
    widest = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: MAX_RANGES - 1])  # the others are scored too
    bounds = [0, *(bound for gap in widest for bound in gap), min(runs[-1][-1] + STEP, vocabulary)]
    return tuple(map(range, bounds[::2], bounds[1::2]))
