"""The requests that the table is made with, and how far two answers to one of them are apart."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata import Choice, Completion, Engine, Request, Sampling

_ALTERNATIVES = 16
_LOGIT_BYTES = 512 << 20  # the most that are kept of one prompt
_IMAGE_PROMPT = 9  # the tokens of text around an image
_ALPHABETS = 3, 0, 1  # how many tokens an answer may use, for each prompt in turn; 0 is all


class Probe(NamedTuple):
    """Probes with one `prompt` number have the same tokens and seed, and so must get the same answer."""

    prompt: int
    request: Request

    @property
    def length(self) -> int:
        """The prompt's tokens as the model reads them."""
        return len(self.request.prompt) + sum(len(image.tokens) - 1 for image in self.request.images)


def make_probes(lengths: Sequence[int], max_new: int, vocabulary: int) -> list[Probe]:
    """Two probes for each prompt: one that returns all logits, unless they are too large, and one that does not.

    Those take different paths. Most answers may use only a few of their prompt's tokens, so that any model repeats
    itself, and drafts are both accepted and rejected.
    """
    probes = []
    for index, length in enumerate(lengths):
        prompt, sampling = random.Random(index).choices(range(vocabulary), k=length), Sampling(seed=index)
        if biases := dict.fromkeys(prompt[: _ALPHABETS[index % len(_ALPHABETS)]], 100.0):
            sampling = replace(sampling, logit_bias=biases, top_k=len(biases), temperature=100.0)
        request = Request(
            prompt=prompt,
            max_new=max_new,
            sampling=sampling,
            ignore_eos=True,
            logprobs=_ALTERNATIVES,
            cache_prompt=False,
        )
        if 4 * (length + max_new) * vocabulary <= _LOGIT_BYTES:
            probes.append(Probe(index, replace(request, logits=True)))
        probes.append(Probe(index, request))
    return probes


def image_probes(number: int, max_new: int, engine: Engine) -> list[Probe]:
    """As for a short prompt, with a small image of noise among its tokens, which starts within an indexer's block."""
    assert engine.image_processor
    placeholder = engine.image_processor.placeholder
    image = engine.image_processor.from_pixels(np.random.default_rng(0).integers(256, size=(16, 64, 3), dtype=np.uint8))
    probes = []
    for _, request in make_probes([_IMAGE_PROMPT], max_new, engine.vocabulary):
        text = [int(token) for token in request.prompt if token != placeholder]
        probes.append(Probe(number, replace(request, prompt=[*text[:3], placeholder, *text[3:]], images=[image])))
    return probes


@dataclass(frozen=True, slots=True)
class Diff:
    """How many values were compared, how many of them differ in any byte, and the largest difference."""

    compared: int = 0
    differing: int = 0
    largest: float = 0.0

    def __add__(self, other: "Diff") -> "Diff":
        return Diff(self.compared + other.compared, self.differing + other.differing, max(self.largest, other.largest))

    @classmethod
    def between(cls, found: NDArray[Any], expected: NDArray[Any]) -> "Diff":
        """Compare two float arrays by their bytes, so that zeros of opposite signs differ."""
        if found.shape != expected.shape:
            return cls(expected.size, max(found.size, expected.size), math.inf)
        unequal = found.view(f"u{found.itemsize}") != expected.view(f"u{expected.itemsize}")
        gaps = np.nan_to_num(np.abs(found[unequal] - expected[unequal]), nan=math.inf, posinf=math.inf)
        return cls(found.size, len(gaps), float(gaps.max(initial=0)))


def compare(probe: Probe, found: Completion, expected: Completion) -> tuple[Diff, Diff]:
    """The diffs of the logits and of the log-probabilities. `probe` may have asked for a shorter answer.

    Nothing after a token that differs is compared, since the two then read different texts.
    """
    wanted = expected.choices[: probe.request.max_new]
    mismatches = (i for i, (a, b) in enumerate(zip(found.choices, wanted, strict=False), 1) if a.token != b.token)
    count = next(mismatches, len(wanted))
    (ids, values), (wanted_ids, wanted_values) = _columns(found.choices[:count]), _columns(wanted[:count])
    logprobs = Diff.between(values, wanted_values) + replace(Diff.between(ids, wanted_ids), largest=0.0)
    if not probe.request.logits:
        return Diff(), logprobs
    assert found.logits is not None and expected.logits is not None
    rows = probe.length + count - 1
    return Diff.between(found.logits[:rows], expected.logits[:rows]), logprobs


def _columns(choices: Sequence[Choice]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    pairs = np.array([pair for c in choices for pair in ((c.token, c.logprob), *c.alternatives)], np.float64)
    return pairs.reshape(-1, 2)[:, 0], pairs.reshape(-1, 2)[:, 1]
