"""The keys of a body that the route has no field for. Those that could change an answer are refused.

The tables cover the APIs of OpenAI, Anthropic, llama-server, vLLM and Ollama. A key that none of them has is logged.
"""

import reprlib
import threading
from collections.abc import Callable, Collection, Iterable

from strata.serve.encoding import Json
from strata.serve.errors import invalid

MAX_LOGGED_KEYS = 256

# Refused keys, grouped by the reason. Each has the values that are harmless, besides zero, false and empty ones.
_REFUSED: dict[str, dict[str, tuple[object, ...]]] = {
    "The sampler has top_k, top_p, min_p, temperature and the three penalties": {
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "min_keep", "length_penalty", "best_of"), (1,)),
        **dict.fromkeys(("top_n_sigma", "adaptive_target"), ()),
        **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), ()),
        **dict.fromkeys(("use_beam_search", "logits_processors", "vllm_xargs"), ()),
    },
    "An answer ends at max_tokens, a stop string, a stop token or the end of its turn": {
        **dict.fromkeys(("n_indent", "t_max_predict_ms", "include_stop_str_in_output"), ()),
        **dict.fromkeys(("repetition_detection", "max_repetition_pattern_size"), ()),
    },
    "Images go in a chat's messages, and the model writes only text": {
        **dict.fromkeys(("image_data", "images", "image", "videos", "audio", "prompt_embeds"), ()),
        "modalities": (["text"],),
    },
    "The server runs one model as its file has it": dict.fromkeys(("lora", "chat_template"), ()),
    "A prompt is never truncated": {"truncate_prompt_tokens": (-1,), "context_management": ()},
    "The server stores no conversation, so send the whole history": dict.fromkeys(
        ("previous_response_id", "conversation", "background", "thread", "compaction"), ()
    ),
    "The server runs no tools or checks of its own": dict.fromkeys(
        ("web_search_options", "mcp_servers", "container", "moderation"), ()
    ),
    "To fill in the middle, send suffix to /v1/completions, or use /infill": dict.fromkeys(
        ("suffix", "input_prefix", "input_suffix", "input_extra"), ()
    ),
    "A grammar binds the whole answer as it is written": dict.fromkeys(
        ("grammar_lazy", "structural_tag", "guided_whitespace_pattern"), ()
    ),
    "Reasoning is always apart from the answer, and control tokens are hidden": {
        "reasoning_format": ("auto", "deepseek"),
        "skip_special_tokens": (True,),
        **dict.fromkeys(("reasoning_budget_message", "reasoning_budget_start_tag"), ()),
        **dict.fromkeys(("reasoning_budget_end_tag", "reasoning_budget_end_tags", "preserved_tokens"), ()),
    },
    "Name the tokens in allowed_token_ids": {"logprob_token_ids": ()},
    "Another route reads it, as Strata's docs/server.md shows": {
        **dict.fromkeys(("prompt", "messages", "input", "instructions", "system", "documents"), ()),
        **dict.fromkeys(("tools", "functions", "text", "output_config", "output_format", "verbosity"), ()),
        **dict.fromkeys(("continue_final_message", "chat_template_kwargs", "echo", "return_token_ids"), ()),
        **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "prompt_logprobs"), ()),
        **dict.fromkeys(("tool_choice", "function_call"), ("auto", "none")),
        "add_generation_prompt": (True,),
    },
}
_ASKING_WHEN_EMPTY = {
    "skip_special_tokens",
    "add_generation_prompt",
    "web_search_options",
}  # even `false` or `{}` is refused

_WITHOUT_EFFECT = {
    "labels and billing": """
        model user metadata safety_identifier request_id service_tier speed priority store inference_geo betas
        anthropic_version anthropic_beta user_profile_id workspace_id billing_policy access_programs storage_routing
        diagnostics client_metadata fallbacks fallback_credit_token server_timeout_minutes background_options
        """,
    "hints for speed and caches, on which no number depends": """
        cache_control prompt_cache_key prompt_cache_options prompt_cache_retention prediction id_slot n_cache_reuse
        speculative speculative.n_max speculative.n_min speculative.p_min speculative.type speculative.ngram_size_n
        speculative.ngram_size_m speculative.ngram_min_hits backend_sampling t_max_prompt_ms kv_transfer_params
        guided_decoding_backend disable_fallback strata_deterministic
        """,
    "Ollama's settings for loading a model, which the server's flags decide": """
        options keep_alive num_ctx num_batch num_gpu num_thread main_gpu numa low_vram f16_kv logits_all vocab_only
        use_mmap use_mlock embedding_only
        """,
    "what a reply reports beside the answer": """
        stream_options include_obfuscation continuous_usage_stats return_progress timings_per_token verbose
        sse_ping_interval response_fields include_reasoning summary generate_summary display eager_input_streaming
        include return_tokens return_tokens_as_token_ids post_sampling_probs
        """,
    "ways to shorten a history, which the model is always shown whole": """
        truncation n_keep n_discard context defer_loading num_keep truncate shift
        """,
    "settings of something that is refused, or that the route lacks": """
        mirostat_tau mirostat_eta dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold
        dynatemp_exponent adaptive_decay grammar_triggers grammar_type reasoning_control max_tool_calls resumption
        mm_processor_kwargs media_io_kwargs spaces_between_special_tokens min_repetition_pattern_size
        repetition_min_count parallel_tool_calls reasoning reasoning_effort thinking enable_thinking thinking_budget
        thinking_budget_tokens thinking_token_budget reasoning_budget_tokens penalize_newline
        """,
    "a reply's own keys, which clients send back with it": """
        id type name index status strict annotations phase parsed parsed_arguments reasoning_details
        """,
}
IGNORED = frozenset(key for keys in _WITHOUT_EFFECT.values() for key in keys.split())
REFUSED = frozenset(key for keys in _REFUSED.values() for key in keys)


def refuse_unsupported(given: Json, known: Collection[str]) -> None:
    """`known` has the keys that the route has a field for."""
    for reason, keys in _REFUSED.items():
        for key, neutral in keys.items():
            value = given.get(key)
            if value is not None and key not in known and value not in neutral and _asks_for_something(key, value):
                raise invalid(key, f"is {reprlib.repr(value)}, which is not supported here. {reason}.")


def _asks_for_something(key: str, value: object) -> bool:
    if key == "lora" and isinstance(value, list):
        return not all(isinstance(adapter, dict) and adapter.get("scale") == 0 for adapter in value)
    if key in ("top_n_sigma", "adaptive_target", "t_max_predict_ms") and isinstance(value, int | float):
        return value > 0  # SillyTavern's "off" is -0.01
    if key == "context_management":
        # The chat template decides on earlier reasoning anyway, and Claude Code sends that edit with every request.
        edits = (value.get("edits") or []) if isinstance(value, dict) else value
        return not isinstance(edits, list) or not all(map(_clears_thinking, edits))
    return bool(value) or key in _ASKING_WHEN_EMPTY


def _clears_thinking(edit: object) -> bool:
    return isinstance(edit, dict) and str(edit.get("type")).startswith("clear_thinking")


class UnknownKeys:
    """Logs each key that no API knows once, since it may be a mistyped one. Safe to share between threads."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._logged: set[str] = set()

    def report(self, extra_keys: Iterable[str]) -> None:
        names = {key[:64] for key in extra_keys if key not in IGNORED and key not in REFUSED}
        with self._lock:
            fresh = sorted(names - self._logged)[: MAX_LOGGED_KEYS - len(self._logged)]
            self._logged.update(fresh)
            full = len(self._logged) == MAX_LOGGED_KEYS
        if fresh:
            ending = " No more will be named." if full else ""
            self._log(
                f"Ignoring the request key{'s' if len(fresh) > 1 else ''} {', '.join(map(ascii, fresh))}.{ending}"
            )
