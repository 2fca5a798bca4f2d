"""The constants of Strata's arithmetic, shared by the numpy and Triton back ends. See docs/arithmetic.md.

Changing a value here changes the logits, and so must change VERSION.
"""

VERSION = 1

GROUP = 32  # values that share a scale in a matrix product
NARROW = 127  # the largest int8 code
FINE = 32  # parts that a narrow step is cut into for 8-bit weights; a group's sum then still fits 24 bits
WIDE = 127 * 256  # the largest int16 code; it splits into two signed bytes
MAX_INPUTS = 65536  # the longest row whose byte products still add up in an int32
MAX_ATTENTION_WIDTH = 512  # the widest head whose products of int16 codes and bytes still add up in an int32
MAX_CONTEXT = 2**31 - 1  # positions are int32

ROUNDER = 12582912.0  # 1.5 * 2**23: adding it leaves round-half-even of any |x| <= 2**22 in the low bits
ROUNDER_BITS = 0x4B400000
TERM_BITS = 22
FIXED_ONE = 2.0**40  # 1.0 in the int64 sums of norms and softmaxes
TINY = 2.0**-60  # floor under a maximum that is divided by
NORM_TINY = 2.0**-40  # the same in a norm, where its square divides epsilon

SEGMENT = 64  # keys under one softmax maximum
PAGE_TOKENS = SEGMENT  # in a page of the KV cache, so that attention reads a segment from one page
PARTITION = 4  # segments that are merged first. The partitions of a row's keys can be computed side by side
NO_SCORE = -(2.0**127)  # the maximum of a segment without keys

PATCH_SEGMENT = 128  # keys under one softmax maximum in a vision encoder
MAX_PATCH_HEAD_WIDTH = 96  # of a vision encoder. Two segments of wider heads would not fit a GPU's shared memory
LEAST_PATCH_SCORE = -17.0  # a key that scores this far below its segment's top gets a weight of 0

SHARE_BITS = 24  # top-p is a fraction of 2**24
LOGIT_LIMIT = 2.0**64  # a larger logit counts as infinite, so that no bias or penalty can overflow
MAX_ALTERNATIVES = 128  # the most log-probabilities reported beside a token

LOG2_E = 1.4426950408889634
LN_2 = 0.6931471805599453
SQRT_HALF_BITS = 0x3F3504F3
RADIANS_PER_TICK = 6.283185307179586 / 2**32

# GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2)).
GELU_LINEAR = 1.5957691216057308  # 2 sqrt(2 / pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# GELU's exact form needs the normal distribution's tail beyond x. With t = 1 / (1 + NORMAL_TAIL_SLOPE * x), that is
# t * NORMAL_TAIL(t) * exp(-x**2 / 2), to within 7.5e-8 (Abramowitz and Stegun, 7.1.26).
NORMAL_TAIL_SLOPE = 0.3275911 * 0.7071067811865476
NORMAL_TAIL = (1.061405429 / 2, -1.453152027 / 2, 1.421413741 / 2, -0.284496736 / 2, 0.254829592 / 2)
CLAMPED_SLOPE, CLAMPED_LIMIT = 1.702, 7.0  # of gpt-oss's activation
UNCAPPED = 2.0**60  # a soft cap leaves such magnitudes alone, since they mark a failed row or an unscored token

# Polynomials, highest power first.
EXP2 = (0.0013264727, 0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0)  # 2**x on [-1/2, 1/2], minimax
PATCH_EXP2 = (0.05500874 * WIDE, 0.24221113 * WIDE, 0.69328297 * WIDE, 1.0 * WIDE)  # WIDE * 2**x, to 1 part in 9,800
ATANH = (2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0)  # 2 atanh(z) / z in z**2
SIN = (1 / 362880, -1 / 5040, 1 / 120, -1 / 6, 1.0)  # sin(x) / x in x**2, on [-pi/4, pi/4]
COS = (1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1.0)  # cos(x) in x**2

PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
PURPOSE_TARGET, PURPOSE_DRAFT, PURPOSE_ACCEPT, PURPOSE_RESIDUAL = range(4)  # a word of the counter, for each use

MAX_DRAFT_TOP_K = 32  # a draft is sampled from this many tokens at most
UNSCORED = -(2.0**60)  # a draft's logit for a token outside the reduced vocabulary
LEAST_SHARE = 2.0**-100  # below this, nothing is left of a probability


def whole_groups(values: int) -> int:
    """How many groups hold this many values, the last one padded with zeros."""
    return -(-values // GROUP)


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()
