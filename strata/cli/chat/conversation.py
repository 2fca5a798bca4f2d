"""A conversation, and the file that `/save` makes of it. Every later release must open what this one writes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from strata.errors import RequestError, one_line, write_errors
from strata.formats.atomic import rewriting
from strata.text.files import MOST_BYTES, read_text
from strata.text.template import Message

FORMAT: Final = "strata-chat"
VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, ser_json_bytes="base64", val_json_bytes="base64")


class Exchange(_Record):
    """`images` are the bytes of their files, so that a saved conversation needs no other file."""

    model_config = ConfigDict(extra="forbid")  # or a key that was mistyped in an editor would be dropped

    question: str
    images: list[bytes] = []
    reasoning: str = ""
    answer: str


class Conversation(_Record):
    system: str | None = None
    exchanges: list[Exchange] = []

    def messages(self, question: str, images: Sequence[bytes] = ()) -> list[Message]:
        """For the chat template, ending with a new question."""
        messages: list[Message] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for exchange in self.exchanges:
            reasoning = {"reasoning_content": exchange.reasoning} if exchange.reasoning else {}
            messages.append(_user_message(exchange.question, exchange.images))
            messages.append({"role": "assistant", "content": exchange.answer} | reasoning)
        return [*messages, _user_message(question, images)]

    def with_exchanges(self, exchanges: Sequence[Exchange]) -> "Conversation":
        return Conversation(system=self.system, exchanges=[*exchanges])

    def contains(self, other: "Conversation") -> bool:
        """Whether this one is `other`, or goes on from it."""
        return self.system == other.system and self.exchanges[: len(other.exchanges)] == other.exchanges


class _Header(_Record):
    format: Literal["strata-chat"]
    version: Annotated[int, Field(ge=1)]


class _File(Conversation, _Header):
    model_config = ConfigDict(extra="forbid")


def read_conversation(path: Path) -> Conversation:
    if path.exists() and not path.is_file():  # reading a pipe or a terminal would wait for ever
        raise RequestError(f"{path} is not a file. Give the name of a file.")
    if f'"{FORMAT}"' not in (text := read_text(path)):
        raise RequestError(f"{path} is not a chat that /save wrote. Give another name.")
    try:
        if (version := _Header.model_validate_json(text).version) > VERSION:
            raise RequestError(
                f"{path} is a chat of version {version}, and this release reads up to {VERSION}. Upgrade Strata."
            )
        file = _File.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        problem = one_line(f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": "))
        raise RequestError(f"{path} is damaged ({problem}). Mend it, or give another name.") from None
    return Conversation(system=file.system, exchanges=file.exchanges)


def write_conversation(conversation: Conversation, path: Path) -> None:
    """The file is replaced whole or left as it was. A link to it and its permissions stay."""
    file = _File(format=FORMAT, version=VERSION, system=conversation.system, exchanges=conversation.exchanges)
    data = file.model_dump_json(indent=1, exclude_defaults=True).encode() + b"\n"
    if len(data) > MOST_BYTES:
        raise RequestError(f"A saved chat holds up to {MOST_BYTES >> 20} MiB. Take back some images with /undo.")
    with write_errors(path, RequestError), rewriting(path) as scratch:
        scratch.write_bytes(data)


def _user_message(text: str, images: Sequence[bytes]) -> Message:
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}
