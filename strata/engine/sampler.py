"""Turns a request's sampling settings, allowed tokens and constraint into the sampling parameters of each row."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.engine.requests import Request, refuse
from strata.engine.sampling import Sampling
from strata.errors import RequestError
from strata.ops import DRAFTED_EDITS, Proposal, SamplingParams

Mask = NDArray[np.int32]


class SamplerState:
    def __init__(self, request: Request, sampling: Sampling, vocabulary: int, *, reject: bool) -> None:
        self.seed = secrets.randbits(32) if sampling.seed is None else int(sampling.seed)
        self._request = request
        self._sampling = sampling
        self._vocabulary = vocabulary
        self._reject = reject
        self._named = tuple(map(int, request.allowed))
        if not self._flags(sampling.banned).any():
            kind = "allowed token" if self._named else "token"
            raise RequestError(f"The logit bias bans every {kind}. Leave at least one.")

    # The masks are made at their first use, since they are most of a request's memory, and many may be waiting.

    @cached_property
    def _allowed(self) -> Mask | None:
        return _packed(self._flags([])) if self._named else None

    @cached_property
    def _possible(self) -> Mask:
        return _packed(self._flags(self._sampling.banned))

    def takes_drafts(self, answer: Sequence[int]) -> bool:
        """A step has room for only so many biases and penalties in each row of a window."""
        return len(self._sampling.logit_bias) + min(self._sampling.reach, len(answer)) < DRAFTED_EDITS

    def for_head(self, answer: Sequence[int]) -> SamplingParams:
        """For a whole draft chain. In `match` mode it shares the model's noise, so that the two agree most often."""
        params = self._sampling.params(self.seed, answer, self._vocabulary, 0)
        purpose = numerics.PURPOSE_DRAFT if self._reject else numerics.PURPOSE_TARGET
        return replace(params, mask=self._allowed, top_k=min(params.top_k, numerics.MAX_DRAFT_TOP_K), purpose=purpose)

    def for_rows(self, answer: Sequence[int], drafts: Sequence[Proposal]) -> tuple[list[SamplingParams], int]:
        """Parameters to verify each draft and to sample the token after them, each as plain decoding would have them.

        The drafts end at one that the constraint forbids or lets nothing follow. That one is still verified, or
        `reject` would be biased, so its row gets stand-in parameters. Also returns how many are not stand-ins.
        """
        tokens, constraint = [draft.token for draft in drafts], self._request.constraint
        masks = [self._allowed] * (len(drafts) + 1)
        if constraint:
            if not isinstance(given := constraint.masks(tokens), list | tuple | np.ndarray):
                refuse("The constraint's result", given, "a list of masks")
            masks = [*takewhile(self._leaves_a_token, map(self._joined, given[: len(masks)]))]
        if not (real := len(masks)):
            raise RequestError(
                "The constraint, the allowed tokens and the logit bias together leave no token to choose."
            )

        masks = [*masks, self._allowed][: len(drafts) + 1]
        recent, rows = list(answer[max(len(answer) - self._sampling.reach, 0) :]), []
        for row, mask in enumerate(masks):
            params = self._sampling.params(self.seed, recent + tokens[:row], self._vocabulary, self._request.logprobs)
            if row + 1 < len(masks):
                params = replace(params, draft=tokens[row], distribution=drafts[row] if self._reject else None)
            rows.append(params if mask is None else replace(params, mask=mask, named=self._named))
        return rows, real

    def _flags(self, banned: list[int] | NDArray[np.int32]) -> NDArray[np.bool_]:
        """For each bit of a mask: whether the request allows that id, and it is not `banned`."""
        flags = np.zeros(-(-self._vocabulary // 32) * 32, bool)
        flags[[*self._named] or slice(self._vocabulary)] = True
        flags[banned] = False
        return flags

    def _joined(self, mask: Mask | None) -> Mask | None:
        if not isinstance(mask, np.ndarray | None):
            refuse("The constraint's mask", mask, "an int32 array or None")
        if mask is None:
            return self._allowed
        if mask.dtype != np.int32 or mask.shape != self._possible.shape:
            raise RequestError(
                f"The constraint gave a mask of {mask.size} {mask.dtype}, not {self._possible.size} int32."
            )
        return mask if self._allowed is None else mask & self._allowed

    def _leaves_a_token(self, mask: Mask | None) -> bool:
        return mask is None or bool((mask & self._possible).any())


def _packed(flags: NDArray[np.bool_]) -> Mask:
    return np.packbits(flags, bitorder="little").view(np.int32)
