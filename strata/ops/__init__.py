"""The contract between models and back ends: what a model is made of, what a step asks for, and the operations.

A model describes its parts and chains operations. A back end loads the parts and does all the arithmetic.
"""

from strata.ops.backend import Backend, Drafted, Forward, Pending, Residual, Sampled, StageBackend, Store
from strata.ops.capacity import Capacity
from strata.ops.fused import Ops, Sandwich
from strata.ops.network import DraftHead, Network
from strata.ops.parts import (
    Activation,
    Attention,
    Convolution,
    Delay,
    DeltaNet,
    Experts,
    Indexer,
    Inventory,
    Matrix,
    Ngrams,
    Vector,
)
from strata.ops.primitives import Batch, Quantized, T
from strata.ops.steps import (
    ADMISSION_ROWS,
    DRAFTED_EDITS,
    LOGIT_ROWS,
    MIN_GRAPH_ROWS,
    NGRAM_REACH,
    PACKED_ROWS,
    PAIRED_ROWS,
    ROPE_REACH,
    SCORED_ROWS,
    SPLIT_ROWS,
    STORE_BYTES,
    Choice,
    Outcome,
    Proposal,
    SamplingParams,
    Span,
    given_embeddings,
)
