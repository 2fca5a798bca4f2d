"""Runs each step on a back end, and overlaps the GPU's work with the host's.

The GPU knows a token before the host does, and a forward pass needs nothing else. So before it waits for a result, the
runner launches the work that will take it as input:

    after                     it launches
    sampling without drafts   the next step's forward pass
    a draft chain             the forward pass that verifies it
    that verification         the next draft chain, and its verification as soon as the accepted tokens arrive

Sampling is never launched early, since penalties and constraints need the last token on the host.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from strata.engine.allocator import Allocator
from strata.engine.scheduler import Step
from strata.engine.sequence import Sequence
from strata.errors import RequestError, StrataError
from strata.ops import Backend, Drafted, Forward, Outcome, Sampled, Span
from strata.spec.speculator import Round, Speculator

Fail = Callable[[list[Sequence], StrataError], None]
Result = tuple[Sequence, Span, Outcome]


class _Chain(NamedTuple):
    """A draft chain that has been launched for some sequences."""

    seqs: list[Sequence]
    length: int
    drafted: Drafted

    def can_repeat(self, verified: dict[Sequence, Span]) -> bool:
        """Whether all of it is being verified, with no penalties to update."""
        return list(verified) == self.seqs and all(
            span.drafts == self.length and not span.sampling[0].penalised for span in verified.values()
        )


class Runner:
    def __init__(self, allocator: Allocator, speculator: Speculator) -> None:
        self.speculator = speculator
        self._allocator = allocator
        self.forget()

    def forget(self) -> None:
        """Drop what was launched for the next step."""
        self._next_forward: Forward | None = None
        self._next_chain: _Chain | None = None

    def run(self, backend: Backend, step: Step, fail: Fail) -> list[Result]:
        """Draft, run the model and sample. A sequence whose constraint raises an error is given to `fail`."""
        windows = {seq: rows - 1 for seq, rows in step.items() if seq.decoding}
        decode_only, chain = len(windows) == len(step), None
        if any(seq.in_flight for seq in step):
            plan = self.speculator.plan({seq: seq.window for seq in step})
            forward, chain = self._next_forward, self._take_launched_drafts(plan, step)
        else:
            plan = self.speculator.plan(windows)
            forward, chain = self._draft(backend, plan, overlap=decode_only)
        self.forget()

        spans = self._schedule(step, windows, plan, fail)
        batch, outcomes = list(spans.values()), []
        if batch:
            sampled = backend.sample(forward or backend.launch(batch), batch)
            if chain and chain.can_repeat(spans):
                self._repeat(backend, chain, spans, sampled)
                if plan.persists:
                    self._verify_early(backend, spans, sampled)
            elif plan.idle and len(batch) <= backend.overlap_rows and self._reserve_next_step(spans, drafts=0):
                self._next_forward = backend.launch([seq.schedule_next() for seq in spans], sampled)
            outcomes = sampled.result()
        self.speculator.stepped(batch, decode_only=decode_only)
        return list(zip(spans, batch, outcomes, strict=True))

    def _take_launched_drafts(self, plan: Round[Sequence], step: Step) -> _Chain | None:
        """It is too late for the plan's drafts, so they give way to any that the step was launched with.

        The plan still tells what the next step wants. Returns the chain of the launched drafts, if it wants another.
        """
        plan.drafts.clear()
        if not (chain := self._next_chain):
            return None
        wanted = plan.chains == {chain.length: chain.seqs}
        drafts = {seq: own for seq, own in zip(chain.seqs, chain.drafted.result(), strict=True) if seq in step}
        self.speculator.overrule(plan, chain.length, drafts)
        return chain if wanted else None

    def _schedule(
        self, step: Step, windows: dict[Sequence, int], plan: Round[Sequence], fail: Fail
    ) -> dict[Sequence, Span]:
        """A chunk whose images are not yet encoded is left to a later step."""
        spans = {}
        for seq, rows in step.items():
            if seq not in windows and not seq.encode_images(rows):
                continue
            try:
                spans[seq] = seq.schedule(1 if seq in windows else rows, plan.drafts.get(seq, []))
            except RequestError as error:
                fail([seq], error)
        return spans

    def _draft(self, backend: Backend, plan: Round[Sequence], *, overlap: bool) -> tuple[Forward | None, _Chain | None]:
        """Add the head's drafts to the plan. If their verification is launched too, returns it and their chain."""
        forward = chain = None
        if self._next_forward:  # an early pass that was abandoned, and has overwritten the chain's results
            self._next_chain = None
        for length, seqs in plan.chains.items():
            if (early := self._next_chain) and (early.seqs, early.length) == (seqs, length):
                drafted = early.drafted
            else:
                drafted = backend.draft([seq.draft_span() for seq in seqs], length)
            self._next_chain = None  # any other chain overwrites its results
            if overlap and plan.verifies_all and len(seqs) * (1 + length) <= backend.overlap_rows:
                forward = backend.launch([seq.window_span(length) for seq in seqs], drafted)
                chain = _Chain(seqs, length, drafted)
            self.speculator.receive(plan, length, drafted.result())
        return forward, chain

    def _repeat(self, backend: Backend, chain: _Chain, verified: dict[Sequence, Span], sampled: Sampled) -> None:
        """Launch the next round's chain. A wrong guess costs only time, since a chain leaves no lasting state."""
        if self._allocator.reserve({seq: span.stop + chain.length for seq, span in verified.items()}):
            moved = [replace(seq.draft_span(), start=seq.length) for seq in chain.seqs]
            self._next_chain = chain._replace(drafted=backend.draft(moved, chain.length, after=sampled))

    def _verify_early(self, backend: Backend, verified: dict[Sequence, Span], sampled: Sampled) -> None:
        """Launch that chain's verification, if every answer goes on.

        If one ended among its accepted drafts, its state would then be too far on for the prefix cache to keep.
        """
        if not ((chain := self._next_chain) and self._reserve_next_step(verified, chain.length)):
            return
        taken = list(zip(chain.seqs, sampled.tokens(), strict=True))
        if all(seq.goes_on_after(tokens, chain.length) for seq, tokens in taken):
            spans = [seq.schedule_next_window(tokens, chain.length) for seq, tokens in taken]
            self._next_forward = backend.launch(spans, chain.drafted)

    def _reserve_next_step(self, spans: dict[Sequence, Span], drafts: int) -> bool:
        return self._allocator.reserve_next_step({seq: span.stop + 1 + drafts for seq, span in spans.items()})
