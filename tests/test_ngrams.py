"""The n-gram hash and table at the flagship's size."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

from strata import Config, Engine
from strata.cpu.decode import dequantize
from strata.cpu.ngrams import NgramReader, table_rows
from strata.cpu.workers import Workers
from strata.formats.gguf import ModelFile
from strata.mapping import origin
from strata.models import read_network
from strata.ops import Ngrams, Span
from strata.quant.types import WeightType
from tests.flagship import SETTINGS, TABLE, TABLE_ROWS, shapes, typed, vocabulary, write_pack
from tests.synthetic import random_tensor

HASH = (
    np.array(SETTINGS[f"ple.{name}"], np.uint64) for name in ("layer_multipliers", "head_vocab_sizes", "head_offsets")
)
FLAGSHIP = Ngrams(None, *HASH, separator=248044)
LAST_ROW = random_tensor(WeightType.IQ4_NL, (1, 160), 0)

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be read directly")


def test_the_published_rows():
    assert table_rows(FLAGSHIP, [], [248045])[0].tolist() == [
        *(13981229, 30076798, 49239434, 61315716, 98540601, 111186732, 120378863, 146384625),
        *(173637879, 184336749, 217808755, 222173721, 249579227, 277180543, 299757935, 312970430),
    ]


def test_an_ngram_starts_again_after_a_separator_and_goes_on_across_spans():
    rows = table_rows(FLAGSHIP, [], [5, 6, 248044, 7, 8, 9])
    assert (rows[3:] == table_rows(FLAGSHIP, [], [7, 8, 9])).all()
    assert (rows[2:] == table_rows(FLAGSHIP, [5, 6], [248044, 7, 8, 9])).all()
    assert (rows[2] != table_rows(FLAGSHIP, [], [248044])).all()


def metadata(**changes):
    keys = {f"qwen4exp.{name}": value for name, value in (SETTINGS | changes).items()}
    return {"general.architecture": "qwen4exp", **keys}


def write_last_row(path, end):
    with path.open("r+b") as file:
        file.seek(end - LAST_ROW.data.size)
        file.write(LAST_ROW.data.tobytes())


def check_the_last_row(file):
    """The last 90 rows are padding that no hash reaches, so two heads of one row each are pointed at the two ends."""
    (ngrams,) = read_network(file).inventory.ngrams
    assert np.array_equal(table_rows(ngrams, [7], [8, 9]), table_rows(FLAGSHIP, [7], [8, 9]))
    ends = dataclasses.replace(ngrams, sizes=np.ones(2, np.uint64), offsets=np.array([0, TABLE_ROWS - 1], np.uint64))
    for mode in ("mmap", "direct"):
        with closing(NgramReader(ends, mode)) as reader:
            found = reader.look_up([Span([1], 0, None)], Workers(1))
        assert found.tolist() == [[0] * 160 + dequantize(LAST_ROW)[0].tolist()]


@pytest.fixture
def folder(tmp_path):
    """Sparse files take no room, but would alarm whatever measures or copies the folder later."""
    yield tmp_path
    for path in tmp_path.iterdir():
        path.unlink()


def test_the_full_size_pack_opens_and_reads_the_last_of_320_million_rows(folder):
    types = {TABLE: "IQ4_NL", "ssm_conv1d": "F32", "ple_conv1d": "F16", "token_embd": "IQ4_XS"}
    types |= dict.fromkeys(("hc_", "ffn_gate_inp", "ssm_alpha", "ssm_beta", "indexer", "ple_"), "BF16")
    types |= {"1.ffn_down_exps": "Q2_0", "ffn_down": "IQ4_NL", "_exps": "IQ3_S", "": "Q6_K"}
    *weights, table = typed(shapes(), types)
    first, second = write_pack(folder, metadata() | vocabulary(), [weights, [table]])
    assert second.stat().st_size == 28_800_138_432  # as published
    write_last_row(second, 28_800_138_432)

    with Engine(first, Config(device="cpu", ram="64GiB", max_context=262_144)) as engine:
        assert len(engine.file.tensors) == 1224 and engine.plan.expert_count == 48 * 512
        assert engine.tokenizer.stop_ids == {248044, 248046}
        check_the_last_row(engine.file)


def test_another_publishers_layout(folder):
    """The first shard has no tensor, the table lies among weights, and one layer's 256 experts span two files."""
    types = {TABLE: "IQ4_NL", "ffn_down_exps": "Q5_1", "_exps": "Q4_K"}
    types |= dict.fromkeys(("conv1d", "inject", "ffn_gate_inp", "ssm_alpha", "ssm_beta"), "F32") | {"": "Q8_0"}
    *weights, table = typed(shapes(experts=256), types)
    cut = [name for name, _, _ in weights].index("blk.11.ffn_up_exps.weight")
    extra = {
        "attention.recurrent_layers": [True, True, True, False] * 12,
        "ple.seed": 1234,
        "ple.row_count": TABLE_ROWS,
    }
    paths = write_pack(
        folder, metadata(expert_count=256, **extra), [[], [weights[0], table, *weights[1:cut]], weights[cut:]]
    )
    file = ModelFile.open(paths[-1])
    write_last_row(paths[1], origin(file.tensor(TABLE).data)[1] + 90 * TABLE_ROWS)
    check_the_last_row(ModelFile.open(paths[-1]))
