"""Attention over the paged KV cache, and the indexer that makes it sparse."""
