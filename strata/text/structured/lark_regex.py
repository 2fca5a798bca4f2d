"""A custom tool's Lark grammar as one regular expression, which every call format can enforce.

A grammar within a grammar cannot be escaped as a JSON string, and in XML one that ends in /[\\s\\S]+/ would take the
closing tags for its own text and never end.
"""

import json
import re

_MAX_CHARACTERS = 2**16  # of a grammar, and of all its rules once they are written out

_TOKEN = re.compile(
    r"(?P<skipped>\s+|(?://|#).*|->[ \t]*\w+)"
    r"|%import[ \t]+common\.(?P<imported>\w+)"
    r"|[?!]?(?P<defined>[A-Za-z_]\w*+)[ \t]*+:"
    r"|(?P<name>[A-Za-z_]\w*)"
    r'|(?P<string>"(?:[^"\\\n]|\\.)*+")(?!i)'
    r"|/(?P<regex>(?:[^/\\\n]|\\.)++)/(?P<flags>[is]*)"
    r"|(?P<operator>[|?*+()\[\]]|\{\d+(?:,\d*)?\})"
    r"|(?P<unknown>.)"
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
}


def as_regex(grammar: str) -> str | None:
    """None if the grammar is recursive or large, or uses more than rules, strings, regexes and common terminals."""
    if len(grammar) > _MAX_CHARACTERS:
        return None
    rules: dict[str, list[re.Match[str]]] = {}
    written: dict[str, str] = {}
    body: list[re.Match[str]] = []
    room = _MAX_CHARACTERS

    def rule(name: str) -> str:
        nonlocal room
        if name not in written:
            written[name] = "".join(map(term, rules.pop(name)))  # popped, so that recursion raises KeyError
        if (room := room - len(written[name])) < 0:
            raise ValueError
        return f"(?:{written[name]})"

    def term(token: re.Match[str]) -> str:
        if token["name"]:
            return rule(token["name"])
        if token["string"]:
            return "(?:" + re.sub(r"[^\w ]", lambda char: rf"\x{{{ord(char[0]):x}}}", json.loads(token[0])) + ")"
        if token["regex"]:
            return f"(?{token['flags']}:{token['regex']})"
        return _BRACKETS.get(token[0], token[0])

    for token in _TOKEN.finditer(grammar):
        if token["unknown"] or (token["imported"] and token["imported"] not in _COMMON):
            return None
        if token["imported"]:
            written[token["imported"]] = _COMMON[token["imported"]]
        elif token["defined"]:
            body = rules[token["defined"]] = []
        elif not token["skipped"]:
            body.append(token)
    try:
        return rule("start")
    except (KeyError, ValueError, RecursionError):
        return None
