"""One round's drafts: which drafter each sequence uses, and how many it gets."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal, Protocol

from strata import numerics
from strata.ops import Backend, Proposal, Span
from strata.spec.lookup import Lookup
from strata.spec.policy import MAX_VERIFY_ROWS, Acceptance, Costs, best_length

Source = Literal["head", "lookup", "long lookup"]

_LONG_MATCH = 8  # a match this long is another kind of bet than a short one
_PROBE_EVERY = 32  # rounds, in which a head that does not pay drafts once, unverified
_FIRST_RATE, _ENGINE_MEMORY = 0.7, 0.98


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`fixed` gives every round the whole window. Drafts then depend on the request alone, as `reject` needs."""

    head: bool
    gate: float
    least_match: int  # 0: no lookup
    reject: bool
    fixed: bool


class Drafted(Protocol):
    """A sequence whose last token has been chosen and not yet read."""

    drafting: "Drafting"

    @property
    def tokens(self) -> list[int]: ...

    def draft_span(self) -> Span:
        """That token, with the draw that the head is to use."""


@dataclass(slots=True)
class Drafting:
    """What is known of one sequence. `guesses` are the last round's, each with how many drafts were asked for.

    A round is `foregone` if all the head's drafts are sure to be judged, so that the back end may begin on that.
    """

    lookup: Lookup | None = None
    acceptance: defaultdict[Source, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))
    guesses: dict[Source, tuple[list[int], int]] = field(default_factory=dict)
    guessed_at: int = 0
    foregone: bool = False


class Speculator:
    """It is `resting` if the last round wanted no drafts, so that the next step need not wait to be offered any."""

    def __init__(self, rules: Rules, clock: Callable[[], float] = time.perf_counter) -> None:
        self.rules = rules
        self.clock = clock
        self._acceptance: defaultdict[Source, Acceptance] = defaultdict(Acceptance)
        self._costs: defaultdict[int, Costs] = defaultdict(Costs)
        self._rounds = 0
        self._drafts = 0  # of the last step
        self._timed: Costs | None = None  # where its time belongs, if anywhere
        self._since = 0.0  # the start of the round, moved on by the time that the head has taken
        self.resting = False

    def propose(
        self, backend: Backend, sequences: Sequence[tuple[Drafted, int]], *, alone: bool = False
    ) -> list[list[Proposal]]:
        """For each sequence, no more drafts than the number beside it. They are `alone` if they are the whole step."""
        plans = self.consider(sequences)
        drafts = [[Proposal.sure(token) for token in looked_up] for looked_up, _ in plans]
        probing = self._probes(self._rounds)
        longest = max([int(probing), *(length for _, length in plans)])
        groups = defaultdict(list)  # the head runs once for all that have room for as many drafts
        for index, (_, most) in enumerate(sequences):
            if plans[index][1] or (probing and most):
                groups[min(longest, most)].append(index)

        foregone = alone and longest > 0 and not self.rules.gate and all(own == ([], longest) for own in plans)
        for own, _ in sequences:
            own.drafting.foregone = foregone
        for length, members in groups.items():
            started = self.clock()
            chains = backend.draft([self._head_span(sequences[index][0]) for index in members], length)
            self._costs[len(sequences)].add_head((seconds := self.clock() - started) / length)
            self._since += seconds
            for index, chain in zip(members, chains, strict=True):
                passed = list(takewhile(lambda draft: draft.confidence >= self.rules.gate, chain))
                sequences[index][0].drafting.guesses["head"] = [draft.token for draft in passed], length
                drafts[index] = drafts[index] or passed[: plans[index][1]]
        return drafts

    def consider(self, sequences: Sequence[tuple[Drafted, int]]) -> list[tuple[list[int], int]]:
        """Plan a round. For a step that has begun without drafts, this is all that is done."""
        self._rounds += 1
        started, self._since = self._since, self.clock()
        if self._timed:
            self._timed.add_step(self._drafts, self._since - started)
        plans = [self._plan(own, most, len(sequences)) for own, most in sequences]
        wanted = any(looked_up or length for looked_up, length in plans)
        self.resting = not (self.rules.fixed or wanted or self._probes(self._rounds + 1))
        return plans

    def stepped(self, spans: Sequence[Span], *, alone: bool) -> None:
        """After every step. Its time counts if answers were `alone` in it, and runs until the next round is planned.

        The host's work between steps is a cost that only a run of plain steps hides, so the first of those is left out.
        """
        before, self._drafts = self._drafts, sum(len(span.judged) for span in spans)
        self._timed = self._costs[len(spans)] if spans and alone and (self._drafts or not before) else None

    def _probes(self, count: int) -> bool:
        return self.rules.head and not self.rules.fixed and count % _PROBE_EVERY == 0

    def _plan(self, sequence: Drafted, most: int, count: int) -> tuple[list[int], int]:
        """Drafts from the lookup, or how many the head is to make."""
        state, rules = sequence.drafting, self.rules
        self._score(state, sequence.tokens)
        if not most:
            return [], 0
        looked_up: list[int] = []
        source: Source = "lookup"
        if rules.least_match:
            state.lookup = state.lookup or Lookup(rules.least_match)
            looked_up, matched = state.lookup.propose(sequence.tokens, most)
            if looked_up:
                source = "long lookup" if matched >= _LONG_MATCH else "lookup"
                state.guesses[source] = looked_up, most
        if rules.fixed:
            return ([], most) if rules.head and source == "lookup" else (looked_up, 0)

        costs = self._costs[count]
        if costs.wants_plain or not (looked_up or rules.head):
            return [], 0
        (row, head), most = costs.relative(count), min(most, MAX_VERIFY_ROWS // count - 1)
        by_lookup = best_length(self._rate(state, source), row, min(most, len(looked_up)))
        by_head = best_length(self._rate(state, "head"), row + head, most if rules.head else 0)
        return ([], by_head[1]) if by_head[0] > by_lookup[0] else (looked_up[: by_lookup[1]], 0)

    def _score(self, state: Drafting, tokens: list[int]) -> None:
        """Hold the last round's guesses against the tokens that came, whether or not they were verified."""
        came = tokens[state.guessed_at :] if state.guesses else []
        for source, (guess, asked) in state.guesses.items():
            kept = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(guess, came, strict=False))))
            judged = kept + (kept < min(asked, len(came)))
            state.acceptance[source].add(kept, judged)
            self._acceptance[source].add(kept, judged, _ENGINE_MEMORY)
        state.guesses, state.guessed_at = {}, len(tokens)

    def _rate(self, state: Drafting, source: Source) -> float:
        return state.acceptance[source].rate(self._acceptance[source].rate(_FIRST_RATE))

    def _head_span(self, sequence: Drafted) -> Span:
        """In `match` mode the head shares the target's noise, so that the two agree as often as they can."""
        span = sequence.draft_span()
        assert span.draw
        purpose = numerics.PURPOSE_DRAFT if self.rules.reject else numerics.PURPOSE_TARGET
        draw = replace(span.draw, top_k=min(span.draw.top_k, numerics.MAX_DRAFT_TOP_K), purpose=purpose)
        return replace(span, draw=draw, onward=sequence.drafting.foregone)
