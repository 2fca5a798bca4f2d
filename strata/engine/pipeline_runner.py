"""Keeps several steps in a pipeline, so that its stages work at once."""

from weakref import WeakSet

from strata.engine.allocator import Allocator
from strata.engine.pipeline import Pipeline
from strata.engine.runner import Fail, Result, Runner
from strata.engine.scheduler import Step
from strata.engine.sequence import Sequence
from strata.errors import StageLostError, StrataError
from strata.ops import Backend, Span
from strata.spec.speculator import Speculator


class PipelineRunner(Runner):
    """`run` starts a step, and returns the results of the oldest one in flight if no other can start before it lands.

    After an error every running sequence is recomputed, and gets the same bytes. The failed step's sequences end with
    the error, unless a stage was lost: that is started again, and a sequence fails only if it loses one twice in a row.
    """

    def __init__(self, allocator: Allocator, speculator: Speculator) -> None:
        super().__init__(allocator, speculator)
        self._retried: WeakSet[Sequence] = WeakSet()  # that have lost a stage since their last token

    def run(self, backend: Backend, step: Step, fail: Fail) -> list[Result]:
        assert isinstance(backend, Pipeline)
        affected = [*step]
        try:
            if step:
                self._start(backend, step, fail)
            if not backend.flights or (step and len(backend.flights) < backend.depth):
                return []
            owners = self._owners(backend.flights[0].spans)
            affected = [*owners.values()]
            return self._land(backend, owners)
        except StrataError as error:
            self._allocator.reset()
            failed = [seq for seq in affected if seq in self._retried or not isinstance(error, StageLostError)]
            self._retried.update(affected)
            fail(failed, error)
            return []
        except Exception:
            self._allocator.reset()
            raise
        except BaseException:  # Ctrl-C may have come between two stages, or between a landing and its results
            for seq in [seq for seq in self._allocator.running if seq.in_flight]:
                self._allocator.preempt(seq, keep_state=False)
            raise

    def _start(self, pipeline: Pipeline, step: Step, fail: Fail) -> None:
        windows = {seq: rows - 1 for seq, rows in step.items() if seq.decoding}
        alone = len(windows) == len(step) and not pipeline.flights  # a round beside others cannot be timed
        plan = self.speculator.plan(windows)
        self._draft(pipeline, plan, overlap=False)
        spans = self._schedule(step, windows, plan, fail)
        for seq, span in spans.items():
            seq.launched.append(span)
        if spans:
            pipeline.start([*spans.values()], [seq.slot for seq in spans if self._allocator.claim_checkpoint(seq)])
        self.speculator.stepped([*spans.values()], decode_only=alone)

    def _owners(self, spans: list[Span]) -> dict[int, Sequence]:
        """By slot. A span has no owner if its sequence has ended or been preempted since."""
        by_slot = {span.slot: span for span in spans}
        running = self._allocator.running
        return {seq.slot: seq for seq in running if seq.launched and seq.launched[0] is by_slot.get(seq.slot)}

    def _land(self, pipeline: Pipeline, owners: dict[int, Sequence]) -> list[Result]:
        spans, results = pipeline.flights[0].spans, []
        for span, outcome in zip(spans, pipeline.land(), strict=True):
            if seq := owners.get(span.slot):
                seq.launched.pop(0)
                if outcome.choices:
                    self._retried.discard(seq)
                results.append((seq, span, outcome))
        return results
