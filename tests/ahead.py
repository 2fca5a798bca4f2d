"""Makes numpy begin the next step early, as a GPU does, so that the engine's side of that is tested without one."""

from dataclasses import replace
from unittest import mock

import numpy as np

from strata.cpu.operands import take_rows
from strata.ops import NGRAM_REACH, Span


def run_ahead(engine):
    """Returns a list that gets each step's spans."""
    backend, steps, begun = engine._loaded(), [], {}
    network, usual = backend._network, backend.run

    def run(spans):
        steps.append(spans)
        if spans[0].begun and not spans[0].judged:
            rows = [begun["places"].index((span.slot, span.start, span.tokens)) for span in spans]
            with mock.patch.object(network, "forward", return_value=take_rows(begun["hidden"], np.array(rows))):
                outcomes = usual(spans)
        else:
            outcomes = usual(spans)
        begun.clear()
        if not all(span.onward for span in spans):
            return outcomes
        following = []
        for span, outcome in zip(spans, outcomes, strict=True):
            (choice,), before = outcome.choices, [*span.before, *span.tokens][-NGRAM_REACH:]
            following.append(
                Span([choice.token if choice else 0], span.stop, span.pages, slot=span.slot, before=before)
            )
        with backend._workers.engaged():
            begun["hidden"] = network.forward(backend._ops, following)
        begun["places"] = [(span.slot, span.start, span.tokens) for span in following]
        return [replace(outcome, begun=True) for outcome in outcomes]

    backend.run = run
    return steps
