"""Write an MTP head with random weights for a model, such as a twin of Qwen3.8-Flash-Next.

    python -m bench.twin_head twin-00001-of-00002.gguf twin-mtp.gguf

It has the shapes that the model calls for and the types of a converted head, so it costs what the real head costs.
Its drafts are noise.
"""

import argparse
import math
import zlib
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from strata.convert.head import head_type
from strata.convert.head_layout import FAMILIES_WITH_HEADS, head_layer, head_shapes
from strata.convert.writer import check_output
from strata.errors import ModelError
from strata.formats.atomic import replacing
from strata.formats.gguf import ModelFile
from strata.quant.types import WeightType
from tests.synthetic import float_tensor, random_tensor, uniform

DISTINCT_ROWS = 16_381  # a prime, so that the experts differ although their rows repeat
PEAK = 3.2  # in standard deviations, for random_tensor


def random_part(part: str, kind: WeightType, shape: tuple[int, ...]) -> np.ndarray:
    """The bytes of a norm near 1, or of a matrix that keeps the scale of its input."""
    seed, rows, inputs = zlib.crc32(part.encode()), math.prod(shape[:-1]), shape[-1]
    if len(shape) == 1:
        return float_tensor(kind, uniform(np.random.PCG64(seed), inputs, 0.9, 1.1)).data
    distinct = random_tensor(kind, (min(rows, DISTINCT_ROWS), inputs), seed, PEAK / math.sqrt(inputs))
    return np.resize(distinct.data, (rows, kind.row_bytes(inputs)))


def write_head(twin: Path, out: Path) -> None:
    model = ModelFile.open(twin).metadata
    if (architecture := model.string("general.architecture")) not in FAMILIES_WITH_HEADS:
        raise ModelError(f"{twin} takes no MTP head. Give a model of one of these: {', '.join(FAMILIES_WITH_HEADS)}.")
    layer = head_layer(model)
    shapes = head_shapes(model, ["ffn_gate_up_exps", "indexer.q_proj"])  # the forms of a converted head
    parts = [(part, head_type(part, shape), shape) for part, shape in shapes.items()]
    with replacing(out) as scratch, closing(gguf.GGUFWriter(scratch, architecture)) as writer:
        writer.add_block_count(layer + 1)
        writer.add_nextn_predict_layers(1)
        for part, kind, shape in parts:
            size, ggml_type = math.prod(shape[:-1]) * kind.row_bytes(shape[-1]), gguf.GGMLQuantizationType(kind.ggml_id)
            writer.add_tensor_info(f"blk.{layer}.{part}.weight", shape, np.dtype(np.float32), size, ggml_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for part in parts:
            writer.write_tensor_data(random_part(*part))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("twin", type=Path, help="any shard of the model")
    parser.add_argument("out", type=Path, help="the GGUF file to write")
    args = parser.parse_args()
    try:
        check_output(args.out)
        write_head(args.twin, args.out)
    except ModelError as error:
        parser.exit(1, f"error: {error}\n")
