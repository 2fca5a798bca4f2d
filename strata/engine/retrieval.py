"""A model's pooling makes it either an embedder or a reranker."""

from typing import Literal

from strata.config import PoolingSetting
from strata.engine.embedder import Embedder
from strata.engine.requests import Pooling
from strata.engine.reranker import Reranker
from strata.errors import RequestError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata, unsupported
from strata.ops import Network
from strata.text.tokenizer import Tokenizer

ModelPooling = Pooling | Literal["rank"]

# By the number in a GGUF file, where 0 names no pooling.
_FILE_POOLINGS: dict[int, ModelPooling] = {0: "last", 1: "mean", 2: "first", 3: "last", 4: "rank"}


class Retrieval:
    """Holds the model's embedder or its reranker. Asking for the one that it lacks raises a RequestError."""

    def __init__(self, file: ModelFile, network: Network, tokenizer: Tokenizer, setting: PoolingSetting) -> None:
        metadata = file.metadata
        # A language model may lack `output` too, if its embedding serves as its head. But it names no pooling.
        self._lacks_head = "output.weight" not in file.tensors and bool(metadata.get(_pooling_key(metadata)))
        self.pooling: ModelPooling = _file_pooling(metadata) if setting == "auto" else setting
        self._role: Embedder | Reranker
        if self.pooling == "rank":
            self._role = Reranker(metadata, network, tokenizer)
        else:
            self._role = Embedder(self.pooling, network.head.inputs, tokenizer)

    @property
    def writes_text(self) -> bool:
        return not self._lacks_head

    def require_output_head(self) -> None:
        """Refuse to write text with a model that would write nonsense."""
        if self._lacks_head:
            use = "reranking" if self.pooling == "rank" else "embeddings"
            raise RequestError(
                f"This model is made for {use}, and has no output head to write text with. Choose a chat model."
            )

    def embedder(self) -> Embedder:
        if not isinstance(self._role, Embedder):
            raise RequestError(
                "This model is a reranker, and gives scores instead of embeddings. "
                "Use an embedding model, or start with --pooling last."
            )
        return self._role

    def reranker(self) -> Reranker:
        if not isinstance(self._role, Reranker):
            raise RequestError(
                f"This model cannot rerank: its pooling is {self.pooling}, not rank. Use a reranker such as "
                "Qwen3-Reranker, and start with --pooling rank if its file does not say that it is one."
            )
        return self._role


def _pooling_key(metadata: Metadata) -> str:
    return f"{metadata.string('general.architecture')}.pooling_type"


def _file_pooling(metadata: Metadata) -> ModelPooling:
    key = _pooling_key(metadata)
    if (number := metadata.integer(key, 0)) not in _FILE_POOLINGS:
        raise unsupported(metadata, key, "that pooling", "Choose one with --pooling.")
    return _FILE_POOLINGS[number]
