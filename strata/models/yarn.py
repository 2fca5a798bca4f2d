"""`--rope-scale`: YaRN for a model whose file does not ask for it, or asks for another factor."""

from dataclasses import replace

from strata.config import Config
from strata.errors import ConfigError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import Metadata


def with_rope_scale(file: ModelFile, config: Config) -> ModelFile:
    """The model as if its file had the keys that the settings stand for."""
    if config.rope_scale is None:
        return file
    metadata = file.metadata
    prefix = metadata.string("general.architecture") + "."
    kind = metadata.string(f"{prefix}rope.scaling.type", "linear")
    if config.rope_scale == 1 and kind != "yarn":
        return file
    if _has_other_scaling(file, prefix, kind):
        raise ConfigError(
            f"--rope-scale stretches RoPE by YaRN, but {file.paths[0]} already scales it in another way. Leave it out."
        )

    stated = metadata.integer(f"{prefix}rope.scaling.original_context_length", 0)
    original = config.yarn_orig_ctx or stated or metadata.integer(f"{prefix}context_length")
    keys = {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": config.rope_scale,
        "rope.scaling.original_context_length": original,
    }
    if kind == "yarn":
        keys["context_length"] = original  # the file's may count on the factor that is replaced
    added = {prefix + key: value for key, value in keys.items()}
    return replace(file, metadata=Metadata({**metadata, **added}, metadata.source))


def _has_other_scaling(file: ModelFile, prefix: str, kind: str) -> bool:
    if "rope_freqs.weight" in file.tensors:
        return True
    if kind == "linear":
        return any(
            file.metadata.get(prefix + key, 1) not in (0, 1) for key in ("rope.scaling.factor", "rope.scale_linear")
        )
    return kind not in ("none", "yarn")
