"""The routes by which Ollama's clients find the model, and learn what it can do."""

import hashlib
import math
import time
from collections import Counter
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from strata.formats.gguf import ModelFile
from strata.serve.async_engine import AsyncEngine
from strata.serve.encoding import Json, json_response, timestamp
from strata.serve.model import ServedModel
from strata.version import installed_version

OLLAMA_VERSION = "0.12.11"  # the release whose API this is. Clients compare it with the least that they need
_FOREVER_SECONDS = 100 * 365 * 86400  # a model that never sleeps needs a date too, or `ollama ps` says "Stopping..."


class OllamaModels:
    def __init__(self, model: ServedModel, engine: AsyncEngine) -> None:
        self._model = model
        self._engine = engine
        self._started = timestamp(time.time())
        self._architecture = model.file.metadata.string("general.architecture", "")
        self._parameters = sum(math.prod(tensor.shape) for tensor in model.file.tensors.values())
        self._details = {
            "parent_model": "",
            "format": "gguf",
            "family": self._architecture,
            "families": [self._architecture],
            "parameter_size": f"{self._parameters / 1e9:.1f}B"
            if self._parameters >= 1e9
            else f"{self._parameters / 1e6:.0f}M",
            "quantization_level": _main_type(model.file),
        }

    async def version(self, request: Request) -> Response:
        return json_response({"version": OLLAMA_VERSION, "strata": installed_version()})

    async def tags(self, request: Request) -> Response:
        return json_response({"models": [self._entry() | {"modified_at": self._started}]})

    async def ps(self, request: Request) -> Response:
        """The model is listed while its weights are loaded."""
        running = self._entry() | {"size_vram": self._model.vram_bytes, "context_length": self._model.context}
        running["expires_at"] = timestamp(time.time() + min(self._engine.seconds_to_sleep, _FOREVER_SECONDS))
        return json_response({"models": [running] if self._engine.loaded and not self._engine.asleep else []})

    async def show(self, request: Request) -> Response:
        """Any name means the one model. Clients fill the context that they find here, so it is the one served."""
        model = self._model
        keys = {key: value for key, value in model.file.metadata.items() if not key.startswith("tokenizer.")}
        keys["general.parameter_count"] = self._parameters
        keys[f"{self._architecture}.context_length"] = model.context
        defaults = {name: value for name, value in asdict(model.sampling).items() if isinstance(value, int | float)}
        return json_response(
            {
                "modified_at": self._started,
                "template": model.template.source,
                "parameters": "\n".join(
                    f"{name} {value}" for name, value in {"num_ctx": model.context, **defaults}.items()
                ),
                "details": self._details,
                "model_info": keys,
                "capabilities": self._capabilities(),
            }
        )

    def _entry(self) -> Json:
        """Clients need a digest to tell models apart. Hashing the weights would take minutes."""
        model, size = self._model, self._model.file.weight_bytes
        digest = hashlib.sha256(f"{model.path} {size}".encode()).hexdigest()
        return {"name": model.name, "model": model.name, "size": size, "digest": digest, "details": self._details}

    def _capabilities(self) -> list[str]:
        model = self._model
        if not model.retrieval.writes_text:
            return ["embedding"]
        able = {
            "completion": True,
            "tools": bool(model.template.source),
            "thinking": model.dialect.reasoning is not None,
            "vision": model.sees,
            "insert": model.infill.supported,
        }
        return [name for name in able if able[name]]


def _main_type(file: ModelFile) -> str:
    """The type that most of the weights have."""
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.type.name] += math.prod(tensor.shape)
    return max(weights, key=weights.__getitem__, default="")
