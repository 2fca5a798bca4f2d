"""OpenAI's /v1/embeddings, and the routes of llama-server and Ollama, which differ only in their replies."""

import base64
import reprlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from strata.engine.requests import Request
from strata.serve.body import Integer, aliased
from strata.serve.errors import invalid
from strata.serve.model import ServedModel
from strata.serve.pooling import PooledBody, PooledReply, Rows, check_count


class EmbeddingsBody(PooledBody):
    input: Any = aliased("input", "content")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = None
    # llama-server's and vLLM's fields, with the one value that each may have here.
    embd_normalize: Literal[2] = 2
    normalize: Literal[True] = aliased("normalize", "use_activation", default=True)
    add_special_tokens: Literal[True] = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"


class Embeddings(PooledReply):
    body: EmbeddingsBody
    body_type: type[EmbeddingsBody] = EmbeddingsBody
    field = "input"  # what the API calls it, for errors

    def __init__(self, model: ServedModel, body: bytes) -> None:
        self._embedder = model.retrieval.embedder()
        super().__init__(model, self.body_type.read(body))
        self._dimensions = self._embedder.dimensions(self.body.dimensions)
        self._inputs = _inputs(self.body.input)
        self.input_bytes = len(body)

    def requests(self) -> Iterator[tuple[str, Request]]:
        for index, given in enumerate(self._inputs):
            field = self.field if given is self.body.input else f"input[{index}]"
            if isinstance(given, str):
                self.model.check_size(len(given), field)
            else:
                self.model.check_ids(field, given)
            yield field, self._embedder.request(given)

    def whole(self, rows: Rows, tokens: int) -> object:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(row)} for index, row in enumerate(rows)
        )
        return self.envelope(tokens) | {"data": data}

    def reply_bytes(self) -> int:
        return 20 * self._dimensions * len(self._inputs)

    def _encoded(self, row: NDArray[np.float32]) -> object:
        vector = self._embedder.vector(row, self._dimensions)
        if self.body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class LlamaEmbeddings(Embeddings):
    def whole(self, rows: Rows, tokens: int) -> object:
        return ({"index": index, "embedding": [self._encoded(row)]} for index, row in enumerate(rows))


class OllamaEmbed(Embeddings):
    def whole(self, rows: Rows, tokens: int) -> object:
        return {"model": self.model.name, "embeddings": map(self._encoded, rows), "prompt_eval_count": tokens}


class OneTextBody(EmbeddingsBody):
    input: str = Field(validation_alias=AliasChoices("prompt"))


class OllamaEmbeddings(Embeddings):
    """The older route, for one text."""

    body_type = OneTextBody
    field = "prompt"

    def whole(self, rows: Rows, tokens: int) -> object:
        return {"embedding": self._encoded(rows[0])}


def _inputs(given: Any) -> list[str | list[int]]:
    if given is None:
        raise invalid("input", "is missing. Add it.")
    is_batch = isinstance(given, list) and not (given and type(given[0]) is int)
    inputs = given if is_batch else [given]
    check_count("input", len(inputs))
    if not all(isinstance(one, str) or (isinstance(one, list) and {*map(type, one)} <= {int}) for one in inputs):
        raise invalid("input", f"is {reprlib.repr(given)}; give text, a list of token ids, or a list of either.")
    return list(inputs)
