"""Whether a place in a reply is inside Markdown code, where a tag is only quoted."""

import re
from string import ascii_letters, digits, whitespace
from typing import NamedTuple

_ALPHANUMERIC = ascii_letters + digits
_CHUNK = re.compile(r"`+|~+|[^`~]+")
_MAX_WIDTH, _MAX_NESTING = 16, 4  # of fences, so that the state stays small whatever a model writes


class Markdown(NamedTuple):
    """The state after some text. Immutable, so that drafts can be tried on it.

    It reads Markdown as models write it. Fences of one width may nest, if the inner one names a language. A code span
    ends with its line, so that one stray backtick cannot hide the rest of a reply.
    """

    fences: tuple[str, ...] = ()  # the open fences, outermost first
    span: str = ""  # the backticks that opened the present code span
    last: str = "\n"  # the last character
    run: str = ""  # the backticks or tildes that the text ends with
    before_run: str = "\n"  # the character before those
    blank_line: bool = True  # the line is blank so far, but for that run

    @property
    def in_code(self) -> bool:
        """Whether a tag that came next would be code."""
        state = self._after_run("<")
        return bool(state.fences or state.span)

    def closing_fences(self) -> str:
        """The lines that would close the open fences."""
        return "".join(f"\n{fence}" for fence in reversed(self._after_run("\n").fences))

    def after(self, text: str) -> "Markdown":
        state = self
        for chunk in _CHUNK.findall(text):
            if not state.run.startswith(chunk[0]):
                state = state._after_run(chunk[0])
            if chunk[0] in "`~":
                before_run = state.before_run if state.run else state.last
                state = state._replace(run=(state.run + chunk)[:_MAX_WIDTH], before_run=before_run, last=chunk[-1])
            else:
                _, newline, line = chunk.rpartition("\n")
                blank_line = (state.blank_line or bool(newline)) and not line.strip(whitespace)
                state = state._replace(span="" if newline else state.span, last=chunk[-1], blank_line=blank_line)
        return state

    def _after_run(self, following: str) -> "Markdown":
        """The state once the character `following` has ended the run."""
        if not (run := self.run):
            return self
        fences, span = self.fences, self.span
        if fences:
            wide_enough = run.startswith(fences[-1])
            if wide_enough and following not in _ALPHANUMERIC + "\"'":
                fences = fences[:-1]
            elif wide_enough and self.blank_line and following in ascii_letters and len(fences) < _MAX_NESTING:
                fences = (*fences, run)
        elif span:
            span = "" if run == span else span
        elif (len(run) >= 3 and self.blank_line and (run[0] == "`" or following in ascii_letters + whitespace)) or (
            run.startswith("```") and following in ascii_letters
        ):
            fences = (run,)
        elif run[0] == "`" and following not in whitespace and self.before_run not in _ALPHANUMERIC:
            span = run
        return self._replace(fences=fences, span=span, run="", blank_line=False)
