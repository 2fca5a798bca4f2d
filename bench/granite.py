"""A model of the shape of granite-3.1-1b-a400m at IQ3_S, with random weights."""

from strata.quant.types import WeightType
from tests.synthetic import Model

GRANITE = Model(
    types=(WeightType.IQ3_S,),
    embedding=WeightType.Q6_K,  # as llama-quantize leaves it
    layers=24,
    width=1024,
    hidden=512,
    heads=16,
    kv_heads=8,
    experts=32,
    top_k=8,
    vocabulary=49155,
    context=131072,
)
