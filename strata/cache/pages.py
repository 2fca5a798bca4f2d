"""Who holds each page of the KV pool."""

import bisect
import operator


class Pages:
    """A page is free unless sequences hold it, any number of them, or the prefix cache keeps it."""

    def __init__(self, count: int) -> None:
        self.holders = [0] * count
        self.kept: set[int] = set()
        self.free = list(reversed(range(count)))  # the lowest goes first, since the highest may be outside VRAM
        self.spare = count  # pages that no sequence holds

    def hold(self, page: int) -> int:
        if not self.holders[page]:
            self.spare -= 1
        self.holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self.spare += 1
        self._free_if_unused(page)

    def forget(self, page: int) -> None:
        """The prefix cache gives a page up."""
        self.kept.remove(page)
        self._free_if_unused(page)

    def _free_if_unused(self, page: int) -> None:
        if not self.holders[page] and page not in self.kept:
            bisect.insort(self.free, page, key=operator.neg)
