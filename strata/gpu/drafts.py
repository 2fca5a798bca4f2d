"""A draft head's chains on the card. Each position's draw becomes the batch's next token, without the host."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strata.cpu.speculation import chains
from strata.gpu.batch import Inputs, SamplerInputs, Shape
from strata.gpu.device import GpuDevice
from strata.gpu.events import Results
from strata.gpu.graphs import Graphs, Pause
from strata.gpu.ops import GpuOps
from strata.kernels.sampling.advance import next_position, skip_accepted
from strata.kernels.sampling.records import pack_lists, pack_record, unpack_proposal
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import propose
from strata.numerics import PAGE_TOKENS
from strata.ops import Capacity, Network, Outcome, Proposal, Span


class Drafter:
    """After a verification it can start on the next chain unasked, guessing that it is like the last one.

    A chain leaves nothing that is read before it is written again, so a wrong guess costs only its time.
    """

    def __init__(
        self,
        network: Network,
        ops: GpuOps,
        buffers: tuple[Inputs, SamplerInputs],
        graphs: Graphs,
        gpu: GpuDevice,
        capacity: Capacity,
    ) -> None:
        self._graphs, self._buckets, self._drafts = graphs, capacity.chain_buckets, capacity.drafts
        self._network, self._ops = network, ops
        self._inputs, self._draws = buffers
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self._results = Results(gpu, capacity.sequences * capacity.drafts)
        self._spans: Sequence[Span] = ()
        self._length = 0
        self._drawn = torch.empty(0)
        self._guessed: list[Span] = []

    def start(self, spans: Sequence[Span], length: int) -> Tensor:
        """The drafts, int32 [spans, length], until the next graph runs."""
        guessed, self._guessed = self._guessed, []
        if length != self._length or [*map(self._key, guessed)] != [*map(self._key, spans)]:
            self._launch(self._send(spans), length)
        self._spans, self._length = spans, length
        return self._drawn[:, 0].view(length, -1).T[: len(spans)]

    def tokens(self) -> list[list[int]]:
        by_span = self._results.read(len(self._drawn))[:, 0].reshape(self._length, -1).T
        return [tokens.tolist() for tokens in by_span[: len(self._spans)]]

    def proposals(self) -> list[list[Proposal]]:
        rounds = np.split(self._results.read(len(self._drawn)), self._length)
        return chains([[unpack_proposal(result) for result in results[: len(self._spans)]] for results in rounds])

    def go_on(self, verified: Sequence[Span], results: Tensor) -> bool:
        """Start the next chain, if these spans have all the last one's drafts, and pages for as many again.

        A draw with penalties changes with every token, so a guess at it would be in vain.
        """
        if len(verified) != len(self._spans) or not all(
            len(span.judged) == self._length
            and span.stop + self._length <= len(span.pages) * PAGE_TOKENS
            and not (span.draw and span.draw.penalised)
            for span in verified
        ):
            return False
        shape = self._send([replace(span, start=span.stop) for span in self._spans])
        batch = self._inputs.batch(shape)
        skip_accepted(results, batch.tokens, batch.meta, self._draws.batch(shape.rows).records[: len(verified)])
        self._launch(shape, self._length)
        return True

    def learn(self, outcomes: Sequence[Outcome]) -> None:
        """Where the chain that `go_on` started took off. It is of no use without outcomes, or if a draw failed."""
        guessed = [
            replace(span, tokens=[last.token], start=span.start + len(outcome.choices))
            for span, outcome in zip(self._spans, outcomes, strict=False)
            if (last := outcome.choices[-1])
        ]
        self._guessed = guessed if len(guessed) == len(self._spans) else []

    def warm_up(self, spans: Sequence[Span], length: int) -> None:
        batch = self._inputs.batch(shape := self._send(spans))
        skip_accepted(self._chain(shape, length, lambda: None), batch.tokens, batch.meta, self._draws.batch(1).records)

    def capture(self) -> None:
        """A graph for each bucket and length. The largest come first, since the others fit in their memory."""
        for rows in reversed(self._buckets):
            shape = self._inputs.bucket_shape(rows)
            for length in range(self._drafts, 0, -1):
                self._graphs.capture((shape, length), partial(self._chain, shape, length))

    def _key(self, span: Span) -> object:
        """The page table stands for the sequence."""
        assert span.draw
        packed = pack_record(span.draw, 0, 0, self._network.head.outputs) + pack_lists(span.draw).tobytes()
        return id(span.pages), span.start, span.tokens[0], packed

    def _send(self, spans: Sequence[Span]) -> Shape:
        shape = self._inputs.send(spans, self._buckets)
        self._draws.send(spans, range(1, len(spans) + 1), least=shape.rows)
        return shape

    def _launch(self, shape: Shape, length: int) -> None:
        self._drawn = self._graphs.run((shape, length), partial(self._chain, shape, length))
        self._results.send(self._drawn)

    def _chain(self, shape: Shape, length: int, pause: Pause) -> Tensor:
        batch, drawing = self._inputs.batch(shape, pause), self._draws.batch(shape.rows)
        head, hidden, results = self._network.drafter, None, []
        assert head
        with self._ops.dependent_launch(shape.rows):
            for _ in range(length):
                x, hidden = head.draft(self._ops, batch, hidden)
                drawn = sample(self._ops.score(x, self._network.head, self._ranges), drawing.records, drawing.lists)
                propose(drawn, drawing.records, batch.tokens)
                next_position(batch.meta, drawing.records)
                results.append(drawn.results)
                del drawn  # its lists are large
        return torch.cat(results)
