"""The many fields that say what form an answer must have."""
# ruff: noqa: RUF012  (pydantic copies a field's default)

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from strata.serve.body import Fields, Items, also, decoded, text_as
from strata.serve.errors import Fault, invalid
from strata.serve.wire import Json

Schema = Annotated[Json, text_as(decoded)]
Choices = Annotated[Items[str], Field(min_length=1)]

_ANY_OBJECT = {"type": "object"}


class Wanted(NamedTuple):
    """`value` is None if the request's `field` was left out."""

    field: str
    kind: Literal["schema", "gbnf", "regex", "choices"]  # the field of `GenerationRequest` that takes the value
    value: object


def the_format(given: Iterable[Wanted]) -> Json:
    """The one format that the fields ask for, for a `GenerationRequest`. A schema may refine `json_object`."""
    wanted = [each for each in given if each.value is not None]
    if any(each.kind == "schema" and each.value != _ANY_OBJECT for each in wanted):
        wanted = [each for each in wanted if each.value != _ANY_OBJECT]
    for other in wanted[1:]:
        if (other.kind, other.value) != (wanted[0].kind, wanted[0].value):
            raise invalid(other.field, f"cannot be used with {wanted[0].field}. Keep one of them.")
    return {each.kind: each.value for each in wanted}


class Format(Fields):
    """OpenAI's `response_format` and its flatter relatives."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    given: Json | None = also("schema")
    json_schema: Json = {}
    description: str = ""

    def wanted(self, field: str) -> Wanted:
        schema = self.json_schema.get("schema", self.given)
        if self.type == "text" or (self.type is None and schema is None):
            return Wanted(field, "schema", None)
        if schema is None and self.type == "json_object":
            return Wanted(field, "schema", _ANY_OBJECT)
        if not isinstance(schema, dict):
            raise Fault(400, "The format json_schema has no schema. Give one, as an object.", param="schema")
        return Wanted(field, "schema", schema)

    def notes(self) -> list[str]:
        """A format's description is meant for the model, and a grammar cannot carry it."""
        description = self.json_schema.get("description") or self.description
        return [f"Answer in JSON: {description}"] if description else []


class StructuredOutputs(Fields):
    """vLLM's."""

    given: Schema | None = also("json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: str = ""
    whitespace_pattern: str = ""
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def wanted(self) -> Iterator[Wanted]:
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise invalid(f"structured_outputs.{name}", "is not supported. Say it in the schema or a grammar.")
        yield Wanted("structured_outputs.json", "schema", self.given)
        yield Wanted("structured_outputs.json_object", "schema", _ANY_OBJECT if self.json_object else None)
        yield Wanted("structured_outputs.regex", "regex", self.regex)
        yield Wanted("structured_outputs.choice", "choices", self.choice)
        yield Wanted("structured_outputs.grammar", "gbnf", self.grammar)
