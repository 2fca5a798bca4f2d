"""Strata: an LLM engine whose logits depend on the weights, the KV format and the token ids alone."""
