import json
import random
from pathlib import Path

import pytest
import tokenizers

from strata.errors import ModelError, RequestError
from strata.formats.markers import GEMMA4
from strata.text.bpe import RECIPES
from strata.text.tokenizer import Tokenizer
from tests.text.vocabularies import GRANITE, SMOLLM, byte_level, metadata, published, published_files

SAMPLES = [
    "It's late; we'll say they'd've gone — “perhaps”. DON'T shout, Zoë!",
    Path(__file__).read_text(encoding="utf-8"),
    "地层记录了时间。地層は時を刻む。지층은 시간을 기록한다. щёчки, طبقات, परतें, ชั้นหิน",
    "🦩 👩‍👩‍👧 🇳🇴 ❤️‍🔥 1️⃣",
    "  a   b\t\tc \n\n\n  d\r\n\u00a0\u3000e\u2028\x85  ",
    "3.14159 1,000,000   42\n\n1. x² ½ ٣٤٥ 0x1F",
    "e\u0301 \u212b \ufb01 \ufeff \ufffd",
    "<|im_start|>user\nhi<|im_end|> <|end_of_text|><|start_of_role|> <|im_end",
    "",
]


def pieces(tokenizer, text, **options):
    return [tokenizer.decode([token_id]) for token_id in tokenizer.encode(text, **options)]


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("repo", [GRANITE, SMOLLM])
def test_ids_equal_the_published_tokenizers(repo, special):
    ours = Tokenizer(published(repo))
    spec = json.loads(published_files(repo)[0].read_bytes())
    theirs = tokenizers.Tokenizer.from_str(json.dumps(spec if special else spec | {"added_tokens": []}))
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    rng = random.Random(0)
    scraps = [sample[i : i + 3] for sample in SAMPLES for i in range(min(len(sample), 70))]
    for text in SAMPLES + ["".join(rng.choices(scraps, k=12)) for _ in range(300)]:
        ids = ours.encode(text, special=special)
        assert ids == theirs.encode(text, add_special_tokens=False).ids
        assert ours.decode(ids) == text


@pytest.mark.parametrize(
    ("pre", "text", "words"),
    [
        ("refact", "a  12's", ["a", " ", " 12", "'s"]),
        ("smollm", "a  12's", ["a", "  ", "1", "2", "'s"]),
        ("llama-bpe", "I'M 12345!\n(x", ["I", "'M", " ", "123", "45", "!\n", "(x"]),
        ("qwen2", "12 कि", ["1", "2", " क", "ि"]),
        ("qwen35", "12 कि", ["1", "2", " कि"]),
        ("tekken", "getURL it's 12", ["get", "URL", " it", "'s", " ", "1", "2"]),
        ("falcon", "a.b$ 12345", ["a", ".", "b", "$", " ", "123", "45"]),
        ("falcon", "aña aóa", ["aña", " a\ufffd", "\ufffd", "a"]),  # the second byte of ó is spelled ³
        ("deepseek-coder", "it's +12 a中\n\n", ["it", "'", "s", " +", "1", "2", " a", "中", "\n", "\n"]),
        ("deepseek-llm", "aé+b 中  ", ["a", "é", "+", "b", " ", "中", "  "]),
        ("gpt-4o", "getURL it's 1234", ["get", "URL", " it's", " ", "123", "4"]),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(pre, text, words):
    data = text.encode()
    spans = [(i, j, k) for i in range(len(data)) for k in range(i + 2, len(data) + 1) for j in range(i + 1, k)]
    every_merge = sorted({(data[i:j], data[j:k]) for i, j, k in spans})
    assert pieces(Tokenizer(byte_level(every_merge, pre=pre)), text) == words


@pytest.mark.parametrize("pre", RECIPES)
def test_every_recipe_loses_nothing(pre):
    tokenizer = Tokenizer(byte_level(pre=pre))
    text = "".join(map(chr, range(256))) + "".join(SAMPLES[2:6])
    assert tokenizer.encode(text) == list(text.encode())


@pytest.mark.parametrize(("pre", "result"), [("qwen2", "\u00e9"), ("qwen35", "\u00e9"), ("llama-bpe", "e\u0301")])
def test_only_some_families_compose_accents(pre, result):
    assert Tokenizer(byte_level(pre=pre)).encode("e\u0301") == list(result.encode())


@pytest.mark.parametrize(("pre", "result"), [("llama-bpe", ["cat"]), ("qwen2", ["c", "a", "t"])])
def test_only_some_families_take_words_that_no_merge_makes(pre, result):
    assert pieces(Tokenizer(byte_level(words=[b"cat"], pre=pre)), "cat") == result


def test_a_long_text_is_encoded_like_its_parts():
    tokenizer = Tokenizer(byte_level([(b"a", b"b")]))
    assert tokenizer.encode(" abc\u00e9" * 2000) == tokenizer.encode(" abc\u00e9") * 2000


def test_markers_are_tokens_or_text_as_asked():
    tokenizer = Tokenizer(byte_level())
    text = "<think>a<|im_end|>"
    assert pieces(tokenizer, text) == ["<think>", "a", "<|im_end|>"]
    assert tokenizer.encode(text, special=False) == list(text.encode())
    assert tokenizer.decode(tokenizer.encode(text), special=False) == "<think>a"


def test_no_merge_makes_a_marker():
    keys = {"model": "gpt2", "pre": "llama-bpe", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    tokenizer = Tokenizer(metadata(**keys, token_type=[1, 1, 3]))
    assert (tokenizer.encode("ab"), tokenizer.encode("ab", special=False)) == ([2], [0, 1])


def test_added_blanks_are_ordinary_text():
    tokenizer = Tokenizer(metadata(model="gpt2", pre="olmo", tokens=["a", "  "], token_type=[1, 4], merges=[]))
    assert tokenizer.encode("a  a", special=False) == [0, 1, 0]
    assert tokenizer.decode([0, 1, 0]) == "a  a"


def test_a_character_that_serves_as_padding_is_still_text():
    keys = {"tokens": ["!", "a", "!!"], "token_type": [3, 1, 1], "merges": ["! !"], "padding_token_id": 0}
    tokenizer = Tokenizer(metadata(model="gpt2", pre="llama-bpe", **keys))
    assert tokenizer.encode("a!!", special=False) == tokenizer.encode("a!!") == [1, 0, 0]
    assert tokenizer.decode([1, 0], special=False) == "a!"


def test_an_entry_stored_as_plain_text_is_shown_but_not_produced():
    keys = {"tokens": ["™", "â", "Ħ", "¢", "âĦ", "âĦ¢"], "merges": ["â Ħ", "âĦ ¢"]}
    tokenizer = Tokenizer(metadata(model="gpt2", pre="command-r", **keys))
    assert tokenizer.encode("™") == [5]
    assert tokenizer.decode([0, 5]) == "™™"


def test_padding_is_never_read_or_shown():
    tokenizer = Tokenizer(byte_level())
    assert tokenizer.encode("[PAD]") == list(b"[PAD]")
    assert tokenizer.token_bytes(tokenizer.size - 1) == b""


@pytest.mark.parametrize(
    ("keys", "text", "result"),
    [
        ({"add_bos_token": True}, "a", ["<s>", "a"]),
        ({"add_bos_token": True}, "<s>a", ["<s>", "a"]),
        ({"add_bos_token": True, "bos_token_id": None}, "a", ["a"]),
        ({"add_bos_token": False, "pre": "llama-bpe"}, "a", ["a"]),
        ({"pre": "llama-bpe"}, "", ["<s>"]),
        ({}, "a", ["a"]),
        ({"add_eos_token": True}, "a", ["a", "<|im_end|>"]),
        ({"add_eos_token": True, "add_bos_token": True}, "a<|im_end|>", ["<s>", "a", "<|im_end|>"]),
    ],
)
def test_bos_is_added_once_if_the_model_wants_it(keys, text, result):
    tokenizer = Tokenizer(byte_level(**keys))
    assert pieces(tokenizer, text, add_bos=True) == result
    assert pieces(tokenizer, "a") == ["a"]


def test_a_conversation_gains_no_eos():
    tokenizer = Tokenizer(byte_level(add_bos_token=True, add_eos_token=True))
    assert tokenizer.with_bos([97]) == tokenizer.with_bos([tokenizer.bos_id, 97]) == [tokenizer.bos_id, 97]


def test_the_file_decides_whether_accents_are_composed():
    assert Tokenizer(byte_level(pre="gpt-2", **{"normalizer.nfc": True})).encode("e\u0301") == [0xC3, 0xA9]
    assert Tokenizer(byte_level(pre="qwen2", **{"normalizer.nfc": False})).encode("e\u0301") == [0x65, 0xCC, 0x81]
    composing = sentencepiece(**{"normalizer.nfc": True})
    assert composing.decode(composing.encode("e\u0301")) == " \u00e9"


@pytest.mark.parametrize(
    ("key", "off", "on"),
    [
        ("normalizer.lowercase", False, True),
        ("normalizer.strip_accents", False, True),
        ("remove_extra_whitespaces", False, True),
        ("precompiled_charsmap", [], [1, 2]),
        ("add_space_prefix", False, True),
        ("metaspace.prepend_scheme", "never", "first"),
    ],
)
def test_a_step_that_we_lack_is_refused_by_name_unless_it_is_off(key, off, on):
    assert Tokenizer(byte_level(**{key: off})).encode("A  b") == list(b"A  b")
    with pytest.raises(ModelError, match=f"tokenizer.ggml.{key} to"):
        Tokenizer(byte_level(**{key: on}))


def test_stop_ids_are_the_named_and_the_well_known_markers():
    tokenizer = Tokenizer(byte_level(words=[b"</s>"], eot_token_id=10))
    assert Tokenizer(byte_level(fim_sep_token_id=10)).stop_ids == Tokenizer(byte_level()).stop_ids | {10}
    assert {tokenizer.decode([stop]) for stop in tokenizer.stop_ids} == {"<|im_end|>", "<|endoftext|>", "\n"}


def test_harmonys_end_of_a_message_is_markup_and_not_a_stop():
    markers = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]

    def having(tokens):
        keys = {"tokens": tokens, "token_type": [3] * len(tokens), "eot_token_id": tokens.index("<|end|>")}
        return Tokenizer(metadata(model="gpt2", pre="gpt-4o", merges=[], **keys))

    assert having(markers).stop_ids == having(markers).control_ids == {5, 6}
    assert having(markers[4:]).stop_ids == {0}


@pytest.mark.parametrize("stated", [{}, {"add_bos_token": False}])
def test_gemma4_merges_by_its_list_and_across_words_and_always_gets_bos(stated):
    ordinary = ["▁", "a", "b", "\n", "ab", "b▁", "b▁a", "\n\n", "</s>"]
    markers = ["<bos>", "<eos>", "<turn|>", "<|tool_response>", *GEMMA4.shown]
    keys = {
        "tokens": [*markers, *(f"<0x{byte:02X}>" for byte in range(256)), *ordinary],
        "token_type": [3] * len(markers) + [6] * 256 + [1] * len(ordinary),
        "merges": ["b ▁", "a b", "b▁ a", "\n \n"],
    }
    tokenizer = Tokenizer(metadata(model="gemma4", bos_token_id=0, **keys, **stated))
    assert pieces(tokenizer, "ab a\n\nab<turn|>a", add_bos=True) == ["<bos>", "a", "b a", "\n\n", "ab", "<turn|>", "a"]
    assert tokenizer.decode(tokenizer.encode(" é<0x41><turn|>", special=False), special=False) == " é<0x41><turn|>"
    assert tokenizer.stop_ids == {1, 2, 3} and tokenizer.control_ids == {0, 1, 2, 3}


def sentencepiece(**keys):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -1, "▁a": -2}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    defaults = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(scores),
        "scores": [0] * 259 + list(scores.values()),
        "bos_token_id": 1,
    }
    return Tokenizer(metadata(**defaults | keys))


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokenizer = sentencepiece()
    assert pieces(tokenizer, "abc cab", add_bos=True) == ["<s>", " a", "bc", " ", "c", "ab"]
    assert tokenizer.encode("é\n")[1:] == [3 + byte for byte in "é\n".encode()]
    assert tokenizer.decode(tokenizer.encode("é\n<0x41>")) == " é\n<0x41>"


@pytest.mark.parametrize("space", ["▁", " "])  # as tokenizer.json spells it, and as llama.cpp's converter does
def test_sentencepiece_reads_and_shows_added_blanks_as_whitespace(space):
    tokens = ["▁", "a", "▁a", "\r", "a\r", space * 2, "\n", "\n\n\n"]
    keys = {"tokens": tokens, "token_type": [1] * 5 + [4] * 3, "scores": [-1] * 5 + [0] * 3}
    tokenizer, text = Tokenizer(metadata(model="llama", add_space_prefix=False, **keys)), "a\r\n\n\n\n  a a"
    assert pieces(tokenizer, text, special=False) == ["a\r", "\n\n\n", "\n", "  ", "a", " a"]
    assert not tokenizer.markers


def test_sentencepiece_starts_each_run_with_a_space():
    assert pieces(sentencepiece(), " a</s>a<s> a") == [" ", " a", "</s>", " a", "<s>", " a"]
    assert pieces(sentencepiece(add_space_prefix=False), "a</s>a") == ["a", "</s>", "a"]
    assert pieces(sentencepiece(**{"metaspace.prepend_scheme": "first"}), "a</s>a") == [" a", "</s>", "a"]


def test_sentencepiece_has_a_bos_that_the_file_does_not_name():
    assert pieces(sentencepiece(bos_token_id=None), "a", add_bos=True) == ["<s>", " a"]


def test_sentencepiece_needs_a_score_for_each_token():
    with pytest.raises(ModelError, match="more tokens than token scores"):
        sentencepiece(scores=[0.0])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "martian"}, "pre-tokenizer 'martian'.*qwen35"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "bert"}, "kind 'bert'"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"merges": None}, "tokenizer.ggml.merges"),
        ({"token_type": [1]}, "266 tokens and 1 token types"),
        ({"eos_token_id": 266}, "eos_token_id = 266"),
    ],
)
def test_an_unusable_vocabulary_is_named(keys, message):
    with pytest.raises(ModelError, match=f"toy.gguf.*{message}"):
        Tokenizer(byte_level(**keys))


def test_a_lone_surrogate_is_refused():
    with pytest.raises(RequestError, match=r"U\+DCE9, after 'caf'"):
        Tokenizer(byte_level()).encode("caf\udce9")


@pytest.mark.parametrize("token_id", [-1, 266])
def test_an_id_outside_the_vocabulary_is_refused(token_id):
    with pytest.raises(RequestError, match=f"{token_id} is outside.*0 to 265"):
        Tokenizer(byte_level()).decode([65, token_id])
