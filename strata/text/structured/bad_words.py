"""Words that a reply may not contain, banned as vLLM bans them."""

from collections import defaultdict
from collections.abc import Iterable

from strata.text.structured.backend import GrammarBackend, Mask


class BadWords:
    """A word's last token is banned wherever its other tokens have just been written.

    That goes for the word with and without a space before it. A longer word with other tokens is not affected.
    """

    def __init__(self, words: Iterable[str], backend: GrammarBackend) -> None:
        self.words = tuple(words)
        self._backend = backend
        self._last_tokens: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for word in {word.lstrip() for word in self.words} - {""}:
            spellings = [backend.exact_tokens(word), backend.exact_tokens(" " + word)]
            if word in backend.tokenizer.markers:
                spellings.append([backend.tokenizer.markers[word]])
            for *start, last in spellings:
                self._last_tokens[tuple(start)].add(last)
        self._always = backend.all_tokens & ~backend.mask(self._last_tokens.pop((), ()))
        self._lengths = {len(start) for start in self._last_tokens}
        self.lookback = max(self._lengths, default=0)  # how many of the last tokens matter

    def mask(self, recent: tuple[int, ...]) -> Mask:
        banned = [token for length in self._lengths for token in self._last_tokens.get(recent[-length:], ())]
        return self._always & ~self._backend.mask(banned) if banned else self._always
