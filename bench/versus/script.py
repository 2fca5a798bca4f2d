"""Drafts that know one request's answer, in place of a random head's. The head's kernels still run."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from strata.ops import Proposal

ACCEPTANCE = 0.8


@contextmanager
def scripted_drafts(engine, tokens, seed):
    """`tokens` are the prompt and the answer of the only request that will run."""
    right = np.random.default_rng(seed).random(len(tokens)) < ACCEPTANCE
    script = np.where(right, tokens, (np.array(tokens) + 1) % engine.vocabulary).tolist()
    backend, speculator = engine._loaded(), engine._runner.speculator
    launch, receive = backend.launch, speculator.receive

    def launch_scripted(spans, source=None):
        """A verification that is launched early would take the head's tokens from the GPU."""
        (span,) = spans
        if source and span.drafts:
            return launch([replace(span, tokens=[span.tokens[0], *script[span.start + 1 : span.stop]])])
        return launch(spans, source)

    def receive_scripted(plan, length, chains):
        (seq,) = plan.chains[length]
        receive(plan, length, [[Proposal.sure(token) for token in script[seq.length :][:length]]])

    with patch.object(backend, "launch", launch_scripted), patch.object(speculator, "receive", receive_scripted):
        yield
