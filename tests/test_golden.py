"""Hashes of logits and samples, which every device must reproduce.

They may change only together with strata.numerics.VERSION.
"""

import dataclasses
import hashlib

import pytest

from strata import Config, Engine, Request, Sampling, numerics
from strata.quant.types import WeightType
from tests.synthetic import Model
from tests.test_families import FIXTURES

# The model of a hash must not change when a weight type is added, so later types get a model of their own.
MODEL = Model(types=tuple(WeightType)[:22], embedding=WeightType.Q6_K, layers=4, experts=8, top_k=3, vocabulary=1000)
LATER_TYPES = (WeightType.MXFP4, WeightType.IQ1_S, WeightType.TQ1_0, WeightType.TQ2_0)
LATER_MODEL = dataclasses.replace(MODEL, types=LATER_TYPES, embedding=WeightType.MXFP4, layers=2)
REQUEST = Request(
    prompt=[i * i % 1000 for i in range(300)],
    max_new=24,
    sampling=Sampling(top_k=50, top_p=0.95, min_p=0.01, temperature=1.5, presence_penalty=0.5, seed=7),
    ignore_eos=True,
    logprobs=3,
    logits=True,
)
HASHES = {
    (1, "int8"): "95a8b87d4675a9a7618b27b31a9e705e64a98eb98410d030c685b6f73ee04bb2",
    (1, "int16"): "f6e4a3b3d9eb242b3651fe3a29b03c69b5360793708061d5d88ace90f251c8a5",
}


LATER_HASHES = {1: "fa6ddaab90b8ead891a1a229ced83e55e9e09a80b5e10228b4164c9d6a301126"}
HYBRID_HASHES = {1: "c68a1cff248349a541fc98453713a6b047d6c1f70fee681789bfa290e70b9e95"}
FAMILY_HASHES = {
    (1, "gemma4"): "24f17056a561a59d2aae322290d2349ecc9c92412ece4af7c15c478825789dbe",
    (1, "gpt-oss"): "198d334dec71794c9607fe16c3add23b6b8923de563e652706481fbc48a6200b",
    (1, "qwen3next"): "b71d6f9001638b53f86eb149aa1a8e2f6fd0cdde0f11bff7ba7ba2992899d1f2",
}
QWEN2_HASHES = {1: "6866c1b7276ef971dbbdf494a39dbade15a3ad15b623842464a72f04260a8f77"}
CUDA = [{}, {"expert_cache": 28}, {"expert_cache": 0, "prefill": 40}, {"expert_cache": 9, "pcie_frac": 0.5}]


every_placement = pytest.mark.parametrize(
    "config",
    [{"device": "cpu"}, *(pytest.param({"device": "cuda", **own}, marks=pytest.mark.gpu) for own in CUDA)],
    ids=str,
)


def digest(model, request, config):
    with Engine(model, config) as engine:
        answer = engine.generate(request)
    assert len(set(answer.token_ids)) > 12
    return hashlib.sha256(answer.logits.tobytes() + repr(answer.choices).encode()).hexdigest()


@pytest.mark.parametrize("kv", ["int8", "int16"])
@every_placement
def test_hash(tmp_path, config, kv):
    """A model with 22 weight types, past the first span of attention."""
    assert (
        digest(MODEL.write(tmp_path / "model.gguf"), REQUEST, Config(kv=kv, **config)) == HASHES[numerics.VERSION, kv]
    )


@every_placement
def test_hash_of_later_types(tmp_path, config):
    model = LATER_MODEL.write(tmp_path / "model.gguf")
    assert digest(model, REQUEST, Config(**config)) == LATER_HASHES[numerics.VERSION]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Of the experts")
def test_hash_of_later_types_with_experts_read_from_the_file(tmp_path):
    config = Config(device="cuda", expert_cache=9, ram="1B")
    assert digest(LATER_MODEL.write(tmp_path / "model.gguf"), REQUEST, config) == LATER_HASHES[numerics.VERSION]


@every_placement
def test_hash_of_qwen4exp(config):
    request = dataclasses.replace(REQUEST, prompt=[token % 320 for token in REQUEST.prompt])
    assert digest(FIXTURES / "qwen4exp/model.gguf", request, Config(**config)) == HYBRID_HASHES[numerics.VERSION]


@pytest.mark.parametrize("family", ["gemma4", "gpt-oss", "qwen3next"])
@pytest.mark.parametrize(
    "config",
    [
        {"device": "cpu"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "expert_cache": 5, "prefill": 40}, marks=pytest.mark.gpu),
        pytest.param({"device": "cuda", "expert_cache": 3, "pcie_frac": 0.5}, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "resident", "cached", "cpu-experts"],
)
def test_hash_of_a_family(family, config):
    request = dataclasses.replace(REQUEST, prompt=[token % 320 for token in REQUEST.prompt])
    assert (
        digest(FIXTURES / family / "model.gguf", request, Config(**config)) == FAMILY_HASHES[numerics.VERSION, family]
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_hash_of_qwen2(device):
    request = dataclasses.replace(REQUEST, prompt=[token % 320 for token in REQUEST.prompt])
    assert digest(FIXTURES / "qwen2/model.gguf", request, Config(device=device)) == QWEN2_HASHES[numerics.VERSION]
