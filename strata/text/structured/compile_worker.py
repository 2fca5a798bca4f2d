"""The program that compiles each grammar before `strata.text.structured.backend` does, in a process of its own.

llguidance recurses as deep as a grammar leads it, and a stack that overflows takes the whole process. So what does not
end this one, on an eighth of the usual stack, can be compiled there. This one can also be killed at any time.

It is run by path and imports nothing of Strata. Its arguments are its limits, in seconds and MiB. It answers each line
of JSON, [task, input, llguidance's limits], with one of [outcome, text]:

    "check"    grammars in Lark; the text is JSON of what is wrong with each, or ""
    "convert"  a grammar in GBNF or Lark; the text is Lark, or with the outcome "invalid" what is wrong with it

When a task runs out of time, SIGALRM ends the program without an answer.
"""

import contextlib
import json
import re
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

STACK_BYTES = 1 << 20
_WORD_LIST = re.compile(r'(?m)(?:^ +\| "(?:[^"\\\n]|\\.)*+"\n){16,}+')  # as the converter lays out alternatives


def problem(grammar: str, limits: LLParserLimits) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    return messages[0] if failed else ""


def convert(source: str, limits: LLParserLimits) -> tuple[str, str]:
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


def serve(seconds: float) -> None:
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        task, given, options = json.loads(line)
        limits = LLParserLimits(**options)
        if task == "convert":
            reply = convert(given, limits)
        else:
            reply = "done", json.dumps([problem(grammar, limits) for grammar in given])
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(reply), flush=True)


def main(seconds: float, mebibytes: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or the system has none to set
        resource.setrlimit(resource.RLIMIT_AS, (mebibytes << 20, mebibytes << 20))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve, args=[seconds]).start()


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))
