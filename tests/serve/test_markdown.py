"""The route that renders the page's Markdown, and the tree that it gives."""

import json

import pytest

from strata.serve.apis import page
from strata.serve.markdown_worker import answer
from tests.serve.scripted import ScriptedEngine
from tests.serve.support import CHAT, asking, finish, serving


def blocks(text):
    return json.loads(answer(json.dumps(text).encode())[1])["blocks"]


def nodes(text):
    return [block["node"] for block in blocks(text)]


def text_of(node):
    return node if isinstance(node, str) else "".join(map(text_of, node[2:]))


def tags_of(node):
    return [] if isinstance(node, str) else [node[0], *(tag for child in node[2:] for tag in tags_of(child))]


def test_blocks_know_their_first_lines():
    assert blocks("# 🦩\n\n\n3. *a*\n4. `b`\n\nc\nd") == [
        {"line": 0, "node": ["h1", {}, "🦩"]},
        {"line": 3, "node": ["ol", {"start": 3}, ["li", {}, ["em", {}, "a"]], ["li", {}, ["code", {}, "b"]]]},
        {"line": 6, "node": ["p", {}, "c", ["br", {}], "d"]},
    ]


def test_html_stays_text_but_for_a_line_break_in_a_cell():
    assert nodes("<script>alert(1)</script><br>") == [["p", {}, "<script>alert(1)</script><br>"]]
    (table,) = nodes("| a |\n|--:|\n| **b<br>c** |")
    assert table[3][2][2] == ["td", {"class": "right"}, ["strong", {}, "b", ["br", {}], "c"]]


@pytest.mark.parametrize("margin", ["", "> "])
@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| `int | None` | `a || b` |", ["int | None", "a || b"]),
        (r"| `a \| b` | $5 | |", ["a | b", "$5"]),
        (r"| $|x|$ | \(a|b\) |", ["|x|", "a|b"]),
        ("|$5|$10|", ["$5", "$10"]),
        ("| P(A|B) | a *chance* |", ["P(A", "B) | a chance"]),
    ],
)
def test_a_pipe_in_a_cell_loses_no_text(margin, row, cells):
    (block,) = nodes("\n".join(margin + line for line in ("| a | b |", "|---|---|", row)))
    table = block[2] if margin else block
    assert [*map(text_of, table[3][2][2:])] == cells


def test_products_powers_and_special_names_keep_their_signs():
    text = "2*3*4, (a)*b + c*(d), x**2 + y**2, __init__.py"
    assert nodes(f"{text} *a* **b**: 日*本*語") == [
        ["p", {}, f"{text} ", ["em", {}, "a"], " ", ["strong", {}, "b"], ": 日", ["em", {}, "本"], "語"]
    ]


@pytest.mark.parametrize(("opening", "closing"), [("$$", "$$"), (r"\[", r"\]")])
@pytest.mark.parametrize(("lead", "margin"), [("so", ""), ("1. so", ""), ("1. so", "   "), ("> so", "> ")])
def test_a_formulas_lines_are_no_lists_or_headings(lead, margin, opening, closing):
    lines = [lead, *(margin + line for line in (opening, "a", "=", "b", "+ c", closing, "end"))]
    assert text_of(["root", {}, *nodes("\n".join(lines))]) == "soa=b+cend"
    assert text_of(["root", {}, *nodes("\n".join(lines[:-2]))]) == "soa=b+c"


@pytest.mark.parametrize("margin", ["", "> ", "- "])
def test_what_looks_like_a_links_definition_is_shown(margin):
    lines = ["[Bob]: こんにちは", "[^1]: Ibid. (1999)", "[2]: https://example.com/a"]
    root = ["root", {}, *nodes("See [it][2].\n\n" + "\n".join(margin + line for line in lines))]
    assert text_of(root) == "See it." + "".join(lines) and tags_of(root).count("a") == 2


def test_an_image_becomes_a_link():
    assert nodes("![a cat](cat.png)") == [["p", {}, ["a", {"href": "cat.png"}, "[image", ": ", "a cat", "]"]]]


@pytest.mark.parametrize("language", ["python", "console", "pycon", "json", "robotframework", "raw", "no-such", ""])
@pytest.mark.parametrize("code", ["", "\n\n\tdef f(): return '<é>' # &amp;  \n", "$ ls\n>>> 1"])
@pytest.mark.parametrize("closing", ["\n```", ""])
def test_highlighting_changes_no_character(language, code, closing):
    (block,) = nodes(f"```{language}\n{code}{closing}")
    assert text_of(block) == (code if closing else code.removesuffix("\n"))


def test_code_is_highlighted():
    spans = [["span", {"class": "keyword"}, "return"], " ", ["span", {"class": "number"}, "1"]]
    assert nodes("```Python title\nreturn 1\n```") == [["pre", {"data-language": "Python"}, ["code", {}, *spans]]]


@pytest.mark.parametrize(
    "text",
    ["so $x^2$.", r"so \(x^2\).", "so\n\\[\nx^2\n\\].", "so $$x^2$$.", "so\n\n$$\nx^2\n$$\n.", "so $$\nx^2\n$$\n."],
)
def test_formulas_become_mathml(text):
    root = ["root", {}, *nodes(text)]
    assert "msup" in tags_of(root) and text_of(root).replace(" ", "") == "sox2."


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *((text, text) for text in ("$5 or $10", "in $HOME/$USER/${x}", "$PATH:$HOME", "$a+$b")),
        (r"see \[1\]", "see [1]"),
        ("$x^$", "x^"),
    ],
)
def test_what_is_no_formula_stays_text(text, shown):
    (block,) = nodes(text)
    assert "math" not in tags_of(block) and text_of(block) == shown


def test_aligned_formulas_become_rows():
    (block,) = nodes(r"$$\begin{aligned} a &= 1 \\ b &= 2 \end{aligned}$$")
    assert tags_of(block).count("mtr") == 2 and text_of(block) == "a=1b=2"


def test_the_route_and_its_limit(scripted):
    assert scripted.json("/markdown", {"text": "*a*"}) == {"blocks": blocks("*a*")}
    assert scripted.call("/markdown", {"text": "a" * (2**18 + 1)}).refused(400, "262,145 characters")
    assert scripted.call("/markdown", {"text": "[a] " * 500 + "\n\n[a]: " + "b" * 20_000}).refused(400, "over 8 MiB")
    assert scripted.call("/markdown", {}).refused(400, "text is missing")


def test_a_text_that_takes_too_long_is_refused_and_holds_up_no_answer(monkeypatch):
    monkeypatch.setattr(page, "MARKDOWN_SECONDS", 0.001)
    with serving(ScriptedEngine()) as client:
        rendering = client.open("/markdown", {"text": "*a* " * 2**16})
        assert client.json(CHAT, asking(CHAT, "Hi"))["choices"]
        assert finish(rendering).refused(400, "did not finish within 0.001 seconds")
