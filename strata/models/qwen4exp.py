"""Qwen3.8-Flash-Next: Qwen3.5 MoE's layers on hyper-connections, with sparse attention and n-gram embeddings."""

from strata.layers.attention import SelfAttention
from strata.layers.deltanet import GatedDeltaNet
from strata.layers.hyper_connections import HyperConnection, Streams, stream_count
from strata.layers.linear import Linear
from strata.layers.moe import MoE
from strata.layers.mtp import MtpHead
from strata.layers.norms import RMSNorm
from strata.layers.reader import Reader
from strata.layers.rope import read_mrope
from strata.models.base import Model
from strata.models.qwen35 import DELTANET_KEYS, DRAFT_ATTENTION_NAMES
from strata.models.qwen35moe import DRAFT_EXPERT_NAMES
from strata.ops import NGRAM_REACH, Batch, Convolution, Ngrams, Ops, Quantized, T

_KEYS = """
    hyper_connection.count hyper_connection.low_rank ple.* embedding_length_per_layer_input
    attention.compress_ratios attention.indexer.head_count attention.indexer.key_length attention.indexer.top_k
"""
_CONNECTION_NAMES = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
_DRAFT_NAMES = {
    "indexer.qk_proj": "layers.0.self_attn.indexer.index_qk_proj",
    **{f"indexer.{role}_norm": f"layers.0.self_attn.indexer.{role}_layernorm" for role in "qk"},
    **{
        f"hc_{block}_{role}": f"layers.0.{module}_hyper_connection.{name}"
        for block, module in (("attn", "attn"), ("ffn", "mlp"))
        for role, name in (_CONNECTION_NAMES | {"inject": "block_inject_weight"}).items()
    },
    **{f"nextn.hc_head_{role}": f"hyper_connection_mixer.{name}" for role, name in _CONNECTION_NAMES.items()},
}


class NgramEmbedding:
    """Adds the token's hashed n-gram embedding to each stream, weighted by how well it matches that stream."""

    def __init__(self, reader: Reader) -> None:
        self.streams = stream_count(reader)
        width = self.streams * reader.width
        size = reader.count("ple.ngram_size", least=2, most=NGRAM_REACH + 1)
        heads = (size - 1) * reader.count("ple.heads_per_ngram")
        sizes, offsets = reader.unsigned("ple.head_vocab_sizes", heads), reader.unsigned("ple.head_offsets", heads)
        table = reader.table("per_layer_token_embd", reader.count("embedding_length_per_layer_input"))
        if not sizes.all() or (sizes + offsets).max() > table.shape[0]:
            reader.damaged(f"has n-gram heads that do not lie within its table of {table.shape[0]} rows")
        separator = reader.count("ple.eos_token_id", least=0, most=2**31 - 1)
        follows = reader.expert_layers[-1] if reader.expert_layers else None
        self.ngrams = Ngrams(table, reader.unsigned("ple.layer_multipliers", size), sizes, offsets, separator, follows)
        self.key = Linear(reader, self.ngrams.width, {"ple_key": width})
        self.value = Linear(reader, self.ngrams.width, {"ple_value": reader.width})
        self.key_norm, self.query_norm, self.convolution_norm = (
            RMSNorm(reader, f"ple_norm_{name}", width) for name in ("key", "query", "conv")
        )
        kernel = reader.floats("ple_conv1d", width, reader.count("ple.conv_kernel", least=2, most=16))
        self.convolution = Convolution(kernel.T.copy(), size)  # its inputs are `size` tokens apart
        reader.inventory.ngrams.append(self.ngrams)
        reader.inventory.stateful.append(self.convolution)

    def __call__(self, ops: Ops[T, Batch], x: T, batch: Batch) -> T:
        # The look-up ends a CUDA graph, and a stage's first graph must not be empty, so this norm comes before it.
        queries = self.query_norm(ops, x, self.streams)
        embedded = ops.quantize(ops.embed_ngrams(self.ngrams, batch))
        keys = self.key_norm(ops, self.key(ops, embedded), self.streams)
        gated = ops.similarity_gate(keys, queries, self.value(ops, embedded))
        del keys, queries  # each is as large as the streams
        convolved = ops.convolve_silu(self.convolution_norm(ops, gated, self.streams), self.convolution, batch)
        gated = ops.add(x, gated)
        return ops.add(gated, convolved)


class Block:
    def __init__(self, reader: Reader) -> None:
        has_ngrams = reader.layer in reader.integers("ple.layers") or reader.has("ple_key")
        self.ngrams = NgramEmbedding(reader) if has_ngrams else None
        self.attention_connection = HyperConnection(reader, "hc_attn")
        self.mlp_connection = HyperConnection(reader, "hc_ffn")
        self.attention: SelfAttention | GatedDeltaNet
        if reader.has("ssm_conv1d"):
            self.attention = GatedDeltaNet(reader, sigmoid_gate=True)
        else:
            self.attention = SelfAttention(reader, read_mrope(reader), qk_norm=True, gated=True)
        self.mlp = MoE(reader, shared=True)

    def __call__(self, ops: Ops[T, Batch], x: Streams[T], batch: Batch) -> None:
        if self.ngrams:
            x.rows, x.gate_logits, x.update = x.total(ops), None, None
            x.rows = self.ngrams(ops, x.rows, batch)
        x.add(self.attention(ops, self.attention_connection.read(ops, x), batch))
        x.add(self.mlp(ops, self.mlp_connection.read(ops, x), batch))


class DraftHead(MtpHead):
    """Its hidden rows, like those that it takes from the model, are the streams before the final connection."""

    def __init__(self, reader: Reader, family: type["Qwen4Exp"]) -> None:
        super().__init__(reader, family.read_block, stream_count(reader))
        self.final = HyperConnection(reader, "nextn.hc_head", writes=False)

    def store_kv(self, ops: Ops[T, Batch], batch: Batch, hidden: T) -> None:
        """Fill the head's KV cache for the tokens of a step of the model."""
        mixed = self.block.attention_connection.read(ops, Streams(self.model_input(ops, batch, hidden)))
        self.block.attention.store_kv(ops, mixed, batch)

    def draft(self, ops: Ops[T, Batch], batch: Batch, hidden: T | None) -> tuple[Quantized[T], T]:
        x = Streams(self.draft_input(ops, batch, hidden))
        self.block(ops, x, batch)
        mixed = self.final.read(ops, x)
        return mixed, x.rows


class Qwen4Exp(Model):
    keys = Model.keys + DELTANET_KEYS + _KEYS
    sampling_without_thinking = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
    draft_head = DraftHead
    draft_names = DRAFT_ATTENTION_NAMES | DRAFT_EXPERT_NAMES | _DRAFT_NAMES
    draft_aliases = {
        f"nextn.hc_head_{role}": (f"nextn.hc_{role}", f"nextn.shared_head_{role}", f"output_hc_{role}")
        for role in _CONNECTION_NAMES
    }

    def __init__(self, reader: Reader, *, drafting: bool = False) -> None:
        super().__init__(reader, drafting=drafting)
        self.final = HyperConnection(reader, "output_hc", writes=False)
        self.residual_width = self.final.streams * reader.width

    @classmethod
    def read_block(cls, reader: Reader) -> Block:
        return Block(reader)

    def forward(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> Quantized[T]:
        x = self._run(ops, batch, residual)
        mixed = self.final.read(ops, x)
        if self.drafter:
            self.drafter.store_kv(ops, batch, x.rows)
        return mixed

    def hidden_rows(self, ops: Ops[T, Batch], batch: Batch, residual: T | None = None) -> T:
        x = self._run(ops, batch, residual)
        mixed = self.final.read_unquantized(ops, x)
        if self.drafter:
            self.drafter.store_kv(ops, batch, x.rows)
        return mixed

    def carry(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> T:
        return self._run(ops, batch, residual).total(ops)

    def _run(self, ops: Ops[T, Batch], batch: Batch, residual: T | None) -> Streams[T]:
        streams = self.final.streams
        x = Streams(ops.concatenate([ops.embed(self.embedding, batch)] * streams) if residual is None else residual)
        for layer in self.layers:
            self.blocks[layer](ops, x, batch)
        return x
