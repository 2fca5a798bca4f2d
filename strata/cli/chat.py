"""A conversation at a terminal."""

import re
from collections.abc import Sequence
from contextlib import suppress

from strata import RequestError, Update
from strata.cli import terminal
from strata.cli.answer import Answerer
from strata.cli.inputs import trimmed
from strata.cli.reply import ReplyReader
from strata.text.template import Message

_HELP = "Ctrl-C stops an answer, /undo takes back the last exchange, /clear starts afresh, and Ctrl-D leaves."
# A path such as /etc/hosts is no command, and neither are /think and /no_think, which Qwen3 itself reads.
_COMMAND = re.compile(r"/(?!think\b)[a-z?]+(?=\s|$)", re.IGNORECASE)


def chat(answerer: Answerer, opening: Sequence[Message]) -> None:
    """Talk until the input ends. The messages of `opening` come first, also after /clear."""
    answerer.engine.template.encode([*opening, {"role": "user", "content": "Hello"}])  # a bad template fails now
    answerer.engine.load()
    _enable_line_editing()
    terminal.note(_HELP)
    turns: list[Message] = []
    while True:
        try:
            line = input("\n> ")
            match line.strip().lower():
                case "":
                    pass
                case "/help" | "/?":
                    terminal.note(_HELP)
                case "/exit" | "/quit" | "/bye":
                    return
                case "/undo" | "/clear" as command:
                    del turns[-2 if command == "/undo" else 0 :]
                    terminal.note(f"Exchanges in the conversation: {len(turns) // 2}.")
                case _ if _COMMAND.match(line) and "\n" not in line:
                    terminal.note("That is not a command. To send it as a message, press Up and put a space before it.")
                    terminal.note(_HELP)
                case _:
                    _ask(answerer, opening, turns, {"role": "user", "content": trimmed(line)})
        except KeyboardInterrupt:
            pass
        except EOFError:
            terminal.write("\n")
            return
        except RequestError as error:
            terminal.note(f"error: {error}")
            terminal.note("The conversation is as it was. Up recalls your message; /undo and /clear make room.")


def _ask(answerer: Answerer, opening: Sequence[Message], turns: list[Message], question: Message) -> None:
    """Add the question to `turns`, with as much of its answer as was written. If none was, add nothing."""
    updates: list[Update] = []
    prompt = answerer.engine.template.encode([*opening, *turns, question])
    try:
        answerer.answer(prompt, updates)
    finally:
        if updates:
            turns += [question, _as_message(answerer, prompt, updates)]


def _as_message(answerer: Answerer, prompt: list[int], updates: list[Update]) -> Message:
    """An answer with its reasoning apart, so that the model does not later take it for something that it said."""
    reply = ReplyReader(answerer.engine, answerer.request, prompt)
    for update in updates:
        reply.take(update)
    if not updates[-1].finish:
        reply.flush()
    reasoning = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    return {"role": "assistant", "content": reply.content} | reasoning


def _enable_line_editing() -> None:
    """Give `input` arrow keys and history, and let a paste of several lines be one message."""
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
