"""Renders chat templates for `sandbox`, in a worker process. It must import nothing of Strata."""

import functools
import json
import resource
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class Environment(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's rule for a namespace, without its slow tests for other types.

        Gemma 4's template reads one for each pair of messages, and those tests would take most of its time.
        """
        return not attr.startswith("_") if type(obj) is Namespace else super().is_safe_attribute(obj, attr, value)


def refuse(message: object) -> NoReturn:
    raise ValueError(message)


def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.cache
def compile_template(source: str) -> Template:
    """Compile in the dialect that chat templates are written for, that of transformers."""
    jinja = Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag])
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def answer(request: bytes) -> tuple[str, str]:
    """The outcome is "text" with the prompt, "refused" for a bad conversation, or "broken" for a bad template."""
    longest = 2**20 + 8 * len(request)  # whatever comes out has to be tokenized, outside these limits
    try:
        source, variables = json.loads(request)
        text = compile_template(source).render(variables)
    except TemplateSyntaxError as error:
        return "broken", f"has a syntax error on line {error.lineno} ({error.message})"
    except (SecurityError, OverflowError, SyntaxError) as error:
        return "broken", f"does what the sandbox forbids ({error})"
    except RecursionError:
        return "broken", "recurses too deeply"
    except MemoryError:
        return "broken", f"needs more than {resource.getrlimit(resource.RLIMIT_AS)[0] >> 20} MiB of memory"
    except Exception as error:  # `raise_exception`, or a message without a field that the template takes for granted
        return "refused", str(error)
    return ("text", text) if len(text) <= longest else ("broken", f"writes more than {longest:,} characters")
