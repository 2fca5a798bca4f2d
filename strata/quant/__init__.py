"""Quantized weight types: their blocks in files, and their tiles in VRAM."""
