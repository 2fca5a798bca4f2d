"""One answer as it grows. Streams show its steps and whole replies its parts, so the two cannot differ."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.cpu.arithmetic import best
from strata.cpu.sampling import log_softmax
from strata.engine.requests import Finish, Request, Timings, Update
from strata.ops import Choice
from strata.serve.wire import new_id
from strata.text.calls import Event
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
    whole: bool = False  # a call that was not cut short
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
    """Without a parser it is all content, with a step for every token, even the one that ends the turn."""

    def __init__(
        self, index: int, prompt: list[int], request: Request, tokenizer: Tokenizer, parser: ReplyParser | None
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = request
        self.scores: list[Choice] = []  # of the prompt's tokens after the first
        self.choices: list[Choice] = []
        self.parts: list[Part] = []
        self.finish: Finish | None = None
        self._stream = PieceStream(tokenizer, request.stop, () if request.ignore_eos else tokenizer.stop_ids)
        self._parser = parser
        self._open: Part | None = None
        self._silent: list[Event] = []  # tokens without text, which alone open no part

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
        calls = self.of_kind("call")
        return "calls" if calls and all(call.whole for call in calls) else "turn"

    def of_kind(self, kind: PartKind) -> list[Part]:
        return [part for part in self.parts if part.kind == kind]

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.of_kind(kind))

    def pieces(self, kind: PartKind) -> list[Piece]:
        return [piece for part in self.of_kind(kind) for piece in part.pieces]

    def score(self, logits: NDArray[np.float32]) -> None:
        """Keep what is asked of the next rows. The engine's thread does this, so that rows never pile up."""
        start = len(self.scores) + 1
        for row, token in zip(logits, self.prompt[start : start + len(logits)], strict=False):
            logprobs = log_softmax(row)
            likeliest = best(row, min(self.request.logprobs, len(row)))
            self.scores.append(
                Choice(token, float(logprobs[token]), tuple((int(i), float(logprobs[i])) for i in likeliest))
            )

    def take(self, update: Update) -> list[Step]:
        pieces = []
        if update.choice:
            self.choices.append(update.choice)
            pieces = self._stream.push(update.choice.token)
        if update.finish:
            self.finish = update.finish
            pieces += self._stream.flush()
        steps: list[Step] = []
        for piece in pieces:
            if self._parser:
                self._sort(self._parser.push(piece), steps)
            else:
                self._add("content", piece.text, [piece], steps)
        if update.finish:
            self._sort(self._parser.flush() if self._parser else [], steps)
            self._speak(steps)
            self._close(steps)
        return steps

    def _sort(self, events: Iterable[Event], steps: list[Step]) -> None:
        for event in events:
            if self._silent and self._silent[0].kind != event.kind:
                self._speak(steps)
            if event.piece:
                self._silent.append(event)
                if event.text:
                    self._speak(steps)
            elif event.kind == "arguments":
                self._add("call", event.text, [], steps)
            elif event.kind == "call":
                self._begin("call", steps, event.text)
            else:
                self.parts[-1].whole = True
                self._close(steps)

    def _speak(self, steps: list[Step]) -> None:
        events, self._silent = self._silent, []
        if events:
            kind: PartKind = "reasoning" if events[0].kind == "reasoning" else "content"
            self._add(kind, events[-1].text, [event.piece for event in events if event.piece], steps)

    def _add(self, kind: PartKind, text: str, pieces: list[Piece], steps: list[Step]) -> None:
        part = self._open if self._open and self._open.kind == kind else self._begin(kind, steps)
        part.texts.append(text)
        part.pieces += pieces
        steps.append(Step("text", part, text, pieces))

    def _begin(self, kind: PartKind, steps: list[Step], name: str = "") -> Part:
        self._close(steps)
        self._open = Part(kind, len(self.parts), name)
        self.parts.append(self._open)
        steps.append(Step("open", self._open))
        return self._open

    def _close(self, steps: list[Step]) -> None:
        if self._open:
            steps.append(Step("close", self._open))
        self._open = None
