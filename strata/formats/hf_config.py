"""A Hugging Face checkpoint's config.json."""

import reprlib

from strata.errors import ModelError
from strata.formats.checkpoint import section
from strata.formats.metadata import REQUIRED, Metadata, Required

_MAX_LAYERS = 4096


class HfConfig(Metadata):
    """Getters that check ranges, and that read the spellings of several versions of transformers."""

    def size(self, key: str, default: int | Required = REQUIRED) -> int:
        size: int = self.integer(key, default)
        if not 0 < size < 1 << 32:
            raise self._impossible(key, size)
        return size

    def scale(self, key: str, default: float | Required = REQUIRED) -> float:
        scale: float = self.number(key, default)
        if not 1e-30 < scale < 1e30:
            raise self._impossible(key, scale)
        return scale

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    @property
    def rope(self) -> "HfConfig":
        """RoPE's settings as transformers 5 spells them."""
        given = section(self.get("rope_scaling") or self.get("rope_parameters", {}), self.source)
        defaults = {"rope_theta": self.get("rope_theta", 10000.0), "rope_type": given.get("type", "default")}
        if (key := "original_max_position_embeddings") in self:  # where Phi-3 and its descendants have it
            defaults[key] = self[key]
            if given.get(key, self[key]) != self[key]:
                raise self.unsupported(key, "another value for that among its RoPE settings")
        return HfConfig({**defaults, **given}, self.source)

    def layer_types(self, usual: str, period: int) -> list[str]:
        """Unless they are listed, each `period`-th layer has full attention and the others are of the `usual` type."""
        if (layers := self.size("num_hidden_layers")) > _MAX_LAYERS:
            raise self._impossible("num_hidden_layers", layers)
        regular = [usual if (layer + 1) % period else "full_attention" for layer in range(layers)]
        if len(listed := self.strings("layer_types", regular)) != layers:
            raise ModelError(
                f"{self.source} lists {len(listed)} layer_types for {layers} layers. Correct it, or download it again."
            )
        return listed

    def part(self, key: str) -> "HfConfig":
        """The settings under a key, which may be absent."""
        return HfConfig(section(self.get(key, {}), self.source), self.source)

    def yarn_keys(self) -> dict[str, int | float | str]:
        """The GGUF keys of YaRN, if RoPE has that type."""
        rope = self.rope
        if rope["rope_type"] != "yarn":
            return {}
        for key in ("attention_factor", "attn_factor", "mscale_all_dim", "extrapolation_factor"):
            if rope.get(key) is not None:
                raise rope.unsupported(key, "this variant of YaRN")
        original = rope.size("original_max_position_embeddings", self.size("max_position_embeddings"))
        keys: dict[str, int | float | str] = {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": rope.scale("factor"),
            "rope.scaling.original_context_length": original,
        }
        if "truncate" in rope:
            keys["rope.scaling.yarn_truncate"] = rope.flag("truncate")
        return keys | {f"rope.scaling.yarn_{key}": rope.scale(key) for key in ("beta_fast", "beta_slow") if key in rope}

    def expert_keys(self, width_key: str, top_k_key: str = "num_experts_per_tok") -> dict[str, int]:
        """The GGUF keys of a mixture of experts, whose hidden width is under `width_key`."""
        if not self.flag("norm_topk_prob", True):
            raise self.unsupported("norm_topk_prob", "expert weights that do not sum to 1")
        return {
            "expert_count": self.size("num_experts" if "num_experts" in self else "num_local_experts"),
            "expert_used_count": self.size(top_k_key),
            "expert_feed_forward_length": self.size(width_key),
        }

    def unsupported(self, key: str, feature: str) -> ModelError:
        return ModelError(
            f"{self.source} has {key} = {reprlib.repr(self[key])}, and Strata cannot convert a model with {feature}. "
            "Choose a checkpoint without that."
        )

    def _impossible(self, key: str, value: float) -> ModelError:
        return ModelError(f"{self.source} gives {key} the impossible value {value}. Correct it, or download it again.")
