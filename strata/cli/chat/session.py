"""A conversation at a terminal."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Console

from strata import FatalError, RequestError, StrataError, Update
from strata.cli import terminal
from strata.cli.answer import Answerer
from strata.cli.chat import markdown
from strata.cli.chat.conversation import Conversation, Exchange, read_conversation, write_conversation
from strata.cli.chat.editor import LineEditor
from strata.cli.images import ImageReader
from strata.cli.inputs import trimmed
from strata.cli.reply import ReplyReader
from strata.errors import read_errors
from strata.formats.atomic import unwinding_on_signals
from strata.vision.decode import read_image_file

_COMMANDS = {
    "/image FILE": "Add an image to the next message",
    "/undo": "Take back those images, or else the last exchange",
    "/clear": "Start a new conversation",
    "/save FILE": "Save the conversation. Later, /save alone is enough",
    "/load FILE": "Go on with a saved conversation",
    "/help": "Show this list",
    "/exit": "Leave, as Ctrl-D does",
}
_KEYS = {
    "Ctrl-C": "Stop the answer",
    "Alt-Enter": "Start a new line. A paste keeps its lines",
    "Up, Ctrl-R": "Recall or search earlier messages",
    "Tab": "Complete a command or a file's name",
}
# A path such as /etc/hosts is no command, and neither are /think and /no_think, which Qwen3 itself reads.
_COMMAND = re.compile(r"(?P<name>/(?!think\b)[a-z?]+)(?:\s+(?P<argument>.*))?", re.IGNORECASE)


class Chat:
    """`opening` has no exchanges, and /clear returns to it. `images` are files for the first message."""

    def __init__(
        self, answerer: Answerer, opening: Conversation, images: Sequence[bytes], history: Path | None
    ) -> None:
        console = Console()
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            answerer = replace(answerer, display=partial(markdown.rendering, console))
        self._answerer, self._engine = answerer, answerer.engine
        self._editor = LineEditor({usage.split()[0]: "FILE" in usage for usage in _COMMANDS}, history)
        self._image_reader = ImageReader(self._engine)
        self._opening = opening
        self._conversation = self._opening
        self._attached = [*images]
        self._file: Path | None = None  # where the conversation was last saved, or loaded from
        self._in_file = self._opening

    def run(self) -> None:
        """Talk until the input ends."""
        self._image_reader.read(self._attached)
        self._engine.template.encode(self._conversation.messages("Hello"))  # a bad template fails now
        self._engine.load()
        terminal.note("Ctrl-C stops an answer, and Ctrl-D leaves. /help lists the commands.")
        with unwinding_on_signals(), suppress(EOFError):  # so that a `kill` leaves the terminal as it was
            while True:
                try:
                    self._take(self._editor.read())
                except KeyboardInterrupt:
                    pass
                except FatalError:
                    raise
                except StrataError as error:  # such as a full disk. Leaving would lose an unsaved conversation
                    terminal.note(f"error: {error}")

    def _take(self, line: str) -> None:
        if not (command := _COMMAND.fullmatch(line.rstrip())) or "\n" in line.rstrip():
            if line.strip():
                self._ask(trimmed(line))
            return
        match command["name"].lower(), command["argument"]:
            case "/help" | "/?", None:
                for usage, effect in (_COMMANDS | _KEYS).items():
                    terminal.note(f"{usage:14}{effect}")
            case "/exit" | "/quit" | "/bye", None:
                raise EOFError
            case "/undo", None:
                self._undo()
            case "/clear", None:
                self._conversation, self._attached, self._file = self._opening, [], None
                self._note_length()
            case "/image", name:
                self._attach(_path("/image", name))
            case "/save", name:
                self._save(self._file if self._file and not name else _path("/save", name))
            case "/load", name:
                self._load(_path("/load", name))
            case _:
                terminal.note("That is not a command; see /help. To send it, press Up and put a space before it.")

    def _ask(self, question: str) -> None:
        """Add the question with as much of its answer as was written. If none was, add nothing."""
        updates: list[Update] = []
        try:
            with self._editor.holding_input():
                prompt = self._engine.template.encode(self._conversation.messages(question, self._attached))
                earlier = [file for exchange in self._conversation.exchanges for file in exchange.images]
                self._answerer.answer(prompt, self._image_reader.read([*earlier, *self._attached]), updates)
        except RequestError as error:
            terminal.note(f"error: {error}")
            terminal.note("The conversation is as it was. Up recalls your message; /undo and /clear make room.")
        finally:
            if updates:
                self._add_exchange(question, prompt, updates)

    def _add_exchange(self, question: str, prompt: list[int], updates: list[Update]) -> None:
        """The reasoning is kept apart, so that the model does not later take it for something that it said."""
        reply = ReplyReader(self._engine, self._answerer.request, prompt)
        for update in updates:
            reply.take(update)
        if not updates[-1].finish:
            reply.flush()
        exchange = Exchange(question=question, images=self._attached, reasoning=reply.reasoning, answer=reply.content)
        self._conversation = self._conversation.with_exchanges([*self._conversation.exchanges, exchange])
        self._attached = []

    def _undo(self) -> None:
        if self._attached:
            self._attached = []
            terminal.note("The next message has no image.")
        else:
            self._conversation = self._conversation.with_exchanges(self._conversation.exchanges[:-1])
            self._note_length()

    def _attach(self, path: Path) -> None:
        attached = [*self._attached, read_image_file(path)]
        self._image_reader.read(attached)
        self._attached = attached
        terminal.note(f"Images for the next message: {len(attached)}.")

    def _save(self, path: Path) -> None:
        """Only a saved chat is ever replaced, and without a question only if nothing in it would be lost."""
        if not self._conversation.exchanges:
            raise RequestError("The conversation is empty. Ask something first.")
        with read_errors(path, RequestError):
            old = read_conversation(path) if path.exists() else None
        question = f"{terminal.one_line(str(path))} has messages that this chat lacks. Replace it?"
        if old and not self._conversation.contains(old) and not self._editor.confirm(question):
            terminal.note("Nothing was saved.")
            return
        write_conversation(self._conversation, path)
        self._file, self._in_file = path, self._conversation
        terminal.note(f"Saved in {path}.")

    def _load(self, path: Path) -> None:
        with read_errors(path, RequestError):
            loaded = read_conversation(path)
        self._image_reader.read([file for exchange in loaded.exchanges for file in exchange.images])
        is_kept = any(copy.contains(self._conversation) for copy in (self._in_file, loaded))
        if self._conversation.exchanges and not is_kept and not self._editor.confirm("Drop this unsaved conversation?"):
            return
        if loaded.system != self._conversation.system:
            terminal.note(f"The system message is now {'the saved one' if loaded.system else 'none, as in the file'}.")
        self._conversation, self._file, self._in_file = loaded, path, loaded
        for exchange in loaded.exchanges[-1:]:
            terminal.note(f"> {exchange.question}")
            with self._answerer.display() as show:
                show(exchange.answer)
        self._note_length()

    def _note_length(self) -> None:
        terminal.note(f"Exchanges in the conversation: {len(self._conversation.exchanges)}.")


def _path(command: str, name: str | None) -> Path:
    """A name may have plain spaces, or the quotes and backslashes that a terminal adds to a dropped file's."""
    if not name or "\0" in name:
        raise RequestError(f"{command} needs a file. Write its name after the command.")
    with suppress(ValueError):  # a lone apostrophe
        if len(words := shlex.split(name)) == 1 and (name[0] in "'\"" or "\\" in name):
            name = words[0]
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
