"""Tables on stdout."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from strata.cli import terminal

Row = Sequence[str]


def print_table(headings: Row, rows: Iterable[Row], text_columns: int = 3, *, folds: bool = True) -> None:
    """Columns after the first `text_columns` are numbers, and align to the right. `folds` fits it to a terminal."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(terminal.one_line(cell)) for cell in row))
    console = Console()
    if not (folds and console.is_terminal):
        console.width = 1 << 16  # one line a row, to grep or to copy from
    console.print(table, "")
