"""Where a reply's reasoning ends. The parser and the constraint both follow this, so they cannot disagree."""

from typing import Literal, NamedTuple

from strata.text.dialect import Dialect, Thinking
from strata.text.markdown import Markdown

QUOTATION_GOES_ON = "`~ \\"  # an answer starts with none of these


class Stage(NamedTuple):
    """How far a reply has come. Immutable, so that drafts can be tried on it.

    start      nothing is written, and the first token may open the reasoning
    reasoning  within it
    doubt      after a closing marker inside Markdown code. What follows tells whether that only quoted the marker
    answer     after the reasoning
    """

    phase: Literal["start", "reasoning", "doubt", "answer"]
    markdown: Markdown = Markdown()  # of the reasoning
    nested: bool = False  # the present fence has quoted the opening marker, so it quotes the closing one too

    @classmethod
    def first(cls, thinking: Thinking) -> "Stage":
        return cls("reasoning" if thinking == "open" else "start" if thinking == "possible" else "answer")

    def after(self, token: int, text: str, dialect: Dialect) -> "Stage":
        if self.phase in ("start", "answer"):
            return Stage("reasoning" if self.phase == "start" and token == dialect.open_thought else "answer")
        markdown = self.markdown.after(text)
        if self.phase == "doubt":
            following = text if self.markdown.last == "\n" else text.removeprefix("\n")
            if not following:
                return Stage("doubt", markdown)
            return Stage("reasoning", markdown) if following[0] in QUOTATION_GOES_ON else Stage("answer")
        if token == dialect.open_thought:
            return Stage("reasoning", markdown, nested=bool(markdown.fences))
        if token != dialect.close_thought:
            return Stage("reasoning", markdown, nested=self.nested and bool(markdown.fences))
        if not self.markdown.in_code:
            return Stage("answer")
        return Stage("reasoning" if self.nested else "doubt", self.markdown.after("<"))
