"""Small vocabularies made by hand, and published ones in the form that a GGUF file gives them."""

import functools
import json
import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from strata.formats.header import parse_header
from strata.formats.metadata import Metadata

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROL = ["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "[TOOL]", "@@mark"]
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_STAND_INS = {byte: 256 + place for place, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


def spell(data):
    """Bytes as a byte-level vocabulary writes them."""
    return "".join(chr(_STAND_INS.get(byte, byte)) for byte in data)


def metadata(template=None, **keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}
    return Metadata(values | ({"tokenizer.chat_template": template} if template else {}), "toy.gguf")


def byte_level(pairs=(), words=(), **keys):
    """Ids 0 to 255 are the bytes. Then come the merged `pairs`, the unmerged `words`, markers and one padding entry."""
    ordinary = [*(bytes([byte]) for byte in range(256)), *(a + b for a, b in pairs), *words]
    defaults = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": [*map(spell, ordinary), *CONTROL, *MARKUP, "[PAD]"],
        "token_type": [1] * len(ordinary) + [3] * len(CONTROL) + [4] * len(MARKUP) + [5],
        "merges": [f"{spell(a)} {spell(b)}" for a, b in pairs],
        "bos_token_id": len(ordinary),
        "eos_token_id": len(ordinary) + 2,
    }
    return metadata(**defaults | keys)


@functools.cache
def _download(repo):
    try:
        return [Path(hf_hub_download(repo, name)) for name in ("tokenizer.json", "tokenizer_config.json")]
    except OSError as error:
        return error


def published_files(repo):
    """The paths of a repository's tokenizer.json and tokenizer_config.json. Skips the test if they can't be had."""
    if isinstance(files := _download(repo), OSError):
        pytest.skip(f"cannot download the tokenizer of {repo}: {type(files).__name__}")
    return files


def published(repo):
    spec, config = (json.loads(path.read_bytes()) for path in published_files(repo))
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    return metadata(
        config["chat_template"],
        model="gpt2",
        pre={GRANITE: "refact", SMOLLM: "smollm"}[repo],
        tokens=tokens,
        token_type=[3 if token in added else 1 for token in tokens],
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]],
        bos_token_id=ids[config["bos_token"]],
        eos_token_id=ids[config["eos_token"]],
    )


def llama_cpp_file(name):
    """The path of one of llama.cpp's `ggml-vocab-*` files. Skips the test if their folder is not given."""
    if not (folder := os.environ.get("STRATA_TEST_LLAMA_VOCABULARIES")):
        pytest.skip("set STRATA_TEST_LLAMA_VOCABULARIES to llama.cpp's models folder")
    return Path(folder) / f"ggml-vocab-{name}"


def llama_cpp_vocabulary(name):
    path = llama_cpp_file(f"{name}.gguf")
    return parse_header(path.read_bytes(), path.name).metadata
