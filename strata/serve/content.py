"""The parts of a message, in the many forms that clients give them."""

import json
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import ConfigDict, model_validator

from strata.serve.body import Fields, Items, aliased, text_as
from strata.serve.encoding import Json
from strata.serve.request import Attachment, joined

_TEXT_TYPES = {"text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"}
_MEDIA = re.compile(r"(input_)?(image|audio|video|file|document|attachment)(s|_url|_data|_embeds)?|inline_data")
_IMAGE = re.compile(r"(input_)?image(s|_url)?")
_SOURCE_KEYS = ("image_url", "image", "source", "url", "data")  # OpenAI's, transformers', Anthropic's and MCP's
_CONTENT_KEYS = {"image_url", "image", "source", "data", "inline_data", "input_audio", "file", "file_data", "resource"}


def tools_left_out(kinds: Iterable[str]) -> list[str]:
    """A note on the tools that a provider would run itself, such as web_search_20250305."""
    names = dict.fromkeys(re.sub(r"[\d_]+", " ", kind[:64]).strip() for kind in kinds)
    return [f"These tools were asked for, but cannot be used here: {', '.join(names)}."] if names else []


class Block(Fields):
    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str = aliased("text", "refusal", default="")

    def parts(self) -> list[str | Attachment]:
        return [self.text, *self._attachments()]

    def _attachments(self) -> list[Attachment]:
        kinds = self._other_kinds()
        return [Attachment(kind, self._image_source() if _IMAGE.fullmatch(kind) else None) for kind in kinds]

    def _image_source(self) -> str:
        for value in map((self.model_extra or {}).get, _SOURCE_KEYS):
            source = (value.get("url") or value.get("data")) if isinstance(value, dict) else value
            if source and isinstance(source, str):
                return source
        return ""

    def _other_kinds(self) -> list[str]:
        """The kinds of what the part holds beside text."""
        keys = [key for key in self.model_extra or () if key != "cache_control"]
        if media := next((name for name in (self.type, *keys) if _MEDIA.fullmatch(name)), None):
            return [media]
        if "text" in self.model_fields_set:
            return []
        return keys[:1] if self.type in _TEXT_TYPES else [self.type]


def as_blocks(text: str) -> list[Json]:
    return [{"text": text}]


Content = Annotated[Items[Block], text_as(as_blocks)]


def result_blocks(result: object) -> object:
    """A tool's result as parts. Clients also send a lone part, or the tool's own data, which becomes its JSON."""
    if isinstance(result, str):
        return as_blocks(result)
    if isinstance(result, list):
        entries, are_parts = result, all(map(_is_part, result))
    else:
        entries = [result]
        are_parts = isinstance(result, dict) and (str(result.get("type")) in _TEXT_TYPES or _is_media(result))
    if are_parts and not (entries and all(map(_is_record, entries))):
        return entries
    return as_blocks(json.dumps(result, ensure_ascii=False))


def _is_record(entry: Json) -> bool:
    """It names a thing and holds no content, as a file in a listing does. Its `type` is then the tool's own."""
    kind = str(entry.get("type"))
    has_content = entry.keys() & _CONTENT_KEYS or kind in _TEXT_TYPES or ";base64," in str(entry.get("url"))
    return bool(entry.keys() & {"id", "name", "path"}) and not (has_content or kind.startswith("tool_"))


def _is_part(entry: object) -> bool:
    """A `text` beside other keys and no `type` is data, such as a search hit with its address."""
    if not isinstance(entry, dict):
        return False
    return isinstance(entry.get("type"), str) or _is_media(entry) or entry.keys() - {"cache_control"} == {"text"}


def _is_media(part: Json) -> bool:
    """An address in `image_url` beside keys that no part has is data, such as a product with its picture."""
    is_alone = part.keys() - {"type", "text", "detail", "cache_control"} == {"image_url"}
    is_image = is_alone or ";base64," in str(part.get("image_url"))
    return is_image or "inline_data" in part or bool(_MEDIA.fullmatch(str(part.get("type"))))


class BaseMessage(Fields):
    """Moves media beside a message's `content` to its start, and refuses text or calls under a wrong key."""

    @model_validator(mode="before")
    @classmethod
    def _with_all_in_content(cls, given: object) -> object:
        if not isinstance(given, dict) or given.get("type", "message") != "message":
            return given
        known, content = cls.known_keys() | {"id", "status", "type"}, given.get("content") or []
        extra_keys = [key for key in given if given[key] and key not in known]
        media = [key for key in extra_keys if _MEDIA.fullmatch(key)]
        for key in extra_keys:
            if key in ("tool_calls", "function_call"):
                raise ValueError(f"write its calls as this API does, not in {key!r}")
            # The assistant's turn may well be empty, and come back with a client's own notes.
            may_be_text = key in ("parts", "text") or given.get("role") != "assistant"
            if may_be_text and not content and not _MEDIA.fullmatch(key):
                raise ValueError(f"put its words in content, not in {key[:64]!r}")
        parts = as_blocks(content) if isinstance(content, str) else content
        if not media or not isinstance(parts, list):
            return given
        others = {key: value for key, value in given.items() if not _MEDIA.fullmatch(key)}
        listed = {key: given[key] if isinstance(given[key], list) else [given[key]] for key in media}
        return others | {"content": [{"type": key, "data": item} for key in media for item in listed[key]] + parts}


def text_of(blocks: Iterable[Block]) -> str:
    return joined(parts_of(blocks))


def parts_of(blocks: Iterable[Block]) -> list[str | Attachment]:
    return [part for block in blocks for part in block.parts() if part]
