"""Reading a family's settings and tensors from a file, with checks, into an inventory."""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from strata import numerics
from strata.errors import ModelError
from strata.formats.gguf import ModelFile
from strata.formats.metadata import REQUIRED, Required, unsupported
from strata.ops import Experts, Inventory, Matrix, Vector
from strata.quant.planes import read_floats
from strata.quant.types import StoredTensor


class Reader:
    """Keys are given without the architecture's prefix, and tensors without ".weight"."""

    def __init__(self, file: ModelFile, architecture: str, *, drafting: bool = False) -> None:
        self.drafting = drafting  # whether a draft head is to be read, if the file has one
        self.inventory = Inventory()
        self._file = file
        self._prefix = f"{architecture}."
        self._unread = set(file.tensors)

    def count(
        self, key: str, default: int | Required = REQUIRED, *, least: int = 1, most: int = numerics.MAX_INPUTS
    ) -> int:
        """A whole number, which a file may also list once for each layer."""
        metadata, key = self._file.metadata, self._prefix + key
        values = metadata.integers(key) if isinstance(metadata.get(key), list) else [metadata.integer(key, default)]
        if len(set(values)) != 1:
            raise unsupported(metadata, key, "layers of different sizes")
        if not least <= (value := values[0]) <= most:
            self.refuse(f"sets {key} to {value}, where {least} to {most} is supported")
        return value

    def positive(self, key: str, default: float | Required = REQUIRED) -> float:
        """A number as f32. Writers use 0 for "not set", so 0 means the default where there is one."""
        value = self._file.metadata.number(self._prefix + key, default)
        if value == 0 and not isinstance(default, Required):
            value = default
        if not 1e-30 < value < 1e30:
            self.damaged(f"sets {self._prefix}{key} to {value}, where a positive number is needed")
        return float(np.float32(value))

    def word(self, key: str, default: str) -> str:
        return self._file.metadata.string(self._prefix + key, default)

    def integers(self, key: str) -> list[int]:
        """Empty if the file lacks the key."""
        return self._file.metadata.integers(self._prefix + key, [])

    def words(self, key: str, length: int) -> NDArray[np.uint64]:
        values = self._file.metadata.integers(self._prefix + key)
        if len(values) != length or not all(0 <= value < 2**63 for value in values):
            self.damaged(f"does not give {self._prefix}{key} as {length} whole numbers")
        return np.array(values, np.uint64)

    def table(self, name: str, width: int) -> StoredTensor:
        """A matrix with as many rows as the file gives it."""
        return self._tensor(name, (self._file.tensor(f"{name}.weight").shape[0], width))

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._file.tensors

    def floats(self, name: str, *shape: int, suffix: str = ".weight") -> NDArray[np.float32]:
        return read_floats(self._tensor(name, shape, suffix))

    def merged(self, prefix: str, name: str, outputs: dict[str, int]) -> dict[str, int]:
        """For `matrix`: some outputs, from the one tensor `name` if the file has them merged."""
        if self.has(prefix + name):
            return {prefix + name: sum(outputs.values())}
        return {prefix + part: rows for part, rows in outputs.items()}

    def pass_over(self, prefix: str) -> bool:
        """Accept the tensors under a prefix as playing no part in the logits. Returns whether there are any."""
        passed = {name for name in self._unread if name.startswith(prefix)}
        self._unread -= passed
        return bool(passed)

    def vector(self, name: str, length: int, divisor: float = 1.0) -> Vector:
        self.inventory.vectors.append(vector := Vector(self.floats(name, length) / np.float32(divisor)))
        return vector

    def vocabulary(self, width: int) -> tuple[Matrix, Matrix]:
        """The embedding and the head, which are one matrix in a file without `output`."""
        self.inventory.tables.append(table := Matrix((self.table("token_embd", width),)))
        self.inventory.matrices.append(
            head := self._stack((), width, {"output": table.outputs}) if self.has("output") else table
        )
        return table, head

    def matrix(self, inputs: int, outputs: dict[str, int]) -> Matrix:
        """Tensors that read the same input, by name and number of outputs."""
        self.inventory.matrices.append(matrix := self._stack((), inputs, outputs))
        return matrix

    def experts(self, prefix: str, count: int, top_k: int, hidden: int, router: Matrix) -> Experts:
        width, drafting = router.inputs, self.has(f"{prefix}nextn.enorm")
        gate_up = self._stack(
            (count,), width, self.merged(prefix, "ffn_gate_up_exps", {"ffn_gate_exps": hidden, "ffn_up_exps": hidden})
        )
        down = self._stack((count,), hidden, {f"{prefix}ffn_down_exps": width})
        experts = Experts(gate_up, down, top_k, router, drafting, tuple(self.inventory.experts))
        self.inventory.experts.append(experts)
        return experts

    def require_all_read(self) -> None:
        """A tensor that the family does not know would be left out of the sums in silence."""
        if self._unread:
            self.refuse(f"has the tensor {min(self._unread)!r}, which Strata's {self._prefix[:-1]} does not use")

    def refuse(self, problem: str) -> NoReturn:
        """For a sound file that needs something which Strata lacks."""
        raise ModelError(f"{self._file.paths[0]} {problem}. Use another model.")

    def damaged(self, problem: str) -> NoReturn:
        """For a file that no engine could run."""
        raise ModelError(
            f"{self._file.paths[0]} {problem}. Fetch the file again if it is damaged, or use another model."
        )

    def _stack(self, outer: tuple[int, ...], inputs: int, outputs: dict[str, int]) -> Matrix:
        if inputs > numerics.MAX_INPUTS:
            self.refuse(
                f"has rows of {inputs} weights in {min(outputs)}, where at most {numerics.MAX_INPUTS} are supported"
            )
        return Matrix(tuple(self._tensor(name, (*outer, rows, inputs)) for name, rows in outputs.items()))

    def _tensor(self, name: str, shape: tuple[int, ...], suffix: str = ".weight") -> StoredTensor:
        self._unread.discard(name := name + suffix)
        if shape == (1, *(stored := self._file.tensor(name)).shape):  # a matrix of one row may be stored as a vector
            return StoredTensor(name, stored.type, shape, stored.data[None])
        return self._file.tensor(name, shape)
