"""Images on their way through a chat template.

While a conversation is checked and rewritten, each image is one reserved character in its message's text. So whatever
moves or joins texts carries the images along. They become parts again just before the template sees them.
"""

from collections.abc import Iterator
from typing import Any, Protocol

Json = dict[str, Any]


class ImageMarkup(Protocol):
    """How a model that sees has an image written in its prompt."""

    @property
    def placeholder(self) -> int:
        """The token that holds the image's place."""

    @property
    def marker(self) -> str:
        """That token's text, with any markers that go around it."""


def with_images_inline(message: Any, character: str) -> Any:
    """A message whose parts are images and text, as one text. Any other message is returned as it is."""
    content = message.get("content") if isinstance(message, dict) else None
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return message
    texts = [character if part.get("type") == "image" else part.get("text") for part in content]
    if character not in texts or not all(isinstance(text, str) for text in texts):
        return message
    return message | {"content": "".join(texts)}


def with_images_as_parts(message: Json, character: str) -> Json:
    text = message.get("content")
    if not (character and isinstance(text, str) and character in text):
        return message
    return message | {"content": list(_parts(text, character))}


def with_text_as_part(message: Json) -> Json:
    text = message.get("content")
    return message | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else message


def _parts(text: str, character: str) -> Iterator[Json]:
    for index, piece in enumerate(text.split(character)):
        if index:
            yield {"type": "image"}
        if piece:
            yield {"type": "text", "text": piece}
