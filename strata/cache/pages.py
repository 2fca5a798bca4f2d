"""Who holds each page of the KV cache."""

import bisect
import operator


class Pages:
    """A page is held by any number of jobs, and may be kept by the prefix cache as well. With neither it is free."""

    def __init__(self, count: int) -> None:
        self.holders = [0] * count
        self.kept: set[int] = set()
        self.free = list(reversed(range(count)))  # the lowest goes first, since the highest may be outside VRAM
        self.spare = count  # pages that no job holds

    def hold(self, page: int) -> int:
        if not self.holders[page]:
            self.spare -= 1
        self.holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if not self.holders[page]:
            self.spare += 1
        self._settle(page)

    def forget(self, page: int) -> None:
        """The prefix cache gives a page up."""
        self.kept.remove(page)
        self._settle(page)

    def _settle(self, page: int) -> None:
        if not self.holders[page] and page not in self.kept:
            bisect.insort(self.free, page, key=operator.neg)
