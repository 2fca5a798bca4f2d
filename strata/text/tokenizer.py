"""Text to token ids and back, from a model file's own vocabulary."""

import re
from collections.abc import Iterable, Sequence

from strata.errors import ModelError, RequestError
from strata.formats.markers import roles_of
from strata.formats.metadata import Metadata
from strata.text.bpe import Gemma4, SentencePiece, build_bpe, is_plain_text

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # GGUF's token types
_ADDED = (_UNKNOWN, _CONTROL, _USER_DEFINED)

# The roles whose tokens end a reply. The last three would begin another file, in a model that fills in code.
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Tokenizer:
    """A model's vocabulary. Immutable, and safe to share between threads.

    Beside ordinary text it has *markers*, the special tokens that give a prompt its structure. *Control* markers
    (`<|im_end|>`) are hidden in a reply, and *markup* markers (`<think>`) are shown.
    """

    def __init__(self, metadata: Metadata) -> None:
        tokens = metadata.strings("tokenizer.ggml.tokens")
        types = metadata.integers("tokenizer.ggml.token_type", [_NORMAL] * len(tokens))
        if not tokens or len(types) != len(tokens):
            raise ModelError(
                f"{metadata.source} has {len(tokens)} tokens and {len(types)} token types. "
                "Download or convert it again."
            )
        self.size = len(tokens)
        self.bos_id, self.eos_id = named_id(metadata, "bos", self.size), named_id(metadata, "eos", self.size)
        self.suppressed_ids = self._listed_ids(metadata, "suppress_tokens")
        self._strips_left = self._listed_ids(metadata, "lstrip_token_ids")
        self._strips_right = self._listed_ids(metadata, "rstrip_token_ids")

        ordinary: dict[str, int] = {}
        self.markers: dict[str, int] = {}
        for token_id, (token, kind) in enumerate(zip(tokens, types, strict=True)):
            if kind in _ADDED and not is_plain_text(metadata, token):
                self.markers.setdefault(token, token_id)
            elif kind != _UNUSED:
                ordinary.setdefault(token, token_id)

        roles = roles_of(self.markers)
        shown = {self.markers[marker] for marker in roles.shown}
        ends = [named_id(metadata, role, self.size) for role in _ENDING_ROLES]
        ends += self._listed_ids(metadata, "eos_token_ids")
        stops = metadata.strings("tokenizer.stop_strings", [])
        ends += map(self.markers.get, [*roles.stops, *stops])
        self.stop_strings = tuple(stop for stop in stops if stop not in self.markers)
        self.stop_ids = frozenset(token_id for token_id in ends if token_id is not None) - shown
        hidden = (token for token in self.markers.values() if types[token] != _USER_DEFINED or token in ends)
        self.control_ids = frozenset(hidden) - shown
        self._tokens, self._types = tokens, types
        added = {token: token_id for token, token_id in ordinary.items() if token and types[token_id] in _ADDED}
        self._bpe = build_bpe(metadata, ordinary, added)
        if self.bos_id is None and isinstance(self._bpe, SentencePiece):
            self.bos_id = self.markers.get("<s>")  # SentencePiece's default
        self._wants_bos = metadata.flag("tokenizer.ggml.add_bos_token", self._bpe.wants_bos)
        if isinstance(self._bpe, Gemma4):  # the model needs BOS, though its first files say otherwise
            self._wants_bos = True
        self._wants_eos = metadata.flag("tokenizer.ggml.add_eos_token", False)
        longest_first = sorted(self.markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, *, special: bool = True, add_bos: bool = False) -> list[int]:
        """The ids of `text`. With `special` off, text that spells a marker stays text.

        `add_bos` frames the text as the model asks: with BOS in front and, rarely, EOS behind. Neither is doubled.
        """
        if not isinstance(text, str):
            raise RequestError(f"The text to encode is a {type(text).__name__}; give a string.")
        ids = self.encode_parts(self.split(text) if special else [text])
        if not add_bos:
            return ids
        if self._wants_eos and self.eos_id is not None and ids[-1:] != [self.eos_id]:
            ids.append(self.eos_id)
        return self.with_bos(ids)

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids` with BOS in front, if the model asks for one and they do not start with it."""
        if self._wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def ends_turn(self, ids: Sequence[int], length: int) -> bool:
        """Whether a turn of a prompt ends after its first `length` ids.

        In gpt-oss any message counts but an empty one, which only switches reasoning off and is not sent again.
        """
        last = ids[length - 1]
        if last in self.stop_ids:
            return True
        return last == self.markers.get("<|end|>") and ids[length - 2] != self.markers.get("<|message|>")

    def split(self, text: str) -> list[str]:
        """Cut `text` at its markers: [text, marker, text, ..., text], where any text may be empty."""
        return self._marker.split(text)

    def encode_parts(self, parts: Sequence[str]) -> list[int]:
        """The ids of a list shaped like `split`'s. Its texts stay text, whatever they spell."""
        ids = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self.markers[part])
                continue
            if index and ids[-1] in self._strips_right:
                part = part.lstrip()
            if index + 1 < len(parts) and self.markers[parts[index + 1]] in self._strips_left:
                part = part.rstrip()
            if part:
                require_unicode(part)
                ids += self._bpe.encode(part, first=index == 0)
        return ids

    def decode(self, ids: Iterable[int], *, special: bool = True) -> str:
        """The text of `ids`, with U+FFFD for bytes that are not UTF-8. With `special` off, without control tokens."""
        if isinstance(ids, str) or not isinstance(ids, Iterable):
            raise RequestError(f"The ids to decode are a {type(ids).__name__}; give a list of token ids.")
        shown = (token_id for token_id in ids if special or token_id not in self.control_ids)
        return b"".join(map(self.token_bytes, shown)).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of one token, which may be part of a character. Padding at the vocabulary's end has none."""
        if not 0 <= token_id < self.size:
            raise RequestError(f"Token id {token_id} is outside the vocabulary; use ids from 0 to {self.size - 1}.")
        if self._types[token_id] == _UNUSED:
            return b""
        token = self._tokens[token_id]
        return token.encode() if self.markers.get(token) == token_id else self._bpe.token_bytes(token)

    def _listed_ids(self, metadata: Metadata, name: str) -> frozenset[int]:
        listed = metadata.integers(f"tokenizer.ggml.{name}", [])
        return frozenset(token_id for token_id in listed if 0 <= token_id < self.size)


def named_id(metadata: Metadata, name: str, size: int) -> int | None:
    """The id that the file gives for a role such as "eos", if it gives one."""
    key = f"tokenizer.ggml.{name}_token_id"
    if key not in metadata:
        return None
    token_id = metadata.integer(key)
    if not 0 <= token_id < size:
        raise ModelError(
            f"{metadata.source} has {key} = {token_id}, outside its {size} tokens. Download or convert it again."
        )
    return token_id


def require_unicode(text: str) -> None:
    """Refuse lone surrogates, which a JSON escape or an undecodable command line can leave in a string."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text is not valid Unicode: it has a lone surrogate, U+{ord(text[error.start]):04X}, "
            f"after {text[max(0, error.start - 20) : error.start]!r}. Send it as UTF-8."
        ) from None
