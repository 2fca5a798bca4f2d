"""The receipt's format. Every later release must open what this one writes: see docs/verify.md."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Final, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from strata import ConfigError, RequestError, Sampling
from strata.config import MAX_IMAGE_TOKENS, MAX_ROPE_SCALE, MAX_TOKENS
from strata.errors import write_errors
from strata.formats.atomic import exclusive, rewriting
from strata.text.files import MOST_BYTES, read_stream

FORMAT: Final = "strata-receipt"
VERSION = 3  # 2 adds YaRN's settings, and 3 adds images. A receipt is written in the lowest version that holds it

_MARK_DIGITS = 8

_Count = Annotated[int, Field(ge=0, lt=2**63)]
_Text = Annotated[str, Field(max_length=4096)]
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def row_hashes(logits: NDArray[np.float32] | None) -> list[str]:
    rows = () if logits is None else logits
    return [hashlib.sha256(np.ascontiguousarray(row, "<f4").data).hexdigest() for row in rows]


def mark(row_hash: str) -> str:
    """The start of a row's hash, which locates a difference. The digest is what proves that there is none."""
    return row_hash[:_MARK_DIGITS]


class _Strict(BaseModel):
    """Keys that it does not know are ignored, so a later release may add notes without raising the version."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class _Header(_Strict):
    format: Literal["strata-receipt"]
    version: Annotated[_Count, Field(ge=1)]


class Model(_Strict):
    source: _Text
    bytes: _Count
    hash: _Digest


class RecordedSampling(_Strict):
    """`Sampling`'s fields, spelled out so that a change to that class cannot change the format."""

    logit_bias: dict[int, float]
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_last_n: int
    top_k: int
    top_p: float
    min_p: float
    temperature: float
    seed: int

    def sampling(self) -> Sampling:
        return Sampling(**self.model_dump())

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        try:
            self.sampling()
        except RequestError as error:
            raise ValueError(str(error).rstrip(".")) from None
        return self


class RecordedImage(_Strict):
    """It stands for so many `tokens` of a prompt. `png` is in base64, and has its `tiles` one below the other."""

    tokens: Annotated[_Count, Field(ge=1)]
    grid: tuple[_Count, _Count] | None = None
    tiles: Annotated[_Count, Field(ge=1)]
    png: str


class Placed(_Strict):
    """The receipt's image of this number starts `at` an index of the whole prompt."""

    image: _Count
    at: _Count


class Exchange(_Strict):
    """A prompt and its answer. The first `shared` tokens and their logits are the last exchange's, and are left out."""

    shared: _Count
    prompt: list[_Count]
    images: list[Placed] | None = None
    answer: list[_Count]
    sampling: RecordedSampling
    marks: Annotated[str, Field(pattern="^[0-9a-f]*$")]
    digest: _Digest

    @property
    def rows(self) -> int:
        """Its rows of logits, including the shared ones. An answer's last token has none."""
        return self.shared + len(self.prompt) + len(self.answer[:-1])

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not self.shared + len(self.prompt):
            raise ValueError("the prompt is empty")
        if len(self.marks) != (needed := _MARK_DIGITS * (self.rows - self.shared)):
            raise ValueError(f"its tokens call for {needed} digits of marks, and there are {len(self.marks)}")
        return self


class FullExchange(NamedTuple):
    """An exchange with its whole prompt, and a mark for every row."""

    exchange: Exchange
    prompt: list[int]
    marks: list[str]


class Receipt(_Header):
    strata: _Text
    device: _Text
    numerics: _Count
    kv: Literal["int8", "int16"]
    rope_scale: Annotated[float, Field(ge=1, le=MAX_ROPE_SCALE)] | None = None
    yarn_orig_ctx: Annotated[int, Field(ge=1, le=MAX_TOKENS)] | None = None
    spec_accept: Literal["match", "reject"]
    model: Model
    encoder: Model | None = None
    image_max_tokens: Annotated[int, Field(ge=1, le=MAX_IMAGE_TOKENS)] | None = None
    exchanges: Annotated[list[Exchange], Field(min_length=1)]
    images: list[RecordedImage] | None = None

    @classmethod
    def read(cls, path: Path) -> "Receipt":
        header, text = _read_header(path)
        if header.version > VERSION:
            raise RequestError(
                f"{path} is a receipt of version {header.version}, and this release reads up to {VERSION}. "
                "Upgrade Strata."
            )
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            problem = _first_problem(error)
            raise RequestError(f"{path} is damaged ({problem}). Get another copy of the receipt.") from None

    def write(self, path: Path) -> None:
        """Each key, each exchange and each image goes on a line of its own."""
        members = []
        for key, value in self.model_dump(mode="json", exclude_none=True).items():
            if isinstance(value, list):
                items = ",\n".join(f"  {json.dumps(item, separators=(',', ':'))}" for item in value)
                members.append(f' "{key}": [\n{items}\n ]')
            else:
                members.append(f' "{key}": {json.dumps(value)}')
        with write_errors(path), rewriting(path) as scratch:
            scratch.write_text("{\n" + ",\n".join(members) + "\n}\n", "ascii")

    def full_exchanges(self) -> Iterator[FullExchange]:
        tokens: list[int] = []
        marks: list[str] = []
        for exchange in self.exchanges:
            prompt = tokens[: exchange.shared] + exchange.prompt
            added = [
                exchange.marks[start : start + _MARK_DIGITS] for start in range(0, len(exchange.marks), _MARK_DIGITS)
            ]
            tokens, marks = prompt + exchange.answer, marks[: exchange.shared] + added
            yield FullExchange(exchange, prompt, marks)

    @model_validator(mode="after")
    def _check_yarn(self) -> Self:
        if self.yarn_orig_ctx and not self.rope_scale:
            raise ValueError("it has yarn_orig_ctx without rope_scale")
        return self

    @model_validator(mode="after")
    def _check_shared(self) -> Self:
        rows = 0
        for index, exchange in enumerate(self.exchanges):
            if exchange.shared > rows:
                raise ValueError(f"exchange {index} shares {exchange.shared} tokens of the {rows} before it")
            rows = exchange.rows
        return self

    @model_validator(mode="after")
    def _check_images(self) -> Self:
        images = self.images or []
        if bool(images) != bool(self.encoder):
            raise ValueError("it needs both images and an encoder, or neither")
        for index, exchange in enumerate(self.exchanges):
            end = 0
            for placed in exchange.images or ():
                if placed.image >= len(images) or placed.at < end:
                    raise ValueError(f"exchange {index} has an image that is missing or out of order")
                end = placed.at + images[placed.image].tokens
            if end > exchange.shared + len(exchange.prompt):
                raise ValueError(f"exchange {index} has an image beyond its prompt")
        return self


def require_writable(path: Path) -> None:
    """Refuse, before any work is done, a path that cannot be written or holds something other than a receipt."""
    with write_errors(path):
        if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_receipt(path))):
            raise ConfigError(f"{path} exists and is not a receipt. Give --receipt another name.")
        with exclusive(Path(os.path.realpath(path))):
            if path.exists():
                path.open("ab").close()


def _is_receipt(path: Path) -> bool:
    with suppress(RequestError):
        return bool(_read_header(path))
    return False


def _read_header(path: Path) -> tuple[_Header, str]:
    try:
        with path.open("rb") as file:
            text = read_stream(file, str(path))
        return _Header.model_validate_json(text), text
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    except RequestError:
        problem = f"it is not text of up to {MOST_BYTES >> 20} MiB"
    except ValidationError as error:
        problem = _first_problem(error)
    raise RequestError(
        f"{path} is not a receipt, or not a whole one ({problem}). Give a file that `strata run --receipt` wrote; "
        "a model goes after -m."
    )


def _first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place, problem = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    return f"{place[:80] or 'as a whole'}: {problem[:200]}"
