"""One answer as it grows. Streams show its steps and whole replies its parts, so the two cannot differ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from strata.engine.requests import Finish, Request, Timings, Update
from strata.ops import Choice
from strata.serve.scores import Scores
from strata.serve.wire import new_id
from strata.text.parsing.pending import Event
from strata.text.reply import ReplyParser
from strata.text.stream import Piece, PieceStream
from strata.text.tokenizer import Tokenizer

PartKind = Literal["reasoning", "content", "call"]
Ending = Literal["turn", "calls", "word", "length"]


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


class Step(NamedTuple):
    """A part opens, gains text and closes, before the next one opens."""

    kind: Literal["open", "text", "close"]
    part: Part
    text: str = ""
    pieces: Sequence[Piece] = ()


class Answer:
    """Without a parser it is all content, and has a piece for every token, even the one that ends the turn."""

    def __init__(
        self, index: int, prompt: list[int], request: Request, tokenizer: Tokenizer, parser: ReplyParser | None
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self.scores = Scores(prompt, request.logprobs)
        self.choices: list[Choice] = []
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        stops = request.end_strings(tokenizer.stop_strings)
        self._stream = PieceStream(tokenizer, stops, request.end_ids(tokenizer.stop_ids))
        self._parser = parser
        self._open: Part | None = None
        self._unspoken: list[Event] = []  # tokens without text wait here, since alone they open no part
        self._steps: list[Step] = []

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

    def take(self, updates: Iterable[Update]) -> list[Step]:
        """Tokens that arrive together share a step."""
        pieces: list[Piece] = []
        for update in updates:
            self.finish = update.finish
            if update.choice:
                self.choices.append(update.choice)
                pieces += self._stream.push(update.choice.token)
        if self.finish:
            pieces += self._stream.flush()
        if self._parser:
            self._sort([event for piece in pieces for event in self._parser.push(piece)])
        elif pieces:
            self._add("content", "".join(piece.text for piece in pieces), pieces)
        if self.finish:
            self._sort(self._parser.flush() if self._parser else [])
            self._speak()
            self._close()
        steps, self._steps = self._steps, []
        return steps

    def _sort(self, events: Iterable[Event]) -> None:
        for kind, group in groupby(events, attrgetter("kind")):
            run = list(group)
            if self._unspoken and self._unspoken[0].kind != kind:
                self._speak()
            if kind == "call":
                for call in run:
                    self._begin("call", call.name)
                    self._add("call", call.text, [])
            else:
                self._unspoken += run
                if any(event.text for event in run):
                    self._speak()

    def _speak(self) -> None:
        events, self._unspoken = self._unspoken, []
        if events:
            pieces = [event.piece for event in events if event.piece]
            self._add(events[0].kind, "".join(event.text for event in events), pieces)

    def _add(self, kind: PartKind, text: str, pieces: list[Piece]) -> None:
        part = self._open if self._open and self._open.kind == kind else self._begin(kind)
        part.texts.append(text)
        part.pieces += pieces
        self._steps.append(Step("text", part, text, pieces))

    def _begin(self, kind: PartKind, name: str = "") -> Part:
        self._close()
        self._open = Part(kind, len(self.parts), name)
        self.parts.append(self._open)
        self._steps.append(Step("open", self._open))
        return self._open

    def _close(self) -> None:
        if self._open:
            self._steps.append(Step("close", self._open))
        self._open = None
