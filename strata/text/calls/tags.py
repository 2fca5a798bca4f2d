"""Finds a call format's tags in text that is still being written."""

import re

from strata.text.calls.base import CallFormat


class TagFinder:
    def __init__(self, calls: CallFormat) -> None:
        tags = calls.tags + calls.line_openings
        whole = [re.escape(tag.replace(" ", "")) + ("[^<>]*>" if tag.endswith("=") else "") for tag in calls.tags]
        self._any = re.compile("|".join(map(re.escape, tags)))
        self._last = re.compile(f"(?:{'|'.join(whole)})$")
        self._beginnings = {tag[:length] for tag in tags for length in range(1, len(tag))}
        self._longest = max(map(len, tags))

    def search(self, text: str, start: int) -> re.Match[str] | None:
        return self._any.search(text, start)

    def ends(self, text: str) -> bool:
        """Whether `text`, whose blanks are removed, ends with a whole tag, or one with its name."""
        return self._last.search(text) is not None

    def unfinished(self, text: str, start: int) -> int:
        """Where the text's end begins to look like a tag, from `start` on. The text's length, if it does not."""
        places = range(max(start, len(text) - self._longest), len(text))
        return next((place for place in places if text[place:] in self._beginnings), len(text))
