"""A conversation at a terminal."""

from collections.abc import Sequence
from contextlib import suppress

from strata import RequestError, Update
from strata.cli import terminal
from strata.cli.answer import Answerer
from strata.text.template import Message

_HELP = "Ctrl-C stops an answer, /undo takes back the last exchange, /clear starts afresh, and Ctrl-D leaves."


def chat(answerer: Answerer, opening: Sequence[Message]) -> None:
    """Talk until the input ends. `opening` begins the conversation, and every fresh one."""
    answerer.engine.template.encode([*opening, {"role": "user", "content": "Hello"}])  # a bad template fails now
    answerer.engine.load()
    _enable_line_editing()
    terminal.note(_HELP)
    turns: list[Message] = []
    while True:
        try:
            match input("\n> ").strip():
                case "":
                    pass
                case "/help" | "/?":
                    terminal.note(_HELP)
                case "/exit" | "/quit":
                    return
                case "/undo" | "/clear" as command:
                    del turns[-2 if command == "/undo" else 0 :]
                    terminal.note(f"Exchanges in the conversation: {len(turns) // 2}.")
                case text:
                    _exchange(answerer, opening, turns, {"role": "user", "content": text})
        except KeyboardInterrupt:
            pass
        except EOFError:
            terminal.write("\n")
            return
        except RequestError as error:
            terminal.note(f"error: {error}")
            terminal.note("The conversation is as it was. Up recalls your message; /undo and /clear make room.")


def _exchange(answerer: Answerer, opening: Sequence[Message], turns: list[Message], question: Message) -> None:
    """Add the question to `turns` with as much of its answer as was written, or leave them alone if none was."""
    updates: list[Update] = []
    try:
        answerer.answer(answerer.engine.template.encode([*opening, *turns, question]), updates)
    finally:
        if updates:
            turns += [question, {"role": "assistant", "content": "".join(update.text for update in updates)}]


def _enable_line_editing() -> None:
    """Give `input` arrow keys and history, and let a paste of several lines be one message."""
    with suppress(ImportError):
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")
