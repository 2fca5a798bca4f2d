"""Write a GGUF file with random weights in the shape of a published model, which Strata and llama.cpp both load.

    python -m bench.shapes gpt-oss-20b gpt-oss.gguf [--layers 2]
    python -m bench.versus gpt-oss.gguf --llama-cpp build/bin --rows decode prompt-4k

The file costs an engine what the real one costs, and its text is noise. A token's embedding stays the larger part of
its residual, so random tokens use the experts about evenly, which is harder on an expert cache than real text is.
"""

import argparse
import math
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np

from strata.convert.writer import Target, check_output, write_gguf
from strata.cpu.decode import dequantize
from strata.formats.hf_config import HfConfig
from strata.formats.metadata import Metadata
from strata.formats.progress import silent
from strata.layers.reader import ShapeRecorder
from strata.models import FAMILIES
from strata.quant.types import WeightType
from tests.synthetic import random_tensor

POOL_BLOCKS = 200_003  # a prime, so that rows which are cut from the pool differ
WRITE_GAIN = 0.05  # of what a block adds to the residual


def mxfp4(name, inputs):
    """As in ggml-org's gpt-oss files."""
    return WeightType.MXFP4 if "_exps" in name else WeightType.Q8_0


def q4_k_m(name, inputs):
    """About llama.cpp's mixture: half the layers get more bits, and rows of 704 and 2,112 need blocks of 32."""
    if name.startswith("token_embd"):
        return WeightType.Q6_K
    more_bits = int(name.split(".")[1]) % 2 == 0 and ("attn_v" in name or "ffn_down" in name)
    if inputs % WeightType.Q4_K.block_values:
        return WeightType.Q8_0 if more_bits else WeightType.Q5_0
    return WeightType.Q6_K if more_bits else WeightType.Q4_K


# Each model's architecture, the types of its matrices, and its config.json.
MODELS = {
    "gpt-oss-20b": (
        "gpt-oss",
        mxfp4,
        {
            "vocab_size": 201088,
            "num_hidden_layers": 24,
            "max_position_embeddings": 131072,
            "hidden_size": 2880,
            "intermediate_size": 2880,
            "num_attention_heads": 64,
            "num_key_value_heads": 8,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 32.0,
                "original_max_position_embeddings": 4096,
                "truncate": False,
            },
        },
    ),
    "gemma-4-26b-a4b": (
        "gemma4",
        q4_k_m,
        {
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "max_position_embeddings": 262144,
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "sliding_window": 1024,
            "enable_moe_block": True,
            "moe_intermediate_size": 704,
            "num_experts": 128,
            "top_k_experts": 8,
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
        },
    ),
}


@cache
def pool(kind, deviation):
    """uint8 [blocks, bytes], whose values have about this standard deviation."""
    unit = dequantize(random_tensor(kind, (64, 256), 0)).std()
    blocks = POOL_BLOCKS * (1 if kind.quantized else 41)
    return random_tensor(kind, (blocks, kind.block_values), 1, deviation / unit).data


def matrix_chunks(name, shape, kind, deviation):
    blocks, left = pool(kind, deviation), math.prod(shape) // kind.block_values
    start = zlib.crc32(name.encode()) % len(blocks)
    while left:
        piece = blocks[start : start + left]
        yield piece
        left, start = left - len(piece), 0


def small_weight(name, shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.uniform(0.9, 1.1, shape)
    if name.endswith(".bias"):
        values = rng.normal(0, WRITE_GAIN / 4, shape)
    elif name == "output_norm.weight":  # or else tied embeddings would make each token predict itself
        values *= rng.choice([-1, 1], shape)
    elif name.endswith(("q_norm.weight", "k_norm.weight")):  # scores then have a deviation of about 1
        values /= shape[0] ** 0.25
    return values.astype(np.float32)


def make_tensor(name, shape, choose_type, is_gemma):
    """Gemma scales up its embeddings, scales down its routers' inputs, and norms what its blocks write."""
    if len(shape) == 1 or name.endswith(".bias"):
        values = small_weight(name, shape)
        if is_gemma and name.endswith(("post_attention_norm.weight", "post_ffw_norm.weight")):
            values *= WRITE_GAIN
        return Target(name, shape, iter([values])), WeightType.F32
    deviation = 1 / math.sqrt(shape[-1])
    if ("ffn_gate_inp" if is_gemma else "token_embd") in name:
        deviation = 1.0
    elif "attn_output" in name or "ffn_down" in name:
        deviation *= WRITE_GAIN
    kind = WeightType.F32 if "ffn_gate_inp" in name else choose_type(name, shape[-1])
    return Target(name, shape, matrix_chunks(name, shape, kind, deviation)), kind


def vocabulary(size):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "th"]
    tokens += [f"w{index}" for index in range(len(tokens), size - 1)] + ["<|endoftext|>"]
    types = [int(gguf.TokenType.NORMAL)] * (size - 1) + [int(gguf.TokenType.CONTROL)]
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": ["t h"]}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | {"eos_token_id": size - 1}).items()}


def write(model, out, **settings):
    """`settings` replace those of the model's config.json."""
    architecture, choose_type, published = MODELS[model]
    family = FAMILIES[architecture]
    config = HfConfig({**family.config_defaults, **published, **settings}, model)
    keys = {**family.convert_config(config), **config.yarn_keys()}
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}

    names = [name for name, _ in family.checkpoint_names(config)]
    if config.flag("tie_word_embeddings", False):
        names.remove("output.weight")
    family(recorder := ShapeRecorder(Metadata({"general.architecture": architecture, **keys}, model), set(names)))
    tensors = [make_tensor(name, recorder.shapes[name], choose_type, architecture == "gemma4") for name in names]
    for name, values in family.computed_tensors(config).items():
        tensors.append((Target(name, values.shape, iter([values])), WeightType.F32))
    check_output(out)
    write_gguf(out, architecture, keys | vocabulary(config.size("vocab_size")), tensors, "Writing", silent)


def main():
    parser = argparse.ArgumentParser("python -m bench.shapes", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path, help="the .gguf file to write")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a trial")
    args = parser.parse_args()
    write(args.model, args.out, **({"num_hidden_layers": args.layers} if args.layers else {}))
    print(args.out)


if __name__ == "__main__":
    main()
