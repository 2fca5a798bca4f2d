"""The reasoning parser: where reasoning begins and ends. `ReplyParser` and `Guide` share it, so they agree."""

from typing import Literal, NamedTuple

from strata.text.dialect import Dialect, Thinking
from strata.text.parsing.markdown import Markdown

QUOTATION_FOLLOWERS = "`~ \\"  # an answer starts with none of these, so after `</think>` they show a quotation


class ReasoningState(NamedTuple):
    """How far a reply has come. Immutable, so that drafts can be tried on it.

    start         nothing is written, and the first token may open the reasoning
    label         after the opening marker. Its label will tell whether reasoning follows
    reasoning     within it
    maybe_closed  after a closing marker inside Markdown code. What follows tells whether it was only quoted
    answer        after the reasoning. Some formats can go back to it
    """

    phase: Literal["start", "label", "reasoning", "maybe_closed", "answer"]
    markdown: Markdown = Markdown()  # of the reasoning
    nested: bool = False  # the present fence has quoted the opening marker, so it quotes the closing one too
    written: str = ""  # the label so far; on entering the reasoning, what came after the label; in the answer, its end

    @classmethod
    def first(cls, thinking: Thinking, dialect: Dialect) -> "ReasoningState":
        if thinking in ("open", "possible"):
            return cls("reasoning" if thinking == "open" else "start")
        return cls("answer", written=dialect.calls.prompt_ending if thinking == "closed" else "")

    @property
    def in_reasoning(self) -> bool:
        return self.phase in ("reasoning", "maybe_closed")

    def may_open(self, dialect: Dialect) -> bool:
        """Whether the opening marker would count if it came next."""
        if self.phase == "answer" and dialect.reasoning:
            return self.written == dialect.reasoning.resumes_after
        return self.phase == "start"

    def rest_of_label(self, dialect: Dialect) -> str:
        """What the usual label of reasoning still lacks, if that is being written."""
        if self.phase == "label" and dialect.reasoning and dialect.reasoning.labels[0].startswith(self.written):
            return dialect.reasoning.labels[0].removeprefix(self.written)
        return ""

    def after(self, token: int, text: str, dialect: Dialect) -> "ReasoningState":
        if self.in_reasoning:
            return self._within(token, text, dialect)
        if not (form := dialect.reasoning):
            return ReasoningState("answer")
        if token == dialect.open_thought and self.may_open(dialect):
            return ReasoningState("label" if form.labels else "reasoning")
        written = self.written + text
        if self.phase == "label":
            if label := next(filter(written.startswith, form.labels), None):
                return ReasoningState("reasoning", written=written.removeprefix(label))
            if any(label.startswith(written) for label in form.labels):
                return ReasoningState("label", written=written)
        return ReasoningState("answer", written=written[-len(form.resumes_after) :] if form.resumes_after else "")

    def _within(self, token: int, text: str, dialect: Dialect) -> "ReasoningState":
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
        if not (self.markdown.in_code and dialect.calls.quotable):
            return ReasoningState("answer")
        return ReasoningState("reasoning" if self.nested else "maybe_closed", self.markdown.after("<"))
