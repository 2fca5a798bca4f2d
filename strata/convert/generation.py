"""A checkpoint's generation settings as GGUF keys. A sampler or a constraint that Strata lacks is refused."""

from typing import Any

from strata.formats.checkpoint import REMEDY, section
from strata.formats.metadata import Metadata, unsupported

# Each number's `general.sampling` key, and whether a negative value stands for 0, as it does in vLLM and llama.cpp.
_NUMBERS = {
    "temperature": ("temp", True),
    "top_p": ("top_p", False),
    "min_p": ("min_p", True),
    "repetition_penalty": ("penalty_repeat", False),
    "penalty_repeat": ("penalty_repeat", False),
}

# The values that leave each setting off.
_CONSTRAINTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_new_tokens", "penalty_alpha"), (0,)),
    **dict.fromkeys(("begin_suppress_tokens", "force_words_ids", "sequence_bias", "forced_decoder_ids"), ([], {})),
    **dict.fromkeys(("forced_bos_token_id", "exponential_decay_length_penalty", "dola_layers"), ()),
    "watermarking_config": (),
    "min_length": (0, 1),  # it counts the prompt
    "token_healing": (False,),
}
_SAMPLERS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "mirostat", "xtc_probability"), (0,)),
    "typical_p": (1,),
    "top_h": (),
}
_TRANSFORMERS_DEFAULTS = {"do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1}


def generation_settings(generation: Metadata, config: Metadata) -> Metadata:
    """Without generation_config.json they are in config.json, where old versions of transformers list every default."""
    chosen = {key: value for key, value in config.items() if value != _TRANSFORMERS_DEFAULTS.get(key)}
    return generation or section(chosen, config.source)


def generation_keys(settings: Metadata, stop_ids: list[int]) -> dict[str, Any]:
    """`stop_ids` are those that end a reply, which transformers never bans as bad words."""
    greedy = not settings.flag("do_sample", True)
    for setting, off in (_CONSTRAINTS if greedy else _CONSTRAINTS | _SAMPLERS).items():
        if setting in settings and settings[setting] not in off:
            raise unsupported(settings, setting, "that generation setting", REMEDY)
    sampler = _sampler(settings) | ({"temp": 0.0} if greedy else {})
    keys = {f"general.sampling.{name}": value for name, value in sampler.items()}

    if banned := settings.integers("suppress_tokens", []) + _bad_tokens(settings, stop_ids):
        keys["tokenizer.ggml.suppress_tokens"] = banned
    stops = settings.get("stop_strings")
    if stops := [
        stop for stop in ([stops] if isinstance(stops, str) else settings.strings("stop_strings", [])) if stop
    ]:
        keys["tokenizer.stop_strings"] = stops
    return keys


def _sampler(settings: Metadata) -> dict[str, Any]:
    """`penalty_repeat`, `penalty_last_n` and `sequence` are llama.cpp's names, whose converter reads them here too."""
    keys: dict[str, Any] = {}
    for setting, (name, may_be_negative) in _NUMBERS.items():
        if (value := settings.number(setting, None)) is not None:
            if value >= 1e9 or (value < 0 and not may_be_negative):
                raise unsupported(settings, setting, "a value outside 0 to 10^9 there", REMEDY)
            keys.setdefault(name, max(value, 0.0))
    for name, least in (("top_k", 0), ("penalty_last_n", -1)):
        if name in settings:
            keys[name] = min(max(settings.integer(name), least), 2**31 - 1)
    if sequence := settings.string("sequence", ""):
        keys["sequence"] = sequence
    return keys


def _bad_tokens(settings: Metadata, stop_ids: list[int]) -> list[int]:
    words = settings.get("bad_words_ids", [])
    if not (isinstance(words, list) and all(isinstance(word, list) and [*map(type, word)] == [int] for word in words)):
        raise unsupported(settings, "bad_words_ids", "bad words of several tokens in a model's file", REMEDY)
    return [token for (token,) in words if token not in stop_ids]
