"""llama.cpp's test vocabularies give the ids that its test vectors list."""

import pytest

from strata.errors import ModelError
from strata.formats.metadata import Metadata
from strata.text.tokenizer import Tokenizer
from tests.text.vocabularies import llama_cpp_file, llama_cpp_vocabulary

SEPARATOR = "\n__ggml_vocab_test__\n"
BYTE_LEVEL = ["command-r", "deepseek-coder", "deepseek-llm", "falcon", "gpt-2", "llama-bpe", "mpt", "qwen2", "qwen35"]
# Where llama.cpp departs from the tokenizer.json of Qwen3.5 and of Granite, these keys make Strata follow it.
AS_IN_LLAMA_CPP = {"qwen35": {"tokenizer.ggml.normalizer.nfc": False}, "refact": {"tokenizer.ggml.pre": "starcoder"}}


@pytest.mark.parametrize("name", [*BYTE_LEVEL, "refact", "starcoder", "gemma-4"])
def test_the_test_vectors_pass(name):
    tokenizer = Tokenizer(Metadata({**llama_cpp_vocabulary(name), **AS_IN_LLAMA_CPP.get(name, {})}, name))
    texts = llama_cpp_file(f"{name}.gguf.inp").read_bytes().decode()
    texts = texts.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = llama_cpp_file(f"{name}.gguf.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text, special=False) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["aquila", "gpt-neox"])
def test_a_file_that_does_not_say_how_it_splits_is_refused(name):
    with pytest.raises(ModelError, match="convert this one again"):
        Tokenizer(llama_cpp_vocabulary(name))
