"""Tools as OpenAI's chat completions and responses declare them."""

import json
from typing import Literal

from pydantic_core import from_json

from strata.serve.body import Fields
from strata.serve.encoding import Json
from strata.serve.request import Tool, ToolGrammar

NO_PARAMETERS = {"type": "object", "properties": {}}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Grammar(Fields):
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class InputFormat(Grammar):
    """Chat completions nest the grammar, and responses don't."""

    grammar: Grammar | None = None


class Definition(Fields):
    """A function, or a custom tool, which takes free text."""

    name: str
    description: str = ""
    parameters: Json = NO_PARAMETERS
    strict: bool = False
    output_schema: Json = {}
    format: InputFormat = InputFormat()

    def function_tool(self) -> Tool:
        returns = self.output_schema and f"It returns JSON of this schema: {json.dumps(self.output_schema)}"
        description = "\n\n".join(filter(None, [self.description, returns or ""]))
        return Tool(name=self.name, description=description, parameters=self.parameters, strict=self.strict)

    def custom_tool(self) -> Tool:
        given = self.format.grammar or self.format
        if not given.definition:
            return Tool(name=self.name, description=self.description, parameters=_FREE_TEXT)
        return Tool(
            name=self.name,
            description=f"{self.description}\n\nThe input follows this grammar:\n{given.definition}",
            parameters=_FREE_TEXT,
            grammar=ToolGrammar(syntax=given.syntax, definition=given.definition),
        )


def free_text(arguments: str) -> str:
    """A custom tool's input, from the arguments of its call."""
    text = from_json(arguments or "{}").get("input")
    return text if isinstance(text, str) else arguments
