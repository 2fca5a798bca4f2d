"""How fast model files open. The target for the flagship's header is 2 s."""

import gguf
import numpy as np

from strata.formats.gguf import ModelFile

TOKENS, MERGES, TENSORS = 248_320, 247_587, 1_224


def test_open_a_flagship_sized_header(benchmark, tmp_path):
    path = tmp_path / "model.gguf"
    writer = gguf.GGUFWriter(path, "qwen4exp")
    writer.add_token_list([f"Ġword{index}" for index in range(TOKENS)])
    writer.add_token_types([1] * TOKENS)
    writer.add_token_merges([f"Ġword {index}" for index in range(MERGES)])
    for index in range(TENSORS):
        writer.add_tensor(f"blk.{index}.weight", np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def read_vocabulary():
        metadata = ModelFile.open(path).metadata
        return metadata.strings("tokenizer.ggml.tokens"), metadata.strings("tokenizer.ggml.merges")

    assert list(map(len, benchmark(read_vocabulary))) == [TOKENS, MERGES]
