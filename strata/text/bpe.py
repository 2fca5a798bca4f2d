"""The three kinds of vocabulary in GGUF files, as `tokenizers` pipelines for ordinary text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tokenizers

from strata.errors import ModelError
from strata.formats import splits
from strata.formats.metadata import Metadata, unsupported


@dataclass(frozen=True, slots=True)
class PreTokenizer:
    """The settings that a name in `tokenizer.ggml.pre` stands for."""

    splits: tuple[str, ...]  # applied in turn; no merge crosses a split
    numerals_apart: bool = False  # no merge joins a byte that is spelled as a numeral, such as 7 or ½, to another kind
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    wants_bos: bool = False  # for files without add_bos_token


RECIPES: Mapping[str, PreTokenizer] = {
    name: pre
    for names, pre in [
        # Granite's files say "refact". llama.cpp splits digits first under that name, but Granite's tokenizer does not.
        (
            "gpt-2 refact phi-2 gigachat a.x-4.0 mellum exaone4 jais trillion granite-docling modern-bert roberta-bpe "
            "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
            PreTokenizer((splits.GPT2,)),
        ),
        ("mpt olmo", PreTokenizer((splits.GPT2,), nfc=True)),
        ("smollm starcoder codeshell exaone minerva-7b mellum2", PreTokenizer((splits.DIGIT, splits.GPT2))),
        ("command-r", PreTokenizer((splits.DIGIT, splits.GPT2), nfc=True)),
        ("falcon", PreTokenizer((splits.PUNCTUATION, splits.GPT2, splits.THREE_DIGITS), numerals_apart=True)),
        ("deepseek-coder", PreTokenizer((*splits.DEEPSEEK_CODER, splits.DIGIT))),
        ("deepseek-llm", PreTokenizer((*splits.DEEPSEEK_LLM, splits.DIGIT))),
        (
            "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
            PreTokenizer((splits.LLAMA3,), whole_words=True, wants_bos=True),
        ),
        ("glm4 glm5", PreTokenizer((splits.LLAMA3,), whole_words=True)),
        ("dbrx smaug-bpe chatglm-bpe", PreTokenizer((splits.LLAMA3,))),
        ("qwen2 deepseek-r1-qwen", PreTokenizer((splits.QWEN2,), nfc=True)),
        ("stablelm2 hunyuan solar-open grok-2 megrez kormo f2llmv2 domyn-edge", PreTokenizer((splits.QWEN2,))),
        ("qwen35", PreTokenizer((splits.QWEN35,), nfc=True)),
        ("tekken pixtral", PreTokenizer((splits.TEKKEN,), whole_words=True, wants_bos=True)),
        ("gpt-4o inkling2", PreTokenizer((splits.GPT4O,), whole_words=True)),
        ("llama4 minimax-m2 kanana2 talkie", PreTokenizer((splits.GPT4O,))),
    ]
    for name in names.split()
}

# Byte-level tokens spell each byte as a visible character: itself if it is one, else the next from U+0100 on.
_INVISIBLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN1 = {0x100 + rank: byte for rank, byte in enumerate(_INVISIBLE)}
_READABLE = re.compile(r"[\x21-\x7e\xa1-\xac\xae-\u0143]+|\s+")  # a byte-level token, or a run of whitespace
_SPACE = "\u2581"  # how SentencePiece spells a space
_LONG_TEXT = 4096  # characters
_BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}

# Keys that are off unless they are set, and what they would ask for.
_UNSUPPORTED_KEYS = {
    "tokenizer.ggml.normalizer.lowercase": "tokenizers that lower the text's case",
    "tokenizer.ggml.normalizer.strip_accents": "tokenizers that strip accents",
    "tokenizer.ggml.remove_extra_whitespaces": "tokenizers that collapse spaces",
    "tokenizer.ggml.precompiled_charsmap": "SentencePiece's normalization rules",
}
_SPACE_PREFIX, _PREPEND_SCHEME = "tokenizer.ggml.add_space_prefix", "tokenizer.ggml.metaspace.prepend_scheme"


class ByteLevel:
    """GPT-2's scheme: split into words by regular expressions, then merge each word's bytes."""

    def __init__(self, metadata: Metadata, vocabulary: dict[str, int], added: Mapping[str, int]) -> None:
        name = metadata.string("tokenizer.ggml.pre", "default")
        if name not in RECIPES:
            raise ModelError(
                f"{metadata.source} needs the pre-tokenizer {name!r}, and Strata has {', '.join(sorted(RECIPES))}. "
                "Use another model, or convert this one again if the file is old."
            )
        _refuse_leading_space(metadata, "byte-level BPE")
        pre = RECIPES[name]
        # No merge leads to an entry stored as plain text, but `tokenizers` 1.x would prefer it to its byte-level twin.
        vocabulary = {token: token_id for token, token_id in vocabulary.items() if _READABLE.fullmatch(token)}
        merges = _listed_merges(metadata, vocabulary)
        if pre.numerals_apart:  # the same as a split after the ByteLevel step, which `tokenizers` 1.x refuses
            merges = [(left, right) for left, right in merges if left[-1].isnumeric() == right[0].isnumeric()]
        self.wants_bos = pre.wants_bos
        steps = [
            *map(_split_step, pre.splits),
            {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False},
        ]
        # Some vocabularies add runs of whitespace as plain text. Like all added tokens, they are matched first.
        blanks = {token: token_id for token, token_id in vocabulary.items() if token.isspace()}
        self._encode = _pipeline(
            model={"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": pre.whole_words},
            normalizer=_normalizer(metadata, nfc=pre.nfc),
            pre_tokenizer={"type": "Sequence", "pretokenizers": steps},
            added_tokens=_added_tokens({**blanks, **added}),
        )

    def encode(self, text: str, *, first: bool) -> list[int]:
        return self._encode(text)

    def token_bytes(self, token: str) -> bytes:
        try:
            return token.translate(_TO_LATIN1).encode("latin-1")
        except UnicodeEncodeError:  # added after training, and stored as plain text
            return token.encode()


class SentencePiece:
    """Llama 2's scheme: merge characters, best score first, and spell unknown ones as bytes."""

    wants_bos = True

    def __init__(self, metadata: Metadata, vocabulary: dict[str, int], added: Mapping[str, int]) -> None:
        scores = metadata.numbers("tokenizer.ggml.scores")
        if len(scores) <= max(vocabulary.values(), default=0):
            raise ModelError(f"{metadata.source} has more tokens than token scores. Download or convert it again.")
        # Added whitespace in plain text is matched before any merge. In SentencePiece's spelling, merges make it.
        blanks = {token.replace(" ", _SPACE): token_id for token, token_id in added.items() if token.isspace()}
        merges = _implied_merges(vocabulary, scores)
        self._encode = _pipeline(
            model={"type": "BPE", "vocab": vocabulary | blanks, "merges": merges, "byte_fallback": True},
            normalizer=_normalizer(metadata, nfc=False),
            added_tokens=_added_tokens(blanks),
        )
        self._prepend = metadata.string(_PREPEND_SCHEME, "always" if metadata.flag(_SPACE_PREFIX, True) else "never")
        if self._prepend not in ("always", "first", "never"):
            raise unsupported(metadata, _PREPEND_SCHEME, "schemes other than always, first and never")

    def encode(self, text: str, *, first: bool) -> list[int]:
        """The ids of a non-empty run of text, which either starts the input (`first`) or follows a marker."""
        if self._prepend == "first":
            prefixed = first and not text.startswith(" ")
        else:  # after a marker, templates such as Mistral's write the leading space themselves
            prefixed = self._prepend == "always" and (first or not text.startswith(" "))
        if prefixed:
            text = " " + text
        return self._encode(text.replace(" ", _SPACE))

    def token_bytes(self, token: str) -> bytes:
        return _piece_bytes(token)


class Gemma4:
    """SentencePiece's tokens, but with a list of merges in place of scores, and no space before the text."""

    wants_bos = True

    def __init__(self, metadata: Metadata, vocabulary: dict[str, int]) -> None:
        _refuse_leading_space(metadata, "Gemma 4's BPE")
        merges = _listed_merges(metadata, vocabulary)
        self._encode = _pipeline(
            model={"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True},
            normalizer=_normalizer(metadata, nfc=False),
        )

    def encode(self, text: str, *, first: bool) -> list[int]:
        return self._encode(text.replace(" ", _SPACE))

    def token_bytes(self, token: str) -> bytes:
        return _piece_bytes(token)


def is_plain_text(metadata: Metadata, token: str) -> bool:
    """Whether an added token is only whitespace, or is a byte's only token, as "!" is where it serves as padding."""
    if metadata.string("tokenizer.ggml.model") == "gpt2":
        return not token.strip() or (len(token) == 1 and "!" <= token <= "~")
    return not token.replace(_SPACE, " ").strip()


def build_bpe(
    metadata: Metadata, vocabulary: dict[str, int], added: Mapping[str, int]
) -> ByteLevel | SentencePiece | Gemma4:
    """The encoder that the file names, over the ordinary tokens. It has no markers, so no text can produce one.

    `added` are those of them that were added to the vocabulary, and not learned.
    """
    for key, feature in _UNSUPPORTED_KEYS.items():
        if metadata.get(key):
            raise unsupported(metadata, key, feature)
    match metadata.string("tokenizer.ggml.model"):
        case "gpt2":
            return ByteLevel(metadata, vocabulary, added)
        case "llama":
            return SentencePiece(metadata, vocabulary, added)
        case "gemma4":
            return Gemma4(metadata, vocabulary)
        case other:
            raise ModelError(
                f"{metadata.source} has a tokenizer of kind {other!r}, and Strata has 'gpt2' (byte-level BPE), "
                "'llama' (SentencePiece BPE) and 'gemma4'. Use another model."
            )


def _normalizer(metadata: Metadata, *, nfc: bool) -> dict[str, str] | None:
    """`nfc` is for files that do not say."""
    return {"type": "NFC"} if metadata.flag("tokenizer.ggml.normalizer.nfc", nfc) else None


def _added_tokens(tokens: Mapping[str, int]) -> list[dict[str, object]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return [{"id": token_id, "content": token, **flags} for token, token_id in tokens.items()]


def _split_step(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _refuse_leading_space(metadata: Metadata, kind: str) -> None:
    if metadata.flag(_SPACE_PREFIX, False):
        raise unsupported(metadata, _SPACE_PREFIX, f"a leading space in {kind}")
    if metadata.string(_PREPEND_SCHEME, "never") != "never":
        raise unsupported(metadata, _PREPEND_SCHEME, f"a leading space in {kind}")


def _piece_bytes(token: str) -> bytes:
    """The bytes of a token in SentencePiece's spelling."""
    return _BYTE_TOKENS.get(token) or token.replace(_SPACE, " ").encode()


def _listed_merges(metadata: Metadata, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    """The file's merges, without those that involve a marker."""
    pairs = (merge.partition(" ") for merge in metadata.strings("tokenizer.ggml.merges"))
    return [(a, b) for a, _, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary]


def _implied_merges(vocabulary: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Every way to make a token from two others, best score first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _pipeline(**parts: object) -> Callable[[str], list[int]]:
    """An encoder from the parts of a tokenizer.json, the one interface that `tokenizers` 0.x and 1.x share."""
    pipeline = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", **parts}))
    if hasattr(pipeline, "compile"):  # 1.x. The floor stays below it for as long as transformers requires 0.x
        pipeline = pipeline.compile()
    encode_batch = getattr(pipeline, "encode_batch_fast", pipeline.encode_batch)

    def encode(text: str) -> list[int]:
        # In 0.x, only a batch lets other Python threads run meanwhile. But it starts a thread for each core.
        encoding = encode_batch([text])[0] if len(text) > _LONG_TEXT else pipeline.encode(text)
        return list(encoding.ids)

    return encode
