"""A reranker reads a query and a document in one prompt, and its last row says whether the document is relevant."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata.cpu.decode import dequantize
from strata.cpu.pooling import relevance
from strata.engine.requests import Request
from strata.errors import ModelError, RequestError
from strata.formats.metadata import Metadata
from strata.ops import Network
from strata.quant.types import StoredTensor
from strata.text.tokenizer import Tokenizer

_TEMPLATE_KEY = "tokenizer.chat_template.rerank"
_PLACEHOLDER = re.compile(r"\{(query|document|instruction)\}")

# The prompt that Qwen3-Reranker was trained with. llama.cpp's converter stores it with the instruction filled in.
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
_QWEN_MARKERS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")


class Reranker:
    """Turns a query and a document into a request, and its pooled row into a score. Safe to share between threads.

    Making one reads no weights, so it can check a model before its download.
    """

    def __init__(self, metadata: Metadata, network: Network, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = _read_template(metadata, tokenizer)
        self._matrix, self._rows = _find_classifier(metadata, network, tokenizer)

    def request(self, query: str, document: str, instruction: str | None = None) -> Request:
        """The template is cut at its markers before it is filled in, so whatever the texts spell stays text."""
        if instruction and "{instruction}" not in self._template:
            raise RequestError("This model's rerank template has no place for an instruction. Leave it out.")
        texts = {"query": query, "document": document, "instruction": instruction or _QWEN_INSTRUCTION}
        parts = self._tokenizer.split(self._template)
        parts[::2] = [_PLACEHOLDER.sub(lambda found: texts[found[1]], part) for part in parts[::2]]
        return Request(prompt=self._tokenizer.encode_parts(parts), pooling="last")

    def score(self, pooled: NDArray[np.float32]) -> float:
        return relevance(pooled, self._classifier)

    @cached_property
    def _classifier(self) -> NDArray[np.float32]:
        return dequantize(self._matrix.rows(np.array(self._rows)))


def ranking(scores: Sequence[float]) -> list[int]:
    """The indices from the best score to the worst. Ties go to the lower index."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])


def _read_template(metadata: Metadata, tokenizer: Tokenizer) -> str:
    if template := metadata.string(_TEMPLATE_KEY, ""):
        if not {"query", "document"} <= set(_PLACEHOLDER.findall(template)):
            raise _cannot_rerank(metadata, f"its {_TEMPLATE_KEY} lacks {{query}} or {{document}}")
        return template.replace(_QWEN_INSTRUCTION, "{instruction}")
    if not all(marker in tokenizer.markers for marker in _QWEN_MARKERS):
        raise _cannot_rerank(metadata, "it has no rerank template, and lacks the tokens of Qwen3-Reranker's")
    return _QWEN_TEMPLATE


def _find_classifier(metadata: Metadata, network: Network, tokenizer: Tokenizer) -> tuple[StoredTensor, list[int]]:
    """A matrix and its rows for "yes" and "no": the file's classifier, or else the output head."""
    if not network.classifier:
        if network.head.soft_cap:  # `relevance` multiplies by the head's rows itself
            raise _cannot_rerank(metadata, "it has no tensor cls.output, and its logits have a soft cap")
        yes, no = tokenizer.encode("yes"), tokenizer.encode("no")
        if len(yes + no) != 2 or max(yes + no) >= network.head.outputs:
            raise _cannot_rerank(metadata, 'it has neither the tensor cls.output nor tokens for "yes" and "no"')
        return network.head.parts[0], yes + no
    if (count := network.classifier.outputs) > 2:
        raise _cannot_rerank(metadata, f"its classifier has {count} labels, and a reranker has one or two")
    labels = metadata.strings(f"{metadata.string('general.architecture')}.classifier.output_labels", [])
    return network.classifier.parts[0], [1, 0] if labels == ["no", "yes"] else [*range(count)]


def _cannot_rerank(metadata: Metadata, reason: str) -> ModelError:
    return ModelError(
        f"{metadata.source} cannot rerank: {reason}. Use a reranker such as Qwen3-Reranker, or another --pooling."
    )
