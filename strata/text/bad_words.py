"""Words that a reply may not hold, banned as vLLM bans them."""

from collections import defaultdict
from collections.abc import Iterable

from strata.text.lexicon import Lexicon, Mask


class BadWords:
    """A word's last token is banned wherever its other tokens have just been written.

    That goes for the word with and without a space before it. A longer word with other tokens is not affected.
    """

    def __init__(self, words: Iterable[str], lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._last_tokens: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in {word.lstrip() for word in words} - {""}:
            marker = lexicon.tokenizer.markers.get(word)
            for *start, last in [
                lexicon.spell(word),
                lexicon.spell(" " + word),
                *([] if marker is None else [[marker]]),
            ]:
                self._last_tokens[tuple(start)].add(last)
        self._always = lexicon.everything & ~lexicon.mask(self._last_tokens.pop((), ()))
        self._lengths = {len(start) for start in self._last_tokens}
        self.reach = max(self._lengths, default=0)  # how many of the last tokens matter

    def mask(self, recent: tuple[int, ...]) -> Mask:
        banned = [token for length in self._lengths for token in self._last_tokens.get(recent[-length:], ())]
        return self._always & ~self._lexicon.mask(banned) if banned else self._always
