"""A request's sampling settings, and the parameters that they give the sampler at each step."""

import math
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.config import SamplingSettings
from strata.cpu.arithmetic import log
from strata.errors import ModelError, RequestError
from strata.formats.metadata import Metadata
from strata.formats.sampler_keys import recommended_settings
from strata.ops import SamplingParams
from strata.settings import checked

BAN, MAX_BIAS = -100.0, 100.0


class _Biases(dict[int, float]):
    """A checked copy of a logit bias. It may name the whole vocabulary, so its arrays are built once and cached."""

    @classmethod
    def checked(cls, given: Mapping[int, float]) -> "_Biases":
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise RequestError(
                f"logit_bias is {reprlib.repr(given)}; give a mapping of token ids to biases, such as {{17: -2.5}}."
            )
        for token, bias in given.items():
            if isinstance(token, bool) or not isinstance(token, Integral):
                raise RequestError(f"logit_bias has the key {reprlib.repr(token)}; give token ids as whole numbers.")
            check_bias(f"token {token}", bias)
        return cls(given)

    @cached_property
    def tokens(self) -> NDArray[np.int32]:
        return np.array(list(self), np.int32)

    @cached_property
    def amounts(self) -> NDArray[np.float32]:
        return np.array([-math.inf if bias == BAN else bias for bias in self.values()], np.float32)

    @cached_property
    def banned(self) -> NDArray[np.int32]:
        return self.tokens[np.isinf(self.amounts)]

    def banning(self, tokens: frozenset[int]) -> "_Biases":
        if tokens not in self._with_bans:
            self._with_bans[tokens] = _Biases(self | dict.fromkeys(tokens, BAN))
        return self._with_bans[tokens]

    @cached_property
    def _with_bans(self) -> dict[frozenset[int], "_Biases"]:
        return {}

    @cached_property
    def indices(self) -> dict[int, int]:
        """Each token's index in `tokens`."""
        return {token: index for index, token in enumerate(self)}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling(SamplingSettings):
    """How a request's tokens are chosen. The defaults draw from the model's own distribution."""

    def __post_init__(self) -> None:
        SamplingSettings.__post_init__(self)
        object.__setattr__(self, "logit_bias", _Biases.checked(self.logit_bias))

    @classmethod
    def recommended(cls, metadata: Metadata) -> "Sampling":
        """What a model's file asks for, and llama.cpp's defaults where it is silent."""
        try:
            return cls(**recommended_settings(metadata))
        except RequestError as error:
            raise ModelError(f"{metadata.source} has a bad general.sampling key: {error}") from None

    def banning(self, tokens: frozenset[int]) -> "Sampling":
        """The same settings, with `tokens` banned as well."""
        return replace(self, logit_bias=_Biases.checked(self.logit_bias).banning(tokens)) if tokens else self

    @property
    def banned(self) -> NDArray[np.int32]:
        """The tokens that the logit bias bans."""
        return _Biases.checked(self.logit_bias).banned

    @property
    def reach(self) -> int:
        """How many of the answer's last tokens the penalties count."""
        if self.repeat_penalty == 1 and not (self.frequency_penalty or self.presence_penalty):
            return 0
        return 2**31 if self.penalty_last_n < 0 else self.penalty_last_n

    def params(self, seed: int, answer: Sequence[int], vocabulary: int, alternatives: int) -> SamplingParams:
        """The sampler's parameters for the token that follows `answer`."""
        counts = Counter(answer[-self.reach :]) if self.reach else {}
        biases = _Biases.checked(self.logit_bias)
        unbiased = [token for token in counts if token not in biases]
        edited = np.concatenate([biases.tokens, np.array(unbiased, np.int32)])
        uses = np.zeros(len(edited), np.int32)
        uses[len(biases) :] = [counts[token] for token in unbiased]
        for token in counts.keys() & biases.keys():
            uses[biases.indices[token]] = counts[token]
        return SamplingParams(
            seed=seed,
            top_k=min(self.top_k or vocabulary, vocabulary) if self.temperature else 1,
            top_p=math.floor(self.top_p * 2**numerics.SHARE_BITS),
            log_min_p=_log(self.min_p),
            inverse_temperature=1 / max(self.temperature, 1e-12),
            repeat_penalty=self.repeat_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            alternatives=min(alternatives, vocabulary),
            edited=edited,
            biases=np.concatenate([biases.amounts, np.zeros(len(unbiased), np.float32)]),
            counts=uses,
        )


@lru_cache(maxsize=64)
def _log(share: float) -> float:
    """The engine's own logarithm, since libm's may differ between machines."""
    return float(log(np.array([max(share, 1e-37)], np.float32))[0]) if share else -math.inf


def check_bias(target: str, bias: object) -> None:
    checked(f"The logit bias of {target}", bias, float, (BAN, MAX_BIAS), RequestError)
