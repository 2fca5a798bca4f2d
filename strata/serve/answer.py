"""One answer as it grows. A stream reports its changes and a whole reply its parts, so the two cannot differ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from strata.engine.requests import Finish, Request, Timings, Update
from strata.ops import Choice
from strata.serve.encoding import new_id
from strata.serve.prompt_logprobs import PromptLogprobs
from strata.text.parsing.pending import Event
from strata.text.reply import ReplyParser
from strata.text.stream import Piece, PieceStream
from strata.text.tokenizer import Tokenizer

PartKind = Literal["reasoning", "content", "call"]
Ending = Literal["turn", "calls", "word", "length"]  # "word" is a stop string


@dataclass(slots=True)
class Part:
    """A run of reasoning or content, or a call, whose text is the JSON of its arguments."""

    kind: PartKind
    index: int  # among the answer's parts
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    texts: list[str] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)


class PartChange(NamedTuple):
    """A part opens, gains text and closes, before the next one opens."""

    kind: Literal["open", "text", "close"]
    part: Part
    text: str = ""
    pieces: Sequence[Piece] = ()


class Answer:
    """The output of one engine request, split into reasoning, content and calls.

    Without a parser it is all content, and has a piece for every token, even the one that ends the turn.
    """

    def __init__(
        self, index: int, prompt: list[int], request: Request, tokenizer: Tokenizer, parser: ReplyParser | None
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self.prompt_logprobs = PromptLogprobs(prompt, request.logprobs)
        self.choices: list[Choice] = []
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        stops = request.end_strings(tokenizer.stop_strings)
        self._stream = PieceStream(tokenizer, stops, request.end_ids(tokenizer.stop_ids))
        self._parser = parser
        self._open: Part | None = None
        self._textless: list[Event] = []  # held back, since tokens without text must not open an empty part
        self._changes: list[PartChange] = []

    @property
    def seed(self) -> int | None:
        return self.request.sampling.seed if self.request.sampling else None

    @property
    def timings(self) -> Timings:
        assert self.finish
        return self.finish.timings

    @property
    def stop_word(self) -> str | None:
        return self._stream.stop

    @property
    def ending(self) -> Ending:
        assert self.finish
        if self.stop_word is not None:
            return "word"
        if self.finish.reason != "stop":
            return "length"
        return "calls" if self.of_kind("call") else "turn"

    def of_kind(self, kind: PartKind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.of_kind(kind))

    def pieces(self, kind: PartKind) -> list[Piece]:
        return [piece for part in self.of_kind(kind) for piece in part.pieces]

    def take(self, updates: Iterable[Update]) -> list[PartChange]:
        """Add the engine's updates, and return what they changed. Tokens that arrive together make one change."""
        pieces: list[Piece] = []
        for update in updates:
            self.finish = update.finish
            if update.choice:
                self.choices.append(update.choice)
                pieces += self._stream.push(update.choice.token)
        if self.finish:
            pieces += self._stream.flush()
        if self._parser:
            self._add_events([event for piece in pieces for event in self._parser.push(piece)])
        elif pieces:
            self._add("content", "".join(piece.text for piece in pieces), pieces)
        if self.finish:
            self._add_events(self._parser.flush() if self._parser else [])
            self._flush_events()
            self._close()
        changes, self._changes = self._changes, []
        return changes

    def _add_events(self, events: Iterable[Event]) -> None:
        for kind, group in groupby(events, attrgetter("kind")):
            run = list(group)
            if self._textless and self._textless[0].kind != kind:
                self._flush_events()
            if kind == "call":
                for call in run:
                    self._begin("call", call.name)
                    self._add("call", call.text, [])
            else:
                self._textless += run
                if any(event.text for event in run):
                    self._flush_events()

    def _flush_events(self) -> None:
        events, self._textless = self._textless, []
        if events:
            pieces = [event.piece for event in events if event.piece]
            self._add(events[0].kind, "".join(event.text for event in events), pieces)

    def _add(self, kind: PartKind, text: str, pieces: list[Piece]) -> None:
        part = self._open if self._open and self._open.kind == kind else self._begin(kind)
        part.texts.append(text)
        part.pieces += pieces
        self._changes.append(PartChange("text", part, text, pieces))

    def _begin(self, kind: PartKind, name: str = "") -> Part:
        self._close()
        self._open = Part(kind, len(self.parts), name)
        self.parts.append(self._open)
        self._changes.append(PartChange("open", self._open))
        return self._open

    def _close(self) -> None:
        if self._open:
            self._changes.append(PartChange("close", self._open))
        self._open = None
