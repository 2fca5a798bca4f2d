"""Structured output with llguidance: writing and compiling the grammars that `Guide` enforces."""
