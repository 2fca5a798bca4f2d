"""Whether a place in a reply is inside Markdown code, where a tag is only quoted."""

from string import ascii_letters, digits, whitespace
from typing import NamedTuple

_ALPHANUMERIC = ascii_letters + digits


class Markdown(NamedTuple):
    """The state after some text. Immutable, so that drafts can be tried on it.

    A code span ends with its line, so that one stray backtick cannot hide the rest of a reply.
    """

    fence: str = ""  # the character of the open code fence
    width: int = 0  # of the run that opened the fence, or else the code span
    last: str = "\n"  # character
    run: int = 0  # how many backticks or tildes the text ends with
    before_run: str = "\n"  # the character before those
    blank_line: bool = True  # the line is blank so far, but for that run

    @property
    def in_code(self) -> bool:
        """Whether a tag that came next would be code."""
        return self.after("<").width > 0

    def closing_fence(self) -> str:
        """The line that would close the open fence, if any."""
        state = self.after("\n")
        return "\n" + state.fence * state.width if state.fence else ""

    def after(self, text: str) -> "Markdown":
        fence, width, last, run, before_run, blank_line = self
        for char in text:
            if run and char != last:
                if fence:
                    closes = char in whitespace or (blank_line and char not in _ALPHANUMERIC)
                    if last == fence and run >= width and closes:
                        fence, width = "", 0
                elif run >= 3 and not width and (blank_line or (last == "`" and char in ascii_letters)):
                    fence, width = last, run
                elif last == "`" and run == width:
                    width = 0
                elif last == "`" and not width and char not in whitespace and before_run not in _ALPHANUMERIC:
                    width = run
                run, blank_line = 0, False
            if char in "`~":
                before_run, run = before_run if run else last, run + 1
            elif char == "\n":
                width, blank_line = width if fence else 0, True
            elif char not in whitespace:
                blank_line = False
            last = char
        return Markdown(fence, width, last, run, before_run, blank_line)
