"""Lets the interpreter run the GPU back end through whole rounds of drafts in seconds."""

from dataclasses import replace

import numpy as np
import torch

from strata.cpu.activations import quantize_activations
from strata.numerics import SEGMENT
from strata.ops import Quantized, Span


def compute_on_numpy(engine, twin, patch):
    """The GPU back end keeps its buffers, its sampler and its control, but `twin`'s numpy stands in for the model.

    That reads what lies in the GPU's buffers, and is quick enough for the interpreter to run whole rounds.
    """
    backend, ops, network = engine._loaded(), twin._loaded()._ops, twin._network

    def spans(batch):
        tokens, (_, tables, pages, _, described, *_) = batch.tokens.tolist(), (field.numpy() for field in batch.meta)
        return [
            Span(
                tokens[first : first + count],
                start,
                pages[tables[first] :][: -(-(start + count) // SEGMENT)].copy(),
                slot=slot,
                drafts=drafts,
                replay=replay,
            )
            for first, count, start, slot, drafts, replay in described.tolist()
            if count
        ]

    def each(convert, x):
        return Quantized(*map(convert, x))

    def padded(x, batch):
        """Rows of padding repeat the real ones. numpy's back end has not quantized `x` yet."""
        x = quantize_activations(x.rows)
        return each(lambda field: torch.tensor(np.resize(field, (len(batch.tokens), *field.shape[1:]))), x)

    def draft(_, batch, hidden):
        x, hidden = network.drafter.draft(ops, spans(batch), hidden)
        return padded(x, batch), hidden

    def product(name):
        return lambda x, _, *more: torch.tensor(getattr(ops, name)(each(np.asarray, x), network.head, *more))

    def forward(_, batch, residual):
        batch.pause()
        pairs = list(zip(spans(batch), looked_up.pop(), strict=True))
        assert all(on_device.tokens == on_host.tokens for on_device, on_host in pairs)
        return padded(network.forward(ops, [replace(span, before=other.before) for span, other in pairs]), batch)

    (table,), looked_up = backend._state.ngrams.values(), []
    patch.setattr(table, "send", looked_up.append)
    patch.setattr(backend._network, "forward", forward)
    patch.setattr(backend._network.drafter, "draft", draft)
    for name in ("matmul", "score"):
        patch.setattr(backend._ops, name, product(name))
