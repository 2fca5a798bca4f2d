"""A checkpoint's generation settings as `general.sampling` keys. Those that have no such key are refused."""

from typing import Any

from strata.formats.checkpoint import REMEDY
from strata.formats.metadata import Metadata, unsupported

_NUMBERS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}

# The value that leaves each setting off. The last five are llama.cpp's, whose converter reads them from the same file.
_NOT_CONVERTED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **{key: [] for key in ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "force_words_ids")},
    **{key: [] for key in ("sequence_bias", "stop_strings", "forced_decoder_ids")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config"), None),
    "token_healing": False,
    "sequence": "",
    "mirostat": 0,
    "xtc_probability": 0,
    "penalty_repeat": 1,
    "penalty_last_n": 64,
}
_TRANSFORMERS_DEFAULTS = {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


def sampling_keys(generation: Metadata, config: Metadata) -> dict[str, float]:
    """From generation_config.json. Where that is absent, transformers looks for the same settings in config.json."""
    if not generation:
        _require(config, _NOT_CONVERTED | _TRANSFORMERS_DEFAULTS, "converting generation settings from that file")
    _require(generation, _NOT_CONVERTED, "converting that generation setting")
    keys: dict[str, float] = {}
    for setting, name in (_NUMBERS | {"top_k": "top_k"}).items():
        if setting in generation:
            value = generation.integer(setting) if setting == "top_k" else generation.number(setting)
            if not 0 <= value < 1e9:
                raise unsupported(generation, setting, "a value outside 0 to 10^9 there", REMEDY)
            keys[f"general.sampling.{name}"] = value
    return keys


def _require(settings: Metadata, values: dict[str, Any], feature: str) -> None:
    for setting, off in values.items():
        if settings.get(setting, off) != off:
            raise unsupported(settings, setting, feature, REMEDY)
