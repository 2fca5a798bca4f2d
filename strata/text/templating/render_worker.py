"""The program that renders chat templates for `strata.text.templating.sandbox`, in a process of its own.

It is run by path and imports nothing of Strata, so it starts quickly and stays small. Its arguments are its limits, in
seconds and MiB. It answers each line of JSON, [template, variables], with one of [outcome, text]:

    "text"      the rendered prompt
    "refused"   why the template does not take these variables
    "broken"    what is wrong with the template itself

It exits when its input ends. When a template runs out of time, SIGALRM ends it without an answer.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Refusal(Exception):
    """The template called `raise_exception`."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def refuse(message: object) -> NoReturn:
    raise Refusal(message)


def to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.cache
def compile_template(source: str) -> Template:
    """Compile in the dialect that chat templates are written for, that of transformers."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    jinja.filters["tojson"] = to_json
    jinja.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja.from_string(source)


def answer(request: bytes, mebibytes: int) -> tuple[str, str]:
    longest = 2**20 + 8 * len(request)  # whatever comes out has to be tokenized, outside these limits
    try:
        source, variables = json.loads(request)
        text = compile_template(source).render(variables)
    except Refusal as error:
        return "refused", str(error)
    except TemplateSyntaxError as error:
        return "broken", f"has a syntax error on line {error.lineno} ({error.message})"
    except (SecurityError, OverflowError, SyntaxError) as error:
        return "broken", f"does what the sandbox forbids ({error})"
    except RecursionError:
        return "broken", "recurses too deeply"
    except MemoryError:
        return "broken", f"needs more than {mebibytes} MiB of memory"
    except Exception as error:  # most often a message without a field that the template takes for granted
        return "refused", str(error)
    return ("text", text) if len(text) <= longest else ("broken", f"writes more than {longest:,} characters")


def main(seconds: float, mebibytes: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none to set
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))
    # The default action needs no GIL, so it also ends a single long operation such as 9 ** 9 ** 9.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply = answer(request, mebibytes)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
