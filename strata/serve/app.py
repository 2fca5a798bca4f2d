"""The table of routes. A key with several paths has a space between them."""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from strata.serve.apis import chat, completions, embeddings, llama, messages, ollama, page, rerank, responses
from strata.serve.apis.about import About
from strata.serve.apis.ollama_models import OllamaModels
from strata.serve.apis.tokens import TokenRoutes
from strata.serve.async_engine import AsyncEngine
from strata.serve.errors import ApiError
from strata.serve.handler import Handler
from strata.serve.images import ImageReader
from strata.serve.model import ServedModel
from strata.serve.pooling import PoolingHandler
from strata.serve.workers import Workers

Endpoint = Callable[[Request], Awaitable[Response]]

_ONE_MODEL = "This server runs the one model that it was started with. Use `strata pull` and `strata rm` for others."


def make_app(model: ServedModel, engine: AsyncEngine, workers: Workers) -> ASGIApp:
    about = About(model, engine)
    images = ImageReader(model, workers)
    tokens, listing = TokenRoutes(model, workers, images), OllamaModels(model, engine)
    generating = partial(Handler, model=model, engine=engine, workers=workers, images=images)
    pooling = partial(PoolingHandler, model=model, engine=engine, workers=workers)
    posts: dict[str, Endpoint | Handler | PoolingHandler] = {
        "/v1/completions": generating(completions.Completions),
        "/v1/chat/completions /chat/completions": generating(chat.Chat),
        "/v1/messages": generating(messages.Messages),
        "/v1/responses /responses": generating(responses.Responses),
        "/completion /completions": generating(llama.Completion),
        "/infill": generating(llama.Infill),
        "/api/chat": generating(ollama.Chat),
        "/api/generate": generating(ollama.Generate),
        "/v1/embeddings": pooling(embeddings.Embeddings),
        "/embeddings /embedding": pooling(embeddings.LlamaEmbeddings),
        "/api/embed": pooling(embeddings.OllamaEmbed),
        "/api/embeddings": pooling(embeddings.OllamaEmbeddings),
        "/v1/rerank /v2/rerank /rerank /v1/reranking /reranking": pooling(rerank.Rerank),
        "/v1/messages/count_tokens": tokens.count_messages,
        "/v1/responses/input_tokens": tokens.count_input,
        "/tokenize": tokens.tokenize,
        "/detokenize": tokens.detokenize,
        "/apply-template": tokens.apply_template,
        "/api/show": listing.show,
        "/markdown": page.Markdown(workers).render,
    }
    gets: dict[str, Endpoint | Response] = {
        "/v1/models /models": about.models,
        "/v1/models/{id:path}": about.model,
        "/health /v1/health /api/health": about.health,
        "/props": about.props,
        "/tokenizer_info": about.tokenizer_info,
        "/status /v1/status": about.status,
        "/metrics /metrics/prometheus": about.metrics,
        "/api/tags": listing.tags,
        "/api/ps": listing.ps,
        "/api/version": listing.version,
        **page.files(),
    }
    absent = {
        "/v1/responses/{rest:path}": (404, "Responses are not stored. Keep the reply, and send it back as input."),
        "/slots/{id}": (501, "Slots cannot be saved or restored. --prompt-cache-dir keeps prompts over a restart."),
        "/api/pull /api/push /api/create /api/copy /api/delete": (501, _ONE_MODEL),
    }
    routes = [Route(path, posts[paths], methods=["POST"]) for paths in posts for path in paths.split()]
    routes += [Route(path, gets[paths], methods=["GET"]) for paths in gets for path in paths.split()]
    for paths, (status, message) in absent.items():
        for path in paths.split():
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
