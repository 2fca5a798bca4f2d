"""The routes that describe the server."""

import time
from dataclasses import asdict
from importlib import metadata

from starlette.requests import Request
from starlette.responses import Response

from strata.serve import metrics
from strata.serve.bridge import Bridge
from strata.serve.errors import Fault
from strata.serve.model import ServedModel
from strata.serve.wire import Json, json_response


class About:
    def __init__(self, model: ServedModel, bridge: Bridge) -> None:
        self._model = model
        self._bridge = bridge
        self._started = time.time()

    async def health(self, request: Request) -> Response:
        if refusal := self._bridge.refusal:
            body = Fault(503, str(refusal)).body("/health")
            return json_response(body | {"status": "error", "loaded": False}, 503)
        if self._bridge.loaded:
            return json_response({"status": "ok", "loaded": True})
        body = Fault(503, "Loading model").body("/health")
        return json_response(body | {"status": "loading", "loaded": False}, 503)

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
                "modalities": {"vision": False, "audio": False},
                "build_info": _version(),
                "system_fingerprint": model.fingerprint,
                "is_sleeping": False,
            }
        )

    async def tokenizer_info(self, request: Request) -> Response:
        """vLLM's route. With it, lm-evaluation-harness needs no tokenizer of its own."""
        tokenizer = self._model.tokenizer
        ids = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
        tokens = {name: None if token is None else tokenizer.decode([token]) for name, token in ids.items()}
        return json_response(tokens | {"chat_template": self._model.template.source})

    async def status(self, request: Request) -> Response:
        gauges = await self._bridge.gauges()
        return json_response({"loaded": self._bridge.loaded} | metrics.status(self._bridge.totals, gauges))

    async def metrics(self, request: Request) -> Response:
        gauges = await self._bridge.gauges()
        return Response(metrics.prometheus(self._bridge.totals, gauges), media_type="text/plain; version=0.0.4")

    def _model_card(self) -> Json:
        """With the keys that OpenAI's, Anthropic's, vLLM's and llama-server's clients read."""
        model = self._model
        return {
            "id": model.name,
            "object": "model",
            "type": "model",
            "display_name": model.name,
            "lifecycle": "active",
            "max_input_tokens": model.context,
            "owned_by": "strata",
            "created": int(self._started),
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            "context_length": model.context,
            "max_model_len": model.context,
            "architecture": {"input_modalities": ["text"], "output_modalities": ["text"]},
            "meta": {"n_ctx": model.context, "n_vocab": model.vocabulary},
        }


def _version() -> str:
    try:
        return f"strata {metadata.version('strata')}"
    except metadata.PackageNotFoundError:
        return "strata"
