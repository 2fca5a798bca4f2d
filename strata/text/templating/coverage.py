"""Makes sure that a chat template writes every part of a conversation.

Templates silently drop what they don't support: a role, the text beside a call, the tools. So a copy of the
conversation is rendered first, with a short tag in place of each part, and the tags are looked for in the result.
"""

import json
import re
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any

from strata.errors import RequestError
from strata.text.dialect import Dialect
from strata.text.templating.rewrites import Json, Rewrite, apply_rewrites, function_of

_TAG = re.compile(r"zq(\d+)qz", re.IGNORECASE)
# Some templates show a result only after a native call, or a call only before a native result, so undo both at once.
_UNDO_ORDER: list[set[Rewrite]] = [
    {Rewrite.TOOLS_AS_TEXT},
    {Rewrite.CALLS_AS_TEXT, Rewrite.RESULTS_AS_TEXT},
    *({rewrite} for rewrite in Rewrite),
]


def with_needed_rewrites(
    inputs: Json, render: Callable[[Json], str], dialect: Dialect, image: str, placeholder: str
) -> Json:
    """`inputs` with the fewest rewrites that make `render` write all of them. Raises RequestError if none do.

    The character `image` stands for an image in the messages' texts, and must come out as a `placeholder`. Both are
    empty for a model that does not see.
    """
    tags = _Tags(image, placeholder)
    tagged = tags.inputs(inputs)
    rewritten = partial(apply_rewrites, dialect=dialect, image=image)

    def find_error(candidate: Json) -> RequestError | None:
        try:
            return tags.check(render(candidate))
        except RequestError as refusal:
            return refusal

    if find_error(rewritten(tagged, ())) is None:
        return rewritten(inputs, ())
    # All rewrites together leave only text, in turns of the user's and the assistant's. Undo those that aren't needed.
    needed = set(Rewrite)
    best = rewritten(tagged, needed)
    if (error := find_error(best)) is not None:
        raise error
    for undone in _UNDO_ORDER:
        if undone <= needed:
            candidate = rewritten(tagged, needed - undone)
            if candidate == best or find_error(candidate) is None:
                best, needed = candidate, needed - undone
    return rewritten(inputs, needed)


class _Tags:
    """Puts tags in place of a conversation's parts, and remembers what each stands for."""

    def __init__(self, image: str, placeholder: str) -> None:
        self._image = image
        self._placeholder = placeholder
        self._after_images: list[str] = []  # the number of the tag that follows each image
        self._parts: list[tuple[str, object]] = []
        self._names: dict[str, object] = {}

    def inputs(self, inputs: Json) -> Json:
        tagged = {"messages": [self._message(*entry) for entry in _entries("messages", inputs["messages"])]}
        if tools := inputs.get("tools"):
            tagged["tools"] = [self._tool(*entry) for entry in _entries("tools", tools)]
        if documents := inputs.get("documents"):
            tagged["documents"] = [self._document(*entry) for entry in _entries("documents", documents)]
        return inputs | tagged

    def check(self, prompt: str) -> RequestError | None:
        written = _TAG.findall(prompt)
        found = set(written)
        for number, (place, value) in enumerate(self._parts):
            if str(number) not in found:
                return RequestError(
                    f"The model's chat template leaves out {place}, {reprlib.repr(value)}. "
                    "Put it in the text of a user's message, or use a model whose template takes it."
                )
        if self._after_images and not self._has_images_in_order(prompt, written):
            return RequestError(
                "The model's chat template repeats the conversation's images, or changes their order. "
                "Put them all in one message of the user's, or use another template."
            )
        return None

    def _has_images_in_order(self, prompt: str, written: list[str]) -> bool:
        """The engine gives the n-th image to the n-th placeholder."""
        expected = set(self._after_images)
        in_order = [number for number in written if number in expected] == self._after_images
        return in_order and prompt.count(self._placeholder) == len(expected)

    def _text(self, place: str, text: str) -> object:
        """An image stays where it is, and gets a tag after it."""
        if not (self._image and self._image in text):
            return self._tag(place, text)
        first, *others = text.split(self._image)
        pieces = [str(self._tag(place, first))]
        for other in others:
            self._after_images.append(str(len(self._parts)))
            pieces.append(f"{self._tag(place, 'an image')}{self._tag(place, other)}")
        return self._image.join(pieces)

    def _tag(self, place: str, value: object) -> object:
        """Blank text is not tagged, since templates often treat it specially."""
        if not isinstance(value, str) or not value.strip():
            return value
        self._parts.append((place, value))
        return f"zq{len(self._parts) - 1}qz"

    def _message(self, place: str, message: Json) -> Json:
        tagged = dict(message)
        if isinstance(content := message.get("content"), str):
            tagged["content"] = self._text(f"{place}.content", content)
        elif isinstance(content, list) and message.get("role") != "tool":  # a tool's list may be any data
            tagged["content"] = [self._part(*entry) for entry in _entries(f"{place}.content", content)]
        elif content:
            tag = self._tag(f"{place}.content", json.dumps(content, ensure_ascii=False))
            tagged["content"] = [{"type": "text", "text": tag}] if isinstance(content, list) else {"value": tag}
        if isinstance(name := message.get("name"), str) and message.get("role") != "tool":
            key = f"{message.get('role')} {name}"  # a speaker has one tag, however often it speaks
            if key not in self._names:
                self._names[key] = self._tag(f"{place}.name", name)
            tagged["name"] = self._names[key]
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._call(*entry) for entry in _entries(f"{place}.tool_calls", calls)]
        return tagged

    def _part(self, place: str, part: Json) -> Json:
        if not isinstance(part.get("text"), str) and not (self._image and part.get("type") == "image"):
            takes = 'text and {"type": "image"}' if self._image else "text"
            raise RequestError(f"{place} is {reprlib.repr(part)}, and the model reads only {takes}. Leave it out.")
        return part | {"text": self._tag(place, part.get("text"))}

    def _call(self, place: str, call: Json) -> Json:
        function = function_of(call)
        name = self._tag(place, function.get("name"))
        if not (given := function.get("arguments")):
            return _with_function(call, name=name)
        arguments = {"value": self._tag(f"the arguments of {place}", str(given))}
        return _with_function(call, name=name, arguments=json.dumps(arguments) if isinstance(given, str) else arguments)

    def _tool(self, place: str, tool: Json) -> Json:
        function = function_of(tool)
        keys = {key: self._tag(f"{place}.{key}", function[key]) for key in ("name", "description") if key in function}
        return _with_function(tool, **keys)

    def _document(self, place: str, document: Json) -> Json:
        """Tag a document's longest value, since templates differ in the key for its text."""
        key = max(document, key=lambda key: len(str(document[key])), default=None)
        return document if key is None else document | {key: self._tag(place, document[key])}


def _with_function(entry: Json, **keys: object) -> Json:
    function = function_of(entry)
    return entry | keys if function is entry else entry | {"function": function | keys}


def _entries(place: str, entries: Any) -> list[tuple[str, Json]]:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise RequestError(f"{place} is {reprlib.repr(entries)}; give a list of objects.")
    return [(f"{place}[{index}]", entry) for index, entry in enumerate(entries)]
