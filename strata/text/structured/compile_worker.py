"""Trial compilation of grammars for `backend`, in a worker process. It must import nothing of Strata.

llguidance recurses as deep as a grammar leads it, and a stack overflow kills the whole process. A grammar that compiles
here, on an eighth of the usual stack, is safe to compile in the server.
"""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

STACK_BYTES = 1 << 20
_WORD_LIST = re.compile(r'(?m)(?:^ +\| "(?:[^"\\\n]|\\.)*+"\n){16,}+')  # as the converter lays out alternatives


def problem(grammar: str, limits: LLParserLimits) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    return messages[0] if failed else ""


def check(grammars: list[str], limits: LLParserLimits) -> tuple[str, str]:
    """JSON of what is wrong with each Lark grammar, or of "" if nothing is."""
    return "done", json.dumps([problem(grammar, limits) for grammar in grammars])


def convert(source: str, limits: LLParserLimits) -> tuple[str, str]:
    """A GBNF or Lark grammar as Lark, or the outcome "invalid" and what is wrong with it."""
    if is_lark_syntax(source):
        return "done", source
    try:
        grammar = gbnf_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        return "invalid", str(error)
    # The parser does work for each alternative of a rule, and the lexer hardly any for those of a terminal. So long
    # lists of words become terminals, and so does a root without recursion.
    lists: list[str] = []

    def named(words: re.Match[str]) -> str:
        lists.append(f"WORD_LIST_{len(lists)}: {words[0].lstrip(' |')}")
        return f"     | WORD_LIST_{len(lists) - 1}\n"

    grammar = _WORD_LIST.sub(named, grammar)
    grammar += "".join(lists)
    regular = re.sub(r"(?m)^start:", "start: WHOLE_REPLY\nWHOLE_REPLY:", grammar)
    return "done", grammar if problem(regular, limits) else regular


def answer(request: bytes) -> tuple[str, str]:
    task, given, limits = json.loads(request)
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(convert if task == "convert" else check, given, LLParserLimits(**limits)).result()
