"""The many fields that say what form an answer must have."""
# ruff: noqa: RUF012  (pydantic copies a field's default)

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from strata.serve.body import Fields, Items, aliased, decoded, text_as
from strata.serve.encoding import Json
from strata.serve.errors import ApiError, invalid

Schema = Annotated[Json, text_as(decoded)]
Choices = Annotated[Items[str], Field(min_length=1)]

_ANY_OBJECT = {"type": "object"}


class FormatField(NamedTuple):
    """What one `field` of a body asks for. `value` is None if it was left out."""

    field: str
    kind: Literal["schema", "gbnf", "regex", "choices"]  # the field of `GenerationRequest` that takes the value
    value: object


def single_format(given: Iterable[FormatField]) -> Json:
    """The one format that the fields ask for, for a `GenerationRequest`. A schema may refine `json_object`."""
    present = [each for each in given if each.value is not None]
    if any(each.kind == "schema" and each.value != _ANY_OBJECT for each in present):
        present = [each for each in present if each.value != _ANY_OBJECT]
    for other in present[1:]:
        if (other.kind, other.value) != (present[0].kind, present[0].value):
            raise invalid(other.field, f"cannot be used with {present[0].field}. Keep one of them.")
    return {each.kind: each.value for each in present}


class Format(Fields):
    """OpenAI's `response_format`, and the like fields of other APIs, which hold `schema` directly."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    given: Json | None = aliased("schema")
    json_schema: Json = {}
    description: str = ""

    def requested(self, field: str) -> FormatField:
        schema = self.json_schema.get("schema", self.given)
        if self.type == "text" or (self.type is None and schema is None):
            return FormatField(field, "schema", None)
        if schema is None and self.type == "json_object":
            return FormatField(field, "schema", _ANY_OBJECT)
        if not isinstance(schema, dict):
            raise ApiError(400, "The format json_schema has no schema. Give one, as an object.", param="schema")
        return FormatField(field, "schema", schema)

    def notes(self) -> list[str]:
        """A format's description is meant for the model, and a grammar cannot carry it."""
        description = self.json_schema.get("description") or self.description
        return [f"Answer in JSON: {description}"] if description else []


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs`."""

    given: Schema | None = aliased("json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    structural_tag: str = ""
    whitespace_pattern: str = ""
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False

    def requested(self) -> Iterator[FormatField]:
        for name in ("structural_tag", "whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise invalid(f"structured_outputs.{name}", "is not supported. Say it in the schema or a grammar.")
        yield FormatField("structured_outputs.json", "schema", self.given)
        yield FormatField("structured_outputs.json_object", "schema", _ANY_OBJECT if self.json_object else None)
        yield FormatField("structured_outputs.regex", "regex", self.regex)
        yield FormatField("structured_outputs.choice", "choices", self.choice)
        yield FormatField("structured_outputs.grammar", "gbnf", self.grammar)
