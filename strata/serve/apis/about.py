"""The routes that describe the server."""

import time
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from strata.serve import metrics
from strata.serve.async_engine import AsyncEngine
from strata.serve.encoding import Json, json_response, timestamp
from strata.serve.errors import ApiError
from strata.serve.model import ServedModel
from strata.version import installed_version


class About:
    def __init__(self, model: ServedModel, engine: AsyncEngine) -> None:
        self._model = model
        self._engine = engine
        self._started = time.time()

    async def health(self, request: Request) -> Response:
        if error := self._engine.final_error:
            return _unhealthy("error", str(error))
        if not self._engine.loaded:
            return _unhealthy("loading", "Loading model")
        if not await self._engine.has_all_machines():
            lost = "A machine that runs some of the model's layers has left the Ray cluster"
            return _unhealthy("error", f"{lost}, or Ray's head does not answer.")
        if not (cluster := self._engine.cluster):
            return json_response({"status": "ok", "loaded": True})
        ready = [replica.ready for replica in cluster.replicas]
        if not any(ready):
            return _unhealthy("loading", "No replica is running.")
        return json_response({"status": "ok", "loaded": True, "replicas": len(ready), "replicas_ready": sum(ready)})

    async def models(self, request: Request) -> Response:
        name = self._model.name
        return json_response(
            {"object": "list", "data": [self._model_card()], "has_more": False, "first_id": name, "last_id": name}
        )

    async def model(self, request: Request) -> Response:
        """Any name means the one model, as it does in a request."""
        return json_response(self._model_card())

    async def props(self, request: Request) -> Response:
        model = self._model
        capabilities = ("tools", "tool_calls", "parallel_tool_calls", "system_role")
        return json_response(
            {
                "default_generation_settings": {"n_ctx": model.context, "params": asdict(model.sampling)},
                "total_slots": model.parallel,
                "model_alias": model.name,
                "model_path": model.path,
                "device": model.device,
                "chat_template": model.template.source,
                "chat_template_caps": {f"supports_{name}": bool(model.template.source) for name in capabilities},
                "modalities": {"vision": model.sees, "audio": False},
                "build_info": f"strata {installed_version() or ''}".strip(),
                "system_fingerprint": model.fingerprint,
                "is_sleeping": self._engine.asleep,
            }
        )

    async def tokenizer_info(self, request: Request) -> Response:
        """vLLM's route. With it, lm-evaluation-harness needs no tokenizer of its own."""
        tokenizer = self._model.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        tokens = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
        return json_response(tokens | {"chat_template": self._model.template.source})

    async def status(self, request: Request) -> Response:
        gauges = await self._engine.gauges()
        state = {"loaded": self._engine.loaded, "started": self._started}
        return json_response(state | metrics.status(self._engine.totals, gauges))

    async def metrics(self, request: Request) -> Response:
        gauges = await self._engine.gauges()
        return Response(metrics.prometheus(self._engine.totals, gauges), media_type="text/plain; version=0.0.4")

    def _model_card(self) -> Json:
        """With the keys that OpenAI's, Anthropic's, vLLM's and llama-server's clients read."""
        model = self._model
        modalities = ["text", "image"] if model.sees else ["text"]
        return {
            "id": model.name,
            "object": "model",
            "type": "model",
            "display_name": model.name,
            "lifecycle": "active",
            "max_input_tokens": model.context,
            "owned_by": "strata",
            "created": int(self._started),
            "created_at": timestamp(self._started),
            "context_length": model.context,
            "max_model_len": model.context,
            "architecture": {"input_modalities": modalities, "output_modalities": ["text"]},
            "meta": {"n_ctx": model.context, "n_vocab": model.vocabulary},
        }


def _unhealthy(status: str, message: str) -> Response:
    return json_response(ApiError(503, message).body("/health") | {"status": status, "loaded": False}, 503)
