"""An answer rendered as Markdown while it streams.

Finished blocks are printed once. The last one may still change, so it is redrawn in place until the next begins.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.markdown import CodeBlock, Markdown, MarkdownElement, TableElement
from rich.segment import Segment, SegmentLines
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from strata.cli import terminal
from strata.serve.markdown_worker import as_models_write

_FRAME_SECONDS = 0.05
_DRAWING_SHARE = 0.05  # of the time, at most: drawing happens between the engine's steps
_DEEPEST_LEVEL = 12  # of lists and quotes. Deeper ones would leave no room for their text


def _parser() -> MarkdownIt:
    """HTML, entities, links and images stay as they were written, so nothing is hidden and no control is decoded."""
    literal = ["html_block", "html_inline", "entity", "link", "autolink", "image", "reference"]
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).disable(literal).use(as_models_write)


@contextmanager
def rendering(console: Console) -> Iterator[Callable[[str], None]]:
    """Yield a function that takes each piece of an answer. However the block ends, all of them are shown."""
    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        stream = _Stream(live)
        try:
            yield stream.add
        finally:
            stream.finish()


class _Stream:
    def __init__(self, live: Live) -> None:
        self._live, self._console, self._parser = live, live.console, _parser()
        self._open = ""  # the text after the last finished block
        self._has_printed = False
        self._next_frame = 0.0

    def add(self, piece: str) -> None:
        self._open += terminal.spell_controls(piece.replace("\r", ""))
        if (start := time.monotonic()) >= self._next_frame:
            self._print_finished()
            self._live.update(self._last_lines(), refresh=True)
            self._next_frame = start + max(_FRAME_SECONDS, (time.monotonic() - start) / _DRAWING_SHARE)

    def finish(self) -> None:
        self._print_finished()
        self._print(self._open)

    def _print_finished(self) -> None:
        lines = self._open.split("\n")
        whole_lines = "\n".join(lines[:-1])  # "2" may yet become "2. ", the next item of a list
        starts = [token.map[0] for token in self._parser.parse(whole_lines) if token.level == 0 and token.map]
        cuts = [0, *starts[1:]]
        for first, end in pairwise(cuts):
            self._print("\n".join(lines[first:end]))
        self._open = "\n".join(lines[cuts[-1] :])

    def _print(self, block: str) -> None:
        self._live.update("", refresh=True)
        if lines := self._lines(block):
            self._console.print(SegmentLines(lines, new_lines=True), crop=False)
            self._has_printed = True

    def _last_lines(self) -> RenderableType:
        """What has left the screen cannot be redrawn, so a long block shows only its end until it is finished."""
        width, height = self._console.size
        lines = self._lines(self._open)[-max(height - 2, 1) :]
        return SegmentLines([Segment.adjust_line_length(line, width, pad=False) for line in lines], new_lines=True)

    def _lines(self, block: str) -> list[list[Segment]]:
        """With one blank line between blocks, and none of the spaces that rich pads lines with."""
        lines = [_stripped(line) for line in Segment.split_lines(self._console.render(self._renderable(block)))]
        filled = [index for index, line in enumerate(lines) if line]
        gap: list[list[Segment]] = [[]] if self._has_printed else []
        return gap + lines[filled[0] : filled[-1] + 1] if filled else []

    def _renderable(self, block: str) -> RenderableType:
        tokens = self._parser.parse(block)
        if any(token.level > _DEEPEST_LEVEL for token in tokens):
            return Text(block)
        for child in (child for token in tokens for child in token.children or ()):
            if child.type == "softbreak":  # a poem keeps its lines
                child.type = "hardbreak"
        markdown = _Markdown("", code_theme="ansi_dark")  # the terminal's own colours, on its own background
        markdown.parsed = tokens
        return markdown


def _stripped(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip(" "):
        line = line[:-1]
    return [*line[:-1], Segment(line[-1].text.rstrip(" "), line[-1].style)] if line else []


class _Code(CodeBlock):
    """Code that can be copied from the screen: it has no margin, and the terminal wraps its long lines itself."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = Syntax("", self.lexer_name, theme=self.theme).highlight(self.text.plain)
        code.rstrip()
        is_nested = options.max_width < console.width  # a list or a quote would cut a long line short
        code.no_wrap, code.overflow = (False, "fold") if is_nested else (True, "ignore")
        yield code


class _Table(TableElement):
    """rich would cut a long word short."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "math_block": _Code,
        "table_open": _Table,
    }
