"""Hashes of logits and samples taken on an H100, which every device must reproduce.

They may change only together with strata.numerics.VERSION.
"""

import dataclasses
import hashlib

import pytest

from strata import Config, Engine, Request, Sampling, numerics
from strata.quant.types import WeightType
from tests.synthetic import Model
from tests.test_families import FIXTURES

FIRST_TYPES = tuple(WeightType)[:22]  # the model of a hash must not change when a type is added
MODEL = Model(types=FIRST_TYPES, embedding=WeightType.Q6_K, layers=4, experts=8, top_k=3, vocabulary=1000)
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


HYBRID_HASHES = {1: "c68a1cff248349a541fc98453713a6b047d6c1f70fee681789bfa290e70b9e95"}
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
    """A model with every weight type, past the first span of attention."""
    assert (
        digest(MODEL.write(tmp_path / "model.gguf"), REQUEST, Config(kv=kv, **config)) == HASHES[numerics.VERSION, kv]
    )


@every_placement
def test_hash_of_qwen4exp(config):
    request = dataclasses.replace(REQUEST, prompt=[token % 320 for token in REQUEST.prompt])
    assert digest(FIXTURES / "qwen4exp/model.gguf", request, Config(**config)) == HYBRID_HASHES[numerics.VERSION]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_hash_of_qwen2(device):
    request = dataclasses.replace(REQUEST, prompt=[token % 320 for token in REQUEST.prompt])
    assert digest(FIXTURES / "qwen2/model.gguf", request, Config(device=device)) == QWEN2_HASHES[numerics.VERSION]
