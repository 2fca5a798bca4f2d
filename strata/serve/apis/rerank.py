"""/v1/rerank, as llama-server, Jina, Cohere and vLLM shape it, or with `texts` as Hugging Face's TEI does."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from strata.engine.requests import Request
from strata.engine.reranker import ranking
from strata.serve.body import Integer, Items, aliased
from strata.serve.encoding import Json, new_id
from strata.serve.errors import invalid
from strata.serve.model import ServedModel
from strata.serve.pooling import PooledBody, PooledReply, Rows, check_count


def _text(given: object) -> str:
    """Any other key of an object, such as an image, would be left out of the score."""
    if isinstance(given, dict) and given.keys() == {"text"}:
        given = given["text"]
    if not isinstance(given, str):
        raise ValueError('give a string, or an object with only "text"')
    if not given:
        raise ValueError("give text that is not empty")
    return given


Text = Annotated[str, BeforeValidator(_text)]


class RerankBody(PooledBody):
    query: Text
    documents: Items[Text] | None = None
    texts: Items[Text] | None = None
    instruction: str = ""
    top_n: Annotated[Integer, Field(ge=0)] = aliased("top_n", "top_k", default=0)
    return_documents: bool | None = aliased("return_documents", "return_text")
    # TEI's and vLLM's fields, with the one value that each may have here.
    raw_scores: Literal[False] = False
    use_activation: Literal[True] = True
    # Cohere's ways to shorten a document, which is always read whole.
    max_tokens_per_doc: Integer | None = aliased("max_tokens_per_doc", "max_chunks_per_doc")


class Rerank(PooledReply):
    body: RerankBody

    def __init__(self, model: ServedModel, body: bytes) -> None:
        self._reranker = model.retrieval.reranker()
        super().__init__(model, RerankBody.read(body))
        if self.body.documents is not None and self.body.texts is not None:
            raise invalid("texts", "is given beside documents. Keep one of them.")
        self._field = "documents" if self.body.texts is None else "texts"
        self._documents = self.body.documents or self.body.texts or []
        check_count(self._field, len(self._documents))
        self._shared = len(self.body.query) + len(self.body.instruction)  # characters that every prompt repeats
        self.input_bytes = len(body) + self._shared * len(self._documents)

    def requests(self) -> Iterator[tuple[str, Request]]:
        for index, document in enumerate(self._documents):
            self.model.check_size(self._shared + len(document), field := f"{self._field}[{index}]")
            yield field, self._reranker.request(self.body.query, document, self.body.instruction)

    def whole(self, rows: Rows, tokens: int) -> object:
        scores = [*map(self._reranker.score, rows)]
        best = ranking(scores)[: self.body.top_n or None]
        if self._field == "texts":
            return (self._tei_result(index, scores[index]) for index in best)
        results = (self._result(index, scores[index]) for index in best)
        return {"id": new_id("rerank-"), **self.envelope(tokens), "results": results}

    def reply_bytes(self) -> int:
        return self.input_bytes

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self.body.return_documents is not False:
            result["document"] = {"text": self._documents[index]}
        return result

    def _tei_result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "score": score}
        if self.body.return_documents:
            result["text"] = self._documents[index]
        return result
