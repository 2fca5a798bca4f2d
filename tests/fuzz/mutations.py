"""Small changes to numbers, text, bytes and JSON values, which favour the edges."""

import copy

INTEGERS = [0, 1, -1, 2, 3, 7, 31, 33, 64, 100, 255, 256, 300, 1024, 65535, 2**24, 2**31 - 1, 2**31, -(2**31), 2**32]
INTEGERS += [2**40, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2**64, 10**30, 10**400]
FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, 1.5, 1e-9, 1e-29, 1e-45, 5e-324, 1e9, 1e29, 3.4e38, 1e39, 1e308, -1e308]
FLOATS += [float("inf"), float("-inf"), float("nan")]
WORDS = ["", " ", "\n", "\0", "\x1b[2J", "\\", '"', "'", "/", "{", "}", "[", "]", "(", "*", ">", "<", ",", ":", "%s"]
WORDS += [
    "é",
    "🦩",
    "\ud800",
    "\uffff",
    "\u2028",
    "▁",
    "Ġ",
    "٣",
    "-1",
    "1e999",
    "null",
    "true",
    "{{",
    "\\u00",
    "\\ud800",
]
WORDS += ["<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"]


def integer(random, old):
    return random.choice([old + 1, old - 1, old * 2, old // 2, -old, random.choice(INTEGERS), random.choice(INTEGERS)])


def spliced(random, old, pieces):
    """A sequence with a stretch removed, repeated, or replaced by one of `pieces`."""
    start = random.randint(0, len(old))
    stop = min(start + random.choice([0, 1, 1, 2, 8, len(old)]), len(old))
    piece, stretch = random.choice(pieces), old[start:stop]
    repeated = stretch[:50] * random.choice([2, 3, 70])
    return old[:start] + random.choice([old[:0], piece, piece, piece * random.choice([2, 300]), repeated]) + old[stop:]


def text(random, old):
    return spliced(random, old, WORDS)


def raw(random, old):
    return spliced(random, old, [random.randbytes(1), random.randbytes(4), b"\xff" * 8, bytes(8), b"[", b'{"a":'])


def members(value):
    """Every (container, key) within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from members(value[key])


def value(random, old, donors):
    """Mostly one of the same kind. `donors` are (key, value) pairs that have a meaning somewhere."""
    if random.random() < 0.7:
        match old:
            case bool():
                return not old
            case int():
                return integer(random, old)
            case float():
                return random.choice(FLOATS)
            case str():
                return text(random, old)
            case list():
                return copy.deepcopy(spliced(random, old, [[random.choice(donors)[1]], [None]])[:100])
            case dict():
                key, new = random.choice(donors)
                return old | {random.choice([key, key, text(random, key)]): copy.deepcopy(new)}
    nested = old
    for _ in range(random.choice([1, 1, 1, 60, 95])):
        nested = random.choice([[nested], {"a": nested}])
    scalar = random.choice(random.choice([INTEGERS, FLOATS, WORDS]))
    return random.choice([None, True, [], {}, nested, scalar, scalar, copy.deepcopy(random.choice(donors)[1])])


def donors_of(*values):
    return [(key, owner[key]) for value in values for owner, key in members(value) if isinstance(key, str)]


def tree(random, old, donors):
    """A copy of a JSON object or list, with a few members changed, removed, or swapped for a namesake's."""
    new = copy.deepcopy(old)
    for _ in range(random.choice([1, 1, 1, 2, 2, 4])):
        if not new:
            break
        owner, key = random.choice([*members(new)])
        namesakes, roll = [donated for name, donated in donors if name == key], random.random()
        if roll < 0.15:
            del owner[key]
        elif roll < 0.3 and namesakes:
            owner[key] = copy.deepcopy(random.choice(namesakes))
        else:
            owner[key] = value(random, owner[key], donors)
    return new
