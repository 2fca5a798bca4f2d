"""Speculative decoding of a Markov chain, for many seeds at once.

The engine's own Sequence and Speculator plan every round. They see tokens and never noise, so seeds with the same
answer and drafts so far share one call. A *sampler* then splits such a group by the token that each seed draws.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from strata import Request, Sampling, numerics
from strata.cpu import speculation as oracle
from strata.cpu.arithmetic import log
from strata.cpu.sampling import gumbel, survivors
from strata.engine.sequence import Sequence, SequenceConfig
from strata.kernels.sampling.records import unpack_proposal
from strata.kernels.sampling.sampler import sample
from strata.kernels.sampling.speculation import propose, verify
from strata.ops import Choice, Outcome, SamplingParams
from strata.spec.costs import CostTable
from strata.spec.speculator import Rules, Speculator
from strata.text.tokenizer import Tokenizer
from tests.property.records import pack_records
from tests.property.support import to_gpu
from tests.text.vocabularies import byte_level

PROMPT = (1, 1, 0, 1, 0)
OPENING = 0  # an answer's first token is never drafted, so every answer here goes on from this one
GRID_ROWS = 65535  # CUDA's limit on a grid's second axis
TOKENIZER = Tokenizer(byte_level())


@dataclass(frozen=True, kw_only=True)
class Case:
    """`p` and `q` are the target's and the head's probabilities of each token, in a row for each token before it."""

    p: list[list[float]]
    q: list[list[float]] | None
    reject: bool = True
    gate: float = 0.0
    window: int = 3
    least_match: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    no_repeats: bool = False
    length: int = 4


class Row(NamedTuple):
    """A draw that each of `seeds` makes."""

    logits: np.ndarray
    draw: SamplingParams
    position: int
    seeds: np.ndarray

    def alone(self, seed):
        return self.logits, replace(self.draw, seed=int(seed)), self.position


class NoRepeats:
    """A constraint: no token follows itself. The head knows nothing of it."""

    def masks(self, drafts):
        masks = [np.array([~(1 << self.last)], np.int32)]
        for before, draft in zip([self.last, *drafts], drafts, strict=False):
            if draft == before:
                break
            masks.append(np.array([~(1 << draft)], np.int32))
        return masks

    def accept(self, token):
        self.last = token


def decode(case, sampler, count):
    """The answers [count, length] of the seeds from 0 up, and how many drafts were kept (True) and not (False)."""
    answers, verdicts = np.full((count, case.length), -1, np.int8), Counter()
    rules = Rules(head=bool(case.q), min_confidence=case.gate, min_match=case.least_match, fixed=True)
    speculator, waiting = Speculator(rules, CostTable.guess(0)), defaultdict(list, {(): [np.arange(count)]})
    for done in range(case.length):
        ready = [
            (sequence_after(case, prefix), np.concatenate(parts))
            for prefix, parts in waiting.items()
            if len(prefix) == done
        ]
        rounds = [
            (tuple(seq.tokens[len(PROMPT) + 1 :]), seq.schedule(1, drafts), seeds)
            for seq, drafts, seeds in drafted(case, sampler, speculator, ready)
        ]
        for answer, seeds in verified(case, sampler, rounds, verdicts):
            waiting[answer].append(seeds)
    for answer, parts in waiting.items():
        if len(answer) == case.length:
            answers[np.concatenate(parts)] = answer
    assert answers.min() >= 0
    return answers, verdicts


def sequence_after(case, answer):
    """With room for a token more than is counted, since an answer's last is never drafted either."""
    constraint = NoRepeats() if case.no_repeats else None
    request = Request(prompt=PROMPT, max_new=case.length + 2, ignore_eos=True, constraint=constraint)
    config = SequenceConfig(
        image_processor=None,
        encoded_images=None,
        tokenizer=TOKENIZER,
        sampling=replace(case.sampling, seed=0),
        vocabulary=len(case.p),
        context=64,
        drafts=case.window,
        reject=case.reject,
    )
    seq = Sequence(0, request, config)
    if constraint:
        constraint.accept(PROMPT[-1])
    for token in (OPENING, *answer):
        list(seq.confirm(seq.schedule(len(seq.tokens) - seq.confirmed, []), Outcome([Choice(token, 0.0, ())])))
    return seq


def drafted(case, sampler, speculator, ready):
    """Each sequence with each list of drafts that it gets, and the seeds that get it."""
    branches = [(seq, max(speculator.plan({seq: seq.window}).chains, default=0), [], seeds) for seq, seeds in ready]
    while branches:
        growing, rows = [], []
        for seq, length, chain, seeds in branches:
            if len(chain) == length:
                plan = speculator.plan({seq: seq.window})
                if length:
                    speculator.receive(plan, length, [chain])
                yield seq, plan.drafts[seq], seeds
                continue
            span = seq.draft_span()
            last = chain[-1].token if chain else span.tokens[0]
            rows.append(Row(logits_of(case.q[last]), span.sampling[0], span.stop + len(chain), seeds))
            growing.append((seq, length, chain))
        branches = [
            (seq, length, [*chain, draft], seeds)
            for (seq, length, chain), split in zip(growing, sampler.propose(rows) if rows else [], strict=True)
            for draft, seeds in split
        ]


def verified(case, sampler, rounds, verdicts):
    """Each answer that a round ends in, with its seeds. A round goes on for as long as its drafts are kept."""
    for index in range(case.window + 1):
        if not rounds:
            return
        rows = [
            Row(logits_of(case.p[span.tokens[index]]), *span.samples[index][::-1], seeds) for _, span, seeds in rounds
        ]
        going = []
        for (answer, span, _), row, tokens in zip(rounds, rows, sampler.verify(rows), strict=True):
            for token, seeds in by_token(row, tokens):
                kept = token == row.draw.draft
                verdicts[kept] += len(seeds) * (row.draw.draft >= 0)
                if kept and len(answer) + 1 < case.length:
                    going.append(((*answer, token), span, seeds))
                else:
                    yield (*answer, token), seeds
        rounds = going


def logits_of(probabilities):
    return np.log(probabilities).astype(np.float32)


def by_token(row, tokens):
    return [(int(token), row.seeds[tokens == token]) for token in np.flatnonzero(np.bincount(tokens))]


class OneByOne:
    """The engine's numpy forms, called for each seed."""

    def propose(self, rows):
        return [[(oracle.propose(*row.alone(seed)), seed[None]) for seed in row.seeds] for row in rows]

    def verify(self, rows):
        return [np.array([oracle.verify(*row.alone(seed)).token for seed in row.seeds]) for row in rows]


class Vectorised:
    """The same for all of a row's seeds at once. The chain, the probabilities and the noise are still the engine's."""

    def __init__(self, count):
        seeds = np.arange(count, dtype=np.uint64)
        self.gumbel = cache(lambda position, token, purpose: gumbel(seeds, position, np.array([token]), purpose))
        self.uniform = cache(lambda position: oracle.uniform(seeds, position, numerics.PURPOSE_ACCEPT))

    def propose(self, rows):
        return [
            [(oracle.propose(*row.alone(seeds[0])), seeds) for _, seeds in by_token(row, self._sample(row))]
            for row in rows
        ]

    def verify(self, rows):
        return [self._reject(row) if row.draw.distribution else self._sample(row) for row in rows]

    def _sample(self, row):
        return self._winners(row, *survivors(row.logits, row.draw), row.draw.purpose)

    def _reject(self, row):
        (p, q), draft = np.zeros((2, len(row.logits)), np.float32), row.draw.draft
        tokens, p[tokens] = oracle.probabilities(row.logits, row.draw)
        q[row.draw.distribution.tokens] = row.draw.distribution.probabilities
        if len(left := np.flatnonzero(p - q > numerics.LEAST_SHARE)):
            others = self._winners(row, left, log((p - q)[left]), numerics.PURPOSE_RESIDUAL)
        else:
            others = self._sample(row)
        return np.where(self.uniform(row.position)[row.seeds] * q[draft] < p[draft], draft, others)

    def _winners(self, row, tokens, scores, purpose):
        winners, best = np.zeros(len(row.seeds), np.int8), np.full(len(row.seeds), -np.inf, np.float32)
        for token, score in sorted(zip(tokens.tolist(), scores, strict=True)):
            noisy = score + self.gumbel(row.position, token, purpose)[row.seeds]
            winners += (noisy > best) * (token - winners)
            best = np.maximum(best, noisy)
        return winners


class Kernels:
    """Every seed's every draw goes through the kernels, as a record of its own."""

    def __init__(self, gpu):
        self.gpu = gpu

    def propose(self, rows):
        splits = [by_token(*pair) for pair in zip(rows, self._tokens(rows, drafting=True), strict=True)]
        firsts = [
            row._replace(seeds=np.array([seeds[0] for _, seeds in split]))
            for row, split in zip(rows, splits, strict=True)
        ]
        results = iter(torch.cat([*self._results(firsts, drafting=True)]).cpu().numpy())
        return [[(unpack_proposal(next(results)), seeds) for _, seeds in split] for split in splits]

    def verify(self, rows):
        return self._tokens(rows, drafting=False)

    def _tokens(self, rows, *, drafting):
        tokens = torch.cat([results[:, 0].clone() for results in self._results(rows, drafting=drafting)])
        return np.split(tokens.cpu().numpy(), np.cumsum([len(row.seeds) for row in rows])[:-1])

    def _results(self, rows, *, drafting):
        logits, draws, positions, groups = zip(*rows, strict=True)
        table = to_gpu(self.gpu, np.stack(logits))
        templates, lists = pack_records(self.gpu, draws, positions, table.shape[1])
        owners = np.repeat(np.arange(len(rows)), [len(seeds) for seeds in groups])
        seeds = np.concatenate(groups).astype(np.int32)
        for first in range(0, len(seeds), GRID_ROWS):
            owner = to_gpu(self.gpu, owners[first : first + GRID_ROWS])
            logits, records = table[owner], templates[owner]
            records[:, 0] = to_gpu(self.gpu, seeds[first : first + GRID_ROWS])  # the low word of the seed
            drawn = sample(logits, records, lists)
            if drafting:
                propose(drawn, records.new_empty(len(records)))
            else:
                verify(drawn)
            yield drawn.results
