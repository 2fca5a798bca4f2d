"""The scanner that all call formats parse with, including a lenient JSON parser."""

import re
from bisect import bisect_left
from collections.abc import Sequence

from strata.text.json_values import Number, Value, is_json, parse

LONGEST_NAME = 256
MAX_DEPTH = 100

_BLANKS = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]*")
_STRINGS = {mark: re.compile(rf"{mark}((?:[^{mark}\\]++|\\.)*+){mark}", re.DOTALL) for mark in "\"'"}
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
# Half a surrogate pair is no character, and clients refuse it. It matches neither pattern, and so stays as written.
_ESCAPES = r'\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4})'
_JSON_ESCAPE = re.compile(_ESCAPES)
_PYTHON_ESCAPE = re.compile(_ESCAPES + r"|\\'|\\x[0-9a-fA-F]{2}|\\U00(?:0[1-9a-fA-F]|10)[0-9a-fA-F]{4}")


class Malformed(ValueError):
    """The text departs from the format, and no text that follows can change that."""


class Incomplete(ValueError):
    """The text ends before it can be judged."""


class Cursor:
    """A position in a model's text. Whitespace before a tag or a value is skipped.

    final      no more text will come
    turn_over  and that is because the model ended its turn, not because it was cut off
    markers    the offsets at which the model wrote a marker token of the call format, in order
    repaired   set by a format that has read past a missing tag
    """

    def __init__(
        self, text: str, at: int = 0, *, final: bool = True, turn_over: bool = False, markers: Sequence[int] = ()
    ) -> None:
        self.text = text
        self.at = at
        self.final = final
        self.turn_over = turn_over
        self.markers = markers
        self.repaired = False

    def peek(self, *words: str) -> str | None:
        """The first of `words` that comes next, if any."""
        start = self._next()
        if start == len(self.text) and self.final:
            return None
        for word in words:
            if self.text.startswith(word, start):
                return word
            if len(self.text) - start < len(word) and word.startswith(self.text[start:]):
                raise Incomplete
        return None

    def take(self, *words: str) -> str | None:
        if word := self.peek(*words):
            self.at = self._next() + len(word)
        return word

    def expect(self, *words: str) -> str:
        if word := self.take(*words):
            return word
        raise Malformed

    def take_or_repair(self, tag: str) -> None:
        """Consume a tag that models sometimes leave out."""
        if not self.take(tag):
            self.repaired = True

    def blanks(self) -> str:
        """The whitespace that comes next, without consuming it."""
        return self.text[self.at : self._next()]

    def name(self, ends: str) -> str:
        """The text before the first of the characters `ends`, without blanks or quotes around it."""
        for end in range(self.at, min(len(self.text), self.at + LONGEST_NAME + 1)):
            if self.text[end] in ends:
                name, self.at = self.text[self.at : end], end
                return name.strip().strip("\"'")
            if self.text[end] in "\n<":
                raise Malformed
        raise Malformed if len(self.text) - self.at > LONGEST_NAME else Incomplete

    def tag_name(self) -> str:
        """The name that ends a tag such as <function=name>. The bracket is consumed too."""
        name = self.name(">")
        self.at += 1
        return name

    def until(self, tag: str) -> str:
        """The text before `tag`, which is consumed too."""
        start, end = self.at, self.text.find(tag, self.at)
        if end < 0:
            raise Incomplete
        self.at = end + len(tag)
        return self.text[start:end]

    def next_marker(self, start: int) -> int:
        """The offset of the first marker token from `start` on, or else the text's length."""
        index = bisect_left(self.markers, start)
        return self.markers[index] if index < len(self.markers) else len(self.text)

    def rest(self) -> str:
        """The text up to the end of the turn."""
        if not self.turn_over:
            raise Incomplete
        rest, self.at = self.text[self.at :], len(self.text)
        return rest

    def value(self, depth: int = 0) -> Value:
        """JSON, tolerating the mistakes that have only one reading.

        These are Python's quotes and constants, a trailing comma, and an unescaped line break or backslash.
        """
        if depth > MAX_DEPTH:
            raise Malformed
        if self.take("{"):
            return self._members(depth + 1)
        if self.take("["):
            return self._items(depth + 1)
        if mark := self.peek('"', "'"):
            return self._string(mark)
        return self._word()

    def _members(self, depth: int) -> dict[str, Value]:
        members: dict[str, Value] = {}
        while not self.take("}"):
            key = self.value(depth)
            self.expect(":")
            value = self.value(depth)
            if not isinstance(key, str) or members.setdefault(key, value) != value:
                raise Malformed
            if self.expect(",", "}") == "}":
                break
        return members

    def _items(self, depth: int) -> list[Value]:
        items = []
        while not self.take("]"):
            items.append(self.value(depth))
            if self.expect(",", "]") == "]":
                break
        return items

    def _string(self, mark: str) -> str:
        if not (string := _STRINGS[mark].match(self.text, self._next())):
            raise Incomplete
        self.at = string.end()
        return (_JSON_ESCAPE if mark == '"' else _PYTHON_ESCAPE).sub(_unescape, string[1])

    def _word(self) -> Value:
        word = _WORD.match(self.text, self._next())
        assert word
        if word.end() == len(self.text) and not self.final:
            raise Incomplete
        self.at = word.end()
        if word[0] in _CONSTANTS:
            return _CONSTANTS[word[0]]
        if not is_json(word[0]):
            raise Malformed
        return Number(word[0])

    def _next(self) -> int:
        blanks = _BLANKS.match(self.text, self.at)
        assert blanks
        return blanks.end()


def _unescape(escape: re.Match[str]) -> str:
    if escape[0][1] in "xU":
        return chr(int(escape[0][2:], 16))
    return "'" if escape[0] == "\\'" else str(parse(f'"{escape[0]}"'))
