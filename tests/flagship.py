"""Qwen3.8-Flash-Next at its full size, as sparse files: every key and tensor of a published pack, and no weight."""

import itertools
import math
import os
import struct

import gguf

from strata.quant.types import WeightType
from tests.formats.samples import ARRAY, I32, U16, entry, gguf_bytes, key, text

WIDTH, STREAMS, VOCABULARY, TABLE_ROWS = 2560, 4, 248_320, 320_001_536
TABLE = "per_layer_token_embd.weight"
SIZES = [20_000_000 + more for more in (3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171)]
MARKERS = {248044: "<|endoftext|>", 248045: "<|im_start|>", 248046: "<|im_end|>"}
SETTINGS = {
    "block_count": 48,
    "context_length": 262_144,
    "embedding_length": WIDTH,
    "full_attention_interval": 4,
    "attention.head_count": 24,
    "attention.head_count_kv": 2,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.compress_ratios": [0, 0, 0, 4] * 12,
    "attention.indexer.head_count": 4,
    "attention.indexer.key_length": 128,
    "attention.indexer.top_k": 2048,
    "rope.dimension_count": 64,
    "rope.freq_base": 1e7,
    "rope.dimension_sections": [11, 11, 10, 0],
    "expert_count": 512,
    "expert_used_count": 10,
    "expert_feed_forward_length": 640,
    "expert_shared_feed_forward_length": 640,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.inner_size": 6144,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "hyper_connection.count": STREAMS,
    "hyper_connection.low_rank": 320,
    "embedding_length_per_layer_input": 160,
    "ple.layers": [1],
    "ple.ngram_size": 3,
    "ple.heads_per_ngram": 8,
    "ple.conv_kernel": 4,
    "ple.eos_token_id": 248044,
    "ple.image_token_id": 248056,
    "ple.layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
    "ple.head_vocab_sizes": SIZES,
    "ple.head_offsets": [0, *itertools.accumulate(SIZES[:-1])],
}


def shapes(experts=512):
    """Each tensor's name and shape, outermost axis first. The table comes last."""
    wide = STREAMS * WIDTH
    connection = {"norm": (wide,), "down": (320, wide), "up": (wide, 320)}
    every = {
        f"hc_{block}_{part}": shape
        for block in ("attn", "ffn")
        for part, shape in (connection | {"inject": (STREAMS, wide)}).items()
    }
    every |= {"ffn_gate_inp": (experts, WIDTH), "ffn_gate_inp_shexp": (WIDTH,)}
    for part, shape in {"gate": (640, WIDTH), "up": (640, WIDTH), "down": (WIDTH, 640)}.items():
        every |= {f"ffn_{part}_exps": (experts, *shape), f"ffn_{part}_shexp": shape}
    recurrent = {"attn_qkv": (10240, WIDTH), "attn_gate": (6144, WIDTH), "ssm_out": (WIDTH, 6144), "ssm_norm": (128,)}
    recurrent |= {"ssm_alpha": (48, WIDTH), "ssm_beta": (48, WIDTH), "ssm_conv1d": (10240, 4)}
    attending = {"attn_q": (12288, WIDTH), "attn_k": (512, WIDTH), "attn_v": (512, WIDTH), "attn_output": (WIDTH, 6144)}
    attending |= {"attn_q_norm": (256,), "attn_k_norm": (256,), "indexer.q_norm": (128,), "indexer.k_norm": (128,)}
    attending |= {"indexer.q_proj": (512, WIDTH), "indexer.k_proj": (128, WIDTH)}
    ngrams = {"ple_key": (wide, WIDTH), "ple_value": (WIDTH, WIDTH), "ple_conv1d": (wide, 4)}
    ngrams |= {f"ple_norm_{part}": (wide,) for part in ("key", "query", "conv")}

    found = {"token_embd.weight": (VOCABULARY, WIDTH), "output.weight": (VOCABULARY, WIDTH)}
    found |= {f"output_hc_{part}.weight": shape for part, shape in connection.items()}
    for layer in range(48):
        tensors = every | (attending if layer % 4 == 3 else recurrent) | (ngrams if layer == 1 else {})
        found |= {f"blk.{layer}.{name}.weight": shape for name, shape in tensors.items()}
        if layer % 4 != 3:
            found |= {f"blk.{layer}.ssm_a": (48,), f"blk.{layer}.ssm_dt.bias": (48,)}
    return found | {TABLE: (TABLE_ROWS, 160)}


def vocabulary():
    """The markers at their published ids. All else is padding, which is quick to read."""
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35",
        "tokenizer.ggml.tokens": ["a", "b", "ab", *(MARKERS.get(index, "") for index in range(3, VOCABULARY))],
        "tokenizer.ggml.token_type": [1, 1, 1, *(3 if index in MARKERS else 5 for index in range(3, VOCABULARY))],
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 248044,
        "tokenizer.ggml.eos_token_id": 248046,
        "tokenizer.ggml.add_bos_token": False,
    }


def write_pack(folder, metadata, shards):
    """`shards` lists each file's tensors as (name, type, shape). Returns the files' paths."""
    paths = [folder / f"pack-{number:05}-of-{len(shards):05}.gguf" for number in range(1, len(shards) + 1)]
    for number, (path, tensors) in enumerate(zip(paths, shards, strict=True)):
        keys = [_key(name, value) for name, value in metadata.items() if not number]
        keys.append(key("split.no", U16, struct.pack("<H", number)))
        keys.append(key("split.count", U16, struct.pack("<H", len(shards))))
        keys.append(key("split.tensors.count", I32, struct.pack("<i", sum(map(len, shards)))))
        entries, offset = [], 0
        for name, kind, shape in tensors:
            entries.append(entry(name, shape[::-1], kind.ggml_id, offset))
            offset += -(-kind.row_bytes(math.prod(shape)) // 32) * 32
        os.truncate(path, path.write_bytes(gguf_bytes(keys, entries, b"")) + offset)
    return paths


def typed(tensors, types):
    """`types` maps part of a name to a type's name, and the first that matches decides. Vectors are F32."""
    return [
        (name, WeightType[next(types[part] for part in types if part in name) if len(shape) > 1 else "F32"], shape)
        for name, shape in tensors.items()
    ]


def _key(name, value):
    """Integers take 64 bits, which the published multipliers need."""
    items = value if isinstance(value, list) else [value]
    kind, code = {str: ("STRING", ""), bool: ("BOOL", "?"), int: ("INT64", "q"), float: ("FLOAT32", "f")}[
        type(items[0])
    ]
    body = struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(text, items))
    if items is value:
        return key(name, ARRAY, struct.pack("<IQ", gguf.GGUFValueType[kind], len(items)) + body)
    return key(name, gguf.GGUFValueType[kind], body)
