"""Drafts from the sequence itself: what followed the last time that it ended as it does now."""

from collections.abc import Sequence

LONGEST_MATCH = 16  # how far back a match is measured


class Lookup:
    """An index of one growing sequence. Each token costs one entry in a table, whatever the sequence's length."""

    def __init__(self, min_match: int) -> None:
        self._min_match = min_match
        self._followers: dict[tuple[int, ...], int] = {}  # the position after a run's latest place
        self._indexed = min_match

    def propose(self, tokens: Sequence[int], count: int) -> tuple[list[int], int]:
        """`count` drafts and the length of the match behind them, or none if the last `min_match` tokens are new."""
        for position in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[position - self._min_match : position])] = position
        self._indexed = max(self._indexed, len(tokens))
        if (source := self._followers.get(tuple(tokens[-self._min_match :]))) is None:
            return [], 0
        matched = self._min_match
        while matched < min(source, LONGEST_MATCH) and tokens[source - matched - 1] == tokens[-matched - 1]:
            matched += 1
        return [tokens[source + i % (len(tokens) - source)] for i in range(count)], matched
