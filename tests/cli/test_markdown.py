"""Rendered answers, as an emulated terminal shows them."""

import io
import itertools
import random
import re
from types import SimpleNamespace

import pytest
from rich.console import Console

from strata.cli.chat import markdown
from tests.cli.support import screen_of

COLUMNS, ROWS = 40, 8
LONG = "x" * 50 + "END"
ANSWER = f"""<think>
Vec<T> &amp; [a](b)
</think>

Some **bold** and `code`.

1. one

2. two
   ```py
   {LONG}
   ```

```python
{"".join(f"line({number}){chr(10)}" for number in range(10))}
    {LONG}
```

| a | 日本 |
|---|---|
| {LONG} | 2 |

{">" * 15} deep"""


@pytest.fixture
def drawn(monkeypatch):
    """The bytes that the pieces of an answer send to a terminal. Each piece gets a frame."""
    clock = itertools.chain.from_iterable((second, second) for second in itertools.count())
    monkeypatch.setattr(markdown, "time", SimpleNamespace(monotonic=lambda: next(clock)))

    def draw(pieces):
        out = io.StringIO()
        console = Console(file=out, force_terminal=True, width=COLUMNS, height=ROWS, _environ={"TERM": "xterm"})
        with markdown.rendering(console) as show:
            for piece in pieces:
                show(piece)
        return out.getvalue().replace("\n", "\r\n").encode()

    return draw


def test_an_answer_ends_the_same_however_it_was_cut(drawn):
    whole = screen_of(drawn([ANSWER]), COLUMNS, ROWS)
    assert screen_of(drawn(re.findall(".{1,3}", ANSWER, re.DOTALL)), COLUMNS, ROWS) == whole
    assert whole[:6] == ["<think>", "Vec<T> &amp; [a](b)", "</think>", "", "Some bold and code.", ""]
    assert [line for line in whole if line.startswith("line")] == [f"line({number})" for number in range(10)]
    text = "".join(whole)
    assert text.count("x") == 150 and text.count("END") == 3 and "deep" in text and "`" not in text


def test_no_sign_of_a_formula_and_no_cell_of_a_table_is_lost(drawn):
    answer = "2*3*4 is\n\\[\na\n=\nb\n+ c \\\\\n\\]\n| a | b |\n|-|-|\n| `x | y` | either |"
    screen = screen_of(drawn(answer), COLUMNS, ROWS)
    assert screen[:6] == ["2*3*4 is", "", "a", "=", "b", "+ c \\\\"] and re.search(r"x \| y +either", screen[-1])


def test_code_can_be_copied_with_its_indentation_and_its_long_lines(drawn):
    assert f"\n    {LONG}\r\n".encode() in re.sub(rb"\x1b\[[\d;]*m", b"", drawn([ANSWER]))


def test_the_model_s_text_cannot_drive_the_terminal(drawn):
    controls = ["\x1b]0;title\x07", "\x1b[2J", "\x9b2J", "\x08", "\r", "&#27;[2J", "&#x9b;", "<http://a/%1b[2J>"]
    markup = [
        "[a](http://b)",
        "![a](b)",
        "[red]",
        "[link=c]",
        "`",
        "```",
        "\n",
        "\n\n",
        "> ",
        "- ",
        "|",
        "-|-",
        "\\",
        "*",
    ]
    generator = random.Random(0)
    for _ in range(40):
        output = drawn(["".join(generator.choices(controls + markup, k=20)) for _ in range(2)]).decode()
        ours = r"\x1b\[([\d;]*m|\?25[lh]|2K|1A)|\r\n?"  # styles, the cursor, and redrawing the last lines
        assert re.sub(ours, "", output).isprintable()


def test_a_finished_block_is_not_parsed_again(drawn, monkeypatch):
    sizes, parse = [], markdown.MarkdownIt.parse
    monkeypatch.setattr(markdown.MarkdownIt, "parse", lambda self, text: sizes.append(len(text)) or parse(self, text))
    drawn(["A paragraph.\n\n"] * 30)
    assert max(sizes) < 50
