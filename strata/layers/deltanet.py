"""Gated DeltaNet: linear attention with a recurrent state of fixed size."""

from dataclasses import replace

import numpy as np

from strata.layers.reader import Reader
from strata.layers.rope import MAX_HEAD_WIDTH
from strata.mapping import in_memory
from strata.ops import Batch, Convolution, DeltaNet, Matrix, Ops, Quantized, T
from strata.quant.types import StoredTensor


class GatedDeltaNet:
    """The output's gate is SiLU, unless `sigmoid_gate`.

    Value head j uses key head j mod their number, unless `grouped`: then the value heads of a key head are neighbours.
    """

    def __init__(self, reader: Reader, *, sigmoid_gate: bool = False, grouped: bool = False) -> None:
        key_heads, heads = reader.count("ssm.group_count"), reader.count("ssm.time_step_rank")
        width = reader.count("ssm.state_size", least=8, most=MAX_HEAD_WIDTH)
        if width.bit_count() > 1:
            reader.refuse(f"has DeltaNet heads of {width} values, where a power of two is needed")
        channels = (2 * key_heads + heads) * width
        qkvz = reader.merged("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": heads * width})
        if grouped:
            self.projection = _read_grouped_projection(reader, qkvz, key_heads, heads, width)
        else:
            beta_alpha = reader.merged("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
            self.projection = reader.matrix(reader.width, qkvz | beta_alpha)
        self.output = reader.matrix(heads * width, {"ssm_out": reader.width})
        kernel = reader.floats("ssm_conv1d", channels, reader.count("ssm.conv_kernel", least=2, most=16))
        self.rule = DeltaNet(
            key_heads=key_heads,
            value_heads=heads,
            width=width,
            convolution=Convolution(kernel.T.copy()),
            decay_rates=reader.floats("ssm_a", heads, suffix=""),
            time_biases=reader.floats("ssm_dt", heads, suffix="" if reader.has("ssm_dt", "") else ".bias"),  # Ollama's
            norm_weight=reader.floats("ssm_norm", width),
            epsilon=reader.epsilon,
            sigmoid_gate=sigmoid_gate,
            key_run=heads // key_heads if grouped else 1,
        )
        reader.inventory.stateful.append(self.rule)

    def __call__(self, ops: Ops[T, Batch], x: Quantized[T], batch: Batch) -> T:
        return ops.matmul(ops.quantize(ops.delta_net(ops.matmul(x, self.projection), self.rule, batch)), self.output)


def _read_grouped_projection(reader: Reader, qkvz: dict[str, int], key_heads: int, heads: int, width: int) -> Matrix:
    """The product [q | k | v | z | beta | alpha], from tensors that hold all the rows of one key head together.

    `ssm_ba` is always in that order. Early files have q, k, v and z so too, as `ssm_in`.
    """
    run, spare = divmod(heads, key_heads)
    if spare:
        reader.damaged(f"has {heads} value heads, which its {key_heads} key heads do not divide")
    outputs = reader.merged("ssm_in", qkvz) | {"ssm_ba": 2 * heads}
    *parts, beta_alpha = reader.unlisted_matrix(reader.width, outputs).parts
    if "ssm_in" in outputs:
        parts = _by_role(parts[0], key_heads, [width, width, run * width, run * width])
    # These slices are much shorter than a GPU's tile, so they are copied into one tensor.
    rows = np.concatenate([in_memory(piece.data) for piece in _by_role(beta_alpha, key_heads, [run, run])])
    reader.inventory.matrices.append(matrix := Matrix((*parts, replace(beta_alpha, data=rows))))
    return matrix


def _by_role(tensor: StoredTensor, key_heads: int, sizes: list[int]) -> list[StoredTensor]:
    return [tensor.rows(slice(rows.start, rows.stop)) for rows in rows_by_role(key_heads, sizes)]


def rows_by_role(key_heads: int, sizes: list[int]) -> list[range]:
    """Of a matrix with so many rows of each role for each key head in turn: the first role's rows, then the next's."""
    starts = [sum(sizes[:role]) for role in range(len(sizes))]
    return [
        range(head * sum(sizes) + start, head * sum(sizes) + start + size)
        for start, size in zip(starts, sizes, strict=True)
        for head in range(key_heads)
    ]
