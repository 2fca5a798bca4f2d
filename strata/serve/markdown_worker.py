"""Turns a reply's Markdown into a tree for the page, in a worker process. It must import nothing of Strata.

A node is a string of text, or `[tag, attributes, *children]`. No HTML is written or read: the page makes elements from
the nodes, and decides which tags, attributes and links it allows (page/nodes.js).
"""

import functools
import html
import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, reference
from markdown_it.rules_block.table import escapedSplit
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin
from pygments.lexer import Lexer
from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

Node = str | list[Any]

MAX_TREE_BYTES = 8 << 20  # a short text can stand for a huge table, or repeat a long address

# Pygments' kinds of tokens, and the classes that page/prose.css colours. The first match counts.
_CLASSES = (
    (Token.Comment.Preproc, "keyword"),
    (Token.Comment, "comment"),
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    (Token.Name.Tag, "keyword"),
    (Token.Literal.String, "string"),
    (Token.Literal.Number, "number"),
    (Token.Name.Constant, "number"),
    (Token.Name.Function, "name"),
    (Token.Name.Class, "name"),
    (Token.Name.Builtin, "name"),
    (Token.Name.Decorator, "name"),
    (Token.Name.Attribute, "name"),
    (Token.Generic.Inserted, "string"),
    (Token.Generic.Deleted, "deleted"),
    (Token.Generic.Prompt, "comment"),
)
# \(x + y\) and \[x + y\]. Around a single word, as in \[1\], the latter are Markdown's escaped brackets.
_BRACKETED_MATH = re.compile(r"\\\((?P<inline>.{1,4000}?)\\\)|\\\[(?!\w+\\\])(?P<display>.{1,4000}?)\\\]", re.DOTALL)
# The first dollar of $HOME/$USER or $a+$b. No formula ends in such a sign with a name right after it.
_VARIABLE = re.compile(r"\$(?=\{?[A-Za-z_][^\s$]{0,200}[/:,.=+(\[-]\$[A-Za-z_{(])")
_ALIGNED = re.compile(r"\\(begin|end)\{(?:aligned|gathered|gather\*?)\}")  # latex2mathml knows only align
_LINE_BREAK = re.compile(r"<br ?/?>")
# The signs of 2*3*4 and x**2, and names such as __init__.
_NO_EMPHASIS = re.compile(r"(?<=[\w)\]])(?:\*(?=[\w(])|\*\*(?=\d))|__[a-z][a-z_]{0,40}__", re.ASCII)
_CODE_OR_FORMULA = re.compile(r"(?<!`)(`++)[^`\n]++\1|(?<![\w$])\$(?!\s)[^$\n]++(?<!\s)\$(?!\w)|\\\(.{1,200}?\\\)")
_PIPE = re.compile(r"(?<!\\)\|")
_HIDDEN_PIPE = "\0"  # markdown-it has taken any others out
_FORMULA_ENDS = {"$$": "$$", "\\[": "\\]"}


def answer(request: bytes) -> tuple[str, str]:
    """The outcome is "tree", with the JSON of the top-level blocks and their first lines' numbers, or "refused"."""
    root = SyntaxTreeNode(_parser().parse(json.loads(request)))
    blocks = [{"line": block.map[0], "node": node} for block in root.children if block.map for node in _nodes(block)]
    tree = json.dumps({"blocks": blocks}, separators=(",", ":"))
    return ("tree", tree) if len(tree) <= MAX_TREE_BYTES else ("refused", f"made over {MAX_TREE_BYTES >> 20} MiB")


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("js-default", {"html": False})  # with tables and strikethrough. HTML stays text
    parser.use(as_models_write)
    parser.block.ruler.at("reference", _shown_reference)
    parser.use(gfm_autolink_plugin)
    parser.use(dollarmath_plugin, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True)
    parser.inline.ruler.before("escape", "bracketed_math", _bracketed_math)
    parser.inline.ruler.before("math_inline", "variable", functools.partial(_literal, _VARIABLE))
    return parser


def as_models_write(parser: MarkdownIt) -> None:
    """A plugin, which the terminal's chat uses too. Models escape nothing, so strict Markdown drops signs and cells."""
    parser.core.ruler.before("block", "hide_pipes", _hide_pipes)
    parser.core.ruler.after("block", "restore_cells", _restore_cells)
    parser.block.ruler.before("table", "formula_lines", _formula_lines, {"alt": ["paragraph"]})
    parser.inline.ruler.before("emphasis", "no_emphasis", functools.partial(_literal, _NO_EMPHASIS))


def _hide_pipes(state: StateCore) -> None:
    """Those of `int | None` and $|x|$ end no cell of a table."""
    state.src = _CODE_OR_FORMULA.sub(lambda span: _PIPE.sub(_HIDDEN_PIPE, span[0]), state.src)


def _restore_cells(state: StateCore) -> None:
    """The cells that a row has beyond the table's columns join its last one, and the hidden pipes return."""
    lines, row = state.src.split("\n"), []
    for before, token in pairwise(state.tokens):
        if before.type == "td_open":
            row.append(token)
        elif token.type == "tr_close" and row and row[0].map:
            cells = escapedSplit(lines[row[0].map[0]].lstrip("> \t").removeprefix("|"))
            if any(map(str.strip, cells[len(row) :])):
                row[-1].content = "|".join(cells[len(row) - 1 :]).strip("| \t")
            row = []
    for token in state.tokens:
        token.content = token.content.replace(_HIDDEN_PIPE, "|")


def _formula_lines(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A formula below a lone $$ or \\[, whose lines are no lists or headings. While it is written, it has no end."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    if not (closing := _FORMULA_ENDS.get(line(first))) or state.is_code_block(first):
        return False
    if state.src.count("$$", state.bMarks[state.line], state.bMarks[first]) % 2:  # it ends one that began in a line
        return False
    breaks = (number for number in range(first + 1, end) if closing in line(number) or line(number) in ("", "\\["))
    last = next(breaks, end)
    if last < end and not line(last).endswith(closing):
        return False
    if not silent:
        token = state.push("math_block", "math", 0)
        state.line = min(last + 1, end)
        token.content = state.getLines(first + 1, state.line, state.sCount[first], False).rstrip().removesuffix(closing)
        token.map = [first, state.line]
    return True


def _shown_reference(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """A link's definition is a paragraph too, or a list of sources and the line "[Bob]: Hello" would vanish."""
    if (found := reference(state, first, end, silent)) and not silent:
        source = state.getLines(first, state.line, state.blkIndent, False).strip()
        state.push("paragraph_open", "p", 1).map = [first, state.line]
        text = state.push("inline", "", 0)
        text.content, text.children = source.replace("[", "&#91;", 1), []  # so that its label is no link
        state.push("paragraph_close", "p", -1)
    return found


def _bracketed_math(state: StateInline, silent: bool) -> bool:
    """A rule of markdown-it. Its texmath plugin has one, which drops whatever follows a formula on its line."""
    if not (match := _BRACKETED_MATH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("math_inline" if match["inline"] else "math_inline_double", "math", 0)
        token.content = match["inline"] or match["display"]
    state.pos = match.end()
    return True


def _literal(pattern: re.Pattern[str], state: StateInline, silent: bool) -> bool:
    """A rule of markdown-it: what `pattern` matches is text, and opens nothing."""
    if not (match := pattern.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.pending += match[0]
    state.pos = match.end()
    return True


def _nodes(node: SyntaxTreeNode) -> Iterator[Node]:
    children = [made for child in node.children for made in _nodes(child)]
    match node.type:
        case "text":
            yield from _text(node)
        case "softbreak" | "hardbreak":  # in a chat, a line break is meant as one
            yield ["br", {}]
        case "code_inline":
            yield ["code", {}, node.content]
        case "fence" | "code_block":
            yield _code(node.content, language="".join(node.info.split()[:1]))
        case "math_inline" | "math_inline_double" | "math_block":
            yield _math(node.content, display="inline" if node.type == "math_inline" else "block")
        case "image":  # showing it would load its address
            yield ["a", {"href": node.attrs["src"]}, "[image", *([": ", *children] if children else []), "]"]
        case "th" | "td":
            yield [node.tag, {"class": str(node.attrs.get("style", "")).removeprefix("text-align:")}, *children]
        case _ if node.type == "inline" or node.hidden:  # the paragraphs of a tight list are hidden
            yield from children
        case _:
            yield [node.tag, node.attrs, *children]


def _text(node: SyntaxTreeNode) -> Iterator[Node]:
    """Markdown has no way to break a line in a table's cell, so models write <br> there."""
    block = node
    while block.parent and not block.block:
        block = block.parent
    in_cell = block.parent and block.parent.type in ("th", "td")
    for index, line in enumerate(_LINE_BREAK.split(node.content) if in_cell else [node.content]):
        if index:
            yield ["br", {}]
        if line:
            yield line


def _code(source: str, language: str) -> Node:
    tokens = groupby(_lexer(language).get_tokens(source), lambda token: _class_of(token[0]))
    runs = [(name, "".join(text for _, text in run)) for name, run in tokens]
    if "".join(text for _, text in runs) != source.removesuffix("\n") + "\n":  # a few lexers drop or change text
        runs = [("", source)]
    runs[-1] = runs[-1][0], runs[-1][1].removesuffix("\n")
    spans = (["span", {"class": name}, text] if name else text for name, text in runs if text)
    return ["pre", {"data-language": language}, ["code", {}, *spans]]


@functools.lru_cache(maxsize=256)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return TextLexer(stripnl=False)


@functools.cache
def _class_of(kind: Any) -> str:
    return next((name for parent, name in _CLASSES if kind in parent), "")


def _math(latex: str, display: str) -> Node:
    try:
        return _mathml(convert_to_element(_ALIGNED.sub(r"\\\1{align*}", latex), display=display))
    except Exception:  # its errors have no base class, and a formula that is still being written is bound to raise one
        return ["code", {}, latex]


def _mathml(element: Element) -> Node:
    """latex2mathml leaves character references in the text."""
    text = [html.unescape(element.text)] if element.text else []
    return [element.tag, element.attrib, *text, *map(_mathml, element)]
