"""Conversations to prompts, through the chat template in the model's file."""

import contextlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

from strata.errors import ModelError, RequestError
from strata.formats.metadata import Metadata
from strata.text.dialect import Dialect
from strata.text.templating.coverage import with_needed_rewrites
from strata.text.templating.images import ImageMarkup, with_images_inline, with_text_as_part
from strata.text.templating.sandbox import WITHOUT_TEMPLATE, Sandbox
from strata.text.tokenizer import Tokenizer, named_id

Message = Mapping[str, Any]

_KEY = "tokenizer.chat_template"
_TOKEN_VARIABLES = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_MAX_DEPTH = 100
# Escape characters: ideographs and Hangul, the rarest first. Trimming, changing case and repr all leave them alone.
_STAND_INS = (range(0x20000, 0x2A6D7), range(0x3400, 0x4DB6), range(0xAC00, 0xD7A4), range(0x4E00, 0x9FA6))
# Reasoning that was left in a turn's text. Where the prompt opened it, only its end shows, at the start of a line.
_PAST_REASONING = re.compile(
    r"\s*<think>.*?</think>|\s*<\|channel>thought.*?<channel\|>|(?:(?!```|</think>).)*+(?<![^\n])</think>", re.DOTALL
)
_CUTTING_BRACKET = re.compile(r"<(?=/think>|\|channel>|channel\|>)")  # of the markers at which templates cut it out


class ChatTemplate:
    """Renders conversations as transformers does. Safe to share between threads.

    Messages and variables (`tools`, `enable_thinking`, ...) are JSON-like data. What the template would refuse or
    leave out is rewritten in a form that it takes. A conversation that has no such form raises RequestError, and a
    missing, broken or hostile template raises ModelError.

    With `images`, a message's content may have the part `{"type": "image"}`, which becomes one placeholder token.
    """

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, images: ImageMarkup | None = None) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._images = images
        self._sandbox = Sandbox(metadata.source)
        self._defaults: dict[str, object] = {"tools": None, "documents": None}
        for variable, name in _TOKEN_VARIABLES.items():
            if (token_id := named_id(metadata, name, tokenizer.size)) is not None:
                self._defaults[variable] = tokenizer.decode([token_id])

    def replaced(self, source: str, origin: str) -> "ChatTemplate":
        """The same model with another template. Errors say that it is in `origin`."""
        others = {key: value for key, value in self._metadata.items() if not key.startswith(_KEY)}
        return ChatTemplate(Metadata(others | {_KEY: source}, origin), self._tokenizer, self._images)

    @property
    def source(self) -> str:
        """The template for conversations with tools, which is usually the only one. Empty if there is none."""
        return self._metadata.string(f"{_KEY}.tool_use", self._metadata.string(_KEY, ""))

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """The prompt as text, for people to read. It cannot tell markers from users' text, so run `encode`'s ids."""
        given = {**variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        inputs, escaper = self._prepare(given)
        return self._render(inputs, escaper.image)

    def encode(self, messages: Sequence[Message], *, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """The prompt's ids. Only the template writes markers: whatever messages and variables spell is text."""
        given = {**variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        inputs, escaper = self._prepare(given)
        escaped = _as_json(inputs, escaper.escape)
        parts = self._tokenizer.split(self._render(escaped, escaper.image))
        readable = inputs | {"messages": [escaper.escape_quoted_think(message) for message in inputs["messages"]]}
        if readable != escaped:
            # A template may read its input, as Qwen3's does to drop past reasoning. Let it, if that adds no marker.
            with contextlib.suppress(RequestError):
                plain = self._tokenizer.split(self._render(readable, escaper.image))
                if plain[1::2] == parts[1::2]:
                    parts = plain
        return self._tokenizer.with_bos(self._tokenizer.encode_parts([*map(escaper.unescape, parts)]))

    def _prepare(self, given: Message) -> tuple[dict[str, Any], "_MarkerEscaper"]:
        inputs = _as_json(given)
        escaper = _MarkerEscaper(self._tokenizer, taken=repr(inputs) + self.source + self._metadata.string(_KEY, ""))
        image, placeholder = "", ""
        if self._images and isinstance(inputs["messages"], list):
            image, placeholder = escaper.image, self._tokenizer.decode([self._images.placeholder])
            inputs["messages"] = [with_images_inline(message, image) for message in inputs["messages"]]

        def render(copy: dict[str, Any]) -> str:
            return self._render(_as_json(copy, escaper.escape), escaper.image)

        return with_needed_rewrites(inputs, render, self._dialect, image, placeholder), escaper

    @cached_property
    def _dialect(self) -> Dialect:
        return Dialect.of(self.source, self._tokenizer)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """Some templates for images drop a content that is a plain string."""

        def writes(message: dict[str, Any]) -> bool:
            try:
                return "zqqz" in self._run({"messages": [message], "add_generation_prompt": True})
            except RequestError:
                return False

        plain = {"role": "user", "content": "zqqz"}
        return "image" in self.source and not writes(plain) and writes(with_text_as_part(plain))

    def _render(self, inputs: dict[str, Any], image: str) -> str:
        """An `image` character that is still in a text, because the template takes no part there, becomes markers."""
        if self._takes_only_parts:
            inputs = inputs | {"messages": [*map(with_text_as_part, inputs["messages"])]}
        text = self._run(inputs)
        return text.replace(image, self._images.marker) if self._images else text

    def _run(self, inputs: dict[str, object]) -> str:
        template = self.source if inputs.get("tools") else self._metadata.string(_KEY, "")
        if not template:
            raise ModelError(f"{self._metadata.source} has no chat template. {WITHOUT_TEMPLATE}")
        variables = self._defaults | inputs
        if "functools[" in template:  # FireFunction's template expects the tools as text, and the date
            functions = json.dumps(inputs.get("tools") or [], ensure_ascii=False, indent=2)
            variables = {"functions": functions, "datetime": time.strftime("%b %d %Y")} | variables
        return self._dialect.calls.prompt(partial(self._sandbox.render, template), variables)


class _MarkerEscaper:
    """Escapes users' text reversibly, so that no marker can begin in it.

    It swaps the first character of each marker for a stand-in. It swaps every lone `<` and `[` too, since a template
    that joins or edits strings could otherwise assemble a marker from harmless halves.

    `image` is one more character that no text has, to stand for an image.
    """

    def __init__(self, tokenizer: Tokenizer, taken: str) -> None:
        initials = sorted({marker[0] for marker in tokenizer.markers})
        used = set(taken).union(*tokenizer.markers)
        free = (char for char in map(chr, chain(*_STAND_INS)) if char not in used)
        self._tokenizer = tokenizer
        self._stand_ins = dict(zip(initials, free, strict=False))
        self.image = next(free, "")
        if not self.image:
            raise RequestError("The conversation has nearly every Chinese and Korean character. Leave a few out.")

    def escape(self, text: str) -> str:
        for bracket in self._stand_ins.keys() & "<[":
            text = text.replace(bracket, self._stand_ins[bracket])
        while len(parts := self._tokenizer.split(text)) > 1:  # again, as one marker may hide another that overlaps it
            parts[1::2] = [self._stand_ins[marker[0]] + marker[1:] for marker in parts[1::2]]
            text = "".join(parts)
        return text

    def escape_quoted_think(self, message: Message) -> Message:
        """Templates drop the assistant's text before a `</think>` or after a `<|channel>`, even if it only quotes."""
        text = message.get("content")
        if message.get("role") != "assistant" or not isinstance(text, str) or "<" not in self._stand_ins:
            return message
        reasoning = _PAST_REASONING.match(text)
        end = reasoning.end() if reasoning else 0
        return {**message, "content": text[:end] + _CUTTING_BRACKET.sub(self._stand_ins["<"], text[end:])}

    def unescape(self, text: str) -> str:
        for initial, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, initial)
        return text


def _as_json(value: object, rewrite: Callable[[str], str] = str, depth: int = 0) -> Any:
    """`value` as plain dicts, lists and scalars, with `rewrite` applied to every string, keys included."""
    if depth > _MAX_DEPTH:
        raise RequestError(f"The conversation is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
    match value:
        case str():
            return rewrite(value)
        case None | int() | float():
            return value
        case Mapping():
            return {rewrite(str(key)): _as_json(item, rewrite, depth + 1) for key, item in value.items()}
        case [*items]:
            return [_as_json(item, rewrite, depth + 1) for item in items]
        case _:
            raise RequestError(
                f"The conversation holds a value of type {type(value).__name__}. "
                "Use only strings, numbers, booleans, None, lists and mappings."
            )
