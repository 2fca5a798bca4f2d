"""qwen4exp: several residual streams, which each block reads and writes through a hyper-connection."""

from dataclasses import dataclass
from typing import Generic

import numpy as np

from strata.models.blocks import Block, Common, Style, layer_prefixes, read_layer
from strata.models.mtp import HeadInput, head_prefix
from strata.models.reader import Reader
from strata.models.stack import Stack
from strata.numerics import GROUP
from strata.ops import NGRAM_REACH, Batch, Convolution, Matrix, Ngrams, Ops, Quantized, T


@dataclass(slots=True)
class Streams(Generic[T]):
    """The streams `x`, with the last block's output `y` and its logits `low`, which the next reader injects.

    They change in place, so that a long step frees each `x` as soon as it has the next.
    """

    x: T
    y: T | None = None
    low: T | None = None

    def update(self, count: int) -> tuple[T, T]:
        assert self.y is not None and self.low is not None
        return self.y, self.low[:, -count:]

    def whole(self, ops: Ops[T, Batch], count: int) -> T:
        return self.x if self.y is None else ops.inject(self.x, *self.update(count))


class Connection:
    """Reads the streams into one input. The same product gives the logits by which the block's output is written."""

    def __init__(self, common: Common, streams: int, prefix: str, *, writes: bool) -> None:
        reader, width = common.reader, streams * common.width
        self.streams, self.epsilon, rank = streams, common.epsilon, reader.count("hyper_connection.low_rank")
        self.norm_weight = reader.vector(f"{prefix}norm", width)
        outputs = {"down": rank, "inject": streams} if writes else {"down": rank}
        self.down = reader.matrix(width, reader.merged(prefix, "down_inject", outputs))
        self.up = reader.matrix(rank, {f"{prefix}up": width})

    def __call__(self, ops: Ops[T, Batch], own: Streams[T]) -> Quantized[T]:
        """The input. The streams then await its block's output."""
        update = None if own.y is None else own.update(self.streams)
        own.x, normed, quantized = ops.inject_norm(own.x, update, self.norm_weight, self.epsilon, self.streams)
        del update
        own.y = None
        own.low = ops.matmul(quantized, self.down)
        del quantized
        return ops.merge_streams(normed, own.low[:, : self.up.inputs], self.up, self.streams)


class NgramBlock:
    """Adds the token's hashed n-gram embedding to each stream, as far as it matches that stream."""

    def __init__(self, common: Common, streams: int, prefix: str) -> None:
        reader, width = common.reader, streams * common.width
        self.streams, self.epsilon = streams, common.epsilon
        size = reader.count("ple.ngram_size", least=2, most=NGRAM_REACH + 1)
        heads = (size - 1) * reader.count("ple.heads_per_ngram")
        sizes, offsets = reader.words("ple.head_vocab_sizes", heads), reader.words("ple.head_offsets", heads)
        table = reader.table("per_layer_token_embd", reader.count("embedding_length_per_layer_input"))
        if not sizes.all() or (sizes + offsets).max() > table.shape[0]:
            reader.damaged(f"has n-gram heads that do not lie within its table of {table.shape[0]} rows")
        separator = reader.count("ple.eos_token_id", least=0, most=2**31 - 1)
        follows = reader.inventory.experts[-1] if reader.inventory.experts else None
        self.ngrams = Ngrams(table, reader.words("ple.layer_multipliers", size), sizes, offsets, separator, follows)
        self.key = reader.matrix(self.ngrams.width, {f"{prefix}ple_key": width})
        self.value = reader.matrix(self.ngrams.width, {f"{prefix}ple_value": common.width})
        self.norm_weight = [reader.vector(f"{prefix}ple_norm_{name}", width) for name in ("key", "query", "conv")]
        taps = reader.floats(f"{prefix}ple_conv1d", width, reader.count("ple.conv_kernel", least=2, most=16))
        self.convolution = Convolution(np.ascontiguousarray(taps.T), stride=size)
        reader.inventory.ngrams.append(self.ngrams)
        reader.inventory.stateful.append(self.convolution)

    def __call__(self, ops: Ops[T, Batch], x: T, batch: Batch) -> T:
        def norm(index: int, y: T) -> T:
            return ops.rms_norm(y, self.norm_weight[index], self.epsilon, self.streams)

        queries = norm(1, x)  # first, since a look-up ends a graph, and a stage must not begin with an empty one
        embedded = ops.quantize(ops.embed_ngrams(self.ngrams, batch))
        gated = ops.similarity_gate(norm(0, ops.matmul(embedded, self.key)), queries, ops.matmul(embedded, self.value))
        del queries  # it is as large as the streams
        convolved = ops.convolve_silu(norm(2, gated), self.convolution, batch)
        gated = ops.add(x, gated)
        return ops.add(gated, convolved)


class HyperHead:
    """One more layer on the streams, with a last connection of its own."""

    def __init__(self, common: Common, streams: int, prefix: str, embedding: Matrix) -> None:
        self.streams, self.layer = streams, HeadInput(common, prefix, embedding, streams)
        self.connections = [Connection(common, streams, f"{prefix}hc_{name}_", writes=True) for name in ("attn", "ffn")]
        self.last = Connection(common, streams, f"{prefix}nextn.hc_head_", writes=False)

    def follow(self, ops: Ops[T, Batch], batch: Batch, trunk: T) -> None:
        merged = self.connections[0](ops, Streams(self.layer.following(ops, batch, trunk)))
        self.layer.attention.store_kv(ops, merged, batch)

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Quantized[T], T]:
        x = Streams(self.layer.drafting(ops, batch, hidden))
        for connection, block in zip(self.connections, (self.layer.attention, self.layer.feed), strict=True):
            x.y = block(ops, connection(ops, x), batch)
        merged = self.last(ops, x)
        return merged, x.x


class HyperTransformer(Stack):
    drafter: HyperHead | None

    def __init__(self, reader: Reader, style: Style) -> None:
        common = Common.read(reader, style)
        self.streams = streams = reader.count("hyper_connection.count", most=16)
        if common.width % GROUP:
            reader.refuse(f"has streams of {common.width} values, where a multiple of {GROUP} is needed")
        super().__init__(reader, common.width, streams)
        self.blocks: list[tuple[NgramBlock | None, list[tuple[Connection, Block]]]] = []  # by layer
        for layer, prefix in enumerate(layer_prefixes(reader)):
            self._mark()
            has_ngrams = layer in reader.integers("ple.layers") or reader.has(f"{prefix}ple_key")
            ngrams = NgramBlock(common, streams, prefix) if has_ngrams else None
            connections = [Connection(common, streams, f"{prefix}hc_{name}_", writes=True) for name in ("attn", "ffn")]
            self.blocks.append((ngrams, list(zip(connections, read_layer(common, prefix), strict=True))))
        self._mark()
        self.last = Connection(common, streams, "output_hc_", writes=False)
        drafts = head_prefix(reader, len(self.layers))
        self.drafter = HyperHead(common, streams, drafts, self.embedding) if drafts else None

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Quantized[T]:
        merged = self.last(ops, x := self._through(ops, batch, residual))
        if self.drafter:
            self.drafter.follow(ops, batch, x.x)
        return merged

    def hidden_rows(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> T:
        x, last = self.carry(ops, batch, residual), self.last
        if self.drafter:
            self.drafter.follow(ops, batch, x)
        normed = ops.rms_norm(x, last.norm_weight, last.epsilon, self.streams)
        return ops.mix_streams(normed, ops.matmul(ops.quantize(normed), last.down), last.up, self.streams)

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        return self._through(ops, batch, residual).whole(ops, self.streams)

    def _through(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> Streams[T]:
        x = Streams(
            ops.concatenate([ops.embed(self.embedding, batch)] * self.streams) if residual is None else residual
        )
        for ngrams, blocks in self.blocks[self.layers.start : self.layers.stop]:
            if ngrams:
                x = Streams(x.whole(ops, self.streams))
                x.x = ngrams(ops, x.x, batch)
            for connection, block in blocks:
                x.y = block(ops, connection(ops, x), batch)
        return x
