"""Plans each round of speculation: which drafter each sequence uses, and how many drafts it gets."""

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, Literal, Protocol, TypeVar

from strata.ops import Proposal, Span
from strata.spec.lookup import Lookup
from strata.spec.policy import MAX_VERIFY_ROWS, Acceptance, Costs, best_length

Source = Literal["head", "lookup", "long lookup"]

_LONG_MATCH = 8  # lookups that match this many tokens are right more often, so their acceptance is counted apart
_PROBE_EVERY = 32  # once in so many rounds, a head that does not pay makes one unverified draft, to be measured again
_FIRST_RATE, _ENGINE_DECAY = 0.7, 0.98  # of the acceptance over all requests


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    head: bool
    min_confidence: float  # of the head's drafts
    min_match: int  # in tokens; 0 turns the lookup off
    fixed: bool  # always the whole window. Drafts then depend on the request alone, as rejection sampling needs
    enabled: bool = True


@dataclass(slots=True)
class DraftState:
    """One sequence's record. `guesses` are the last round's drafts, verified or not, with how many were asked for."""

    lookup: Lookup | None = None
    acceptance: defaultdict[Source, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))
    guesses: dict[Source, tuple[list[int], int]] = field(default_factory=dict)
    guessed_at: int = 0


class Decoding(Protocol):
    draft_state: DraftState

    @property
    def tokens(self) -> list[int]: ...


S = TypeVar("S", bound=Decoding)


@dataclass(slots=True)
class Round(Generic[S]):
    drafts: dict[S, list[Proposal]] = field(default_factory=dict)  # to verify: the lookup's, and later the head's
    chains: dict[int, list[S]] = field(default_factory=dict)  # whom the head drafts for, by the length of the chain
    from_head: dict[S, int] = field(default_factory=dict)  # how many of the head's drafts to verify
    verifies_all: bool = False  # every sequence verifies the whole of one chain, whatever its tokens turn out to be
    idle: bool = True  # no drafts are wanted, so the next step need not wait for any


class Speculator:
    def __init__(self, rules: Rules, clock: Callable[[], float] = time.perf_counter) -> None:
        self.rules = rules
        self.clock = clock
        self._acceptance: defaultdict[Source, Acceptance] = defaultdict(Acceptance)
        self._costs: defaultdict[int, Costs] = defaultdict(Costs)  # by the number of sequences
        self._rounds = 0
        self._drafts = 0  # of the last step
        self._timed: Costs | None = None  # where the last step's time belongs, if anywhere
        self._step_started = 0.0  # moved on by the time that the head takes, which is counted apart
        self._head_started = 0.0

    def plan(self, windows: Mapping[S, int]) -> Round[S]:
        """Start a round, in which each sequence gets no more drafts than its window."""
        plan: Round[S] = Round()
        if not (windows and self.rules.enabled):
            return plan
        self._rounds += 1
        started, self._step_started = self._step_started, self.clock()
        if self._timed:
            self._timed.add_step(self._drafts, self._step_started - started)

        for seq, window in windows.items():
            looked_up, plan.from_head[seq] = self._choose(seq, window, len(windows))
            plan.drafts[seq] = [Proposal.sure(token) for token in looked_up]
        longest, probing = max(plan.from_head.values()), self._probes(self._rounds)
        for seq, window in windows.items():  # one chain serves all that have room for as many drafts
            if plan.from_head[seq] or (probing and window):
                plan.chains.setdefault(min(longest or 1, window), []).append(seq)
        plan.verifies_all = 0 < longest == min(plan.from_head.values()) and not self.rules.min_confidence
        plan.idle = not (self.rules.fixed or longest or any(plan.drafts.values()) or self._probes(self._rounds + 1))
        self._head_started = self.clock()
        return plan

    def receive(self, plan: Round[S], length: int, chains: Sequence[Sequence[Proposal]]) -> None:
        """Take the head's drafts for `plan.chains[length]`, as soon as they arrive."""
        started, self._head_started = self._head_started, self.clock()
        self._costs[len(plan.drafts)].add_head((self._head_started - started) / length)
        self._step_started += self._head_started - started
        for seq, chain in zip(plan.chains[length], chains, strict=True):
            confident = list(takewhile(lambda draft: draft.confidence >= self.rules.min_confidence, chain))
            seq.draft_state.guesses["head"] = [draft.token for draft in confident], length
            plan.drafts[seq] += confident[: plan.from_head[seq]]

    def stepped(self, spans: Sequence[Span], *, decode_only: bool) -> None:
        """After every step. One without prefill is timed, until the next round is planned.

        Only a run of plain steps hides the host's work between steps, so the first of such a run is not timed.
        """
        before, self._drafts = self._drafts, sum(span.drafts for span in spans)
        self._timed = self._costs[len(spans)] if spans and decode_only and (self._drafts or not before) else None

    def _probes(self, number: int) -> bool:
        return self.rules.head and not self.rules.fixed and number % _PROBE_EVERY == 0

    def _choose(self, seq: Decoding, window: int, sequences: int) -> tuple[list[int], int]:
        """Either drafts from the lookup, or how many the head is to make."""
        state, rules = seq.draft_state, self.rules
        self._score(state, seq.tokens)
        if not window:
            return [], 0
        looked_up: list[int] = []
        source: Source = "lookup"
        if rules.min_match:
            state.lookup = state.lookup or Lookup(rules.min_match)
            looked_up, matched = state.lookup.propose(seq.tokens, window)
            if looked_up:
                source = "long lookup" if matched >= _LONG_MATCH else "lookup"
                state.guesses[source] = looked_up, window
        if rules.fixed:
            return ([], window) if rules.head and source == "lookup" else (looked_up, 0)

        costs = self._costs[sequences]
        if costs.wants_plain or not (looked_up or rules.head):
            return [], 0
        row_cost, head_cost = costs.relative(sequences)
        most = min(window, MAX_VERIFY_ROWS // sequences - 1)
        lookup_speed, from_lookup = best_length(self._rate(state, source), row_cost, min(most, len(looked_up)))
        head_speed, from_head = best_length(self._rate(state, "head"), row_cost + head_cost, most if rules.head else 0)
        return ([], from_head) if head_speed > lookup_speed else (looked_up[:from_lookup], 0)

    def _score(self, state: DraftState, tokens: list[int]) -> None:
        """Compare the last round's guesses with the tokens that came. Those after the first wrong one do not count."""
        for source, (guess, asked) in state.guesses.items():
            came = tokens[state.guessed_at :]
            accepted = sum(takewhile(bool, map(operator.eq, guess, came)))
            tested = min(accepted + 1, asked, len(came))
            state.acceptance[source].add(accepted, tested)
            self._acceptance[source].add(accepted, tested, _ENGINE_DECAY)
        state.guesses, state.guessed_at = {}, len(tokens)

    def _rate(self, state: DraftState, source: Source) -> float:
        return state.acceptance[source].rate(self._acceptance[source].rate(_FIRST_RATE))
