"""Model files: GGUF, safetensors checkpoints and the block layouts of quantized weights."""
