"""Draft chains on the GPU. Each sampled draft becomes the batch's next token, without the host."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from strata.cpu.speculation import until_failure
from strata.gpu.batch import Inputs, SamplerInputs, Shape
from strata.gpu.device import GpuDevice, vram_errors
from strata.gpu.events import Results
from strata.gpu.graphs import Graphs, Pause
from strata.gpu.ops import GpuOps
from strata.kernels.sampling.advance import next_position, skip_accepted
from strata.kernels.sampling.records import unpack_proposal
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import propose
from strata.ops import Capacity, Drafted, Network, Pending, Proposal, Sampled, Span


class Drafter:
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
        self._inputs, self._sampler_inputs = buffers
        self._ranges = capacity.draft_ranges or [range(network.head.outputs)]
        self._results = Results(gpu, capacity.sequences * capacity.drafts)

    def launch(self, spans: Sequence[Span], length: int, after: Sampled | None) -> Drafted:
        shape = self._send(spans)
        if after:
            self._skip_accepted(shape, len(spans), after.on_device)
        results = self._graphs.run((shape, length), partial(self._chain, shape, length))
        self._results.send(results)

        def by_span() -> NDArray[np.int32]:
            return self._results.read().reshape(length, shape.rows, -1).swapaxes(0, 1)[: len(spans)]

        def proposals() -> list[list[Proposal]]:
            with vram_errors():
                return [until_failure(map(unpack_proposal, chain)) for chain in by_span()]

        on_device = results.view(length, shape.rows, -1).transpose(0, 1)[: len(spans)]
        return Pending(proposals, lambda: by_span()[..., 0].tolist(), on_device)

    def warm_up(self, spans: Sequence[Span], length: int) -> None:
        shape = self._send(spans)
        self._skip_accepted(shape, 1, self._chain(shape, length, lambda: None))

    def capture(self) -> None:
        """A graph for each bucket and length. The largest come first, since the others fit in their memory."""
        for rows in reversed(self._buckets):
            shape = self._inputs.bucket_shape(rows)
            for length in range(self._drafts, 0, -1):
                self._graphs.capture((shape, length), partial(self._chain, shape, length))

    def _send(self, spans: Sequence[Span]) -> Shape:
        shape = self._inputs.send(spans, self._buckets)
        self._sampler_inputs.send(spans, range(shape.rows))
        return shape

    def _skip_accepted(self, shape: Shape, spans: int, verified: Tensor) -> None:
        batch = self._inputs.batch(shape)
        skip_accepted(verified, batch.tokens, batch.meta, self._sampler_inputs.batch(shape.rows).records[:spans])

    def _chain(self, shape: Shape, length: int, pause: Pause) -> Tensor:
        """The sampler's results, [length * rows, RESULT_WORDS]."""
        batch, (_, records, lists) = self._inputs.batch(shape, pause), self._sampler_inputs.batch(shape.rows)
        head, hidden, results = self._network.drafter, None, []
        assert head
        with self._ops.dependent_launch(shape.rows):
            for _ in range(length):
                x, hidden = head.draft(self._ops, batch, hidden)
                samples = sample(self._ops.score(x, self._network.head, self._ranges), records, lists)
                propose(samples, batch.tokens)
                next_position(batch.meta, records)
                results.append(samples.results)
                del samples  # its lists are large
        return torch.cat(results)
