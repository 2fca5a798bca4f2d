"""Hashes of logits and samples taken on an H100, which every device must reproduce.

They may change only together with strata.numerics.VERSION.
"""

import hashlib

import pytest

from strata import Config, Engine, Request, Sampling, numerics
from strata.formats.types import WeightType
from tests.synthetic import Model

MODEL = Model(types=tuple(WeightType), embedding=WeightType.Q6_K, layers=4, experts=8, top_k=3, vocabulary=1000)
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


CUDA = [{}, {"expert_cache": 28}, {"expert_cache": 0, "prefill": 40}, {"expert_cache": 9, "pcie_frac": 0.5}]


@pytest.mark.parametrize("kv", ["int8", "int16"])
@pytest.mark.parametrize(
    "config",
    [{"device": "cpu"}, *(pytest.param({"device": "cuda", **own}, marks=pytest.mark.gpu) for own in CUDA)],
    ids=str,
)
def test_hash(tmp_path, config, kv):
    """A model with every weight type, past the first span of attention."""
    with Engine(MODEL.write(tmp_path / "model.gguf"), Config(kv=kv, **config)) as engine:
        answer = engine.generate(REQUEST)
    assert len(set(answer.token_ids)) > 12
    digest = hashlib.sha256(answer.logits.tobytes() + repr(answer.choices).encode()).hexdigest()
    assert digest == HASHES[numerics.VERSION, kv]
