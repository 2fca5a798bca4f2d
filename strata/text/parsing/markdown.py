"""Whether a place in a reply is inside Markdown code, where a tag is only quoted."""

import re
from string import ascii_letters, digits, whitespace
from typing import NamedTuple

_ALPHANUMERIC = ascii_letters + digits
_CHUNK = re.compile(r"`+|~+|[^`~]+")
_LANGUAGE = re.compile(r"[\w+#\r-]*")
_WITHIN_CODE = _ALPHANUMERIC + "\"'([{\\/$|"  # what follows backticks in a string or a regex, and never a closing fence
_MAX_WIDTH, _MAX_NESTING = 16, 4  # of fences, so that the state stays small whatever a model writes


class Markdown(NamedTuple):
    """The state after some text. Immutable, so that drafts can be tried on it.

    It reads Markdown as models write it. Fences of one width may nest, if the inner one names a language. A code span
    ends with its line, so that one stray backtick cannot hide the rest of a reply. A fence may open within a line, but
    only if its language ends that line, since a sentence may just mention one.
    """

    fences: tuple[str, ...] = ()  # the open fences, outermost first
    span: str = ""  # the backticks that opened the present code span
    last: str = "\n"  # the last character
    run: str = ""  # the backticks or tildes that the text ends with
    before_run: str = "\n"  # the character before those
    blank_line: bool = True  # the line is blank so far, but for that run
    in_language: bool = False  # the span has one word so far, which may be the language of a fence

    @property
    def in_code(self) -> bool:
        """Whether a tag that came next would be code."""
        state = self._after_run("<")
        return bool(state.fences or state.span)

    def closing_fences(self) -> str:
        """The lines that would close the open fences."""
        return "".join(f"\n{fence}" for fence in reversed(self.after("\n").fences))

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
                if state.in_language and not _LANGUAGE.fullmatch(chunk.partition("\n")[0]):
                    state = state._replace(in_language=False)
                elif state.in_language and newline:
                    state = state._replace(fences=(state.span,), in_language=False)
                blank_line = (state.blank_line or bool(newline)) and not line.strip(whitespace)
                state = state._replace(span="" if newline else state.span, last=chunk[-1], blank_line=blank_line)
        return state

    def _after_run(self, following: str) -> "Markdown":
        """The state once the character `following` has ended the run."""
        if not (run := self.run):
            return self
        fences, span, in_language = self.fences, self.span, False
        if fences:
            wide_enough = run.startswith(fences[-1])
            in_sentence = not self.blank_line and self.before_run == following == " "
            if wide_enough and following not in _WITHIN_CODE and not in_sentence:
                fences = fences[:-1]
            elif wide_enough and self.blank_line and following in ascii_letters and len(fences) < _MAX_NESTING:
                fences = (*fences, run)
        elif span:
            span = "" if run == span else span
        elif len(run) >= 3 and self.blank_line and (run[0] == "`" or following in ascii_letters + whitespace):
            fences = (run,)
        elif run.startswith("```") and following in ascii_letters:
            span, in_language = run, True
        elif run[0] == "`" and following not in whitespace and self.before_run not in _ALPHANUMERIC:
            span = run
        return self._replace(fences=fences, span=span, run="", blank_line=False, in_language=in_language)
