"""The table of routes. A key with several paths has a space between them."""

from collections.abc import Awaitable, Callable
from importlib import resources

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.serve.apis import chat, completions, embeddings, llama, messages, rerank, responses
from strata.serve.apis.about import About
from strata.serve.async_engine import AsyncEngine
from strata.serve.encoding import json_response
from strata.serve.errors import ApiError
from strata.serve.handler import Handler
from strata.serve.model import ServedModel
from strata.serve.pooling import PoolingHandler
from strata.serve.workers import Workers

Endpoint = Callable[[Request], Awaitable[Response]]

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def make_app(model: ServedModel, engine: AsyncEngine, workers: Workers) -> ASGIApp:
    about = About(model, engine)
    posts: dict[str, Endpoint | Handler | PoolingHandler] = {
        "/v1/completions": Handler(completions.Completions, model, engine, workers),
        "/v1/chat/completions /chat/completions": Handler(chat.Chat, model, engine, workers),
        "/v1/messages": Handler(messages.Messages, model, engine, workers),
        "/v1/responses /responses": Handler(responses.Responses, model, engine, workers),
        "/completion /completions": Handler(llama.Completion, model, engine, workers),
        "/v1/embeddings": PoolingHandler(embeddings.Embeddings, model, engine, workers),
        "/embeddings /embedding": PoolingHandler(embeddings.LlamaEmbeddings, model, engine, workers),
        "/v1/rerank /v2/rerank /rerank /v1/reranking /reranking": PoolingHandler(rerank.Rerank, model, engine, workers),
        "/v1/messages/count_tokens": _text_route(messages.count_tokens, model, workers),
        "/tokenize": _text_route(llama.tokenize, model, workers),
        "/detokenize": _text_route(llama.detokenize, model, workers),
        "/apply-template": _text_route(llama.apply_template, model, workers),
    }
    gets: dict[str, Endpoint | Response] = {
        "/v1/models /models": about.models,
        "/v1/models/{id:path}": about.model,
        "/health /v1/health /api/health": about.health,
        "/props": about.props,
        "/tokenizer_info": about.tokenizer_info,
        "/status /v1/status": about.status,
        "/metrics /metrics/prometheus": about.metrics,
        "/": _page("index.html", "text/html"),
        "/page/page.css": _page("page.css", "text/css"),
        "/page/page.js": _page("page.js", "text/javascript"),
    }
    absent = {
        "/v1/responses/{rest:path}": (404, "Responses are not stored. Keep the reply, and send it back as input."),
        "/slots/{id}": (501, "Slots cannot be saved or restored. The prompt cache lasts as long as the server."),
    }
    routes = [Route(path, posts[paths], methods=["POST"]) for paths in posts for path in paths.split()]
    routes += [Route(path, gets[paths], methods=["GET"]) for paths in gets for path in paths.split()]
    for path, (status, message) in absent.items():
        routes.append(Route(path, ApiError(status, message).response(path), methods=["GET", "POST", "DELETE"]))
    router = Router(routes, redirect_slashes=False)

    async def routed(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await router(scope | {"app": router}, receive, send)  # type: ignore[operator]
        except HTTPException as error:
            call = f"{scope['method']} {scope['path'][:200]!r}"
            allowed = (error.headers or {}).get("Allow")
            remedy = f"That path takes {allowed}" if allowed else "Strata's docs/server.md lists them"
            raise ApiError(error.status_code, f"There is no route {call}. {remedy}.") from None

    return routed


def _text_route(function: Callable[[ServedModel, bytes], object], model: ServedModel, workers: Workers) -> Endpoint:
    """A route that needs the tokenizer or the template, but not the engine."""

    async def endpoint(request: Request) -> Response:
        body = await request.body()
        return await workers.run("text", len(body), lambda: json_response(function(model, body)))

    return endpoint


def _page(name: str, media_type: str) -> Response:
    content = resources.files("strata.serve").joinpath("page", name).read_bytes()
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)
