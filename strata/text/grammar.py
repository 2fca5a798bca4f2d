"""Grammars for what a reply may be: text of a given form, or calls of given tools."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from strata.errors import RequestError
from strata.text.dialect import Dialect
from strata.text.json_values import Schema, quote
from strata.text.schema import TooComplex, map_schemas
from strata.text.structured.lark import Lark, Signature
from strata.text.structured.patterns import whole_match


def reply_grammar(
    dialect: Dialect,
    *,
    schema: Schema | None = None,
    regex: str | None = None,
    choices: Sequence[str] = (),
    grammar: str | None = None,
    tools: Mapping[str, Signature] | None = None,
    many_calls: bool = False,
    lead: str = "",
    after_thought: bool = False,
    blank_first: bool = True,
) -> str:
    """A Lark grammar for `lead` and then an answer, or for calls of `tools`.

    The answer is JSON of `schema`, a match of `regex`, one of `choices`, or a sentence of the Lark `grammar`. After
    reasoning, the format's bridge may come first, or with `blank_first` a blank line.
    """
    lark, forms = Lark(dialect.markers), []
    with _refusing_complex_schemas():
        if schema is not None:
            forms.append(lark.json(schema, lenient=False))
        if regex is not None:
            forms.append(lark.terminal(whole_match(regex)))
        if choices:
            forms.append(lark.terminal(" | ".join(map(quote, choices))))
        if grammar is not None:
            forms.append(lark.nested(grammar))
        forms = [f"{lark.tag(lead)} {form}" for form in forms]
        if tools:
            forms.append(dialect.calls.grammar(lark, tools, many=many_calls, free=False))
    before = ""
    if after_thought and dialect.reasoning and dialect.reasoning.bridge:
        before = f"({lark.tag(dialect.reasoning.bridge)})?"
    elif after_thought and dialect.reasoning and blank_first:
        before = r"/\n\n?/?"
    return "\n".join([f"start: {before} ({' | '.join(forms)})", *lark.lines])


def free_calls_grammar(
    dialect: Dialect, names: Sequence[str], *, tools: Mapping[str, Signature], many_calls: bool
) -> str:
    """A lazy grammar, which applies once the model begins a call. `names` not in `tools` take any arguments."""
    tools = {name: tools.get(name, Signature(None)) for name in names}
    lark = Lark(dialect.markers)
    with _refusing_complex_schemas():
        calls = dialect.calls.grammar(lark, tools, many=many_calls, free=True)
    return "\n".join([rf'start: ({calls}) "\n"?', *lark.lines])


def patterns_in(schema: Schema) -> set[str]:
    patterns: set[str] = set()

    def note(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("pattern"), str):
            patterns.add(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            patterns.update(part["patternProperties"])
        return part

    map_schemas(schema, note)
    return patterns


def without_patterns(schema: Schema, patterns: Collection[str]) -> Schema:
    """A copy of `schema` that does not enforce any of `patterns`."""

    def drop(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(part.get("pattern"), str) and part["pattern"] in patterns:
            del part["pattern"]
        if isinstance(by_key := part.get("patternProperties"), dict) and any(key in patterns for key in by_key):
            del part["patternProperties"]
            part["additionalProperties"] = True
        return part

    result: Schema = map_schemas(schema, drop)
    return result


@contextlib.contextmanager
def _refusing_complex_schemas() -> Iterator[None]:
    try:
        yield
    except (TooComplex, RecursionError):
        raise RequestError(
            "A schema's references and alternatives are too many or too deep to hold a reply to. Simplify it."
        ) from None
