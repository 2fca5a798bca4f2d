"""Hugging Face checkpoints and MTP heads, converted to GGUF as each family in strata.models describes."""
