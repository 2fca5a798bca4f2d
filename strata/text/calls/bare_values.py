"""Grammars for the formats that write each argument between tags: a string as it is, and any other value as JSON."""

from collections.abc import Callable

from strata.text.json_values import quote
from strata.text.schema import ValueSchema, Variant, standalone
from strata.text.structured.lark import Lark, Signature, all_of, object_variants
from strata.text.structured.patterns import FORMATS, any_match, whole_match

ANYTHING = "/(?s:.*)/"
# Unlike ANYTHING, which is only valid UTF-8, llguidance sees at once that this leaves nothing out. Otherwise it would
# search a string of `maxLength` characters for a way around an unwanted tag, and give up.
_ANY_BYTES = r"(~/[^\s\S]/)"
ANY_KEY = r'/[^\s<>"\']([^\n<>"\']{0,62}[^\s<>"\'])?/'


class BareParameters:
    """Writes the grammar of a call's parameters, which come in the schema's order, as they do in JSON.

    head  the expression for the tag that opens a parameter, given that for its key
    end   the markup that closes one
    text  the expression for a string and the `end` after it, given a regular expression for the string
    """

    def __init__(self, lark: Lark, head: Callable[[str], str], end: str, text: Callable[[str], str]) -> None:
        self._lark = lark
        self._head = head
        self._end = lark.tag(end)
        self._last_tag = lark.tag(end.lstrip("\n"))
        self._text = text

    def of(self, signature: Signature) -> str:
        if signature.schema is None:
            return f"({self._head(self._lark.terminal(ANY_KEY))} {self._text(ANYTHING)})*"
        return f"({' | '.join(self._object(variant, signature.lark) for variant in object_variants(signature.schema))})"

    def _object(self, variant: Variant, grammar: str | None) -> str:
        steps = []
        for key in variant.keys:
            value = self._value(variant.member(key)) if grammar is None else self._custom(grammar)
            step = self._lark.rule(f"{self._head(quote(key))} {value}")
            steps.append(step if key in variant.required else f"{step}?")
        if keys := other_keys(variant, ANY_KEY):
            steps.append(f"({self._head(self._lark.terminal(keys))} {self._value(variant.member(None))})*")
        return " ".join(steps) or '""'

    def _custom(self, grammar: str) -> str:
        """The grammar's last terminal may swallow the line break before the closing tag."""
        return f"{self._lark.nested(grammar)} ({self._end} | {self._last_tag})"

    def _value(self, value: ValueSchema) -> str:
        variants = value.variants()
        strings = [
            string_pattern(variant) for variant in variants if variant.types is None or "string" in variant.types
        ]
        others = sorted({name for variant in variants for name in variant.types or ()} - {"string"})
        choices = [self._text(" | ".join(strings))] if strings else []
        if others or not strings:
            schema = {"allOf": [all_of(value), {"type": others} if strings else {}]}
            choices.append(f"{self._lark.json(standalone(schema, value.root), lenient=True)} {self._end}")
        return f"({' | '.join(choices)})"


def without(strings: str, *unwanted: str) -> str:
    """Those of `strings` that hold nothing `unwanted`. All are regular expressions in Lark's notation."""
    return f"(({strings}) & ~({ANYTHING} ({' | '.join(unwanted)}) {_ANY_BYTES}))"


def other_keys(variant: Variant, any_key: str) -> str | None:
    """The keys that an object may have beside those that it names. If it names some, it has to allow others."""
    others = variant.each("additionalProperties", bool) + variant.each("additionalProperties", dict)
    patterns = [pattern for by_pattern in variant.each("patternProperties", dict) for pattern in by_pattern]
    keys = any_key + (f" & ~({' | '.join(map(quote, variant.keys))})" if variant.keys else "")
    if False not in others and (others or not variant.each("properties", dict)):
        return keys
    return f"{keys} & ({' | '.join(map(any_match, patterns))})" if patterns else None


def string_pattern(variant: Variant) -> str:
    """The strings that a schema allows, as a regular expression in Lark's notation."""
    if variant.values is not None:
        return " | ".join(quote(value) if value else "/x{0}/" for value in variant.values if isinstance(value, str))
    least = max(variant.each("minLength", int), default=0)
    most = min(variant.each("maxLength", int), default="")
    terms = [f"/(?s:.{{{least},{most}}})/" if least or most != "" else ANYTHING]
    terms += [any_match(pattern) for pattern in variant.each("pattern", str)]
    terms += [whole_match(FORMATS[name]) for name in variant.each("format", str) if name in FORMATS]
    return " & ".join(terms)
