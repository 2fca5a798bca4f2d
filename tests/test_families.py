"""Each family against transformers, on a tiny checkpoint that llama.cpp converted (see fixtures/make_families.py)."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from strata import Config, Engine, ModelError, Request
from strata.cpu.sampling import log_softmax
from strata.formats.gguf import ModelFile
from strata.formats.types import WeightType
from strata.models import FAMILIES, read_network
from strata.ops import DeltaNet, Ngrams
from tests.synthetic import Model, float_tensor, random_tensor

FIXTURES = Path(__file__).parent / "fixtures"
TINY = Model(types=(WeightType.Q8_0,), width=64, hidden=32, layers=1)
HYBRIDS = ("qwen35", "qwen35moe", "qwen4exp")
every_family = pytest.mark.parametrize("family", FAMILIES)


def logits_of(family, source="model.gguf", **config):
    reference = np.load(FIXTURES / family / "reference.npz")
    with Engine(FIXTURES / family / source, Config(**{"device": "cpu", **config})) as engine:
        return engine.generate(Request(prompt=reference["tokens"], max_new=0, logits=True)).logits, reference["logits"]


def median_kl(got, want):
    return np.median((np.exp(log_softmax(want)) * (log_softmax(want) - log_softmax(got))).sum(axis=1))


@every_family
def test_int16_cache_matches_transformers(family):
    got, want = logits_of(family, kv="int16")
    assert want.std() > 1
    assert np.abs(got - want).max() < 0.0025 * (4 if family in HYBRIDS else 2)  # for each layer


def without_the_indexer(patch):
    patch.setattr("strata.cpu.ops.select", lambda *args: None)


def without_ngrams(patch):
    patch.setattr("strata.models.hyper.NgramBlock.__call__", lambda self, ops, x, batch: x)


def without_separators(patch):
    patch.setattr("strata.models.hyper.Ngrams", lambda *args: Ngrams(*args[:-1], separator=0))


def without_the_value_heads_permutation(patch):
    patch.setattr(
        DeltaNet, "key_of_value", property(lambda own: np.arange(own.value_heads) * own.key_heads // own.value_heads)
    )


def without_the_sigmoid_gate(patch):
    patch.setattr("strata.models.blocks.DeltaNet", lambda **parts: DeltaNet(**parts | {"sigmoid_gate": False}))


@pytest.mark.parametrize(
    "change",
    [
        without_the_indexer,
        without_ngrams,
        without_separators,
        without_the_value_heads_permutation,
        without_the_sigmoid_gate,
    ],
)
def test_the_match_depends_on_each_part(monkeypatch, change):
    change(monkeypatch)
    got, want = logits_of("qwen4exp", kv="int16")
    assert np.abs(got - want).max() > 0.3


@every_family
def test_int8_cache_is_close(family):
    assert median_kl(*logits_of(family)) < 3e-3


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in HYBRIDS])
def test_a_checkpoint_runs_through_its_conversion(family, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(tmp_path))
    assert median_kl(*logits_of(family, "checkpoint")) < 3e-2


@pytest.mark.gpu
@every_family
def test_gpu_equals_cpu(family):
    assert logits_of(family, device="cuda", prefill=40)[0].tobytes() == logits_of(family)[0].tobytes()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"granitemoe.block_count": 2}, "blk.1.attn_norm"),
        ({"granitemoe.block_count": 4_000_000_000}, "block_count to 4000000000"),
        ({"granitemoe.attention.head_count": 0}, "head_count to 0"),
        ({"granitemoe.attention.head_count_kv": 3}, "do not divide"),
        ({"granitemoe.expert_used_count": 5}, "expert_used_count to 5, where 1 to 4"),
        ({"granitemoe.feed_forward_length": 64}, "ffn_gate_exps"),
        ({"granitemoe.rope.scaling.type": "yarn"}, "'yarn'"),
        ({"granitemoe.rope.scaling.attn_factor": 1.2}, "attn_factor"),
        ({"granitemoe.rope.dimension_count": 7}, "even number"),
        ({"granitemoe.logit_scale": -1.0}, "positive number"),
        ({"granitemoe.embedding_length": "wide"}, "an integer is needed"),
        ({"general.sampling.top_p": 7.0}, "general.sampling"),
    ],
)
def test_bad_settings_are_refused(tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        Engine(TINY.write(tmp_path / "model.gguf", **keys), Config(device="cpu"))


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_linear_rope_scaling(tmp_path, key):
    def rates(name, **keys):
        return read_network(ModelFile.open(TINY.write(tmp_path / name, **keys))).inventory.attention[0].rates

    assert np.abs(rates("a.gguf", **{f"granitemoe.{key}": 4.0}) - rates("b.gguf") // 4).max() <= 1


def test_a_draft_layer_is_passed_over_and_an_ordinary_one_is_not(tmp_path):
    model, keys = dataclasses.replace(TINY, layers=2), {"granitemoe.nextn_predict_layers": 1}
    mark = random_tensor(WeightType.F32, (64,), 0, name="blk.1.nextn.enorm.weight")
    path = model.write(tmp_path / "draft.gguf", lambda tensors: [*tensors, mark], **keys)
    assert len(read_network(ModelFile.open(path)).inventory.attention) == 1
    with pytest.raises(ModelError, match="block 1 as a draft layer"):
        read_network(ModelFile.open(model.write(tmp_path / "plain.gguf", **keys)))


def test_a_tensor_that_would_be_ignored_is_refused(tmp_path):
    bias = random_tensor(WeightType.F32, (64,), 0, name="blk.0.attn_q.bias")
    with pytest.raises(ModelError, match=r"blk\.0\.attn_q\.bias"):
        Engine(TINY.write(tmp_path / "model.gguf", lambda tensors: [*tensors, bias]), Config(device="cpu"))


@pytest.mark.parametrize("name", ["output_norm", "blk.0.ffn_gate_inp", "blk.0.ffn_up_exps"])
def test_non_finite_weights_are_named(tmp_path, name):
    def spoil(tensor):
        if tensor.name != f"{name}.weight":
            return tensor
        if tensor.type.quantized:
            return dataclasses.replace(tensor, data=np.full_like(tensor.data, 0x7C))
        return float_tensor(tensor.type, np.full(tensor.shape, np.inf, np.float32), tensor.name)

    with pytest.raises(ModelError, match=f"{name}.weight holds a NaN or an infinity"):
        Engine(TINY.write(tmp_path / "model.gguf", lambda tensors: map(spoil, tensors)), Config(device="cpu")).load()
