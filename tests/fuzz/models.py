"""Damaged GGUF files, taken as far as they go: opened, planned, tokenized, rendered, loaded and run.

Most are well-formed files with wrong contents, since damage to the bytes seldom gets past the header's checks.
"""

import math
import struct
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache

from strata import Config, Engine, Request, StrataError
from strata.errors import OutOfMemoryError
from strata.formats.gguf import ModelFile
from strata.quant.types import WeightType
from tests.formats.samples import ARRAY, FIXTURES, STRING, entry, gguf_bytes, key
from tests.formats.samples import text as stored_text
from tests.fuzz import mutations

FAMILIES = ["llama", "granitemoe", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen4exp", "trained"]
FAMILIES += ["gemma4", "gpt-oss", "qwen3next"]
TEXT = "Hello,  wörld 🦩 123<|im_end|>\n"
UNUSED_KEYS = {  # that no fixture has; a leading dot stands for the architecture
    "general.alignment": 32,
    "general.sampling.temp": 0.7,
    "general.sampling.top_k": 20,
    "general.sampling.min_p": 0.1,
    "general.sampling.penalty_repeat": 1.1,
    "split.count": 2,
    "tokenizer.chat_template.tool_use": "{{ tools }}",
    "tokenizer.ggml.eot_token_id": 5,
    "tokenizer.ggml.add_bos_token": True,
    ".nextn_predict_layers": 1,
    ".attention.scale": 0.1,
    ".attention.recurrent_layers": [True, False],
    ".rope.dimension_count": 16,
    ".rope.scaling.type": "linear",
    ".rope.scaling.factor": 2.0,
    ".embedding_scale": 2.0,
    ".logit_scale": 2.0,
}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    type: WeightType
    data: bytes

    def resized(self, shape, kind):
        """With its bytes cut or repeated to fit, unless that takes too many."""
        size = math.prod(shape[:-1]) * kind.row_bytes(shape[-1]) if shape and self.data else -1
        data = (self.data * -(-size // len(self.data)))[:size] if 0 <= size < 1 << 22 else self.data
        return Tensor(self.name, shape, kind, data)


@cache
def parts(path):
    file = ModelFile.open(path)
    return dict(file.metadata), [Tensor(t.name, t.shape, t.type, t.data.tobytes()) for t in file.tensors.values()]


def encoded(value):
    """A value's type and bytes. A list takes its first item's type, whatever the others are."""
    match value:
        case bool():
            return 7, bytes([value])
        case int():
            return 11 if value < 0 else 10, struct.pack("<Q", value % 2**64)
        case float():
            return 12, struct.pack("<d", value)
        case list():
            items = [*map(encoded, value)]
            return ARRAY, struct.pack("<IQ", items[0][0] if items else 4, len(items)) + b"".join(b for _, b in items)
    return STRING, stored_text(str(value).encode(errors="surrogatepass"))


def written(keys, tensors):
    entries, data = [], bytearray()
    for tensor in tensors:
        dimensions = [size % 2**64 for size in reversed(tensor.shape)]
        entries.append(entry(tensor.name.encode(errors="surrogatepass"), dimensions, tensor.type.ggml_id, len(data)))
        data += tensor.data + bytes(-len(tensor.data) % 32)
    return gguf_bytes([key(name, *encoded(value)) for name, value in keys.items()], entries, bytes(data))


def change_key(random, keys, tensors):
    name, donors = random.choice([*keys]), [*parts(FIXTURES / random.choice(FAMILIES) / "model.gguf")[0].items()]
    if random.random() < 0.15:
        name, old = random.choice([*UNUSED_KEYS.items()])
        keys[name := f"{keys.get('general.architecture')!r}"[1:-1] * name.startswith(".") + name] = old
    old, roll = keys[name], random.random()
    if roll < 0.1:
        del keys[name]
    elif roll < 0.25:
        keys[name] = dict(donors).get(name, old)
    elif roll < 0.7 and isinstance(old, list) and old:
        index, keys[name] = random.randrange(len(old)), [*old]
        keys[name][index] = random.choice([random.choice(old), mutations.value(random, old[index], donors)])
    else:
        keys[name] = mutations.value(random, old, donors)


def change_vocabulary(random, keys, tensors):
    """All its lists alike, so that they still agree."""
    size, repeats = random.choice([1, 2, 10, 255, 299, 301, 2000]), random.choice([1, 8])
    for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.scores"):
        if isinstance(keys.get(name), list):
            keys[name] = (keys[name] * repeats)[:size]
    for name in [name for name in keys if name.endswith("token_id") and name.startswith("tokenizer")]:
        keys[name] = 0


def change_scheme(random, keys, tensors):
    """No fixture has SentencePiece's."""
    if isinstance(tokens := keys.get("tokenizer.ggml.tokens"), list):
        scores = [random.choice([0.0, -1.0, -float(index)]) for index in range(len(tokens))]
        keys.update({"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores})


def change_token(random, keys, tensors):
    """Its spelling and its type, with a merge that leads to it."""
    lists = [keys.get(f"tokenizer.ggml.{name}") for name in ("tokens", "token_type", "merges")]
    if all(isinstance(items, list) and items for items in lists):
        tokens, types, merges = map(list, lists)
        pair = [str(random.choice([random.choice(tokens), random.choice(mutations.WORDS)])) for _ in range(2)]
        index = random.randrange(min(len(tokens), len(types)))
        tokens[index], types[index] = "".join(pair) * random.choice([1, 1, 1, 0, 5000]), random.randrange(8)
        merges.insert(0, " ".join(pair))
        keys.update(
            {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types, "tokenizer.ggml.merges": merges}
        )


def change_size(random, keys, tensors):
    """One size wherever it appears, which makes a model that is odd and yet consistent."""
    old = random.choice(random.choice(tensors).shape or [1])
    new = random.choice([1, 2, 3, 8, 24, 32, 33, 96, old + 1, old // 2, old * 2])
    keys.update({name: new for name, value in keys.items() if type(value) is int and value == old})
    for index, tensor in enumerate(tensors):
        if old in tensor.shape:
            shape = tuple(new if size == old else size for size in tensor.shape)
            tensors[index] = tensor.resized(shape, tensor.type)


def change_tensor(random, keys, tensors):
    tensor = tensors[index := random.randrange(len(tensors))]
    shape = [*tensor.shape] or [1]
    shape[axis] = mutations.integer(random, shape[axis := random.randrange(len(shape))])
    start = random.randrange(len(tensor.data) + 1) // 4 * 4
    word = random.choice([b"\xff\xff\xff\xff", b"\0\x7c\x80\x7f", b"\xff\x7b\x7f\x7f", b"\1\0\0\0", bytes(4)])
    spoiled = (tensor.data[:start] + word + tensor.data[start + 4 :])[: len(tensor.data)]
    tensors[index : index + 1] = random.choice(
        [
            [],
            [replace(tensor, name=mutations.text(random, tensor.name))],
            [tensor, replace(tensor, name=tensor.name.replace(*random.sample("0123", 2)))],
            [tensor.resized(tuple(shape), tensor.type)],
            [tensor.resized(random.choice([(1, *tensor.shape), tensor.shape[1:], tensor.shape[::-1]]), tensor.type)],
            [tensor.resized(tensor.shape, random.choice([*WeightType]))],
            [replace(tensor, data=spoiled)],
            [replace(tensor, data=(word * len(tensor.data))[: len(tensor.data)])],
        ]
    )


CHANGES = {change_key: 10, change_tensor: 6, change_size: 4, change_token: 3, change_scheme: 1, change_vocabulary: 1}


def damaged(random, path):
    keys, tensors = (part.copy() for part in parts(path))
    if random.random() < 0.15:
        data = path.read_bytes()
        header = len(data) - sum(len(tensor.data) for tensor in tensors)
        start = random.choice([0, random.randrange(header), header - random.randrange(min(header, 2000))])
        new = mutations.raw(random, data[start : start + 24])
        return random.choice([data[:start], *(data[:start] + new + data[start + size :] for size in (24, len(new)))])
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        (change,) = random.choices([*CHANGES], CHANGES.values())
        change(random, keys, tensors)
    return written(keys, tensors)


@contextmanager
def clean_errors():
    """Swallows a one-line error for the user. These files are too small to use up the memory honestly."""
    try:
        yield
    except StrataError as error:
        assert str(error).isprintable() and not isinstance(error, OutOfMemoryError), repr(error)


def use(model, head, thorough):
    stage = "refused"
    with (
        clean_errors(),
        Engine(model, Config(device="cpu", threads=1, ram="1GiB", mtp=head, spec_fixed=True)) as engine,
    ):
        stage = "opened"
        with clean_errors():
            engine.tokenizer.decode([*engine.tokenizer.encode(TEXT, add_bos=True), *range(engine.tokenizer.size)])
        if thorough:  # starts a process
            with clean_errors():
                engine.template.encode([{"role": "user", "content": TEXT}])
        engine.generate(Request(prompt=[0, 1, 0], max_new=3, logprobs=2))
        return "ran"
    return stage


@contextmanager
def target(folder):
    def attempt(random):
        model, path = FIXTURES / random.choice(FAMILIES) / "model.gguf", folder / "damaged.gguf"
        head = beside if (beside := model.with_name("mtp.gguf")).exists() and random.random() < 0.5 else None
        victim = head if head and random.random() < 0.5 else model
        path.unlink(missing_ok=True)
        path.write_bytes(damaged(random, victim))
        with suppress(StrataError):
            thorough = ModelFile.open(path).metadata.get(name := "tokenizer.chat_template") != parts(victim)[0].get(
                name
            )
            thorough |= random.random() < 0.1
            return use(*(path if file is victim else file for file in (model, head)), thorough)
        return use(path, None, thorough=False)

    yield attempt
