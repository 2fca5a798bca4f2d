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
    (1, "int8"): "10709852bee2c639e2467f4a375b47aa3cc6eeac79e4c696495be878c1b2c79f",
    (1, "int16"): "f6e4a3b3d9eb242b3651fe3a29b03c69b5360793708061d5d88ace90f251c8a5",
}


@pytest.mark.parametrize("kv", ["int8", "int16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_hash(tmp_path, device, kv):
    """A model with every weight type, past the first span of attention."""
    with Engine(MODEL.write(tmp_path / "model.gguf"), Config(device=device, kv=kv)) as engine:
        answer = engine.generate(REQUEST)
    assert len(set(answer.token_ids)) > 12
    digest = hashlib.sha256(answer.logits.tobytes() + repr(answer.choices).encode()).hexdigest()
    assert digest == HASHES[numerics.VERSION, kv]
