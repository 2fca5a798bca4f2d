"""Hyper-connections: several residual streams, which a block reads and writes through learned gates."""

from dataclasses import dataclass
from typing import Generic

from strata.layers.norms import RMSNorm
from strata.layers.reader import Reader
from strata.numerics import GROUP
from strata.ops import Batch, Ops, Quantized, T


def stream_count(reader: Reader) -> int:
    if reader.width % GROUP:
        reader.refuse(f"has streams of {reader.width} values, where a multiple of {GROUP} is needed")
    return reader.count("hyper_connection.count", most=16)


@dataclass(slots=True)
class Streams(Generic[T]):
    """The streams side by side. The next connection adds the last block's output to them in its own kernel.

    The fields change in place, so that a long step frees each `rows` once the next connection has read them.
    """

    rows: T
    gate_logits: T | None = None  # [rows, streams]: how much of a block's output each stream takes
    update: tuple[T, T] | None = None  # an output that is still to be added, with its gate logits

    def add(self, output: T) -> None:
        assert self.gate_logits is not None
        self.update = output, self.gate_logits

    def total(self, ops: Ops[T, Batch]) -> T:
        return ops.inject(self.rows, *self.update) if self.update else self.rows


class HyperConnection:
    """Mixes the streams into one block's input. If that block `writes` to them, it also computes the gates for that."""

    def __init__(self, reader: Reader, name: str, *, writes: bool = True) -> None:
        self.streams, rank = stream_count(reader), reader.count("hyper_connection.low_rank")
        width = self.streams * reader.width
        self.norm = RMSNorm(reader, f"{name}_norm", width)
        outputs = {f"{name}_down": rank} | ({f"{name}_inject": self.streams} if writes else {})
        self.down = reader.matrix(width, reader.merged(f"{name}_down_inject", outputs))
        self.up = reader.matrix(rank, {f"{name}_up": width})

    def read(self, ops: Ops[T, Batch], x: Streams[T]) -> Quantized[T]:
        x.rows, mixed, x.gate_logits = ops.read_streams(
            x.rows, x.update, self.norm.weight, self.norm.epsilon, self.down, self.up, self.streams
        )
        x.update = None
        return mixed

    def read_unquantized(self, ops: Ops[T, Batch], x: Streams[T]) -> T:
        x.rows, normed, quantized = ops.inject_norm(x.rows, x.update, self.norm.weight, self.norm.epsilon, self.streams)
        x.update = None
        mixed, x.gate_logits = ops.mix_streams(normed, quantized, self.down, self.up, self.streams)
        return mixed
