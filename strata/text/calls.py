"""Tool calls read as they are written, and turned into a name and pieces of a JSON object."""

import re
from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from strata.text.arguments import Schema, from_text, from_value, parse, quote, types_of
from strata.text.dialect import CLOSE_CALL, Style
from strata.text.stream import Piece

T = TypeVar("T")
_Reading = Generator[None, None, T]  # yields when it needs more text

HELD_CHARACTERS = 512  # a shorter call is shown only once it is whole, so that it can still turn out to be text
_LONGEST_NAME = 256

# A value may quote </parameter>, so that ends it only before what can follow one. It may also be left out.
_VALUE_END = re.compile(
    r"\n?(?:</parameter>\s*(?=<parameter=|</function>|</tool_call>)|(?=</function>\s*</tool_call>))"
)
_POSSIBLE_VALUE_END = re.compile(r"\n?(?:</parameter>\s*)?(?:</function>\s*)?(?:<[^<>]{0,11})?\Z")
# Half a surrogate pair is no character, and clients refuse it. So it stays the text that the model wrote.
_FIRST_HALF = r"\\u(?i:d[89ab][0-9a-f]{2})"
_CHARACTER = _FIRST_HALF + r"\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4})"
_STRING_RUN = re.compile(r'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|' + f"{_CHARACTER})*")
_POSSIBLE_ESCAPE = re.compile(rf"(?:{_FIRST_HALF})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?")


class Event(NamedTuple):
    """A step of a reply. "call" has a tool's name, "arguments" continue its JSON, and "called" says it is whole."""

    kind: Literal["reasoning", "content", "call", "arguments", "called"]
    text: str = ""
    piece: Piece | None = None


class _NotACall(Exception):
    """The text departs from the form, or ends too soon."""


class CallReader:
    """Reads what follows the opening of a call, up to the end of the call (or of Granite's list of calls).

    Once `done`, the last `unused` characters are those that no event stands for.
    """

    def __init__(self, style: Style, tools: Mapping[str, Schema], most: int) -> None:
        self.done = False
        self._tools = tools
        self._room = most
        self._text = ""  # fed and not yet taken
        self._closed = False
        self._fed = 0
        self._noted = 0  # characters that events stand for
        self._shown = 0  # characters that released events stand for
        self._start = 0  # of the present call
        self._pending: list[Event] = []
        self._released: list[Event] = []
        self._reading = {"xml": self._xml, "json": self._json, "list": self._list}[style]()

    @property
    def unused(self) -> int:
        return self._fed - self._shown

    def feed(self, text: str) -> list[Event]:
        self._text += text
        self._fed += len(text)
        try:
            next(self._reading)
        except (StopIteration, _NotACall, ValueError):
            self.done = True
        else:
            if self._fed - self._start > HELD_CHARACTERS and self._pending and self._pending[-1].kind != "call":
                self._release()
        events, self._released = self._released, []
        return events

    def close(self) -> list[Event]:
        """There is no more text."""
        self._closed = True
        return self.feed("")

    def _xml(self) -> _Reading[None]:
        yield from self._expect("<function=")
        schema = self._begin((yield from self._name()))
        separator = "{"
        while (tag := (yield from self._expect("<parameter=", "</function>", CLOSE_CALL))) == "<parameter=":
            key = yield from self._name()
            self._note(f"{separator}{quote(key)}:")
            separator = ","
            if (types := types_of(key, schema)) == {"string"}:
                self._note('"')
                yield from self._bare_value(lambda text: self._note(quote(text)[1:-1]))
                self._note('"')
            else:
                runs: list[str] = []
                yield from self._bare_value(runs.append)
                self._note(from_text("".join(runs), types))
        self._end("{}" if separator == "{" else "}")
        if tag != CLOSE_CALL:
            yield from self._closing()

    def _name(self) -> _Reading[str]:
        while ">" not in self._text:
            if len(self._text) > _LONGEST_NAME or "\n" in self._text:
                raise _NotACall
            yield from self._more()
        return self._take(self._text.index(">") + 1)[:-1].strip(" \"'")

    def _bare_value(self, use: Callable[[str], None]) -> _Reading[None]:
        while not self._text:
            yield from self._more()
        self._text = self._text.removeprefix("\n")
        while not (end := _VALUE_END.search(self._text)):
            possible = _POSSIBLE_VALUE_END.search(self._text)
            assert possible
            use(self._take(possible.start()))
            yield from self._more()
        use(self._take(end.end())[: end.start()])

    def _json(self) -> _Reading[None]:
        yield from self._json_call()
        yield from self._closing()

    def _list(self) -> _Reading[None]:
        if (yield from self._peek()) == "{":
            return (yield from self._json())
        yield from self._expect("[")
        yield from self._json_call()
        while (yield from self._expect(",", "]")) == ",":
            yield from self._json_call()
        self._shown = self._fed - len(self._text)
        return (yield from self._closing())

    def _json_call(self) -> _Reading[None]:
        schema: Schema | None = None
        early: Any = {}  # arguments that come before the name, or inside a string
        streamed = False
        first = True
        while (key := (yield from self._key(first))) is not None:
            first = False
            if key == "name" and schema is None:
                schema = self._begin(parse((yield from self._json_value())))
            elif key not in ("arguments", "parameters") or streamed:
                yield from self._json_value()
            elif schema is not None and (yield from self._peek()) == "{":
                streamed = True
                yield from self._json_arguments(schema)
            else:
                source = yield from self._json_value()
                early = parse(source) if source.startswith('"') else source
        if schema is None:
            raise _NotACall
        if not streamed:
            rest, self._text = self._text, early or "{}"
            for _ in self._json_arguments(schema):
                raise _NotACall
            self._text = rest
        self._end("}")

    def _json_arguments(self, schema: Schema) -> _Reading[None]:
        """All but the closing brace, which waits until the call is whole."""
        first = True
        while (key := (yield from self._key(first))) is not None:
            self._note(f"{'{' if first else ','}{quote(key)}:")
            first, types = False, types_of(key, schema)
            if (yield from self._peek()) == '"' and ("string" in types or not types):
                yield from self._json_string()
            else:
                self._note(from_value((yield from self._json_value()), types))
        if first:
            self._note("{")

    def _key(self, first: bool) -> _Reading[str | None]:
        """An object's next key, or None at its end."""
        if (yield from self._expect(*("{" if first else ",}"))) == "}":
            return None
        if (yield from self._peek()) == "}":
            self._take(1)
            return None
        key = parse((yield from self._json_value()))
        if not isinstance(key, str):
            raise _NotACall
        yield from self._expect(":")
        return key

    def _json_string(self) -> _Reading[None]:
        self._note(self._take(1))
        while not self._text.startswith('"'):
            run = _STRING_RUN.match(self._text)
            if run and run.end():
                self._note(self._take(run.end()))
            elif _POSSIBLE_ESCAPE.fullmatch(self._text):
                yield from self._more()
            else:  # a line break or a backslash that the model did not escape
                self._note(quote(self._take(1))[1:-1])
        self._note(self._take(1))

    def _json_value(self) -> _Reading[str]:
        """One value's source, found by its quotes and brackets alone."""
        yield from self._peek()
        length, depth, quoted, escaped = 0, 0, False, False
        while True:
            while length == len(self._text):
                yield from self._more()
            char = self._text[length]
            if quoted:
                quoted, escaped = escaped or char != '"', not escaped and char == "\\"
            elif not depth and char in ",:]}":
                return self._take(length).strip()
            else:
                quoted, depth = char == '"', depth + (char in "[{") - (char in "]}")
            length += 1

    def _closing(self) -> _Reading[None]:
        """Models sometimes leave this out, and the call is whole without it."""
        yield from self._expect(CLOSE_CALL)
        self._shown = self._fed - len(self._text)

    def _begin(self, name: object) -> Schema:
        if not isinstance(name, str) or name not in self._tools or not self._room:
            raise _NotACall
        self._room -= 1
        self._pending.append(Event("call", name))
        return self._tools[name]

    def _note(self, arguments: str) -> None:
        if arguments:
            self._pending.append(Event("arguments", arguments))
            self._noted = self._fed - len(self._text)

    def _end(self, arguments: str) -> None:
        self._note(arguments)
        self._pending.append(Event("called"))
        self._release()
        self._start = self._shown

    def _release(self) -> None:
        self._released += self._pending
        self._pending, self._shown = [], self._noted

    def _expect(self, *words: str) -> _Reading[str]:
        yield from self._peek()
        while not (found := next(filter(self._text.startswith, words), None)):
            if not any(word.startswith(self._text) for word in words):
                raise _NotACall
            yield from self._more()
        return self._take(len(found))

    def _peek(self) -> _Reading[str]:
        """The next character that is not a blank."""
        while not (text := self._text.lstrip()):
            yield from self._more()
        self._text = text
        return text[0]

    def _more(self) -> _Reading[None]:
        if self._closed:
            raise _NotACall
        yield

    def _take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        return taken
