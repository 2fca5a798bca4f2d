"""The Triton back end: weights in VRAM, the expert cache over pinned memory, and CUDA graphs."""
