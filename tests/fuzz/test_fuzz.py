"""A short run of each fuzzer, and a check that the runner reports what it should."""

from collections import Counter

import pytest

from tests.fuzz.runner import fuzz


@pytest.mark.parametrize(
    ("name", "count", "endings"),
    [
        ("gguf", 60, {"refused", "ran"}),
        ("requests", 80, {"refused", "answered", "streamed"}),
        ("calls", 100, {"text", "called"}),
    ],
)
def test_only_clean_errors(name, count, endings):
    results = [*fuzz(name, 0, range(count))]
    assert not "\n".join(f"case {case}: {finding}" for case, _, finding in results if finding)
    outcomes = Counter(outcome for _, outcome, _ in results)
    assert outcomes.total() == count and all(outcomes[ending] >= count // 20 for ending in endings), outcomes


def test_an_exception_greed_a_hang_and_a_crash_are_found():
    sound, *others = fuzz("tests.fuzz.unsound", 0, range(5), seconds=1)
    assert sound == (0, "sound", None)
    for (_, _, finding), sign in zip(others, ["ZeroDivisionError", "MemoryError", "Timeout", "code -9"], strict=True):
        assert sign in finding
