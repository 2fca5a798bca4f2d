"""The reasoning parser: where a reply's reasoning ends. `ReplyParser` and `Guide` share it, so they cannot disagree."""

from typing import Literal, NamedTuple

from strata.text.dialect import Dialect, Thinking
from strata.text.parsing.markdown import Markdown

QUOTATION_FOLLOWERS = "`~ \\"  # an answer starts with none of these, so after `</think>` they show a quotation


class ReasoningState(NamedTuple):
    """How far a reply has come. Immutable, so that drafts can be tried on it.

    start         nothing is written, and the first token may open the reasoning
    reasoning     within it
    maybe_closed  after a closing marker inside Markdown code. What follows tells whether it was only quoted
    answer        after the reasoning
    """

    phase: Literal["start", "reasoning", "maybe_closed", "answer"]
    markdown: Markdown = Markdown()  # of the reasoning
    nested: bool = False  # the present fence has quoted the opening marker, so it quotes the closing one too

    @classmethod
    def first(cls, thinking: Thinking) -> "ReasoningState":
        return cls("reasoning" if thinking == "open" else "start" if thinking == "possible" else "answer")

    def after(self, token: int, text: str, dialect: Dialect) -> "ReasoningState":
        if self.phase in ("start", "answer"):
            return ReasoningState("reasoning" if self.phase == "start" and token == dialect.open_thought else "answer")
        markdown = self.markdown.after(text)
        if self.phase == "maybe_closed":
            following = text if self.markdown.last == "\n" else text.removeprefix("\n")
            if not following:
                return ReasoningState("maybe_closed", markdown)
            quoted = following[0] in QUOTATION_FOLLOWERS
            return ReasoningState("reasoning", markdown) if quoted else ReasoningState("answer")
        if token == dialect.open_thought:
            return ReasoningState("reasoning", markdown, nested=bool(markdown.fences))
        if token != dialect.close_thought:
            return ReasoningState("reasoning", markdown, nested=self.nested and bool(markdown.fences))
        if not self.markdown.in_code:
            return ReasoningState("answer")
        return ReasoningState("reasoning" if self.nested else "maybe_closed", self.markdown.after("<"))
