"""A checkpoint's tokenizer, chat templates and generation settings, as GGUF keys."""

import re
from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from strata.convert.generation import generation_keys, generation_settings
from strata.errors import ModelError
from strata.formats import splits
from strata.formats.checkpoint import REMEDY, TOOL_TEMPLATE, Checkpoint, reading, section
from strata.formats.markers import END_OF_TURN, GEMMA4
from strata.formats.metadata import Metadata, unsupported

Json = dict[str, Any]

# GGUF stores only a name for the pre-tokenizer. We find it from the steps in tokenizer.json (see `_describe`), not
# from a list of models, so any vocabulary that is split in a known way converts.
_PRE_TOKENIZERS = {
    ("words and bytes",): "gpt-2",
    ("digits", "words and bytes"): "smollm",
    ("punctuation", "words and bytes", "numbers", splits.THREE_DIGITS): "falcon",
    (*splits.DEEPSEEK_CODER, "digits", "bytes"): "deepseek-coder",
    (*splits.DEEPSEEK_LLM, "digits", "bytes"): "deepseek-llm",
    (splits.LLAMA3, "bytes", "whole words"): "llama-bpe",
    (splits.LLAMA3, "bytes"): "dbrx",
    ("NFC", splits.QWEN2, "bytes"): "qwen2",
    (splits.QWEN2, "bytes"): "stablelm2",
    ("NFC", splits.QWEN35, "bytes"): "qwen35",
    (splits.TEKKEN, "bytes", "whole words"): "tekken",
    (splits.GPT4O, "bytes", "whole words"): "gpt-4o",
    (splits.GPT4O, "bytes"): "minimax-m2",
    ("NFC", "words and bytes"): "mpt",
    ("NFC", "digits", "words and bytes"): "command-r",
}
# The same for SentencePiece-style BPE, where all that varies is whether the text gains a leading space.
_SPACE_PREFIXES = {
    ("leading space", "mark spaces", "byte fallback"): True,
    ("mark spaces", "byte fallback"): False,
}
_GEMMA4_STEPS = ("mark spaces", "split at spaces", "byte fallback")  # no space is left to split at
_BPE_OPTIONS = {
    "ignore_merges": "whole words",
    "byte_fallback": "byte fallback",
    "continuing_subword_prefix": "subword prefix",
    "end_of_word_suffix": "word suffix",
    "dropout": "dropout",
}
_SPECIAL_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def text_keys(checkpoint: Checkpoint, vocab_size: int) -> Json:
    """Every `tokenizer.*` and `general.sampling.*` key, for a model with `vocab_size` embeddings."""
    tokenizer = checkpoint.settings("tokenizer.json", required=True)
    settings = section(
        {**checkpoint.settings("special_tokens_map.json"), **checkpoint.settings("tokenizer_config.json")},
        str(checkpoint.folder / "tokenizer_config.json"),
    )
    config, generation = checkpoint.settings("config.json"), checkpoint.settings("generation_config.json")

    with reading(checkpoint.folder / "tokenizer.json"):
        keys = _algorithm(tokenizer, settings)
        tokens, types = _tokens(tokenizer, settings, vocab_size)
        keys |= {"tokens": tokens, "token_type": types} | _merge_order(tokenizer["model"], keys["model"], tokens)
        keys |= _special_ids(tokens, _with_appended_eos(tokenizer, settings, tokens), generation, config)
        keys |= _framing(tokenizer, settings, keys)
        if keys["model"] == "gemma4":
            keys |= _gemma4_keys(tokens, types, settings)
        keys |= _marker_options(tokenizer, settings, keys)
    return (
        {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        | _chat_templates(checkpoint, settings)
        | generation_keys(generation_settings(generation, config), _ids(generation or config, "eos", vocab_size))
    )


def _algorithm(tokenizer: Metadata, settings: Metadata) -> Json:
    if (version := tokenizer.string("version", "1.0")) != "1.0":
        raise ModelError(
            f"{tokenizer.source} is in format {version!r}, and Strata converts format 1.0. "
            "Use the tokenizer.json that transformers saves."
        )
    stages = (*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer")), tokenizer["model"])
    steps = tuple(word for stage in stages for word in _describe(stage))
    if steps in _PRE_TOKENIZERS:
        # transformers passes this setting on to the pre-tokenizer, but not to the steps of a sequence.
        if settings.flag("add_prefix_space", False) and tokenizer["pre_tokenizer"]["type"] == "ByteLevel":
            raise unsupported(settings, "add_prefix_space", "a leading space in byte-level BPE", REMEDY)
        return {"model": "gpt2", "pre": _PRE_TOKENIZERS[steps]} | ({"normalizer.nfc": True} if "NFC" in steps else {})
    if steps in _SPACE_PREFIXES:
        prefixed = settings.flag("add_prefix_space", _SPACE_PREFIXES[steps])
        keys = {"model": "llama", "pre": "default", "add_space_prefix": prefixed}
        if prefixed and any(stage.get("prepend_scheme") == "first" for stage in stages):
            keys["metaspace.prepend_scheme"] = "first"
        return keys
    if steps == _GEMMA4_STEPS:
        return {"model": "gemma4", "add_space_prefix": False}
    raise ModelError(
        f"{tokenizer.source} tokenizes in a way that Strata cannot convert: {list(steps)}. It converts "
        f"SentencePiece-style BPE, Gemma 4's, and the byte-level kinds {', '.join(_PRE_TOKENIZERS.values())}. "
        "Use a ready-made GGUF of this model."
    )


def _framing_ids(tokenizer: Metadata) -> dict[str, list[int]]:
    """The ids that the post-processor puts before a text ("bos") and after it ("eos")."""
    steps = [step for step in _steps(tokenizer.get("post_processor")) if step["type"] != "ByteLevel"]
    if len(steps) > 1 or any(step["type"] != "TemplateProcessing" for step in steps):
        raise unsupported(tokenizer, "post_processor", "converting that kind", REMEDY)
    template = steps[0]["single"] if steps else [{"Sequence": {}}]
    text = next((place for place, item in enumerate(template) if "Sequence" in item), len(template))
    return {
        role: [index for item in items for index in steps[0]["special_tokens"][item["SpecialToken"]["id"]]["ids"]]
        for role, items in (("bos", template[:text]), ("eos", template[text + 1 :]))
    }


def _with_appended_eos(tokenizer: Metadata, settings: Metadata, tokens: list[str]) -> Metadata:
    """GGUF can append only EOS to a text, so a token that is appended becomes EOS. Qwen3-Embedding needs that."""
    appended = _framing_ids(tokenizer)["eos"]
    if len(appended) != 1 or not settings.flag("add_eos_token", True):
        return settings
    return Metadata({**settings, "eos_token": tokens[appended[0]]}, settings.source)


def _framing(tokenizer: Metadata, settings: Metadata, keys: Json) -> Json:
    """Whether a text gains BOS and EOS. GGUF can describe nothing else that a post-processor adds."""
    flags = {}
    for role, added in _framing_ids(tokenizer).items():
        flags[f"add_{role}_token"] = wanted = settings.flag(f"add_{role}_token", bool(added))
        if wanted and added not in ([], [keys.get(f"{role}_token_id")]):
            raise unsupported(tokenizer, "post_processor", f"adding tokens other than the {role}_token", REMEDY)
    return flags


def _gemma4_keys(tokens: list[str], types: list[TokenType], settings: Metadata) -> Json:
    """What llama.cpp writes for Gemma 4. The model needs BOS, though not every tokenizer.json of it adds one."""
    retyped = dict.fromkeys((*GEMMA4.shown, "<|tool_response>", "<tool_response|>"), TokenType.USER_DEFINED)
    retyped["<unk>"] = TokenType.CONTROL
    keys = {
        "token_type": [retyped.get(token, kind) for token, kind in zip(tokens, types, strict=True)],
        "scores": [-1000.0] * len(tokens),  # unused, since the merges are listed
        "add_bos_token": True,
    }
    mask = settings.get("mask_token")
    return keys | {"mask_token_id": tokens.index(mask)} if mask in tokens else keys


def _marker_options(tokenizer: Metadata, settings: Metadata, keys: Json) -> Json:
    """Which added tokens take the whitespace to their left or right with them."""
    if settings.flag("split_special_tokens", False):
        raise unsupported(settings, "split_special_tokens", "converting that option", REMEDY)
    # No prompt holds padding or the unknown token, unless it serves as BOS or EOS too.
    unused = {keys.get("padding_token_id"), keys.get("unknown_token_id")}
    unused -= {keys.get("bos_token_id"), keys.get("eos_token_id")}
    options: Json = {}
    for index, token in _added_tokens(tokenizer, settings).items():
        if index in unused:
            continue
        if token.flag("single_word", False):
            raise ModelError(
                f"{token.source} sets single_word for the token {token['content'][:40]!r}, "
                f"and Strata matches a token wherever it stands. {REMEDY}"
            )
        for option in ("lstrip", "rstrip"):
            if token.flag(option, False):
                options.setdefault(f"{option}_token_ids", []).append(index)
    return options


def _added_tokens(tokenizer: Metadata, settings: Metadata) -> dict[int, Metadata]:
    added = {token["id"]: section(token, tokenizer.source) for token in tokenizer.get("added_tokens", [])}
    declared = section(settings.get("added_tokens_decoder", {}), settings.source)
    return added | {
        int(index): section(token, settings.source) for index, token in declared.items() if index.isdecimal()
    }


def _steps(stage: Json | None) -> list[Json]:
    """A normalizer, pre-tokenizer or post-processor, with its sequences flattened."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    children = stage.get("normalizers") or stage.get("pretokenizers") or stage.get("processors", [])
    return [step for child in children for step in _steps(child)]


def _describe(step: Json) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["words and bytes" if step.get("use_regex", True) else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Digits"}:
            return ["numbers"]
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return ["punctuation"]
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}:
            return ["split at spaces"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [pattern]  # keeps only the matches, and the known patterns match everything
        case {"type": "Prepend", "prepend": "▁"}:
            return ["leading space"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["mark spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return ["mark spaces"] if scheme == "never" else ["leading space", "mark spaces"]
        case {"type": "BPE", "merges": [_, *_]}:
            return [word for option, word in _BPE_OPTIONS.items() if step.get(option)]
    return [step["type"]]


def _tokens(tokenizer: Metadata, settings: Metadata, vocab_size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for index, token in _added_tokens(tokenizer, settings).items():
        text = token.string("content")
        # Markers such as Qwen's <|fim_prefix|> are not always flagged as special.
        control = token.flag("special", False) or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", text)
        entries[index] = (text, TokenType.CONTROL if control else TokenType.USER_DEFINED)
    if model.get("byte_fallback"):
        typed = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | {model["unk_token"]: TokenType.UNKNOWN}
        entries = {index: (text, typed.get(text, kind)) for index, (text, kind) in entries.items()}

    if max(entries) >= vocab_size:
        raise ModelError(
            f"{tokenizer.source} has ids up to {max(entries)}, but the model has only {vocab_size} embeddings. "
            "Use the tokenizer that was saved with these weights."
        )
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(vocab_size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _merge_order(model: Json, kind: str, tokens: list[str]) -> Json:
    """SentencePiece always makes the token with the highest score. The other kinds list their merges."""
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    if kind != "llama":
        return {"merges": [f"{left} {right}" for left, right in merges]}
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return {"scores": [float(-ranks.get(token, len(merges))) for token in tokens]}


def _special_ids(tokens: list[str], settings: Metadata, generation: Metadata, config: Metadata) -> Json:
    """The id of each role, from the tokenizer if it names one. Further stop ids go to eot, eom and then a list."""
    keys: Json = {}
    for role, name in _SPECIAL_ROLES.items():
        token = settings.get(f"{role}_token")
        text = token.get("content") if isinstance(token, Mapping) else token
        ids = [tokens.index(text)] if text in tokens else []
        ids += _ids(generation, role, len(tokens)) or _ids(config, role, len(tokens))
        slots = ("eos", "eot", "eom") if role == "eos" else (name,)
        ids = list(dict.fromkeys(ids))
        keys |= {f"{slot}_token_id": index for slot, index in zip(slots, ids, strict=False)}
        if role == "eos" and any(tokens[index] not in END_OF_TURN for index in ids[len(slots) :]):
            keys["eos_token_ids"] = ids
    return keys


def _ids(settings: Metadata, role: str, vocab_size: int) -> list[int]:
    """A role's id or ids, without placeholders such as -1."""
    key = f"{role}_token_id"
    ids = settings.integers(key) if isinstance(settings.get(key), list) else [settings.integer(key, -1)]
    return [index for index in ids if 0 <= index < vocab_size]


def _chat_templates(checkpoint: Checkpoint, settings: Metadata) -> Json:
    if isinstance(settings.get("chat_template"), list):
        entries = [section(entry, settings.source) for entry in settings["chat_template"]]
        templates = {re.sub(r"\W", "_", entry.string("name")): entry.string("template") for entry in entries}
    else:
        templates = {"default": settings.string("chat_template", "")}
    if tool_use := checkpoint.text(TOOL_TEMPLATE):
        templates["tool_use"] = tool_use
    default = templates.pop("default", "")
    keys: Json = {f"tokenizer.chat_template.{name}": template for name, template in templates.items()}
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    if default := checkpoint.text("chat_template.jinja") or default:
        keys["tokenizer.chat_template"] = default
    return keys
