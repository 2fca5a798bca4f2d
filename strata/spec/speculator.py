"""Plans each round of speculation: which drafter each sequence uses, and how many drafts it gets."""

import operator
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from strata.ops import Proposal, Span
from strata.spec.costs import CostTable, RoundShape
from strata.spec.lookup import Lookup
from strata.spec.policy import Acceptance, Policy, Prospect

Source = Literal["head", "lookup", "long lookup"]

_LONG_MATCH = 8  # lookups that match this many tokens are right more often, so their acceptance is counted apart
_FIRST_RATES: dict[Source, float] = {"head": 0.75, "lookup": 0.5, "long lookup": 0.8}
_FIRST_WEIGHT = 3  # the drafts that those rates count for
_SHARED_WEIGHT = 24  # the drafts that the rate of all requests counts for, beside a sequence's
_STALE_ROUNDS, _STALE_WEIGHT = 64, 4  # a head's record counts for only so many drafts after so many idle rounds
_SETTLED_ROUNDS = 5  # the policy's trials are shorter, so a head that drafts so many in a row will probably go on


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


class _Repeat(NamedTuple):
    """The lookup's drafts for one sequence, if it has any."""

    tokens: list[int]
    source: Source


class Decoding(Protocol):
    draft_state: DraftState

    @property
    def tokens(self) -> list[int]: ...


S = TypeVar("S", bound=Decoding)


@dataclass(slots=True)
class Round(Generic[S]):
    drafts: dict[S, list[Proposal]] = field(default_factory=dict)  # to verify: the lookup's, and later the head's
    chains: dict[int, list[S]] = field(default_factory=dict)  # whom the head drafts for, by the length of the chain
    verifies_all: bool = False  # every sequence verifies the whole of one chain, whatever its tokens turn out to be
    idle: bool = True  # no drafts are wanted, so the next step need not wait for any
    persists: bool = False  # the next round will probably want the same chain, and may verify it unplanned


class Speculator:
    def __init__(self, rules: Rules, table: CostTable, clock: Callable[[], float] = time.perf_counter) -> None:
        self.rules = rules
        self.policy = Policy(table)
        self.clock = clock
        self._acceptance = {source: Acceptance(rate, _FIRST_WEIGHT) for source, rate in _FIRST_RATES.items()}
        self._shape: RoundShape | None = None  # of the round that is under way, if it is to be timed
        self._started = 0.0
        self._head_ran = False  # in that round
        self._head_idle = 0  # rounds since it last did
        self._head_streak = 0  # the latest steps in a row that had its drafts, and no prefill

    def plan(self, windows: Mapping[S, int]) -> Round[S]:
        """Start a round, in which each sequence gets no more drafts than its window."""
        plan: Round[S] = Round()
        if not (windows and self.rules.enabled):
            return plan
        started, self._started = self._started, self.clock()
        self.policy.costs.add(self._shape, self._started - started)
        self._shape, self._head_ran = None, False

        looked_up = {seq: self._look_up(seq, window) for seq, window in windows.items()}
        from_head, from_lookup = self._choose(windows, looked_up)
        for seq, chain, taken in zip(windows, from_head, from_lookup, strict=True):
            plan.drafts[seq] = [Proposal.sure(token) for token in looked_up[seq].tokens[:taken]]
            if chain:
                plan.chains.setdefault(chain, []).append(seq)
        plan.verifies_all = 0 < max(from_head) == min(from_head) and not self.rules.min_confidence
        plan.idle = not (self.rules.fixed or plan.chains or any(from_lookup))
        plan.persists = self._head_streak >= _SETTLED_ROUNDS and not self.rules.fixed
        return plan

    def receive(self, plan: Round[S], length: int, chains: Sequence[Sequence[Proposal]]) -> None:
        """Take the head's drafts for `plan.chains[length]`."""
        for seq, chain in zip(plan.chains[length], chains, strict=True):
            plan.drafts[seq] += takewhile(lambda draft: draft.confidence >= self.rules.min_confidence, chain)
            seq.draft_state.guesses["head"] = [draft.token for draft in plan.drafts[seq]], length
            if self._head_idle >= _STALE_ROUNDS:  # the text has moved on, so the new drafts are to count for more
                for acceptance in (seq.draft_state.acceptance["head"], self._acceptance["head"]):
                    acceptance.weight = min(acceptance.weight, _STALE_WEIGHT)
        self._head_ran, self._head_idle = True, 0

    def overrule(self, plan: Round[S], length: int, chains: Mapping[S, Sequence[Proposal]]) -> None:
        """Take the head's drafts in place of the planned ones, since their verification has been launched already."""
        plan.drafts, plan.chains, plan.idle = {seq: [] for seq in chains}, {length: [*chains]}, False
        self._shape = RoundShape(len(chains), len(chains) * (1 + length), length)
        self.receive(plan, length, [*chains.values()])

    def stepped(self, spans: Sequence[Span], *, decode_only: bool) -> None:
        """After every step. One without prefill is timed, until the next round is planned."""
        if not (decode_only and self._shape and self._shape.sequences == len(spans)):
            self._shape = None
        elif not (self._head_ran or any(span.drafts for span in spans)):  # it may have been launched before the plan
            self._shape = RoundShape(len(spans), len(spans))
        self._head_streak = self._head_streak + 1 if self._head_ran and decode_only else 0
        if not self._head_ran:
            self._head_idle += 1

    def _look_up(self, seq: Decoding, window: int) -> _Repeat:
        """Score the last round's guesses, and make the lookup's next, which are scored even if they go unused."""
        state = seq.draft_state
        self._score(state, seq.tokens)
        if not (window and self.rules.min_match):
            return _Repeat([], "lookup")
        state.lookup = state.lookup or Lookup(self.rules.min_match)
        tokens, matched = state.lookup.propose(seq.tokens, window)
        source: Source = "long lookup" if tokens and matched >= _LONG_MATCH else "lookup"
        if tokens:
            state.guesses[source] = tokens, window
        return _Repeat(tokens, source)

    def _choose(self, windows: Mapping[S, int], looked_up: Mapping[S, _Repeat]) -> tuple[Sequence[int], Sequence[int]]:
        """Each sequence's number of drafts from the head, and from the lookup. One of the two is 0."""
        head = self.rules.head
        if self.rules.fixed:
            chains = [window if head and looked_up[seq].source == "lookup" else 0 for seq, window in windows.items()]
            return chains, [0 if chain else window for chain, window in zip(chains, windows.values(), strict=True)]
        prospects = [
            Prospect(windows[seq] if head else 0, self._rate(seq, "head"), len(tokens), self._rate(seq, source))
            for seq, (tokens, source) in looked_up.items()
        ]
        option = self.policy.choose(prospects)
        self._shape = option.shape
        return option.from_head, option.from_lookup

    def _score(self, state: DraftState, tokens: list[int]) -> None:
        """Compare the last round's guesses with the tokens that came. Those after the first wrong one do not count."""
        for source, (guess, asked) in state.guesses.items():
            came = tokens[state.guessed_at :]
            accepted = sum(takewhile(bool, map(operator.eq, guess, came)))
            tested = min(accepted + 1, asked, len(came))
            state.acceptance[source].add(accepted, tested)
            self._acceptance[source].add(accepted, tested)
        state.guesses, state.guessed_at = {}, len(tokens)

    def _rate(self, seq: Decoding, source: Source) -> float:
        """A sequence starts from the rate of all requests, so that a streak of bad luck does not end its drafts."""
        record, shared = seq.draft_state.acceptance[source], self._acceptance[source]
        return shared.rate + (record.rate - shared.rate) * record.weight / (record.weight + _SHARED_WEIGHT)
