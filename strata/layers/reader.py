"""Reading a model's keys and tensors from its file, with checks."""

import copy
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import REQUIRED, Metadata, Required, unsupported
from strata.ops import Experts, Inventory, Matrix, Vector
from strata.quant.planes import read_floats
from strata.quant.types import StoredTensor, WeightType

Shape = tuple[int, ...]


class Reader:
    """Reads the tensors outside the layers, or those of one layer, and lists the parts in its `inventory`.

    Keys are named without the architecture, and tensors without "blk.N." and ".weight". No matrix's data is read.
    """

    section: ClassVar[str | None] = None  # how its keys begin, if not with the file's architecture
    block_prefix: ClassVar[str] = "blk"
    epsilon_key: ClassVar[str] = "attention.layer_norm_rms_epsilon"

    def __init__(self, file: ModelFile) -> None:
        self.layer, self.prefix = -1, ""
        self.final = False  # whether its layer's output goes to the model's output head, and nowhere else
        self._root: Reader | None = None  # not `self`, since a cycle would keep the file mapped
        self.inventory = Inventory()
        self.expert_layers: list[Experts] = []  # of the whole model, as far as it is read
        self._file = file
        self._architecture = self.section or file.metadata.string("general.architecture")
        self._unread = set(file.tensors)
        self.width = self.count("embedding_length")
        self.epsilon = self.positive(self.epsilon_key)

    @property
    def root(self) -> "Reader":
        """The reader of the tensors outside the layers."""
        return self._root or self

    def at(self, layer: int) -> Self:
        """A reader for one layer, with an empty inventory."""
        reader = copy.copy(self)
        reader.layer, reader.prefix, reader.inventory = layer, f"{self.block_prefix}.{layer}.", Inventory()
        reader._root = self.root
        return reader

    def count(
        self,
        key: str,
        default: int | Required = REQUIRED,
        *,
        least: int = 1,
        most: int = numerics.MAX_INPUTS,
        per_layer: bool = False,
    ) -> int:
        """A whole number. A file may list one for each layer, and they may differ if `per_layer`."""
        metadata, key = self._file.metadata, self._key(key)
        values = metadata.integers(key) if isinstance(metadata.get(key), list) else [metadata.integer(key, default)]
        if per_layer and 0 <= self.layer < len(values):
            values = [values[self.layer]]
        if len(set(values)) != 1:
            raise unsupported(metadata, key, "layers that differ in this size")
        if not least <= (value := values[0]) <= most:
            self.refuse(f"sets {key} to {value}, where {least} to {most} is supported")
        return value

    def positive(self, key: str, default: float | Required = REQUIRED) -> float:
        """A number as f32. Writers use 0 for "not set", so 0 means the default where there is one."""
        value = self._file.metadata.number(self._key(key), default)
        if value == 0 and not isinstance(default, Required):
            value = default
        if not 1e-30 < value < 1e30:
            self.damaged(f"sets {self._key(key)} to {value}, where a positive number is needed")
        return float(np.float32(value))

    def is_set(self, key: str) -> bool:
        """Whether the file gives a number other than 0."""
        return self._file.metadata.number(self._key(key), 0) != 0

    def string(self, key: str, default: str) -> str:
        return self._file.metadata.string(self._key(key), default)

    def flag(self, key: str, default: bool) -> bool:
        return self._file.metadata.flag(self._key(key), default)

    def strings(self, key: str) -> list[str]:
        """Empty if the file lacks the key."""
        return self._file.metadata.strings(self._key(key), [])

    def integers(self, key: str) -> list[int]:
        """Empty if the file lacks the key."""
        return self._file.metadata.integers(self._key(key), [])

    def slides(self, period: int) -> bool:
        """Whether this layer has a sliding window. Unless the file says otherwise, all but each `period`-th have."""
        metadata, key = self._file.metadata, self._key("attention.sliding_window_pattern")
        if not isinstance(pattern := metadata.get(key), list):
            period = metadata.integer(key, period)
            return period == 0 or (self.layer + 1) % period != 0
        if self.layer >= len(pattern):
            self.damaged(f"does not give {key} for layer {self.layer}")
        return bool(pattern[self.layer])

    def unsigned(self, key: str, length: int) -> NDArray[np.uint64]:
        values = self._file.metadata.integers(self._key(key))
        if len(values) != length or not all(0 <= value < 2**63 for value in values):
            self.damaged(f"does not give {self._key(key)} as {length} whole numbers")
        return np.array(values, np.uint64)

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return self.prefix + name + suffix in self._file.tensors

    def merged(self, name: str, outputs: dict[str, int]) -> dict[str, int]:
        """The `outputs` for `matrix`, or the one tensor `name` if the file has merged them into that."""
        return {name: sum(outputs.values())} if self.has(name) else outputs

    def floats(self, name: str, *shape: int, suffix: str = ".weight") -> NDArray[np.float32]:
        return read_floats(self._tensor(self.prefix + name + suffix, shape))

    def vector(self, values: NDArray[np.float32]) -> Vector:
        self.inventory.vectors.append(vector := Vector(values))
        return vector

    def matrix(self, inputs: int, outputs: dict[str, int], *, bias: bool = False) -> Matrix:
        """Tensors that multiply the same input, by name and number of outputs."""
        self.inventory.matrices.append(matrix := self.unlisted_matrix(inputs, outputs, bias=bias))
        return matrix

    def unlisted_matrix(self, inputs: int, outputs: dict[str, int], *experts: int, bias: bool = False) -> Matrix:
        """As `matrix`, but left out of the inventory, and with a first axis of so many `experts` if that is given."""
        if inputs > numerics.MAX_INPUTS:
            name = self.prefix + min(outputs)
            self.refuse(f"has rows of {inputs} weights in {name}, where at most {numerics.MAX_INPUTS} are supported")
        shapes = {f"{self.prefix}{name}.weight": (*experts, rows, inputs) for name, rows in outputs.items()}
        parts = tuple(map(self._tensor, shapes, shapes.values()))
        if not bias:
            return Matrix(parts)
        biases = [self.floats(name, *experts, rows, suffix=".bias") for name, rows in outputs.items()]
        return Matrix(parts, self.vector(np.concatenate(biases, axis=-1)))

    def table(self, name: str, width: int) -> StoredTensor:
        """An embedding table, with as many rows as the file gives it."""
        return self._tensor(f"{name}.weight", (self._file.tensor(f"{name}.weight").shape[0], width))

    @cached_property
    def embedding(self) -> Matrix:
        return Matrix((self.table("token_embd", self.width),))

    def skip(self, *prefixes: str) -> bool:
        """Accept the tensors whose whole names begin so, without reading them. Returns whether there are any."""
        skipped = {name for name in self._unread if name.startswith(prefixes)}
        self._unread -= skipped
        return bool(skipped)

    def require_all_read(self) -> None:
        """A tensor that the family does not know would otherwise be ignored, and the logits be wrong."""
        if self._unread:
            self.refuse(f"has the tensor {min(self._unread)!r}, which Strata's {self._architecture} does not use")

    def refuse(self, problem: str) -> NoReturn:
        """For a sound file that needs something which Strata lacks."""
        raise ModelError(f"{self._file.paths[0]} {problem}. Use another model.")

    def damaged(self, problem: str) -> NoReturn:
        """For a file that no engine could run."""
        raise ModelError(
            f"{self._file.paths[0]} {problem}. Fetch the file again if it is damaged, or use another model."
        )

    def _key(self, key: str) -> str:
        return f"{self._architecture}.{key}"

    def _tensor(self, name: str, shape: Shape) -> StoredTensor:
        self._unread.discard(name)
        if shape == (1, *(stored := self._file.tensor(name)).shape):  # a matrix of one row may be stored as a vector
            return StoredTensor(name, stored.type, shape, stored.data[None])
        return self._file.tensor(name, shape)


class ShapeRecorder(Reader):
    """Stands in for a file with these keys and tensor names, and records the `shapes` that a family asks for.

    So conversion learns the shapes from the code that reads them, and a family states them only once.
    """

    def __init__(self, metadata: Metadata, names: set[str]) -> None:
        super().__init__(ModelFile((Path(metadata.source),), metadata, {}))
        self.shapes: dict[str, Shape] = {}
        self._names = names

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return self.prefix + name + suffix in self._names

    def table(self, name: str, width: int) -> StoredTensor:
        return self._tensor(f"{name}.weight", (self.count("vocab_size", 1, most=2**32), width))

    def _tensor(self, name: str, shape: Shape) -> StoredTensor:
        self.shapes[name] = shape
        row = np.ones(shape[-1], np.float32).view(np.uint8)
        return StoredTensor(name, WeightType.F32, shape, np.broadcast_to(row, (*shape[:-1], len(row))))
